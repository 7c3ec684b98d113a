"""The log likelihood of a regression, written as dot products."""

import sympy as sp

from pmmstan.codegen.builder import ProgramBuilder, describe_distribution
from pmmstan.codegen.censoring import declare_row_subset
from pmmstan.codegen.printer import Scope
from pmmstan.derivation.averages import ROW_WEIGHT, to_column
from pmmstan.derivation.rows import RowGeometry
from pmmstan.symbolic.algebra import depends_on, separate_terms
from pmmstan.symbolic.functions import log1p_exp, where_positive
from pmmstan.symbolic.nodes import Column, RowSum

DISTINCT_WEIGHT = Column("distinct_weight", positive=True)
_RESIDUAL_SUM_OF_SQUARES = sp.Symbol("rss", positive=True)
_SOFTPLUS = sp.Function("softplus")  # its gradient has absolute error 1e-16, which is negligible in a sum


def add_likelihood(builder: ProgramBuilder, geometry: RowGeometry, censored_statements: list[str]) -> None:
    """Add the likelihood to the model block, with one function for each branch of the density."""
    data_symbols = [
        symbol for symbol in (geometry.y, geometry.v) if geometry.log_density.has(symbol) or symbol == geometry.y
    ]
    columns, predictors = {symbol: to_column(symbol) for symbol in data_symbols}, builder.functions.predictors
    vectors = [
        *predictors,
        ROW_WEIGHT,
        DISTINCT_WEIGHT,
        *columns.values(),
        *(to_column(symbol, "distinct_") for symbol in data_symbols),
    ]
    data_scope = Scope(builder.functions, vectors=vectors)
    data_scope.print_expression(columns[geometry.y])  # always declare y, since an edited program may use it
    description = f"{describe_distribution(geometry.family)}, up to a constant, with row i counted weight[i] times"
    if geometry.glm is not None:
        total = _build_glm_log_likelihood(builder, data_scope, geometry, data_symbols)
        description = (
            description
            if not geometry.glm.is_least_squares
            else f"{describe_distribution(geometry.family)}, up to a constant"
        )
        statements = [builder.define_likelihood(geometry.family, total, vectors, description)]
    elif isinstance(density := geometry.log_density, where_positive) and density.args[0] == geometry.y:
        statements = []
        for subset, branch in zip(("positive", "zero"), density.args[1:], strict=True):
            declare_row_subset(builder, subset)
            total = _sum_log_density(branch, columns, geometry)
            statements.append(
                builder.define_likelihood(
                    geometry.family, total, vectors, f"The {subset} rows of: {description}", subset
                )
            )
    else:
        uncensored_subset = (
            "exact" if geometry.censoring_terms and geometry.censoring_terms.pseudo_event_prior is not None else None
        )
        if uncensored_subset:
            declare_row_subset(builder, uncensored_subset, "rows that are not censored")
        statements = [
            builder.define_likelihood(
                geometry.family, _sum_log_density(density, columns, geometry), vectors, description, uncensored_subset
            )
        ]
    builder.blocks.add_lines("model", "", "// Likelihood", *statements, *censored_statements)


def _sum_log_density(density: sp.Expr, columns: dict[sp.Symbol, Column], geometry: RowGeometry) -> sp.Expr:
    """Return the weighted sum over rows of the terms of `density` that depend on the parameters."""
    terms = (term for term in sp.Add.make_args(density) if depends_on(term, geometry.symbols))
    return RowSum(sp.Add(*terms).xreplace(columns), ROW_WEIGHT)


def _build_glm_log_likelihood(
    builder: ProgramBuilder, data_scope: Scope, geometry: RowGeometry, data_symbols: list[sp.Symbol]
) -> sp.Expr:
    """Return the log likelihood as a sum of dot products, so that data-only factors are computed once."""
    assert geometry.glm is not None
    eta, total = geometry.eta, sp.S.Zero
    # Terms that differ only in data share a dot product, so they cancel per row, with less rounding error.
    multipliers: dict[tuple[sp.Expr, sp.Expr], sp.Expr] = {}
    columns, distinct_columns = (
        {symbol: to_column(symbol, prefix) for symbol in data_symbols} for prefix in ("", "distinct_")
    )
    for atom, coefficient in separate_terms(geometry.log_density, [*data_symbols, eta], expand_powers=False).items():
        if not depends_on(atom * coefficient, geometry.symbols):
            continue
        data_factor, parameter_factor = (
            factor.xreplace(columns) for factor in atom.as_independent(*geometry.symbols, as_Add=False)
        )
        if parameter_factor == 1:
            row_sum = RowSum(data_factor, ROW_WEIGHT)
        elif not depends_on(parameter_factor, [eta]):
            # These terms are expensive and most rows are duplicates, so sum over the distinct rows.
            row_sum = RowSum(atom.xreplace(distinct_columns), DISTINCT_WEIGHT)
        elif geometry.glm.is_least_squares:
            row_sum = _add_sum_of_squares(builder, data_scope, ROW_WEIGHT * data_factor, parameter_factor, eta)
        else:
            numeric_factor, symbolic_factor = coefficient.as_coeff_Mul()
            multipliers[symbolic_factor, parameter_factor] = (
                multipliers.get((symbolic_factor, parameter_factor), 0) + numeric_factor * data_factor
            )
            continue
        total += coefficient * row_sum
    for (symbolic_factor, parameter_factor), multiplier in multipliers.items():
        numeric_factor, data_factor = multiplier.as_coeff_Mul()
        parameter_factor = (
            _SOFTPLUS(*parameter_factor.args) if isinstance(parameter_factor, log1p_exp) else parameter_factor
        )
        total += numeric_factor * symbolic_factor * RowSum(parameter_factor, ROW_WEIGHT * data_factor)
    return total


def _add_sum_of_squares(
    builder: ProgramBuilder, data_scope: Scope, weight: sp.Expr, square: sp.Expr, eta: sp.Symbol
) -> sp.Expr:
    """Define the weighted sum of (response - eta)**2 from cross products, at a cost independent of the row count."""
    response = data_scope.print_expression(sp.expand(eta - square.diff(eta) / 2))
    builder.blocks.add_lines(
        "transformed data",
        f"vector[N] W = {data_scope.print_expression(weight)};",
        f"vector[N] residual = {response} - X * centre[:P] - offsets;",
        "real rss_centre = dot_product(W, square(residual));",
        "vector[P] rss_slope = -2 * Z' * (W .* residual);",
        "matrix[P, P] gram = Z' * (rep_matrix(W, P) .* Z);",
    )
    builder.blocks.add_lines(
        "model", "", "real rss = rss_centre + dot_product(rss_slope + gram * z[:P], z[:P]);  // of X * beta + offsets"
    )
    return _RESIDUAL_SUM_OF_SQUARES
