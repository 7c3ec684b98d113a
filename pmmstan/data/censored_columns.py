"""Reading the columns of a censored response: indicators, limits, open endpoints and text such as "<0.5"."""

import re
import sys
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.censoring import RecordedBounds
from pmmstan.data.column_reader import fit_column_reader
from pmmstan.data.evaluation import convert_to_vector, create_states, evaluate_expression
from pmmstan.data.table import convert_to_floats, format_row_labels, infer_column_kind
from pmmstan.data.text_errors import NONDETECT_PATTERN
from pmmstan.errors import DataError, format_names
from pmmstan.formula.censoring import CensoringSpec
from pmmstan.formula.expression import Expression
from pmmstan.formula.normalization import normalize_text
from pmmstan.formula.quoting import quote_column_name
from pmmstan.numerics.arrays import Array

_MEASUREMENT_PATTERN = re.compile(r"(<=?|>=?|[≤≥])?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")
_BOOLEAN_STRINGS = {"true": 1.0, "false": 0.0}


def find_missing_responses(censoring_spec: CensoringSpec, frame: pd.DataFrame) -> Array:
    """Return a mask of the rows with a missing response. Open endpoints, unknown limits and non-detects are valid."""
    missing_masks = {
        name: frame[list(expression.columns)].isna().to_numpy().any(1)
        for name, expression in censoring_spec.arguments.items()
    }
    for indicator_name in {"event", "left", "right"} & censoring_spec.arguments.keys():
        if (is_blank := missing_masks[indicator_name][~missing_masks["y"]]).any():
            _reject_informative_blanks(censoring_spec, indicator_name, frame[~missing_masks["y"]], is_blank)
    if censoring_spec.function_name == "interval":
        missing_masks["y"] = missing_masks.pop("low") & missing_masks.pop("high")
    elif censoring_spec.function_name == "censored":
        for indicator_name in {"left", "right"} & censoring_spec.arguments.keys():
            is_known = ~missing_masks[indicator_name]
            missing_masks["y"][is_known] &= ~_read_indicator(
                censoring_spec, indicator_name, frame.take(np.flatnonzero(is_known))
            )
    return np.any([mask for name, mask in missing_masks.items() if name != "limit"], axis=0)


def _reject_informative_blanks(censoring_spec: CensoringSpec, name: str, frame: pd.DataFrame, is_blank: Array) -> None:
    """Reject an indicator that may be filled in for one outcome only, since dropping blank rows would bias the fit."""
    indicator = censoring_spec.arguments[name]
    if indicator.code is not None or len(np.unique(_read_indicator(censoring_spec, name, frame[~is_blank]))) < 2:
        remedy = "An empty cell may mean the other value. If so, fill it in with `fillna`; if not, drop those rows."
        _reject_rows(is_blank, censoring_spec, frame, f"{format_names(indicator.columns)} is empty", remedy)


def read_argument_values(censoring_spec: CensoringSpec, name: str, frame: pd.DataFrame, default: float) -> Array:
    """Return the values of the argument `name`, with `default` where it is absent or NaN."""
    values = (
        _evaluate_numbers(censoring_spec.arguments[name], frame)
        if name in censoring_spec.arguments
        else np.full(len(frame), np.nan)
    )
    return np.where(np.isnan(values), default, values)


