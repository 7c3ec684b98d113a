"""A DataFrame as a JSON description and numeric arrays, preserving its index and dtypes exactly.

xarray and Table Schema each change or reject some dtypes, and Parquet would need pyarrow.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.errors import StorageError
from pmmstan.io import scalars
from pmmstan.numerics.arrays import Array

type Entry = dict[str, Any]

_MASKED_ARRAY_TYPES = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


class FrameWriter:
    """Encodes a DataFrame as a JSON entry, and adds the arrays that the entry references to `arrays`."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays

    def encode_frame(self, frame: pd.DataFrame) -> Entry:
        with _translate_errors("The data's index", "Fit to frame.reset_index(drop=True)"):
            index = self._encode_index(frame.index)
        columns = []
        for name, column in frame.items():
            with _translate_errors(f"Column {name!r}", "Convert it to numbers or text, and fit again"):
                columns.append(self._encode_values(column))
        return {"index": index, "names": self._encode_index(frame.columns), "columns": columns}

    def _store_array(self, array: Any) -> str:
        name = f"data/array_{len(self.arrays)}"
        self.arrays[name] = np.asarray(array)
        return name

    def _encode_index(self, index: pd.Index) -> Entry:
        names = list(map(scalars.encode_scalar, index.names))
        if isinstance(index, pd.RangeIndex):
            return {"names": names, "range": [index.start, index.stop, index.step]}
        if isinstance(index, pd.MultiIndex):
            levels, codes = list(map(self._encode_index, index.levels)), list(map(self._store_array, index.codes))
            return {"names": names, "levels": levels, "codes": codes}
        return {"names": names, "values": self._encode_values(index), "frequency": _get_frequency_name(index)}

    def _encode_values(self, values: pd.Series | pd.Index) -> Entry:
        dtype, array = values.dtype, values.array
        if isinstance(dtype, pd.CategoricalDtype):
            levels, codes = self._encode_index(dtype.categories), self._store_array(array.codes)
            return {"kind": "category", "levels": levels, "codes": codes, "ordered": bool(dtype.ordered)}
        if isinstance(dtype, pd.IntervalDtype):
            left, right = self._encode_values(array.left), self._encode_values(array.right)
            return {"kind": "interval", "left": left, "right": right, "closed": array.closed}
        if isinstance(dtype, pd.SparseDtype):
            dense = self._encode_values(pd.Series(array.to_dense(), dtype=dtype.subtype))
            return {"kind": "sparse", "dense": dense, "fill": scalars.encode_scalar(dtype.fill_value)}
        if isinstance(dtype, pd.ArrowDtype):
            return {"kind": "arrow", "stream": self._store_array(_write_arrow(array))}
        entry: Entry = {"dtype": str(dtype)}
        if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
            entry["storage"] = dtype.storage
        pd.api.types.pandas_dtype(str(dtype))  # fail now, and not on loading, if the dtype or its time zone has no name
        if isinstance(array, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray | pd.arrays.PeriodArray):
            return entry | {"kind": "ticks", "values": self._store_array(array.view("int64"))}
        if isinstance(array, _MASKED_ARRAY_TYPES):
            numbers = array.to_numpy(dtype.numpy_dtype, na_value=0)
            return entry | {
                "kind": "nullable",
                "values": self._store_array(numbers),
                "mask": self._store_array(array.isna()),
            }
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            is_netcdf_dtype = dtype.kind != "f" or dtype.itemsize in (4, 8)
            return entry | {
                "kind": "number",
                "values": self._store_array(np.asarray(array, dtype if is_netcdf_dtype else float)),
            }
        return entry | {"kind": "list", "items": list(map(scalars.encode_scalar, array.tolist()))}


def read_frame(entry: Entry, arrays: Mapping[str, Array]) -> pd.DataFrame:
    """Decode the DataFrame that `FrameWriter` encoded as `entry` and `arrays`."""
    frame = pd.DataFrame(dict(enumerate(_decode_values(column, arrays) for column in entry["columns"])))
    return frame.set_axis(_decode_index(entry["index"], arrays)).set_axis(_decode_index(entry["names"], arrays), axis=1)


