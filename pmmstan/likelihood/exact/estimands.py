"""The estimands of a model with exact priors: its aggregate target, and rows of covariates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.combinations import select_quasi_random_indices
from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, ObservationModel, RowMetadata, WeightRule
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import MatchedEstimand
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import Range
from pmmstan.families.distributions import Distribution, build_distribution
from pmmstan.likelihood.exact.context import ExactContext
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.weighted import SortedDraws, normalize_log_weights
from pmmstan.symbolic.numpy_values import Values, evaluate

_MAX_LOG_FOURTH_MOMENT = 8  # a larger one comes from four standard deviations out, where there are few draws


def _get_draw_values(context: ExactContext, draws: Draws, draw_indices: Array | None = None) -> dict[sp.Basic, Any]:
    return context.likelihood.get_values(draws.parameters[draw_indices])


@dataclass(frozen=True, eq=False, kw_only=True)
class AggregateEstimand(Estimand, ObservationModel):
    """The target of independent observations, or the average over covariates. Its weight is part of the prior."""

    context: ExactContext
    is_unmatched: bool = False  # whether that prior needs a tilt, and none exists

    def get_symbol_values(self, indices: Array, draws: Draws) -> Values:
        return _get_draw_values(self.context, draws)

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        shape, inputs = (1, len(draws.parameters)), _get_draw_values(self.context, draws)
        targets = self.context.geometry.aggregate_targets
        values = np.vstack(
            [np.broadcast_to(evaluate(targets[index].guarded_value, inputs), shape) for index in indices]
        )
        # Quadrature does not converge for an integral that is about to diverge.
        return np.where(np.isnan(values) & (values == np.inf).any(1, keepdims=True), np.inf, values)

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        geometry, values = self.context.geometry, self.context.likelihood.get_values(point.parameters)
        field_values = (
            vars(geometry.evaluate_target_derivatives(target, values, point.expansion)).values()
            for target in geometry.aggregate_targets
        )
        return TargetDerivatives(*map(np.concatenate, zip(*field_values, strict=True)))

    def find_infinite_means(self) -> Array:
        return self.context.existence.infinite_means

    def find_diagnostics(self) -> list[Diagnostic]:
        return [Diagnostic(StatusCode.NOT_MATCHED, self.is_unmatched)]

    def reduce_variance(self, values: Array) -> Array:
        """Return bounded values with the same mean, found by quadrature, if the tail dominates the fourth moment."""
        existence = self.context.existence
        if not existence.has_one_parameter or existence.infinite_means.any():
            return values
        check = existence.integrability_check
        log_magnitudes = existence.sampled_objective.build_function(
            self.context.geometry.aggregate_targets[0].log_magnitude
        )(check.points)
        with np.errstate(invalid="ignore"):
            maxima = [
                np.fmax.reduce(check.log_masses.ravel() + order * (log_magnitudes - log_magnitudes[0]))
                for order in (0, 4)
            ]
        is_tail_dominated = self.range is not Range.REAL and maxima[1] - maxima[0] > _MAX_LOG_FOURTH_MOMENT
        if not (check.has_infinite_mean(4 * log_magnitudes)[0] or is_tail_dominated):
            return values
        nodes, log_weights = self.context.matching.prior.build_grid()
        at_nodes, node_weights = self.evaluate_at(np.zeros(1, dtype=int), nodes), normalize_log_weights(log_weights)
        sorted_nodes = SortedDraws(at_nodes, node_weights)
        median, scale = sorted_nodes.compute_quantiles(np.array([0.5])), 4 * sorted_nodes.compute_robust_sd()

        def apply_bound(target: Array) -> Array:
            return median + scale * np.tanh((target - median) / scale)

        return apply_bound(values) + (at_nodes - apply_bound(at_nodes)) @ node_weights

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution | None:
        context, values = self.context, _get_draw_values(self.context, draws, draw_indices)
        if context.family.covariates:
            if context.geometry.row_target is None:
                return None
            _, covariates, row_weights = context.averaged_rows
            row_indices = select_quasi_random_indices(
                row_weights, len(draws.parameters) if draw_indices is None else draw_indices.shape[1]
            )
            values |= {symbol: column[row_indices][None] for symbol, column in covariates.items()}
        return build_distribution(context.family, values, component_indices=indices)


def build_covariate_estimand(
    context: ExactContext, rows: RowMetadata, covariates: dict[sp.Basic, Array]
) -> MatchedEstimand:
    """Return the matched target of `rows`, whose values of each covariate's symbol are in `covariates`."""
    target, covariate_density = context.geometry.row_target, context.geometry.covariate_log_density
    assert target is not None
    log_factor = None if covariate_density == 0 else covariate_density
    rule = WeightRule(
        context.derivation.prior.row_weight, target.guarded_value, target.log_magnitude, log_factor=log_factor
    )
    estimand = CovariateEstimand(
        rows=rows, range=target.range, weight_rule=rule, context=context, covariates=covariates
    )
    return MatchedEstimand(estimand, context.matching)


@dataclass(frozen=True, eq=False, kw_only=True)
class CovariateEstimand(Estimand, ObservationModel):
    """The target at each of some rows of covariate values."""

    context: ExactContext
    covariates: dict[sp.Basic, Array]

    def get_symbol_values(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Values:
        covariates = {symbol: column[indices, None] for symbol, column in self.covariates.items()}
        return _get_draw_values(self.context, draws, draw_indices) | covariates

    def _evaluate_expression(self, expr: sp.Expr | None, indices: Array, draws: Draws) -> Array:
        values = evaluate(expr, self.get_symbol_values(indices, draws))
        return np.broadcast_to(values, (len(indices), len(draws.parameters)))

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        return self._evaluate_expression(self.weight_rule.value, indices, draws)

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        geometry, values = self.context.geometry, self.context.likelihood.get_values(point.parameters) | self.covariates
        assert geometry.row_target is not None
        return geometry.evaluate_target_derivatives(geometry.row_target, values, point.expansion, len(self.rows))

    def find_infinite_means(self) -> Array:
        existence, target, indices = self.context.existence, self.context.geometry.row_target, np.arange(len(self.rows))
        if target and target.conditions:
            return np.full(len(indices), not self.context.derivation.support_conditions)
        check, tail_draws = existence.integrability_check, Draws(existence.tail_parameters)
        masks = (
            check.has_infinite_mean(
                self._evaluate_expression(self.weight_rule.log_magnitude, indices[chunk], tail_draws)
            )
            for chunk in split_into_chunks(len(indices), len(check.points))
        )
        return np.concatenate([np.zeros(0, dtype=bool), *masks])

    def is_ratio_infinite(self, numerator: Array, denominator: Array, is_odds: bool) -> bool:
        existence = self.context.existence
        values = self.evaluate_at(np.arange(len(self.rows)), Draws(existence.tail_parameters))
        with np.errstate(all="ignore"):
            sums = np.array([numerator, denominator]) @ values
            first, second = sums / (1 - sums) if is_odds else sums
            has_sign_change = np.nanmin(second) < 0 < np.nanmax(second)
            return bool(
                has_sign_change or existence.integrability_check.has_infinite_mean(np.log(np.abs(first / second)))[0]
            )

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution:
        return build_distribution(self.context.family, self.get_symbol_values(indices, draws, draw_indices))
