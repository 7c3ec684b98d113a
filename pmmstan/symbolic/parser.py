"""Parse and format expressions. Only arithmetic and the listed functions are accepted; no Python code is executed."""

import ast
import functools
import operator
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import sympy as sp
from sympy.printing.str import StrPrinter

from pmmstan.errors import ModelError, format_names
from pmmstan.symbolic import functions as stable

MAX_EXPRESSION_LENGTH = 5000
# SymPy uses exact numbers. Up to this size they are fast, and Python can still print them.
_MAX_BITS = 10_000
_MAX_EXPONENT = 400  # 10**400 overflows a float
_MAX_NESTED_EXPONENT = 10_000  # of a power of a power, which SymPy may have to multiply out
_MAX_SERIES_TERMS = 5000  # SymPy sums digamma(n) as n exact fractions, whose bits grow about as 1.44 n


class _TooLargeError(Exception):
    """A subexpression overflows a float, or SymPy would take too long to evaluate it exactly."""


def _count_bits(number: sp.Rational) -> int:
    return max(abs(number.p), number.q).bit_length()


def _build_log_choose(n: sp.Expr, k: sp.Expr) -> sp.Expr:
    return _build_log_gamma(n + 1) - _build_log_gamma(k + 1) - _build_log_gamma(n - k + 1)


