"""Detection of R, brms or Stata syntax in a formula, with an error that shows the corrected formula."""

import re
from collections.abc import Callable, Iterator
from functools import reduce

from pmmstan.errors import ModelError

# The start index, end index, replacement text and reason.
_Correction = tuple[int, int, str, str]

_QUOTED_PATTERN = re.compile(r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
_CALL_PATTERN = re.compile(r"(?<![\w.])([A-Za-z][\w.]*)\s*\(")
# Between booleans ^ is Python's exclusive or, so only a literal exponent other than 0 or 1 indicates a power.
_POWER_PATTERN = re.compile(r"\^(?!\s*[01](?![\w.]))(?=\s*(?:[-+]?[\d.]|\([-+*/\d.\s]+\)))")
_RANDOM_EFFECT_PATTERN = re.compile(r"(?<![\w.])\(([^()|]*)\|\|?([^()|]*)\)")
_BARE_POWER_PATTERN = re.compile(r"(?<![\w.`])([^\W\d][\w.]*|`_*`)\s*(?:\^|\*\*)\s*(\d[\d.]*)")


def _rewrite_natural_spline(x: str, *options: str) -> str:
    keyword_options = [option if "=" in option else f"df={option}" for option in options]
    return f"cr({', '.join([x, *keyword_options])}, constraints='center')"


def _rewrite_relevel(x: str, *reference: str) -> str:
    column = re.sub(r"^(?:as\.)?factor\((.*)\)$", r"\1", x)
    return f"C({column}, Treatment({''.join(reference).removeprefix('ref').lstrip(' =')}))"


def _build_call_formatter(name: str) -> Callable[..., str]:
    return lambda *arguments: f"{name}({', '.join(arguments)})"


def _build_nested_call_formatter(name: str) -> Callable[..., str]:
    return lambda *arguments: reduce(_build_call_formatter(name), arguments)


_CALL_REWRITERS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("factor", "as.factor", "ordered"), _build_call_formatter("C")),
    "ifelse": _build_call_formatter("where"),
    "pmin": _build_nested_call_formatter("minimum"),
    "pmax": _build_nested_call_formatter("maximum"),
    "ln": _build_call_formatter("log"),
    "ns": _rewrite_natural_spline,
    "relevel": _rewrite_relevel,
    "cbind": lambda *parts: " + ".join(map(_format_operand, parts)),
}


def reject_foreign_syntax(text: str) -> None:
    """Raise a `ModelError` that shows the corrected formula if `text` uses another package's syntax."""
    corrected, reasons = text, []
    # Every correction removes its cause. The iteration bound only guards against an infinite loop.
    for _ in text:
        correction = next(_find_corrections(corrected), None)
        if correction is None:
            break
        start, end, replacement, reason = correction
        corrected = corrected[:start] + replacement + corrected[end:]
        reasons.append(reason)
    if reasons:
        raise ModelError(f"In the formula {text!r}, {'; '.join(dict.fromkeys(reasons))}. Write {corrected.strip()!r}.")


def _find_corrections(text: str) -> Iterator[_Correction]:
    # Quoted text is masked with text of the same length, so that indices remain valid.
    masked = _QUOTED_PATTERN.sub(lambda match: f"`{'_' * (len(match[0]) - 2)}`", text)
    if masked.count("~") != 1:
        return
    yield from _find_call_corrections(text, masked)
    if "^" in masked or "**" in masked:
        yield from _find_power_corrections(text, masked)
    if "|" in masked:
        yield from _find_pipe_corrections(text, masked)


