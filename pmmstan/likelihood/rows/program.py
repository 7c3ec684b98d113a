"""The Stan program of a model with linear predictors, bound to its data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.draws import Draws
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.program import SURROGATE_COLUMN_COUNT, BoundProgram, ProgramFlags, collect_inputs
from pmmstan.derivation.rows import GlmTerms
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimate import RowEstimate
from pmmstan.likelihood.rows.likelihood import compute_third_derivatives
from pmmstan.likelihood.rows.prior import MAX_LOG_WEIGHT_SD, SD_SUBSET, RowPrior
from pmmstan.likelihood.rows.program_data import build_program_data, build_row_columns, count_tail_integrals
from pmmstan.likelihood.traits import build_traits
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.control_variates import Skewness, SmoothWeight

_MIN_SURROGATE_COST = 4000  # rows times squared columns
_MAX_SURROGATE_ERROR = 0.2  # columns**1.5 / rows, under which the surrogate is faster even for a cheap determinant
_MAX_NUMPY_ROW_COUNT = 500  # above this, least squares in Stan, whose cost is independent of the rows, is faster
_INTEGRAL_COST = 300  # of a row whose tail Stan integrates
_WEAK_ROW_COUNT = 5  # for each predictor. A long tail needs an extreme row or a rare level, and those come first
_DIFFERENCE_STEP = 1e-3  # of a row's predictor
_MIN_UNSKEWED_ROW_COUNT = 2500  # for each parameter, from which linear control variates are enough
_PERFECT_LOG_LIKELIHOOD = -0.01  # above which every row is classified correctly
_MIN_SEPARATED_ROW_COUNT = 3  # for each parameter. With fewer there are no ridges, and Stan is the more precise


def can_use_surrogate(estimate: RowEstimate, glm: GlmTerms | None) -> bool:
    """Return whether sampling with a surrogate of the determinant is likely to be faster."""
    likelihood, column_count, separation = estimate.likelihood, estimate.likelihood.column_count, estimate.separation
    is_accurate = (
        estimate.parameters is not None and column_count**1.5 < _MAX_SURROGATE_ERROR * likelihood.observation_count
    )
    # Under complete separation the determinant alone shapes the posterior.
    is_separated = (
        separation is not None
        and separation.null_space.shape[1] == column_count
        and column_count < SURROGATE_COLUMN_COUNT
    )
    is_faster = is_accurate or len(likelihood.y) * column_count**2 > _MIN_SURROGATE_COST
    return bool(glm and glm.has_variable_weight) and is_faster and not is_separated


def _is_completely_separated(estimate: RowEstimate, glm: GlmTerms | None) -> bool:
    likelihood, separation = estimate.likelihood, estimate.separation
    min_row_count = _MIN_SEPARATED_ROW_COUNT * likelihood.dimension
    if likelihood.design.levels is not None and estimate.limit is not None:
        return bool(likelihood.evaluate_at(estimate.limit.final_parameters[None])[0] > _PERFECT_LOG_LIKELIHOOD)
    if separation is None or not (glm and glm.has_variable_weight):
        return False
    return separation.null_space.shape[1] == likelihood.dimension and len(separation.separated_rows) >= min_row_count


def build_row_program(context: RowContext, aggregate_target: MatchedEstimand | None) -> RowProgram:
    likelihood, prior, geometry = context.likelihood, context.matching.prior, context.derivation.geometry
    glm, column_count, dimension = geometry.glm if geometry else None, likelihood.column_count, likelihood.dimension
    row_cost = 2 + column_count / 10 if glm else 2 * (1 + likelihood.model.predictor_count) + dimension / 10
    cost = column_count**2 / 10 if glm and glm.is_least_squares else len(likelihood.y) * row_cost
    cost += _INTEGRAL_COST * count_tail_integrals(likelihood)
    traits = build_traits(
        context.spec, context.family, cost, context.is_link_bounded or likelihood.model.has_variable_support
    )
    is_separated = _is_completely_separated(context.estimate, glm)
    traits = replace(
        traits,
        vanishes_at_boundary=likelihood.model.has_variable_support,
        has_varying_scale=is_separated or traits.has_ridge or context.is_link_bounded,
        has_separation_ridges=is_separated,
        has_surrogate=prior.has_surrogate,
        contains_interval_prior=context.derivation.prior.has_interval_prior and not context.interval_prior.draw_terms,
    )
    density = PosteriorDensity(prior, aggregate_target)
    return RowProgram(source=context.derivation.program, density=density, traits=traits, context=context)


@dataclass(frozen=True, eq=False, kw_only=True)
class RowProgram(BoundProgram):
    """The Stan program with its data, and the NumPy versions of its gradient and weights."""

    context: RowContext

    def _select_prior(self, flags: ProgramFlags) -> RowPrior:
        """Return the prior whose posterior centres a run with `flags`."""
        base, is_switched = (
            self.context.matching.prior,
            flags.for_intervals and self.context.derivation.prior.has_interval_prior,
        )
        return self.context.interval_prior if is_switched or not base.has_mode else base

    @property
    def _contains_target_weight(self) -> bool:
        symbolic = self.context.derivation.prior
        return symbolic.samples_aggregate_weight and self.context.matching.prior.expr == symbolic.base

    @cached_property
    def _symbol_values(self) -> dict[sp.Basic, Any]:
        context, constants = self.context, self.density.target.constants if self.density.target else {}
        columns = build_row_columns(context.likelihood, context.derivation.geometry, self.source)
        return {**context.constants} | columns | {symbol: float(values[0]) for symbol, values in constants.items()}

    def build_data(self, flags: ProgramFlags, rows: MatchedEstimand | None = None) -> dict[str, Any]:
        estimands = (None if matched is None else matched.estimand for matched in (self.density.target, rows))
        data = build_program_data(self.context, self._select_prior(flags), flags, *estimands)
        return collect_inputs(self.source, self._symbol_values, rows, {}) | data

    def complete_draws(self, parameters: Array, flags: ProgramFlags) -> tuple[Draws, Array]:
        context, draws, log_weights = self.context, Draws(parameters), np.zeros(len(parameters))
        if flags.defer:
            draws, log_weights = self._correct_surrogate(parameters, flags)
        elif not flags.for_intervals and (
            context.matching.prior is not context.interval_prior or context.is_link_bounded
        ):
            draws = context.matching.prior.build_draws(parameters)
        if flags.for_intervals or self._contains_target_weight:
            return draws, log_weights
        return draws, log_weights + self.density.compute_log_weight(draws)

    def _correct_surrogate(self, parameters: Array, flags: ProgramFlags) -> tuple[Draws, Array]:
        """Return the draws with their determinants, and the log of the prior divided by that with the surrogate."""
        likelihood, prior = self.context.likelihood, self._select_prior(flags)
        determinant, approximation, power = prior.determinant, prior.whitening_approximation, prior.determinant_power
        assert determinant is not None
        points, surrogate = likelihood.to_points(parameters), prior.get_surrogate(flags.bend)

        def evaluate_determinant(subset: Array, has_gradient: bool) -> tuple[Array, Array]:
            results = determinant.evaluate_at(subset, approximation, is_approximate=True, has_gradient=has_gradient)
            return results, power * (results[:, 0] - surrogate.evaluate_at(subset))

        # The gradient doubles the work. Rare levels can make the weight vary however many rows there are.
        is_variable = not flags.for_intervals and (
            likelihood.column_count**1.5 > MAX_LOG_WEIGHT_SD * likelihood.observation_count
            or evaluate_determinant(points[SD_SUBSET], False)[1].std() > MAX_LOG_WEIGHT_SD
        )
        results, log_weights = evaluate_determinant(points, bool(is_variable))
        if not (is_variable and np.isfinite(results).all()):
            return Draws(parameters, results[:, 0].copy()), log_weights
        weight = SmoothWeight(
            log_weights,
            power * (results[:, 1:] - surrogate.compute_gradients(points) @ approximation.covariance_factor),
        )
        return Draws(parameters, results[:, 0].copy(), weight, results[:, 1:]), log_weights

    @property
    def has_gradient(self) -> bool:
        geometry, row_count = self.context.derivation.geometry, len(self.context.likelihood.y)
        is_least_squares = geometry and geometry.glm and geometry.glm.is_least_squares
        return not (self._contains_target_weight or (is_least_squares and row_count > _MAX_NUMPY_ROW_COUNT))

    def compute_gradient(self, parameters: Array, flags: ProgramFlags) -> Array:
        return self._select_prior(flags).compute_position_gradient(parameters, flags)

    @cached_property
    def weak_directions(self) -> Array:
        """The directions that move the least certain predictors of the rows."""
        directions = []
        for block in self.context.likelihood.blocks:
            contrasts = block.X @ self.context.matching.prior.normal_approximation.covariance_factor[block.indices]
            norms, indices = np.unique(np.linalg.norm(contrasts, axis=1).astype(np.float32), return_index=True)
            directions.append(contrasts[indices[norms > 0][-_WEAK_ROW_COUNT:]])
        return (contrasts := np.vstack(directions)) / np.linalg.norm(contrasts, axis=1, keepdims=True)

    @property
    def init_radius(self) -> float:
        if not self.context.is_link_bounded:
            return super().init_radius
        likelihood, approximation = self.context.likelihood, self.context.matching.prior.normal_approximation
        changes = np.abs(likelihood.columns @ approximation.covariance_factor[: likelihood.column_count]).sum(1)
        return min(super().init_radius, likelihood.compute_max_step(approximation.point, changes))

    @property
    def skewness(self) -> Skewness | None:
        likelihood, prior = self.context.likelihood, self.context.matching.prior
        if prior.determinant is None or likelihood.observation_count >= _MIN_UNSKEWED_ROW_COUNT * likelihood.dimension:
            return None
        scales = (
            np.abs(likelihood.blocks[0].evaluate_at(prior.normal_approximation.point))
            if self.context.is_link_bounded
            else np.ones(1)
        )
        third_derivatives = compute_third_derivatives(
            likelihood, prior.normal_approximation.point, 0, _DIFFERENCE_STEP * scales
        )[:, 0, 0]
        return Skewness(
            prior.determinant.whiten_columns(prior.normal_approximation), likelihood.weights * third_derivatives
        )
