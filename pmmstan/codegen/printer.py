"""Printing of SymPy expressions as Stan code. `node_code` prints sums, integrals and ODEs."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import sympy as sp

from pmmstan.codegen.library import LIBRARY_FUNCTIONS
from pmmstan.codegen.names import NameRegistry
from pmmstan.codegen.program import format_comment
from pmmstan.codegen.source import tokenize_code
from pmmstan.errors import ModelError
from pmmstan.symbolic import nodes
from pmmstan.symbolic.functions import (
    inc_beta,
    inv_gamma_q,
    inv_inc_beta,
    inv_student_t_cdf,
    log_gamma_tail,
    log_inc_beta,
    student_t_cdf,
    where_positive,
)

_STAN_FUNCTION_NAMES = {
    "student_t_cdf": "standard_t_probability",
    "inv_student_t_cdf": "standard_t_quantile",
    "Abs": "abs",
    "gamma": "tgamma",
    "loggamma": "lgamma",
}
_STAN_CONSTANTS = {sp.pi: "pi()", sp.E: "exp(1)", sp.oo: "positive_infinity()", -sp.oo: "negative_infinity()"}
_SCALAR_ONLY_FUNCTIONS = (
    where_positive,
    inv_gamma_q,
    inc_beta,
    inv_inc_beta,
    student_t_cdf,
    inv_student_t_cdf,
    log_gamma_tail,
    log_inc_beta,
)
_MAX_NAME_WORD_COUNT = 4  # in the variable name of a common subexpression
_SUM, _PRODUCT, _ATOM = range(3)


class FunctionRegistry:
    """The functions block of one program, and the data variables that the other blocks read."""

    def __init__(self, print_node: Callable[[Scope, nodes.Node], str]) -> None:
        self.print_node = print_node
        self.names = NameRegistry()
        self.definitions: dict[str, str] = {}
        self.inputs: dict[str, sp.Expr] = {}
        self.function_names: dict[Hashable, str] = {}
        self.integrands: dict[str, list[tuple[nodes.Quadrature, str]]] = {}  # each integral's cases and their callers
        self.distribution_constants: list[sp.Expr] = []
        self.predictors: set[sp.Expr] = set()  # linear predictors, which are vectors in a sum over rows

    def register_distribution_constant(self, symbol: sp.Expr) -> int:
        """Return the 1-based index of `symbol` in the Stan array `x_law`, appending it on first use."""
        if symbol not in self.distribution_constants:
            self.distribution_constants.append(symbol)
            self.inputs[self.get_identifier(symbol)] = symbol
        return self.distribution_constants.index(symbol) + 1

    def get_identifier(self, symbol: sp.Expr) -> str:
        return self.names.get_or_allocate(symbol, symbol.label if isinstance(symbol, nodes.Statistic) else symbol.name)

    def declare_arguments(self, symbols: Iterable[sp.Expr], vectors: Iterable[sp.Expr] = ()) -> list[str]:
        """Return the argument declarations for `symbols`. Constants of the covariate distribution share one array."""
        vectors, (distribution_symbols, other_symbols) = set(vectors), split_distribution_constants(symbols)
        declarations = (
            f"{'data ' * is_data(s)}{'vector' if s in vectors else 'real'} {self.get_identifier(s)}"
            for s in other_symbols
        )
        return [*declarations, *["data array[] real x_law"] * bool(distribution_symbols)]

    def define_function(
        self, return_type: str, name: str, description: str, arguments: Sequence[str], body: Sequence[str]
    ) -> None:
        comment_lines = [format_comment(description)] if description else []
        self.definitions[name] = "\n".join(
            [*comment_lines, f"{return_type} {name}({', '.join(arguments)}) {{", *body, "}"]
        )

    def sort_definitions(self, calling_code: str) -> list[str]:
        """Return the definitions reachable from `calling_code`, in order of first call, with library functions last."""
        available, ordered = self.definitions | LIBRARY_FUNCTIONS, {}

        def visit(code: str) -> None:
            for token in tokenize_code(code):
                for name in (token, f"{token}_lpdf", f"{token}_lpmf"):
                    if name in available and name not in ordered:
                        ordered[name] = available[name]
                        visit(available[name])

        visit(calling_code)
        return [ordered[name] for name in sorted(ordered, key=lambda name: name in LIBRARY_FUNCTIONS)]

    def define_from_expression(
        self, name: str, description: str, expr: sp.Expr, vectors: Iterable[sp.Expr] = ()
    ) -> None:
        """Define a Stan function that returns `expr`, with `get_arguments(expr)` as its arguments."""
        scope = Scope(self, name, vectors={*get_vector_symbols(expr), *vectors})
        (code,) = scope.print_expressions([expr])
        self.define_function(
            "real",
            name,
            description,
            self.declare_arguments(get_arguments(expr), scope.vectors),
            [*scope.lines, f"return {code};"],
        )


def is_data(symbol: sp.Expr) -> bool:
    return isinstance(symbol, nodes.Constant | nodes.Statistic)


def split_distribution_constants(symbols: Iterable[sp.Expr]) -> tuple[list[sp.Expr], list[sp.Expr]]:
    """Return the constants of the covariate distribution among `symbols`, and the other symbols."""
    return sp.sift(symbols, lambda symbol: isinstance(symbol, nodes.LawConstant), binary=True)


def get_arguments(*exprs: sp.Basic) -> list[sp.Expr]:
    """Return the input symbols of `exprs` in argument order: parameters, then data, each sorted by name."""
    symbols = set().union(*map(nodes.find_inputs, exprs))
    return sorted(symbols, key=lambda s: (is_data(s), getattr(s, "label", None) or s.name, sp.default_sort_key(s)))


def get_vector_symbols(*exprs: sp.Basic) -> set[sp.Expr]:
    """Return the columns that occur in a `RowSum`. They are vectors outside its loop, and scalars inside."""
    sums = set().union(*(expr.atoms(nodes.RowSum) for expr in exprs))
    summed_symbols = set().union(*(row_sum.free_symbols for row_sum in sums))
    return {symbol for symbol in get_arguments(*exprs) if isinstance(symbol, nodes.Column) and symbol in summed_symbols}


class Scope:
    """Prints the expressions of one function or block, and assigns common subexpressions to local variables."""

    def __init__(
        self,
        functions: FunctionRegistry,
        function_name: str | None = None,
        substitutions: Mapping[sp.Expr, str] | None = None,
        vectors: Iterable[sp.Expr] = (),
    ) -> None:
        self.functions = functions
        self.function_name = function_name  # None in a block, which reads data variables directly
        self.substitutions = dict(substitutions or {})
        self.vectors = set(vectors)
        self.lines: list[str] = []

    def print_expressions(self, exprs: Sequence[sp.Expr]) -> list[str]:
        """Return the code of each expression, and append declarations of their common subexpressions to `lines`."""
        for subexpression in _find_common_subexpressions(exprs):
            if subexpression not in self.substitutions:
                self.bind_variable(
                    subexpression,
                    self.functions.names.get_or_allocate(
                        ("shared", subexpression), _suggest_variable_name(subexpression)
                    ),
                    subexpression,
                )
        return [self.print_expression(sp.S(expr)) for expr in exprs]

    def bind_variable(self, key: sp.Expr, name: str, value: sp.Expr) -> None:
        """Declare the local variable `name` with `value`, and print `key` as that variable from now on."""
        vectors = self._find_vectors(value)
        stan_type = f"vector[rows({self.print_expression(min(vectors, key=str))})]" if vectors else "real"
        self.lines.append(f"{stan_type} {name} = {self.print_expression(value)};")
        self.substitutions[key] = name

    def print_call(self, name: str, *exprs: sp.Basic) -> str:
        return f"{name}({', '.join(self.print_arguments(get_arguments(*exprs)))})"

    def print_arguments(self, symbols: Iterable[sp.Expr]) -> list[str]:
        """Return the call arguments that match `FunctionRegistry.declare_arguments(symbols)`."""
        distribution_symbols, other_symbols = split_distribution_constants(symbols)
        return [*map(self.print_expression, other_symbols), *["x_law"] * bool(distribution_symbols)]

    def print_expression(self, expr: sp.Expr) -> str:
        return self._print_with_precedence(expr)[0]

    def _find_vectors(self, expr: sp.Expr) -> set[sp.Expr]:
        if isinstance(expr, nodes.Node):
            return set()
        return {expr} & self.vectors or set().union(*map(self._find_vectors, expr.args))

    def _parenthesize_operand(self, min_precedence: int, expr: sp.Expr) -> str:
        """Return the code of `expr`, in parentheses if its precedence is below `min_precedence`."""
        code, precedence = self._print_with_precedence(expr)
        return code if precedence >= min_precedence else f"({code})"

    def _print_with_precedence(self, expr: sp.Expr) -> tuple[str, int]:
        if expr in self.substitutions:
            return self.substitutions[expr], _ATOM
        if isinstance(expr, nodes.LawConstant):
            return f"x_law[{self.functions.register_distribution_constant(expr)}]", _ATOM
        if expr.is_Symbol or isinstance(expr, nodes.Statistic):
            name = self.functions.get_identifier(expr)
            if self.function_name is None and is_data(expr):
                self.functions.inputs[name] = expr
            return name, _ATOM
        if expr in _STAN_CONSTANTS:
            return _STAN_CONSTANTS[expr], _ATOM
        if expr.is_Number or (expr.is_number and expr.has(sp.EulerGamma, sp.zeta)):
            is_stan_integer = expr.is_Integer and abs(expr) < 2**31
            return str(expr) if is_stan_integer else repr(float(expr)), _SUM if expr.is_negative else _ATOM
        if expr.is_Add:
            return self._print_sum(expr), _SUM
        if expr.is_Mul or (expr.is_Pow and expr.exp.is_Number and expr.exp < 0):
            return self._print_product(expr), _SUM if expr.as_coeff_Mul()[0] < 0 else _PRODUCT
        if isinstance(expr, nodes.Node):
            return self.functions.print_node(self, expr), _ATOM
        return self._print_function(expr), _ATOM

    def _print_sum(self, expr: sp.Expr) -> str:
        first, *rest = sorted(expr.as_ordered_terms(), key=lambda term: bool(term.as_coeff_Mul()[0] < 0))
        code = self.print_expression(first)
        for term in rest:
            is_negative = term.as_coeff_Mul()[0] < 0
            code += (
                f" - {self._parenthesize_operand(_PRODUCT, -term)}"
                if is_negative
                else f" + {self._parenthesize_operand(_PRODUCT, term)}"
            )
        return code

    def _print_product(self, expr: sp.Expr) -> str:
        coefficient, rest = expr.as_coeff_Mul()
        numerator, denominator = [], []
        for factor in rest.as_ordered_factors():
            if factor.is_Pow and factor.exp.is_Number and factor.exp < 0:
                denominator.append(sp.Pow(factor.base, -factor.exp))
            else:
                numerator.append(factor)
        magnitude = abs(coefficient)
        if magnitude.is_Rational and magnitude.q not in (1, 2, 4) and magnitude.q < 1000:
            denominator.insert(0, sp.Integer(magnitude.q))
            magnitude = sp.Integer(magnitude.p)
        if magnitude != 1 or not numerator:
            numerator.insert(0, magnitude)
        code = "-" * bool(coefficient < 0) + self._join_factors(numerator)
        if not denominator:
            return code
        operator = "./" if any(map(self._find_vectors, denominator)) else "/"
        return f"{code} {operator} " + (
            self._join_factors(denominator) if len(denominator) == 1 else f"({self._join_factors(denominator)})"
        )

    def _join_factors(self, factors: list[sp.Expr]) -> str:
        vectors, scalars = sp.sift(factors, lambda factor: bool(self._find_vectors(factor)), binary=True)
        vector_code = " .* ".join(self._parenthesize_operand(_ATOM, factor) for factor in vectors)
        return " * ".join(
            [*(self._parenthesize_operand(_ATOM, factor) for factor in scalars), *filter(None, [vector_code])]
        )

    def _print_function(self, expr: sp.Expr) -> str:
        name, arguments = type(expr).__name__, [self.print_expression(argument) for argument in expr.args]
        if expr.is_Pow:
            name = {2: "square", sp.S.Half: "sqrt"}.get(expr.exp, "pow")
            arguments = arguments if name == "pow" else arguments[:1]
        elif isinstance(expr, where_positive):
            # With two integer branches the result would be an int, and Stan would use integer division.
            branches = (code + ".0" * code.lstrip("-").isdigit() for code in arguments[1:])
            return "({} > 0 ? {} : {})".format(arguments[0], *branches)
        elif name == "polygamma" and expr.args[0] < 2:
            name, arguments = ("digamma", "trigamma")[expr.args[0]], arguments[1:]
        elif name == "slope_of":
            raise ModelError(
                f"This prior needs a derivative of {expr.args[0]}, which has no closed form. Use solver='tilt', or "
                "fix that parameter."
            )
        elif isinstance(expr, log_gamma_tail) and all(map(is_data, expr.args[0].free_symbols)):
            name = "log_count_tail"
        elif name == "cot":
            return f"inv(tan({arguments[0]}))"
        elif name in ("sign", "DiracDelta", "Derivative", "Subs", "re", "im"):
            raise ModelError(f"Stan cannot evaluate {expr}: the model must be smooth in its parameters.")
        return f"{_STAN_FUNCTION_NAMES.get(name, name)}({', '.join(arguments)})"


def _suggest_variable_name(subexpression: sp.Expr) -> str:
    """Return a variable name for `subexpression`, joined from the identifiers in it if there are few."""
    if isinstance(subexpression, nodes.Named):
        return f"{subexpression.label}_value"
    words = re.findall(r"[A-Za-z]\w*", str(subexpression).replace("(-", "(minus ").replace("loggamma", "lgamma"))
    return "_".join(words) if subexpression.is_Function and 1 < len(words) <= _MAX_NAME_WORD_COUNT else "part"


def is_vectorised(body: sp.Expr) -> bool:
    """Return whether Stan can evaluate the `body` of a `RowSum` on entire columns."""
    has_higher_orders = any(call.args[0] > 1 for call in body.atoms(sp.polygamma))
    return nodes.is_elementary(body) and not body.has(*_SCALAR_ONLY_FUNCTIONS) and not has_higher_orders


def _find_common_subexpressions(exprs: Sequence[sp.Expr]) -> list[sp.Expr]:
    """Return the expensive repeated subexpressions, innermost first, except those evaluated only conditionally."""
    counts: Counter[sp.Expr] = Counter()
    unconditional: dict[sp.Expr, None] = {}

    def get_children(node: sp.Expr) -> Sequence[sp.Expr]:
        is_inline = isinstance(node, nodes.LogDeterminant) or (
            isinstance(node, nodes.RowSum) and is_vectorised(node.args[0])
        )
        return node.args if is_inline or not isinstance(node, nodes.Node) else ()

    def count_occurrences(node: sp.Expr) -> None:
        counts[node] += 1
        if counts[node] == 1:
            for child in get_children(node):
                count_occurrences(child)

    def collect_unconditional(node: sp.Expr) -> None:
        if node not in unconditional:
            for child in get_children(node)[: 1 if isinstance(node, where_positive) else None]:
                collect_unconditional(child)
            unconditional[node] = None

    for expr in map(sp.S, exprs):
        count_occurrences(expr)
        collect_unconditional(expr)

    def is_expensive(node: sp.Expr) -> bool:
        if node.is_Atom or node.is_number or isinstance(node, nodes.Statistic):
            return False
        if node.is_Pow and node.exp.is_Number and node.exp < 0:
            return False
        if node.is_Mul and node.as_coeff_Mul()[0] < 0 and nodes.is_elementary(node):
            return False
        return node.is_Function or isinstance(node, nodes.Node) or sp.count_ops(node) > 2

    return [node for node in unconditional if counts[node] > 1 and is_expensive(node)]
