"""Parsing of Stan source code into tokens and declared variable names."""

import functools
import re
from dataclasses import dataclass

_TOKEN_PATTERN = re.compile(r'"[^"]*"|//[^\n]*|/\*.*?\*/|[\w.]+|\S', re.DOTALL)
_TYPE_PATTERN = re.compile(r"int|real|complex|array|tuple|simplex|\w*(vector|matrix|ordered)|cholesky_factor_\w+")
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class Declarations:
    """The variable names in the data, parameters and transformed parameters blocks, in order of declaration."""

    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    transformed_parameters: tuple[str, ...]


def tokenize_code(code: str) -> list[str]:
    """Return the tokens of `code`, without comments and whitespace."""
    return [token for token in _TOKEN_PATTERN.findall(code) if not token.startswith(("//", "/*"))]


@functools.lru_cache(maxsize=64)
def parse_declarations(code: str) -> Declarations:
    """Return the variables that `code` declares. The embedded engine has no function that lists them."""
    blocks: dict[str, list] = {}
    block_name: list[str] = []
    for item in _nest_brackets(tokenize_code(code)):
        if isinstance(item, list):
            blocks[" ".join(block_name)], block_name = item[1:], []
        else:
            block_name.append(item)
    return Declarations(
        *(_find_declared_names(blocks.get(name, [])) for name in ("data", "parameters", "transformed parameters"))
    )


def _nest_brackets(flat_tokens: list[str]) -> list:
    """Group the contents of each pair of brackets into a list that starts with the opening bracket."""
    stack: list[list] = [[]]
    for token in flat_tokens:
        if token in _CLOSING_BRACKETS:
            stack[-1].append(inner := [token])
            stack.append(inner)
        elif len(stack) > 1 and token == _CLOSING_BRACKETS[stack[-1][0]]:
            stack.pop()
        else:
            stack[-1].append(token)
    return stack[0]


def _find_declared_names(block: list) -> tuple[str, ...]:
    # Drop bracketed groups. Braces count as the end of a statement, which is harmless in an initial value.
    text = " ".join(item if isinstance(item, str) else ";" * (item[0] == "{") for item in block)
    names = []
    for statement in text.split(";"):
        if _TYPE_PATTERN.fullmatch((statement.split() or [""])[0]):
            without_constraints = re.sub(r"< (lower|upper|offset|multiplier) =.*?>", "", statement)
            names += [words[-1] for part in without_constraints.split(",") if (words := part.partition("=")[0].split())]
    return tuple(names)
