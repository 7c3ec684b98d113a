"""The bounds of a target's interval, and their Monte Carlo errors."""

from dataclasses import dataclass

import numpy as np

from pmmstan.numerics.arrays import Array
from pmmstan.numerics.weighted import SortedDraws
from pmmstan.posterior.sample import Posterior

_MIN_TAIL_DRAW_COUNT = 3  # beyond a bound. With fewer, the bound is only the most extreme draw
# A bound's error in spacings of the draws, and the number of spacings averaged on each side.
_SPACING_ERROR, _NEIGHBOR_COUNT = 0.6, 2
_DENSITY_BANDWIDTH = 0.3  # as a fraction of the tail probability, for estimating the density at a bound


@dataclass(frozen=True)
class Interval:
    """`bounds` and `mcse` have shape (targets, 2)."""

    bounds: Array
    mcse: Array
    is_unresolved: Array
    sorted_draws: SortedDraws


def compute_interval(
    source: Posterior,
    values: Array,
    weights: Array,
    probabilities: Array,
    contrast_matrix: Array | None,
    include_mcse: bool,
) -> Interval:
    """Return the weighted quantiles of each row of `values` at the two `probabilities`."""
    sorted_draws = SortedDraws(values, weights)
    controls = source.build_tail_controls(sorted_draws, contrast_matrix)
    # A control variate estimates the excess fraction of draws below a bound, which is added to its probability.
    adjusted = probabilities
    if controls is not None:
        excesses = [controls.compute_means(probability) for probability in probabilities]
        adjusted = adjusted + np.transpose(excesses)
    adjusted = adjusted.clip(0, 1)
    bounds = sorted_draws.compute_quantiles(adjusted)
    if not source.batch_count:
        return Interval(bounds, np.zeros_like(bounds), np.zeros(len(bounds), dtype=bool), sorted_draws)
    tail_counts = np.minimum(*sorted_draws.count_tail_draws(probabilities).T)
    mcse = np.full_like(bounds, np.nan)
    for side, probability in enumerate(probabilities if include_mcse else ()):
        is_below = values <= bounds[:, [side]]
        terms = weights * (is_below - np.vecdot(is_below, weights)[:, None])
        if controls is not None:
            control_terms = controls.compute_terms(probability)
            terms -= control_terms - control_terms.mean(1, keepdims=True)
        batch_sums = np.add.reduceat(
            terms, np.linspace(0, values.shape[1], source.batch_count, endpoint=False, dtype=int), axis=1
        )
        error = np.sqrt(np.sum(batch_sums**2, axis=1) * source.batch_count / (source.batch_count - 1))
        bandwidth = _DENSITY_BANDWIDTH * min(probability, 1 - probability)
        low, high = sorted_draws.compute_quantiles(probability + np.array([-bandwidth, bandwidth])).T
        # Control variates remove so much variance that the spacing of the nearest draws is much of the error.
        before, after = sorted_draws.compute_quantiles(
            adjusted[..., [side]] + np.array([-1, 1]) * _NEIGHBOR_COUNT / values.shape[1]
        ).T
        spacing_error = _SPACING_ERROR * (after - before) / (2 * _NEIGHBOR_COUNT) if source.chain_count else 0.0
        mcse[:, side] = np.hypot(error * (high - low) / (2 * bandwidth), spacing_error)
    return Interval(bounds, mcse, tail_counts < _MIN_TAIL_DRAW_COUNT, sorted_draws)
