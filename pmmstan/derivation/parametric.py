"""The geometry of a model with named parameters, averaged over its covariates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import sympy as sp

from pmmstan.derivation import averages
from pmmstan.derivation.conditional import RESPONSE_ORIGIN, RESPONSE_SCALE, ConditionalMoments
from pmmstan.derivation.expansion import Expansion, TargetDerivatives
from pmmstan.derivation.functionals import derive_target_expressions
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.derivation.symbolic_target import SymbolicTarget, build_symbolic_target, differentiate_target
from pmmstan.errors import ModelError
from pmmstan.families.covariates import CovariateDistribution
from pmmstan.families.family import Family
from pmmstan.families.links import build_single_slope_family
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec
from pmmstan.symbolic.algebra import (
    depends_on,
    drop_constants,
    expand_log_abs,
    factor_if_cheap,
    simplify_expression,
    stabilize_expression,
)
from pmmstan.symbolic.nodes import Constant, LogDeterminant, is_elementary, name_if_numerical
from pmmstan.symbolic.numpy_values import Values, evaluate_stacked
from pmmstan.symbolic.parser import parse


@dataclass(frozen=True)
class ParametricGeometry:
    """Arrays contain SymPy expressions, per observation. `information_derivatives[j, r, s]` is d_j I_rs."""

    space: SymbolicSpace
    log_likelihood: sp.Expr  # of the whole sample
    information: Array
    information_derivatives: Array
    third_derivatives: Array
    log_jeffreys: sp.Expr
    aggregate_targets: tuple[SymbolicTarget, ...]  # the targets that need no rows; several for a vector observation
    row_target: SymbolicTarget | None
    covariate_log_density: sp.Expr  # of a row's covariates, where that depends on the parameters
    covariate_cross_terms: Array  # E[d_j target * d_r covariate_log_density], from the paper's (S6)
    has_exact_average: bool  # whether the covariate is integrated out, not replaced by quadrature points

    def expand_at(self, values: Values) -> tuple[Expansion, Array]:
        """Return the expansion at `values`, and the gradient of Jeffreys' log prior there."""
        tensors = (self.information, self.third_derivatives, self.information_derivatives)
        numbers = evaluate_stacked([entry for tensor in tensors for entry in tensor.flat], values)
        parameter_count = len(self.space)
        third_derivatives, information_derivatives = numbers[parameter_count**2 :].reshape(
            2, parameter_count, parameter_count, parameter_count
        )
        try:
            covariance = np.linalg.inv(numbers[: parameter_count**2].reshape(parameter_count, parameter_count))
        except np.linalg.LinAlgError:
            covariance = np.full(
                (parameter_count, parameter_count), np.nan
            )  # fitting reports the unidentified parameters
        return Expansion.from_tensors(covariance, third_derivatives, information_derivatives), np.einsum(
            "rs,jrs->j", covariance, information_derivatives
        ) / 2

    def evaluate_target_derivatives(
        self, target: SymbolicTarget, values: Values, expansion: Expansion, row_count: int = 1
    ) -> TargetDerivatives:
        parameter_count = len(self.space)
        numbers = evaluate_stacked([target.guarded_value, *target.gradient, *target.hessian], values, (row_count,))
        hessians = numbers[:, parameter_count + 1 :]
        if target is not self.row_target:
            hessians = hessians + 2 * evaluate_stacked(list(self.covariate_cross_terms.flat), values)
        return TargetDerivatives(
            numbers[:, 0], numbers[:, 1 : parameter_count + 1], hessians @ expansion.covariance.ravel()
        )


def build_working_family(spec: Spec) -> Family:
    """Return the family whose parameters are sampled."""
    if spec.link is None:
        return spec.family
    return build_single_slope_family(spec.family, spec.link)


def build_covariate_constant(x: sp.Symbol, symbol: sp.Basic) -> Constant:
    """Return `symbol` of the distribution of `x`, prefixed so that it cannot collide with the model's constants."""
    return Constant(f"{x.name}_{symbol}", **symbol.assumptions0)


def build_symbolic_array(size: int, order: int, build_entry: Callable[..., sp.Expr]) -> Array:
    """Return an array of shape (size,) * order whose entries are `build_entry(*index)`."""
    array = np.empty((size,) * order, dtype=object)
    for index in product(range(size), repeat=order):
        array[index] = build_entry(*index)
    return array


