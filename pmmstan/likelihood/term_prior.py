"""A prior that is a sum of terms in the points of any `Likelihood`. With no terms it is flat on the link scales."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.prior import BoundPrior
from pmmstan.base.space import LaplaceApproximation
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.integrability_check import IntegrabilityCheck
from pmmstan.numerics.optimize import Derivatives, Optimum, add_derivatives


class DrawTerm(Protocol):
    """A term of a log prior that is applied to draws only, and so needs no gradient for many points."""

    def compute_log_density(self, points: Array) -> Array: ...

    def __call__(self, point: Array) -> Derivatives: ...


class PriorTerm(DrawTerm, Protocol):
    """A term of a log prior that the Stan program also contains."""

    def compute_gradient(self, points: Array) -> Array: ...


@dataclass(frozen=True)
class NormalApproximation:
    """A posterior's mode as a point, and the linear map from a standard normal vector to its neighbourhood."""

    point: Array
    covariance_factor: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class TermPrior(BoundPrior):
    """A prior whose log density with respect to points is the sum of `terms` and `draw_terms`."""

    initial_point: Array  # of the search for the posterior mode
    terms: tuple[PriorTerm, ...] = ()
    draw_terms: tuple[DrawTerm, ...] = ()

    def sum_terms(self, points: Array) -> Array:
        return sum(
            (term.compute_log_density(points) for term in (*self.terms, *self.draw_terms)), np.zeros(len(points))
        )

    def compute_log_density(self, draws: Draws) -> Array:
        log_jacobian = self.likelihood.space.compute_link_log_jacobian(draws.parameters)
        return self.sum_terms(self.likelihood.to_points(draws.parameters)) - log_jacobian

    def __call__(self, point: Array) -> Derivatives:
        """Return the log density with respect to points, with its gradient and Hessian."""
        zero = 0.0, np.zeros(len(point)), np.zeros((len(point), len(point)))
        return add_derivatives([zero, *(term(point) for term in (*self.terms, *self.draw_terms))])

    def add_gradient(self, point: ExpansionPoint) -> ExpansionPoint:
        gradient = self(self.likelihood.to_points(point.parameters))[1]
        return replace(point, prior_gradient=gradient[: point.basis.shape[1]])

    @cached_property
    def mode(self) -> Optimum:
        return self.likelihood.maximize(self.initial_point, self, self.likelihood.compute_threshold_log_jacobian)

    @property
    def mode_parameters(self) -> Array:
        return self.likelihood.to_parameters(self.mode.point)

    def build_normal_approximation(self) -> NormalApproximation:
        return NormalApproximation(self.mode.point, self.mode.covariance_factor)

    @cached_property
    def normal_approximation(self) -> NormalApproximation:
        return self.build_normal_approximation()

    @cached_property
    def laplace(self) -> LaplaceApproximation:
        space, basis = self.likelihood.space, self.likelihood.basis
        center, scale_matrix = (
            basis @ self.normal_approximation.point,
            basis @ self.normal_approximation.covariance_factor,
        )
        if difference_count := len(space.threshold_differences):
            scale_matrix[-difference_count:] = (
                space.threshold_differences @ scale_matrix / (space.threshold_differences @ center)[:, None]
            )
        return LaplaceApproximation(space, space.unconstrain_thresholds(center), scale_matrix)

    def expand_regularized(self, medians: Array) -> ExpansionPoint:
        parameters, indices = self.center_parameters.copy(), list(self.likelihood.space.linked_parameters)
        # Unlike the joint mode, a dispersion's marginal median allows for the residual degrees of freedom.
        parameters[indices] = medians[indices]
        return self.add_gradient(self.likelihood.expand_at(parameters))

    def build_grid(self) -> tuple[Draws, Array]:
        likelihood, approximation = self.likelihood, self.normal_approximation

        def compute_log_prior(points: Array) -> Array:
            draws = self.build_draws(likelihood.to_parameters(points))
            return self.compute_log_density(draws) + likelihood.space.compute_log_jacobian(draws.parameters)

        is_bounded, row_count = np.array([False]), likelihood.observation_count
        check = IntegrabilityCheck(
            likelihood.compute_log_likelihood,
            compute_log_prior,
            approximation.point,
            approximation.covariance_factor[0],
            is_bounded,
            row_count,
            lambda p: 0 * p[:, 0],
        )
        points, log_weights = check.build_grid()
        return self.build_draws(likelihood.to_parameters(points)), log_weights
