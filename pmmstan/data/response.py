"""Conversion of the response to numbers: measurements, events, level codes, or successes out of trials."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.censoring import Censoring
from pmmstan.data.column_reader import find_observed_levels, fit_column_reader
from pmmstan.data.evaluation import convert_to_vector, create_states, evaluate_expression
from pmmstan.data.row_selection import find_missing_rows
from pmmstan.data.table import convert_to_floats, format_row_labels, infer_column_kind, read_numeric_column
from pmmstan.data.text_errors import build_text_error, is_mostly_numeric
from pmmstan.errors import DataError, format_names
from pmmstan.formula.expression import Expression
from pmmstan.formula.terms import collect_columns
from pmmstan.formula.transforms import CategoricalValues

MAX_LEVEL_COUNT = 20  # the cost is cubic in the number of levels


@dataclass(frozen=True)
class Response:
    """The numeric response `y`, with the metadata that its kind needs."""

    y: np.ndarray
    trials: np.ndarray | None = None
    event: str | None = None
    levels: pd.Index | None = None
    censoring: Censoring | None = None


def read_response(expressions: tuple[Expression, ...], frame: pd.DataFrame, *, is_binary: bool) -> Response:
    """Return the response of `frame`, which must have no missing values."""
    if len(expressions) == 2:
        successes, failures = (_read_counts(count_expression, frame) for count_expression in expressions)
        return Response(successes / (successes + failures), successes + failures)
    (expression,) = expressions
    if not is_binary:
        return Response(evaluate_response(expression, frame))
    if expression.code is None:
        return read_events(frame[expression.label], expression.label)
    value = _evaluate_on_frame(expression, frame)
    if isinstance(value, CategoricalValues):
        return read_events(value.data, expression.label)
    return Response(convert_to_vector(expression, value))


def read_levels(expression: Expression, frame: pd.DataFrame, *, is_ordered: bool) -> Response:
    """Return an ordinal or categorical response as codes from 0. Unobserved declared categories are levels too."""
    name = expression.label
    value = frame[name] if expression.code is None else _evaluate_on_frame(expression, frame)
    values = pd.Series(value.data if isinstance(value, CategoricalValues) else value)
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    levels = values.cat.categories if is_categorical else pd.Index(find_observed_levels(values))
    if is_ordered and not (is_categorical and values.cat.ordered) and infer_column_kind(pd.Series(levels)) == "text":
        raise DataError(
            f"The response {name!r} is text with no order, and sorting {format_names(levels)} would be a "
            "guess. Put them in "
            f"order in data[{name!r}] = pd.Categorical(data[{name!r}], {list(levels)!r:.200}, ordered=True), or use "
            "family='categorical'."
        )
    if values.nunique() < 2 or len(levels) > MAX_LEVEL_COUNT:
        raise DataError(f"The response {name!r} must take from 2 to {MAX_LEVEL_COUNT} values, not {values.nunique()}.")
    return Response(levels.get_indexer(values).astype(float), levels=levels)


def read_events(values: pd.Series, name: str) -> Response:
    """Encode two labels as 0 and 1, where the second in order is the event. Numbers are unchanged."""
    kind = infer_column_kind(values)
    if kind not in ("text", "category"):
        return Response(convert_to_floats(values, name))
    levels = find_observed_levels(values)
    if all(level in (0, 1) for level in levels):
        return Response(convert_to_floats(values, name))
    if kind == "text":
        # A case-sensitive sort would put "Yes" before "no", and make "no" the event.
        levels.sort(key=_normalize_level)
    elif len(values.cat.categories) == 2:
        levels = values.cat.categories.tolist()
    if len(levels) == 2 and _normalize_level(levels[0]) != _normalize_level(levels[1]):
        return Response((values == levels[1]).to_numpy(dtype=float), event=str(levels[1]))
    if kind == "text" and is_mostly_numeric(levels):
        raise build_text_error(name, levels)
    remedy = "Give each outcome one spelling" if len(levels) > 1 else "Declare both as categories"
    raise DataError(
        f"The response {name!r} must name two different outcomes, but its values are {format_names(levels)}. "
        f"{remedy}, or code the event as 1 and the rest as 0."
    )


def count_trials(expressions: tuple[Expression, ...], frame: pd.DataFrame) -> np.ndarray:
    """Return successes plus failures, with NaN where either is missing or is not a count."""
    complete_indices = np.flatnonzero(~find_missing_rows(frame, collect_columns(expressions)))
    trials = np.full(len(frame), np.nan)
    if len(complete_indices):
        rows = frame.take(complete_indices)
        counts = np.array([evaluate_response(expression, rows) for expression in expressions])
        trials[complete_indices] = np.where(is_count(counts).all(axis=0), np.round(counts).sum(axis=0), np.nan)
    return trials


def _normalize_level(level: object) -> str:
    return str(level).strip().casefold()


def _evaluate_on_frame(expression: Expression, frame: pd.DataFrame) -> Any:
    inputs = fit_column_reader([expression], frame).read_inputs(frame)
    return evaluate_expression(expression, inputs, create_states(expression), frame.index)


def evaluate_response(expression: Expression, frame: pd.DataFrame) -> np.ndarray:
    """Return one expression of the response as floats."""
    if expression.code is None:
        return read_numeric_column(frame, expression.label)
    return convert_to_vector(expression, _evaluate_on_frame(expression, frame))


def is_count(values: np.ndarray) -> np.ndarray:
    # A proportion times its trial count is an integer only up to rounding error.
    return (np.round(values) >= 0) & np.isclose(values, np.round(values), rtol=1e-12, atol=1e-9)


def _read_counts(expression: Expression, frame: pd.DataFrame) -> np.ndarray:
    values = evaluate_response(expression, frame)
    is_invalid = ~is_count(values)
    if is_invalid.any():
        raise DataError(
            f"The count {expression.label!r} has values such as {values[is_invalid][0]:g} in "
            f"{format_row_labels(frame.index, is_invalid)}, but successes and failures must be non-negative integers. "
            "For proportions, use one response and give the trials as var_weights."
        )
    return np.abs(np.round(values))
