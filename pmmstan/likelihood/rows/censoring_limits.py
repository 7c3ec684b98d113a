"""The distribution of each row's censoring limits. The information needs it, but the data show only limits reached."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from pmmstan.data.censoring import Censoring, Support
from pmmstan.data.design import Design
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.gauss_rules import compute_gauss_rules

_NODE_COUNT = 5  # for a distribution of limits. Each costs one integral in every row
_MAX_ELEMENT_COUNT = 2**20  # entry times by limits. Above it, rows with similar entry times share their nodes
_SPLIT_SIGNIFICANCE = 0.05  # the probability of a false split, which only makes the estimate noisier
_SPLIT_QUANTILES = np.arange(1, 8) / 8  # of a column, at which splits are tested
_MIN_GROUP_SIZE, _MAX_SPLIT_DEPTH = 3, 6
_MAX_BIN_EDGE_COUNT = 24  # with more, the bins are so narrow or improbable that exact values approximate them


@dataclass(frozen=True, eq=False)
class LimitDistribution:
    """Each row's possible limits on one side, with their probabilities. The remaining probability is of no limit."""

    values: Array
    probabilities: Array

    def __getitem__(self, rows: Any) -> LimitDistribution:
        return LimitDistribution(self.values[rows], self.probabilities[rows])


@dataclass(frozen=True, eq=False)
class CensoringWithLimits(Censoring):
    """Between its limits a row is exact or, with its binning probability, interval-censored to a bin of `grid`."""

    lower_limits: LimitDistribution
    upper_limits: LimitDistribution
    grid: Array
    binning_probabilities: Array
    effective_censoring: Censoring  # the same rows, without the bounds from a placeholder or from truncation


def add_censoring_limits(
    design: Design, censoring: Censoring, frequency_weights: Array, support: Support
) -> CensoringWithLimits:
    """Return the responses of `design`, with the limits and bins that are estimated from `censoring`."""
    columns = np.hstack([design.X, *(other.X for other in design.other_matrices.values())])
    attributes: dict[str, Any] = {field.name: getattr(design.censoring, field.name) for field in fields(Censoring)}
    attributes["grid"], attributes["binning_probabilities"] = _build_bin_grids(censoring, frequency_weights)
    is_right_censored, is_left_censored = censoring.kind_masks["above"], censoring.kind_masks["below"]
    if not censoring.is_bounded.any():
        # Current status data: each row was inspected once, at its own bound.
        inspection_times = LimitDistribution(
            np.where(censoring.is_uninformative, -np.inf, censoring.y)[:, None], np.ones((len(frequency_weights), 1))
        )
        return CensoringWithLimits(
            **attributes, lower_limits=inspection_times, upper_limits=inspection_times, effective_censoring=censoring
        )
    support_bounds = np.array([support.lower - support.is_discrete, support.upper])
    right_follow_up = _FollowUp(
        np.where(is_right_censored, censoring.low, censoring.high),
        is_right_censored,
        censoring.window_low,
        np.where(censoring.is_uninformative, -np.inf, censoring.limit_high),
        frequency_weights,
    )
    left_follow_up = _FollowUp(
        -np.where(is_left_censored, censoring.high, censoring.low),
        is_left_censored,
        -censoring.window_high,
        -censoring.limit_low,
        frequency_weights,
    )
    upper_limits, lower_limits = (
        _estimate_upper_limits(right_follow_up, columns, support_bounds),
        _estimate_upper_limits(left_follow_up, columns, -support_bounds[::-1]),
    )
    return CensoringWithLimits(
        **attributes,
        lower_limits=LimitDistribution(-lower_limits.values, lower_limits.probabilities),
        upper_limits=upper_limits,
        effective_censoring=censoring,
    )


