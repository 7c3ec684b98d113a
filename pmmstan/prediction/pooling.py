"""The exponential tilt that calibrates the interval of a target that pools rows.

A prior shifts each row by a term of order 1/n. A total sums those shifts, while its standard error grows only as a
square root. The tilt turns the prior into a first-order probability matching prior for the total (Peers, 1965).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import special

from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.posterior.joint import JointPosterior
from pmmstan.posterior.sample import Posterior

_CLIP_DISTANCE = 6  # standard errors beyond the shift. An unbounded tilt is improper under Student's tails
_MAX_SHIFT_BY_WEIGHTS = 0.3  # standard errors. A larger shift halves the draws beyond one bound of a 95% interval
_DIFFERENCE_STEP = 0.02  # standard errors: within the support, and far above the rounding error of an average slope
# A comparison's gradient can vanish, as for the effect on a middle category. Its posterior then has exponential tails,
# and a tilt into one shifts it far more than the expansion predicts. The slope tapers to 0 between these tail ratios.
_TAIL_RATIOS = (1.1, 1.4)
_TAIL_POINT_COUNT = 2000  # estimates that ratio to within 7%
_MIN_EIGENVALUE = 0.25  # of two sides' correlation matrix. More strongly correlated sides are tilted as one
_TARGETS_PER_CHUNK = 32  # each is evaluated at the displaced points of all in its chunk


class PooledTargets(Protocol):
    """Targets that combine rows: a `LinearCombination` or a `CombinedEstimand`."""

    @property
    def limits(self) -> Array:
        """Each target's lower and upper limit, which set the scale of its tilt."""

    @property
    def operands(self) -> PooledTargets | None:
        """For differences or ratios, the sums that they compare: all the first ones, and then all the second."""

    def find_pooled(self, point: ExpansionPoint) -> Array: ...

    def evaluate_at(self, indices: Array, draws: Draws, /) -> Array: ...

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives: ...


def unconstrain_targets(values: Array, limits: Array) -> Array:
    """Return each row of `values` on its logit, log or identity scale, according to its row of `limits`."""
    lower, upper = limits.T[:, :, None]
    return np.where(
        np.isinf(lower), values, np.log(values - lower) - np.where(np.isinf(upper), 0, np.log(upper - values))
    )


def differentiate_unconstrained(values: Array, limits: Array) -> Array:
    """Return the derivative of `unconstrain_targets` at one value for each row of `limits`."""
    lower, upper = limits.T
    return np.where(np.isinf(lower), 1.0, 1 / (values - lower) + 1 / (upper - values))


