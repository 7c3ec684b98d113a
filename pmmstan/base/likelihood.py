"""The interface of a likelihood. It does not expose whether the independent unit is a row or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pmmstan.base.space import ParameterSpace
from pmmstan.derivation.expansion import Expansion, TargetDerivatives, expand_by_differences
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives, Optimum, add_derivatives, maximize

type Penalty = Callable[[Array], Derivatives]

MAX_LINK_STEP = 3.0  # of an optimiser, on a log or logit scale
_DIFFERENCE_STEP = 0.01  # standard errors: far below the distance to any boundary, and far above rounding error


@dataclass(frozen=True)
class ExpansionPoint:
    """The parameters at which targets are expanded, with the O(1/n) terms there.

    The expansion is in coordinates c, where the coefficients of `space` are `basis @ c`.
    """

    parameters: Array
    expansion: Expansion
    observation_count: float
    space: ParameterSpace
    basis: Array
    prior_gradient: Array | float = 0.0  # of the log prior, where a tilt is built from this point

    def correct_bias(self, derivatives: TargetDerivatives) -> Array:
        """Return the plug-in estimate minus its estimated bias: the paper's Remark 3.1."""
        return derivatives.value - self.expansion.compute_bias(derivatives) / self.observation_count

    def apply_steps(self, steps: Array) -> Array:
        """Return the parameters after each row of `steps`, which is in the expansion's coordinates."""
        return self.space.to_parameters(self.space.to_coefficients(self.parameters) + np.inner(steps, self.basis))

    def transform_gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to the parameters to the expansion's coordinates."""
        return gradient * self.space.compute_jacobians(self.parameters) @ self.basis

    def transform_prior_gradient(self, gradient: Array) -> Array:
        """Convert the gradient of a log density, which gains that of the log Jacobian determinant."""
        return (
            self.transform_gradient(gradient)
            + self.space.compute_log_jacobian_derivatives(self.parameters) @ self.basis
        )

    def transform_derivatives(self, values: Array, gradients: Array, hessians: Array) -> TargetDerivatives:
        """Convert the derivatives of some targets with respect to the parameters. Axis 0 indexes the targets."""
        jacobians, covariance = self.space.compute_jacobians(self.parameters), self.basis @ self.expansion.covariance
        covariance = covariance @ self.basis.T
        link_terms = jacobians * self.space.compute_log_jacobian_derivatives(self.parameters) * np.diag(covariance)
        curvatures = np.tensordot(hessians, covariance * np.outer(jacobians, jacobians)) + gradients @ link_terms
        return TargetDerivatives(values, self.transform_gradient(gradients), curvatures)


