"""The interface of a prior, given the likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint, Likelihood
from pmmstan.base.space import LaplaceApproximation, ParameterSpace
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.differences import differentiate

_DIFFERENCE_STEP = 1e-3  # posterior standard deviations


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundPrior(ABC):
    """A prior without any target's weight, together with the approximations of the posterior that it gives."""

    likelihood: Likelihood

    @abstractmethod
    def compute_log_density(self, draws: Draws) -> Array:
        """Return the log density with respect to the parameters, up to a constant. `draws` are from `build_draws`."""

    @property
    @abstractmethod
    def laplace(self) -> LaplaceApproximation:
        """The approximation of the posterior that defines the sampler's coordinates."""

    @cached_property
    def center_parameters(self) -> Array:
        """The centre of `laplace`."""
        return self.laplace.space.constrain(self.laplace.center)

    @property
    def mode_parameters(self) -> Array:
        """The posterior mode, for the density with respect to the unconstrained coordinates."""
        return self.center_parameters

    @abstractmethod
    def add_gradient(self, point: ExpansionPoint) -> ExpansionPoint:
        """Return `point` with the gradient of the log prior."""

    @abstractmethod
    def build_grid(self) -> tuple[Draws, Array]:
        """Return the nodes and log weights of a quadrature rule for a posterior of one parameter."""

    def expand_regularized(self, medians: Array) -> ExpansionPoint:
        """Return the expansion at a central point that exists even without an MLE, given the posterior medians."""
        return self.add_gradient(self.likelihood.expand_at(self.center_parameters))

    def build_draws(self, parameters: Array, is_approximate: bool = False) -> Draws:
        """Return `parameters` with what the density needs. `is_approximate` allows single precision."""
        return Draws(parameters)

    def build_nearby_draws(self, parameters: Array, neighbors: Draws) -> Draws:
        """Return approximate `build_draws`, given a draw in `neighbors` close to each row of `parameters`."""
        return self.build_draws(parameters, is_approximate=True)

    def compute_log_ratio(self, other: Self, draws: Draws) -> Array | None:
        """Return the log of `other` divided by this prior, or None if that is too costly."""
        if other is self:
            return np.zeros(len(draws.parameters))
        return other.compute_log_density(draws) - self.compute_log_density(draws)

    def compute_log_posterior(self, draws: Draws) -> Array:
        """Return the log posterior density with respect to positions, up to a constant."""
        log_jacobian = self.laplace_space.compute_log_jacobian(draws.parameters)
        return self.likelihood.evaluate_at(draws.parameters) + self.compute_log_density(draws) + log_jacobian

    @property
    def laplace_space(self) -> ParameterSpace:
        """The subset of the parameter space on which the prior is positive."""
        return self.likelihood.space

    def approximate_gradient(self, positions: Array) -> Array:
        """Return the gradient of `compute_log_posterior` at each position. It may omit a costly term."""

        def compute_log_posterior(displaced: Array) -> Array:
            return self.compute_log_posterior(self.build_draws(self.laplace.to_parameters(displaced)))

        return differentiate(compute_log_posterior, positions, _DIFFERENCE_STEP)

    def draw_dispersion_ratios(self, parameters: Array) -> Array | None:
        """If the prior integrates out a dispersion, return one for each draw, divided by Pearson's estimate."""
        return None
