"""Adaptive importance sampling, for a posterior with few parameters whose local scale varies with the position.

Complete separation and truncation give long thin ridges, and a bounded link gives a pole at its bound. Hamiltonian
Monte Carlo uses one global metric, whereas each proposal component here is scaled by the Hessian at its own center.
"""

from dataclasses import dataclass

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.model import BoundModel
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.threads import map_in_threads
from pmmstan.numerics.weighted import (
    are_weights_reliable,
    compute_relative_ess,
    normalize_log_weights,
    resample_indices,
)
from pmmstan.posterior.sample import Posterior
from pmmstan.posterior.sampler_config import CHAIN_COUNT, MAX_DRAW_COUNT

_MAX_PARAMETER_COUNT = 10  # with more, no affordable mixture covers the ridges
# A smaller scale makes the weights uneven, and a larger one wastes points.
_DEGREES_OF_FREEDOM, _COMPONENT_SCALE = 5, 0.9
_DIFFERENCE_STEP = 0.01  # in whitened coordinates, for the Jacobian of the likelihood's coordinates
_MAX_RELATIVE_SCALE = 2.0  # a component's maximum scale, divided by its distance from the mode
# If a larger fraction of the first round's points is outside the support, the boundary can stall a chain.
_MAX_OUTSIDE_FRACTION = 0.01
_WARMUP_POINT_COUNTS = (2**11,) * 6  # one per round. Each round extends a few times further along a ridge
# Later rounds; the first that exceeds _MIN_ESS is the sample.
_ATTEMPT_POINT_COUNTS = (2**14, 2**14, 2**15, 2**16, 2**16)
_MIN_ESS = 600
# Fewer centers cover the posterior poorly, and each costs one density per point.
_MIN_CENTER_COUNT, _POINTS_PER_CENTER = 2**9, 2**5
_FULL_DIMENSION = 5  # each parameter fewer than this halves the number of centers
_CLIPPED_WEIGHT_COUNT = 32  # the largest weights are clipped to be equal, so that no point gets all the centers


