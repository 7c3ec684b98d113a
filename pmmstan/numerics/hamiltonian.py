"""Hamiltonian Monte Carlo on many short chains at once, started from draws of a nearby distribution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmmstan.numerics.arrays import Array
from pmmstan.numerics.differences import differentiate

type BatchFunction = Callable[[Array], Array]  # of points as rows

# Progress is the sum over iterations of 1 minus the autocorrelation, for the slowest coordinate.
_WARMUP_PROGRESS = 4.0  # leaves at most exp(-4) of the distance between the start and the target
_SAVED_STATE_COUNT = 4  # of each chain, one unit of progress apart
_MAX_ITERATION_COUNT = 400  # an autocorrelation above 0.98 means a ridge that these trajectories cannot follow
_TARGET_ACCEPTANCE = 0.7
_TRAJECTORY_LENGTH = np.pi / 2  # turns a standard normal draw into an independent one
_MAX_STEP_COUNT = 8
_STEP_JITTER = 0.5  # standard deviation of a chain's log step size, so that narrow regions also get steps that fit
_DIFFERENCE_STEP = 0.05  # standard deviations: far above the rounding of a single-precision determinant


@dataclass(frozen=True)
class EnsembleSample:
    """The states of all chains. `points` has the axes (chains, saved states, dimension)."""

    points: Array
    has_converged: bool


def sample_ensemble(
    log_density: BatchFunction, gradient: BatchFunction, start: Array, generator: np.random.Generator
) -> EnsembleSample:
    """Run one chain from each row of `start`, whose coordinates should be nearly uncorrelated.

    `gradient` may leave out a term of `log_density`. The Metropolis step corrects for that.
    """
    log_densities = log_density(start)
    valid_indices = np.resize(np.flatnonzero(np.isfinite(log_densities)), len(start))
    points, log_densities = start[valid_indices], log_densities[valid_indices]
    step_size, progress = start.shape[1] ** -0.25, np.zeros(start.shape[1] + 1)
    saved_states: list[Array] = []
    has_moved = np.zeros(len(start), dtype=bool)
    for iteration in range(_MAX_ITERATION_COUNT):
        low, center, high = np.quantile(points, [0.16, 0.5, 0.84], axis=0)
        scale = (high - low) / 2
        corrected_gradient = _correct_gradient(log_density, gradient, center, _DIFFERENCE_STEP * scale)
        step_count = min(int(np.ceil(_TRAJECTORY_LENGTH / step_size)), _MAX_STEP_COUNT)
        steps = min(step_size, _TRAJECTORY_LENGTH / step_count) * scale
        steps = steps * generator.lognormal(0, _STEP_JITTER, (len(points), 1))
        steps[~has_moved] /= 1 + iteration  # an initial point far in a tail may need shorter steps
        momenta = generator.normal(size=points.shape)
        proposed, final_momenta = _integrate_leapfrog(corrected_gradient, points, momenta, steps, step_count)
        proposed_densities = log_density(proposed)
        kinetic_change = (np.vecdot(final_momenta, final_momenta) - np.vecdot(momenta, momenta)) / 2
        is_accepted = proposed_densities - log_densities - kinetic_change > -generator.exponential(size=len(points))
        is_accepted &= np.isfinite(proposed_densities)
        has_moved |= is_accepted
        previous_state = np.column_stack([points, log_densities])
        points = np.where(is_accepted[:, None], proposed, points)
        log_densities = np.where(is_accepted, proposed_densities, log_densities)
        progress += 1 - _compute_rank_correlation(previous_state, np.column_stack([points, log_densities]))
        step_size = min(step_size * np.exp(is_accepted.mean() - _TARGET_ACCEPTANCE), _TRAJECTORY_LENGTH)
        if has_moved.all() and progress.min() >= _WARMUP_PROGRESS + len(saved_states):
            saved_states.append(points)
        if len(saved_states) == _SAVED_STATE_COUNT:
            return EnsembleSample(np.stack(saved_states, axis=1), True)
    return EnsembleSample(np.stack([*saved_states, points], axis=1), False)


def _correct_gradient(
    log_density: BatchFunction, gradient: BatchFunction, center: Array, steps: Array
) -> BatchFunction:
    """Add to `gradient` the constant that makes it exact at `center`."""
    error = np.nan_to_num(differentiate(log_density, center[None], steps) - gradient(center[None]), posinf=0, neginf=0)
    return lambda points: gradient(points) + error


def _integrate_leapfrog(
    gradient: BatchFunction, points: Array, momenta: Array, steps: Array, step_count: int
) -> tuple[Array, Array]:
    """Run leapfrog steps with the half steps in the position, which needs no gradient at either endpoint."""
    for _ in range(step_count):
        points = points + steps / 2 * momenta
        # Outside the support the momentum stays constant, which keeps the trajectory reversible.
        momenta = momenta + steps * np.nan_to_num(gradient(points), posinf=0, neginf=0)
        points = points + steps / 2 * momenta
    return points, momenta


def _compute_rank_correlation(first: Array, second: Array) -> Array:
    """Return Spearman's correlation for each column, or 0 where it is negative."""
    differences = np.subtract(*(values.argsort(0).argsort(0) / len(values) for values in (first, second)))
    return np.maximum(1 - 6 * np.mean(differences**2, axis=0), 0)
