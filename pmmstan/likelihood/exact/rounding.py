"""The rounding error of a log likelihood, and a form of it that is accurate where the posterior has mass."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import sympy as sp

from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.functions import where_positive
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_all

# Thresholds of the rounding error, in log units.
MAX_ROUNDING_FOR_CURVATURE = 1e-6  # a hundredth of the second differences that locate a maximum
MAX_ROUNDING_FOR_WEIGHTS = 1e-2  # a sampler's weights are then off by a percent
MAX_ROUNDING_FOR_SAMPLING = 0.5  # as much as the decrease over one standard deviation
_MIN_SIGNAL_TO_NOISE = 1e5  # a decrease of this many rounding errors has five significant digits
_NODE_COUNT = 8
_NOISE_STEP = 1e-3  # of a standard deviation: a smooth log density then has second differences of about 1e-6
_MAX_NOISE = 3e-3  # a second difference above this is rounding error


@lru_cache(maxsize=256)
def _collect_leaves(expr: sp.Expr) -> tuple[sp.Expr, ...]:
    """Return the subexpressions that `expr` combines by sums and products."""
    return (
        tuple(leaf for argument in expr.args for leaf in _collect_leaves(argument))
        if expr.is_Add or expr.is_Mul
        else (expr,)
    )


def estimate_rounding_error(expr: sp.Expr, values: Values) -> float:
    """Return the absolute error of `expr` at one point, from the magnitude of its terms before they cancel."""
    leaf_values = dict(zip(_collect_leaves(expr), evaluate_all(_collect_leaves(expr), values), strict=True))

    def compute_magnitude(node: sp.Expr) -> float:
        if node in leaf_values:
            return abs(float(leaf_values[node]))
        return float((np.sum if node.is_Add else np.prod)([compute_magnitude(argument) for argument in node.args]))

    with np.errstate(all="ignore"):
        error = float(np.finfo(float).eps) * compute_magnitude(expr)
    return error if np.isfinite(error) else 0.0


def integrate_score(log_likelihood: sp.Expr, symbol: sp.Symbol, values: Values) -> sp.Expr:
    """Return `log_likelihood` minus its value at `values`. Nearby, integrate the score to avoid cancellation."""
    origin, score = float(values[symbol]), log_likelihood.diff(symbol)
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    node_scores = (score.xreplace({symbol: origin + (node + 1) / 2 * (symbol - origin)}) for node in nodes.tolist())
    average = sp.Add(
        *(weight / 2 * node_score for weight, node_score in zip(weights.tolist(), node_scores, strict=True))
    )
    change = log_likelihood - float(evaluate(log_likelihood, values))
    margin = _MIN_SIGNAL_TO_NOISE * estimate_rounding_error(log_likelihood, values) - sp.Abs(change, evaluate=False)
    return where_positive(margin, (symbol - origin) * average, change)


def mask_rounding_noise(log_density: Callable[[Array], Array], scale: Array) -> Callable[[Array], Array]:
    """Return `log_density` with NaN at the points where rounding error dominates its second differences."""

    def evaluate_masked(points: Array) -> Array:
        before, values, after = (log_density(points + sign * _NOISE_STEP * scale) for sign in (-1, 0, 1))
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(values) | (np.abs(before - 2 * values + after) < _MAX_NOISE), values, np.nan)

    return evaluate_masked
