"""Symbolic sums over the observed rows, and averages over the covariates."""

import re
from collections.abc import Callable, Iterable, Mapping

import sympy as sp

from pmmstan.symbolic.algebra import depends_on, drop_constants, separate_terms
from pmmstan.symbolic.nodes import Column, RowSum, Statistic

ROW_WEIGHT = Column("weight", positive=True)
POINT_WEIGHT = Column("point_weight", positive=True)
NODE, NODE_WEIGHT = Column("node_u", positive=True), Column("node_weight", positive=True)
OBSERVATION_COUNT = Statistic(RowSum(1, ROW_WEIGHT), "n", "number of observations")

type Averager = Callable[[sp.Expr], sp.Expr]


def to_column(symbol: sp.Symbol, prefix: str = "") -> Column:
    """Return the data column for `symbol`, with the same assumptions."""
    return Column(prefix + symbol.name, **symbol.assumptions0)


def _format_label(prefix: str, atom: sp.Expr) -> str:
    words = re.findall(r"[A-Za-z0-9]+", str(atom).replace("**2", " squared").replace("1/", "inverse "))
    return "_".join([prefix, *words[:5]])


def _apply_linear_operator(
    terms: Mapping[sp.Expr, sp.Expr], unknowns: Iterable[sp.Symbol], to_statistic: Averager, operator: Averager
) -> sp.Expr:
    """Apply `operator` to the atoms of `terms` that contain `unknowns`, and `to_statistic` to the rest."""
    dependent_terms = {atom: coefficient for atom, coefficient in terms.items() if depends_on(atom, unknowns)}
    total = sp.Add(
        *(coefficient * to_statistic(atom) for atom, coefficient in terms.items() if atom not in dependent_terms)
    )
    if len(dependent_terms) == 1:
        ((atom, coefficient),) = dependent_terms.items()
        return total + coefficient * operator(atom)
    return (
        total + operator(sp.Add(*(coefficient * atom for atom, coefficient in dependent_terms.items())))
        if dependent_terms
        else total
    )


def sum_over_rows(expr: sp.Expr, data: Iterable[sp.Symbol], unknowns: Iterable[sp.Symbol]) -> sp.Expr:
    """Return the sum of `expr` over the observed rows, in terms of sufficient statistics where they exist."""
    data, unknowns = list(data), list(unknowns)
    columns = {symbol: to_column(symbol) for symbol in data}
    deviations: dict[sp.Expr, sp.Expr] = {}
    centred, display_symbols = {}, {}
    # Centre squares at the sample mean: raw sums of squares lose precision when the data are far from 0.
    for shifted in expr.atoms(sp.Add) - {expr}:
        offset, variable = shifted.as_independent(*data, as_Add=True)
        sign, variable = variable.as_coeff_Mul()
        if depends_on(offset, unknowns) and (variable in data or variable in map(sp.log, data)):
            mean = RowSum(variable.xreplace(columns), ROW_WEIGHT) / OBSERVATION_COUNT
            centre = Statistic(mean, _format_label("mean", variable), f"mean of {variable}")
            deviation = sp.Symbol(_format_label("centred", variable), real=True)
            deviations[deviation] = variable.xreplace(columns) - centre
            display_symbols[deviation] = sp.Symbol(f"({variable} - {centre.label})")
            centred[shifted] = sign * (deviation + centre) + offset
    terms = separate_terms(expr.xreplace(centred), [*data, *deviations])
    if any(depends_on(atom, unknowns) for atom in terms):
        terms = separate_terms(expr, data, expand_powers=False)

    def build_sum(body: sp.Expr) -> sp.Expr:
        return RowSum(body.xreplace(columns | deviations), ROW_WEIGHT)

    def to_statistic(atom: sp.Expr) -> sp.Expr:
        if atom == 1 or atom in deviations:
            return OBSERVATION_COUNT if atom == 1 else sp.S.Zero
        return Statistic(build_sum(atom), _format_label("sum", atom), f"sum of {atom.xreplace(display_symbols)}")

    coefficients = {
        atom: coefficient if depends_on(atom, unknowns) else drop_constants(coefficient, unknowns)
        for atom, coefficient in terms.items()
    }
    return _apply_linear_operator(
        {atom: coefficient for atom, coefficient in coefficients.items() if coefficient != 0},
        unknowns,
        to_statistic,
        build_sum,
    )


def build_averager(
    covariates: Iterable[sp.Symbol], unknowns: Iterable[sp.Symbol], mean: Averager, source: str
) -> Averager:
    """Return a function that averages over `covariates` and moves constant factors outside `mean`."""
    covariates, unknowns = list(covariates), list(unknowns)

    def to_statistic(atom: sp.Expr) -> sp.Expr:
        return (
            atom
            if atom == 1
            else Statistic(mean(atom), _format_label("average", atom), f"average of {atom} over {source}")
        )

    def average(expr: sp.Expr) -> sp.Expr:
        terms = separate_terms(expr, covariates, expand_powers=False)
        if sum(depends_on(atom, unknowns) for atom in terms) > 1:
            constant_factor, dependent_factor = expr.as_independent(*covariates, as_Add=False)
            return constant_factor * mean(dependent_factor)
        return _apply_linear_operator(terms, unknowns, to_statistic, mean)

    return average


def build_row_mean(covariates: Iterable[sp.Symbol]) -> Averager:
    """Return a function that takes the weighted mean of an expression over the observed rows."""
    columns = {symbol: to_column(symbol) for symbol in covariates}
    return lambda body: RowSum(body.xreplace(columns), ROW_WEIGHT) / OBSERVATION_COUNT


def average_over_exponential(body: sp.Expr, u: sp.Symbol) -> sp.Expr:
    """Return E[body] for exponential `u` by a fixed quadrature rule, which is much cheaper than an adaptive one."""
    constant_factor, integrand = body.as_independent(u, as_Add=False)
    return constant_factor * RowSum(integrand.xreplace({u: NODE}), NODE_WEIGHT)


def build_quadrature_mean(covariates: Iterable[sp.Symbol]) -> Averager:
    """Return a function that averages over the quadrature points of the covariate distributions."""
    columns = {symbol: to_column(symbol, "point_") for symbol in covariates}
    return lambda body: RowSum(body.xreplace(columns), POINT_WEIGHT)
