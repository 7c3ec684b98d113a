"""A Stan program as lists of statements, and its rendering as formatted source code."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import sympy as sp

from pmmstan.codegen.source import parse_declarations, tokenize_code

MAX_LINE_WIDTH = 100
_BREAK_PENALTIES = {"&": 0.2, "+": 0.4, "-": 0.4, "*": 0.8, "/": 0.8, ".": 0.8}  # each enclosing bracket adds 1
BLOCK_NAMES = (
    "functions",
    "data",
    "transformed data",
    "parameters",
    "transformed parameters",
    "model",
    "generated quantities",
)


@dataclass(frozen=True)
class StanProgram:
    """Stan source code, and the expression that each of its data variables holds."""

    code: str
    inputs: Mapping[str, sp.Expr]
    row_inputs: Mapping[str, sp.Expr]  # vectors with an entry for each predicted row
    parameters: tuple[str, ...]

    @property
    def sampled_variables(self) -> tuple[str, ...]:
        """The variables that Stan samples."""
        return parse_declarations(self.code).parameters

    @property
    def has_solver(self) -> bool:
        """Whether the program contains an integral, an ODE or a series."""
        return not {"integrate_1d", "ode_rk45_tol", "while"}.isdisjoint(tokenize_code(self.code))

    @property
    def body(self) -> str:
        """The code without its header comment. Programs that differ only in the header share an executable."""
        return re.sub(r"\A(//.*\n)+", "", self.code)

    def is_edit(self, code: str) -> bool:
        """Return whether `code` differs from this program in more than comments and whitespace."""
        return tokenize_code(code) != tokenize_code(self.code)


def format_comment(text: str) -> str:
    """Return `text` as a one-line ASCII Stan comment. Line breaks are removed, so `text` cannot end the comment."""
    return "// " + " ".join(text.encode("ascii", "backslashreplace").decode().split())


@dataclass
class ProgramBlocks:
    """The header comments of a program, and the statements of each block."""

    header: list[str]
    statements: dict[str, list[str]] = field(default_factory=lambda: {name: [] for name in BLOCK_NAMES})

    def add_lines(self, block: str, *lines: str) -> None:
        self.statements[block].extend(part for line in lines for part in line.split("\n"))

    def render(self) -> str:
        lines = [format_comment(text).rstrip() for text in self.header]
        for name, statements in self.statements.items():
            if statements:
                lines += [f"{name} {{", *"\n".join(statements).strip("\n").split("\n"), "}"]
        return "\n".join(_format_lines(lines)) + "\n"


def _format_lines(lines: Iterable[str]) -> Iterable[str]:
    """Indent `lines` by brace depth, and wrap those longer than MAX_LINE_WIDTH."""
    depth = 0
    for line in lines:
        code, _, comment_text = (" ".join(part.split()) for part in line.partition("//"))
        depth -= code.startswith("}")
        indent = "  " * depth
        full_line = indent + "  ".join(filter(None, [code, f"// {comment_text}".strip() if "//" in line else ""]))
        if len(full_line) <= MAX_LINE_WIDTH:
            yield full_line.rstrip()
        else:
            yield from textwrap.wrap(
                comment_text,
                MAX_LINE_WIDTH,
                initial_indent=f"{indent}// ",
                subsequent_indent=f"{indent}// ",
                break_on_hyphens=False,
            )
            yield from _wrap_code(code, indent)
        depth += code.endswith("{")


def _wrap_code(code: str, indent: str) -> Iterable[str]:
    """Wrap `code` before operators or after commas, preferring the break point with the lowest bracket depth."""
    line_indent = indent
    while len(line_indent + code) > MAX_LINE_WIDTH:
        break_points, depth = [], 0
        for match in re.finditer(r'"[^"]*"|[(\[{]|[)\]}]|(?<=,) | (?=[-+*/?:] |\.[*/] |&& )', code):
            depth += (match[0] in "([{") - (match[0] in ")]}")
            if match[0] == " ":
                penalty = 0 if code[match.start() - 1] == "," else _BREAK_PENALTIES.get(code[match.end()], 0)
                break_points.append((depth + penalty, match.start()))
        available_width = MAX_LINE_WIDTH - len(line_indent)
        candidates = [
            point for point in break_points if available_width / 3 < point[1] <= available_width
        ] or break_points[:1]
        if not candidates:
            break
        end = min(candidates, key=lambda point: (point[0], -point[1]))[1]
        yield line_indent + code[:end]
        code, line_indent = code[end + 1 :], indent + "    "
    if code:
        yield line_indent + code
