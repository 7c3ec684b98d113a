"""The priors of a model with linear predictors: the expression that the Stan program contains, in NumPy."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy as sp

from pmmstan.base.draws import Draws
from pmmstan.base.program import ProgramFlags
from pmmstan.derivation.rows import derive_link_derivatives
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.determinant import CategoricalJeffreysPrior, Determinant
from pmmstan.likelihood.rows.dispersion_adjustment import DispersionAdjustment
from pmmstan.likelihood.rows.estimate import RowEstimate
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.quasi_dispersion import UncertainDispersion
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.sech_prior import SechPrior
from pmmstan.likelihood.rows.surrogate import DeterminantSurrogate
from pmmstan.likelihood.rows.truncation_ridge import find_ridge
from pmmstan.likelihood.term_prior import NormalApproximation, PriorTerm, TermPrior
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives, add_derivatives, compute_covariance_factor
from pmmstan.priors.regression import LEVERAGE_SUM, LOG_DETERMINANT, RegressionPrior
from pmmstan.symbolic.numpy_values import evaluate_stacked

MAX_LOG_WEIGHT_SD = 0.02  # that of the surrogate's log weight is about columns**1.5 / rows in a balanced design
SD_SUBSET = slice(None, None, 32)  # of the draws: enough to estimate that standard deviation


@dataclass(frozen=True, eq=False)
class ConstantsTerm:
    """A log density in the parameters that have no formula."""

    likelihood: RowLikelihood
    expr: sp.Expr

    def _differentiate(self, points: Array, order: int) -> Array:
        model, constants = self.likelihood.model, self.likelihood.space.linked_parameters
        assert isinstance(model, FamilyRows)
        values = model.bind_predictors([points[..., block.indices[0]] for block in self.likelihood.blocks])
        return evaluate_stacked(
            derive_link_derivatives(self.expr, tuple(constants.values()))[order], values, points.shape[:-1]
        )

    def compute_log_density(self, points: Array) -> Array:
        return self._differentiate(points, 0)[..., 0]

    def compute_gradient(self, points: Array) -> Array:
        gradient = np.zeros(points.shape)
        gradient[..., list(self.likelihood.space.linked_parameters)] = self._differentiate(points, 1)
        return gradient

    def __call__(self, point: Array) -> Derivatives:
        hessian, indices = np.zeros((len(point), len(point))), np.array([*self.likelihood.space.linked_parameters], int)
        rows, columns = (indices[part] for part in np.triu_indices(len(indices)))
        hessian[rows, columns] = hessian[columns, rows] = self._differentiate(point, 2)
        return float(self.compute_log_density(point)), self.compute_gradient(point), hessian


@dataclass(frozen=True, eq=False)
class LinearTerm:
    """A log density that is linear in the point."""

    coefficients: Array

    def compute_log_density(self, points: Array) -> Array:
        return points @ self.coefficients

    def compute_gradient(self, points: Array) -> Array:
        return np.broadcast_to(self.coefficients, points.shape)

    def __call__(self, point: Array) -> Derivatives:
        return float(point @ self.coefficients), self.coefficients, np.zeros((len(point), len(point)))


@dataclass(frozen=True, eq=False, kw_only=True)
class RowPrior(TermPrior):
    """The terms, plus a multiple of the log determinant of a generalised linear model's information."""

    likelihood: RowLikelihood
    expr: sp.Expr  # from which the terms and that multiple come
    determinant: Determinant | None
    sech_prior: SechPrior | None
    has_mle: bool
    has_surrogate: bool  # whether the sampler may replace the determinant by its surrogate
    # The prior whose normal approximation whitens the determinant, if not this one, so that they share a constant.
    whitening_prior: RowPrior | None = None
    has_mode: bool = True  # if not, the normal approximation is that of `whitening_prior`

    @cached_property
    def determinant_power(self) -> float:
        return float(self.expr.coeff(LOG_DETERMINANT))

    @property
    def whitening_approximation(self) -> NormalApproximation:
        return (self.whitening_prior or self).normal_approximation

    def build_draws(self, parameters: Array, is_approximate: bool = False) -> Draws:
        if self.determinant is None or not self.determinant.glm.has_variable_weight:
            return Draws(parameters)
        points, is_single_precision = self.likelihood.to_points(parameters), is_approximate and self.has_mle
        return Draws(
            parameters, self.determinant.evaluate_at(points, self.whitening_approximation, is_single_precision)[:, 0]
        )

    def build_nearby_draws(self, parameters: Array, neighbors: Draws) -> Draws:
        """Use the determinant's tangent at each neighbour, if that is accurate for a subset of the draws."""
        if neighbors.log_determinant_gradient is not None:
            steps = self.likelihood.to_points(parameters) - self.likelihood.to_points(neighbors.parameters)
            steps = np.linalg.solve(self.whitening_approximation.covariance_factor, steps.T).T
            tangents = neighbors.log_determinant + np.vecdot(steps, neighbors.log_determinant_gradient)
            errors = self.build_draws(parameters[SD_SUBSET], True).log_determinant - tangents[SD_SUBSET]
            if self.determinant_power * errors.std() < MAX_LOG_WEIGHT_SD:
                return Draws(parameters, tangents + errors.mean())
        return super().build_nearby_draws(parameters, neighbors)

    def compute_log_density(self, draws: Draws) -> Array:
        log_density = super().compute_log_density(draws)
        if not self.determinant_power:
            return log_density
        assert draws.log_determinant is not None
        return log_density + self.determinant_power * draws.log_determinant

    def __call__(self, point: Array) -> Derivatives:
        if self.determinant is None or not (power := self.determinant_power):
            return super().__call__(point)
        return add_derivatives([super().__call__(point), tuple(power * part for part in self.determinant(point))])

    def build_normal_approximation(self) -> NormalApproximation:
        if not self.has_mode:
            return self.whitening_approximation
        likelihood, column_count = self.likelihood, self.likelihood.column_count
        # Where the predictor has a bound, the determinant has a pole on it. Without that, the mode is interior.
        is_bounded = LINKS[str(likelihood.spec.link)].min_eta is not None
        prior = replace(self, determinant=None) if is_bounded else self
        point = prior.mode.point
        curvature = -likelihood.compute_penalized_derivatives(
            point, (prior, likelihood.compute_threshold_log_jacobian)
        )[2]
        # The program's optimisations need the coefficients to be uncorrelated with the dispersion.
        if self.determinant is not None and (likelihood.censoring is None or self.determinant.glm.has_variable_weight):
            curvature[column_count:, :column_count] = curvature[:column_count, column_count:] = 0
        return NormalApproximation(point, compute_covariance_factor(curvature))

    @cached_property
    def _tangent(self) -> DeterminantSurrogate:
        assert self.determinant is not None
        return DeterminantSurrogate.from_tangent(self.determinant, self.normal_approximation)

    @cached_property
    def _curved_surrogate(self) -> DeterminantSurrogate:
        return self._tangent.add_curvature(self.normal_approximation)

    def get_surrogate(self, is_curved: bool) -> DeterminantSurrogate:
        """Return the surrogate of the determinant around the posterior mode."""
        return self._curved_surrogate if is_curved else self._tangent

    def compute_position_gradient(self, parameters: Array, flags: ProgramFlags) -> Array:
        """Return the gradient of the log density of a program with `flags`, which omits `draw_terms`."""
        likelihood, power = self.likelihood, self.determinant_power
        points = likelihood.to_points(parameters)
        gradient = likelihood.compute_scores(points) + sum(term.compute_gradient(points) for term in self.terms)
        if len(likelihood.space.threshold_differences):
            gradient = likelihood.space.compute_unconstrained_gradient(parameters, gradient @ likelihood.inverse_basis)
            return gradient @ self.laplace.scale_matrix
        if self.determinant is None or not power:
            return gradient @ self.normal_approximation.covariance_factor
        if flags.defer:
            return (
                gradient + power * self.get_surrogate(flags.bend).compute_gradients(points)
            ) @ self.normal_approximation.covariance_factor
        return (
            gradient @ self.normal_approximation.covariance_factor
            + power * self.determinant.evaluate_at(points, self.normal_approximation, has_gradient=True)[:, 1:]
        )

    @property
    def _dispersion(self) -> UncertainDispersion | None:
        return next((term for term in self.draw_terms if isinstance(term, UncertainDispersion)), None)

    def approximate_gradient(self, positions: Array) -> Array:
        parameters = self.laplace.to_parameters(positions)
        gradient = self.compute_position_gradient(parameters, ProgramFlags(defer=self.has_surrogate, bend=True))
        if self._dispersion is not None:
            points = self.likelihood.to_points(parameters)
            excess = self._dispersion.compute_precision_ratios(points)[:, None] - 1
            gradient += excess * self.likelihood.compute_scores(points) @ self.normal_approximation.covariance_factor
        return gradient

    def draw_dispersion_ratios(self, parameters: Array) -> Array | None:
        return None if self._dispersion is None else self._dispersion.draw_ratios(self.likelihood.to_points(parameters))


