"""The unnormalised density of a posterior."""

from dataclasses import dataclass

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.prior import BoundPrior
from pmmstan.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class PosteriorDensity:
    """The likelihood, times a prior, times the weight of the model's aggregate target if `target` is given."""

    prior: BoundPrior
    target: MatchedEstimand | None = None

    def compute_log_weight(self, draws: Draws) -> Array:
        """Return the log of the target's bounded weight."""
        if self.target is None or self.target.weight is None:
            return np.zeros(len(draws.parameters))
        weighted = self.target.evaluate_weighted(np.zeros(1, dtype=int), draws)
        assert weighted.log_weight is not None and weighted.max_log_weight is not None
        return np.nan_to_num(np.fmin(weighted.log_weight, weighted.max_log_weight)[0], nan=-np.inf, neginf=-np.inf)

    def compute_log_prior(self, parameters: Array) -> Array:
        """Return the log prior density with respect to the parameters, up to a constant."""
        draws = self.prior.build_draws(parameters)
        return self.prior.compute_log_density(draws) + self.compute_log_weight(draws)

    def compute_log_density(self, draws: Draws) -> Array:
        """Return the log density with respect to positions, up to a constant."""
        return self.prior.compute_log_posterior(draws) + self.compute_log_weight(draws)

    def evaluate_at(self, positions: Array) -> tuple[Draws, Array]:
        """Return the draws at `positions`, and the log density there, which may be in single precision."""
        draws = self.prior.build_draws(self.prior.laplace.to_parameters(positions), is_approximate=True)
        return draws, self.compute_log_density(draws)

    def compute_log_ratio(self, other: PosteriorDensity, draws: Draws) -> Array | None:
        """Return the log of `other` divided by this density, or None if that is too costly."""
        if (log_ratio := self.prior.compute_log_ratio(other.prior, draws)) is None:
            return None
        return log_ratio + other.compute_log_weight(draws) - self.compute_log_weight(draws)

    def build_grid(self) -> tuple[Draws, Array]:
        """Return the nodes and log weights of a quadrature rule for one parameter."""
        draws, log_weights = self.prior.build_grid()
        return draws, log_weights + self.compute_log_weight(draws)
