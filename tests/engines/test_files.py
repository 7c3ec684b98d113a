import json

import numpy as np
import pandas as pd
import pytest

from pmmstan.engines.cmdstan.files import read_csv, write_draws, write_json
from pmmstan.errors import DataError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(6.0).reshape(2, 3).T, [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]),
        (np.empty((0, 3)), []),
        (np.empty((2, 0)), [[], []]),
        (np.array([True, False]), [1, 0]),
        (True, 1),
        (np.float32(0.1), float(np.float32(0.1))),
        (np.array([0.1 + 0.2, 5e-324], dtype=">f8"), [0.1 + 0.2, 5e-324]),
        ([1.0, -np.inf, np.nan], [1.0, "-Infinity", "NaN"]),
        (pd.Series([1, 2], dtype=object), [1, 2]),
        ({1: 2, 2: (3.5,)}, {"1": 2, "2": [3.5]}),
    ],
)
def test_values_are_written_exactly(tmp_path, value, expected):
    written = json.loads(write_json(tmp_path / "data.json", {"v": value}).read_text())
    assert repr(written["v"]) == repr(expected)


@pytest.mark.parametrize("value", ["1.5", None, [[1], [2, 3]]])
def test_non_numeric_value_error_names_variable(tmp_path, value):
    with pytest.raises(DataError, match="'prior_sd'"):
        write_json(tmp_path / "data.json", {"prior_sd": value})


def test_output_is_read_exactly(tmp_path):
    path = tmp_path / "output.csv"
    path.write_text("# settings\na,b,c\n0.30000000000000004,-inf,nan\n# adaptation\n1e+300,inf,-nan\n\n# time\n")
    names, table = read_csv(path)
    assert names == ["a", "b", "c"]
    np.testing.assert_array_equal(table, [[0.1 + 0.2, -np.inf, np.nan], [1e300, np.inf, np.nan]])


def test_matrix_draws_are_written_in_column_major_order(tmp_path):
    draws = {"m": np.array([[[[11, 12, 13], [21, 22, 23]]]]), "none": np.empty((1, 1, 0)), "s": np.array([[0.5]])}
    names, table = read_csv(write_draws(tmp_path / "draws.csv", draws))
    assert names == ["m.1.1", "m.2.1", "m.1.2", "m.2.2", "m.1.3", "m.2.3", "s"]
    assert table.tolist() == [[11, 21, 12, 22, 13, 23, 0.5]]
