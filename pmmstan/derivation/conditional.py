"""Expectations over one observation, conditional on its covariates."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
import sympy as sp

from pmmstan.derivation.averages import average_over_exponential
from pmmstan.derivation.location_scale import LocationScale, detect_location_scale
from pmmstan.derivation.pivots import PivotForm, detect_pivot_form
from pmmstan.families.distributions import UNCONSTRAINED_RESPONSE, build_unconstrained_density
from pmmstan.families.family import PIVOT, Family
from pmmstan.symbolic.algebra import depends_on, separate_terms, simplify_expression, stabilize_expression
from pmmstan.symbolic.nodes import Constant, ResponseQuadrature, Series
from pmmstan.symbolic.numpy_values import evaluate_stacked

RESPONSE_ORIGIN, RESPONSE_SCALE = Constant("y_origin", real=True), Constant("y_spread", positive=True)


class ConditionalMoments:
    """Expectations under `family`: in closed form where a fast rule applies, and otherwise a series or an integral.

    With `is_numerical`, a continuous family always uses quadrature.
    """

    def __init__(self, family: Family, is_numerical: bool = False) -> None:
        self.family = family
        self.is_numerical = is_numerical and not family.discrete
        self.y = family.response_symbols[0]
        grouped = separate_terms(family.log_density_expression, family.response_symbols, expand_powers=False)
        self._derivatives = {(): sp.Add(*(atom * coefficient for atom, coefficient in grouped.items()))}

    def differentiate(self, *symbols: sp.Symbol) -> sp.Expr:
        """Return the derivative of the log density with respect to `symbols`, or the log density if there are none."""
        key = tuple(sorted(symbols, key=str))
        if key not in self._derivatives:
            self._derivatives[key] = self.differentiate(*key[:-1]).diff(key[-1])
        return self._derivatives[key]

    def derive_information(self, first: sp.Symbol, second: sp.Symbol) -> sp.Expr:
        """Return the Fisher information entry for the parameters `first` and `second`."""
        if declared := self.family.metadata.information:
            row, column = (list(self.family.params).index(symbol.name) for symbol in (first, second))
            entry = self.family.parse_expression(declared[row][column], u=PIVOT)
            return average_over_exponential(entry, PIVOT) if entry.has(PIVOT) else simplify_expression(entry)
        negative_second_derivative = -self.differentiate(first, second)
        # Series and quadrature use the product of scores, which avoids cancellation.
        score_product = self.differentiate(first) * self.differentiate(second)
        if self.is_numerical or (
            self._small_support and depends_on(negative_second_derivative, self.family.response_symbols)
        ):
            return self.derive_expectation(score_product)
        exact = self._find_closed_form(negative_second_derivative)
        return self.build_numerical_expectation(score_product) if exact is None else exact

    def derive_third_derivative(self, *symbols: sp.Symbol) -> sp.Expr:
        """Return the expected third derivative of the log density with respect to `symbols`."""
        return self.derive_expectation(self.differentiate(*symbols))

    def derive_expectation(self, expr: sp.Expr) -> sp.Expr:
        exact = (
            None
            if self.is_numerical and depends_on(expr, self.family.response_symbols)
            else self._find_closed_form(expr)
        )
        return self.build_numerical_expectation(expr) if exact is None else exact

    def build_numerical_expectation(self, expr: sp.Expr) -> sp.Expr:
        """Return E[expr] as a series node for a discrete family, or a quadrature node for a continuous one."""
        family = self.family
        if family.discrete:
            return Series(expr, self.y, family.log_density_expression, *family.support_bounds, RESPONSE_ORIGIN, 1)
        y, log_density = build_unconstrained_density(family)
        body, origin = stabilize_expression(sp.S(expr).xreplace({self.y: y})), RESPONSE_ORIGIN
        if family.covariates and family.mean and y == UNCONSTRAINED_RESPONSE:
            origin = family.parse_expression(family.mean)
        return ResponseQuadrature(body, UNCONSTRAINED_RESPONSE, log_density, -sp.oo, sp.oo, origin, RESPONSE_SCALE)

    @cached_property
    def means(self) -> tuple[sp.Expr, ...]:
        """The mean of each component of the observation."""
        return tuple(self._declared_means.values()) or (self.derive_expectation(self.y),)

    @cached_property
    def _declared_means(self) -> dict[sp.Expr, sp.Expr]:
        texts: list[str | None] = [component.mean for component in self.family.metadata.components]
        texts = texts or [self.family.mean]
        return {
            y: self.family.parse_expression(text)
            for y, text in zip(self.family.response_symbols, texts, strict=True)
            if text
        }

    @cached_property
    def _small_support(self) -> range:
        """The support if it consists of at most 4 integers, and otherwise an empty range."""
        lower, upper = self.family.support_bounds
        is_small = self.family.discrete and lower.is_Integer and upper.is_Integer and upper - lower < 4
        return range(int(lower), int(upper) + 1) if is_small else range(0)

    def _find_closed_form(self, expr: sp.Expr) -> sp.Expr | None:
        """Return E[expr] in closed form, or None if no rule applies."""
        if not depends_on(expr, self.family.response_symbols):
            return simplify_expression(expr)
        if self._small_support:
            weighted = sp.exp(self.differentiate()) * expr
            return simplify_expression(
                sp.Add(*(simplify_expression(weighted.subs(self.y, value)) for value in self._small_support))
            )
        result = self._pivot_form and self._pivot_form.derive_expectation(expr, self.y)
        if result is None:
            terms = separate_terms(expr, self.family.response_symbols)
            moments = {sp.S.One: sp.S.One} | self._declared_means
            if not set(terms) <= set(moments):
                moments = self._statistic_means | moments
            if not set(terms) <= set(moments):
                return self._location_scale and self._location_scale.derive_expectation(expr, self.y)
            result = sp.Add(*(coefficient * moments[atom] for atom, coefficient in terms.items()))
        return simplify_expression(result)

    @cached_property
    def _pivot_form(self) -> PivotForm | None:
        return None if self.family.metadata.is_quasi_likelihood else detect_pivot_form(self.family)

    @cached_property
    def _location_scale(self) -> LocationScale | None:
        return None if self.family.metadata.is_quasi_likelihood else detect_location_scale(self.family)

    @cached_property
    def _statistic_means(self) -> dict[sp.Expr, sp.Expr]:
        """The mean of each sufficient statistic of an exponential family, solved from E[score] = 0."""
        unknowns = self.family.unknowns
        terms = separate_terms(self.family.log_density_expression, self.family.response_symbols)
        constant = terms.pop(sp.S.One, sp.S.Zero)
        if any(depends_on(atom, unknowns) for atom in terms):
            return {}
        natural_parameters = {
            atom: coefficient for atom, coefficient in terms.items() if depends_on(coefficient, unknowns)
        }
        for subset in combinations(unknowns, len(natural_parameters)) if 0 < len(natural_parameters) < 4 else ():
            jacobian = sp.Matrix(list(natural_parameters.values())).jacobian(subset).T
            if _is_generically_invertible(jacobian):
                solution = -jacobian.adjugate() * sp.Matrix([constant]).jacobian(subset).T
                determinant = jacobian.det(method="laplace")
                return {
                    atom: simplify_expression(entry / determinant)
                    for atom, entry in zip(natural_parameters, solution, strict=True)
                }
        return {}


def generate_test_values(exprs: Sequence[sp.Expr], value_count: int) -> dict[sp.Basic, np.ndarray]:
    """Return `value_count` reproducible values in (0.2, 0.8) for each symbol, to test identities numerically."""
    generator = np.random.default_rng(0)
    symbols = sorted(set().union(*(expr.free_symbols for expr in exprs)), key=str)
    return {symbol: generator.uniform(0.2, 0.8, value_count) for symbol in symbols}


def _is_generically_invertible(matrix: sp.Matrix) -> bool:
    entries = evaluate_stacked(list(matrix), generate_test_values(list(matrix), 1), (1,)).reshape(matrix.shape)
    return bool(np.isfinite(entries).all() and np.linalg.cond(entries) < 1e10)
