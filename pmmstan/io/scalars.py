"""JSON encoding of the Python objects that a column or an index may contain."""

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

# Maps each tag to (type, encoder, decoder). A subclass comes before its parent.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "float": (float, repr, float),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "timestamp": (pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "datetime": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "timedelta": (dt.timedelta, lambda span: pd.Timedelta(span).isoformat(), pd.Timedelta),
    "period": (pd.Period, lambda period: [str(period), period.freqstr], lambda parts: pd.Period(*parts)),
    "interval": (
        pd.Interval,
        lambda interval: [encode_scalar(interval.left), encode_scalar(interval.right), interval.closed],
        lambda parts: pd.Interval(*map(decode_scalar, parts)),
    ),
    "tuple": (tuple, lambda items: list(map(encode_scalar, items)), lambda items: tuple(map(decode_scalar, items))),
}


def encode_scalar(value: Any) -> Any:
    """Return `value` in a JSON-compatible form. Raise TypeError if its type is unsupported."""
    if isinstance(value, np.generic):
        value = pd.Index([value])[0] if value.dtype.kind in "mM" else value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for tag, (value_type, encoder, _) in _CODECS.items():
        if isinstance(value, value_type):
            return {tag: encoder(value)}
    raise TypeError(f"it holds {value!r:.80}, of type {type(value).__name__}")


def decode_scalar(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((tag, content),) = entry.items()
    return _CODECS[tag][2](content)
