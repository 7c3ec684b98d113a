"""Zero-variance control variates (Mira, Solgi and Imparato, 2013), with a jackknife for their error."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations, combinations_with_replacement
from math import comb

import numpy as np
from scipy import special
from scipy.linalg import cho_factor, cho_solve

from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.weighted import normalize_log_weights

BATCH_COUNT = 40
_DRAWS_PER_TERM = 4
_SKEWED_NONLINEARITY = 0.02  # a value of `ControlVariates.gradient_nonlinearity`
_DRAW_FACTORS_IF_SKEWED = {2: 2, 3: 6}  # away from normality, higher degrees have heavy tails and need more draws
_TABLE_HALF_WIDTH, _BINS_PER_SD = 12, 128  # of the lookup table of `_tabulate_stein_solution`
_MAX_GRADIENT_RESIDUAL = 0.8  # root mean square; above it, a tail control variate only adds noise
_MAX_TERM_COUNT = 300  # applies to degrees above 1


def compute_min_draw_count(dimension: int, degree: int, is_skewed: bool = False) -> float:
    """Return the number of draws that control variates of `degree` need, or inf if they have too many terms."""
    term_count = comb(dimension + degree, degree) - 1
    draws_per_term = _DRAWS_PER_TERM * (_DRAW_FACTORS_IF_SKEWED.get(degree, 1) if is_skewed else 1)
    return term_count * draws_per_term if term_count <= _MAX_TERM_COUNT or degree < 2 else np.inf


@dataclass(frozen=True)
class Skewness:
    """The third derivatives of a log density that is a sum of functions of `columns @ z`."""

    columns: Array  # has no column for the last coordinate if that is a log dispersion
    third_derivatives: Array


@dataclass(frozen=True)
class SmoothWeight:
    """A factor of the density that the sampler omitted: its log, and the gradient of that log, at each draw."""

    log_weights: Array
    gradient: Array


class ControlVariates:
    """Functions of the draws whose mean is zero: Stein's operator applied to polynomials."""

    def __init__(
        self, position: Array, gradient: Array, weight: SmoothWeight | None = None, skewness: Skewness | None = None
    ) -> None:
        draw_count, dimension = position.shape
        self.weights, self.skewness = np.ones(draw_count), skewness
        if weight is not None:
            self.weights, gradient = draw_count * normalize_log_weights(weight.log_weights), gradient + weight.gradient
        # Rounded, because a control variate that depends on the sampling noise no longer has mean zero.
        standard_deviations = position.std(0)
        self.scale = 2 ** np.round(np.log2(np.where(standard_deviations > 0, standard_deviations, 1.0)))
        self.z = np.ascontiguousarray(((position - self.weights @ position / draw_count) / self.scale).T)
        self.g = np.ascontiguousarray((gradient * self.scale).T)
        self.degree = sum(compute_min_draw_count(dimension, degree) <= draw_count for degree in (1, 2, 3))
        if dimension == 1:
            # Higher degrees would leave error only in the far tails, where the draws cannot estimate it.
            self.degree = min(self.degree, 2)
        if compute_min_draw_count(dimension, self.degree, is_skewed=True) > draw_count:
            self.degree -= int(self.gradient_nonlinearity > _SKEWED_NONLINEARITY)

    @cached_property
    def gradient_nonlinearity(self) -> float:
        """The fraction of the gradient's variance that is not linear in the position: 0 for a normal distribution."""
        nonlinear = self.g - np.mean(self.compute_regression_slopes(self.g), axis=0) @ self.z
        return float(nonlinear.var(1).sum() / max(self.g.var(1).sum(), 1e-300))

    @cached_property
    def _halves(self) -> list[tuple[slice, Array]]:
        """Each half of the draws, with the matrix that regresses its values on z."""
        halves, middle = [], self.z.shape[1] // 2
        for half in (slice(middle), slice(middle, None)):
            centered = self.z[:, half] - self.z[:, half].mean(1, keepdims=True)
            halves.append((half, centered.T @ np.linalg.pinv(centered @ centered.T, hermitian=True)))
        return halves

    def compute_regression_slopes(self, values: Array) -> list[Array]:
        """Return the slopes of the regression of each row of `values` on z, for each half of the draws."""
        return [(values[:, half] - values[:, :1]) @ pseudoinverse for half, pseudoinverse in self._halves]

    def build_shared_controls(self, max_degree: int | None = None) -> Array:
        """Return one control variate (row) for each monomial, up to the lower of `self.degree` and `max_degree`."""
        dimension, draw_count = self.z.shape
        blocks = [np.zeros((0, draw_count))]
        for degree in range(1, min(self.degree, max_degree or self.degree) + 1):
            indices = np.array(list(combinations_with_replacement(range(dimension), degree))).T
            terms = [self.g[indices[a]] * self._multiply_coordinates(indices, a) for a in range(degree)]
            block = np.sum(terms, axis=0)
            for a, b in combinations(range(degree), 2):
                is_repeated = indices[a] == indices[b]
                block[is_repeated] += 2 * self._multiply_coordinates(indices[:, is_repeated], a, b)
            blocks.append(block)
        if self.degree == 1 and max_degree is None:
            # A draw's leverage grows with |z|**2, so a residual that depends on it would bias the regression.
            blocks.append(np.sum(self.z * self.g + 1, axis=0))
            blocks += self._build_skewness_controls(self.skewness) if self.skewness else []
        return np.vstack(blocks) * self.weights

    def _multiply_coordinates(self, indices: Array, *omitted: int) -> Array:
        return np.prod(self.z[np.delete(indices, omitted, axis=0)], axis=0)

    def _build_skewness_controls(self, skewness: Skewness) -> list[Array]:
        """Return a few quadratic control variates that replace the full set: one for each slice of third derivatives.

        To first order in the skewness, they cancel each coordinate's residual from the linear control variates.
        """
        (dimension, draw_count), column_count = self.z.shape, skewness.columns.shape[1]
        if _DRAWS_PER_TERM * (dimension + column_count + (column_count + 1) * (dimension > column_count)) > draw_count:
            return []
        columns, z, g = skewness.columns * self.scale[:column_count], self.z[:column_count], self.g[:column_count]
        block = np.zeros((column_count, draw_count))
        for rows in split_into_chunks(len(columns), draw_count):
            chunk_columns = columns[rows]
            block += (chunk_columns.T * skewness.third_derivatives[rows]) @ (
                (chunk_columns @ z) * (chunk_columns @ g) + np.sum(chunk_columns**2, 1, keepdims=True)
            )
        blocks = [block]
        if dimension > column_count:
            blocks += [z * self.g[-1] + g * self.z[-1], self.z[-1] * self.g[-1] + 1]
        return blocks

    def build_directional_controls(self, slopes: list[Array]) -> list[Array]:
        """Return control variates of the degrees above `self.degree`, along each row of `slopes`.

        A prediction is nearly a function of one linear predictor, so these remove most of the residual variance.
        They stop at degree 4: beyond it, the residual lies in tails too rare for its error to be estimated.
        Each half of the draws takes its direction from the other half, which keeps the means at zero.
        """
        projection, gradient_term = np.empty((2, len(slopes[0]), self.z.shape[1]))
        for (half, _), other_slopes in zip(self._halves, reversed(slopes), strict=True):
            directions = other_slopes / np.maximum(np.linalg.norm(other_slopes, axis=1, keepdims=True), 1e-300)
            np.matmul(directions, self.z[:, half], out=projection[:, half])
            np.matmul(directions, self.g[:, half], out=gradient_term[:, half])
        gradient_term *= projection
        power, controls = self.weights, []
        for degree in range(1, 4):
            power = power * projection if degree > 1 else power
            if degree >= self.degree:
                controls.append(gradient_term + degree)
                controls[-1] *= power
        return controls


