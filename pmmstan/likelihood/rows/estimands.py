"""The estimands of a model with linear predictors: rows, their average, and an expression in the coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, ObservationModel, PlugIns, RowMetadata, WeightRule
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.data.design import NewRows
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.rows import RowGeometry
from pmmstan.derivation.symbolic_target import Range
from pmmstan.families.distributions import Distribution
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.censoring_limits import CensoringWithLimits
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.extrapolation import (
    find_extrapolated,
    find_observed_range,
    find_unobserved,
    get_target_range,
)
from pmmstan.likelihood.rows.layout import Block
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.numerics.arrays import Array
from pmmstan.priors.regression import LOG_DETERMINANT
from pmmstan.symbolic.algebra import depends_on
from pmmstan.symbolic.limits import evaluate_limit
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_stacked


def apply_chain_rule(
    point: ExpansionPoint, values: Array, gradients: Array, hessians: Array, contrast_matrices: Sequence[Array]
) -> TargetDerivatives:
    """Convert derivatives with respect to k linear functions of the coefficients. `gradients` has shape (rows, k)."""
    contrast_matrices, covariance = [matrix @ point.basis for matrix in contrast_matrices], point.expansion.covariance
    gradient, curvature = np.zeros((len(values), len(covariance))), np.zeros(len(values))
    for j, matrix in enumerate(contrast_matrices):
        gradient += gradients[:, [j]] * matrix
        covariances = matrix @ covariance
        curvature += sum(hessians[:, j, r] * np.vecdot(covariances, other) for r, other in enumerate(contrast_matrices))
    return TargetDerivatives(values, gradient, curvature)


def evaluate_predictors(
    blocks: Sequence[Block], indices: Array, parameters: Array, draw_indices: Array | None = None
) -> list[Array]:
    """Return each predictor as (rows, draws), or at each row's own `draw_indices`. A constant has no link applied."""
    predictors = []
    for block in (block.take(indices) for block in blocks):
        coefficients = parameters[:, block.indices]
        if draw_indices is not None and draw_indices.shape[1] * coefficients.shape[1] < len(coefficients):
            eta = (coefficients[draw_indices] @ block.X[:, :, None])[..., 0]
        else:
            eta = block.X @ coefficients.T
            eta = eta if draw_indices is None else np.take_along_axis(eta, draw_indices, axis=1)
        predictors.append(eta + block.offset[:, None] if block.offset.any() else eta)
    return predictors


