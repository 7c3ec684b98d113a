"""Logs of tail probabilities that keep their precision where the probabilities underflow, or round to 1."""

import numpy as np
from scipy import special

from pmmstan.numerics.arrays import Array

_MIN_DIRECT_PROBABILITY = 1e-280  # below this, a continued fraction is used
_NEAR_ONE = 0.99  # above this, the complement is more accurate
_NEAR_ONE_LOGIT = special.logit(_NEAR_ONE)
_CONTINUED_FRACTION_DEPTH = 20  # enough for convergence that far in the tail
CLOGLOG_LINEAR_THRESHOLD = -36.0  # below this, log(1 - exp(-exp(x))) is x to working precision


def log1m_exp(x: Array) -> Array:
    return np.where(x > -0.7, np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def log_inv_cloglog(x: Array) -> Array:
    return np.log(-np.expm1(-np.exp(np.maximum(x, CLOGLOG_LINEAR_THRESHOLD)))) + np.minimum(
        x - CLOGLOG_LINEAR_THRESHOLD, 0
    )


def log_gamma_tail(shape: Array, log_x: Array, side: float) -> Array:
    """Return log P(X < x) for `side` -1 or log P(X > x) for `side` 1, where X is standard gamma with `shape`."""
    a, u = np.broadcast_arrays(shape, log_x)
    tail_function, complement_function = (special.gammaincc, special.gammainc)[:: int(side)]
    probability = tail_function(a, np.exp(u))
    result, is_extreme, is_near_one = (
        np.array(np.log(probability)),
        probability < _MIN_DIRECT_PROBABILITY,
        probability > _NEAR_ONE,
    )
    result[is_near_one] = np.log1p(-complement_function(a[is_near_one], np.exp(u[is_near_one])))
    if is_extreme.any():
        a, u, x, remainder = a[is_extreme], u[is_extreme], np.exp(u[is_extreme]), 0.0
        for k in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
            remainder = k * (a - k) / (x - a + 2 * k + 1 + remainder) if side > 0 else k * x / (a - x + k + remainder)
        result[is_extreme] = a * u - x - special.gammaln(a) - np.log((x - a + 1 if side > 0 else a - x) + remainder)
    return result


def log_inc_beta(first_shape: Array, second_shape: Array, logit_x: Array) -> Array:
    """Return the log of the regularised incomplete beta function at x = inv_logit(`logit_x`)."""
    a, b, u = np.broadcast_arrays(first_shape, second_shape, logit_x)
    probability = special.betainc(a, b, special.expit(u))
    result, is_extreme = np.array(np.log(probability)), probability < _MIN_DIRECT_PROBABILITY
    # x itself also loses precision near 1.
    is_near_one = (probability > _NEAR_ONE) | ((u > _NEAR_ONE_LOGIT) & (probability > 1 - _NEAR_ONE))
    result[is_near_one] = np.log1p(-special.betainc(b[is_near_one], a[is_near_one], special.expit(-u[is_near_one])))
    if is_extreme.any():
        a, b, u, x, remainder = a[is_extreme], b[is_extreme], u[is_extreme], special.expit(u[is_extreme]), 0.0
        for k in range(_CONTINUED_FRACTION_DEPTH, -1, -1):
            remainder = -(a + k) * (a + b + k) * x / ((a + 2 * k) * (a + 2 * k + 1)) / (1 + remainder)
            remainder = k * (b - k) * x / ((a + 2 * k - 1) * (a + 2 * k)) / (1 + remainder) if k else remainder
        log_prefactor = a * special.log_expit(u) + b * special.log_expit(-u) - special.betaln(a, b)
        result[is_extreme] = log_prefactor - np.log(a) - np.log1p(remainder)
    return result