def _estimate_upper_limits(follow_up: _FollowUp, columns: Array, support_bounds: Array) -> LimitDistribution:
    """Return each row's upper limits: its known limit, or an earlier one from the reverse Kaplan-Meier estimate."""
    times, is_censored, known_limits = follow_up.times, follow_up.is_censored, follow_up.known_limits
    is_usable = np.isfinite(times)
    is_given = is_usable & (known_limits < np.inf)
    if (
        (is_usable & ~is_given).any()
        and (is_censored & ~follow_up.is_censored_early).any()
        and is_censored[is_given].all()
    ):
        # Limits given only for censored rows add no information, and alone would be biased downwards.
        known_limits, is_given = np.where(is_usable, np.inf, known_limits), np.zeros_like(is_usable)
    elif is_given.any():
        known_limits = np.where(is_usable & is_censored & ~is_given, times, known_limits)
    follow_up, is_unknown = (
        replace(follow_up, known_limits=known_limits),
        is_usable & (known_limits == np.inf) & is_given.any(),
    )
    values, probabilities = _estimate_limits(
        follow_up, columns, is_usable & ~is_unknown, follow_up.entry_times, support_bounds
    )
    if is_unknown.any():
        # Each known limit is an observation of the limits' distribution. An unknown one is at least its row's value.
        is_observed = is_usable & ~is_unknown & ~follow_up.is_censored_early
        limits = replace(
            follow_up,
            times=np.where(is_observed, known_limits, times),
            is_censored=is_censored | is_observed,
            known_limits=np.full(len(known_limits), np.inf),
        )
        estimated = _estimate_limits(limits, columns, is_usable, np.nextafter(times, -np.inf), support_bounds)
        values[is_unknown], probabilities[is_unknown] = (part[is_unknown] for part in estimated)
    values = np.column_stack([np.minimum(values, known_limits[:, None]), known_limits])
    probabilities = np.column_stack([probabilities, (1 - probabilities.sum(1)) * (known_limits < np.inf)])
    # Limits that every row shares are merged, since each costs an integral.
    first_indices = [
        next(j for j in range(k + 1) if (values[:, j] == values[:, k]).all()) for k in range(values.shape[1])
    ]
    probabilities = probabilities @ np.eye(len(first_indices))[first_indices]
    return LimitDistribution(values[:, probabilities.any(0)], probabilities[:, probabilities.any(0)])


def _estimate_limits(
    follow_up: _FollowUp, columns: Array, is_selected: Array, lower_bounds: Array, support_bounds: Array
) -> tuple[Array, Array]:
    """Return nodes and probabilities for the limit of each selected row, given that it exceeds `lower_bounds`."""
    values, probabilities = np.full((len(is_selected), _NODE_COUNT), np.inf), np.zeros((len(is_selected), _NODE_COUNT))
    for rows in _split_into_groups(follow_up, columns, np.flatnonzero(is_selected), _MAX_SPLIT_DEPTH):
        if follow_up.is_censored_early[rows].any():
            values[rows], probabilities[rows] = _build_limit_nodes(
                *follow_up.compute_hazards(rows), lower_bounds[rows], support_bounds
            )
    return values, probabilities


