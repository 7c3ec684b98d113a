"""The O(1/n) terms of the posterior mean and of the plug-in estimate.

All quantities are per observation. Arrays may contain numbers or SymPy expressions.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmmstan.numerics.arrays import Array

_DIFFERENCE_STEP = (
    1e-3  # in posterior standard deviations: far below the distance to a boundary, far above rounding error
)


@dataclass(frozen=True)
class TargetDerivatives:
    """Targets at one parameter value, one per row. `curvature` is the trace of I^-1 times the Hessian."""

    value: Array
    gradient: Array
    curvature: Array


@dataclass(frozen=True)
class Expansion:
    """The contractions of log likelihood derivatives that the O(1/n) terms need."""

    covariance: Array  # I^-1
    third_derivative_contraction: Array  # I^jr E[l_jrs]
    information_derivative_contraction: Array  # I^jr d_j I_rs

    @classmethod
    def from_tensors(cls, covariance: Array, third_derivatives: Array, information_derivatives: Array) -> Expansion:
        subscripts = "jr,jrs->s"
        return cls(
            covariance,
            np.einsum(subscripts, covariance, third_derivatives),
            np.einsum(subscripts, covariance, information_derivatives),
        )

    def _contract(self, derivatives: TargetDerivatives, vector: Array) -> Array:
        """Return gradient' I^-1 `vector` for each target."""
        direction = derivatives.gradient @ self.covariance
        # Where `direction` is 0, a NaN or infinite entry of `vector` must not propagate to the sum.
        return np.where(direction == 0, 0, direction * vector).sum(-1)

    def compute_variance(self, derivatives: TargetDerivatives) -> Array:
        """Return the limit of n times the variance of the plug-in estimate."""
        return self._contract(derivatives, derivatives.gradient)

    def compute_bias(self, derivatives: TargetDerivatives) -> Array:
        """Return the limit of n times the bias of the plug-in estimate."""
        return (
            self._contract(
                derivatives, -self.information_derivative_contraction - self.third_derivative_contraction / 2
            )
            + derivatives.curvature / 2
        )

    def compute_matching_error(self, derivatives: TargetDerivatives, prior_gradient: Array | float) -> Array:
        """Return the limit of n (posterior mean - plug-in estimate): equation (2.2) of the paper."""
        return (
            self._contract(derivatives, prior_gradient + self.third_derivative_contraction / 2)
            + derivatives.curvature / 2
        )

    def compute_residual(self, prior_name: str, derivatives: TargetDerivatives, prior_gradient: Array | float) -> Array:
        """Return the term that `prior_name` sets to zero: the matching error, plus the plug-in's bias for "aup"."""
        if prior_name == "aup":
            return (
                self._contract(derivatives, prior_gradient - self.information_derivative_contraction)
                + derivatives.curvature
            )
        return self.compute_matching_error(derivatives, prior_gradient)


def expand_by_differences(
    compute_information: Callable[[Array], Array], point: Array, observation_count: float
) -> Expansion | None:
    """Return the expansion from observed derivatives, or None unless H is positive definite at `point`.

    `compute_information` returns H, the negative Hessian of the log likelihood. Third derivatives enter only through
    the gradient of log det H, which is computed by central differences.
    """
    try:
        covariance_factor = np.linalg.inv(np.linalg.cholesky(compute_information(point)))
    except np.linalg.LinAlgError:
        return None
    covariance = covariance_factor.T @ covariance_factor
    differences = [
        np.sum(covariance * (compute_information(point + step) - compute_information(point - step)))
        for step in _DIFFERENCE_STEP * covariance_factor
    ]
    contraction = -np.linalg.solve(covariance_factor, np.array(differences) / (2 * _DIFFERENCE_STEP))
    return (
        Expansion(observation_count * covariance, contraction, np.full(len(point), np.nan))
        if np.isfinite(contraction).all()
        else None
    )
