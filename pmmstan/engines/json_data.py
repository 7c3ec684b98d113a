"""Encoding of data in Stan's JSON format."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from pmmstan.errors import DataError


def encode_json(values: Mapping[str, Any]) -> bytes:
    """Encode named numbers and arrays at full precision. A nested mapping is a Stan tuple."""
    return orjson.dumps(_convert_to_serializable("", values), option=orjson.OPT_SERIALIZE_NUMPY)


def _convert_to_serializable(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_serializable(name or key, item) for key, item in value.items()}
    array = _convert_to_numeric_array(name, value)
    if array.ndim and array.size and np.isfinite(array).all():
        return array
    # orjson would write null for inf and NaN. Stan reads the quoted strings "Infinity" and "NaN".
    return orjson.Fragment(re.sub(r"-?Infinity|NaN", r'"\g<0>"', json.dumps(array.tolist())))


def _convert_to_numeric_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype.kind in "biuf":
            return np.asarray(array, np.float64 if array.dtype.kind == "f" else np.int64, order="C")
    except ValueError:  # ragged
        pass
    raise DataError(f"Stan's variable {name!r} must be a number or a rectangular array, not {value!r:.80}.")