class _CovariateModel:
    """Averages expressions over the covariates, and supplies the likelihood terms of their distributions."""

    def __init__(self, spec: Spec, family: Family) -> None:
        self.symbols, self.unknowns = family.covariate_symbols, family.unknowns
        distributions = list(spec.covariate_distributions.values())
        self.is_exact = len(distributions) == len(self.symbols) == len(self.unknowns) == 1
        self.distribution_moments = {
            symbol: ConditionalMoments(distribution)
            for symbol, distribution in zip(
                self.symbols,
                distributions if self.is_exact else map(spec.covariate_distributions.get, family.covariates),
                strict=True,
            )
            if isinstance(distribution, Family)
        }
        self.average_information = self.average_target = self._build_averager(
            averages.build_row_mean(self.symbols), "the rows"
        )
        if self.is_exact:
            self.average_information = self.average_target = self._build_exact_averager(spec, distributions[0])
        elif distributions:
            self.average_target = self._build_averager(
                averages.build_quadrature_mean(self.symbols), "the covariates' laws"
            )

    def _build_averager(self, mean: averages.Averager, source: str) -> averages.Averager:
        return averages.build_averager(self.symbols, self.unknowns, mean, source)

    def _build_exact_averager(self, spec: Spec, distribution: CovariateDistribution | Family) -> averages.Averager:
        """Return a function that integrates over the `distribution` of the only covariate."""
        (x,) = self.symbols
        text = spec.formula.single_term_expression if spec.link and spec.formula else None
        term = x if text is None else stabilize_expression(parse(text, dict.fromkeys(spec.covariate_distributions, x)))
        if isinstance(distribution, CovariateDistribution):
            return self._build_averager(
                lambda body: distribution.build_expectation(body.xreplace({x: term}), x), "its law"
            )
        if term != x:
            raise ModelError(f"A distribution given as a Family needs the covariate itself as the term, not {text!r}.")
        moments = self.distribution_moments[x]
        # Replace the model's constants with dummies, since the distribution's may have the same names.
        inverse_renaming = {
            model_symbol: distribution_symbol for distribution_symbol, model_symbol in self._build_renaming(x).items()
        }

        def average(body: sp.Expr) -> sp.Expr:
            dummies = {
                symbol: sp.Dummy(**symbol.assumptions0)
                for symbol in sorted(body.free_symbols, key=str)
                if isinstance(symbol, Constant)
            }
            result = self.rename_symbols(moments.derive_expectation(body.xreplace(inverse_renaming | dummies)), x)
            return result.xreplace({dummy: symbol for symbol, dummy in dummies.items()})

        return average

    def _build_renaming(self, x: sp.Symbol) -> dict[sp.Symbol, sp.Symbol]:
        """Return the map from the symbols of the distribution of `x` to those of the model."""
        distribution, model_symbols = (
            self.distribution_moments[x].family,
            {symbol.name: symbol for symbol in self.unknowns},
        )
        constants = {
            symbol: build_covariate_constant(x, symbol)
            for symbol in [*distribution.constants, RESPONSE_ORIGIN, RESPONSE_SCALE]
        }
        return (
            {distribution.response_symbols[0]: x}
            | {symbol: model_symbols[symbol.name] for symbol in distribution.unknowns}
            | constants
        )

    def rename_symbols(self, expr: sp.Expr, x: sp.Symbol) -> sp.Expr:
        return sp.S(expr).xreplace(self._build_renaming(x))

    def sum_over_distributions(self, method_name: str, *symbols: sp.Symbol) -> sp.Expr:
        """Sum the `ConditionalMoments` method `method_name` over the covariate distributions that contain `symbols`."""
        total = sp.S.Zero
        for x, moments in self.distribution_moments.items():
            if moments.family.unknowns and all(symbol.name in map(str, moments.family.unknowns) for symbol in symbols):
                total += self.rename_symbols(
                    getattr(moments, method_name)(*(moments.family.symbols[s.name] for s in symbols)), x
                )
        return total


