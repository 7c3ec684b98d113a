"""The row model of a response that may be censored or truncated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from pmmstan.data.censoring import Censoring
from pmmstan.derivation.rows import derive_link_derivatives
from pmmstan.families.distributions import (
    UNCONSTRAINED_RESPONSE,
    Distribution,
    ZeroInflatedDistribution,
    build_distribution,
    build_unconstrained_density,
    compute_response_quantiles,
)
from pmmstan.likelihood.rows.censoring_limits import CensoringWithLimits
from pmmstan.likelihood.rows.row_models import Etas, FamilyRows
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate, evaluate_all

_NODE_COUNT, _MIN_NODE_COUNT = 24, 7  # in total over the intervals between a row's limits, and in each
_NODE_SCALE = 2.2  # the rule is in the CDF of a normal with this scale, which smooths the integrand's endpoints
MIN_LOG_TRUNCATION_PROBABILITY = -1e9  # below this, subtracting it from a log probability leaves rounding error
_MAX_NORMAL_SCORE = 7.5  # beyond this, the normal CDF rounds to 1


class CensoredRows(FamilyRows):
    """A row model whose responses are a `Censoring`. An array is read as exact, untruncated values."""

    def compute_terms(self, etas: Etas, y: Any, v: Any, orders: Sequence[int]) -> list[Array]:
        if not isinstance(y, Censoring):
            return super().compute_terms(etas, y, v, orders)
        geometry, censoring_terms, shape = self.geometry, self.geometry.censoring_terms, y.low.shape
        assert censoring_terms is not None
        result_shape = np.broadcast_shapes(shape, *map(np.shape, etas))

        def select_rows(values: Any, rows: Any) -> Any:
            if rows is Ellipsis or (len(shape) == 1 and np.shape(values)[-1:] in ((), (1,))):
                return values
            return np.broadcast_to(values, np.broadcast_shapes(np.shape(values), shape))[..., rows]

        def evaluate_kind(censoring: Censoring, kind: str, rows: Any) -> list[Array]:
            selected_etas, weights = [select_rows(eta, rows) for eta in etas], select_rows(v, rows)
            if kind == "exact":
                return FamilyRows.compute_terms(self, selected_etas, censoring.y[rows], weights, orders)
            by_order = derive_link_derivatives(censoring_terms.log_probabilities[kind], geometry.predictors)
            bounds = {
                censoring_terms.low: censoring.low[rows],
                censoring_terms.high: censoring.high[rows],
                geometry.v: weights,
            }
            return evaluate_all(
                [expr for order in orders for expr in by_order[order]], self.bind_predictors(selected_etas) | bounds
            )

        def evaluate_kinds(censoring: Censoring) -> list[Array]:
            term_count = sum(
                (1, self.predictor_count, self.predictor_count * (self.predictor_count + 1) // 2)[order]
                for order in orders
            )
            totals = np.zeros((term_count, *result_shape))
            for kind, rows in censoring.kind_masks.items():
                if rows.all():
                    return [np.broadcast_to(term, result_shape) for term in evaluate_kind(censoring, kind, ...)]
                for total, term in zip(
                    totals, evaluate_kind(censoring, kind, rows) if rows.any() else (), strict=False
                ):
                    total[..., rows] = term
            return list(totals)

        if not y.is_truncated:
            return evaluate_kinds(y)
        truncation_terms = evaluate_kinds(y.truncation_intervals)
        terms = list(map(np.subtract, evaluate_kinds(y), truncation_terms, strict=True))
        if orders[0] == 0:
            terms[0] = np.where(truncation_terms[0] > MIN_LOG_TRUNCATION_PROBABILITY, terms[0], -np.inf)
        return terms

    def build_support_points(self, etas: Etas, y: Any, v: Any) -> tuple[Any, Array]:
        """Return the exact values, then the censoring intervals and the bins, with their probabilities."""
        assert isinstance(y, CensoringWithLimits)
        truncation_low, truncation_high = y.window_low[:, None], y.window_high[:, None]
        distribution = build_distribution(self.family, self.bind_predictors(etas) | {self.geometry.v: v})
        cdf_low, cdf_high = _evaluate_cdf(distribution, truncation_low), _evaluate_cdf(distribution, truncation_high)

        def evaluate_truncated_cdf(points: Array) -> Array:
            return np.clip((_evaluate_cdf(distribution, points) - cdf_low) / (cdf_high - cdf_low), 0, 1)

        if self.family.discrete:
            nodes, probabilities = super().build_support_points(etas, y, v)
        else:
            breakpoints = np.hstack([y.lower_limits.values, y.upper_limits.values, y.grid[:, :1], y.grid[:, -1:]])
            nodes, probabilities = _build_response_nodes(
                distribution, breakpoints, truncation_low, truncation_high, self.is_unconstrained
            )
        response = build_unconstrained_density(self.family)[0] if self.is_unconstrained else UNCONSTRAINED_RESPONSE
        exact = evaluate(response, {**self.constants, UNCONSTRAINED_RESPONSE: nodes})
        probabilities = probabilities * ((exact > truncation_low) & (exact <= truncation_high)) / (cdf_high - cdf_low)
        is_on_grid = (exact > y.grid[:, :1]) & (exact <= y.grid[:, -1:]) if y.grid.size else False
        probabilities = (
            probabilities
            * _compute_uncensored_probability(y, exact)
            * (1 - y.binning_probabilities[:, None] * is_on_grid)
        )

        lows = np.maximum(
            np.hstack([np.full_like(y.lower_limits.values, -np.inf), y.upper_limits.values, y.grid[:, :-1]]),
            truncation_low,
        )
        highs = np.minimum(
            np.hstack([y.lower_limits.values, np.full_like(y.upper_limits.values, np.inf), y.grid[:, 1:]]),
            truncation_high,
        )
        bin_weights = y.binning_probabilities[:, None] * _compute_uncensored_probability(
            y, (y.grid[:, 1:] + y.grid[:, :-1]) / 2
        )
        interval_probabilities = np.hstack(
            [y.lower_limits.probabilities, y.upper_limits.probabilities, bin_weights]
        ) * np.maximum(evaluate_truncated_cdf(highs) - evaluate_truncated_cdf(lows), 0)
        lower, upper = (float(bound) for bound in evaluate_all(self.family.support_bounds, self.constants))
        lows = np.where((lows > lower - self.family.discrete) & (interval_probabilities > 0), lows, -np.inf)
        highs = np.where((highs < upper) & (interval_probabilities > 0), highs, np.inf)
        lows, highs = (np.hstack([nodes + 0 * probabilities, bounds]) for bounds in (lows, highs))
        return Censoring.from_bounds(lows, lows, highs, truncation_low, truncation_high), np.hstack(
            [probabilities, interval_probabilities]
        )


def _evaluate_cdf(distribution: Distribution, points: Array) -> Array:
    return np.where(np.isfinite(points), distribution.cdf(np.nan_to_num(points)), points > 0)


def _build_response_nodes(
    distribution: Distribution,
    breakpoints: Array,
    truncation_low: Array,
    truncation_high: Array,
    is_unconstrained: bool = False,
) -> tuple[Array, Array]:
    """Return quadrature nodes between `truncation_low` and `truncation_high`, with their probabilities."""
    if isinstance(distribution, ZeroInflatedDistribution):
        values, probabilities = _build_response_nodes(distribution.base, breakpoints, truncation_low, truncation_high)
        return np.pad(values, ((0, 0), (1, 0))), np.hstack(
            [
                distribution.zero_probability + 0 * probabilities[:, :1],
                (1 - distribution.zero_probability) * probabilities,
            ]
        )
    cdf_low, cdf_high = _evaluate_cdf(distribution, truncation_low), _evaluate_cdf(distribution, truncation_high)
    fractions, probabilities = _build_probability_nodes(
        np.clip((_evaluate_cdf(distribution, breakpoints) - cdf_low) / (cdf_high - cdf_low), 0, 1)
    )
    return compute_response_quantiles(
        distribution, cdf_low + fractions * (cdf_high - cdf_low), is_unconstrained
    ), probabilities * (cdf_high - cdf_low)


def _build_probability_nodes(breakpoints: Array) -> tuple[Array, Array]:
    """Return nodes in (0, 1) and weights, with a separate rule for each interval between a row's `breakpoints`."""
    scores = np.pad(np.sort(special.ndtri(breakpoints), axis=1), ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    edges = special.ndtr(np.clip(scores, -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE) / _NODE_SCALE)[:, :, None]
    points, weights = np.polynomial.legendre.leggauss(max(_MIN_NODE_COUNT, _NODE_COUNT // (breakpoints.shape[1] + 1)))
    scaled_scores = special.ndtri(edges[:, :-1] + np.diff(edges, axis=1) * (points + 1) / 2)
    weights = np.diff(edges, axis=1) * weights / 2 * _NODE_SCALE * np.exp(scaled_scores**2 * (1 - _NODE_SCALE**2) / 2)
    return special.ndtr(scaled_scores * _NODE_SCALE).reshape(len(breakpoints), -1), weights.reshape(
        len(breakpoints), -1
    )


def _compute_uncensored_probability(y: CensoringWithLimits, values: Array) -> Array:
    """Return the probability that each of `values` lies between its row's censoring limits."""
    left_censored, right_censored = (
        sum(
            limits.probabilities[:, [k]] * is_beyond(values, limits.values[:, [k]])
            for k in range(limits.values.shape[1])
        )
        for limits, is_beyond in ((y.lower_limits, np.less_equal), (y.upper_limits, np.greater))
    )
    return np.asarray((1 - left_censored) * (1 - right_censored))