@dataclass(frozen=True, eq=False, kw_only=True)
class Likelihood(ABC):
    """A log likelihood as a function of *points*: well-conditioned linear coordinates for the coefficients."""

    space: ParameterSpace
    basis: Array  # the coefficients are basis @ point
    inverse_basis: Array

    @property
    @abstractmethod
    def observation_count(self) -> float:
        """The n of the asymptotic expansions: the number of observations."""

    @abstractmethod
    def compute_log_likelihood(self, points: Array) -> Array:
        """Return the log likelihood at each row of `points`."""

    @abstractmethod
    def compute_derivatives(self, point: Array) -> Derivatives:
        """Return the log likelihood, the score and the Hessian at `point`."""

    @abstractmethod
    def compute_expansion(self, point: Array) -> Expansion:
        """Return the O(1/n) terms at `point`, from expected derivatives."""

    def compute_hessians(self, points: Array) -> Array:
        """Return the Hessian at each row of `points`."""
        return np.array([self.compute_derivatives(point)[2] for point in points])

    def compute_observed_expansion(self, point: Array) -> Expansion | None:
        """Return the O(1/n) terms from observed derivatives, or None if the Hessian is not negative definite."""
        return expand_by_differences(
            lambda displaced: -self.compute_derivatives(displaced)[2], point, self.observation_count
        )

    def differentiate_information(self, origin: ExpansionPoint, directions: Array) -> Array:
        """Return v^j v^r v^s d_j I_rs for each row v of `directions`, where I is the information."""

        def compute_quadratic_form(direction: Array, step: float) -> float:
            covariance = self.expand_at(origin.apply_steps(step * direction)).expansion.covariance
            return float(direction @ np.linalg.solve(covariance, direction))

        steps = [
            _DIFFERENCE_STEP / np.sqrt(self.observation_count * compute_quadratic_form(direction, 0))
            for direction in directions
        ]
        pairs = zip(directions, steps, strict=True)
        return np.array(
            [(compute_quadratic_form(v, step) - compute_quadratic_form(v, -step)) / (2 * step) for v, step in pairs]
        )

    @property
    def informative_count(self) -> float:
        """The number of observations that determine the shape of the likelihood."""
        return self.observation_count

    @property
    def dimension(self) -> int:
        """The length of a point."""
        return self.basis.shape[1]

    @property
    def max_steps(self) -> Array:
        """The longest step of an optimiser along each coordinate of a point."""
        return np.where(np.isin(np.arange(self.dimension), list(self.space.linked_parameters)), MAX_LINK_STEP, np.inf)

    def to_parameters(self, points: Array) -> Array:
        return self.space.to_parameters(points @ self.basis.T)

    def to_points(self, parameters: Array) -> Array:
        coefficients, max_float = self.space.to_coefficients(parameters), np.finfo(float).max
        return np.clip(coefficients, -max_float, max_float) @ self.inverse_basis.T

    def evaluate_at(self, parameters: Array) -> Array:
        """Return the log likelihood at each row of `parameters`."""
        return self.compute_log_likelihood(self.to_points(parameters))

    def expand_at(self, parameters: Array) -> ExpansionPoint:
        """Return the expansion from expected derivatives."""
        return self.build_expansion_point(parameters, self.compute_expansion(self.to_points(parameters)))

    def expand_observed_at(self, parameters: Array) -> ExpansionPoint | None:
        """Return the expansion from observed derivatives, or None if they are not those of a maximum."""
        expansion = self.compute_observed_expansion(self.to_points(parameters))
        return None if expansion is None else self.build_expansion_point(parameters, expansion)

    def build_expansion_point(self, parameters: Array, expansion: Expansion) -> ExpansionPoint:
        """Return the point for `expansion`, which may omit trailing coordinates that are orthogonal to the others."""
        return ExpansionPoint(
            parameters,
            expansion,
            self.observation_count,
            self.space,
            self.basis[:, : len(expansion.third_derivative_contraction)],
        )

    def compute_penalized_derivatives(
        self, point: Array, penalties: Sequence[Penalty], power: float = 1.0
    ) -> Derivatives:
        """Return the derivatives of `power` times the log likelihood, plus the penalties."""
        with np.errstate(all="ignore"):
            terms = [
                tuple(power * derivative for derivative in self.compute_derivatives(point)),
                *(penalty(point) for penalty in penalties),
            ]
            return add_derivatives(terms)

    def maximize(self, initial_point: Array, *penalties: Penalty, power: float = 1.0) -> Optimum:
        """Maximise `compute_penalized_derivatives` by Newton's method."""
        tolerance = 1e-13 if penalties else 1e-14
        return maximize(
            lambda point: self.compute_penalized_derivatives(point, penalties, power),
            initial_point,
            self.max_steps,
            tolerance,
        )

    def compute_threshold_log_jacobian(self, point: Array) -> Derivatives:
        """Return the log Jacobian determinant of the log threshold differences, which keeps each one positive."""
        contrast_matrix = self.space.threshold_differences @ self.basis
        ratios = contrast_matrix / (contrast_matrix @ point)[:, None]
        return np.log(contrast_matrix @ point).sum(), ratios.sum(0), -ratios.T @ ratios