@dataclass(frozen=True)
class TailControlVariates:
    """Control variates for the events that `projection`, of shape (rows, draws), is below a normal quantile.

    `projection` is a nearly standard normal projection of the draws. `gradient_residual` is that plus the same
    projection of the gradient. Each control variate is Stein's operator applied to the solution of the normal
    distribution's Stein equation.
    """

    projection: Array
    gradient_residual: Array
    weights: Array  # of the draws, with a sum of 1
    is_usable: Array  # for each row

    @classmethod
    def from_projection(
        cls, projection: Array, gradient_residual: Array, weights: Array, is_usable: Array
    ) -> TailControlVariates:
        # Outside the table's range the solution is wrong, and a heavy tail there would bias the control variate.
        is_usable = is_usable & (projection.min(1) > -_TABLE_HALF_WIDTH) & (projection.max(1) < _TABLE_HALF_WIDTH)
        return cls(
            projection,
            gradient_residual,
            weights,
            is_usable & (np.vecdot(gradient_residual, gradient_residual) <= _MAX_GRADIENT_RESIDUAL**2 * len(weights)),
        )

    @cached_property
    def _bin_indices(self) -> Array:
        bins = self.projection * _BINS_PER_SD
        bins += _TABLE_HALF_WIDTH * _BINS_PER_SD
        return bins.astype(np.intp)

    def compute_terms(self, probability: float) -> Array:
        """Return each draw's weighted contribution to each row's control variate."""
        return (self._compute_uncentered(probability) - probability) * self.weights * self.is_usable[:, None]

    def compute_means(self, probability: float) -> Array:
        return np.where(self.is_usable, self._compute_uncentered(probability) @ self.weights - probability, 0.0)

    def _compute_uncentered(self, probability: float) -> Array:
        """Return the control variates plus `probability`, at each draw."""
        control = _tabulate_stein_solution(probability).take(self._bin_indices, mode="clip")
        control *= self.gradient_residual
        control += self.projection <= special.ndtri(probability)
        return control


