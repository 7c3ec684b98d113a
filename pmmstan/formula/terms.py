"""Parsing of formula text into a response, terms and offsets, with formulaic's grammar."""

import ast
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Factor, Token

from pmmstan.errors import ModelError
from pmmstan.formula.censoring import CensoringSpec, parse_censoring
from pmmstan.formula.corrections import reject_foreign_syntax
from pmmstan.formula.expression import Expression, build_column_expression, parse_python_expression
from pmmstan.formula.limits import MAX_COLUMNS
from pmmstan.formula.quoting import Quoting, is_identifier
from pmmstan.formula.syntax import get_column_token, get_function_name

type Term = tuple[Expression, ...]

# formulaic forms every product before it removes duplicates, so this is well above MAX_COLUMNS.
_MAX_PRODUCT_COUNT = 100_000
_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)


@dataclass(frozen=True)
class ParsedFormula:
    """The components of a formula, as expressions that can be evaluated."""

    response: tuple[Expression, ...]
    has_intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    has_dot: bool
    single_term_expression: str | None  # the term as Python source, if the formula has one term and nothing else
    censoring: CensoringSpec | None

    @property
    def left_expressions(self) -> tuple[Expression, ...]:
        """The expressions of the left-hand side: the response and any censoring arguments."""
        return tuple(self.censoring.arguments.values()) if self.censoring else self.response

    @property
    def factors(self) -> tuple[Expression, ...]:
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def variables(self) -> tuple[str, ...]:
        return collect_columns((*self.factors, *self.offsets))


def collect_columns(expressions: tuple[Expression, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for expression in expressions for name in expression.columns))


def format_term_name(term: Term) -> str:
    return ":".join(factor.label for factor in term)


@lru_cache(maxsize=256)
def parse_terms(text: str, dot_columns: tuple[str, ...] = (".",), *, is_legacy: bool = False) -> ParsedFormula:
    """Parse the formula `text` without executing its code. A dot in it expands to `dot_columns`."""
    reject_foreign_syntax(text)
    quoting = Quoting(text)
    try:
        return _parse_quoted_formula(quoting, dot_columns, is_legacy)
    except ModelError as error:
        raise ModelError(f"The formula {text!r} {error}") from None
    except Exception as error:  # formulaic's parser raises built-in exceptions for some syntax errors
        reason = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
        reason = quoting.restore_names(reason).rstrip(".") or "invalid syntax"
        raise ModelError(
            f"The formula {text!r} cannot be read: {reason}. "
            "Write it like 'y ~ x + log(z)', with backticks around a name that holds spaces or symbols."
        ) from error


def _parse_quoted_formula(quoting: Quoting, dot_columns: tuple[str, ...], is_legacy: bool) -> ParsedFormula:
    # The sides are parsed separately: given both, formulaic executes the left one's code to find its variables.
    left, right = _split_sides(quoting.text)
    tokens = list(_PARSER.get_tokens(right))
    context = {"__formulaic_variables_available__": [quoting.get_token(name) for name in dot_columns]}
    _validate_expansion(_PARSER.get_ast(right), len(dot_columns), quoting)
    formulaic_terms: Any = _PARSER.get_terms(right, context=context)

    has_intercept = False
    terms: dict[frozenset[Expression], Term] = {}
    offsets: dict[str, Expression] = {}
    factors: list[Factor] = []
    for term in sorted(formulaic_terms.root, key=lambda term: term.degree):
        first_factor, *other_factors = term.factors
        if not other_factors and first_factor.expr == "1" and first_factor.eval_method is Factor.EvalMethod.LITERAL:
            has_intercept = True
        elif any(map(_is_offset, term.factors)):
            if other_factors:
                raise ModelError("has an offset in an interaction. Add it as a term of its own.")
            offsets[first_factor.expr] = parse_python_expression(
                _extract_offset_argument(first_factor.expr), quoting, is_legacy
            )
        else:
            factors = list(term.factors)
            expressions = tuple(_build_expression(factor, quoting, is_legacy) for factor in factors)
            terms.setdefault(frozenset(expressions), expressions)
    if any(_is_offset(t.to_factor()) and t.token not in offsets for t in tokens if t.kind is Token.Kind.PYTHON):
        raise ModelError("subtracts an offset, which would only remove it. Write '+ offset(-x)'.")
    if not terms and not has_intercept:
        raise ModelError("has no coefficient to estimate. Keep the intercept or add a term.")

    has_dot = any(token.token == "." for token in tokens)
    is_single_term = len(terms) == 1 and not (has_intercept or offsets or has_dot)
    response, censoring = _parse_response(left, quoting, is_legacy)
    parsed_formula = ParsedFormula(
        response=response,
        censoring=censoring,
        has_intercept=has_intercept,
        terms=tuple(terms.values()),
        offsets=tuple(offsets.values()),
        has_dot=has_dot,
        single_term_expression=_format_product(factors, quoting) if is_single_term else None,
    )
    labels = [factor.label for factor in parsed_formula.factors]
    if len(set(labels)) < len(labels):
        duplicate_label = next(label for label in labels if labels.count(label) > 1)
        raise ModelError(f"uses {duplicate_label!r} both as a column and as code. Rename the column.")
    return parsed_formula