def _find_call_corrections(text: str, masked: str) -> Iterator[_Correction]:
    for call in _CALL_PATTERN.finditer(masked):
        name = call[1]
        if name in ("cens", "trunc") and masked[: call.start()].count("|") and "~" in masked[call.end() :]:
            raise ModelError(
                f"The formula {text!r} uses {name}(...). Here the response is wrapped instead, as in "
                "censored(y, right=flag), censored(y, left=flag), Surv(time, died) or truncated(y, lower=0)."
            )
        if name in _CALL_REWRITERS and (parsed_call := _split_arguments(text, masked, call.end())):
            arguments, end = parsed_call
            reason = "two counts are 'successes + failures'" if name == "cbind" else f"there is no function {name}"
            yield call.start(), end, _CALL_REWRITERS[name](*arguments), reason


def _find_power_corrections(text: str, masked: str) -> Iterator[_Correction]:
    for power in _POWER_PATTERN.finditer(masked):
        if _is_in_python_code(masked, power.start()):
            yield *power.span(), "**", "a power is written ** and not ^"
    for power in _BARE_POWER_PATTERN.finditer(masked, masked.index("~")):
        if not _is_in_python_code(masked, power.start()):
            base = text[slice(*power.span(1))]
            yield *power.span(), f"I({base}**{power[2]})", f"a power outside I(...) would leave {base} unchanged"


def _find_pipe_corrections(text: str, masked: str) -> Iterator[_Correction]:
    """Yield corrections for uses of "|": random effects, multi-part formulas and brms response terms."""
    tilde_index = masked.index("~")
    for term in _RANDOM_EFFECT_PATTERN.finditer(masked, tilde_index):
        if not _is_in_python_code(masked, term.start(1)):
            slopes, groups = (text[slice(*term.span(i))].strip() for i in (1, 2))
            factors = re.sub(r"`[^`]*`|[\w.]+", r"C(\g<0>)", groups)
            slope_terms = re.sub(r"^[01]\s*(\+\s*|$)", "", slopes)
            interaction = (
                f"({slope_terms}){':' if slopes.startswith('0') else '*'}{factors}" if slope_terms else factors
            )
            reason = "random effects are not supported, but each group can have a coefficient"
            yield *term.span(), interaction, reason
    for pipe in re.finditer(r"\s*\|+\s*", masked):
        if _is_in_python_code(masked, pipe.start()):
            continue
        if pipe.start() > tilde_index and masked.count("(", 0, pipe.start()) == masked.count(")", 0, pipe.start()):
            reason = "there is no part after '|' for fixed effects, instruments or zero inflation, only more terms"
            yield *pipe.span(), " + ", reason
        call = _CALL_PATTERN.match(masked, pipe.end())
        if pipe.start() < tilde_index and call and (parsed_call := _split_arguments(text, masked, call.end())):
            (argument, *_), end = parsed_call
            response = text[: pipe.start()].strip()
            if call[1] == "trials":
                binomial_response = f"{_format_operand(response)} + I({argument} - {response})"
                yield 0, end, binomial_response, "the binomial family takes 'successes + failures'"
            elif call[1] == "weights":
                yield pipe.start(), end, "", f"weights belong in fit, as freq_weights={argument.strip('`')!r}"


def _format_operand(code: str) -> str:
    return code if re.fullmatch(r"`[^`]*`|[^\W\d][\w.]*", code) else f"I({code})"


def _is_in_python_code(masked: str, index: int) -> bool:
    """Return whether `index` is inside a call or braces, where the text is Python and not formula syntax."""
    bracket_stack = []
    for bracket in re.finditer(r"[\w.]?[({\[]|[)}\]]", masked[:index]):
        if bracket[0] not in ")}]":
            bracket_stack.append(bracket[0] != "(")
        elif bracket_stack:
            bracket_stack.pop()
    return any(bracket_stack)


def _split_arguments(text: str, masked: str, start: int) -> tuple[list[str], int] | None:
    """Return the arguments that begin at `start` and the index after the call, or None if it is never closed."""
    arguments, depth = [], 0
    for index in range(start, len(masked)):
        character = masked[index]
        if depth == 0 and character in ",)":
            arguments.append(text[start:index].strip())
            start = index + 1
            if character == ")":
                return arguments, start
        depth += (character in "([{") - (character in ")]}")
    return None
