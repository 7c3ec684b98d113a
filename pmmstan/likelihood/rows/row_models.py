"""One row's log density as a function of its predictors. That is all that a likelihood needs of a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.derivation.rows import Predictor, RowGeometry
from pmmstan.families.distributions import (
    UNCONSTRAINED_RESPONSE,
    Distribution,
    ScaledCountDistribution,
    build_distribution,
    build_unconstrained_density,
)
from pmmstan.families.family import Family
from pmmstan.families.support_points import discretize_distribution
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.algebra import depends_on, stabilize_expression
from pmmstan.symbolic.functions import lbeta
from pmmstan.symbolic.numpy_values import Values, evaluate_all, evaluate_stacked

Etas = Sequence[Array]  # one array for each predictor, on its link scale


class RowModel(ABC):
    """One row's log density, with its derivatives and their expectations."""

    predictor_count: int
    has_variable_support = False  # whether the support depends on the predictors

    @abstractmethod
    def compute_terms(self, etas: Etas, y: Any, v: Any, orders: Sequence[int]) -> list[Array]:
        """Return for order 0 the log density, for 1 the scores, and for 2 the upper triangle of the Hessian."""

    @abstractmethod
    def build_support_points(self, etas: Etas, y: Any, v: Any) -> tuple[Any, Array]:
        """Return each row's support points and probabilities, of shape (rows, points). `etas` and `v` are columns."""

    @property
    def has_units(self) -> Array:
        """Which predictors are in the response's units, or other arbitrary ones, unlike a log or a logit."""
        return np.zeros(self.predictor_count, dtype=bool)

    @property
    def is_logit(self) -> Array:
        """Which predictors set something that is bounded on both sides."""
        return np.ones(self.predictor_count, dtype=bool)

    def build_symmetric_matrix(self, triangle: Sequence[Array]) -> Array:
        """Return a symmetric matrix, in two new last axes, from its upper `triangle`."""
        indices = np.zeros((self.predictor_count, self.predictor_count), dtype=int)
        upper, lower = np.triu_indices(self.predictor_count)
        indices[upper, lower] = indices[lower, upper] = np.arange(len(upper))
        return np.stack(np.broadcast_arrays(*triangle), axis=-1)[..., indices]

    def compute_information(self, etas: Etas, y: Any, v: Any) -> Array:
        """Return shape (rows, k, k), for the first k predictors. `y` only supplies the censoring and truncation."""
        *columns, v = (np.reshape(part, (-1, 1)) for part in (*etas, v))
        return self._sum_information(columns, v, *self.build_support_points(columns, y, v))

    def compute_third_order(self, etas: Etas, y: Any, v: Any, steps: Array) -> tuple[Array, Array]:
        """Return the information's derivatives, d_j I_rs, and E[l_jrs]. `steps[:, j]` is predictor j's step."""
        *columns, v = (np.reshape(part, (-1, 1)) for part in (*etas, v))
        support_points, probabilities = self.build_support_points(columns, y, v)
        terms = self.compute_terms(columns, support_points, v, (1, 2))
        scores = _zero_nonfinite(self._stack_arrays(terms[: self.predictor_count], probabilities))
        weighted = _zero_nonfinite(scores * probabilities[..., None])

        def average_with_score(pairs: Array) -> Array:
            return (pairs.reshape(*probabilities.shape, -1).swapaxes(1, 2) @ weighted).reshape(
                -1, *[self.predictor_count] * 3
            )

        def compute_shifted_information(j: int, sign: int) -> Array:
            shifted = [column + sign * steps[:, [j]] * (k == j) for k, column in enumerate(columns)]
            return self._sum_information(shifted, v, *self.build_support_points(shifted, y, v)) / (
                2 * steps[:, j, None, None]
            )

        cross_moments = average_with_score(
            _zero_nonfinite(
                self.build_symmetric_matrix([*terms[self.predictor_count : -1], terms[-1] + 0 * probabilities])
            )
        )
        if self.has_variable_support:  # a score's cube may then have no mean
            derivatives = np.stack(
                [
                    compute_shifted_information(j, 1) - compute_shifted_information(j, -1)
                    for j in range(self.predictor_count)
                ],
                axis=1,
            )
        else:
            derivatives = (
                cross_moments
                + cross_moments.swapaxes(2, 3)
                + average_with_score(_zero_nonfinite(scores[..., None] * scores[:, :, None]))
            )
        return derivatives, -np.moveaxis(derivatives, 1, 3) - cross_moments

    def _sum_information(self, columns: Etas, v: Array, y: Any, probabilities: Array) -> Array:
        scores = _zero_nonfinite(self._stack_arrays(self.compute_terms(columns, y, v, (1,)), probabilities))
        return _zero_nonfinite(scores * probabilities[..., None]).swapaxes(1, 2) @ scores

    @staticmethod
    def _stack_arrays(arrays: Sequence[Array], template: Array) -> Array:
        return np.stack(np.broadcast_arrays(template, *arrays)[1:], axis=-1)


def _zero_nonfinite(values: Array) -> Array:
    """Replace non-finite values by 0. They come from support points that have rounded to the support boundary."""
    return np.where(np.isfinite(values), values, 0.0)