def _split_sides(text: str) -> tuple[str, str]:
    operators = [token for token in tokenize(text) if token.kind is Token.Kind.OPERATOR]
    tildes = [token for token in operators for _ in range(token.token.count("~"))]
    if len(tildes) != 1:
        raise ModelError("needs exactly one '~', between the response and the terms, as in 'y ~ x'.")
    if any("|" in token.token for token in operators):
        raise ModelError(
            "has a '|', which has no meaning here: random effects and additions to the response are not supported."
        )
    tilde_index = text.index("~", tildes[0].source_start)
    if not text[tilde_index + 1 :].strip():
        raise ModelError("has nothing after '~'. Write 'y ~ 1' for an intercept alone.")
    return text[:tilde_index], text[tilde_index + 1 :]


def _parse_response(
    text: str, quoting: Quoting, is_legacy: bool
) -> tuple[tuple[Expression, ...], CensoringSpec | None]:
    tokens = list(tokenize(text))
    is_sum = len(tokens) == 3 and tokens[1].kind is Token.Kind.OPERATOR and tokens[1].token == "+"
    operands = tokens[::2]
    if not (len(tokens) == 1 or is_sum) or any(
        token.kind not in (Token.Kind.NAME, Token.Kind.PYTHON) for token in operands
    ):
        raise ModelError(
            "needs one response before '~', or 'successes + failures'. "
            "Put any arithmetic inside I(...), as in 'died + I(total - died) ~ dose'."
        )
    if (
        not is_sum
        and tokens[0].kind is Token.Kind.PYTHON
        and (censoring_spec := parse_censoring(tokens[0].token, quoting))
    ):
        return (censoring_spec.response,), censoring_spec
    return tuple(_build_expression(token.to_factor(), quoting, is_legacy) for token in operands), None


def _build_expression(factor: Factor, quoting: Quoting, is_legacy: bool) -> Expression:
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return build_column_expression(quoting.get_column_name(factor.expr))
    return parse_python_expression(factor.expr, quoting, is_legacy)


def _is_offset(factor: Factor) -> bool:
    is_python = factor.eval_method is Factor.EvalMethod.PYTHON
    return is_python and get_function_name(ast.parse(factor.expr, mode="eval").body) == "offset"


def _extract_offset_argument(source: str) -> str:
    match ast.parse(source, mode="eval").body:
        case ast.Call(args=[argument], keywords=[]):
            return ast.unparse(argument)
    raise ModelError("calls offset with other than one argument. Write it like 'offset(log(exposure))'.")


def _validate_expansion(root: Any, dot_column_count: int, quoting: Quoting) -> None:
    """Bound the number of terms from the syntax tree `root`, before formulaic expands them."""
    nodes = [root]
    for node in nodes:
        nodes.extend(node.args if isinstance(node, ASTNode) else ())
    term_counts: dict[int, int] = {}
    for node in reversed(nodes):
        symbol = node.operator.symbol if isinstance(node, ASTNode) else None
        operand_counts = [term_counts[id(argument)] for argument in node.args] if symbol else [1]
        if symbol in ("**", "^"):
            base, power = node.args
            if isinstance(base, Token):
                name = quoting.restore_names(base.token)
                raise ModelError(
                    f"raises {name} to a power, which in a formula crosses terms and leaves it unchanged. "
                    f"For arithmetic, write it like I({name}**2)."
                )
            exponent = int(power.token) if isinstance(power, Token) and power.token.isdigit() else 0
            if exponent < 1:
                raise ModelError("crosses terms to a power that is not a positive integer. Use I(...).")
            term_count = max(operand_counts[0], 2) ** min(exponent, 20)
        elif symbol in ("*", ":"):
            term_count = operand_counts[0] * operand_counts[1] + (sum(operand_counts) if symbol == "*" else 0)
        else:
            term_count = dot_column_count if symbol == "." else sum(operand_counts)
        if term_count > _MAX_PRODUCT_COUNT:
            raise ModelError(f"expands to too many terms: the limit is {MAX_COLUMNS} columns. Use fewer interactions.")
        term_counts[id(node)] = term_count


class _WrapperRemover(ast.NodeTransformer):
    """Removes the syntax that only a formula needs: I(...), Q(...) and the prefix "np."."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if get_function_name(node) == "I" and len(node.args) == 1:
            return self.visit(node.args[0])
        name = get_column_token(node)
        return ast.Name(name) if name and is_identifier(name) else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_numpy = isinstance(node.value, ast.Name) and node.value.id == "np"
        return ast.Name(node.attr) if is_numpy else node


def _format_product(factors: list[Factor], quoting: Quoting) -> str:
    """Return the product of `factors` as Python source."""
    product, *other_factors = (
        ast.Name(factor.expr)
        if factor.eval_method is Factor.EvalMethod.LOOKUP
        else _WrapperRemover().visit(ast.parse(factor.expr, mode="eval").body)
        for factor in factors
    )
    for factor in other_factors:
        product = ast.BinOp(product, ast.Mult(), factor)
    return quoting.restore_names(re.sub(r" (\*\*|\*|/) ", r"\1", ast.unparse(product)))
