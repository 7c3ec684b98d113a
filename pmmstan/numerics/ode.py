"""A batch of small ODEs, each with its own step size, so that one failure does not affect the others."""

from collections.abc import Callable

import numpy as np

from pmmstan.numerics.arrays import Array

_MAX_STEP_COUNT = 300
_TOLERANCE = 1e-10


def solve_ode_batch(compute_derivative: Callable[[Array, Array, Array], Array], initial_state: Array) -> Array:
    """Solve state' = compute_derivative(indices, t, state) from t = 0 to 1. Rows that cannot be solved are NaN."""
    # SciPy's solvers share one step size among all components, so only its tableau is used.
    from scipy.integrate import RK45

    state = initial_state.astype(float)
    time, step = np.zeros(len(state)), np.ones(len(state))
    indices = np.arange(len(state))
    derivative = compute_derivative(indices, time, state)
    for _ in range(_MAX_STEP_COUNT):
        indices = np.flatnonzero((time < 1) & (step > 1e-14) & np.isfinite(derivative).all(1))
        if not indices.size:
            break
        current_state, current_time = state[indices], time[indices]
        step_size = np.minimum(step[indices], 1 - current_time)
        stages = [derivative[indices]]
        for weights, fraction in zip([*RK45.A[1:], RK45.B], [*RK45.C[1:], 1.0], strict=True):
            next_state = current_state + step_size[:, None] * np.tensordot(weights[: len(stages)], stages, 1)
            stages.append(compute_derivative(indices, current_time + fraction * step_size, next_state))
        error = step_size[:, None] * np.tensordot(RK45.E, stages, 1) / (_TOLERANCE * (1 + np.abs(next_state)))
        error = np.nan_to_num(np.abs(error).max(1), nan=np.inf, posinf=np.inf)
        is_accepted = error <= 1
        accepted_indices = indices[is_accepted]
        state[accepted_indices], derivative[accepted_indices] = next_state[is_accepted], stages[-1][is_accepted]
        time[accepted_indices] = np.where(step_size >= 1 - current_time, 1.0, current_time + step_size)[is_accepted]
        step[indices] = step_size * np.clip(0.9 * np.maximum(error, 1e-10) ** -0.2, 0.1, 5)
    return np.where(time[:, None] < 1, np.nan, state)