@lru_cache(maxsize=256)
def _extract_special_functions(
    exprs: tuple[sp.Expr, ...], predictors: tuple[Predictor, ...]
) -> tuple[tuple[sp.Expr, ...], dict[sp.Expr, sp.Symbol]]:
    """Replace by placeholders the costly calls whose value is the same in all rows with equal responses."""
    varying = [predictor.symbol for predictor in predictors if not predictor.is_constant]
    calls = sorted(sp.Tuple(*exprs).atoms(sp.polygamma, sp.loggamma, lbeta), key=sp.default_sort_key)
    placeholders = {
        call: sp.Symbol(f"_special_{k}", real=True) for k, call in enumerate(calls) if not depends_on(call, varying)
    }
    return tuple(expr.xreplace(placeholders) for expr in exprs), placeholders


@lru_cache(maxsize=64)
def _substitute_unconstrained_response(exprs: tuple[sp.Expr, ...], family: Family) -> tuple[sp.Expr, ...]:
    return tuple(
        stabilize_expression(expr.xreplace({family.response_symbols[0]: build_unconstrained_density(family)[0]}))
        for expr in exprs
    )


@dataclass(frozen=True, eq=False)
class FamilyRows(RowModel):
    """The row model of a family's expressions. Expectations are in closed form where the geometry has them."""

    geometry: RowGeometry
    family: Family
    constants: Mapping[sp.Basic, Any]
    is_unconstrained: bool = False  # whether exact responses and support points are values of UNCONSTRAINED_RESPONSE

    def __post_init__(self) -> None:
        vars(self).update(
            predictor_count=len(self.geometry.predictors),
            has_variable_support=self.family.metadata.support_condition is not None,
        )

    def bind_predictors(self, etas: Etas) -> dict[sp.Basic, Any]:
        """Return the values of the constants and of the predictors' symbols."""
        return {**self.constants} | {
            predictor.symbol: predictor.evaluate_at(eta)
            for predictor, eta in zip(self.geometry.predictors, etas, strict=True)
        }

    def compute_terms(self, etas: Etas, y: Any, v: Any, orders: Sequence[int]) -> list[Array]:
        geometry = self.geometry
        by_order = ((geometry.log_density,), geometry.scores, geometry.second_derivatives)
        exprs, values = tuple(expr for order in orders for expr in by_order[order]), self.bind_predictors(etas)
        if self.is_unconstrained:
            return evaluate_all(
                _substitute_unconstrained_response(exprs, self.family),
                values | {UNCONSTRAINED_RESPONSE: y, geometry.v: v},
            )
        if (
            self.family.discrete
            and np.ndim(y) == 1
            and not np.ndim(v)
            and np.ndim(etas[0]) == 2
            and all(
                np.shape(eta)[-1] == 1
                for eta, predictor in zip(etas, geometry.predictors, strict=True)
                if predictor.is_constant
            )
        ):
            exprs, placeholders = _extract_special_functions(exprs, geometry.predictors)
            if placeholders:
                distinct, inverse = np.unique(y, return_inverse=True)
                results = evaluate_all(list(placeholders), values | {geometry.y: distinct, geometry.v: v})
                values |= {
                    name: (part + 0 * distinct)[..., inverse]
                    for name, part in zip(placeholders.values(), results, strict=True)
                }
        return evaluate_all(exprs, values | {geometry.y: y, geometry.v: v})

    def build_support_points(self, etas: Etas, y: Any, v: Any) -> tuple[Any, Array]:
        distribution = build_distribution(self.family, self.bind_predictors(etas) | {self.geometry.v: v})
        return discretize_distribution(distribution, self.family.discrete, self.is_unconstrained)

    def build_distribution(self, values: Values, observation_counts: Array) -> Distribution:
        """Return the distribution of the average of `observation_counts` observations."""
        family = self.family
        if family.is_count_valued and family.support_bounds[1].is_finite:
            observation_counts = np.ceil(observation_counts - 1e-12 * observation_counts)
        distribution = build_distribution(family, {**values, self.geometry.v: observation_counts})
        return ScaledCountDistribution(distribution, observation_counts) if family.is_count_valued else distribution

    @property
    def has_units(self) -> Array:
        return np.array([predictor.has_units for predictor in self.geometry.predictors])

    @property
    def is_logit(self) -> Array:
        return np.array([predictor.is_logit for predictor in self.geometry.predictors])

    def compute_information(self, etas: Etas, y: Any, v: Any) -> Array:
        if (moments := self.geometry.moments) is None:
            return RowModel.compute_information(self._quadrature_model, etas, y, v)
        return self._evaluate_closed_form(moments.information, etas, v).reshape(-1, *[moments.predictor_count] * 2)

    def compute_third_order(self, etas: Etas, y: Any, v: Any, steps: Array) -> tuple[Array, Array]:
        if (moments := self.geometry.moments) is None:
            return RowModel.compute_third_order(self._quadrature_model, etas, y, v, steps)
        tensors = self._evaluate_closed_form(
            (*moments.information_derivatives, *moments.third_derivatives), etas, v
        ).reshape(-1, 2, *[moments.predictor_count] * 3)
        return tensors[:, 0], tensors[:, 1]

    @property
    def _quadrature_model(self) -> FamilyRows:
        """The model for quadrature. Points that round to an upper bound have the largest scores, and would be lost."""
        return replace(
            self, is_unconstrained=bool(self.family.support_bounds[1].is_finite) and not self.family.discrete
        )

    def _evaluate_closed_form(self, exprs: Sequence[sp.Expr], etas: Etas, v: Any) -> Array:
        return evaluate_stacked(exprs, self.bind_predictors(etas) | {self.geometry.v: v}, etas[0].shape)