@lru_cache(maxsize=64)
def _tabulate_stein_solution(probability: float) -> Array:
    """Return the solution of the normal Stein equation for the lower tail of `probability`, at each bin's midpoint."""
    midpoints, quantile = (
        (np.arange(2 * _TABLE_HALF_WIDTH * _BINS_PER_SD) + 0.5) / _BINS_PER_SD - _TABLE_HALF_WIDTH,
        special.ndtri(probability),
    )
    solution = special.ndtr(np.minimum(midpoints, quantile)) * special.ndtr(-np.maximum(midpoints, quantile))
    return solution * np.sqrt(2 * np.pi) * np.exp(midpoints**2 / 2)


@dataclass(frozen=True)
class MeanEstimator:
    """Maps values at the draws to their estimated mean, followed by the jackknife deviation of each batch of draws."""

    matrix: Array

    def __call__(self, values: Array) -> Array:
        return values @ self.matrix.T


def build_mean_estimator(controls: Array) -> MeanEstimator:
    """Return the estimator of the intercept of a regression on the rows of `controls`.

    The jackknife deletes one batch at a time, which accounts for both autocorrelation and overfitting.
    """
    draw_count = controls.shape[1]
    design = np.vstack([np.ones(draw_count), controls])
    design /= np.maximum(np.sqrt(np.mean(design**2, axis=1, keepdims=True)), 1e-300)
    gram = design @ design.T + 1e-12 * draw_count * np.diag(np.arange(len(design)) > 0)
    solved = cho_solve(cho_factor(gram, check_finite=False), design, check_finite=False)
    batches = np.array_split(np.arange(draw_count), min(BATCH_COUNT, draw_count))
    jackknife = np.zeros((len(batches), draw_count))
    for row, batch in zip(jackknife, batches, strict=True):
        batch_design, batch_weights = design[:, batch], solved[0, batch]
        if len(batch) < len(design):
            row[batch] = np.linalg.solve(
                np.eye(len(batch)) * (1 + 1e-12) - batch_design.T @ solved[:, batch], batch_weights
            )
        else:
            row[batch] = (
                batch_weights
                + np.linalg.solve(gram - batch_design @ batch_design.T, batch_design @ batch_weights) @ batch_design
            )
    jackknife -= jackknife @ design.T @ solved
    # The jackknife overstates the variance by the ratio of control variates to draws.
    jackknife *= np.sqrt((1 - 1 / len(batches)) * (1 - len(controls) / draw_count))
    return MeanEstimator(np.vstack([solved[0], jackknife]))


def apply_row_controls(estimates: list[Array], controls: Array) -> list[Array]:
    """Regress `MeanEstimator` outputs (rows, 1 + batches) on those of each row's `controls` (rows, k, 1 + batches).

    The batches are the observations, and their residuals are scaled up for their leverage.
    """
    controls = controls / np.maximum(np.linalg.norm(controls[..., 1:], axis=-1, keepdims=True), 1e-300)
    deviations = controls[..., 1:]
    gram = deviations @ deviations.swapaxes(1, 2) + 1e-9 * np.eye(controls.shape[1])
    solved = np.linalg.solve(gram, deviations)
    leverage = np.einsum("rkb,rkb->rb", solved, deviations)
    influence = 1 - np.einsum("rk,rkb->rb", controls[..., 0], solved)
    results = [
        estimate - np.einsum("rk,rkb->rb", np.vecdot(solved, estimate[:, None, 1:]), controls) for estimate in estimates
    ]
    for result in results:
        result[:, 1:] *= influence / np.sqrt(np.maximum(1 - leverage, 1e-3))
    return results
