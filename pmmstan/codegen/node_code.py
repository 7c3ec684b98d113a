"""Stan code for each node type: sums over rows, inner integrals, series, roots and ODEs."""

from collections.abc import Callable
from typing import Any

import sympy as sp

from pmmstan.codegen.printer import (
    FunctionRegistry,
    Scope,
    get_arguments,
    get_vector_symbols,
    is_data,
    is_vectorised,
    split_distribution_constants,
)
from pmmstan.numerics.quadrature import LOG_NEGLIGIBLE, LOG_UNDERFLOW, MAX_SERIES_TERMS
from pmmstan.symbolic import nodes

ODE_SOLVER_OPTIONS = "1e-9, 1e-9, 2000"


def create_function_registry() -> FunctionRegistry:
    """Return an empty `FunctionRegistry` that can print every node type."""
    return FunctionRegistry(lambda scope, node: _PRINTERS[type(node)](scope, node))


def _build_call_printer(
    define: Callable[[FunctionRegistry, str, Any], None], default_name: str
) -> Callable[[Scope, Any], str]:
    """Return a printer that defines a node's Stan function with `define` on first use, and prints a call to it."""

    def print_call(scope: Scope, node: nodes.Node) -> str:
        functions = scope.functions
        if node not in functions.function_names:
            functions.function_names[node] = functions.names.allocate_name(getattr(node, "label", default_name))
            define(functions, functions.function_names[node], node)
        return scope.print_call(functions.function_names[node], node)

    return print_call


def _define_named(functions: FunctionRegistry, name: str, node: nodes.Named) -> None:
    functions.define_from_expression(name, node.comment, node.body)


def _define_row_loop(functions: FunctionRegistry, name: str, node: nodes.RowSum) -> None:
    body, weight = node.args
    vectors = get_vector_symbols(node) | (functions.predictors & node.free_symbols)
    scope = Scope(functions, name, {column: f"{functions.get_identifier(column)}[i]" for column in vectors})
    (term,) = scope.print_expressions([weight * body])
    loop = [f"for (i in 1:rows({functions.get_identifier(weight)})) {{", *scope.lines, f"total += {term};", "}"]
    arguments = functions.declare_arguments(get_arguments(node), vectors)
    functions.define_function("real", name, "A sum over rows", arguments, ["real total = 0;", *loop, "return total;"])


def _print_row_sum(scope: Scope, node: nodes.RowSum) -> str:
    body, weight = node.args
    if not is_vectorised(body):
        return _build_call_printer(_define_row_loop, "row_sum")(scope, node)
    if body.free_symbols.isdisjoint(scope.vectors):
        return (
            f"sum({scope.print_expression(weight)})"
            if body == 1
            else f"(sum({scope.print_expression(weight)}) * ({scope.print_expression(body)}))"
        )
    return f"dot_product({scope.print_expression(weight)}, {scope.print_expression(body)})"


def _print_log_determinant(scope: Scope, node: nodes.LogDeterminant) -> str:
    entries = [scope.print_expression(entry) for entry in node.args]
    rows = (", ".join(entries[start : start + node.dimension]) for start in range(0, len(entries), node.dimension))
    return f"log_determinant_scaled([[{'], ['.join(rows)}]])"


def _print_quadrature(scope: Scope, node: nodes.Quadrature) -> str:
    """Print a call to an integral. Those with the same distribution and inputs are cases of one Stan integrand."""
    functions, key = scope.functions, (node.args[1:], tuple(get_arguments(node)))
    if key not in functions.function_names:
        variable = node.args[1].name.removesuffix("_free")
        functions.function_names[key] = functions.names.allocate_name(f"mean_over_{variable}")
    cases = functions.integrands.setdefault(functions.function_names[key], [])
    if node not in (case_nodes := [case for case, _ in cases]):
        case_nodes.append(node)
        cases.append((node, scope.function_name or "the model"))
    arguments = [str(case_nodes.index(node) + 1), *scope.print_arguments(get_arguments(node))]
    return f"{functions.function_names[key]}({', '.join(arguments)})"


def define_integrals(functions: FunctionRegistry) -> None:
    """Define the integrals once all their cases are known, including any that are nested in an integrand."""
    defined_case_counts: dict[str, int] = {}
    while pending := [
        name for name, cases in functions.integrands.items() if defined_case_counts.get(name) != len(cases)
    ]:
        for name in pending:
            defined_case_counts[name] = len(functions.integrands[name])
            _define_integral(functions, name, list(functions.integrands[name]))


