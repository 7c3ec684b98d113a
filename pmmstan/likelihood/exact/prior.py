"""The exact priors: SymPy expressions, which may contain quadrature and the solution of an ODE."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import sympy as sp

from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import Matching
from pmmstan.base.prior import BoundPrior
from pmmstan.base.space import LaplaceApproximation, ParameterSpace, build_parameter_space
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.likelihood.exact.estimate import SymbolicEstimate
from pmmstan.likelihood.exact.integrability import SymbolicExistenceChecks
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.differences import differentiate
from pmmstan.symbolic.nodes import PathIntegral
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_stacked

_DIFFERENCE_STEP = 1e-3  # standard errors


@dataclass(frozen=True, eq=False, kw_only=True)
class SymbolicPrior(BoundPrior):
    """The prior of the means, which includes any weight of the aggregate target, or else the interval prior."""

    likelihood: SymbolicLikelihood
    existence: SymbolicExistenceChecks
    for_intervals: bool

    @property
    def expr(self) -> sp.Expr:
        derivation = self.likelihood.derivation
        return derivation.interval_prior if self.for_intervals else derivation.prior.log_density

    @property
    def _symbolic_space(self) -> SymbolicSpace:
        return (self.existence.full_objective if self.for_intervals else self.existence.sampled_objective).space

    @property
    def laplace_space(self) -> ParameterSpace:
        return build_parameter_space(self._symbolic_space.parameters)

    @cached_property
    def laplace(self) -> LaplaceApproximation:
        mode = self.existence.interval_mode if self.for_intervals else self.existence.mode
        return LaplaceApproximation(self.laplace_space, mode.point, mode.covariance_factor)

    def compute_log_density(self, draws: Draws) -> Array:
        return evaluate_log_prior(self.expr, self._symbolic_space, self.likelihood.values, draws.parameters)

    def compute_log_ratio(self, other: Self, draws: Draws) -> Array | None:
        if (difference := other.expr - self.expr).has(PathIntegral):
            return None
        return np.broadcast_to(
            evaluate(difference, self.likelihood.get_values(draws.parameters)), len(draws.parameters)
        )

    def add_gradient(self, point: ExpansionPoint) -> ExpansionPoint:
        """For the prior of the means this is the gradient of its base: the user's, or Jeffreys' prior."""
        derivation, values = self.likelihood.derivation, self.likelihood.get_values(point.parameters)
        if self.for_intervals:
            steps = _DIFFERENCE_STEP * np.sqrt(np.diag(point.expansion.covariance) / point.observation_count)
            gradient = differentiate(lambda x: self.compute_log_density(Draws(x)), point.parameters[None], steps)[0]
        elif derivation.base_gradient:
            gradient = evaluate_stacked(derivation.base_gradient, values)
        else:
            gradient = derivation.geometry.expand_at(values)[1]
        return replace(point, prior_gradient=gradient)

    def build_grid(self) -> tuple[Draws, Array]:
        points, log_weights = self.existence.interval_grid if self.for_intervals else self.existence.build_grid()
        return Draws(self._symbolic_space.constrain(points)), log_weights


def evaluate_log_prior(expr: sp.Expr, space: SymbolicSpace, values: Values, parameters: Array) -> Array:
    """Return `expr` at each row of `parameters`, or -inf outside `space`."""
    is_inside = np.isfinite(space.unconstrain(parameters)).all(-1)
    result = np.where(np.isnan(parameters).any(-1), np.nan, -np.inf)
    if is_inside.any():
        result[is_inside] = evaluate(expr, {**values, **space.bind_parameters(parameters[is_inside])})
    return result


@dataclass(frozen=True, eq=False, kw_only=True)
class SymbolicMatching(Matching):
    """A matching whose tilt point allows for an estimate at or near a parameter's bound."""

    estimate: SymbolicEstimate

    def build_tilt_point(self) -> ExpansionPoint:
        likelihood, mle = self.prior.likelihood, self.estimate.parameters
        if mle is not None and np.isinf(mle).any():  # the likelihood is still increasing there
            return self.prior.add_gradient(self.central_point)
        if not self.estimate.is_near_bound:
            return super().build_tilt_point()
        # Next to a bound the prior's gradient can be huge. The mode, within O(1/n) of the MLE, is further from it.
        observed = likelihood.expand_observed_at(self.prior.center_parameters) if self.prior_name == "pmm" else None
        return self.prior.add_gradient(observed or likelihood.expand_at(self.prior.center_parameters))
