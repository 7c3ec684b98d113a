"""One factor of a formula, rewritten so that column names and function names cannot collide.

formulaic's evaluator executes parts of an expression just to list its variables, and interpolates the text of a call
into further code. Here only the validated syntax tree is executed.
"""

import ast
from dataclasses import dataclass
from typing import Literal

from pmmstan.formula.arity import find_call_errors
from pmmstan.formula.normalization import normalize_text
from pmmstan.formula.quoting import Quoting
from pmmstan.formula.syntax import (
    ARITHMETIC_OPERATORS,
    find_untrusted_nodes,
    get_column_token,
    get_dotted_name,
    get_function_name,
    is_contrast,
)
from pmmstan.formula.transforms import STATEFUL_FUNCTIONS

# "label": encoded by C(). "compared": text is allowed. "value": text that looks numeric is an error.
# "text" and "number": compared with literals of that kind, so the column must have the same kind.
ColumnUsage = Literal["value", "compared", "label", "text", "number"]


@dataclass(frozen=True)
class Expression:
    """A column reference or a Python expression. `label` is the name that formulaic gives it."""

    label: str
    inputs: tuple[tuple[str, ColumnUsage], ...]
    code: str | None = None  # in terms of _inputs[i] and _states[i]; None for a bare column
    state_count: int = 0
    untrusted_code: tuple[str, ...] = ()
    call_errors: tuple[str, ...] = ()  # a message for each call with surplus arguments

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name, _ in self.inputs))


def build_column_expression(name: str) -> Expression:
    return Expression(name, ((name, "value"),))


def parse_python_expression(source: str, quoting: Quoting, is_legacy: bool) -> Expression:
    """Parse `source` without executing it. For `is_legacy`, see `build_design`."""
    tree = ast.parse(source.strip(), mode="eval").body
    label = quoting.restore_names(ast.unparse(tree))
    untrusted_code = tuple(quoting.restore_names(ast.unparse(node)) for node in find_untrusted_nodes(tree))
    call_errors = tuple(map(quoting.restore_names, find_call_errors(tree)))
    rewriter = _ExpressionRewriter(tree, quoting, is_legacy)
    code = ast.unparse(rewriter.visit(tree))
    return Expression(label, tuple(rewriter.inputs), code, rewriter.state_count, untrusted_code, call_errors)


def _build_subscript(container: str, index: int) -> ast.expr:
    return ast.Subscript(ast.Name(container, ast.Load()), ast.Constant(index), ast.Load())


class _ExpressionRewriter(ast.NodeTransformer):
    """Replaces each column with `_inputs[i]`, and passes `_states[i]` to each stateful transform."""

    def __init__(self, tree: ast.AST, quoting: Quoting, is_legacy: bool) -> None:
        self.inputs: list[tuple[str, ColumnUsage]] = []
        self.state_count = 0
        self._quoting = quoting
        self._is_legacy = is_legacy
        nodes = list(ast.walk(tree))
        # The variables of lambdas and comprehensions are not columns.
        self._local_names = {node.arg for node in nodes if isinstance(node, ast.arg)} | {
            node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }

    def visit(self, node: ast.AST, usage: ColumnUsage = "value") -> ast.expr:
        token = get_column_token(node)
        if token is None or token.partition(".")[0] in self._local_names:
            return super().visit(node)
        entry = (self._quoting.get_column_name(token), usage)
        if entry not in self.inputs:
            self.inputs.append(entry)
        return _build_subscript("_inputs", self.inputs.index(entry))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if get_dotted_name(node.value) not in ("np", "contr"):
            owner = node.value
            # In date.dt.month, "date.dt" is not a column; in Solar.R.mean(), "Solar.R" is.
            node.value = self.visit(owner, "compared")
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operands = [node.left, *node.comparators]
        usage = self._infer_usage(operands, "value") if any(map(get_column_token, operands)) else "value"
        node.left = self.visit(node.left, usage)
        node.comparators = [self.visit(comparator, usage) for comparator in node.comparators]
        return node

    def _infer_usage(self, nodes: list[ast.expr], default: ColumnUsage) -> ColumnUsage:
        """Return the usage of a column compared with the literals in `nodes`, and normalise their text in place."""
        literals = [
            item
            for node in nodes
            for item in (node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node])
            if isinstance(item, ast.Constant)
        ]
        is_text_values = {isinstance(literal.value, str) for literal in literals}
        if self._is_legacy:
            return "compared" if True in is_text_values else default
        for literal in literals:
            literal.value = normalize_text(literal.value) if isinstance(literal.value, str) else literal.value
        return "text" if is_text_values == {True} else "number" if is_text_values == {False} else default

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        node.left, node.right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ARITHMETIC_OPERATORS):
            node.left, node.right = (
                ast.Call(ast.Name("_operand", ast.Load()), [side], []) for side in (node.left, node.right)
            )
        if isinstance(node.op, ast.Pow):
            # A float overflows immediately, whereas an integer power such as 9**9**9 would be computed exactly.
            node.left = ast.BinOp(ast.Constant(1.0), ast.Mult(), node.left)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = get_function_name(node)
        arguments = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        if isinstance(node.func, ast.Attribute):
            is_cast = node.func.attr == "astype"
            if node.func.attr in ("isin", "eq", "ne") and name != "np.isin" and get_column_token(node.func.value):
                node.func.value = self.visit(node.func.value, self._infer_usage(node.args, "compared"))
            elif not (name or "").startswith("np."):
                node.func = self.visit_Attribute(node.func)
            if is_cast:
                return node
        elif not isinstance(node.func, ast.Name):
            node.func = self.visit(node.func)
        first_usage: ColumnUsage = "value"
        if name in ("isin", "np.isin"):
            first_usage = self._infer_usage(arguments, "compared")
        elif name == "C":
            first_usage = "label"
            # Levels are named in `levels` and in contrasts such as Treatment("North").
            self._infer_usage(
                [part for item in arguments for part in ast.walk(item) if isinstance(part, ast.expr)], first_usage
            )
        for keyword in node.keywords:
            keyword.value = keyword.value if is_contrast(node, keyword.value) else self.visit(keyword.value)
        node.args = [
            argument if is_contrast(node, argument) else self.visit(argument, "value" if i else first_usage)
            for i, argument in enumerate(node.args)
        ]
        if name in STATEFUL_FUNCTIONS:
            node.keywords.append(ast.keyword("_state", _build_subscript("_states", self.state_count)))
            node.keywords += [ast.keyword("_ticks", ast.Constant(True))] * self._is_legacy
            self.state_count += 1
        return node