def read_recorded_bounds(censoring_spec: CensoringSpec, frame: pd.DataFrame) -> RecordedBounds:
    """Return each row's censoring and truncation bounds as `frame` records them."""

    def read_argument(name: str, default: float) -> Array:
        return read_argument_values(censoring_spec, name, frame, default)

    limit, truncation_bounds = (
        read_argument("limit", np.nan),
        (read_argument("lower", -np.inf), read_argument("upper", np.inf)),
    )
    all_false = np.zeros(len(frame), dtype=bool)
    if censoring_spec.function_name == "interval":
        low, high = read_argument("low", -np.inf), read_argument("high", np.inf)
        _reject_rows(
            (low == np.inf) | (high == -np.inf),
            censoring_spec,
            frame,
            "an endpoint is infinite on the wrong side",
            "Correct it.",
        )
        return RecordedBounds(low, high, all_false, *truncation_bounds, limit)
    if censoring_spec.is_read_from_text and censoring_spec.response.code is None:
        y, is_left_censored, is_right_censored, is_strict = _parse_measurements(
            frame[censoring_spec.response.label], censoring_spec.response.label
        )
    else:
        y, is_left_censored, is_right_censored = (
            read_argument("y", np.nan),
            _read_indicator(censoring_spec, "left", frame),
            _read_indicator(censoring_spec, "right", frame),
        )
        is_right_censored, is_strict = (
            (~_read_indicator(censoring_spec, "event", frame), ~all_false)
            if censoring_spec.function_name == "Surv"
            else (is_right_censored, all_false)
        )
    _reject_rows(
        is_left_censored & is_right_censored,
        censoring_spec,
        frame,
        "the value is censored on both sides",
        "Use interval(low, high) for that.",
    )
    y = np.where(np.isnan(y) & (is_left_censored | is_right_censored), limit, y)
    call = (
        f"{censoring_spec.text.removesuffix(')')}, limit=column)"
        if "limit" not in censoring_spec.arguments
        else "the limit's column"
    )
    remedy = f'Write the limit in the value, as in "<0.5", or give it in {call}.'
    _reject_rows(
        np.isnan(y) & (is_left_censored | is_right_censored),
        censoring_spec,
        frame,
        "a non-detect or another censored value has no limit",
        remedy,
    )
    _reject_rows(
        ~np.isfinite(y),
        censoring_spec,
        frame,
        "the value is infinite or undefined",
        "Give the value, or the bound at which it is censored.",
    )
    # The call determines whether `limit` is a lower or an upper limit. If it does not, the censored rows do.
    is_left_only, is_right_only = (
        set(censoring_spec.censoring_kinds) & {"above", "below"} == {side} for side in ("below", "above")
    )
    is_lower_limit, is_upper_limit = (
        is_left_only or (is_left_censored.any() and not is_right_censored.any()),
        is_right_only or (is_right_censored.any() and not is_left_censored.any()),
    )
    is_beyond_limit = np.isfinite(limit) & (
        ((y < limit) & (is_lower_limit | is_left_censored)) | ((y > limit) & (is_upper_limit | is_right_censored))
    )
    _reject_rows(
        is_beyond_limit,
        censoring_spec,
        frame,
        "the value lies beyond the censoring limit",
        "Correct one of them, or leave the limit NaN.",
    )
    return RecordedBounds(
        np.where(is_left_censored, -np.inf, y),
        np.where(is_right_censored, np.inf, y),
        is_strict & (is_left_censored | is_right_censored),
        *truncation_bounds,
        limit,
    )


def _reject_rows(
    is_invalid: Array, censoring_spec: CensoringSpec, frame: pd.DataFrame, cause: str, remedy: str
) -> None:
    if is_invalid.any():
        raise DataError(f"In {censoring_spec.text}, {cause} in {format_row_labels(frame.index, is_invalid)}. {remedy}")


def _evaluate_numbers(expression: Expression, frame: pd.DataFrame) -> Array:
    """Return `expression` as floats, which may be infinite, with NaN only where an input is missing."""
    if expression.code is None:
        return convert_to_floats(frame[expression.label], expression.label, allow_infinite=True)
    inputs = fit_column_reader([expression], frame).read_inputs(frame)
    values = convert_to_vector(
        expression,
        evaluate_expression(expression, inputs, create_states(expression), frame.index, require_finite=False),
    )
    is_undefined = np.isnan(values) & ~frame[list(expression.columns)].isna().to_numpy().any(1)
    if is_undefined.any():
        raise DataError(
            f"{expression.label!r} is undefined in {format_row_labels(frame.index, is_undefined)}. Correct those rows."
        )
    return values