def derive_parametric_geometry(spec: Spec, family: Family) -> ParametricGeometry:
    space, symbols, parameter_count = SymbolicSpace(family.unknown_parameters), family.unknowns, len(family.unknowns)
    conditional = ConditionalMoments(family)
    covariates = _CovariateModel(spec, family)
    is_numerical = (
        spec.solver == "ode"
        and parameter_count == 1
        and not family.covariates
        and not family.metadata.support_condition
    )
    source = ConditionalMoments(family, is_numerical=True) if is_numerical else conditional
    entry_cache: dict[tuple[object, ...], sp.Expr] = {}

    def derive_entry(method_name: str, *index: int) -> sp.Expr:
        key = (method_name, *sorted(index))
        if key not in entry_cache:
            entry_symbols = [symbols[position] for position in sorted(index)]
            response_term = covariates.average_information(getattr(source, method_name)(*entry_symbols))
            entry_cache[key] = response_term + covariates.sum_over_distributions(method_name, *entry_symbols)
        return entry_cache[key]

    information = build_symbolic_array(parameter_count, 2, lambda *index: derive_entry("derive_information", *index))
    third_derivatives = build_symbolic_array(
        parameter_count, 3, lambda *index: derive_entry("derive_third_derivative", *index)
    )
    if parameter_count == 1:
        information[0, 0] = name_if_numerical(information[0, 0], "information", "Fisher information I")
        third_derivatives[0, 0, 0] = name_if_numerical(
            third_derivatives[0, 0, 0], "skewness", "a3, the mean third derivative of log f"
        )
    covariate_log_density = covariates.sum_over_distributions("differentiate")
    targets = [
        build_symbolic_target(value, conditional, spec.target, space)
        for value in derive_target_expressions(conditional, spec.target)
    ]
    row_target = targets[0] if family.covariates and spec.target.kind != "expression" else None
    covariate_cross_terms = np.full((parameter_count, parameter_count), sp.S.Zero)
    if row_target is not None:
        targets = []
    if row_target is not None and spec.is_averaged:
        mean = covariates.average_target(row_target.value)
        targets = [differentiate_target(mean, symbols, row_target.range, row_target.conditions, row_target.has_pole)]
        if covariate_log_density != 0:
            targets, covariate_cross_terms = _average_target_derivatives(
                targets[0], row_target, covariate_log_density, covariates
            )
    if spec.has_matching_prior and any(
        not depends_on(target.value, symbols) for target in [*targets, row_target] if target
    ):
        raise ModelError(
            f"The target ({spec.target}) does not depend on {', '.join(map(str, symbols))}, so there is nothing "
            "to match. Give a target that does, such as an expression in the parameters or targets.quantile(q)."
        )
    data = [*family.response_symbols, *family.covariate_symbols]
    return ParametricGeometry(
        space=space,
        log_likelihood=averages.sum_over_rows(family.log_density_expression + covariate_log_density, data, symbols),
        information=information,
        information_derivatives=build_symbolic_array(
            parameter_count, 3, lambda j, r, s: sp.diff(information[r, s], symbols[j])
        ),
        third_derivatives=third_derivatives,
        log_jeffreys=drop_constants(derive_log_determinant(information) / 2, symbols),
        aggregate_targets=tuple(targets),
        row_target=row_target,
        covariate_log_density=covariate_log_density,
        covariate_cross_terms=covariate_cross_terms,
        has_exact_average=covariates.is_exact,
    )


def _average_target_derivatives(
    mean: SymbolicTarget, row_target: SymbolicTarget, covariate_log_density: sp.Expr, covariates: _CovariateModel
) -> tuple[list[SymbolicTarget], Array]:
    """Return the averaged target and its cross terms, for a covariate distribution that depends on the parameters.

    The paper averages the derivatives over that distribution; it does not differentiate the average.
    """
    average, symbols = covariates.average_target, covariates.unknowns
    averaged = replace(
        mean, gradient=tuple(map(average, row_target.gradient)), hessian=tuple(map(average, row_target.hessian))
    )
    cross_terms = build_symbolic_array(
        len(symbols), 2, lambda j, r: average(row_target.gradient[j] * covariate_log_density.diff(symbols[r]))
    )
    return [averaged], cross_terms


def derive_log_determinant(matrix: Array) -> sp.Expr:
    """Return log det `matrix` as a sum over its diagonal blocks, in closed form for small blocks."""
    total = sp.S.Zero
    pattern = sp.Matrix([[int(entry != 0 or j == r) for r, entry in enumerate(row)] for j, row in enumerate(matrix)])
    for block in pattern.connected_components():
        submatrix = sp.Matrix(matrix[np.ix_(block, block)])
        if len(block) == 1:
            total += expand_log_abs(submatrix[0], is_positive=True)
        elif len(block) == 2 and is_elementary(sp.Tuple(*submatrix)) and sp.count_ops(submatrix) < 80:
            total += expand_log_abs(factor_if_cheap(submatrix[0] * submatrix[3] - submatrix[1] ** 2), is_positive=True)
        else:
            total += LogDeterminant(*submatrix)
    return total


def invert_symbolic_matrix(matrix: Array) -> Array:
    """Invert `matrix` with placeholders for its entries, so that SymPy does not try to simplify them."""
    placeholders = {entry: sp.Symbol(f"i{k}") for k, entry in enumerate(dict.fromkeys(matrix.flat)) if entry != 0}
    placeholder_matrix = sp.Matrix(*matrix.shape, [placeholders.get(entry, 0) for entry in matrix.flat])
    if len(matrix) > 4:
        return np.array(sp.MatrixSymbol("I_inverse", *matrix.shape).as_explicit())  # the explicit form is too long
    inverse = (placeholder_matrix.adjugate() / placeholder_matrix.det()).applyfunc(sp.factor)
    return np.array(
        inverse.xreplace({symbol: entry for entry, symbol in placeholders.items()}).applyfunc(simplify_expression)
    )