@dataclass(frozen=True)
class PoolingTilt:
    """For each target, the log weight -slope * clip(g(target) - origin), plus those of its `sides`.

    g is `unconstrain_targets`. Vectors are in the expansion's coordinates.
    """

    source: JointPosterior
    targets: PooledTargets
    slope: Array
    origin: Array
    standard_error: Array  # the standard error of g
    gradients: Array  # of g
    covariances: Array  # of g with the parameters
    sides: PoolingTilt | None = None
    side_shifts: Array | None = None  # of differences: added to g of each side's values, in place of its tilt

    @cached_property
    def _log_weight_gradients(self) -> Array:
        direct = np.nan_to_num(-self.slope[:, None] * self.gradients)
        return direct if self.sides is None else direct + np.add(*np.split(self.sides._log_weight_gradients, 2))

    @cached_property
    def parameter_shifts(self) -> Array:
        """The shift of the parameters under each target's tilt."""
        direct = np.nan_to_num(-self.slope[:, None] * self.covariances)
        return direct if self.sides is None else direct + np.add(*np.split(self.sides.parameter_shifts, 2))

    def evaluate_at(self, indices: Array, draws: Draws) -> tuple[Array, Array]:
        """Return the values and log weights of the targets at `indices`."""
        slope, origin, error = (constant[indices, None] for constant in (self.slope, self.origin, self.standard_error))
        values, max_distance = (
            self.targets.evaluate_at(indices, draws),
            np.abs(slope) * error**2 + _CLIP_DISTANCE * error,
        )
        distances = unconstrain_targets(values, self.targets.limits[indices]) - origin
        log_weights = np.where(slope == 0, 0.0, -slope * np.clip(distances, -max_distance, max_distance))
        if self.sides is not None and self.sides.slope.any():
            side_indices = np.append(indices, indices + len(self.slope))
            log_weights += np.add(*np.split(self.sides.evaluate_at(side_indices, draws)[1], 2))
        return values if self.side_shifts is None else self._evaluate_shifted(indices, draws), log_weights

    def _evaluate_shifted(self, indices: Array, draws: Draws) -> Array:
        """Return the values of the targets at `indices`, with any `side_shifts` applied."""
        if self.side_shifts is None or (sides := self.targets.operands) is None:
            return self.targets.evaluate_at(indices, draws)
        side_indices = np.append(indices, indices + len(self.slope))
        values, upper = sides.evaluate_at(side_indices, draws), sides.limits[side_indices, 1:]
        factors, fractions = np.exp(self.side_shifts[side_indices, None]), np.where(np.isinf(upper), 0, values / upper)
        return np.subtract(*np.split(values * factors / (1 + (factors - 1) * fractions), 2))

    def apply_separately(self, indices: Array) -> Iterator[tuple[Array, Posterior, Array, Array]]:
        """Yield positions in `indices`, a posterior, and those targets' values and extra log weights at its draws.

        The targets with a small shift and reliable weights share the draws of `source`. Each other one gets new draws.
        """
        values, log_weights = self.evaluate_at(indices, self.source.posterior.draws)
        is_accepted = (
            np.vecdot(self.parameter_shifts[indices], self._log_weight_gradients[indices]) <= _MAX_SHIFT_BY_WEIGHTS**2
        )
        is_accepted[is_accepted] = [
            not row.any() or self.source.accepts_weights(row) for row in log_weights[is_accepted]
        ]
        if is_accepted.any():
            yield np.flatnonzero(is_accepted), self.source.posterior, values[is_accepted], log_weights[is_accepted]
        for index in np.flatnonzero(~is_accepted)[:, None]:
            tilted = self.apply_jointly(indices[index])
            values = self._evaluate_shifted(indices[index], tilted.draws)
            yield index, tilted, values, np.zeros_like(values)

    def apply_jointly(self, indices: Array) -> Posterior:
        """Return `source` under the product of the tilts of the targets at `indices`."""
        indices = indices[self.parameter_shifts[indices].any(1)]
        return self.source.apply_tilt(
            lambda draws: self.evaluate_at(indices, draws)[1].sum(0), self.parameter_shifts[indices].sum(0)
        )


def build_zero_tilt(source: JointPosterior, targets: PooledTargets) -> PoolingTilt:
    zeros = np.zeros(len(targets.limits))
    return PoolingTilt(source, targets, zeros, zeros, zeros, zeros[:, None], zeros[:, None])


def build_pooling_tilt(source: JointPosterior, targets: PooledTargets) -> PoolingTilt:
    """Return the probability matching tilt if `source.for_intervals`, and otherwise the one that matches the mean.

    Tilting a comparison directly would correct its centre but not its width, so each side is corrected first.
    """
    tilt = _build_direct_tilt(source, targets)
    if targets.operands is None:
        return tilt
    sides = _build_direct_tilt(source, targets.operands)
    shift = np.zeros(len(tilt.slope))
    if not source.model.has_dispersion:
        sides = _decorrelate_sides(sides)
        tilt, shift = (
            replace(tilt, sides=sides),
            np.vecdot(tilt.gradients, np.add(*np.split(sides.parameter_shifts, 2))),
        )
    elif np.isinf(targets.limits[:, 0]).all() and (sides.targets.limits[:, 0] == 0).all():
        # Tilts would also shrink the dispersion, which sets the width, so a difference's sides are shifted instead.
        side_shifts = _replace_nonfinite(-sides.slope * sides.standard_error**2)
        values = sides.targets.compute_derivatives(source.expansion_point).value
        changes = _replace_nonfinite(side_shifts / differentiate_unconstrained(values, sides.targets.limits))
        tilt, shift = replace(tilt, side_shifts=side_shifts), np.subtract(*np.split(changes, 2))
    slope = _replace_nonfinite(tilt.slope + shift / tilt.standard_error**2)
    if (indices := np.flatnonzero(slope)).size:
        slope[indices] *= np.interp(
            _compute_tail_ratio(source, targets, indices, slope[indices] > 0), _TAIL_RATIOS, (1, 0)
        )
    return replace(tilt, slope=_replace_nonfinite(slope))