def _read_indicator(censoring_spec: CensoringSpec, name: str, frame: pd.DataFrame) -> Array:
    """Return the argument `name` as booleans, all false if it is absent."""
    if (indicator := censoring_spec.arguments.get(name)) is None or frame.empty:
        return np.zeros(len(frame), dtype=bool)
    values = frame[indicator.label] if indicator.code is None else pd.Series(_evaluate_numbers(indicator, frame))
    if infer_column_kind(values) in ("text", "category"):
        values = values.astype(object).map(lambda value: _BOOLEAN_STRINGS.get(str(value).lower(), value))
    if not values.isin([0, 1]).all():
        distinct_values = sorted(values.drop_duplicates().tolist(), key=str)
        label = quote_column_name(indicator.label) if indicator.code is None else f"({indicator.label})"
        example = f"{label} == {int(distinct_values[-1]) if distinct_values[-1] == 2 else distinct_values[-1]!r}"
        meaning = "the event happened" if name == "event" else "the value is censored"
        raise DataError(
            f"In {censoring_spec.text}, {indicator.label!r} must be True or 1 where {meaning}, and otherwise "
            f"False or 0, but it holds {format_names(distinct_values)}. The coding is ambiguous, "
            f"so write a comparison, as in {example}."
        )
    return values.to_numpy(dtype=bool)


def _parse_measurements(values: pd.Series, name: str) -> tuple[Array, ...]:
    """Return the number in each value, and masks of the left-censored, right-censored and strict ("<", ">") values."""
    if infer_column_kind(values) not in ("text", "category"):
        return convert_to_floats(values, name), *np.zeros((3, len(values)), dtype=bool)
    codes, distinct_values = pd.factorize(values)
    numbers, operators = np.full(len(distinct_values), np.nan), []
    for k, value in enumerate(distinct_values):
        text = normalize_text(str(value)).replace("−", "-").lower()
        if match := _MEASUREMENT_PATTERN.fullmatch(text):
            numbers[k] = float(match[2])
        elif not NONDETECT_PATTERN.fullmatch(text):
            raise DataError(
                f'Column {name!r} holds {value!r}, which is not a number or a bound like "<0.5" or ">1e5". '
                "Correct it, or replace a decimal comma or a thousands separator with the column's `str.replace`."
            )
        operators.append((match[1] or "") if match else "<")
    row_operators = np.array(operators)[codes]
    return (
        numbers[codes],
        np.isin(row_operators, ["<", "<=", "≤"]),
        np.isin(row_operators, [">", ">=", "≥"]),
        np.isin(row_operators, ["<", ">"]),
    )


def has_censored_text(values: pd.Series) -> bool:
    """Return whether `values` contains text for a censored value, such as "<0.5" or "ND"."""
    if infer_column_kind(values) not in ("text", "category"):
        return False
    texts = (normalize_text(value).lower() for value in values if isinstance(value, str))
    return any(text.startswith(tuple("<>≤≥")) or NONDETECT_PATTERN.fullmatch(text) for text in texts)


def convert_scipy_censored_data(data: Any, is_discrete: bool) -> pd.DataFrame | None:
    """Return the columns `low` and `high` of a `scipy.stats.CensoredData`, or None if `data` has another type."""
    stats = sys.modules.get("scipy.stats")  # slow to import, and already imported if `data` is a CensoredData
    if stats is None or not isinstance(data, stats.CensoredData):
        return None
    # SciPy has no public accessor for the values. Its lower endpoints are exclusive.
    exact, left_censored, right_censored, interval_censored = data._uncensored, data._left, data._right, data._interval
    lows = np.concatenate([np.full(len(left_censored), -np.inf), right_censored, interval_censored[:, 0]])
    highs = np.concatenate([exact, left_censored, np.full(len(right_censored), np.inf), interval_censored[:, 1]])
    return pd.DataFrame({"low": np.append(exact, np.floor(lows) + 1 if is_discrete else lows), "high": highs})
