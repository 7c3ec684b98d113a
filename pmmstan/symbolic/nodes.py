"""Symbols with roles, and the operations that have no closed form: sums, integrals and ODEs.

A prior is one expression made of these. NumPy and Stan each implement every node once.
"""

from typing import Any

import sympy as sp
from sympy.core.symbol import Str

from pmmstan.symbolic.functions import inv_logit, log1p_exp


class Constant(sp.Symbol):
    """A number that reaches the Stan program as data."""


class LawConstant(Constant):
    """A parameter of a covariate's distribution. Stan functions receive all of these as one array."""


class Column(Constant):
    """A data vector with one entry per row; it has meaning only inside `RowSum`."""


class Node(sp.Expr):
    """The base class of real-valued operations that SymPy leaves unevaluated."""

    is_commutative = True
    is_real = True
    is_number = False

    def __new__(cls, *parts: Any) -> Node:
        return super().__new__(cls, *(sp.sympify(part, strict=True) for part in parts))

    def _eval_evalf(self, prec: int) -> None:
        return None


class Named(Node):
    """A subexpression that gets its own function, with a comment, in the Stan program."""

    def __new__(cls, body: sp.Expr, name: Any, comment: Any) -> Any:
        return super().__new__(cls, body, Str(str(name)), Str(str(comment)))

    @property
    def body(self) -> sp.Expr:
        return self.args[0]

    @property
    def label(self) -> str:
        return self.args[1].name

    @property
    def comment(self) -> str:
        return self.args[2].name

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return self.body.free_symbols

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        return self.body.diff(symbol)

    def _sympystr(self, printer: Any) -> str:
        return f"({printer._print(self.body)})"

    def _latex(self, printer: Any) -> str:
        return rf"\left({printer._print(self.body)}\right)"


class Statistic(Named):
    """A function of the data alone. Python computes it once, and Stan reads the number."""

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return set()


class RowSum(Node):
    """RowSum(body, weight): the weighted sum of `body` over the observed rows."""

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        derivative = self.args[0].diff(symbol)
        return derivative if derivative == 0 else RowSum(derivative, self.args[1])

    def _latex(self, printer: Any) -> str:
        return rf"\sum_\text{{rows}}\left[{printer._print(self.args[0])}\right]"


class Expectation(Node):
    """Expectation(body, variable, log_density, lower, upper, origin, scale).

    `origin` and `scale` locate the variable's probability mass; they do not change the value.
    """

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return super().free_symbols - {self.args[1]}

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        body, _, log_density = self.args[:3]
        return self.func(body.diff(symbol) + body * log_density.diff(symbol), *self.args[1:])

    def _sympystr(self, printer: Any) -> str:
        return f"E_{self.args[1].name}[{printer._print(self.args[0])}]"

    def _latex(self, printer: Any) -> str:
        body, variable = (printer._print(part) for part in self.args[:2])
        return rf"\operatorname{{E}}_{{{variable}}}\left[{body}\right]"


class Quadrature(Expectation):
    """An expectation over a continuous variable. Its bounds are those of (variable - origin) / scale."""


class ResponseQuadrature(Quadrature):
    """An expectation over the real line whose mode depends on the parameters, so NumPy searches for it."""


class Series(Expectation):
    """An expectation over integers."""


class Root(Node):
    """Root(body, variable): the real number at which `body`, a decreasing function of `variable`, is 0."""

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return super().free_symbols - {self.args[1]}

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        body, variable = self.args
        return (-body.diff(symbol) / body.diff(variable)).xreplace({variable: self})

    def _xreplace(self, rule: Any) -> tuple[sp.Expr, bool]:
        return super()._xreplace({old: new for old, new in rule.items() if old != self.args[1]})


class LogDeterminant(Node):
    """The log determinant of a symmetric matrix, given as its entries row by row."""

    @property
    def dimension(self) -> int:
        return round(len(self.args) ** 0.5)

    def _latex(self, printer: Any) -> str:
        return rf"\log\det{printer._print(sp.Matrix(self.dimension, self.dimension, self.args))}"


class OuterIntegral(Node):
    """OuterIntegral(integrand, variable, start, end): a definite integral, which Stan solves as an ODE."""

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        integrand, variable, start, end = self.args
        return (integrand.free_symbols - {variable}) | start.free_symbols | end.free_symbols

    def _latex(self, printer: Any) -> str:
        return printer._print(sp.Integral(self.args[0], self.args[1:]))


class PathIntegral(Node):
    """PathIntegral(variables, start, velocity, rate, length, at_end).

    Solve d variables / dm = velocity from `start`, for m from 0 to `length`. The value is the integral of
    `rate` along the path plus `at_end` at its endpoint. The first three arguments are tuples.
    """

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return super().free_symbols - set(self.args[0])

    def _latex(self, printer: Any) -> str:
        rate, length, at_end = (printer._print(part) for part in self.args[3:])
        return rf"\int_0^{{{length}}} {rate}\,dm + \left.{at_end}\right|_\text{{end of path}}"


def name_if_numerical(body: sp.Expr, name: str, comment: str) -> sp.Expr:
    """Return `body`, wrapped in `Named` if it needs a sum, an integral or an ODE."""
    return body if is_elementary(body) else Named(body, name, comment)


def is_elementary(expr: sp.Basic) -> bool:
    """Return whether `expr` needs no sum, integral or ODE once its statistics are known."""
    if isinstance(expr, Node):
        return isinstance(expr, Statistic)
    return all(is_elementary(part) for part in expr.args)


def find_inputs(expr: sp.Basic) -> set[sp.Expr]:
    """Return the symbols and statistics that `expr` needs values for."""

    def find_statistics(part: sp.Basic) -> set[sp.Expr]:
        return {part} if isinstance(part, Statistic) else set().union(*map(find_statistics, part.args))

    return expr.free_symbols | find_statistics(expr)


def constrain_value(unconstrained: sp.Expr, lower: sp.Expr, upper: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """Map `unconstrained` from the real line onto (lower, upper). Return the value and the log Jacobian."""
    if lower == -sp.oo:
        return (unconstrained, sp.S.Zero) if upper == sp.oo else (upper - sp.exp(unconstrained), unconstrained)
    if upper == sp.oo:
        return lower + sp.exp(unconstrained), unconstrained
    log_jacobian = sp.log(upper - lower) + unconstrained - 2 * log1p_exp(unconstrained)
    return lower + (upper - lower) * inv_logit(unconstrained), log_jacobian


def unconstrain_value(value: sp.Expr, lower: sp.Expr, upper: sp.Expr) -> sp.Expr:
    """Map `value` from (lower, upper) onto the real line: the inverse of `constrain_value`."""
    if lower == -sp.oo:
        return value if upper == sp.oo else sp.log(upper - value)
    return sp.log(value - lower) - (0 if upper == sp.oo else sp.log(upper - value))
