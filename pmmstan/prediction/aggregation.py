"""Totals, averages and ratios over groups of predicted rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from pmmstan.base.combinations import CombinedEstimand, LinearCombination, build_combined_rule, combine_rows
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import PlugIns, RowMetadata, expand_index
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import MatchedEstimand
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import Range
from pmmstan.errors import DataError, ModelError
from pmmstan.numerics.arrays import Array


def add_level_index(index: pd.Index, rows: RowMetadata) -> pd.Index:
    """Return `index`, which labels groups of data rows, with an extra index level if the response is categorical."""
    return index if rows.levels is None else expand_index(index, rows.levels)


def find_groups(labels: pd.DataFrame) -> tuple[Array, pd.Index]:
    """Return each row's group code, and the labels of the groups."""
    groups = labels.reset_index(drop=True).groupby(list(labels.columns), dropna=False, observed=True)
    return groups.ngroup().to_numpy(), groups.size().index


def _expand_codes(rows: RowMetadata, codes: Array) -> Array:
    """Convert the group codes of the rows of data to those of the predicted rows."""
    return (codes[:, None] * rows.level_count + np.arange(rows.level_count)).ravel()


def aggregate_rows(
    source: MatchedEstimand, labels: pd.DataFrame | None, aggregate: str
) -> tuple[LinearCombination, LinearCombination]:
    """Return each group's "sum" or "mean": from the rows' means, and from each row's sum of new observations."""
    if not len(rows := source.rows):
        raise DataError("There are no rows to aggregate.")
    codes, index = np.zeros(len(rows) // rows.level_count, dtype=int), pd.Index([aggregate])
    if labels is not None:
        codes, index = find_groups(labels)
    codes, index, frequencies = _expand_codes(rows, codes), add_level_index(index, rows), rows.frequency_weights
    factors = rows.trial_counts / (
        np.bincount(codes, frequencies * rows.trial_counts)[codes] if aggregate == "mean" else 1
    )

    def build_combination(entries: Array) -> LinearCombination:
        matrix = sparse.csr_array((entries, (codes, np.arange(len(rows)))), (len(index), len(rows)))
        return combine_rows(source, index, matrix)

    return build_combination(factors * frequencies), build_combination(factors * (frequencies > 0))


def average_groups(source: MatchedEstimand, groups: Array, weights: Array | None = None) -> LinearCombination:
    """Return the weighted average of each group of the rows of data. By default a row counts by its trials."""
    rows, codes = source.rows, _expand_codes(source.rows, groups)
    weights = rows.frequency_weights * rows.trial_counts if weights is None else weights
    matrix = sparse.csr_array((weights / np.bincount(codes, weights)[codes], (codes, np.arange(len(rows)))))
    return combine_rows(source, pd.RangeIndex(matrix.shape[0]), matrix)


def merge_duplicates(combination: LinearCombination, keys: Array) -> LinearCombination:
    """Move the coefficients of the rows of data with equal `keys` to the first of them."""
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    row_count = len(columns := _expand_codes(combination.source.rows, first_indices[groups]))
    merge_matrix = sparse.csr_array((np.ones(row_count), (np.arange(row_count), columns)), (row_count, row_count))
    return combine_rows(combination.source, combination.index, combination.matrix @ merge_matrix)


def build_ratio(parts: LinearCombination, index: pd.Index, is_odds: bool, is_tilted: bool) -> MatchedEstimand:
    """Return the first half of `parts` divided by the second half, or the same for their odds."""
    matching, source_range = parts.source.matching, parts.source.estimand.range
    if is_odds and source_range is not Range.PROBABILITY:
        raise ModelError("An odds ratio compares probabilities, which this target is not. Use kind='ratio'.")
    value_range = Range.REAL if source_range is Range.REAL else Range.POSITIVE
    rows, rule = RowMetadata.from_index(index), build_combined_rule(matching.prior_name, value_range, is_tilted)
    ratio = Ratio(rows=rows, range=value_range, weight_rule=rule, parts=parts, is_odds=is_odds)
    return MatchedEstimand(ratio, matching)


@dataclass(frozen=True, eq=False, kw_only=True)
class Ratio(CombinedEstimand):
    """The first half of `parts` divided by the second half, or the ratio of their odds if `is_odds`."""

    is_odds: bool

    @cached_property
    def operands(self) -> LinearCombination:
        return self.parts.separate_halves()

    def _divide(self, values: Array) -> Array:
        return np.divide(*np.split(values / (1 - values) if self.is_odds else values, 2))

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        return self._divide(self.parts.evaluate_at(np.append(indices, indices + len(self.rows)), draws))

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        sides = self.parts.compute_derivatives(point)
        if self.is_odds:
            reciprocal = 1 / (1 - sides.value)
            curvature = reciprocal**2 * sides.curvature + 2 * reciprocal**3 * point.expansion.compute_variance(sides)
            sides = TargetDerivatives(sides.value * reciprocal, reciprocal[:, None] ** 2 * sides.gradient, curvature)
        values, gradients, curvatures = (np.split(part, 2) for part in (sides.value, sides.gradient, sides.curvature))
        ratio, denominator = values[0] / values[1], values[1]
        gradient = (gradients[0] - ratio[:, None] * gradients[1]) / denominator[:, None]
        covariance = np.vecdot(gradient @ point.expansion.covariance, gradients[1])
        return TargetDerivatives(
            ratio, gradient, (curvatures[0] - ratio * curvatures[1] - 2 * covariance) / denominator
        )

    def compute_plug_ins(self) -> PlugIns:
        sides, point = self.parts.plug_ins, self.parts.source.matching.bias_point
        has_no_mle = np.logical_or(*np.split(sides.has_no_mle, 2))
        corrected = point.correct_bias(self.compute_derivatives(point)) if point else np.nan
        return PlugIns(self._divide(sides.value), np.where(has_no_mle, np.nan, corrected), has_no_mle)

    @property
    def fixed_bounds(self) -> Array:
        if self.range is Range.REAL:
            return super().fixed_bounds
        (lower, upper), find_dependents = self.parts.source.estimand.fixed_bounds.T, self.parts.find_dependents
        vanishes = np.split(~find_dependents(lower != 0), 2)
        diverges = np.split(~find_dependents(upper != 1) if self.is_odds else find_dependents(np.isinf(upper)), 2)
        is_zero, is_infinite = vanishes[0] | diverges[1], diverges[0] | vanishes[1]
        return np.column_stack([np.where(is_zero, 0.0, np.nan), np.where(is_infinite, np.inf, np.nan)])

    def find_infinite_means(self) -> Array:
        pairs = zip(*np.split(self.parts.matrix.toarray(), 2), strict=True)
        return np.array([self.parts.source.estimand.is_ratio_infinite(a, b, self.is_odds) for a, b in pairs])
