"""The search for secondary modes, which neither Newton's method nor a sampler would reach from the first."""

from collections.abc import Iterable

import numpy as np

from pmmstan.likelihood.exact.objective import SymbolicObjective
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Optimum

_SEARCH_OFFSETS = np.sinh(np.linspace(-8, 8, 33))  # in standard deviations
_QUANTILE_COUNT = 21  # so every cluster with 5% of the sample gives a candidate
_MIN_PROMINENCE = 0.05  # in log units; a lower one may be rounding error on a plateau
NEGLIGIBLE_LOG_DROP = 30  # log units below the maximum, where a mode is negligible at any distance
_MAX_RESTART_COUNT = 8
_MIN_MODE_DISTANCE = 0.2  # standard deviations between two searches that ended at one mode
_MIN_MODE_INFLUENCE = 0.01  # a mode's fraction of the mass, or the standard deviations by which it moves the mean


def find_restart_points(objective: SymbolicObjective, optimum: Optimum) -> list[Array]:
    """Return up to _MAX_RESTART_COUNT local maxima on the axes through `optimum`, by decreasing log likelihood."""
    space, parameter_count = objective.space, len(optimum.point)
    y = np.sort(objective.table.columns[:, 0])
    y = y[np.linspace(0, len(y) - 1, min(len(y), _QUANTILE_COUNT)).astype(int)]
    with np.errstate(all="ignore"):
        # A mode is likely where a parameter fits one cluster of the data, or at the reflection of the first mode.
        data_points = space.unconstrain(np.tile(np.concatenate([y, np.log(y), 1 / y])[:, None], parameter_count))
        candidates = np.vstack(
            [
                data_points,
                -optimum.point,
                optimum.point + np.outer(_SEARCH_OFFSETS, np.linalg.norm(optimum.covariance_factor, axis=1)),
            ]
        )
    lines = []
    for axis in range(parameter_count):
        coordinates = np.unique(np.append(candidates[np.isfinite(candidates[:, axis]), axis], optimum.point[axis]))
        coordinates = np.sort(np.append(coordinates, coordinates[1:] / 2 + coordinates[:-1] / 2))
        for half_axis in (
            coordinates[coordinates >= optimum.point[axis]],
            coordinates[coordinates <= optimum.point[axis]][::-1],
        ):
            lines.append(np.where(np.arange(parameter_count) == axis, half_axis[:, None], optimum.point))
    points = np.vstack(lines)
    log_likelihoods = objective.build_function(objective.log_likelihood)(points)
    log_likelihoods = np.where(np.isfinite(log_likelihoods), log_likelihoods, -np.inf)
    masks, min_prominence = [], _MIN_PROMINENCE + 4 * objective.estimate_rounding_error(optimum.point)
    for line in np.split(log_likelihoods, np.cumsum([len(line) for line in lines])[:-1]):
        is_local_maximum = (line >= np.append(line[1:], np.inf)) & (line > np.append(np.inf, line[:-1]))
        has_decreased = np.maximum.accumulate(line < np.maximum.accumulate(line))
        running_minimum = np.minimum.accumulate(np.where(has_decreased, line, np.inf))
        masks.append(
            is_local_maximum & (line > running_minimum + min_prominence) & (line > line[0] - NEGLIGIBLE_LOG_DROP)
        )
    indices = np.flatnonzero(np.concatenate(masks))
    return list(points[indices[np.argsort(-log_likelihoods[indices])][:_MAX_RESTART_COUNT]])


def select_distinct_optima(first: Optimum, others: Iterable[Optimum]) -> list[Optimum]:
    """Return those of `others` that differ from `first` and from each other."""
    unique_optima = [first]
    for other in others:
        if all(_compute_distance(known, other) > _MIN_MODE_DISTANCE for known in unique_optima):
            unique_optima.append(other)
    return unique_optima[1:]


def is_mode_influential(first: Optimum, other: Optimum) -> bool:
    """Return whether the mode `other` affects the posterior, by Laplace's approximation to the mass of each mode."""
    log_mass_ratio = (
        other.value
        - first.value
        + np.linalg.slogdet(other.covariance_factor)[1]
        - np.linalg.slogdet(first.covariance_factor)[1]
    )
    return bool(log_mass_ratio + np.log(max(1.0, _compute_distance(first, other))) > np.log(_MIN_MODE_INFLUENCE))


def _compute_distance(first: Optimum, other: Optimum) -> float:
    """Return the largest coordinate difference between two optima, in standard deviations at `first`."""
    with np.errstate(all="ignore"):
        return float(np.max(np.abs(other.point - first.point) / np.linalg.norm(first.covariance_factor, axis=1)))
