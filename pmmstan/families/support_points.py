"""Discretisation of a distribution into support points and weights, so that a smooth expectation becomes a sum."""

import numpy as np
from scipy import special

from pmmstan.families.distributions import Distribution, ZeroInflatedDistribution, compute_response_quantiles
from pmmstan.numerics.arrays import Array

_TAIL_PROBABILITY = 1e-10  # the probability that is omitted from each tail of a count distribution
_NODE_COUNT = 28
_MAX_BIN_COUNT = 160  # above this, adjacent counts are binned


def discretize_distribution(
    distribution: Distribution, is_discrete: bool, is_unconstrained: bool = False
) -> tuple[Array, Array]:
    """Return support points and their weights, both of shape (rows, points).

    The parameters of `distribution` are column vectors. `is_unconstrained` is as in `compute_response_quantiles`.
    """
    if isinstance(distribution, ZeroInflatedDistribution):
        y, probabilities = discretize_distribution(distribution.base, is_discrete)
        y, probabilities, zero_probability = np.broadcast_arrays(y, probabilities, distribution.zero_probability)
        return np.hstack([0 * y[:, :1], y]), np.hstack(
            [zero_probability[:, :1], (1 - zero_probability) * probabilities]
        )
    if not is_discrete:
        scores, weights = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
        is_retained = np.abs(scores) < -special.ndtri(1e-14)  # beyond this, 1 - probability loses its precision
        y = compute_response_quantiles(distribution, special.ndtr(scores[None, is_retained]), is_unconstrained)
        return y, np.broadcast_to(weights[is_retained] / weights.sum(), y.shape)
    first, last = (distribution.ppf(np.array([[tail]])) for tail in (_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY))
    bin_count = int(min(np.nanmax(last - first) + 1, _MAX_BIN_COUNT))
    # Bins start at width 1, where a skewed distribution has its mass, and then widen.
    indices = np.arange(bin_count + 1)
    edges = first - 1 + indices + np.round(np.maximum(last - first + 1 - bin_count, 0) * (indices / bin_count) ** 3)
    return np.round((edges[:, 1:] + edges[:, :-1] + 1) / 2), np.diff(distribution.cdf(edges), axis=1)
