"""Parsing of formula text into a summary that does not depend on any data."""

from dataclasses import dataclass

from pmmstan.errors import ModelError
from pmmstan.formula.censoring import CensoringSpec
from pmmstan.formula.terms import format_term_name, parse_terms


@dataclass(frozen=True)
class Formula:
    """A parsed formula. A dot, which means all other columns, remains the term "." until a table is given."""

    text: str
    response: tuple[str, ...]
    has_intercept: bool
    terms: tuple[str, ...]
    offsets: tuple[str, ...]  # the argument of each offset(...)
    variables: tuple[str, ...]
    single_term_expression: str | None
    untrusted_calls: tuple[str, ...]  # empty if the formula is safe to evaluate from an untrusted file
    censoring: CensoringSpec | None = None
    call_errors: tuple[str, ...] = ()  # a new model raises the first; a saved fit keeps the design of its draws

    def __str__(self) -> str:
        return self.text


def parse_formula(text: str) -> Formula:
    """Parse `text` without executing any code in it."""
    if not isinstance(text, str):
        raise ModelError(f"The formula is of type {type(text).__name__}. Pass a string such as 'y ~ x'.")
    parsed_formula = parse_terms(text)
    expressions = (*parsed_formula.left_expressions, *parsed_formula.factors, *parsed_formula.offsets)
    return Formula(
        text=text,
        response=tuple(expression.label for expression in parsed_formula.response),
        has_intercept=parsed_formula.has_intercept,
        terms=tuple(map(format_term_name, parsed_formula.terms)),
        offsets=tuple(expression.label for expression in parsed_formula.offsets),
        variables=tuple(name for name in parsed_formula.variables if not (parsed_formula.has_dot and name == ".")),
        single_term_expression=parsed_formula.single_term_expression,
        untrusted_calls=tuple(dict.fromkeys(code for item in expressions for code in item.untrusted_code)),
        censoring=parsed_formula.censoring,
        call_errors=tuple(message for item in expressions for message in item.call_errors),
    )
