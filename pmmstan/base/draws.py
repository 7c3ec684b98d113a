"""Parameter values, with the quantities that are too costly to compute again from them."""

from dataclasses import dataclass

from pmmstan.numerics.arrays import Array
from pmmstan.numerics.control_variates import SmoothWeight


@dataclass(frozen=True)
class Draws:
    """Parameter vectors, with optional arrays that have an entry for each of them."""

    parameters: Array  # (draws, parameters), in the user's units
    log_determinant: Array | None = None  # of the information, where a prior contains it
    smooth_weight: SmoothWeight | None = None  # the part of the determinant that the sampler's surrogate omitted
    log_determinant_gradient: Array | None = None  # the gradient of `log_determinant`, in the sampler's coordinates
    dispersion_ratio: Array | None = None  # of a quasi-likelihood: each draw's dispersion divided by Pearson's

    def take(self, indices: Array | slice) -> Draws:
        """Return the draws at `indices`, with the fields that the distribution of a new observation needs."""
        ratios = self.dispersion_ratio
        return Draws(self.parameters[indices], dispersion_ratio=None if ratios is None else ratios[indices])

    def get_precision_ratios(self, indices: Array | None = None) -> Array | float:
        """Return the reciprocal of `dispersion_ratio` at `indices`, or as one row of all draws."""
        return 1.0 if self.dispersion_ratio is None else 1 / self.dispersion_ratio[indices]