def build_priors(estimate: RowEstimate, symbolic: RegressionPrior, has_surrogate: bool) -> tuple[RowPrior, RowPrior]:
    """Return the base prior and the interval prior, which are one object if they are equal."""
    likelihood, model, ridge = estimate.likelihood, estimate.likelihood.model, find_ridge(estimate)
    glm = model.geometry.glm if isinstance(model, FamilyRows) else None
    determinant = (
        Determinant(likelihood, model, symbolic.glm) if symbolic.glm and isinstance(model, FamilyRows) else None
    )

    def build_prior(expr: sp.Expr) -> RowPrior:
        terms: list[PriorTerm] = []
        if (in_constants := expr.xreplace({LOG_DETERMINANT: sp.S.Zero, LEVERAGE_SUM: sp.S.Zero})) != 0:
            terms.append(ConstantsTerm(likelihood, in_constants))
        if determinant is not None and (coefficient := float(expr.coeff(LEVERAGE_SUM))):
            terms.append(
                LinearTerm(likelihood.assemble_gradient([np.array([coefficient])], determinant.fixed_leverages))
            )
        prior = RowPrior(
            likelihood=likelihood,
            initial_point=estimate.initial_point,
            terms=tuple(terms),
            expr=expr,
            determinant=determinant,
            sech_prior=estimate.sech_prior,
            has_mle=estimate.parameters is not None,
            has_surrogate=has_surrogate,
        )
        if (sech_prior := estimate.sech_prior) is not None:
            if ridge is not None:
                sech_prior = ridge.calibrate_sech_prior(
                    sech_prior, np.array([prior(point)[0] for point in ridge.points])
                )
            terms += [sech_prior] if sech_prior.hyperparameters[:, 0].any() else []
        return replace(prior, terms=(*terms, *estimate.factors), sech_prior=sech_prior)

    # A base prior that rises as a scale shrinks needs a likelihood that falls there.
    is_unbounded = estimate.is_weakly_identified and (estimate.unseparated_estimate or estimate).point is None
    base = interval = build_prior(symbolic.interval_prior if is_unbounded else symbolic.base)
    if symbolic.interval_prior != base.expr:
        interval = build_prior(symbolic.interval_prior)
    elif likelihood.design.levels is not None:
        interval = replace(base, terms=(), draw_terms=(CategoricalJeffreysPrior(likelihood, estimate.initial_point),))
    if determinant and glm and glm.has_variable_weight and glm.working_weight.has(glm.dispersion):
        interval = replace(interval, draw_terms=(DispersionAdjustment(determinant, interval.mode.point),))
    if likelihood.spec.family.metadata.is_quasi_likelihood:
        interval = replace(interval, draw_terms=(UncertainDispersion(likelihood, estimate.initial_point),))
    if interval is base:
        return base, base
    if glm and estimate.parameters is None and likelihood.spec.prior == "flat":
        return replace(base, whitening_prior=interval, has_mode=False), interval
    return base, replace(interval, whitening_prior=base)
