"""Newton's method, in a form that is scale invariant and detects a supremum at infinity."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pmmstan.numerics.arrays import Array

type Derivatives = tuple[float, Array, Array]

_RELATIVE_STEP_RANGE = (0.005, 0.5)  # in standard deviations: the default step, and the longest that is still local
_MAX_DISTANCE = 1e30  # exceeds the scale of any data
_STALL_HALVING_COUNT = 10  # an iteration that halves its Newton step more often counts as a stall
_BURN_IN_ITERATION_COUNT = 30  # after these, even a very poor initial point has no effect
_MAX_QUADRATIC_DROP = 50  # decrease over one standard deviation; a quadratic gives 1/2
_STEP_TO_NOISE_RATIO = 20  # rounding error is then under a thousandth of a second difference


def add_derivatives(parts: Iterable[tuple[Any, ...]]) -> Derivatives:
    """Return the value, gradient and Hessian of a sum from those of its terms."""
    totals: list[Any] = [sum(terms) for terms in zip(*parts, strict=True)]
    return totals[0], totals[1], totals[2]


@dataclass(frozen=True)
class Optimum:
    """The result of `maximize`. If no maximum is attained, `step` is the direction of the last Newton step."""

    point: Array
    value: float
    covariance_factor: Array  # its product with its transpose is the inverse of the negative Hessian
    step: Array
    is_attained: bool


def compute_covariance_factor(precision: Array) -> Array:
    """Return a square root of the inverse of the symmetric matrix `precision`, with its eigenvalues made positive."""
    scales = np.sqrt(np.maximum(np.abs(np.diag(precision)), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(precision / np.outer(scales, scales))
    return (eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-14))) @ eigenvectors.T / scales[:, None]


def _are_finite(derivatives: Derivatives) -> bool:
    return all(np.isfinite(part).all() for part in derivatives)


def maximize(
    objective: Callable[[Array], Derivatives],
    start: Array,
    max_step: Array | float = np.inf,
    tolerance: float = 1e-14,
    rounding_error: float = 0.0,
) -> Optimum:
    """Maximise `objective`, which returns a value (accurate to `rounding_error`), a gradient and a Hessian.

    Near a maximum the Hessian converges, whereas it keeps shrinking if the iterates diverge.
    """
    point, current = start, objective(start)
    covariance_factor, step, log_volume = np.eye(len(start)), np.zeros(len(start)), np.inf
    if not _are_finite(current):
        return Optimum(point, -np.inf, covariance_factor, step, is_attained=False)
    is_stable, gain, flat_step_count, stall_count = False, np.inf, 0, 0
    for iteration in range(200):
        value, gradient, hessian = current
        covariance_factor = compute_covariance_factor(-hessian)
        with np.errstate(all="ignore"):
            step = covariance_factor @ (covariance_factor.T @ gradient)
        if not np.isfinite(step).all():  # a nonzero gradient with no curvature
            return Optimum(point, value, covariance_factor, np.sign(gradient), is_attained=False)
        previous_log_volume, log_volume = log_volume, np.linalg.slogdet(covariance_factor)[1]
        is_stable, gain = bool(abs(log_volume - previous_log_volume) < 0.01), float(step @ gradient)
        flat_step_count += gain < 1e-8
        if (is_stable and gain < max(tolerance, rounding_error / 100)) or flat_step_count > (40 if is_stable else 3):
            break
        trial_step = step / max(1.0, float(np.max(np.abs(step) / max_step)))
        for halving_count in range(50):  # noqa: B007 - read after the loop
            trial = objective(point + trial_step)
            if _are_finite(trial) and trial[0] >= value - 1e-12 * (1 + abs(value)) - 2 * rounding_error:
                point, current = point + trial_step, trial
                break
            trial_step = trial_step / 2
        else:
            break
        # Repeated failures indicate noise if the predicted gain is small or the iteration is late.
        stall_count += halving_count > _STALL_HALVING_COUNT and (gain < 1 or iteration > _BURN_IN_ITERATION_COUNT)
        if stall_count > 3:
            break
    return Optimum(point, current[0], covariance_factor, step, is_attained=is_stable and gain < 1e-4)


class FiniteDifferences:
    """Derivatives of a function of points as rows, with steps adapted to its curvature and to `rounding_error`."""

    def __init__(
        self, function: Callable[[Array], Array], step: Array, max_step: Array, rounding_error: float = 0.0
    ) -> None:
        self.relative_step = float(np.clip(_STEP_TO_NOISE_RATIO * np.sqrt(rounding_error), *_RELATIVE_STEP_RANGE))
        self.function, self.step = function, np.minimum(step, max_step)
        self.max_step = max_step * self.relative_step / _RELATIVE_STEP_RANGE[0]

    def __call__(self, point: Array) -> Derivatives:
        for _ in range(6):
            derivatives = self._evaluate_at(point)
            with np.errstate(all="ignore"):
                ideal_step = np.minimum(self.relative_step / np.sqrt(np.abs(np.diag(derivatives[2]))), self.max_step)
            if not _are_finite(derivatives) or np.allclose(np.log(ideal_step), np.log(self.step), atol=2):
                break
            self.step = np.clip(ideal_step, self.step / 1000, self.step * 1000)
        return derivatives

    def _evaluate_at(self, point: Array) -> Derivatives:
        dimension, offsets = len(point), np.diag(self.step)
        corners = np.array([a * offsets[:, None] + b * offsets[None, :] for a, b in product((1, -1), repeat=2)])
        values = self.function(point + corners.reshape(-1, dimension)).reshape(4, dimension, dimension)
        with np.errstate(invalid="ignore"):
            gradient = np.diag(values[0] - values[3]) / (4 * self.step)
            hessian = (values[0] - values[1] - values[2] + values[3]) / (4 * np.outer(self.step, self.step))
        return float(values[1, 0, 0]), gradient, hessian


def refine_flat_maximum(function: Callable[[Array], Array], optimum: Optimum) -> Optimum:
    """Return the midpoint and width of a one-dimensional plateau, which the Hessian cannot give; else `optimum`."""
    signs = np.array([[-1.0], [1.0]])

    def has_dropped(distances: Array, drop: float) -> Array:
        return function((optimum.point + signs * distances).reshape(-1, 1)).reshape(2, -1) < optimum.value - drop

    if (
        optimum.is_attained
        and abs(optimum.covariance_factor[0, 0]) < _MAX_DISTANCE
        and not has_dropped(optimum.covariance_factor[0], _MAX_QUADRATIC_DROP).all()
    ):
        return optimum
    distances = np.tile(np.geomspace(1 / _MAX_DISTANCE, _MAX_DISTANCE, 201), (2, 1))
    if not (is_beyond := has_dropped(distances, 1.0)).any(1).all():
        return optimum
    distances = distances[0, is_beyond.argmax(1), None] * np.linspace(0.5, 1, 101)
    left, right = distances[[0, 1], has_dropped(distances, 1.0).argmax(1)]
    covariance_factor = np.array([[(left + right) / 4]])
    return Optimum(optimum.point + (right - left) / 2, optimum.value, covariance_factor, np.zeros(1), is_attained=True)


def search_coordinates(function: Callable[[Array], Array], start: Array, candidates: list[Array]) -> Array:
    """Maximise `function` over `candidates` one coordinate at a time, to find the right orders of magnitude."""
    point = start.copy()
    for _ in range(1 if len(point) == 1 else 3):
        for axis, values in enumerate(candidates):
            trials = np.tile(point, (len(values) + 1, 1))
            trials[1:, axis] = values
            objectives = function(trials)
            objectives = np.where(np.isfinite(objectives), objectives, -np.inf)
            # On a plateau, the near-best value closest to 0 leaves Newton's method a nonzero gradient.
            is_near_best = objectives >= objectives.max() - 0.1
            point = trials[np.argmin(np.where(is_near_best, np.abs(trials[:, axis]), np.inf))]
    return point
