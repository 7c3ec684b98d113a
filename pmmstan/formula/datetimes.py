"""Conversion of dates and durations, so that results do not depend on their unit or time zone."""

from typing import Any

import numpy as np
import pandas as pd

from pmmstan.errors import DataError

_DAY = np.timedelta64(1, "D")


def convert_to_times(values: pd.Series) -> pd.Series | None:
    """Return dates or durations in native pandas dtypes, or None if `values` has another type."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(np.asarray(values))
    if values.dtype.kind in "mM":
        is_arrow = isinstance(values.dtype, pd.ArrowDtype)
        return values.array.__arrow_array__().to_pandas(date_as_object=False) if is_arrow else values
    match pd.api.types.infer_dtype(values):
        case "timedelta":
            return pd.to_timedelta(values)
        case "date" | "datetime":
            # A pandas column has one time zone, whereas datetime objects may have different ones.
            return pd.to_datetime(values, utc=getattr(values.iloc[0], "tzinfo", None) is not None)
    return None


def align_times(values: pd.Series, dtype: Any, name: str) -> pd.Series:
    """Convert `values` to the time zone of the training `dtype`, and to its unit unless that would round them."""
    times = convert_to_times(values)
    if times is None or _describe_time_dtype(times.dtype) != _describe_time_dtype(dtype):
        converter_name = "to_timedelta" if dtype.kind == "m" else "to_datetime"
        raise DataError(
            f"Column {name!r} held {_describe_time_dtype(dtype)} in training, but now holds "
            f"{values.iloc[:1].tolist()[0]!r}. "
            f"Convert it with pandas.{converter_name}{', and .dt.tz_localize for the zone' * (dtype.kind == 'M')}."
        )
    if isinstance(dtype, pd.DatetimeTZDtype):
        times = times.dt.tz_convert(dtype.tz)
    try:
        return pd.Series(times.array.as_unit(np.datetime_data(dtype.base)[0], round_ok=False))
    except ValueError:
        return times


def _describe_time_dtype(dtype: Any) -> str:
    if dtype.kind == "m":
        return "durations"
    return "dates with a time zone" if isinstance(dtype, pd.DatetimeTZDtype) else "dates with no time zone"


def convert_times_to_floats(times: pd.Series, state: dict[str, Any], use_native_unit: bool) -> np.ndarray:
    """Return durations, or the time since 1970 in UTC, in days.

    If `use_native_unit`, the unit is instead the resolution of the first `times`, which `state` stores.
    """
    instants = times.to_numpy(dtype=times.dtype.base)
    durations = instants - np.datetime64(0, "s") if instants.dtype.kind == "M" else instants
    native_unit = np.ones((), durations.dtype)
    unit = state.setdefault("time_unit", native_unit if use_native_unit else _DAY)
    return np.where(np.isnat(durations), np.nan, durations.astype(float) / (unit / native_unit))