def _define_integral(functions: FunctionRegistry, name: str, cases: list[tuple[nodes.Quadrature, str]]) -> None:
    """Define the Stan function `name` and its integrand, which has a branch for each of `cases`."""
    node = cases[0][0]
    _, variable, log_density, lower, upper, origin, scale = node.args
    distribution_symbols, other_symbols = split_distribution_constants(
        get_arguments(*(case.args[0] for case, _ in cases), log_density, origin, scale)
    )
    data_symbols, parameters = sp.sift([symbol for symbol in other_symbols if symbol != variable], is_data, binary=True)
    integrand = functions.names.get_or_allocate(("integrand", name), f"{name.removeprefix('mean_over_')}_integrand")
    scope = Scope(functions, name)
    theta, x_r = (
        "{" + (", ".join(map(scope.print_expression, symbols)) or "0.0") + "}" for symbols in (parameters, data_symbols)
    )
    if distribution_symbols:
        x_r = f"append_array({x_r}, x_law)" if data_symbols else "x_law"
    calls = [
        f"integrate_1d({integrand}, {scope.print_expression(start)}, {scope.print_expression(end)}, {theta}, "
        f"{x_r}, {{which}}, 1e-7)"
        for start, end in ((lower, sp.S.Zero), (sp.S.Zero, upper))
        if start != end
    ]
    description = f"The inner integral: the mean of case `which` of {integrand}"
    arguments = ["int which", *functions.declare_arguments(get_arguments(node))]
    functions.define_function("real", name, description, arguments, [f"return {' + '.join(calls)};"])

    data_elements = {symbol: f"known[{k + 1}]" for k, symbol in enumerate(data_symbols)}
    data_elements |= {
        symbol: f"known[{len(data_symbols) + functions.register_distribution_constant(symbol)}]"
        for symbol in distribution_symbols
    }
    # A nested integral needs data-only arguments, and Stan does not treat a local copy as data.
    is_nested = not all(nodes.is_elementary(case.args[0]) for case, _ in cases)
    position, density = sp.symbols("position log_density")
    inner_scope = Scope(functions, integrand, {position: "position", density: "log_density"})
    inner_scope.substitutions |= (
        data_elements if is_nested else {symbol: functions.get_identifier(symbol) for symbol in distribution_symbols}
    )
    local_variables = {symbol: f"moving[{k + 1}]" for k, symbol in enumerate(parameters)} | (
        {} if is_nested else data_elements
    )
    inner_scope.lines.append(
        f"real {', '.join(f'{functions.get_identifier(s)} = {element}' for s, element in local_variables.items())};"
    )
    inner_scope.lines = inner_scope.lines if local_variables else []
    inner_scope.bind_variable(variable, functions.get_identifier(variable), origin + scale * position)
    inner_scope.lines.append(f"real log_density = {inner_scope.print_expressions([log_density])[0]};")
    inner_scope.lines += [f"if (!(log_density > {LOG_UNDERFLOW:g}) || is_inf(log_density)) return 0;", "real term = 0;"]
    for case_number, (case, caller) in enumerate(cases, 1):
        branch_scope = Scope(functions, integrand, inner_scope.substitutions)
        (code,) = branch_scope.print_expressions([case.args[0]])
        branch_header = f"{'} else ' * (case_number > 1)}if (which[1] == {case_number}) {{  // for {caller}"
        inner_scope.lines += [branch_header, *branch_scope.lines, f"term = {code};"]
    inner_scope.lines += [
        "}",
        f"return guarded(term * {inner_scope.print_expression(scale * sp.exp(density))}, log_density);",
    ]
    arguments = [
        "real position",
        "real complement",
        "array[] real moving",
        "data array[] real known",
        "array[] int which",
    ]
    functions.define_function("real", integrand, "", arguments, inner_scope.lines)


def _define_series(functions: FunctionRegistry, name: str, node: nodes.Series) -> None:
    body, variable, log_density, lower, upper, origin, _ = node.args
    scope, y = Scope(functions, name), functions.get_identifier(variable)
    low, high, start = map(scope.print_expression, (lower, upper, origin))
    density, term = scope.print_expressions([log_density, body])
    lines = f"""real total = 0;
        real magnitude = 0;
        for (direction in {{1, -1}}) {{
        real {y} = fmin(fmax(round({start}), {low}), {high}) - (direction < 0);
        real previous = negative_infinity();
        int count = 0;
        while ({y} >= {low} && {y} <= {high}) {{
        {chr(10).join([*scope.lines, f"real log_density = {density};"])}
        real term = log_density > {LOG_UNDERFLOW:g} ? ({term}) * exp(log_density) : 0;
        total += term;
        magnitude += abs(term);
        if (log_density <= fmin(previous, {LOG_NEGLIGIBLE:g}) && abs(term) <= 1e-17 * magnitude) {{
        break;
        }}
        count += 1;
        if (count > {MAX_SERIES_TERMS}) {{
        reject("the series in {name} does not converge");
        }}
        previous = log_density;
        {y} += direction;
        }}
        }}
        return total;"""
    functions.define_function(
        "real",
        name,
        f"A sum over {y}, outward until its terms vanish",
        functions.declare_arguments(get_arguments(node)),
        [lines],
    )


