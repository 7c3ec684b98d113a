import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from pmmstan.data.design import build_design
from pmmstan.data.observations import build_observations
from pmmstan.errors import PmmWarning
from pmmstan.formula.parser import parse_formula

LARGE_INTEGER = 2**60
DATA = pd.DataFrame(
    {
        "y": np.arange(6.0),
        "t": pd.date_range("2024-03-30 22:00", periods=6, freq="5h", tz="America/New_York"),
        "size": pd.Categorical(["mid", "small", "large"] * 2, ["small", "mid", "large"], ordered=True),
        "dose": pd.Categorical([10, 1, 5] * 2),
        "id": pd.array([LARGE_INTEGER, LARGE_INTEGER + 1, None, 2, LARGE_INTEGER, 2], "Int64"),
    }
)
TABLE = pa.Table.from_pandas(DATA).replace_schema_metadata()
TABLE_FORMATS = {
    "table": TABLE,
    "chunks": pa.concat_tables([TABLE[:2], TABLE[2:]]),
    "arrays": {name: TABLE[name].combine_chunks() for name in TABLE.column_names},
    "pandas on Arrow": TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.from_arrow(TABLE.drop_columns(["dose", "size"])).with_columns(
        size=pl.Series(list(DATA["size"]), dtype=pl.Enum(["small", "mid", "large"])),
        dose=pl.Series(list(map(str, DATA["dose"])), dtype=pl.Enum(["1", "5", "10"])),
    ),
}


def build_test_design(text, data, response="numeric"):
    return build_design(parse_formula(text), data, response=response)


@pytest.mark.filterwarnings("ignore:Dropped 1 of 6")
@pytest.mark.parametrize("table_format", TABLE_FORMATS)
@pytest.mark.parametrize("rhs", ["I(t.dt.hour)", "size", "I(size > 'small')", "dose", "C(id)"])
def test_design_matches_pandas_input(rhs, table_format):
    expected, design = (
        build_test_design(f"y ~ {rhs}", DATA),
        build_test_design(f"y ~ {rhs}", TABLE_FORMATS[table_format]),
    )
    assert design.columns == expected.columns
    assert_array_equal(design.X, expected.X)
    assert_array_equal(design.build_rows(TABLE_FORMATS[table_format]).X, expected.build_rows(DATA).X)


def test_masked_integers_are_not_cast_to_float():
    ids = np.ma.array([LARGE_INTEGER, LARGE_INTEGER + 1, 0], mask=[False, False, True])
    with pytest.warns(PmmWarning):
        assert build_test_design("y ~ C(id)", {"y": [1, 2, 3], "id": ids}).columns[1] == f"C(id)[T.{LARGE_INTEGER + 1}]"


def test_arrow_dictionary_may_contain_null():
    ids = pa.array([LARGE_INTEGER, None, LARGE_INTEGER + 1]).dictionary_encode(null_encoding="encode")
    with pytest.warns(PmmWarning):
        assert (
            build_test_design("y ~ id", pa.table({"y": [1, 2, 3], "id": ids})).columns[1]
            == f"id[T.{LARGE_INTEGER + 1}]"
        )


def test_event_level_is_independent_of_occurrence_order():
    table = pa.table({"y": pa.array(["yes", "no"]).dictionary_encode()})
    assert build_test_design("y ~ 1", table, "binary").event == "yes"


@pytest.mark.parametrize(
    "x",
    [
        pd.arrays.FloatingArray(np.array([1, np.nan, 3, 4]), np.zeros(4, bool)),
        pd.arrays.FloatingArray(np.array([1, np.nan, 3, 4], "float32"), np.zeros(4, bool)),
        pd.arrays.ArrowExtensionArray(pa.array([1, np.nan, 3, 4])),
    ],
    ids=lambda x: str(x.dtype),
)
def test_nan_is_missing_in_nullable_dtype(x):
    data = pd.DataFrame({"y": [1, 2, 4, 3], "x": x})
    with pytest.warns(PmmWarning, match="Dropped 1 of 4"):
        design = build_test_design("y ~ x", data)
    assert (design.X[:, 1].tolist(), design.frame["x"].dtype) == ([1, 3, 4], x.dtype)
    assert design.build_rows(data).is_missing.tolist() == [False, True, False, False]
    for values in (x, data["x"]):
        with pytest.warns(PmmWarning, match="Dropped 1 of 4"):
            assert build_observations(values, response=None).y.tolist() == [1, 3, 4]
    assert not data["x"].isna().any()
