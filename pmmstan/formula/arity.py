"""Calls with surplus positional arguments, which NumPy would silently take as `out` or as another option."""

import ast
import inspect
from collections.abc import Iterator
from functools import reduce

import numpy as np

from pmmstan.formula.syntax import get_function_name
from pmmstan.formula.transforms import ELEMENTWISE_FUNCTIONS

# Where the surplus argument is not NumPy's `out`.
_MAX_ARGUMENT_COUNTS = {"isin": 2, "exp10": 1}
_ASSOCIATIVE_FUNCTIONS = frozenset(
    {"maximum", "minimum", "fmax", "fmin", "add", "multiply", "hypot", "logaddexp", "logical_and", "logical_or"}
)


def find_call_errors(tree: ast.AST) -> Iterator[str]:
    """Yield a message, with the corrected call, for each call in `tree` that has surplus arguments."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := get_function_name(node)):
            max_count = _get_max_argument_count(name)
            if max_count is not None and len(node.args) > max_count:
                arguments = [ast.unparse(argument) for argument in node.args]
                yield (
                    f"{ast.unparse(node)} has {len(arguments)} arguments, but {name} takes at most {max_count}. "
                    f"Write {_correct_call(name, arguments, max_count)}."
                )


def _get_max_argument_count(name: str) -> int | None:
    """Return the number of positional inputs that the function `name` takes, or None if that is unknown."""
    bare_name = name.removeprefix("np.")
    if bare_name in _MAX_ARGUMENT_COUNTS:
        return _MAX_ARGUMENT_COUNTS[bare_name]
    function = vars(np).get(bare_name) if name in ELEMENTWISE_FUNCTIONS or name != bare_name else None
    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = inspect.signature(function).parameters  # type: ignore[arg-type]
    except TypeError, ValueError:
        return None
    return list(parameters).index("out") if "out" in parameters else None


def _correct_call(name: str, arguments: list[str], max_count: int) -> str:
    """Return the source of the call that was probably intended."""
    bare_name = name.removeprefix("np.")
    match bare_name, arguments:
        case "log", [value, "2" | "10" as base]:
            return f"{name}{base}({value})"
        case "log", [value, base]:
            return f"I({name}({value}) / {name}({base}))"
        case "isin", [value, *members]:
            return f"{name}({value}, [{', '.join(members)}])"
        case _ if bare_name in _ASSOCIATIVE_FUNCTIONS:
            return reduce(lambda left, right: f"{name}({left}, {right})", arguments)
    return f"{name}({', '.join(arguments[:max_count])})"
