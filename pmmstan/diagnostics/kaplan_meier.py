"""Nonparametric survival curves for censored or truncated data."""

import numpy as np

from pmmstan.data.censoring import Censoring
from pmmstan.numerics.arrays import Array

_MAX_ITERATION_COUNT, _TOLERANCE = 5000, 1e-9


def estimate_survival_curve(censoring: Censoring, weights: Array) -> tuple[Array, Array]:
    """Return support points and their survival probabilities, by Turnbull's generalisation of Kaplan-Meier."""
    points = np.unique(np.append(censoring.high, censoring.window_high.max()))
    # Each row's observed interval and truncation interval covers a contiguous index range of `points`.
    start_indices = np.where(
        censoring.kind_masks["exact"],
        np.searchsorted(points, censoring.low),
        np.searchsorted(points, censoring.low, "right"),
    )
    observed_ranges = (start_indices, np.searchsorted(points, censoring.high, "right"))
    truncation_ranges = (
        np.minimum(np.searchsorted(points, censoring.window_low, "right"), start_indices),
        np.searchsorted(points, censoring.window_high, "right"),
    )

    def sum_weight_ratios(mass: Array, starts: Array, stops: Array) -> Array:
        """Return, for each point, the sum of weight / range mass over the ranges that contain it."""
        cumulative = np.append(0, np.cumsum(mass))
        ratios = weights / np.maximum(cumulative[stops] - cumulative[starts], 1e-300)
        return np.cumsum(np.bincount(starts, ratios, len(mass) + 1) - np.bincount(stops, ratios, len(mass) + 1))[:-1]

    mass = np.full(len(points), 1 / len(points))
    for _ in range(_MAX_ITERATION_COUNT):
        updated = (
            mass
            * np.maximum(sum_weight_ratios(mass, *observed_ranges), 0)
            / np.maximum(sum_weight_ratios(mass, *truncation_ranges), 1e-300)
        )
        mass, change = updated / updated.sum(), np.abs(updated / updated.sum() - mass).max()
        if change < _TOLERANCE:
            break
    is_finite = np.isfinite(points)
    return (points[is_finite], 1 - np.cumsum(mass)[is_finite]) if is_finite.any() else (censoring.y[:1], np.ones(1))
