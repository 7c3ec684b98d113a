"""Parsing of the console output of a CmdStan executable."""

import re

from pmmstan.engines.cmdstan.compiler import SOURCE_FILENAME
from pmmstan.engines.interface import mask_numbers

_MAX_LINE_COUNT = 12
_ROUTINE_LINE_PATTERN = re.compile(
    r"\s|$|\w+ = |(data|random|output)$|Iteration:|Gradient evaluation took|1000 transitions"
    r"|Adjust your expectations|Informational Message|If this warning|but if this warning"
)


def parse_iteration_count(output: str) -> int:
    """Return the last iteration number that a chain has reported."""
    return max(map(int, re.findall(r"^Iteration: +(\d+) /", output, re.M)), default=0)


def parse_rejections(output: str) -> list[str]:
    """Return the messages of the exceptions that a chain caught after warm-up."""
    # Stan prints "(Sampling)" before it runs the first iteration after warm-up.
    return list(map(_clean_message, re.findall(r"^Exception: .*", output.partition("(Sampling)")[2], re.M)))


def summarize_failure(output: str) -> str:
    """Return the last distinct messages of a failed run, without the echoed settings."""
    lines: dict[str, str] = {}
    for line in output.splitlines():
        # Indented lines echo settings, except those that explain a rejected starting point.
        if not _ROUTINE_LINE_PATTERN.match(line) or (
            line.startswith(" ") and "Rejecting initial value:" in lines.values()
        ):
            lines.pop(mask_numbers(line), None)
            lines[mask_numbers(line)] = _clean_message(line)
    return "\n".join(list(lines.values())[-_MAX_LINE_COUNT:])


def _clean_message(message: str) -> str:
    return message.replace("Exception: ", "").replace(f"(in '{SOURCE_FILENAME}', ", "(").strip()
