"""Tabulation of a one-parameter log prior: one ODE solve in transformed data, then Chebyshev interpolation."""

import sympy as sp

from pmmstan.codegen.builder import ProgramBuilder
from pmmstan.codegen.node_code import ODE_SOLVER_OPTIONS, get_ode_arguments
from pmmstan.codegen.printer import Scope, get_arguments, get_vector_symbols, is_data
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.symbolic.nodes import OuterIntegral

_NODE_COUNTS = (128, 256, 512)  # tried in order until the series converges
_TOLERANCE = 1e-6  # in the log prior


def add_prior_table(builder: ProgramBuilder, space: SymbolicSpace, log_prior: sp.Expr, direct_call: str) -> str:
    """Add the table to the program, and return code that reads it where valid and uses `direct_call` elsewhere."""
    constants = [symbol for symbol in get_arguments(log_prior) if is_data(symbol)]
    _define_grid_log_prior(builder, space, log_prior, constants)
    call_arguments = ", ".join(
        [
            "free_centre + free_spread * sinh(middle + half * cos(angles))",
            *Scope(builder.functions).print_arguments(constants),
        ]
    )
    builder.blocks.add_lines(
        "data",
        "int<lower=0, upper=1> tabulate;  // 1 solves the prior once, for z in the range below",
        "real table_from, table_to;",
        "int<lower=0, upper=1> fence;  // 1 lets the prior fall away outside it, if no mass lies there",
    )
    builder.blocks.add_lines(
        "transformed data",
        f"""// The prior's Chebyshev series. It is used only if its later half is negligible.
        real middle = (asinh(table_to) + asinh(table_from)) / 2, half = asinh(table_to) - middle;
        vector[{_NODE_COUNTS[-1]}] table = zeros_vector({_NODE_COUNTS[-1]});
        int table_size = 0;
        for (count in {{{", ".join(map(str, _NODE_COUNTS))}}}) {{
        if (!tabulate || table_size > 0) break;
        vector[count] angles = pi() * (count - linspaced_vector(count, 0.5, count - 0.5)) / count;
        vector[count] values = log_prior_along({call_arguments});
        table[:count] = cos(linspaced_vector(count, 0, count - 1) * angles') * values * 2 / count;
        table_size = sum(abs(table[(count %/% 2 + 1):count])) < {_TOLERANCE} ? count %/% 2 : 0;
        }}""",
    )
    lookup_call = "table_value(z, table_from, table_to, table[:table_size])"
    return f"table_size > 0 && (fence || (z > table_from && z < table_to)) ? {lookup_call} : {direct_call}"


def _define_grid_log_prior(
    builder: ProgramBuilder, space: SymbolicSpace, log_prior: sp.Expr, constants: list[sp.Expr]
) -> None:
    """Define the Stan function `log_prior_along`, which evaluates `log_prior` on an increasing grid."""
    functions, (symbol,), (unconstrained,) = builder.functions, space.symbols, space.unconstrained_symbols
    outer_integral = next(iter(log_prior.atoms(OuterIntegral)), sp.S.Zero)
    scope = Scope(functions, "log_prior_along", vectors=get_vector_symbols(log_prior))

    def print_parameter(point: str) -> str:
        return Scope(functions, "log_prior_along", {unconstrained: point}).print_expression(
            space.unconstrained_substitutions[symbol]
        )

    lines = ["vector[rows(points)] values = zeros_vector(rows(points));"]
    if outer_integral != 0:
        start = Scope(functions, "log_prior_along", {symbol: print_parameter("points[1]")}).print_expression(
            outer_integral
        )
        call_arguments = ", ".join(scope.print_arguments(get_ode_arguments(outer_integral)))
        lines += [
            f"values[1] = {start};",
            f"values[2:] = to_vector(ode_rk45_tol({functions.function_names[outer_integral]}_rate, "
            "values[1:1], points[1], "
            f"to_array_1d(points[2:]), {ODE_SOLVER_OPTIONS}, {call_arguments})[:, 1]);",
        ]
    if log_prior != outer_integral:
        (remainder,) = scope.print_expressions([log_prior - outer_integral])
        parameter_declaration = f"real {functions.get_identifier(symbol)} = {print_parameter('points[i]')};"
        lines += ["for (i in 1:rows(points)) {", parameter_declaration, *scope.lines, f"values[i] += {remainder};", "}"]
    arguments = ["data vector points", *functions.declare_arguments(constants, scope.vectors)]
    description = "log_prior at increasing points on the unbounded scale, for the table"
    functions.define_function("vector", "log_prior_along", description, arguments, [*lines, "return values;"])
