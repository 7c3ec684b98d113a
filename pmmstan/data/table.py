"""Conversion of tables from any library to pandas frames, and of their columns to floats."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import narwhals as nw
import numpy as np
import pandas as pd

from pmmstan.data.interop import convert_foreign_column, needs_dtype_normalization, normalize_dtype
from pmmstan.data.text_errors import build_text_error, format_separator_advice
from pmmstan.errors import DataError, format_names
from pmmstan.formula.normalization import find_similar_name

ColumnKind = Literal["number", "bool", "text", "category", "other"]


def is_table(data: Any) -> bool:
    """Return whether `data` has named columns."""
    if isinstance(data, pd.DataFrame | Mapping):
        return True
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, list | tuple):
        return len(data) > 0 and (isinstance(data[0], Mapping) or hasattr(data[0], "_fields"))
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Return `data` as a pandas frame whose column names are strings. The argument is not modified."""
    if not is_table(data):
        raise DataError(
            f"The data is of type {type(data).__name__}, which has no named columns. Pass a pandas or Polars "
            "DataFrame, a dict of arrays or a list of records; for one row of a frame, use frame.iloc[[i]]."
        )
    try:
        frame = _convert_table(data)
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(
            f"The data cannot be read as a table ({error}). Give every column one value for each row."
        ) from error
    if not all(type(name) is str for name in frame.columns):
        frame.columns = [str(name) for name in frame.columns]
    for column_index, dtype in enumerate(frame.dtypes.tolist()):
        if needs_dtype_normalization(dtype):
            frame.isetitem(column_index, normalize_dtype(frame.iloc[:, column_index]).array)
    return frame


def _convert_table(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    if isinstance(data, np.ndarray):
        data = {name: data[name] for name in data.dtype.names or ()}
    if isinstance(data, Mapping):
        columns = {name: convert_column(values) for name, values in data.items()}
        is_single_row = bool(columns) and not any(map(pd.api.types.is_list_like, columns.values()))
        return pd.DataFrame([columns] if is_single_row else columns)
    if isinstance(data, list | tuple):
        return pd.DataFrame(list(data))
    narwhals_frame = nw.from_native(data)
    if isinstance(narwhals_frame, nw.LazyFrame):
        narwhals_frame = narwhals_frame.collect()
    return pd.DataFrame(
        {series.name: convert_foreign_column(series.to_native()) for series in narwhals_frame.iter_columns()}
    )


def convert_column(values: Any) -> Any:
    """Return one column's `values` in a form that pandas reads correctly."""
    if isinstance(values, np.ndarray):
        if isinstance(values, np.matrix):
            values = np.asarray(values)
        if values.ndim == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        if np.ma.is_masked(values) and values.dtype.kind in "iu" and values.ndim == 1:
            return pd.arrays.IntegerArray(np.ma.getdata(values), np.ma.getmaskarray(values))
        if np.ma.isMaskedArray(values):
            nan_compatible = values.astype(float if values.dtype.kind in "iuf" else object)
            return np.ma.filled(nan_compatible, np.nan) if np.ma.is_masked(values) else np.ma.getdata(values)
        return values
    return values if isinstance(values, pd.Series | list) else convert_foreign_column(values)


def require_columns(frame: pd.DataFrame, names: Iterable[str]) -> None:
    """Raise a `DataError` unless each of `names` identifies exactly one column."""
    for name in names:
        if name not in frame.columns:
            available_columns = (
                f"Its columns are {format_names(frame.columns)}" if len(frame.columns) else "It has no columns"
            )
            raise DataError(
                f"The data has no column {name!r}. {available_columns}.{_format_column_advice(frame, name)}"
            )
        if not frame.columns.is_unique and list(frame.columns).count(name) > 1:
            raise DataError(f"The data has several columns named {name!r}. Rename or drop all but one.")


def _format_column_advice(frame: pd.DataFrame, name: str) -> str:
    if (similar_name := find_similar_name(name, frame.columns)) is None:
        return format_separator_advice(frame.columns, name)
    # ASCII escapes reveal invisible differences between the names.
    return f" Did you mean {similar_name!r}? Use that name, or data.rename(columns={{{similar_name!a}: {name!a}}})."


def infer_column_kind(values: pd.Series) -> ColumnKind:
    """Return the kind of a column, from its dtype or, if that is ambiguous, from its values."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if dtype.kind in "iufb":
        return "bool" if dtype.kind == "b" else "number"
    if dtype.kind in "mMc":
        return "other"
    if isinstance(dtype, pd.StringDtype) and values.notna().any():
        return "text"
    types = set(map(type, values.dropna().to_numpy(dtype=object)))
    if any(issubclass(value_type, str) for value_type in types):
        return "text"
    if types and types <= {bool, np.bool_}:
        return "bool"
    return "number" if all(issubclass(value_type, Real | Decimal | np.bool_) for value_type in types) else "other"


def read_numeric_column(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Return the column `name` as a new float array, with NaN for missing values."""
    require_columns(frame, [name])
    return convert_to_floats(frame[name], name)


def convert_to_floats(values: pd.Series, name: str, *, allow_infinite: bool = False) -> np.ndarray:
    """Return `values` as a new float array, with NaN for missing values. Errors refer to the column `name`."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    kind = infer_column_kind(values)
    if kind == "text":
        raise build_text_error(name, values.dropna())
    if kind == "other":
        example = next(iter(values.dropna()), values.dtype)
        raise DataError(
            f"Column {name!r} holds values such as {example!r}, which are not real numbers. "
            "Convert it first: a date, for example, to the days since a start."
        )
    if isinstance(values.dtype, np.dtype) and values.dtype.kind != "O":
        floats = np.array(values.to_numpy(), dtype=float)
    else:
        is_present = values.notna().to_numpy()
        floats = np.full(len(values), np.nan)
        floats[is_present] = values[is_present].to_numpy(dtype=float)
    is_infinite = np.isinf(floats)
    if is_infinite.any() and not allow_infinite:
        raise DataError(
            f"Column {name!r} is infinite in {format_row_labels(values.index, is_infinite)}, and values must be "
            "finite. Correct them, or mark them as missing with NaN."
        )
    return floats


def format_row_labels(index: pd.Index, mask: np.ndarray, max_count: int = 5) -> str:
    """Name the rows where `mask` is true: "row 3", or "rows 0, 1, 2, 3, 4 and 7 more"."""
    row_indices = np.flatnonzero(mask)
    labels = ", ".join(
        repr(label) if isinstance(label, str) else str(label) for label in index[row_indices[:max_count]]
    )
    suffix = f" and {len(row_indices) - max_count:,} more" if len(row_indices) > max_count else ""
    return f"{'row' if len(row_indices) == 1 else 'rows'} {labels}{suffix}"
