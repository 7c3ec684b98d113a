"""The aggregate target of a model with linear predictors: an average over rows, or an expression in coefficients."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.base.combinations import CombinedEstimand, build_combined_rule, combine_rows, select_quasi_random_indices
from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, ObservationModel, PlugIns, RowMetadata, WeightRule, build_tilt_rule
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import MatchedEstimand
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.rows import CoefficientTarget
from pmmstan.errors import ModelError, format_names
from pmmstan.families.distributions import Distribution
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimands import FamilyEstimand, build_family_estimand
from pmmstan.likelihood.symbol_values import build_covariate_quadrature
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_stacked


def build_aggregate_estimand(context: RowContext) -> Estimand | None:
    """Return the model's single target, or None if each row has its own."""
    spec, geometry, likelihood = context.spec, context.derivation.geometry, context.likelihood
    if geometry is None or spec.each_row:
        return None
    rows = RowMetadata.from_index(index := pd.RangeIndex(1))
    if (target := geometry.coefficient_target) is not None:
        if unknown_names := [name for name in target.columns if name not in likelihood.space.names]:
            raise ModelError(
                f"The target uses {format_names(unknown_names)}, but the parameters are "
                f"{format_names(likelihood.space.names)}. "
                "Put a name that is not a plain word in backticks."
            )
        value_range = target.symbolic_target.range
        rule = build_tilt_rule(value_range) if spec.has_matching_prior else WeightRule()
        return ExpressionEstimand(rows=rows, range=value_range, weight_rule=rule, context=context, target=target)
    if not spec.has_predictors:
        points, row_weights = likelihood.design.frame.iloc[:1], np.ones(1)
    elif spec.covariate_distributions:
        points, row_weights = build_covariate_quadrature(spec, {})
    else:
        points, row_weights = None, likelihood.frequency_weights / likelihood.observation_count
    source = build_family_estimand(context, likelihood.design.build_rows(points))
    return AverageEstimand(
        rows=rows,
        range=source.range,
        weight_rule=replace(
            build_combined_rule(spec.prior, source.range), is_unbounded=source.weight_rule.is_unbounded
        ),
        parts=combine_rows(MatchedEstimand(source, context.matching), index, row_weights[None]),
        source=source,
        row_weights=row_weights,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageEstimand(CombinedEstimand, ObservationModel):
    """The mean over the observed rows, or over the distributions of the covariates."""

    source: FamilyEstimand
    row_weights: Array

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        return self.parts.evaluate_at(indices, draws)

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        return self.parts.compute_derivatives(point)

    def find_pooled(self, point: ExpansionPoint) -> Array:
        return self.parts.find_pooled(point)

    def compute_plug_ins(self) -> PlugIns:
        return self.parts.plug_ins

    @property
    def fixed_bounds(self) -> Array:
        return self.parts.fixed_bounds

    def find_infinite_means(self) -> Array:
        return self.parts.find_dependents(self.source.find_infinite_means())

    def find_diagnostics(self) -> list[Diagnostic]:
        # No weight makes the mean finite if a row's target is infinite at the mode.
        is_infinite = self.source.weight_rule.weight is not None and self.parts.source.get_mask(
            StatusCode.MEAN_INFINITE
        )
        return [
            *super().find_diagnostics(),
            Diagnostic(StatusCode.MEAN_INFINITE, self.parts.find_dependents(is_infinite)),
        ]

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution:
        parameters = draws.parameters if draw_indices is None else draws.parameters[draw_indices[0]]
        source, selected = self.source, select_quasi_random_indices(self.row_weights, len(parameters))
        blocks = (block.take(selected) for block in source.blocks)
        etas = [(np.vecdot(block.X, parameters[:, block.indices]) + block.offset)[None] for block in blocks]
        precision_ratios = draws.get_precision_ratios(draw_indices)
        return source.build_distribution(source.bind_predictors(etas), selected[None], precision_ratios)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpressionEstimand(Estimand):
    """A user-defined expression in the coefficients."""

    context: RowContext
    target: CoefficientTarget

    @property
    def column_indices(self) -> list[int]:
        return [self.context.likelihood.space.names.index(name) for name in self.target.columns]

    @property
    def _argument_indices(self) -> list[int]:
        return [*self.column_indices, *self.context.likelihood.space.linked_parameters]

    def _get_arguments(self, parameters: Array) -> Values:
        return dict(zip(self.target.symbols, parameters[:, self._argument_indices].T, strict=True))

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        values = evaluate(self.target.symbolic_target.value, self._get_arguments(draws.parameters))
        return np.broadcast_to(values, (len(indices), len(draws.parameters)))

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        target, selection = self.target.symbolic_target, np.eye(len(point.parameters))[self._argument_indices]
        expressions, argument_count = [target.guarded_value, *target.gradient, *target.hessian], len(selection)
        results = evaluate_stacked(expressions, self._get_arguments(point.parameters[None]), (1,))
        hessians = selection.T @ results[:, argument_count + 1 :].reshape(1, argument_count, argument_count) @ selection
        return point.transform_derivatives(results[:, 0], results[:, 1 : argument_count + 1] @ selection, hessians)

    def find_infinite_means(self) -> Array:
        target, matching = self.target.symbolic_target, self.context.matching
        if target.has_pole or not target.value.has(sp.exp):
            return np.array([target.has_pole])
        derivatives, blocks = self.compute_derivatives(matching.central_point), self.context.likelihood.blocks
        log_gradient = derivatives.gradient / np.abs(derivatives.value[:, None])
        used_blocks = [
            (k, block) for k, block in enumerate(blocks) if not k or np.isin(block.indices, self.column_indices).any()
        ]
        return np.any(
            [
                matching.mean_existence.is_exponential_mean_infinite(log_gradient[:, block.indices], k)
                for k, block in used_blocks
            ],
            0,
        )