def _build_direct_tilt(source: JointPosterior, targets: PooledTargets) -> PoolingTilt:
    """Return the tilt of each of `targets`, ignoring their sides."""
    point = source.expansion_point
    derivatives, expansion = targets.compute_derivatives(point), point.expansion
    variance = expansion.compute_variance(derivatives)
    is_pooled = targets.find_pooled(point) & (variance > 0)
    prior_name = "aup" if source.for_intervals else source.model.spec.prior
    residual = expansion.compute_residual(prior_name, derivatives, point.prior_gradient)
    if source.for_intervals and (pooled_indices := np.flatnonzero(is_pooled)).size:
        residual[pooled_indices] -= _differentiate_variance(source, targets, derivatives, pooled_indices) / (
            2 * variance[pooled_indices]
        )
    scale_derivative = differentiate_unconstrained(derivatives.value, targets.limits)
    gradients = derivatives.gradient * scale_derivative[:, None]
    return PoolingTilt(
        source,
        targets,
        slope=is_pooled * _replace_nonfinite(residual / (variance * scale_derivative)),
        origin=unconstrain_targets(derivatives.value[:, None], targets.limits)[:, 0],
        standard_error=np.sqrt(variance / point.observation_count) * scale_derivative,
        gradients=gradients,
        covariances=gradients @ expansion.covariance / point.observation_count,
    )


def _decorrelate_sides(sides: PoolingTilt) -> PoolingTilt:
    """Return `sides` with slopes that give each side its intended shift when both tilts apply at once."""
    first, second = np.split(np.arange(len(sides.slope)), 2)
    shifts, errors = sides.slope * sides.standard_error, sides.standard_error
    correlation = np.vecdot(sides.gradients[first], sides.covariances[second]) / (errors[first] * errors[second])
    common, opposite = (
        (shifts[first] + sign * shifts[second]) / (2 * np.maximum(1 + sign * correlation, _MIN_EIGENVALUE))
        for sign in (1, -1)
    )
    return replace(sides, slope=_replace_nonfinite(np.append(common + opposite, common - opposite) / errors))


def _replace_nonfinite(slopes: Array) -> Array:
    return np.nan_to_num(slopes, posinf=0, neginf=0)


def _compute_tail_ratio(source: JointPosterior, targets: PooledTargets, indices: Array, is_lower: Array) -> Array:
    """Return (q2 - q1) / (q1 - q0), where qk is a target's quantile at normal score k, or at -k if `is_lower`.

    The points are fixed ones from the normal approximation. The posterior's draws would make the tilt vary by seed.
    """
    point = source.expansion_point
    variances, eigenvectors = np.linalg.eigh(point.expansion.covariance / point.observation_count)
    normals = np.random.default_rng(0).normal(size=(_TAIL_POINT_COUNT, len(eigenvectors)))
    points = point.apply_steps(normals @ (eigenvectors * np.sqrt(abs(variances)) @ eigenvectors.T))
    values = unconstrain_targets(targets.evaluate_at(indices, Draws(points)), targets.limits[indices])
    median, near, far = np.nanquantile(np.where(is_lower[:, None], -values, values), special.ndtr([0, 1, 2]), axis=1)
    return (far - near) / (near - median)


def _differentiate_variance(
    source: JointPosterior, targets: PooledTargets, derivatives: TargetDerivatives, indices: Array
) -> Array:
    """Return v . grad V for each target at `indices`, where v = I^-1 grad(target) and V = v . grad(target)."""
    point = source.expansion_point
    directions = derivatives.gradient[indices] @ point.expansion.covariance
    steps = _DIFFERENCE_STEP / np.sqrt(point.observation_count * np.vecdot(directions, derivatives.gradient[indices]))
    curvatures = np.empty(len(indices))
    for chunk in split_into_chunks(len(indices), 1, _TARGETS_PER_CHUNK):
        displacements = directions[chunk] * steps[chunk, None]
        points = point.apply_steps(np.vstack([displacements, 0 * displacements, -displacements]))
        forward, center, backward = map(
            np.diag, np.split(targets.evaluate_at(indices[chunk], Draws(points)), 3, axis=1)
        )
        curvatures[chunk] = (forward - 2 * center + backward) / steps[chunk] ** 2
    return 2 * curvatures - source.model.likelihood.differentiate_information(point, directions)
