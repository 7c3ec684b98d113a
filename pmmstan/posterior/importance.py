"""The interval posterior by quasi-Monte Carlo importance sampling, where its density is cheap.

A bound of a skewed interval needs about 100,000 random draws. Low-discrepancy points are as accurate with a tenth.
"""

import numpy as np
from scipy import special

from pmmstan.base.model import BoundModel
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.weighted import normalize_log_weights
from pmmstan.posterior.sample import Posterior

REPLICATE_COUNT = 8  # random shifts of one point set, whose variation gives the Monte Carlo error
_COST_BUDGET = 3e6  # points times the cost of each: about 50 ms
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 2**12, 2**14
_MAX_PARAMETER_COUNT = 10  # with more, the points are no better than random, and their weights are uneven
_POINTS_PER_DRAW = 8  # so that a short run, as in a study, stays short


def draw_importance_sample(model: BoundModel, sampled: Posterior, seed: int) -> Posterior | None:
    """Return the interval posterior, or None if that would be slow. The weights may be unreliable."""
    density, likelihood, dimension = model.interval_density, model.likelihood, len(model.names)
    max_point_count = min(
        _COST_BUDGET / max(model.program.traits.gradient_cost, 1), _MAX_POINT_COUNT / (1 + (dimension > 3))
    )
    if max_point_count < _MIN_POINT_COUNT or dimension > _MAX_PARAMETER_COUNT:
        return None
    max_point_count = min(max_point_count, max(_POINTS_PER_DRAW * len(sampled.log_weight), _MIN_POINT_COUNT / 2))
    from scipy.stats import qmc

    generator = np.random.default_rng(seed)
    sobol_points = qmc.Sobol(dimension, scramble=False).random_base2(int(np.log2(max_point_count / REPLICATE_COUNT)))
    uniforms = (sobol_points + generator.random((1 + REPLICATE_COUNT, 1, dimension))) % 1
    points, log_weight = (
        likelihood.space.unconstrain_thresholds(likelihood.to_points(sampled.draws.parameters)),
        sampled.log_weight,
    )
    # The first replicate adapts the proposal from `sampled` to the interval posterior. The others are the sample.
    for stage_uniforms in (uniforms[0], uniforms[1:].reshape(-1, dimension)):
        try:
            points, log_proposal = _propose_points(points, normalize_log_weights(log_weight), stage_uniforms)
        except np.linalg.LinAlgError:
            return None
        draws = density.prior.build_draws(
            likelihood.to_parameters(likelihood.space.constrain_thresholds(points)), is_approximate=True
        )
        log_density = density.compute_log_density(draws)
        log_weight = np.where(np.isfinite(log_density), log_density - log_proposal, -np.inf)
    has_weight = np.isfinite(log_weight)
    # The targets may be undefined at a point of weight 0, so replace it with the first point of positive weight.
    draws.parameters[~has_weight] = draws.parameters[has_weight.argmax()]
    return Posterior(draws, log_weight, replicate_count=REPLICATE_COUNT)


def _propose_points(points: Array, weights: Array, uniforms: Array) -> tuple[Array, Array]:
    """Return logistic points and their log density, with the weighted mean and inflated covariance of `points`."""
    covariance_factor = np.linalg.cholesky(np.cov(points.T, aweights=weights))
    scale = np.sqrt(3) / np.pi * (1 + 0.8 / points.shape[1])
    logistic_values = special.logit(uniforms)
    return weights @ points + scale * logistic_values @ covariance_factor.T, np.log(uniforms * (1 - uniforms)).sum(1)
