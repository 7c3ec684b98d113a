"""Classification of the AST nodes in a formula, including which are safe to execute from an untrusted file."""

import ast
from collections.abc import Iterator

from pmmstan.formula.transforms import ALLOWED_FUNCTIONS, CONSTANTS, CONTRAST_METHODS, CONTRASTS, ELEMENTWISE_FUNCTIONS

ARITHMETIC_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_MODULES = frozenset({"np", "contr"})
_ACCESSORS = frozenset({"dt", "str", "cat", "values"})
_CONTRAST_NAMES = CONTRASTS | {f"contr.{name}" for name in CONTRAST_METHODS}
_ELEMENTWISE_NAMES = ELEMENTWISE_FUNCTIONS | {f"np.{name}" for name in ELEMENTWISE_FUNCTIONS}
_SAFE_CALLS = (ALLOWED_FUNCTIONS - {"Q"}) | _ELEMENTWISE_NAMES | _CONTRAST_NAMES
_SAFE_VALUES = {f"np.{name}" for name in CONSTANTS}


def get_dotted_name(node: ast.AST) -> str | None:
    """Return the name that `node` spells, such as "x" or "np.log", or None if it is not a name."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := get_dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return None


def get_function_name(node: ast.AST) -> str | None:
    """Return the name of the function that `node` calls, or None if it is not a call by name."""
    return get_dotted_name(node.func) if isinstance(node, ast.Call) else None


def get_column_token(node: ast.AST) -> str | None:
    """Return the column that `node` refers to when used as a value, as in x, Solar.R or Q("a b"), or else None."""
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    dotted_name = get_dotted_name(node)
    if dotted_name is None or "." not in dotted_name:
        return dotted_name
    root, *attributes = dotted_name.split(".")
    is_attribute = root in _MODULES or attributes[0] in _ACCESSORS or any(part.startswith("_") for part in attributes)
    return None if is_attribute else dotted_name


def is_contrast(call: ast.Call, argument: ast.AST) -> bool:
    """Return whether `argument` names a contrast coding, as Sum does in C(group, Sum)."""
    return (
        get_function_name(call) == "C"
        and argument not in call.args[:1]
        and get_dotted_name(argument) in _CONTRAST_NAMES
    )


def find_untrusted_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the outermost nodes that do more than combine columns, literals and the allowed functions."""
    children = _get_safe_children(node)
    if children is None:
        yield node
    for child in children or ():
        yield from find_untrusted_nodes(child)


def _get_safe_children(node: ast.AST) -> list[ast.expr] | None:
    """Return the children that remain to be checked, or None if `node` itself is untrusted."""
    if get_column_token(node) is not None or get_dotted_name(node) in _SAFE_VALUES:
        return []
    match node:
        case ast.Constant(value=int() | float() | str() | None):
            return []
        case ast.BinOp() if isinstance(node.op, (*ARITHMETIC_OPERATORS, ast.BitAnd, ast.BitOr)):
            return [node.left, node.right]
        case ast.UnaryOp():
            return [node.operand]
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.List() | ast.Tuple():
            return node.elts
        case ast.Call() if get_function_name(node) in _SAFE_CALLS:
            # NumPy's keywords (out, like, dtype) and formulaic's private ones can have side effects.
            if node.keywords and get_function_name(node) in _ELEMENTWISE_NAMES:
                return None
            if any(keyword.arg is None or keyword.arg.startswith("_") for keyword in node.keywords):
                return None
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return [argument for argument in arguments if not is_contrast(node, argument)]
    return None
