"""Detection of numbers that were read as text, and error messages that explain the cause."""

import re
from collections.abc import Iterable

from pmmstan.errors import DataError
from pmmstan.formula.normalization import find_similar_name
from pmmstan.formula.quoting import quote_column_name

_NUMBER_REGEX = r"[-+−]?[$€£]?\s*[.,]?\d[\d.,'\s]*(?:[eE][-+]?\d+)?\s*[%$€£]?"
_NUMBER_PATTERN = re.compile(_NUMBER_REGEX)
_CENSORED_PATTERN = re.compile(rf"(?:[<>]=?|[≤≥])\s*{_NUMBER_REGEX}")
NONDETECT_PATTERN = re.compile(r"<?\s*(n\.?d\.?|b?[mr]?dl|b?l?lo[dqr]|b[lq][lq]|m?rl|no[nt][- ]?detect(ed)?)")
_SEPARATORS = (";", "\t", "|", ",")


def format_separator_advice(columns: Iterable[str], expected_name: str | None = None) -> str:
    """Return advice if a header was not split: it is the only column, or it contains `expected_name`. Else ""."""
    names = list(columns)
    for name in names:
        for separator in _SEPARATORS:
            parts = [part.strip('"') for part in name.split(separator)]
            if len(parts) > 1 and (len(names) == 1 or (expected_name and find_similar_name(expected_name, parts))):
                return f" The name {name!r} looks like several columns: read the file with sep={separator!r}."
    return ""


def is_mostly_numeric(values: Iterable[object]) -> bool:
    """Return whether most of the distinct `values` are numbers written as text."""
    texts = [str(value).strip() for value in values]
    number_count = sum(bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts)
    censored_count = sum(bool(_CENSORED_PATTERN.fullmatch(text)) for text in texts)
    # Ranges such as "<20" and ">40" are levels unless the column also has an uncensored number.
    return number_count > 0 and 2 * (number_count + censored_count) > len(texts)


class TextColumnError(DataError):
    """`column` holds text where numbers are needed. `alternative` is the caller's further advice."""

    column: str
    alternative: str


def build_text_error(name: str, values: Iterable[object], alternative: str = "", first_row: object = None) -> DataError:
    """Return the error for text in the numeric column `name`, quoting the value that best explains it.

    `first_row` is the column's value in the first row of the table, if known.
    """
    error = TextColumnError(
        _describe_text(name, [str(v) for v in values if isinstance(v, str)], first_row) + alternative
    )
    error.column, error.alternative = name, alternative
    return error


def _describe_text(name: str, texts: list[str], first_row: object) -> str:
    for text in texts:
        if _CENSORED_PATTERN.fullmatch(text.strip()):
            return (
                f"Column {name!r} holds {text!r}, which is a bound and not a number. Only a response can be "
                f"censored: write it as censored({quote_column_name(name)}), on the left of the formula."
            )
    invalid = [text for text in texts if text.strip() and not _is_float_text(text)]
    if not invalid:
        return (
            f"Column {name!r} holds text, such as {texts[0]!r}, though every value is a number. Convert it with "
            "pandas.to_numeric."
        )
    message = f"Column {name!r} holds text, such as {invalid[0]!r}, where numbers are needed. "
    is_nondetect = NONDETECT_PATTERN.fullmatch(invalid[0].strip().lower())
    if invalid == [first_row] and len(texts) > 1 and not (is_nondetect or _NUMBER_PATTERN.fullmatch(invalid[0])):
        message += "Only its first row is not a number: if that is a row of units, read the file with skiprows=[1]. "
    message += (
        "Convert it with pandas.to_numeric, or read the file with its own `decimal`, `thousands` and `na_values`."
    )
    if is_nondetect:
        message += (
            f" If it is a response that was not detected, write censored({quote_column_name(name)}), with the limit."
        )
    return message


def _is_float_text(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
