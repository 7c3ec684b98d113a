"""Rows whose response is one of several levels, coded from 0. There is a predictor for each level but one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.likelihood.rows.row_models import Etas, RowModel
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate, evaluate_all


class CategoricalRows(RowModel):
    """The row model of an ordinal or categorical response."""

    @abstractmethod
    def compute_initial_etas(self, probabilities: Array) -> Array:
        """Return the predictors under which the levels have these `probabilities`."""

    @abstractmethod
    def compute_information_entries(self, etas: Etas) -> dict[tuple[int, int], Array]:
        """Return the nonzero entries of the upper triangle of each row's information."""

    @abstractmethod
    def compute_probabilities(self, etas: Etas) -> Array:
        """Return every level's probability, along a new first axis."""

    def draw_codes(self, etas: Etas, generator: np.random.Generator) -> Array:
        cumulative = np.cumsum(self.compute_probabilities(etas)[:-1], axis=0)
        return np.sum(generator.random(etas[0].shape) > cumulative, axis=0)

    def build_support_points(self, etas: Etas, y: Any, v: Any) -> tuple[Array, Array]:
        probabilities = self.compute_probabilities(etas)[..., 0].T
        return np.broadcast_to(np.arange(self.predictor_count + 1.0), probabilities.shape), probabilities

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(self.predictor_count), 2))


@dataclass(frozen=True)
class OrdinalRows(CategoricalRows):
    """P(y <= j) is a symmetric distribution function of predictor j."""

    predictor_count: int
    cdf: sp.Expr  # in `eta`
    eta: sp.Symbol
    quantile: Any

    def compute_initial_etas(self, probabilities: Array) -> Array:
        return self.quantile(np.cumsum(probabilities)[:-1])

    def compute_probabilities(self, etas: Etas) -> Array:
        # Use each threshold's smaller tail, which keeps its precision.
        is_upper: list[Any] = [False, *(eta > 0 for eta in etas), True]
        signed_tails: list[Any] = [
            0.0,
            *(np.copysign(evaluate(self.cdf, {self.eta: -np.abs(eta)}), 0.0 - eta) for eta in etas),
            0.0,
        ]
        probabilities = np.stack(
            [
                signed_tails[j + 1] - signed_tails[j] + (is_upper[j + 1] > is_upper[j])
                for j in range(self.predictor_count + 1)
            ]
        )
        return np.where(probabilities >= 0, probabilities, np.nan)

    def compute_information_entries(self, etas: Etas) -> dict[tuple[int, int], Array]:
        densities = [evaluate(_derive_derivatives(self.cdf, self.eta)[1], {self.eta: -np.abs(eta)}) for eta in etas]
        inverse = 1 / np.fmax(self.compute_probabilities(etas), np.finfo(float).tiny)
        diagonal = {(j, j): densities[j] ** 2 * (inverse[j] + inverse[j + 1]) for j in range(self.predictor_count)}
        return diagonal | {
            (j - 1, j): -densities[j - 1] * densities[j] * inverse[j] for j in range(1, self.predictor_count)
        }

    def _evaluate_thresholds(self, etas: Etas, y: Any, order: int) -> tuple[Array, list[Array], list[Array]]:
        """Return `sign`, and the CDF and its derivatives at `sign` times each level's upper and lower thresholds."""
        upper = np.select([y == j for j in range(self.predictor_count)], etas, np.inf)
        lower = np.select([y == j + 1 for j in range(self.predictor_count)], etas, -np.inf)
        # Reflect a level in the upper half, so that its tail probability keeps its precision.
        sign, exprs = np.copysign(1.0, -(upper + lower)), _derive_derivatives(self.cdf, self.eta)[: 1 + order]
        high, low = (evaluate_all(exprs, {self.eta: sign * threshold}) for threshold in (upper, lower))
        return sign, high, low

    def compute_terms(self, etas: Etas, y: Any, v: Any, orders: Sequence[int]) -> list[Array]:
        sign, high, low = self._evaluate_thresholds(etas, y, max(orders))
        with np.errstate(all="ignore"):
            probability = sign * (high[0] - low[0])
            by_order = [[np.log(probability)]]

            def compute_ratios(order: int) -> list[Array]:
                upper, lower = (
                    np.nan_to_num(derivatives[order] / (probability if order % 2 else sign * probability))
                    for derivatives in (high, low)
                )
                return [upper * (y == j) - lower * (y == j + 1) for j in range(self.predictor_count)]

            if max(orders) > 0:
                by_order.append(scores := compute_ratios(1))
            if max(orders) > 1:
                second_ratios = compute_ratios(2)
                by_order.append([(j == r) * second_ratios[j] - scores[j] * scores[r] for j, r in self._pairs])
        return [term for order in orders for term in by_order[order]]


@cache
def _derive_derivatives(expr: sp.Expr, symbol: sp.Symbol) -> list[sp.Expr]:
    return [expr.diff(symbol, order) for order in range(3)]


@dataclass(frozen=True)
class NominalRows(CategoricalRows):
    """Predictor j is the log odds of level j + 1 against level 0."""

    predictor_count: int

    def compute_initial_etas(self, probabilities: Array) -> Array:
        return np.log(probabilities[1:] / probabilities[0])

    def compute_probabilities(self, etas: Etas) -> Array:
        return special.softmax(np.stack(np.broadcast_arrays(0.0, *etas)), axis=0)

    def compute_information_entries(self, etas: Etas) -> dict[tuple[int, int], Array]:
        return {
            pair: -derivative
            for pair, derivative in zip(self._pairs, self.compute_terms(etas, 0, 1.0, (2,)), strict=True)
        }

    def compute_terms(self, etas: Etas, y: Any, v: Any, orders: Sequence[int]) -> list[Array]:
        max_eta = np.maximum(np.max(etas, axis=0), 0)
        log_total = np.log(np.exp(-max_eta) + sum(np.exp(eta - max_eta) for eta in etas)) + max_eta
        terms = []
        if 0 in orders:
            terms.append(np.select([y == j + 1 for j in range(self.predictor_count)], etas, 0.0) - log_total)
        probabilities = [np.exp(eta - log_total) for eta in etas] if max(orders) else []
        if 1 in orders:
            terms += [(y == j + 1) - probability for j, probability in enumerate(probabilities)]
        if 2 in orders:
            terms += [probabilities[j] * (probabilities[r] - (j == r)) for j, r in self._pairs]
        return terms