def _define_root(functions: FunctionRegistry, name: str, node: nodes.Root) -> None:
    body, variable = node.args
    scope, x = Scope(functions, name), functions.get_identifier(variable)
    residual, (step,) = scope.print_expression(body), scope.print_expressions([body / body.diff(variable)])
    lines = f"""real middle = 0, half = 16;
        for (k in 1:52) {{
        real {x} = sinh(middle);
        middle += {residual} > 0 ? half : -half;
        half /= 2;
        }}
        real {x} = sinh(middle);
        {chr(10).join([*scope.lines, f"return {x} - {step};"])}"""
    description = "A root by bisection. The last step is Newton's, which carries the gradient"
    functions.define_function("real", name, description, functions.declare_arguments(get_arguments(node)), [lines])


def _define_outer_integral(functions: FunctionRegistry, name: str, node: nodes.OuterIntegral) -> None:
    derivative, variable, start, end = node.args
    constants = get_ode_arguments(node)
    scope = Scope(functions, name, vectors=get_vector_symbols(derivative))
    scope.lines += [
        "// Next to 0, an odd integrand is mere rounding, and would never converge",
        f"real {functions.get_identifier(variable)} = abs(time) < 1e-8 * "
        f"abs({scope.print_expression(start)}) ? 0 : time;",
    ]
    (code,) = scope.print_expressions([derivative])
    arguments = ["real time", "vector state", *functions.declare_arguments(constants, scope.vectors)]
    functions.define_function("vector", f"{name}_rate", "", arguments, [*scope.lines, f"return [{code}]';"])
    outer_scope = Scope(functions, name)
    start_code, end_code, call_arguments = (
        outer_scope.print_expression(start),
        outer_scope.print_expression(end),
        ", ".join(outer_scope.print_arguments(constants)),
    )
    lines = f"""real span = {outer_scope.print_expression(end - start)};
        if (abs(span) < 1e-12) return 0;  // the solver needs two times that differ
        return (span > 0 ? 1 : -1) * ode_rk45_tol({name}_rate, [0]', fmin({start_code}, {end_code}), \
            {{fmax({start_code}, {end_code})}}, {ODE_SOLVER_OPTIONS}, {call_arguments})[1, 1];"""
    description = f"The outer integral, from {start_code} to {end_code}, as an ODE solve"
    functions.define_function(
        "real", name, description, functions.declare_arguments(get_arguments(node), scope.vectors), [lines]
    )


def get_ode_arguments(node: nodes.OuterIntegral) -> list[sp.Expr]:
    """Return the symbols that are passed to the right-hand side of an outer integral's ODE."""
    derivative, variable, start, _ = node.args
    return [symbol for symbol in get_arguments(derivative, start) if symbol != variable]


def _define_path_integral(functions: FunctionRegistry, name: str, node: nodes.PathIntegral) -> None:
    variables, start, velocity, rate, length, end_value = node.args
    vectors = get_vector_symbols(node)
    extra_symbols = [symbol for symbol in get_arguments(velocity, rate) if symbol not in variables]
    unpack_lines = [
        f"real {functions.get_identifier(variable)} = state[{k + 1}];" for k, variable in enumerate(variables)
    ]
    scope = Scope(functions, name, vectors=vectors)
    rates = ", ".join(scope.print_expressions([*velocity, rate]))
    arguments = ["real position", "vector state", "real span", *functions.declare_arguments(extra_symbols, vectors)]
    description = "How the unbounded parameters, and last the log prior, change along the path"
    functions.define_function(
        "vector", f"{name}_rate", description, arguments, [*unpack_lines, *scope.lines, f"return span * [{rates}]';"]
    )
    outer_scope = Scope(functions, name, vectors=vectors)
    span, *initial_state = outer_scope.print_expressions([length, *start])
    call_arguments = ", ".join([span, *outer_scope.print_arguments(extra_symbols)])
    state_size = len(variables) + 1
    state = f"[{', '.join(initial_state)}, 0]'"
    solver_call = f"ode_rk45_tol({name}_rate, {state}, 0, {{1.0}}, {ODE_SOLVER_OPTIONS}, {call_arguments})[1]"
    outer_scope.lines += [f"vector[{state_size}] state = {solver_call};", *unpack_lines]
    (code,) = outer_scope.print_expressions([end_value])
    description = "What accrues along the path, plus the log prior where it ends"
    functions.define_function(
        "real",
        name,
        description,
        functions.declare_arguments(get_arguments(node), vectors),
        [*outer_scope.lines, f"return state[{state_size}] + {code};"],
    )


_PRINTERS: dict[type, Callable[[Scope, Any], str]] = {
    nodes.Named: _build_call_printer(_define_named, "named"),
    nodes.RowSum: _print_row_sum,
    nodes.LogDeterminant: _print_log_determinant,
    nodes.Quadrature: _print_quadrature,
    nodes.ResponseQuadrature: _print_quadrature,
    nodes.Root: _build_call_printer(_define_root, "root"),
    nodes.Series: _build_call_printer(_define_series, "series"),
    nodes.OuterIntegral: _build_call_printer(_define_outer_integral, "outer_integral"),
    nodes.PathIntegral: _build_call_printer(_define_path_integral, "path_integral"),
}
