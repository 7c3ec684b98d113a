"""Detects long tails before sampling, since a short run can miss one and still pass every check."""

from dataclasses import dataclass, replace

import numpy as np

from pmmstan.base.program import SURROGATE_COLUMN_COUNT, BoundProgram, ProgramFlags
from pmmstan.numerics.arrays import Array

_TAIL_DISTANCE = 5  # in standard deviations, where a normal log density has dropped by 12.5
_MIN_LOG_DENSITY_DROP = 6  # about half that: the drop for a Poisson rate estimated from three events
_MAX_SURROGATE_ERROR = 0.5  # of the surrogate determinant, in the log density in a long tail


@dataclass(frozen=True)
class TailCheck:
    """The points at `_TAIL_DISTANCE` along the program's weak directions at which the density is still high."""

    program: BoundProgram
    parameters: Array  # the mode, and then the tail points where the density is still high

    @classmethod
    def from_program(cls, program: BoundProgram) -> TailCheck:
        density, directions = program.density, program.weak_directions
        if not len(directions):
            return cls(program, density.prior.center_parameters[None])
        positions = _TAIL_DISTANCE * np.vstack([np.zeros(directions.shape[1]), directions, -directions])
        with np.errstate(all="ignore"):
            draws = density.prior.build_draws(density.prior.laplace.to_parameters(positions))
            log_densities = density.compute_log_density(draws)
        return cls(program, draws.parameters[log_densities > log_densities[0] - _MIN_LOG_DENSITY_DROP])

    @property
    def has_long_tails(self) -> bool:
        return len(self.parameters) > 1

    def adjust_flags(self, flags: ProgramFlags) -> ProgramFlags:
        """Return `flags` with the surrogate determinant disabled, if it would truncate a long tail."""
        if not (flags.defer and self.has_long_tails and self.parameters.shape[1] < SURROGATE_COLUMN_COUNT):
            return flags
        log_weights = self.program.complete_draws(self.parameters, flags)[1]
        return replace(flags, defer=bool(log_weights.max() - log_weights[0] < _MAX_SURROGATE_ERROR))