@dataclass(frozen=True)
class _StudentMixture:
    """An equally weighted mixture of multivariate Student's t distributions."""

    centers: Array
    eigenvalues: Array  # of each precision matrix
    eigenvectors: Array

    @classmethod
    def from_precisions(cls, centers: Array, precisions: Array) -> _StudentMixture:
        """Use the absolute eigenvalues of `precisions`, since a Hessian is indefinite beside a curved ridge."""
        is_finite = np.isfinite(precisions).all((1, 2), keepdims=True)
        eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_finite, precisions, np.eye(centers.shape[1])))
        # Far along a ridge only the prior bounds the posterior, and the likelihood's curvature tends to 0.
        min_eigenvalues = 1 / (_MAX_RELATIVE_SCALE**2 * (1 + np.vecdot(centers, centers)))
        return cls(centers, np.maximum(abs(eigenvalues), min_eigenvalues[:, None]), eigenvectors)

    def draw_points(self, point_count: int, generator: np.random.Generator) -> Array:
        """Draw equally from each component. `point_count` must be a multiple of the number of components."""
        shape = (point_count // len(self.centers), *self.centers.shape)
        scales = np.sqrt(
            self.eigenvalues * generator.chisquare(_DEGREES_OF_FREEDOM, (*shape[:2], 1)) / _DEGREES_OF_FREEDOM
        )
        steps = np.einsum("kij,nkj->nki", self.eigenvectors, generator.normal(size=shape) / scales)
        return (self.centers + steps).reshape(point_count, -1)

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density up to a constant. One matrix product gives all the squared Mahalanobis distances."""
        precisions, dimension = self.eigenvectors * self.eigenvalues[:, None] @ self.eigenvectors.mT, points.shape[1]
        linear_terms, normalizers = np.vecdot(precisions, self.centers[:, None]), np.sqrt(self.eigenvalues.prod(1))
        coefficients = np.column_stack(
            [precisions.reshape(len(linear_terms), -1), -2 * linear_terms, np.vecdot(linear_terms, self.centers)]
        ).T

        def compute_density(chunk: slice) -> Array:
            block = points[chunk]
            terms = np.column_stack(
                [(block[:, :, None] * block[:, None]).reshape(len(block), -1), block, np.ones(len(block))]
            )
            return (_DEGREES_OF_FREEDOM + np.abs(terms @ coefficients)) ** (
                -(_DEGREES_OF_FREEDOM + dimension) / 2
            ) @ normalizers

        return np.log(
            np.concatenate(
                [*map_in_threads(compute_density, split_into_chunks(len(points), len(linear_terms)), warm_up=False)]
            )
        )


@dataclass(frozen=True)
class _ImportanceSample:
    """One round's points, with their log importance weights."""

    points: Array  # whitened at the mode
    draws: Draws
    log_weights: Array  # row 0 for the posterior of the means, and row 1 for the interval posterior

    @classmethod
    def from_mixture(
        cls, model: BoundModel, mixture: _StudentMixture, point_count: int, generator: np.random.Generator
    ) -> _ImportanceSample:
        draws, log_density = model.interval_density.evaluate_at(points := mixture.draw_points(point_count, generator))
        log_ratio = model.density.compute_log_ratio(model.interval_density, draws)
        assert log_ratio is not None
        log_weights = np.array([log_density - log_ratio, log_density]) - mixture.compute_log_density(points)
        return cls(points, draws, np.where(np.isfinite(log_weights), log_weights, -np.inf))

    def select_centers(self, center_count: int) -> Array:
        """Resample the next round's centers, mostly by the weights of the posterior with the lower ESS."""
        normalized_weights = normalize_log_weights(self.log_weights)
        weights = np.vecdot(normalized_weights, normalized_weights) @ normalized_weights
        return self.points[
            resample_indices(np.log(np.minimum(weights, np.sort(weights)[-_CLIPPED_WEIGHT_COUNT])), center_count)
        ]

    def resample_posterior(self, log_weight: Array) -> Posterior:
        """Resample in order, so that a point with a large weight repeats consecutively, as it would in a chain."""
        indices, draws = resample_indices(log_weight, CHAIN_COUNT * MAX_DRAW_COUNT), self.draws
        log_determinants = None if draws.log_determinant is None else draws.log_determinant[indices]
        return Posterior(Draws(draws.parameters[indices], log_determinants), np.zeros(len(indices)), CHAIN_COUNT)


def sample_adaptively(model: BoundModel, seed: int) -> tuple[Posterior, Posterior] | None:
    """Return the posteriors for the means and the intervals, or None if NUTS suffices or the ESS stays too low."""
    traits, likelihood = model.program.traits, model.likelihood
    if not (traits.has_varying_scale and 1 < (dimension := likelihood.dimension) <= _MAX_PARAMETER_COUNT):
        return None
    laplace, generator = model.interval_density.prior.laplace, np.random.default_rng(seed)

    def draw_sample(centers: Array, point_count: int) -> _ImportanceSample:
        steps = _DIFFERENCE_STEP * np.eye(dimension + 1, dimension, -1)
        points = likelihood.to_points(laplace.to_parameters(centers[:, None] + steps))
        jacobians = (points[:, 1:] - points[:, :1]) / _DIFFERENCE_STEP
        hessians = jacobians @ likelihood.compute_hessians(points[:, 0]) @ jacobians.mT
        return _ImportanceSample.from_mixture(
            model, _StudentMixture.from_precisions(centers, hessians / _COMPONENT_SCALE**2), point_count, generator
        )

    sample = draw_sample(np.zeros((1, dimension)), _WARMUP_POINT_COUNTS[0])
    is_inside = np.isinf(sample.log_weights).mean() < _MAX_OUTSIDE_FRACTION
    if not traits.has_separation_ridges and is_inside and all(map(are_weights_reliable, sample.log_weights)):
        return None
    for point_count in (*_WARMUP_POINT_COUNTS[1:], *_ATTEMPT_POINT_COUNTS):
        center_count = max(_MIN_CENTER_COUNT, point_count // _POINTS_PER_CENTER) >> max(_FULL_DIMENSION - dimension, 0)
        sample = draw_sample(sample.select_centers(center_count), point_count)
        if (
            point_count in _ATTEMPT_POINT_COUNTS
            and point_count * min(map(compute_relative_ess, sample.log_weights)) > _MIN_ESS
        ):
            posterior, interval_posterior = map(sample.resample_posterior, sample.log_weights)
            return posterior, posterior if np.array_equal(*sample.log_weights) else interval_posterior
    return None
