"""Functions of several rows. A linear one needs no prior of its own; a ratio, or the paper's average, has one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp
from scipy import sparse

from pmmstan.base.diagnostics import UNUSABLE_CODES, Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, PlugIns, WeightRule
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import MatchedEstimand
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import Range, build_placeholder_target
from pmmstan.numerics.arrays import Array, generate_golden_sequence, split_into_chunks
from pmmstan.priors.weights import Weight

_PERFECT_CORRELATION = 1 + 1e-9  # sum of standard errors / standard error of the sum, allowing for rounding


@dataclass(frozen=True, eq=False)
class LinearCombination:
    """Totals, averages and differences. Each is a row of `matrix` times the rows of `source`, and so is its mean."""

    source: MatchedEstimand
    index: pd.Index
    matrix: sparse.csr_array
    operands: LinearCombination | None = None  # of differences: all the minuends, and then all the subtrahends

    def find_dependents(self, mask: Array | bool) -> Array:
        """Return which combinations contain a row of `source` for which `mask` is true."""
        return abs(self.matrix) @ np.broadcast_to(mask, len(self.source)) > 0

    def subtract_halves(self, index: pd.Index) -> LinearCombination:
        """Return the first half of the combinations less the second half."""
        return replace(combine_rows(self.source, index, self._difference), operands=self.separate_halves())

    @property
    def _difference(self) -> sparse.csr_array:
        return self.matrix[: len(self.index) // 2] - self.matrix[len(self.index) // 2 :]

    def separate_halves(self) -> LinearCombination:
        """Return the two halves without what they have in common, so that no row is in both."""
        halves = [self._difference.maximum(0), (-self._difference).maximum(0)]
        return combine_rows(self.source, self.index, sparse.vstack(halves))

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        """Return the combinations at `indices`, with the shape (combinations, draws)."""
        matrix = self.matrix[indices].tocsc()
        members, totals = np.flatnonzero(np.diff(matrix.indptr)), np.zeros((len(indices), len(draws.parameters)))
        for chunk in split_into_chunks(len(members), len(draws.parameters)):
            totals += matrix[:, members[chunk]] @ self.source.evaluate_at(members[chunk], draws)
        return totals

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        return self._combine_derivatives(self.source.estimand.compute_derivatives(point))

    def _combine_derivatives(self, rows: TargetDerivatives) -> TargetDerivatives:
        return TargetDerivatives(self.matrix @ rows.value, self.matrix @ rows.gradient, self.matrix @ rows.curvature)

    @cached_property
    def limits(self) -> Array:
        """The range of each combination. That of a difference is the real line."""
        is_sum = self.matrix.min(axis=1).toarray() >= 0
        sum_limits = np.outer(self.matrix.sum(1), self.source.estimand.range.limits)
        return np.where(is_sum[:, None], sum_limits, [-np.inf, np.inf])

    def compute_error_ratios(self, point: ExpansionPoint) -> Array:
        """Return each combination's standard error, divided by its value for perfectly correlated members."""
        rows = self.source.estimand.compute_derivatives(point)
        row_errors, errors = (
            np.sqrt(point.expansion.compute_variance(derivatives))
            for derivatives in (rows, self._combine_derivatives(rows))
        )
        return errors / (abs(self.matrix) @ row_errors)

    def find_pooled(self, point: ExpansionPoint) -> Array:
        """Return false where the members are perfectly correlated, so that the combination has their interval."""
        return _PERFECT_CORRELATION * self.compute_error_ratios(point) < 1

    @property
    def fixed_bounds(self) -> Array:
        """See `Estimand.fixed_bounds`. A sum of several rows inherits only their infinite bounds."""
        bounds = self.source.estimand.fixed_bounds
        if len(bounds) == 1:
            return self.matrix.toarray() * bounds
        added, subtracted = (abs(self.matrix.multiply(sign * self.matrix > 0)) for sign in (1, -1))
        lower, upper = (added @ np.isinf(bounds[:, k]) + subtracted @ np.isinf(bounds[:, 1 - k]) > 0 for k in (0, 1))
        return np.column_stack([np.where(lower, -np.inf, np.nan), np.where(upper, np.inf, np.nan)])

    @property
    def plug_ins(self) -> PlugIns:
        rows = self.source.plug_ins
        return PlugIns(self.matrix @ rows.value, self.matrix @ rows.corrected, self.find_dependents(rows.has_no_mle))

    def combine_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Give each combination the diagnostics of its members. One with a NaN coefficient has a missing input."""
        inherited = (replace(diagnostic, mask=self.find_dependents(diagnostic.mask)) for diagnostic in diagnostics)
        return [Diagnostic(StatusCode.MISSING_INPUT, np.isnan(self.matrix.sum(1))), *inherited]


def combine_rows(source: MatchedEstimand, index: pd.Index, coefficients: Any) -> LinearCombination:
    """Return the combinations in the rows of `coefficients`, which is a dense or a sparse matrix."""
    matrix = sparse.csr_array(coefficients)
    matrix.eliminate_zeros()
    return LinearCombination(source, index, matrix)


@dataclass(frozen=True, eq=False, kw_only=True)
class CombinedEstimand(Estimand):
    """A function of `parts`, with a prior matched to it. Each block of `len(rows)` combinations is an argument."""

    parts: LinearCombination

    @property
    def limits(self) -> Array:
        return np.broadcast_to(self.range.limits, (len(self.rows), 2))

    @property
    def operands(self) -> LinearCombination | None:
        """The sums that a ratio compares."""
        return None

    def find_pooled(self, point: ExpansionPoint) -> Array:
        """Return which rows are functions of several rows that the data estimate separately."""
        return np.ones(len(self.rows), dtype=bool)

    def _inherit_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        combined = self.parts.combine_diagnostics(diagnostics)
        return [
            replace(diagnostic, mask=np.reshape(diagnostic.mask, (-1, len(self.rows))).any(0))
            for diagnostic in combined
        ]

    def find_diagnostics(self) -> list[Diagnostic]:
        return self._inherit_diagnostics(
            diagnostic for diagnostic in self.parts.source.diagnostics if diagnostic.code in UNUSABLE_CODES
        )

    def find_extrapolation(self, draws: Draws, log_weights: Array) -> list[Diagnostic]:
        return self._inherit_diagnostics(self.parts.source.estimand.find_extrapolation(draws, log_weights))


def build_combined_rule(prior_name: str, value_range: Range, is_tilted: bool = True) -> WeightRule:
    """Return the weight rule of a `CombinedEstimand`. Without a tilt, the weight only keeps its mean finite."""
    target = build_placeholder_target(value_range)
    weight = Weight.from_target(target) if is_tilted else Weight(sp.S.Zero, target.log_magnitude)
    return WeightRule(weight if prior_name in ("pmm", "aup") else None, undefined_code=None)


def select_quasi_random_indices(weights: Array, index_count: int) -> Array:
    """Return `index_count` indices, any consecutive run of which has frequencies close to `weights`."""
    uniforms = generate_golden_sequence(index_count)
    return np.minimum(np.searchsorted(np.cumsum(weights) / weights.sum(), uniforms), len(weights) - 1)
