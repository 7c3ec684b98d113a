"""The maximum-likelihood estimate, or its limit if the supremum is not attained."""

from dataclasses import dataclass, field

import numpy as np

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.numerics.arrays import Array


@dataclass(frozen=True)
class BoundaryLimit:
    """The last two stages of a path to the supremum of the likelihood, along which the prior's weight tends to 0."""

    previous_parameters: Array
    final_parameters: Array
    mode_neighbors: Array  # rows of parameters, half a standard deviation from the start of the path
    final_neighbors: Array  # the same for its end
    estimates: Array  # the limit of each parameter, or NaN if the likelihood does not depend on it
    is_on_boundary: bool  # whether each divergent coefficient belongs to a parameter with a bound


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    """The result of maximising a likelihood."""

    parameters: Array | None = None  # the MLE, if it exists. It is infinite where a family reduces to a simpler one
    point: Array | None = None  # the MLE in the likelihood's coordinates, always finite
    reason: Diagnostic = field(default_factory=lambda: Diagnostic(StatusCode.NO_MLE))  # why there is no MLE
    limit: BoundaryLimit | None = None

    def compute_limits(self) -> Array | float:
        """Return the MLE or its limit, with NaN for a parameter that has neither."""
        if self.limit is not None:
            return self.limit.estimates
        return np.nan if self.parameters is None else self.parameters
