"""Weighted draws, from a sampler or from a grid, and the estimator of means that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.control_variates import (
    BATCH_COUNT,
    ControlVariates,
    MeanEstimator,
    Skewness,
    TailControlVariates,
    apply_row_controls,
    build_mean_estimator,
)
from pmmstan.numerics.weighted import SortedDraws, are_weights_reliable, normalize_log_weights, resample_indices

GRID_DRAW_COUNT = 4000


@dataclass(frozen=True)
class MeanEstimates:
    """`batch_errors` holds, for each mean, the contribution of each batch of draws to its error."""

    value: Array
    batch_errors: Array
    # The mean absolute deviation, which exists wherever the mean does.
    deviation: Array = field(default_factory=lambda: np.array(np.nan))

    @property
    def mcse(self) -> Array:
        error = np.linalg.norm(self.batch_errors, axis=-1)
        return np.where(error > 0, np.hypot(error, np.spacing(self.value)), error)  # at least the rounding error

    def normalize_groups(self, group_size: int) -> MeanEstimates:
        """Divide each group of `group_size` consecutive means by its sum."""
        value, errors = (
            self.value.reshape(-1, group_size, 1),
            self.batch_errors.reshape(len(self.value) // group_size, group_size, -1),
        )
        total = value.sum(1, keepdims=True)
        errors = (errors - value / total * errors.sum(1, keepdims=True)) / total
        return MeanEstimates((value / total).ravel(), errors.reshape(self.batch_errors.shape), self.deviation)


@dataclass(frozen=True, eq=False)
class Posterior:
    """Weighted draws, with the chains concatenated. A grid or an importance sample has no chains."""

    draws: Draws
    log_weight: Array
    chain_count: int = 0
    position: Array | None = None  # with `gradient`, only where control variates are valid
    gradient: Array | None = None
    stats: Mapping[str, Array] = field(default_factory=dict)
    variables: Mapping[str, Array] = field(default_factory=dict)  # an edited program's, (chains, draws, ...)
    skewness: Skewness | None = None
    replicate_count: int = 0  # of an importance sample
    has_converged: bool = True  # False if `JointPosterior.sample_chains` reached its iteration limit

    @property
    def batch_count(self) -> int:
        """The number of nearly independent blocks of consecutive draws, or 0 for a grid."""
        return min(BATCH_COUNT, len(self.log_weight)) if self.chain_count else self.replicate_count

    @cached_property
    def weights(self) -> Array:
        return normalize_log_weights(self.log_weight)

    @cached_property
    def _uncontrolled_estimator(self) -> MeanEstimator:
        draw_count = len(self.log_weight)
        return (
            build_mean_estimator(np.zeros((0, draw_count)))
            if self.chain_count
            else MeanEstimator(np.outer([1, 0], np.ones(draw_count) / draw_count))
        )

    @cached_property
    def _controls(self) -> ControlVariates | None:
        if self.position is None or self.gradient is None:
            return None
        return ControlVariates(self.position, self.gradient, self.draws.smooth_weight, self.skewness)

    @property
    def gradient_nonlinearity(self) -> float:
        """The fraction of the gradient's variance that is nonlinear: 0 if normal, and NaN with too few gradients."""
        return self._controls.gradient_nonlinearity if self._controls and self._controls.degree else np.nan

    @cached_property
    def _parameter_slopes(self) -> list[Array]:
        assert self._controls is not None
        return self._controls.compute_regression_slopes(self.draws.parameters.T)

    @cached_property
    def _controlled_estimator(self) -> MeanEstimator:
        return (
            self._uncontrolled_estimator
            if self._controls is None
            else build_mean_estimator(self._controls.build_shared_controls())
        )

    def has_zero_mean_controls(self) -> bool:
        """Return False if the density has a boundary or a discontinuity, where control variates are biased."""
        assert self._controls is not None
        averages = self._uncontrolled_estimator(
            self._controls.build_shared_controls(max_degree=2 if len(self._controls.z) < 8 else 1)
        )
        return bool((np.abs(averages[:, 0]) < 4.5 * np.linalg.norm(averages[:, 1:], axis=1)).all())

    def compute_means(
        self, values: Array, weights: Array | None = None, contrast_matrix: Array | None = None
    ) -> MeanEstimates:
        """Return the mean of each row of `values`, under `weights` that sum to 1 and include this posterior's.

        Pass `contrast_matrix` if each row depends only on `contrast_matrix[row] @ parameters`, for the leading
        parameters.
        """
        weights = self.weights if weights is None else weights
        minima, maxima = values.min(1), values.max(1)
        if not np.isfinite(minima + maxima).all():
            values = np.where(weights > 0, values, 0.0)
            minima, maxima = values.min(1), values.max(1)
        raw_mean = np.vecdot(values, weights)
        # Centring keeps rounding out of the error, which can be 1e-12 of the mean.
        products = values - raw_mean[:, None]
        products *= weights
        numerator, denominator = (
            self._controlled_estimator(products),
            np.atleast_2d(self._controlled_estimator(weights)),
        )
        if self._controls is not None and self._controls.degree and len(self._controls.z) > 1:
            if contrast_matrix is None:
                slopes = self._controls.compute_regression_slopes(products)
            else:
                slopes = [contrast_matrix @ half[: contrast_matrix.shape[1]] for half in self._parameter_slopes]
            directional = [
                self._controlled_estimator(control) for control in self._controls.build_directional_controls(slopes)
            ]
            # Adjust both, or the denominator's error would cancel the variance reduction of the numerator.
            numerator, denominator = apply_row_controls(
                [numerator, denominator], np.nan_to_num(np.stack(directional, axis=1))
            )
        shift = numerator[:, :1] / denominator[:, :1]
        mean, errors = raw_mean + shift[:, 0], (numerator - shift * denominator)[:, 1:] / denominator[:, :1]
        # Control variates can give negative weights, which must not move a mean outside the range of its values.
        is_invalid = ~((mean >= minima) & (mean <= maxima) & (np.abs(denominator[:, 0] * values.shape[1] - 1) < 0.5))
        if is_invalid.any():
            mean[is_invalid], errors[is_invalid] = (
                raw_mean[is_invalid],
                self._uncontrolled_estimator(products[is_invalid])[:, 1:] * values.shape[1],
            )
        return MeanEstimates(mean, errors, np.abs(products).sum(1))

    def build_tail_controls(
        self, sorted_draws: SortedDraws, contrast_matrix: Array | None
    ) -> TailControlVariates | None:
        """Return, for each row, control variates for the indicators of being below its quantiles."""
        if self.position is None or self.gradient is None:
            return None
        # Without `contrast_matrix`, regress the ranks, so that one extreme value cannot determine the direction.
        directions = (
            sorted_draws.compute_ranks() if contrast_matrix is None else sorted_draws.values
        ) @ self._regression_matrix
        if contrast_matrix is not None:
            exact = contrast_matrix @ self._parameter_coefficients[: contrast_matrix.shape[1]]
            directions = exact * np.sign(np.vecdot(exact, directions))[:, None]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        is_degenerate = ~np.isfinite(directions).all(1)
        directions[is_degenerate] = 0
        position, gradient_residual, weights = self._tilted_sample
        return TailControlVariates.from_projection(
            directions @ position, directions @ gradient_residual, weights, ~is_degenerate
        )

    @cached_property
    def _tilted_sample(self) -> tuple[Array, Array, Array]:
        """The centered position, its sum with the gradient, and the weights, under the log weight's linear part."""
        assert self.position is not None and self.gradient is not None
        slope = np.zeros(self.position.shape[1])
        if np.isfinite(self.log_weight).all():
            slope = self.log_weight @ self._regression_matrix
        if not are_weights_reliable(self.position @ slope):
            slope = 0 * slope  # under Student's tails the tilted density is improper, and its controls are biased
        weights, gradient = normalize_log_weights(self.position @ slope), self.gradient + slope
        centered = self.position - weights @ (self.position + gradient)
        return centered.T.copy(), (centered + gradient).T.copy(), weights

    @cached_property
    def _regression_matrix(self) -> Array:
        """The matrix that maps values at the draws to their least-squares coefficients on the position."""
        assert self.position is not None
        centered = self.position - self.position.mean(0)
        return centered @ np.linalg.pinv(centered.T @ centered, hermitian=True)

    @cached_property
    def _parameter_coefficients(self) -> Array:
        return self.draws.parameters.T @ self._regression_matrix

    @cached_property
    def resampled_indices(self) -> Array:
        """Indices of equally weighted draws."""
        if self.chain_count:
            return resample_indices(self.log_weight, len(self.log_weight))
        return np.random.default_rng(0).permutation(resample_indices(self.log_weight, GRID_DRAW_COUNT))