def _build_limit_nodes(points: Array, hazards: Array, entry_times: Array, support_bounds: Array) -> tuple[Array, Array]:
    """Return quadrature nodes among the `points` after each of `entry_times`, with their probabilities."""
    hazards = np.minimum(hazards, 1 - 1e-12)
    cumulative_hazards = np.append(0, np.cumsum(-np.log1p(-hazards)))
    first_indices, stride = (
        np.searchsorted(points, entry_times, side="right"),
        1 + len(points) ** 2 // _MAX_ELEMENT_COUNT,
    )
    distinct_indices, inverse = np.unique(
        np.minimum(-(-first_indices // stride) * stride, len(points) - 1), return_inverse=True
    )
    hazard_increments = cumulative_hazards[:-1] - cumulative_hazards[distinct_indices, None]
    is_later = np.arange(len(points)) >= distinct_indices[:, None]
    hazard_increments = np.where(is_later, hazard_increments, np.inf)
    # The information is smooth in a limit's log distance from the support bounds.
    log_distances = [
        sign * np.log(sign * (points - bound))
        for sign, bound in zip((1, -1), support_bounds, strict=True)
        if np.isfinite(bound)
    ]
    node_indices, weights = compute_gauss_rules(
        np.sum(log_distances, axis=0) if log_distances else points, hazards * np.exp(-hazard_increments), _NODE_COUNT
    )
    return points[node_indices[inverse]], weights[inverse] * -np.expm1(
        cumulative_hazards[first_indices, None] - cumulative_hazards[-1]
    )


@dataclass(frozen=True)
class _FollowUp:
    """Follow-up times, in which censoring is the event of interest."""

    times: Array
    is_censored: Array
    entry_times: Array
    known_limits: Array  # each row's given limit, or infinity
    frequency_weights: Array

    @cached_property
    def is_censored_early(self) -> Array:
        """Whether each row was censored before its known limit."""
        return self.is_censored & (self.times < self.known_limits)

    def compute_hazards(self, rows: Array) -> tuple[Array, Array]:
        """Return the distinct censoring times of `rows` and their hazards. An event precedes a tied censoring time."""
        times, frequency_weights, is_early = (
            self.times[rows],
            self.frequency_weights[rows],
            self.is_censored_early[rows],
        )
        points, inverse = np.unique(times[is_early], return_inverse=True)
        risk_set_changes = np.bincount(
            np.searchsorted(points, self.entry_times[rows]), frequency_weights, len(points) + 1
        )
        risk_set_changes -= np.bincount(self.count_points_at_risk(rows, points), frequency_weights, len(points) + 1)
        censored_counts = np.bincount(inverse, frequency_weights[is_early])
        return points, censored_counts / np.maximum(np.cumsum(risk_set_changes)[:-1], censored_counts)

    def count_points_at_risk(self, rows: Array, points: Array) -> Array:
        """Return how many of `points` each row reached without an event."""
        left, right = (np.searchsorted(points, self.times[rows], side=side) for side in ("left", "right"))
        return np.where(self.is_censored[rows], right, left)

    def compute_residuals(self, rows: Array) -> Array:
        """Return the martingale residuals of censoring. Their sum over a group is the log-rank statistic."""
        points, hazards = self.compute_hazards(rows)
        cumulative_hazards = np.append(0, np.cumsum(hazards))
        return (
            self.is_censored_early[rows]
            - cumulative_hazards[self.count_points_at_risk(rows, points)]
            + cumulative_hazards[np.searchsorted(points, self.entry_times[rows])]
        )


def _split_into_groups(follow_up: _FollowUp, columns: Array, rows: Array, depth: int) -> list[Array]:
    """Split `rows` recursively on the column with the largest log-rank statistic, while that is significant."""
    if not (depth and follow_up.is_censored_early[rows].any()):
        return [rows]
    frequency_weights, residuals = follow_up.frequency_weights[rows], follow_up.compute_residuals(rows)
    total, sum_of_squares, best, test_count = (
        frequency_weights.sum(),
        frequency_weights @ residuals**2,
        (0.0, rows[:0]),
        0,
    )
    for values in columns[rows].T:
        thresholds = np.unique(
            np.append(
                np.quantile(values, _SPLIT_QUANTILES, method="inverted_cdf", weights=frequency_weights), values.min()
            )
        )
        codes = np.searchsorted(thresholds, values)
        sizes, sums = (
            np.cumsum(np.bincount(codes, part, len(thresholds)))[: len(thresholds)]
            for part in (frequency_weights, frequency_weights * residuals)
        )
        for k in np.flatnonzero(np.minimum(sizes, total - sizes) >= _MIN_GROUP_SIZE):
            score = abs(sums[k]) / np.sqrt(sum_of_squares * sizes[k] * (total - sizes[k]) / total**2 + 1e-12)
            best, test_count = (score, codes <= k) if score > best[0] else best, test_count + 1
    if not test_count or best[0] < -special.ndtri(_SPLIT_SIGNIFICANCE / (2 * test_count)):
        return [rows]
    return [
        group for side in (best[1], ~best[1]) for group in _split_into_groups(follow_up, columns, rows[side], depth - 1)
    ]


def _build_bin_grids(censoring: Censoring, frequency_weights: Array) -> tuple[Array, Array]:
    """Return each row's bin edges and binning probability. Without shared edges, its own interval is repeated."""
    is_interval, row_count = censoring.kind_masks["between"], len(frequency_weights)
    if not is_interval.any():
        return np.zeros((row_count, 0)), np.zeros(row_count)
    binning_probabilities = np.full(
        row_count, frequency_weights[is_interval].sum() / frequency_weights[censoring.is_bounded].sum()
    )
    bounds = np.array([censoring.low, censoring.high])[:, ~censoring.kind_masks["exact"]]
    edges = np.unique(bounds[np.isfinite(bounds)])
    if (
        len(edges) <= _MAX_BIN_EDGE_COUNT
        and (
            np.diff(np.searchsorted(edges, [censoring.low[is_interval], censoring.high[is_interval]]), axis=0) == 1
        ).all()
    ):
        if (is_exact := censoring.kind_masks["exact"]).any():
            # Bins may cover only part of the range, such as between the limits of detection and quantitation.
            edges = edges[(edges >= censoring.low[is_interval].min()) & (edges <= censoring.high[is_interval].max())]
            is_in_range = is_interval | (is_exact & (censoring.y > edges[0]) & (censoring.y < edges[-1]))
            binning_probabilities = np.full(
                row_count, frequency_weights[is_interval].sum() / frequency_weights[is_in_range].sum()
            )
        return np.broadcast_to(edges, (row_count, len(edges))), binning_probabilities
    # A wide interval is more likely to contain a value, so the typical width is a harmonic mean.
    widths = np.where(is_interval, censoring.high - censoring.low, np.nan)
    widths[~is_interval] = 1 / np.average(1 / widths[is_interval], weights=frequency_weights[is_interval])
    steps = np.arange(_MAX_BIN_EDGE_COUNT) - _MAX_BIN_EDGE_COUNT // 2
    return np.where(is_interval, censoring.low, censoring.y)[:, None] + widths[:, None] * steps, binning_probabilities
