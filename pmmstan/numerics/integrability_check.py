"""Check numerically whether a posterior's integrals exist, by evaluating it further in the tails than samplers go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations, product

import numpy as np

from pmmstan.numerics.arrays import Array

type BatchFunction = Callable[[Array], Array]  # of points as rows

# Beyond this log distance, rounding error starts to dominate the tail slopes of common densities.
_DEFAULT_MAX_LOG_DISTANCE = 20
_SLOPE_TOLERANCE = 0.02
_NEGLIGIBLE_LOG_DROP = 32
LOG_NEGLIGIBLE_WEIGHT = np.log(1e-6)  # of a grid node, relative to the largest weight
_MAX_ROUNDING_NOISE = 0.003
_GRID_POINT_COUNT = 401


def build_distant_axis_steps(covariance_factor: Array, is_log_scale: Array) -> Array:
    """Return whitened steps that move one coordinate at a time beyond the range of any weak prior."""
    steps = np.diag(np.where(is_log_scale, _DEFAULT_MAX_LOG_DISTANCE, 1e6 * np.linalg.norm(covariance_factor, axis=1)))
    return np.linalg.solve(covariance_factor, np.vstack([multiplier * steps for multiplier in (1, -1, 1.1, -1.1)]).T).T


@dataclass(frozen=True)
class IntegrabilityCheck:
    """A posterior evaluated on lines that run outward from near its mode, in unconstrained coordinates.

    Rays start at `center` and follow the axes and diagonals. Offset lines follow one axis with another coordinate
    fixed at an extreme value: a mean can diverge there although it converges along every ray.
    """

    log_likelihood: BatchFunction
    log_prior: BatchFunction  # with the Jacobian
    center: Array
    scale: Array
    is_bounded: Array
    row_count: float
    log_growth: BatchFunction  # the log of a magnitude that the prior, or the averaged quantity, may grow as fast as
    max_log_distance: float = _DEFAULT_MAX_LOG_DISTANCE

    def extend_if_inconclusive(self) -> IntegrabilityCheck:
        """Return this check, or a longer one if it ended while the likelihood was still rising from a local minimum.

        For example, the log of a shape parameter of e**16 must decrease by 16 before its tail begins.
        """
        if len(self.center) == 1 or self.is_proper:
            return self
        previous, last = self._relative_log_likelihood[self._is_ray_divergent, -2:].T
        if not ((last > previous + _SLOPE_TOLERANCE) & (last < 0)).all():
            return self
        return replace(
            self, max_log_distance=_DEFAULT_MAX_LOG_DISTANCE + np.abs(self.center[self.is_bounded]).max(initial=0)
        )

    @cached_property
    def log_distances(self) -> Array:
        if len(self.center) > 1:
            return np.append([0.0, 2, 4, 6], np.arange(8, self.max_log_distance + 1, 3))
        # These also set the range of the grid, which extends as far as rounding error allows.
        return np.arange(0, 40.1 if self.is_bounded[0] else 26.1, 0.5)

    def _compute_offsets(self, log_distance: Array) -> Array:
        distance = self.scale * np.sinh(log_distance)[..., None]
        bounded_distance = np.minimum(distance, log_distance[..., None])
        return np.where(self.is_bounded, bounded_distance, distance)

    @cached_property
    def _lines(self) -> tuple[Array, Array, Array]:
        """Each line's start, its direction, and whether it is a ray."""
        dimension = len(self.center)
        rays = [
            signs
            for signs in product((-1, 0, 1), repeat=dimension)
            if 0 < np.count_nonzero(signs) <= (3 if dimension < 5 else 2)
        ]
        starts, directions, axes = [self.center] * len(rays), list(np.array(rays)), np.eye(dimension)
        offsets = self._compute_offsets(np.array(np.log(self.row_count + 1) + 4))
        for (fixed_axis, varying_axis), offset_sign, direction_sign in product(
            permutations(range(dimension), 2), (-1, 1), (-1, 1)
        ):
            if self.is_bounded[fixed_axis]:
                starts.append(self.center + offset_sign * offsets * axes[fixed_axis])
                directions.append(direction_sign * axes[varying_axis])
        return np.array(starts), np.array(directions), np.arange(len(starts)) < len(rays)

    @cached_property
    def points(self) -> Array:
        starts, directions, _ = self._lines
        return (starts[:, None] + directions[:, None] * self._compute_offsets(self.log_distances)).reshape(
            -1, len(self.center)
        )

    @cached_property
    def _relative_log_likelihood(self) -> Array:
        """The log likelihood (lines, distances) relative to the centre; NaN where rounding error dominates."""
        values = self.log_likelihood(self.points).reshape(-1, len(self.log_distances))
        relative = np.where(values < np.inf, values - values[0, 0], -np.inf)
        if len(self.center) == 1:
            # A likelihood that tends to a constant is a difference of huge terms: rounding can create a false mode.
            is_suspect = (relative > -1e4) & (self.log_distances > 4)
            points, noise = self.points[is_suspect.ravel()], np.zeros(values.shape)
            step = np.minimum(1e-9 * np.abs(points), 1e-3 * self.scale)  # too short to detect true curvature
            neighbor_values = self.log_likelihood(np.vstack([points + step, points - step])).reshape(2, -1)
            noise[is_suspect] = np.abs(neighbor_values.sum(0) - 2 * values[is_suspect])
            relative[np.maximum.accumulate(noise > _MAX_ROUNDING_NOISE, axis=1)] = np.nan
        return relative

    @cached_property
    def log_masses(self) -> Array:
        """The log posterior mass per unit of log distance; NaN where the prior cannot be computed."""
        with np.errstate(invalid="ignore"):
            is_needed = np.isfinite(self._relative_log_likelihood).ravel()
            log_growth = np.zeros(len(self.points))
            log_growth[is_needed] = np.nan_to_num(self.log_growth(self.points[is_needed]), posinf=710, neginf=-710)
            upper_bound = self._relative_log_likelihood + 2 * np.abs(log_growth - log_growth[0]).reshape(
                self._relative_log_likelihood.shape
            )
            # The prior can be expensive, so skip the points where the likelihood is negligible and still decreasing.
            is_decreasing = np.diff(upper_bound, prepend=0.0) < -10 * np.diff(self.log_distances, prepend=0.0)
            is_negligible = (upper_bound < -150) & is_decreasing
            is_negligible[:, :-1] &= is_negligible[:, 1:]  # a slope needs the point before it too
            is_needed &= ~is_negligible.ravel()
            log_priors = np.full(len(self.points), -np.inf)
            log_priors[is_needed] = self.log_prior(self.points[is_needed])
            log_priors[log_priors == np.inf] = np.nan
        unbounded_counts = np.count_nonzero(self._lines[1] * ~self.is_bounded, axis=1)
        return (
            self._relative_log_likelihood
            + log_priors.reshape(self._relative_log_likelihood.shape)
            + unbounded_counts[:, None] * np.log(np.cosh(self.log_distances))
        )

    def _compute_tail_slopes(self, log_masses: Array) -> Array:
        """Return each line's slope between its two furthest computable points that are at least 2 log units apart."""
        indices = np.flatnonzero(
            ((self.log_distances <= self.max_log_distance) & (self.log_distances % 2 == 0)) | (len(self.center) > 1)
        )[1:]
        log_masses = log_masses[..., indices]
        with np.errstate(invalid="ignore"):
            slopes = np.where(
                log_masses[..., 1:] == -np.inf, -np.inf, np.diff(log_masses) / np.diff(self.log_distances[indices])
            )
        is_known = slopes < np.inf
        last_index = is_known.shape[-1] - 1 - np.argmax(is_known[..., ::-1], axis=-1)
        return np.where(is_known.any(-1), np.take_along_axis(slopes, last_index[..., None], -1)[..., 0], -np.inf)

    @cached_property
    def _is_ray_divergent(self) -> Array:
        return (self._compute_tail_slopes(self.log_masses) > -_SLOPE_TOLERANCE) & self._lines[2]

    @property
    def is_proper(self) -> bool:
        return not self._is_ray_divergent.any()

    @property
    def has_increasing_line(self) -> bool:
        """Whether the mass grows along a log-scale line: improper, unless the line's mode is out of range."""
        is_log_scale = (self._lines[1] * self.is_bounded).any(1)
        return bool((self._compute_tail_slopes(self.log_masses)[is_log_scale] > _SLOPE_TOLERANCE).any())

    def has_infinite_mean(self, log_magnitudes: Array) -> Array:
        """Return whether the posterior mean is infinite, for each row of `log_magnitudes` (evaluated at `points`)."""
        log_magnitudes = log_magnitudes.reshape(-1, *self.log_masses.shape)
        # An overflow where the likelihood is negligible is not a divergence.
        is_relevant = np.isfinite(self.log_masses) & (
            self._relative_log_likelihood > -10 * self.row_count * (1 + self.log_distances)
        )
        has_overflow = ((log_magnitudes == np.inf) & is_relevant).any((1, 2))
        with np.errstate(invalid="ignore"):
            joint = np.where(
                self.log_masses == -np.inf,
                -np.inf,
                self.log_masses + np.where(log_magnitudes < np.inf, log_magnitudes, np.nan),
            )
        slopes, is_ray = self._compute_tail_slopes(joint), self._lines[2]
        is_nonincreasing = self._compute_tail_slopes(self.log_masses) < _SLOPE_TOLERANCE / 2
        return has_overflow | np.where(
            is_ray, slopes > -_SLOPE_TOLERANCE, (slopes > _SLOPE_TOLERANCE) & is_nonincreasing
        ).any(1)

    def find_mass_interval(self, drop: float, log_magnitudes: Array | None = None) -> tuple[float, float]:
        """Return the interval where a one-parameter log posterior is within `drop` of its maximum.

        With `log_magnitudes`, it also covers that interval for the log posterior plus `log_magnitudes`.
        """
        curves = (
            [self.log_masses]
            if log_magnitudes is None
            else [self.log_masses, self.log_masses + log_magnitudes.reshape(2, -1)]
        )
        has_mass = np.any([curve > np.nanmax(curve[np.isfinite(curve)]) - drop for curve in curves], axis=0)
        end_indices = np.array([min(int(np.flatnonzero(side).max(initial=0)) + 1, len(side) - 1) for side in has_mass])
        left, right = self.points.reshape(2, -1)[np.arange(2), end_indices]
        return float(left), float(right)

    def find_prior_failure(self) -> Array | None:
        """Return a point where the likelihood has mass but the prior could not be computed, or None."""
        has_failed = (
            np.isnan(self.log_masses)
            & (self._relative_log_likelihood > -12)
            & (self.log_distances < 4)
            & self._lines[2][:, None]
        )
        return self.points[np.argmax(has_failed.ravel())] if has_failed.any() else None

    def _build_grid_steps(self, limits: Array, log_magnitude: BatchFunction | None) -> Array:
        """Return a uniform grid in asinh of the scaled distance from `center`, covering the mass within `limits`."""
        with np.errstate(invalid="ignore"):
            endpoints = np.clip(
                self.find_mass_interval(_NEGLIGIBLE_LOG_DROP, log_magnitude(self.points) if log_magnitude else None),
                *limits,
            )
        first, last = np.arcsinh((endpoints - self.center) / self.scale)
        return np.linspace(first, last, _GRID_POINT_COUNT)

    def build_grid(
        self,
        limits: tuple[float, float] = (-np.inf, np.inf),
        log_magnitude: BatchFunction | None = None,
        others: Sequence[IntegrabilityCheck] = (),
    ) -> tuple[Array, Array]:
        """Return trapezoid-rule nodes and log weights for one parameter. `others` are centred on other modes.

        A node where the prior could not be computed is retained, with the weight NaN, if a neighbour has mass.
        """
        checks = sorted(
            [self, *(other for other in others if limits[0] < _get_center(other) < limits[1])], key=_get_center
        )
        boundaries = np.array(
            [limits[0], *((_get_center(a) + _get_center(b)) / 2 for a, b in pairwise(checks)), limits[1]]
        )
        nodes, widths = [], []
        for index, check in enumerate(checks):
            steps = check._build_grid_steps(boundaries[index : index + 2], log_magnitude)
            nodes.append(check.center + check.scale * np.sinh(steps)[:, None])
            widths.append(check.scale * np.cosh(steps) * (steps[1] - steps[0]))
            widths[-1][[0, -1]] /= 2
        points = np.vstack(nodes)
        with np.errstate(invalid="ignore"):
            log_likelihood = self.log_likelihood(points)
            log_weight = log_likelihood + self.log_prior(points) + np.log(np.concatenate(widths))
        is_finite = np.isfinite(log_weight)
        is_near_mass = (
            np.convolve(log_weight > log_weight[is_finite].max() + LOG_NEGLIGIBLE_WEIGHT, np.ones(3), "same") > 0
        )
        is_retained = is_finite | (np.isnan(log_weight) & np.isfinite(log_likelihood) & is_near_mass)
        return points[is_retained], log_weight[is_retained] - log_weight[is_finite].max()


def _get_center(check: IntegrabilityCheck) -> float:
    return float(check.center[0])
