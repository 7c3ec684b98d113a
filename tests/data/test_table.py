from collections import namedtuple
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from pmmstan.data.table import convert_to_frame, format_row_labels, read_numeric_column
from pmmstan.errors import DataError

Row = namedtuple("Row", "x g")
TABLES = {
    "pandas": pd.DataFrame({"x": [1, 2], "g": ["a", "b"]}),
    "dict": {"x": np.array([1, 2]), "g": ("a", "b")},
    "column vectors": {"x": np.array([[1], [2]]), "g": np.array(["a", "b"])},
    "big-endian": {"x": np.array([1, 2], dtype=">f8"), "g": ["a", "b"]},
    "dict of Polars series": {"x": pl.Series([1, 2]), "g": pl.Series(["a", "b"])},
    "Polars": pl.DataFrame({"x": [1, 2], "g": ["a", "b"]}),
    "lazy Polars": pl.LazyFrame({"x": [1, 2], "g": ["a", "b"]}),
    "records": [{"x": 1, "g": "a"}, {"x": 2, "g": "b"}],
    "named tuples": [Row(1, "a"), Row(2, "b")],
    "structured": np.array([(1, "a"), (2, "b")], dtype=[("x", "i4"), ("g", "U1")]),
}


@pytest.mark.parametrize("table_format", TABLES)
def test_all_table_formats_convert_to_same_frame(table_format):
    assert convert_to_frame(TABLES[table_format]).to_dict("list") == {"x": [1, 2], "g": ["a", "b"]}


def test_a_dict_of_scalars_is_one_row():
    assert convert_to_frame({"x": 31, "g": "a"}).to_dict("list") == {"x": [31], "g": ["a"]}


def test_index_is_preserved_and_input_frame_is_not_mutated():
    data = pd.DataFrame([[1], [2]], index=["a", "a"])
    frame = convert_to_frame(data)
    assert (list(frame.index), list(frame.columns), list(data.columns)) == (["a", "a"], ["0"], [0])


def test_polars_nulls_and_enums():
    data = pl.DataFrame(
        {
            "count": [1, None],
            "flag": [True, None],
            "price": [Decimal("1.0"), None],
            "size": pl.Series(["small", None], dtype=pl.Enum(["small", "large"])),
        }
    )
    frame = convert_to_frame(data)
    for name in ("count", "flag", "price"):
        assert_array_equal(read_numeric_column(frame, name), [1, np.nan])
    assert list(frame["size"].cat.categories) == ["small", "large"]


@pytest.mark.parametrize("data", [None, 3, "data.csv", [1, 2], np.eye(2), pd.Series([1]), pl.Series([1])])
def test_input_without_named_columns_is_rejected(data):
    with pytest.raises(DataError, match="no named columns"):
        convert_to_frame(data)


def test_ragged_columns_are_rejected():
    with pytest.raises(DataError, match="one value for each row"):
        convert_to_frame({"x": [1, 2], "y": [1]})


@pytest.mark.parametrize(
    "values",
    [
        [1.0, 0.0, np.nan],
        [True, False, None],
        [Decimal(1), Decimal(0), Decimal("NaN")],
        pd.array([1, 0, None], dtype="Int64"),
        pd.array([1, 0, None], dtype="Float32"),
        pd.array([True, False, None], dtype="boolean"),
        pd.Series([1, 0.0, pd.NA], dtype=object),
        pd.Categorical([1, 0, None]),
        np.ma.array([1, 0, 99], mask=[False, False, True]),
    ],
)
def test_numbers_of_any_dtype(values):
    assert_array_equal(read_numeric_column(convert_to_frame({"x": values}), "x"), [1, 0, np.nan])


def test_numeric_column_is_a_copy():
    frame = pd.DataFrame({"x": [1.0]})
    read_numeric_column(frame, "x")[0] = 2
    assert frame["x"][0] == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2", "1,5"], "'x' holds text, such as '1,5'"),
        (["2", "3"], "'x' holds text, such as '2'"),
        ([2.0, "<0.5"], "'x' holds '<0.5'.*Only a response can be censored"),
        ([1, -np.inf], "'x' is infinite in row 1"),
        ([date(2020, 1, 1)], "not real numbers"),
        (pd.to_datetime(["2020-01-01"]), "not real numbers"),
        ([1j], "not real numbers"),
    ],
)
def test_non_numeric_value_is_reported(values, message):
    with pytest.raises(DataError, match=message):
        read_numeric_column(pd.DataFrame({"x": values}), "x")


def test_missing_and_duplicate_columns_are_rejected():
    frame = pd.DataFrame([[1, 2, 3]], columns=["age", "dose", "dose"])
    with pytest.raises(DataError, match=r"no column 'Age'.*'age', 'dose'"):
        read_numeric_column(frame, "Age")
    with pytest.raises(DataError, match="several columns named 'dose'"):
        read_numeric_column(frame, "dose")
    assert read_numeric_column(frame, "age") == 1


def test_row_labels():
    assert format_row_labels(pd.Index(["a", "b"]), np.array([False, True])) == "row 'b'"
    assert format_row_labels(pd.Index(np.arange(10, 22)), np.ones(12, bool)) == "rows 10, 11, 12, 13, 14 and 7 more"
