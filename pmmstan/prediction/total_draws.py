"""Joint draws of totals of new observations, and the tilt that centres them on their reported means."""

from dataclasses import replace

import numpy as np

from pmmstan.base.combinations import LinearCombination
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.optimize import Derivatives, maximize
from pmmstan.numerics.weighted import SortedDraws, normalize_log_weights, resample_indices
from pmmstan.posterior.joint import JointPosterior
from pmmstan.posterior.sample import Posterior
from pmmstan.prediction.pooling import build_pooling_tilt, differentiate_unconstrained

_MAX_DRAW_COUNT = 16_000  # the bounds of a symmetric interval then vary by 0.5% of its width
_MAX_ELEMENT_COUNT = 2**20  # rows times draws. Above it, a total has one value for each posterior draw
_SATURATION_DISTANCE = 3.0  # in standard deviations of a total. Beyond it, the tilt tends to a constant
_OUTLIER_DISTANCE = 50.0  # in standard deviations. One such draw shifts the mean by _MEAN_TOLERANCE
_MEAN_TOLERANCE = 0.003  # in standard deviations: well below the Monte Carlo error of _MAX_DRAW_COUNT draws
_MIN_EIGENVALUE = 1e-3  # relative: totals that are this strongly correlated share one slope
_MAX_DIRECTION_COUNT = 60  # of the tilt, for any number of totals


def simulate_totals(
    totals: LinearCombination, indices: Array, source: Posterior, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return draws of the totals of new observations at `indices`, a row each, and the posterior draws' indices."""
    matrix, level_count = totals.matrix[indices].tocsc(), totals.source.rows.level_count
    members = np.flatnonzero(np.diff(matrix.indptr).reshape(-1, level_count).any(1).repeat(level_count)).reshape(
        -1, level_count
    )
    draw_count = int(np.clip(_MAX_ELEMENT_COUNT / max(1, members.size), len(source.resampled_indices), _MAX_DRAW_COUNT))
    draw_indices = resample_indices(source.log_weight, draw_count)
    draws, values = source.draws.take(draw_indices), np.zeros((len(indices), draw_count))
    for chunk in split_into_chunks(len(members), draw_count * level_count):
        frequency_weights = totals.source.rows.frequency_weights[rows := members[chunk].ravel(), None]
        sums = totals.source.estimand.observations.draw_totals(rows, frequency_weights, draws, generator)
        values += np.nan if sums is None else matrix[:, rows] @ np.nan_to_num(sums, nan=np.inf)
    return values, draw_indices


def center_posterior(
    joint: JointPosterior, totals: LinearCombination, indices: Array, means: Array, can_sample: bool
) -> tuple[Posterior, Array]:
    """Return `joint` tilted so that the totals at `indices` have `means`, and the residuals in standard deviations."""
    source = joint.posterior
    values = totals.evaluate_at(indices, source.draws)
    log_weight, residuals = compute_centering_log_weights(values, source.log_weight, means)
    if can_sample and not joint.accepts_weights(log_weight - source.log_weight) and np.isfinite(means).any():
        source = _tilt_towards_means(joint, totals, indices, values, means)
        log_weight, residuals = compute_centering_log_weights(
            totals.evaluate_at(indices, source.draws), source.log_weight, means
        )
    return replace(source, log_weight=log_weight), residuals


def _tilt_towards_means(
    joint: JointPosterior, totals: LinearCombination, indices: Array, values: Array, means: Array
) -> Posterior:
    """Apply a linear tilt from one Newton step, after which reweighting can reach `means`."""
    tilt = build_pooling_tilt(joint, totals)
    current = np.vecdot(values, joint.posterior.weights)
    # Linear in the mean, which is exact for a gamma posterior. A step in its log could make the posterior improper.
    offsets = (
        (current - means) * differentiate_unconstrained(current, totals.limits[indices]) / tilt.standard_error[indices]
    )
    indices, offsets = indices[np.isfinite(offsets)], offsets[np.isfinite(offsets)]
    covariances, point = tilt.covariances[indices] / tilt.standard_error[indices, None], joint.expansion_point
    correlation = covariances @ np.linalg.solve(point.expansion.covariance / point.observation_count, covariances.T)
    slope = np.zeros(len(tilt.slope))
    slope[indices] = (
        np.linalg.pinv(correlation, _MIN_EIGENVALUE, hermitian=True) @ offsets / tilt.standard_error[indices]
    )
    return replace(tilt, slope=slope).apply_jointly(indices)


def compute_centering_log_weights(values: Array, log_weight: Array, means: Array) -> tuple[Array, Array]:
    """Return log weights with a bounded tilt that gives the rows of `values` their `means`, and the residuals in sd."""
    sorted_draws = SortedDraws(values, normalize_log_weights(log_weight))
    sd = sorted_draws.compute_robust_sd()
    if not (is_adjustable := np.isfinite(means) & (sd > 0)).any():
        return log_weight, np.zeros(len(means))
    offsets = means - sorted_draws.compute_quantiles(np.array([0.5]))[:, 0]
    sd = np.maximum(sd, abs(offsets))
    errors = (values[is_adjustable] - means[is_adjustable, None]) / sd[is_adjustable, None]
    # Exclude outliers: a resample would not reproduce a mean that depends on one extreme draw.
    is_outlier = ~(np.abs(errors) < _OUTLIER_DISTANCE).all(0)
    errors[:, is_outlier], log_weight = 0.0, np.where(is_outlier, -np.inf, log_weight)
    bounded = _SATURATION_DISTANCE * np.tanh(errors / _SATURATION_DISTANCE)
    # Strongly correlated totals share one direction.
    directions = np.linalg.svd(bounded - bounded.mean(1, keepdims=True), full_matrices=False)[2][:_MAX_DIRECTION_COUNT]
    directions *= np.sqrt(values.shape[1])

    def compute_objective(coefficients: Array) -> Derivatives:
        weights = normalize_log_weights(log_weight + coefficients @ directions)
        scaled_residuals = errors @ weights / _MEAN_TOLERANCE
        jacobian = (errors * weights) @ (directions - (directions @ weights)[:, None]).T / _MEAN_TOLERANCE
        value = -(scaled_residuals @ scaled_residuals + coefficients @ coefficients) / 2
        return value, -scaled_residuals @ jacobian - coefficients, -jacobian.T @ jacobian - np.eye(len(coefficients))

    tilted = log_weight + maximize(compute_objective, np.zeros(len(directions)), 1.0, tolerance=1e-6).point @ directions
    residuals = np.zeros(len(means))
    residuals[is_adjustable] = np.abs(errors @ normalize_log_weights(tilted))
    return tilted, residuals
