"""Conversion of columns into expression inputs, identically for training rows and new rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.table import ColumnKind, convert_to_floats, format_row_labels, infer_column_kind
from pmmstan.data.text_errors import build_text_error, is_mostly_numeric
from pmmstan.errors import DataError, format_names
from pmmstan.formula.datetimes import align_times, convert_to_times
from pmmstan.formula.expression import ColumnUsage, Expression
from pmmstan.formula.quoting import quote_column_name

type Inputs = dict[tuple[str, ColumnUsage], pd.Series]


@dataclass(frozen=True)
class ColumnReader:
    """Reads columns with the kinds and dtypes that they had in training. The rows must have no missing values."""

    usages: tuple[tuple[str, ColumnUsage], ...]
    kinds: dict[str, ColumnKind]
    categorical_dtypes: dict[str, pd.CategoricalDtype]
    text_values: dict[str, list[object]]  # the distinct values
    time_dtypes: dict[str, tuple[Any, Any]]  # the original dtype and its native pandas equivalent

    def read_inputs(self, frame: pd.DataFrame) -> Inputs:
        return {(name, usage): self._read_column(frame[name], name, usage) for name, usage in self.usages}

    def _read_column(self, values: pd.Series, name: str, usage: ColumnUsage) -> pd.Series:
        kind = self.kinds[name]
        if kind in ("number", "bool"):
            floats = convert_to_floats(values, name)
            if kind == "bool" and np.isin(floats, (0, 1)).all():
                return pd.Series(floats.astype(bool))
            # Floats cannot overflow as integers do, but a level keeps its dtype so that its name is unchanged.
            return pd.Series(values.to_numpy() if usage == "label" else floats, copy=False)
        if kind == "category":
            dtype = self.categorical_dtypes[name]
            codes = compute_level_codes(values, list(dtype.categories), f"Column {name!r}", values.index)
            return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
        if kind == "text":
            if not isinstance(values.dtype, pd.StringDtype):
                self._require_text(values, name)
            return pd.Series(values.to_numpy(dtype=object), dtype=object)
        if name in self.time_dtypes:
            original_dtype, dtype = self.time_dtypes[name]
            aligned = align_times(values, dtype, name)
            values = values if values.dtype == original_dtype else aligned
        return values.reset_index(drop=True)

    def _require_text(self, values: pd.Series, name: str) -> None:
        """Reject a number in a column that held text in training, since 1 never equals '1'."""
        known_values = {value for value in self.text_values[name] if not isinstance(value, str)}
        for value in _find_distinct_text(values, name):
            if not isinstance(value, str) and value not in known_values:
                raise DataError(
                    f"Column {name!r} has the level {value!r} in "
                    f"{format_row_labels(values.index, values == value)}, but "
                    f"held text in training: {format_names(self.text_values[name])}. Pass it as text, spelt "
                    "as it was there; "
                    f"pandas.read_csv keeps it so with dtype={{{name!r}: str}}."
                )


def fit_column_reader(expressions: Iterable[Expression], frame: pd.DataFrame) -> ColumnReader:
    """Return a reader for the columns that `expressions` use, with their kinds in the training rows `frame`."""
    usages = tuple(dict.fromkeys(entry for expression in expressions for entry in expression.inputs))
    kinds = {name: infer_column_kind(frame[name]) for name, _ in usages}
    text_values = {name: _find_distinct_text(frame[name], name) for name, kind in kinds.items() if kind == "text"}
    categorical_dtypes = {name: frame[name].dtype for name, kind in kinds.items() if kind == "category"}
    for name, usage in usages:
        if name in text_values and usage in ("value", "number") and is_mostly_numeric(text_values[name]):
            raise build_text_error(
                name, text_values[name], f" If these are names of levels, write C({quote_column_name(name)})."
            )
        if usage in ("text", "number"):
            _validate_comparison(frame[name], kinds[name], usage)
    time_columns = {name: convert_to_times(frame[name]) for name, kind in kinds.items() if kind == "other"}
    time_dtypes = {
        name: (frame[name].dtype, values.dtype) for name, values in time_columns.items() if values is not None
    }
    return ColumnReader(usages, kinds, categorical_dtypes, text_values, time_dtypes)


def _validate_comparison(values: pd.Series, kind: ColumnKind, usage: ColumnUsage) -> None:
    """Reject a comparison of numbers with text, which is false in every row."""
    if kind == "category":
        kind = infer_column_kind(values.cat.categories.to_series())
    if usage == "text" and kind in ("number", "bool"):
        actual_kind, remedy = "numbers", "Take the quotes off the value"
    elif usage == "number" and kind == "text" and all(isinstance(value, str) for value in values.unique()):
        actual_kind, remedy = "text", "Put the value in quotes"
    else:
        return
    raise DataError(
        f"Column {values.name!r} holds {actual_kind}, such as {values.iloc[:1].tolist()[0]!r}, but the formula "
        f"compares it with {'text' if usage == 'text' else 'a number'}, which never matches. "
        f"{remedy} in the formula."
    )


def _find_distinct_text(values: pd.Series, name: str) -> list[object]:
    try:
        return pd.unique(values.to_numpy(dtype=object)).tolist()
    except TypeError as error:
        raise DataError(f"Column {name!r} mixes text with containers. Give each row one value.") from error


def find_observed_levels(values: pd.Series) -> list[object]:
    """Return the distinct `values`, in category order if they are categorical, or else sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.categories[np.unique(values.cat.codes)].tolist()
    levels = values.drop_duplicates().tolist()
    try:
        return sorted(levels)
    except TypeError:
        return sorted(levels, key=str)


def compute_level_codes(values: pd.Series, levels: list[object], source: str, index: pd.Index) -> np.ndarray:
    """Return the index of each value in `levels`. Equal values match regardless of dtype."""
    codes, uniques = pd.factorize(values)
    distinct_values = uniques.tolist()
    index_by_level = {level: i for i, level in enumerate(levels)}
    level_indices = np.array([index_by_level.get(value, -1) for value in distinct_values], dtype=int)[codes]
    if (level_indices < 0).any():
        unknown_levels = format_names(value for value in distinct_values if value not in index_by_level)
        raise DataError(
            f"{source} has the level {unknown_levels} in {format_row_labels(index, level_indices < 0)}, "
            "which is not among "
            f"the model's levels: {format_names(levels)}. Correct the value, or leave such rows out."
        )
    return level_indices