def _decode_index(entry: Entry, arrays: Mapping[str, Array]) -> pd.Index:
    names = list(map(scalars.decode_scalar, entry["names"]))
    if "range" in entry:
        return pd.RangeIndex(*entry["range"], name=names[0])
    if "levels" in entry:
        levels = [_decode_index(level, arrays) for level in entry["levels"]]
        return pd.MultiIndex(levels, [arrays[name] for name in entry["codes"]], names=names)
    values = _decode_values(entry["values"], arrays)
    index = pd.Index(values, dtype=values.dtype, name=names[0], tupleize_cols=False)
    return type(index)(index, freq=entry["frequency"]) if entry["frequency"] else index


def _decode_values(entry: Entry, arrays: Mapping[str, Array]) -> pd.Series:
    match entry["kind"]:
        case "category":
            levels = _decode_index(entry["levels"], arrays)
            return pd.Series(pd.Categorical.from_codes(arrays[entry["codes"]], levels, entry["ordered"]))
        case "interval":
            left, right = _decode_values(entry["left"], arrays), _decode_values(entry["right"], arrays)
            return pd.Series(pd.arrays.IntervalArray.from_arrays(left, right, entry["closed"]))
        case "sparse":
            dense = _decode_values(entry["dense"], arrays)
            return dense.astype(pd.SparseDtype(dense.dtype, scalars.decode_scalar(entry["fill"])))
        case "arrow":
            return _read_arrow(arrays[entry["stream"]])
    dtype = pd.api.types.pandas_dtype(entry["dtype"])
    if "storage" in entry:
        with suppress(ImportError):  # without pyarrow, the default storage holds the same strings
            dtype = pd.StringDtype(entry["storage"])
    match entry["kind"]:
        case "ticks" if isinstance(dtype, pd.PeriodDtype):
            return pd.Series(pd.PeriodIndex.from_ordinals(arrays[entry["values"]], freq=dtype.freq))
        case "ticks" if isinstance(dtype, pd.DatetimeTZDtype):
            timestamps = pd.Series(arrays[entry["values"]].view(dtype.base))
            return timestamps.dt.tz_localize("UTC").dt.tz_convert(dtype.tz)
        case "ticks":
            return pd.Series(arrays[entry["values"]].view(dtype))
        case "nullable":
            return pd.Series(dtype.construct_array_type()(arrays[entry["values"]], arrays[entry["mask"]]))
        case "number":
            return pd.Series(arrays[entry["values"]], dtype=dtype)
    return pd.Series(list(map(scalars.decode_scalar, entry["items"])), dtype=dtype)


def _write_arrow(array: Any) -> Array:
    """Return `array` as an Arrow IPC stream, because pandas cannot parse the names of many Arrow types."""
    import pyarrow as pa

    table, sink = pa.table({"values": array.__arrow_array__()}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _read_arrow(stream: Array) -> pd.Series:
    import pyarrow as pa

    table = pa.ipc.open_stream(stream.tobytes()).read_all()
    table.validate(full=True)
    return pd.Series(pd.arrays.ArrowExtensionArray(table.column(0)))


def _get_frequency_name(index: pd.Index) -> str | None:
    """Return the frequency string of `index`, or None if it has none or the string omits details such as holidays."""
    if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) or index.freq is None:
        return None
    try:
        return index.freqstr if pd.tseries.frequencies.to_offset(index.freqstr) == index.freq else None
    except ValueError:
        return None


@contextmanager
def _translate_errors(subject: str, remedy: str) -> Iterator[None]:
    """Convert serialisation errors into a StorageError that names `subject` and `remedy`."""
    try:
        yield
    except (TypeError, NotImplementedError) as error:
        raise StorageError(
            f"{subject} cannot be saved: {error}. A saved fit holds numbers, text, categories, and dates "
            f"whose time zone has a name such as 'Europe/Paris'. {remedy}."
        ) from error
