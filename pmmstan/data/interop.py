"""Conversion of Polars and Arrow columns to their pandas equivalents."""

import sys
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd


def convert_foreign_column(values: Any) -> Any:
    """Convert a Polars or Arrow column to an array that pandas accepts. Other `values` are returned unchanged."""
    arrow = sys.modules.get("pyarrow")  # optional, and already imported if `values` is an Arrow array
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray):
        if arrow.types.is_dictionary(values.type):
            return _convert_arrow_dictionary(values)
        values = arrow.chunked_array([values]) if isinstance(values, arrow.Array) else values
    series = nw.from_native(values, pass_through=True, allow_series=True)
    if not isinstance(series, nw.Series):
        return values
    # Columns are converted one at a time, because converting an entire Polars frame needs pyarrow.
    dtype = series.dtype
    if dtype.is_integer() and series.null_count():
        # As floats, levels would be renamed and large identifiers merged.
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_integer() or dtype.is_float() or dtype.is_temporal():
        return series.to_numpy()
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(series.to_list(), categories=dtype.categories, ordered=True)
    if isinstance(dtype, nw.Categorical):
        return pd.Categorical(series.to_list())
    return pd.Series(series.to_list()).array


def needs_dtype_normalization(dtype: Any) -> bool:
    """Return whether a column of `dtype` can have categories or missing values that pandas does not recognise."""
    return isinstance(dtype, pd.ArrowDtype | pd.Float32Dtype | pd.Float64Dtype)


def normalize_dtype(values: pd.Series) -> pd.Series:
    """Convert an Arrow dictionary to a categorical, and NaN to NA where the dtype distinguishes them."""
    dtype = values.dtype
    if isinstance(dtype, pd.ArrowDtype) and sys.modules["pyarrow"].types.is_dictionary(dtype.pyarrow_dtype):
        return pd.Series(_convert_arrow_dictionary(values.array.__arrow_array__()), values.index, name=values.name)
    if needs_dtype_normalization(dtype) and dtype.kind == "f":
        is_missing = np.isnan(values.to_numpy(dtype=float, na_value=np.nan))
        return values.mask(is_missing, pd.NA) if is_missing.any() else values
    return values


def _convert_arrow_dictionary(dictionary: Any) -> pd.Categorical:
    # An unordered dictionary is in order of first occurrence, which must not determine the reference or event level.
    return dictionary.to_pandas().array if dictionary.type.ordered else pd.Categorical(dictionary.to_pylist())
