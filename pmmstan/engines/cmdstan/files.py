"""The files that CmdStan reads and writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from pmmstan.engines.interface import flatten_variables
from pmmstan.engines.json_data import encode_json


def write_json(path: Path, values: Mapping[str, Any]) -> Path:
    path.write_bytes(encode_json(values))
    return path


def read_csv(path: Path) -> tuple[list[str], np.ndarray]:
    """Return the column names and the rows of a CmdStan output file."""
    header, *rows = (line for line in path.read_bytes().splitlines() if line and not line.startswith(b"#"))
    names = header.decode().split(",")
    # Parsed as JSON, which is exact and several times faster than NumPy's parser; inf and nan pass as text.
    text = b",".join(rows)
    if b"n" in text:
        text = text.replace(b"nan", b'"nan"').replace(b"inf", b'"inf"').replace(b'-"', b'"-')
    numbers = orjson.loads(b"[%b]" % text)
    return names, np.array(numbers, dtype=float).reshape(len(rows), len(names))


def write_draws(path: Path, draws: Mapping[str, np.ndarray]) -> Path:
    """Write `draws` of shape (chains, draws, *dims) in CmdStan's CSV format."""
    names, table = flatten_variables(draws)
    rows = orjson.dumps(np.ascontiguousarray(table), option=orjson.OPT_SERIALIZE_NUMPY)
    path.write_bytes(b"%b\n%b\n" % (",".join(names).encode(), rows[2:-2].replace(b"],[", b"\n")))
    return path
