import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from pmmstan.data.observations import build_observations
from pmmstan.errors import DataError, PmmWarning

pytestmark = pytest.mark.filterwarnings("error")


def build_and_check_observations(data, response=None, **options):
    """Build observations from `data`, and assert that rebuilding and pickling preserve them."""
    observations = build_observations(data, response=response, **options)
    rebuilt = build_observations(observations.frame, response=observations.response_name, **options)
    for other in (rebuilt, pickle.loads(pickle.dumps(observations))):
        pd.testing.assert_frame_equal(observations.frame, other.frame)
        assert_array_equal(observations.y, other.y)
        assert (observations.response_columns, observations.event) == (other.response_columns, other.event)
    return observations


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ([1, 2, 3], "y"),
        ((1.0, 2, 3), "y"),
        (range(1, 4), "y"),
        (np.array([1, 2, 3]), "y"),
        (np.ma.array([1, 2, 3]), "y"),
        (np.array([[1], [2], [3]]), "y"),
        ([[1], [2], [3]], "y"),
        (pd.array([1, 2, 3], dtype="Int64"), "y"),
        (pd.Index([1, 2, 3], name="loss"), "loss"),
        (pd.Series([1, 2, 3], name="loss", index=list("aab")), "loss"),
        (pl.Series("loss", [1, 2, 3]), "loss"),
        (pl.Series([1, 2, 3]), "y"),
        ({"loss": [1, 2, 3]}, "loss"),
        (pl.DataFrame({"x": [0, 0, 0], "y": [1, 2, 3]}), "y"),
    ],
)
def test_values_are_read_from_any_container(data, name):
    observations = build_and_check_observations(data)
    assert (observations.y.tolist(), observations.y.dtype, observations.freq_weights.tolist()) == (
        [1, 2, 3],
        float,
        [1, 1, 1],
    )
    assert (observations.response_name, list(observations.frame.columns)) == (name, [name])


@pytest.mark.parametrize(
    "data", [[1, None, 3], np.ma.array([1, 99, 3], mask=[0, 1, 0]), pl.Series([1, None, 3]), (1, np.nan, 3)]
)
def test_missing_values_are_dropped(data):
    with pytest.warns(PmmWarning, match="Dropped 1 of 3 rows"):
        observations = build_and_check_observations(data)
    assert (observations.y.tolist(), list(observations.index)) == ([1, 3], [0, 2])


@pytest.mark.parametrize(
    "data",
    [np.array([[1, 2], [3, 4]]), [(1, 2), (3, 4)], {"x": [1, 3], "y": [2, 4]}, {"b": [1, 3], "a": [2, 4]}],
)
def test_multivariate_observations(data):
    assert build_and_check_observations(data, response_dimension=2).y.tolist() == [[1, 2], [3, 4]]


def test_binary_labels_are_encoded_as_events():
    observations = build_and_check_observations(["yes", "no", "yes"], is_binary=True)
    assert (observations.y.tolist(), observations.event) == ([1, 0, 1], "yes")


def test_covariates_and_weights():
    data = pd.DataFrame({"dose (mg)": [5, 6, 7], "rate": [1, np.nan, 3], "w": [2, 0, 1]}, index=list("abc"))
    observations = build_and_check_observations(data, covariates={"x": "dose (mg)"}, freq_weights="w")
    assert (observations.response_name, list(observations.index), observations.weight_columns) == (
        "rate",
        ["a", "c"],
        ("w", None),
    )
    assert (observations.covariates["x"].tolist(), observations.freq_weights.tolist()) == ([5, 7], [2, 1])
    assert observations.build_rows(None).covariates["x"].tolist() == [5, 7]
    rows = observations.build_rows(pd.DataFrame({"dose (mg)": [None, 9]}, index=[4, 4]))
    assert (list(rows.index), rows.is_missing.tolist()) == ([4, 4], [True, False])
    assert rows.covariates["x"].tolist() == [5, 9]
    assert observations.build_rows({"dose (mg)": []}).covariates["x"].shape == (0,)
    with pytest.raises(DataError, match=r"no column 'dose \(mg\)'"):
        observations.build_rows({"x": [1]})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no rows"),
        ([], {"response_dimension": 2}, "no rows"),
        ([None], {}, "No rows are left"),
        ([1, np.inf], {}, "infinite in row 1"),
        ([1, "<0.5"], {}, "'<0.5'.*censored"),
        (["1,5"], {}, "text, such as '1,5'"),
        ([[1, 2], [3]], {}, "not real numbers"),
        (3.0, {}, "not a sequence"),
        ("123", {}, "not a sequence"),
        ({1, 2}, {}, "not a sequence"),
        (np.ones((3, 2)), {}, r"shape \(3, 2\).*\(n,\)"),
        ([1, 2], {"response_dimension": 2}, r"shape \(2,\).*\(n, 2\)"),
        ({"a": [1], "b": [2]}, {}, "columns 'a', 'b'"),
        ({"a": [1], "b": [2]}, {"response": "c"}, "no column 'c'.*'a', 'b'"),
        ({"a": [1], "b": [2]}, {"response": "a", "response_dimension": 2}, "needs 2 values"),
        ([1, 2], {"covariates": {"x": "x"}}, "no column 'x'"),
        ({"y": [1], "w": [-1]}, {"freq_weights": "w"}, "negative"),
        (range(10**12), {}, "limit is 5,000,000"),
    ],
)
def test_invalid_data_is_rejected(data, options, message):
    with pytest.raises(DataError, match=message):
        build_and_check_observations(data, **options)
