"""A posterior of the parameters with its density, so that a tilt too strong for reweighting can be applied."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.model import BoundModel
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.hamiltonian import sample_ensemble
from pmmstan.numerics.weighted import SortedDraws, are_weights_reliable
from pmmstan.posterior.sample import Posterior

type LogTilt = Callable[[Draws], Array]

NOT_CONVERGED = "unstable weights, and the chains that replaced them did not converge"
_CHAIN_COUNT = 800  # with four states each, an interval's bounds are accurate to about 1.3% of its width
_CHAIN_GROUP_COUNT = 4  # consecutive chains are concatenated into this many, to match Stan's layout


@dataclass(frozen=True, eq=False)
class JointPosterior:
    """`posterior` is the interval posterior if `for_intervals`, and otherwise the posterior of the means."""

    model: BoundModel
    posterior: Posterior
    for_intervals: bool
    seed: int

    @property
    def density(self) -> PosteriorDensity:
        return self.model.get_density(self.for_intervals)

    @cached_property
    def expansion_point(self) -> ExpansionPoint:
        """The expansion at a regularised estimate, with the gradient of this posterior's prior."""
        medians = SortedDraws(self.posterior.draws.parameters.T, self.posterior.weights).compute_quantiles(
            np.array([0.5])
        )
        return self.density.prior.expand_regularized(medians[:, 0])

    def accepts_weights(self, log_tilt: Array) -> bool:
        """Return whether reweighting the draws by `log_tilt` gives a reliable sample of the tilted posterior.

        The posterior's weights are already accepted, so only `log_tilt` is tested, at the resampled draws.
        """
        return not self.posterior.batch_count or are_weights_reliable(log_tilt[self.posterior.resampled_indices])

    @cached_property
    def _positions(self) -> tuple[Array, Array]:
        """The draws' coordinates, and the log density there."""
        positions = self.density.prior.laplace.to_positions(self.posterior.draws.parameters)
        return positions, self.density.evaluate_at(positions)[1]

    def apply_tilt(self, log_tilt: LogTilt, step: Array) -> Posterior:
        """Return this posterior times exp(`log_tilt`), which shifts it by about `step` in the expansion's coordinates.

        The draws are translated and reweighted. If those weights are not reliable, the tilted posterior is sampled.
        """
        density, (positions, log_density) = self.density, self._positions
        endpoints = density.prior.laplace.to_positions(self.expansion_point.apply_steps(np.stack([0 * step, step])))
        draws, shifted_log_density = density.evaluate_at(positions + endpoints[1] - endpoints[0])
        log_ratio = shifted_log_density + log_tilt(draws) - log_density
        log_ratio = np.where(np.isfinite(log_ratio), log_ratio, -np.inf)
        if not self.accepts_weights(log_ratio):
            return self.sample_chains(log_tilt)
        log_weight = self.posterior.log_weight + log_ratio
        return add_dispersions(density, replace(self.posterior, draws=draws, log_weight=log_weight))

    def sample_chains(self, log_tilt: LogTilt | None = None) -> Posterior:
        """Sample this posterior, times exp(`log_tilt`), with chains that start at its draws."""
        density, generator = self.density, np.random.default_rng([self.seed, self.for_intervals])

        def compute_log_density(positions: Array) -> Array:
            draws, log_density = density.evaluate_at(positions)
            return log_density if log_tilt is None else log_density + log_tilt(draws)

        # Resampling by uneven weights would leave few distinct initial points, so MCMC draws are used unweighted.
        source = self.posterior
        indices = np.flatnonzero(np.isfinite(source.log_weight)) if source.chain_count else source.resampled_indices
        initial_points = source.draws.parameters[indices[np.linspace(0, len(indices) - 1, _CHAIN_COUNT).astype(int)]]
        result = sample_ensemble(
            compute_log_density,
            density.prior.approximate_gradient,
            density.prior.laplace.to_positions(initial_points),
            generator,
        )
        draws = density.evaluate_at(result.points.reshape(-1, initial_points.shape[1]))[0]
        sampled = Posterior(draws, np.zeros(len(draws.parameters)), _CHAIN_GROUP_COUNT)
        return add_dispersions(density, replace(sampled, has_converged=result.has_converged))


def add_dispersions(density: PosteriorDensity, posterior: Posterior) -> Posterior:
    """Draw a dispersion ratio for each draw of a quasi-likelihood's interval posterior."""
    ratios = density.prior.draw_dispersion_ratios(posterior.draws.parameters)
    return posterior if ratios is None else replace(posterior, draws=replace(posterior.draws, dispersion_ratio=ratios))