def build_family_estimand(context: RowContext, new_rows: NewRows) -> FamilyEstimand:
    model, prior = context.likelihood.model, context.derivation.prior
    assert isinstance(model, FamilyRows)
    target, family = model.geometry.target, model.geometry.family
    observation_counts = new_rows.var_weights * (
        context.spec.family.fixed_values.get("trials", 1) if new_rows.trials is None else new_rows.trials
    )
    trial_counts = (
        observation_counts
        if family.discrete and family.support_bounds[1].is_finite
        else np.ones(len(observation_counts))
    )
    # Under other links, a weight of 0 at the mode means that the target is infinite there.
    undefined_code = StatusCode.OUTSIDE_MODEL if context.is_link_bounded else StatusCode.MEAN_INFINITE
    return FamilyEstimand(
        rows=RowMetadata(
            new_rows.index, new_rows.is_missing, new_rows.is_inestimable, new_rows.freq_weights, trial_counts
        ),
        range=target.range,
        weight_rule=WeightRule(
            prior.row_weight, target.guarded_value, target.log_magnitude, prior.is_unbounded, undefined_code
        ),
        context=context,
        model=replace(model, constants={**model.constants, **context.constants}),
        new_rows=new_rows,
        blocks=context.likelihood.space.build_blocks(new_rows),
        observation_counts=observation_counts,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class FamilyEstimand(Estimand, ObservationModel):
    """The target of each row's distribution."""

    context: RowContext
    model: FamilyRows
    new_rows: NewRows
    blocks: Sequence[Block]
    observation_counts: Array  # the number of observations that each row's response is the average of

    @property
    def geometry(self) -> RowGeometry:
        return self.model.geometry

    def bind_predictors(self, etas: Sequence[Array]) -> dict[sp.Basic, Any]:
        """Return the values of the symbols, from the result of `evaluate_predictors`."""
        pairs = zip(self.geometry.predictors, etas, strict=True)
        return {**self.model.constants} | {
            predictor.symbol: eta if predictor.is_constant else predictor.evaluate_at(eta) for predictor, eta in pairs
        }

    def get_symbol_values(self, indices: Array, draws: Draws) -> Values:
        etas = evaluate_predictors(self.blocks, indices, draws.parameters)
        return self.bind_predictors(etas) | {LOG_DETERMINANT: draws.log_determinant}

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        values = evaluate(self.weight_rule.value, self.get_symbol_values(indices, draws))
        return np.broadcast_to(values, (len(indices), len(draws.parameters)))

    def get_linear_forms(self, indices: Array) -> Array | None:
        return None if self._has_other_predictors else self.new_rows.X[indices]

    @cached_property
    def _has_other_predictors(self) -> bool:
        rule = self.weight_rule
        return depends_on(sp.Tuple(rule.value, rule.weight.log_weight if rule.weight else 0), self.geometry.symbols[1:])

    @cached_property
    def _orthonormal_columns(self) -> list[Array]:
        basis = self.context.likelihood.basis
        return [block.X @ basis[np.ix_(block.indices, block.indices)] for block in self.blocks]

    def _get_values_at(self, parameters: Array, shift: Any = 0.0) -> Values:
        """Return the symbols' values at one parameter vector. `shift` is added to the main predictor."""
        main, *others = (
            block.evaluate_at(self.context.likelihood.space.to_coefficients(parameters)) for block in self.blocks
        )
        return self.model.bind_predictors([main + shift, *others])

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        target, predictor_count, row_count = self.geometry.target, len(self.blocks), len(self.rows)
        if not row_count:
            return TargetDerivatives(np.zeros(0), np.zeros((0, point.basis.shape[1])), np.zeros(0))
        expressions = [target.guarded_value, *target.gradient, *target.hessian]
        results = evaluate_stacked(expressions, self._get_values_at(point.parameters), (row_count,))
        gradients, hessians = (
            results[:, 1 : predictor_count + 1],
            results[:, predictor_count + 1 :].reshape(row_count, predictor_count, predictor_count),
        )
        jacobians, log_derivatives = (
            point.space.compute_jacobians(point.parameters),
            point.space.compute_log_jacobian_derivatives(point.parameters),
        )
        used_indices, contrast_matrices = [k for k, derivative in enumerate(target.gradient) if derivative != 0], []
        for k, block in ((k, self.blocks[k]) for k in used_indices):
            contrast_matrices.append(block.build_contrast_matrix(len(block.X), len(point.parameters)))
            if block.is_constant:  # the target's derivatives are with respect to the parameter, not its link
                contrast_matrices[-1] *= jacobians[block.indices[0]]
                hessians[:, k, k] += gradients[:, k] * log_derivatives[block.indices[0]] / jacobians[block.indices[0]]
        return apply_chain_rule(
            point,
            results[:, 0],
            gradients[:, used_indices],
            hessians[:, used_indices][:, :, used_indices],
            contrast_matrices,
        )

    def evaluate_at_mle(self, expr: sp.Expr) -> Array:
        """Return an expression in the predictors at the MLE, or its limit under separation."""
        if (separation := self.context.estimate.separation) is None:
            return evaluate(expr, self._get_values_at(self.context.matching.central_parameters))
        parameters = separation.unseparated_point.parameters
        return evaluate_limit(lambda shift: evaluate(expr, self._get_values_at(parameters, shift)), self._limits)

    @cached_property
    def _limits(self) -> Array:
        assert self.context.estimate.separation is not None
        return self.context.estimate.separation.compute_limits(np.nan_to_num(self.new_rows.X))

    def compute_plug_ins(self) -> PlugIns | None:
        if self.context.estimate.separation is None:
            return None
        value, point = self.evaluate_at_mle(self.weight_rule.value), self.context.matching.bias_point
        corrected = point.correct_bias(self.compute_derivatives(point)) if point else np.nan
        no_mle = (self._limits != 0) | np.isnan(value)
        return PlugIns(value, np.where(no_mle, np.nan, corrected), no_mle)

    @cached_property
    def fixed_bounds(self) -> Array:
        bounds, context = super().fixed_bounds, self.context
        if context.estimate.separation is not None and context.spec.censoring:
            mode = context.matching.prior.center_parameters
            at_mode, shifted = (
                evaluate(self.weight_rule.value, self._get_values_at(mode, shift))
                for shift in (0.0, np.sign(self._limits))
            )
            bounds[shifted < at_mode, 0], bounds[shifted > at_mode, 1] = get_target_range(context.spec)
        return bounds

    def find_extrapolation(self, draws: Draws, log_weights: Array) -> list[Diagnostic]:
        context, censoring = self.context, self.context.likelihood.censoring
        if not (isinstance(censoring, CensoringWithLimits) and len(self.rows)):
            return []
        parameters = context.matching.central_parameters
        distribution = self.get_distribution(np.arange(len(self.rows)), Draws(parameters[None]))
        values = np.broadcast_to(evaluate(self.weight_rule.value, self._get_values_at(parameters)), len(self.rows))
        observed_range = find_observed_range(context.likelihood.design, censoring.effective_censoring, self.new_rows)
        diagnostics = [find_unobserved(self, draws, log_weights, observed_range)] if censoring.is_truncated else []
        diagnostics += find_extrapolated(
            censoring.effective_censoring, observed_range, distribution, context.spec, values
        )
        return [
            replace(diagnostic, mask=diagnostic.mask & np.isnan(self.fixed_bounds).all(1)) for diagnostic in diagnostics
        ]

    def find_infinite_means(self) -> Array:
        if not (self.weight_rule.is_unbounded and len(self.rows)):
            return np.zeros(len(self.rows), dtype=bool)
        return np.broadcast_to(
            self.context.matching.mean_existence.is_target_mean_infinite(self._orthonormal_columns), len(self.rows)
        )

    def is_ratio_infinite(self, numerator: Array, denominator: Array, is_odds: bool) -> bool:
        link = LINKS[str(self.context.spec.link)]
        if self.range is Range.REAL or link.is_identity or link.min_eta is not None:
            return True
        # Near 0 every link here is roughly exponential, and by Jensen's inequality the average row decides.
        coefficients = (numerator if self.weight_rule.is_unbounded or is_odds else 0) - denominator
        contrast = coefficients @ self._orthonormal_columns[0]
        return bool(self.context.matching.mean_existence.is_exponential_mean_infinite(contrast[None])[0])

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution:
        values = self.bind_predictors(evaluate_predictors(self.blocks, indices, draws.parameters, draw_indices))
        return self.build_distribution(values, indices[:, None], draws.get_precision_ratios(draw_indices))

    def build_distribution(self, values: Values, indices: Array, frequency_weights: Any = 1.0) -> Distribution:
        """Return the distribution of the average of `frequency_weights` responses in each row at `indices`."""
        return self.model.build_distribution(
            values, self.observation_counts[indices] * frequency_weights / self.context.likelihood.dispersion
        )

    @cached_property
    def is_indicator(self) -> bool:
        family = self.geometry.family
        is_binary = family.is_count_valued and family.support_bounds == (0, 1) and (self.observation_counts == 1).all()
        return bool(is_binary and self.context.spec.target.kind == "mean")

    def compute_exact_intervals(self, probabilities: Array) -> dict[str, Array]:
        """Return Student's t intervals for the target and a new response under least squares, and otherwise none."""
        geometry, glm, likelihood = self.geometry, self.geometry.glm, self.context.likelihood
        if glm is None or not glm.is_least_squares:
            return {}
        point, target = self.context.matching.central_point, self.weight_rule.value
        precision = evaluate(
            glm.information / geometry.v, likelihood.get_symbol_values(likelihood.to_points(point.parameters))
        )
        scores = special.ndtri(probabilities)
        if glm.dispersion is not None:
            degrees_of_freedom = likelihood.observation_count - likelihood.column_count
            scores = special.stdtrit(degrees_of_freedom, probabilities) * np.sqrt(
                likelihood.observation_count / degrees_of_freedom
            )
        covariance = (
            point.expansion.covariance[: likelihood.column_count, : likelihood.column_count]
            / likelihood.observation_count
        )
        variance = np.vecdot(self._orthonormal_columns[0] @ covariance, self._orthonormal_columns[0])
        eta = self._get_values_at(point.parameters)[geometry.eta][:, None]
        # The quantile at 1/2 inverts any transformation of the response.
        median = geometry.family.parse_expression(str(geometry.family.quantile), q=sp.S.Half)
        quantities = {"observation": (median, variance + 1 / (precision * self.observation_counts))}
        if not target.has(glm.dispersion) and self.context.spec.target.kind in ("mean", "quantile", "expression"):
            quantities["target"] = (target, variance)
        constants = {**self.model.constants, glm.dispersion: 1.0}
        return {
            name: evaluate(expr, constants | {geometry.eta: eta + np.sqrt(variances)[:, None] * scores})
            for name, (expr, variances) in quantities.items()
        }

    def draw_totals(
        self, indices: Array, frequency_weights: Array, draws: Draws, generator: np.random.Generator
    ) -> Array | None:
        if not (self.geometry.family.discrete and self.context.spec.regression.total_distribution):
            return super().draw_totals(indices, frequency_weights, draws, generator)
        values, precision = (
            self.get_symbol_values(indices, draws),
            np.maximum(frequency_weights, 1e-9) * draws.get_precision_ratios(),
        )
        return frequency_weights * self.build_distribution(values, indices[:, None], precision).draw_values(generator)
