"""Quantiles of a new observation: the inverse of a mixture's distribution function."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from pmmstan.families.distributions import Distribution, ScaledCountDistribution, ZeroInflatedDistribution
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.weighted import SortedDraws

# A row uses the next number of mixture components until its tail probabilities meet _RELATIVE_TOLERANCES.
_COMPONENT_COUNTS = (32, 256, 2048)
_LINEAR_SCORE_RANGE = 0.05  # the range of normal scores over which a quantile is treated as linear
_DISCRETE_MARGIN = 4  # a discrete quantile is final if its CDF is this many standard errors from the probability
_RELATIVE_TOLERANCES = {False: 0.03, True: 0.005}  # by whether the posterior draws are more precise than MCMC draws


def compute_observation_quantiles(
    get_distribution: Callable[[Array, Array], Distribution | None],
    sorted_draws: SortedDraws,
    probabilities: Array,
    is_discrete: bool,
    is_precise: bool,
) -> Array:
    """Return each row's predictive quantiles at `probabilities`, independently of the other rows.

    `get_distribution(row_indices, draw_indices)` returns each row's distribution at those draws.
    """
    quantiles = np.full((len(sorted_draws.values), len(probabilities)), np.nan)
    pending, derivatives = np.arange(len(quantiles)), quantiles.copy()
    for component_count in _COMPONENT_COUNTS:
        imprecise = [pending[:0]]
        for chunk in split_into_chunks(len(pending), component_count, 2**15):
            rows = pending[chunk]
            if (
                mixture := get_distribution(rows, sorted_draws.select_stratified_indices(component_count, rows))
            ) is None:
                return quantiles
            if component_count == _COMPONENT_COUNTS[0]:
                quantiles[rows], derivatives[rows] = _estimate_initial_quantiles(
                    get_distribution(rows, sorted_draws.select_stratified_indices(1, rows)), probabilities, is_discrete
                )
            quantiles[rows], derivatives[rows], errors = _invert_mixture_cdf(
                mixture, quantiles[rows], derivatives[rows], probabilities, is_discrete
            )
            imprecise.append(rows[errors > _RELATIVE_TOLERANCES[is_precise and not is_discrete]])
        pending = np.concatenate(imprecise)
    return quantiles


def _estimate_initial_quantiles(
    component: Distribution | None, probabilities: Array, is_discrete: bool
) -> tuple[Array, Array]:
    """Return the quantiles of the median `component`, and the derivatives of its normal score there."""
    assert component is not None
    with np.errstate(all="ignore"):
        quantiles = np.hstack([component.ppf(probability) for probability in probabilities])
        if is_discrete:
            return quantiles, np.nan * quantiles
        steps = _LINEAR_SCORE_RANGE * np.sign(probabilities - 0.5)
        shifted_quantiles = np.hstack(
            [component.ppf(probability) for probability in ndtr(ndtri(probabilities) + steps)]
        )
        return quantiles, np.nan_to_num(
            steps / (shifted_quantiles - quantiles), nan=np.nan, posinf=np.nan, neginf=np.nan
        )


def _invert_mixture_cdf(
    distribution: Distribution, initial: Array, derivatives: Array, probabilities: Array, is_discrete: bool
) -> tuple[Array, Array, Array]:
    """Return the quantiles, the derivatives of the normal score there, and each row's error.

    `initial` and `derivatives` are the starting values, and `derivatives` may be NaN.
    """
    # Solve for counts on their original scale, where they are integers.
    scale: Array = np.ones((len(initial), 1))
    if isinstance(distribution, ScaledCountDistribution) and distribution.trials.shape[1] == 1:
        scale, distribution = distribution.trials, distribution.count_distribution
    elif isinstance(distribution, ScaledCountDistribution):
        is_discrete = bool((distribution.trials == 1).all())
    initial = initial * scale
    width = np.abs(initial[:, -1] - initial[:, 0]) / 20
    width = np.where(width > 0, width, np.abs(initial[:, 0]) / 20 + (1.0 if is_discrete else 1e-300))

    def compute_cdfs(y: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.nan_to_num(distribution.cdf(y[:, None]), copy=False)

    quantiles, derivatives, errors = np.empty_like(initial), derivatives.copy(), np.zeros(len(initial))
    for k, probability in enumerate(probabilities):
        # The root finder would not terminate at a point mass at 0.
        is_at_zero = (
            isinstance(distribution, ZeroInflatedDistribution)
            and compute_cdfs(np.zeros(len(initial))).mean(1) >= probability
        )
        initial_value = np.where(is_at_zero, np.nan, initial[:, k])
        roots, derivatives[:, k], cdfs = _solve_quantile(
            compute_cdfs, probability, initial_value, derivatives[:, k], width, is_discrete
        )
        quantiles[:, k] = np.where(is_at_zero, 0.0, roots)
        # Differences of adjacent strata estimate the variance that remains after stratification.
        error = np.sqrt(np.sum(np.diff(cdfs) ** 2, axis=1) / 2) / cdfs.shape[1]
        is_final = is_at_zero | (is_discrete & (np.abs(cdfs.mean(1) - probability) > _DISCRETE_MARGIN * error))
        errors = np.maximum(errors, np.where(is_final, 0.0, error) / min(probability, 1 - probability))
    return quantiles / scale, derivatives, errors


def _solve_quantile(
    compute_cdfs: Callable[[Array], Array],
    probability: float,
    initial: Array,
    derivative: Array,
    width: Array,
    is_discrete: bool,
) -> tuple[Array, Array, Array]:
    """Return the smallest y at which the mean of `compute_cdfs(y)` reaches `probability`.

    Also return the derivative of the normal score, and the components' CDFs at the best iterate.
    """
    is_invalid = ~np.isfinite(initial + width)
    y, step = (
        np.where(is_invalid, 0.0, initial),
        np.ones_like(width) if is_discrete else np.where(is_invalid, 1.0, width),
    )
    y = np.round(y) if is_discrete else y
    bracket, bracket_residuals = np.array([np.full_like(y, -np.inf), np.full_like(y, np.inf)]), np.zeros((2, len(y)))
    last_side, indices, is_done = np.full(len(y), -1), np.arange(len(y)), is_invalid.copy()
    previous = (np.full_like(y, np.nan),) * 2
    best_cdfs, best_residual = np.zeros(()), np.full_like(y, np.inf)
    for iteration in range(200):
        cdfs = compute_cdfs(y)
        residual = ndtri(np.clip(cdfs.mean(1), 1e-12, 1 - 1e-12)) - ndtri(probability)
        best_cdfs, best_residual = (
            np.where((np.abs(residual) < best_residual)[:, None], cdfs, best_cdfs),
            np.fmin(best_residual, np.abs(residual)),
        )
        with np.errstate(all="ignore"):
            derivative = np.where(
                is_done | np.isnan(previous[0]), derivative, (residual - previous[1]) / (y - previous[0])
            )
            # Near the root one Newton step suffices. A secant gets a tighter limit than the initial derivative.
            is_near = (
                ~is_done
                & (derivative > 0)
                & (not is_discrete)
                & (np.abs(residual) < (_LINEAR_SCORE_RANGE / 5 if iteration else _LINEAR_SCORE_RANGE))
            )
            step = np.where((derivative > 0) & (not is_discrete) & (not iteration), np.abs(residual) / derivative, step)
            previous, y, is_done = (y, residual), np.where(is_near, y - residual / derivative, y), is_done | is_near
        side = (residual >= 0).astype(int)
        bracket[side, indices], bracket_residuals[side, indices] = y, residual
        # The Illinois rule: halve the residual of an endpoint that is retained twice in a row.
        bracket_residuals[1 - side, indices] *= np.where(side == last_side, 0.5, 1.0)
        last_side, (low, high) = side, bracket
        is_done |= high - low <= 1 if is_discrete else (np.abs(residual) < 1e-4) | (high - low <= 1e-12 * np.abs(y))
        if is_done.all():
            break
        with np.errstate(all="ignore"):
            interpolated = low - bracket_residuals[0] * (high - low) / (bracket_residuals[1] - bracket_residuals[0])
            interpolated = np.clip(np.round(interpolated), low + 1, high - 1) if is_discrete else interpolated
        y = np.where(is_done, y, np.where(np.isfinite(high - low), interpolated, y + (1 - 2 * side) * step))
        step = 3 * step
    return np.where(is_invalid, initial, bracket[1] if is_discrete else y), derivative, best_cdfs