def _build_log_beta(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    return _build_log_gamma(a) + _build_log_gamma(b) - _build_log_gamma(a + b)


def _build_power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    if exponent.is_Number:
        coefficient = base.as_coeff_Mul()[0]
        if abs(exponent) > _MAX_EXPONENT or (
            coefficient.is_Rational and _count_bits(coefficient) * abs(exponent) > _MAX_BITS
        ):
            raise _TooLargeError
    elif exponent.has(sp.log):
        _validate_log_terms(exponent)
    power = base**exponent
    if any(part.exp.is_Number and abs(part.exp) > _MAX_NESTED_EXPONENT for part in power.atoms(sp.Pow)):
        raise _TooLargeError
    return power


def _validate_log_terms(exponent: sp.Expr) -> sp.Expr:
    """Return `exponent`, or raise if it has a term c*log(b) whose exact b**c, which SymPy computes, is too large."""
    for term in sp.Add.make_args(exponent):
        multiple, rest = term.as_coeff_Mul()
        if (
            isinstance(rest, sp.log)
            and (number := rest.args[0].as_coeff_Mul()[0]).is_Rational
            and (_count_bits(number) - 1) * abs(multiple) > _MAX_BITS
        ):
            raise _TooLargeError
    return exponent


def _build_polygamma(order: sp.Expr | int, x: sp.Expr) -> sp.Expr:
    if x.is_Number and sp.S(order).is_Number and (abs(order) + 1) * max(abs(x), abs(order)) > _MAX_SERIES_TERMS:
        raise _TooLargeError
    return sp.polygamma(order, x)


def _use_floats_if_large(function: Any) -> Callable[[sp.Expr], sp.Expr]:
    """Wrap a gamma `function` to convert numbers beyond +-170 to floats, which SymPy does not evaluate exactly."""
    return lambda x: function(sp.Float(x) if x.is_Number and abs(x) > 170 else x)


@functools.lru_cache(maxsize=1024)
def _compute_magnitude(constant: sp.Expr) -> sp.Expr:
    """Return the absolute value of `constant`, or 0 if SymPy cannot evaluate it to a finite number."""
    magnitude = abs(constant if constant.is_Number else constant.evalf(5))
    return magnitude if magnitude.is_Number and magnitude.is_finite else sp.S.Zero


def _validate_intermediate(expr: sp.Expr) -> sp.Expr:
    """Return `expr`, or raise above `_MAX_BITS` bits. It may overflow a float, as in gamma(200)/gamma(199)."""
    if (expr.is_Rational and _count_bits(expr) > _MAX_BITS) or (
        expr.is_number and _compute_magnitude(expr) > _MAX_INTERMEDIATE
    ):
        raise _TooLargeError
    return expr


@functools.lru_cache(maxsize=1024)
def _validate_float_range(expr: sp.Expr) -> None:
    for part in sp.preorder_traversal(expr):
        if part.is_number and _compute_magnitude(_validate_intermediate(part)) > _MAX_FLOAT:
            raise _TooLargeError


_build_log_gamma = _use_floats_if_large(sp.loggamma)
_MAX_INTERMEDIATE, _MAX_FLOAT = sp.Float(2) ** _MAX_BITS, sp.Float(sys.float_info.max)
FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {
    **{name: getattr(sp, name) for name in ("log", "sqrt", "erf", "erfc")},
    **{name: getattr(sp, name) for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh")},
    **{name: getattr(stable, name) for name in ("log1p", "expm1", "log1p_exp", "log1m_exp", "inv_logit")},
    **{name: getattr(stable, name) for name in ("Phi", "log_Phi", "inv_Phi", "gamma_q", "where_positive")},
    **{name: getattr(stable, name) for name in ("inv_gamma_q", "inc_beta", "inv_inc_beta")},
    **{name: getattr(stable, name) for name in ("student_t_cdf", "inv_student_t_cdf", "log_gamma_tail")},
    **dict.fromkeys(("lgamma", "loggamma", "gammaln"), _build_log_gamma),
    **dict.fromkeys(("gamma", "tgamma"), _use_floats_if_large(sp.gamma)),
    **dict.fromkeys(("abs", "Abs"), sp.Abs),
    "exp": lambda x: sp.exp(_validate_log_terms(x)),
    "polygamma": _build_polygamma,
    "digamma": functools.partial(_build_polygamma, 0),
    "trigamma": functools.partial(_build_polygamma, 1),
    "floor": sp.floor,
    **dict.fromkeys(("min", "fmin"), lambda a, b: stable.where_positive(a - b, b, a)),
    **dict.fromkeys(("max", "fmax"), lambda a, b: stable.where_positive(a - b, a, b)),
    "expit": stable.inv_logit,
    "logit": lambda p: sp.log(p) - sp.log(1 - p),
    "log1m": lambda x: sp.log(1 - x),
    "factorial": lambda n: _use_floats_if_large(sp.gamma)(n + 1),
    "lbeta": _build_log_beta,
    "beta": lambda a, b: sp.exp(_build_log_beta(a, b)),
    "lchoose": _build_log_choose,
    "binomial": lambda n, k: sp.exp(_build_log_choose(n, k)),
    "pow": _build_power,
}
NONSMOOTH_FUNCTIONS = (sp.Abs, sp.floor)
_NAMED_CONSTANTS = {"pi": sp.pi, "EulerGamma": sp.EulerGamma}
_OPERATORS: dict[type, Callable[..., sp.Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _build_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_NAME = re.compile(r"`([^`]*)`|(?<![\w.])([^\W\d]\w*)(?!\w|\s*\()")

# A regression coefficient's name, such as sex[T.M], C(dose, Sum)[S.1] or age:log(dose).
_WORD, _ARGUMENTS, _LEVEL = r"[^\W\d][\w.]*", r"\((?:[^()]|\([^()]*\))*\)", r"\[[^\]]*\]"
_FACTOR = rf"{_WORD}(?:{_ARGUMENTS})?(?:{_LEVEL})?"
_COEFFICIENT = re.compile(rf"`[^`]*`|(?<![\w.])({_FACTOR}(?::{_FACTOR})+|{_WORD}(?:{_ARGUMENTS})?{_LEVEL})")


class _TextPrinter(StrPrinter):
    """A printer whose output `parse` accepts."""

    def _print_Exp1(self, expr: sp.Expr) -> str:
        return "exp(1)"

    def _print_cot(self, expr: sp.Expr) -> str:
        return f"tan(pi/2 - ({self._print(expr.args[0])}))"

    def _print_Symbol(self, expr: sp.Symbol) -> str:
        return expr.name if expr.name.isidentifier() else f"`{expr.name}`"


def format_expression(expression: Any) -> str:
    """Return a string, number or SymPy expression as text that `parse` accepts."""
    return _TextPrinter().doprint(expression) if isinstance(expression, sp.Basic) else str(expression)


def find_variable_names(text: str) -> list[str]:
    """Return the variable names in `text`, in order of first use."""
    names = (quoted or unquoted for quoted, unquoted in _NAME.findall(text))
    return [name for name in dict.fromkeys(names) if name not in _NAMED_CONSTANTS]


def _require_backticks(text: str) -> None:
    if "[" in text or ":" in text:
        quoted = _COEFFICIENT.sub(lambda match: f"`{match[1]}`" if match[1] else match[0], text)
        if quoted != text:
            raise ModelError(
                f"{text!r} may hold only numbers, names, + - * / ** and calls. A coefficient whose name has "
                f"brackets or a colon goes in backticks: write {quoted!r}."
            )


def parse(text: str, symbols: Mapping[str, sp.Expr]) -> sp.Expr:
    """Parse `text`, whose variables must be among `symbols`. Names that are not identifiers need backticks."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ModelError(f"An expression has {len(text)} characters; the limit is {MAX_EXPRESSION_LENGTH}.")
    _require_backticks(text)
    known_symbols = {
        unicodedata.normalize("NFC", name): value for name, value in {**_NAMED_CONSTANTS, **symbols}.items()
    }
    names: list[str] = []

    def make_placeholder(match: re.Match[str]) -> str:
        # Placeholders let Python keywords, such as lambda, name parameters.
        names.append(unicodedata.normalize("NFC", match[1] or match[2] or ""))
        return f"_{len(names) - 1}"

    def build_expression(node: ast.AST) -> sp.Expr:
        return _validate_intermediate(convert_node(node))

    def convert_node(node: ast.AST) -> sp.Expr:
        match node:
            case ast.Constant(value=int() | float() as number) if abs(number) < 1e308:
                return sp.Rational(repr(number))
            case ast.Name(id=key):
                name = names[int(key[1:])]
                if name not in known_symbols:
                    raise ModelError(f"Unknown symbol {name!r} in {text!r}. It may use {format_names(symbols)}.")
                return known_symbols[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build_expression(left), build_expression(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build_expression(operand))
            case ast.Call(ast.Name(id=name), arguments, []):
                if name not in FUNCTIONS:
                    raise ModelError(
                        f"Unsupported function {name!r} in {text!r}. "
                        f"The functions are {format_names(sorted(FUNCTIONS), max_count=60)}."
                    )
                return FUNCTIONS[name](*map(build_expression, arguments))
        raise ModelError(f"{text!r} may hold only numbers, names, + - * / ** and calls such as log(y), with no prefix.")

    try:
        source = " ".join(_NAME.sub(make_placeholder, text).replace("^", "**").split())
        expr = build_expression(ast.parse(source, mode="eval").body)
        _validate_float_range(expr)
    except _TooLargeError, OverflowError:
        raise ModelError(
            f"The expression {text!r} has a part that is beyond floating-point range, or too large to evaluate "
            "exactly. Write a constant as its value, and a large power as exp(n*log(x)) or on the log scale."
        ) from None
    except (SyntaxError, TypeError, RecursionError) as error:
        raise ModelError(f"Cannot read the expression {text!r}: {error.args[0]}.") from None
    if expr.has(sp.I, sp.zoo, sp.nan, sp.oo):
        raise ModelError(f"The expression {text!r} is not a finite real number.")
    return expr
