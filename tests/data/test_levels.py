import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from pmmstan.data.design import build_design
from pmmstan.errors import DataError, PmmWarning
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")

COMPOSED, DECOMPOSED = "Qu\u00e9bec", "Que\u0301bec"
NORMALIZED_LABELS = ["North", "North", COMPOSED, COMPOSED, "Far East", "Far East", "North", "North"]
RAW_LABELS = ["North", "North ", COMPOSED, DECOMPOSED, " Far East", "Far\u00a0East", "\ufeffNorth\t", "Ｎｏｒｔｈ\0"]


def build_test_design(rhs, g):
    data = {"y": np.arange(len(g)), "x": np.arange(len(g)) ** 2, "g": g}
    return build_design(parse_formula(f"y ~ {rhs}"), data, response="numeric")


@pytest.mark.parametrize("rhs", ["I(g == '1')", "I(g != '1')", "isin(g, ['1'])", "g.isin(['1'])", "C(g == '1')"])
@pytest.mark.parametrize("new_values", [[1], [1.0], ["2", 1], pd.Categorical([1])])
def test_number_is_rejected_for_text_training_column(rhs, new_values):
    with pytest.raises(DataError, match=r"'g' has the level 1.*held text in training: '1', '2'"):
        build_test_design(rhs, ["1", "2", "2"]).build_rows({"g": new_values})


def test_unseen_level_is_allowed_in_comparison():
    assert build_test_design("I(g == '1')", ["1", "2", "2"]).build_rows({"g": ["1", "3"]}).X[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("comparison", "g", "message"),
    [
        ("g == '1'", [1, 2, 2], "holds numbers.*compares it with text"),
        ("isin(g, ['1'])", pd.Categorical([1, 2, 2]), "holds numbers"),
        ("g == 1", pd.Categorical(["1", "2", "2"]), "holds text.*compares it with a number"),
        ("isin(g, [1])", ["1", "2", "2"], "holds text"),
    ],
)
def test_comparison_with_mismatched_type_is_rejected(comparison, g, message):
    with pytest.raises(DataError, match=message):
        build_test_design(f"I(({comparison}) | (x > 1))", g)


@pytest.mark.parametrize("rhs", ["g", "0 + g", "g*x", "C(g, Sum)", "C(g, Treatment('__other__'))", "C(g, Helmert)"])
@pytest.mark.parametrize("levels", [["A", "B", "__other__"], ["__other__", "a", "b"], ["A", "__other__", "b"]])
def test_level_may_start_with_underscores(rhs, levels):
    g = levels * 3
    # "_other__" sorts to the same index as "__other__", and formulaic does not drop it.
    reference_data = pd.DataFrame({"g": [level.replace("__o", "_o") for level in g], "x": np.arange(9) ** 2})
    expected = formulaic.model_matrix(rhs.replace("__o", "_o"), reference_data)
    design = pickle.loads(pickle.dumps(build_test_design(rhs, g)))
    assert design.columns == tuple(name.replace("_o", "__o") for name in expected.columns)
    assert_array_equal(design.X, expected)
    assert_array_equal(design.build_rows(design.frame[2:3]).X, expected[2:3])


@pytest.mark.parametrize("rhs", ["g", "C(g, Sum)", "I(g == 'North')", f"isin(g, ['{COMPOSED}'])"])
@pytest.mark.parametrize("container", [list, np.array, pl.Series, lambda g: pd.Series(g, dtype=object), pd.Categorical])
def test_equivalent_labels_are_normalized_to_one_level(rhs, container):
    normalized_design, raw_design = (
        build_test_design(rhs, NORMALIZED_LABELS),
        build_test_design(rhs, container(RAW_LABELS)),
    )
    assert raw_design.columns == normalized_design.columns
    assert_array_equal(raw_design.X, normalized_design.X)
    assert_array_equal(normalized_design.build_rows({"g": container(RAW_LABELS)}).X, normalized_design.X)
    assert (
        list(raw_design.frame["g"])
        == list(normalized_design.build_rows({"g": container(RAW_LABELS)}).frame["g"])
        == NORMALIZED_LABELS
    )


@pytest.mark.parametrize("rhs", ["I(g == {!r})", "C(g, Treatment({!r}))", "g.isin([{!r}])"])
def test_string_literals_in_formula_are_normalized(rhs):
    assert_array_equal(
        build_test_design(rhs.format(DECOMPOSED + " "), RAW_LABELS).X,
        build_test_design(rhs.format(COMPOSED), NORMALIZED_LABELS).X,
    )


def test_merging_categories_preserves_order_and_input_data():
    g = pd.Categorical(["low ", "high", "low"], ["low", "low ", "high"], ordered=True)
    data = pd.DataFrame({"y": [1, 2, 3], "g": g}, index=[7, 7, 1])
    design = build_design(parse_formula("y ~ I(g > 'low')"), data, response="numeric")
    assert design.X[:, 1].tolist() == [0, 1, 0]
    assert list(data["g"]) == ["low ", "high", "low"]


def test_whitespace_is_stripped_from_binary_response():
    design = build_design(parse_formula("y ~ 1"), {"y": ["yes", "no", "yes "]}, response="binary")
    assert (design.y.tolist(), design.event) == ([1, 0, 1], "yes")


def test_whitespace_only_label_is_missing():
    with pytest.warns(PmmWarning, match="Dropped 1 of 4 rows"):
        design = build_test_design("g", ["a", " ", "b", "a"])
    assert design.columns == ("Intercept", "g[T.b]")
    assert design.build_rows({"g": [" ", "b"]}).is_missing.tolist() == [True, False]


@pytest.mark.parametrize("similar_label", ["north", "North."])
def test_levels_differing_in_case_or_trailing_period_are_distinct_and_warn(similar_label):
    for rhs, column_count in (("g", 3), ("I(g == 'North')", 2)):
        with pytest.warns(PmmWarning, match=f"'North', '{similar_label}'") as caught:
            assert len(build_test_design(rhs, ["North", similar_label, "South"]).columns) == column_count
        assert [warning.filename for warning in caught] == [__file__]
    assert len(build_test_design("C(g.str.lower().str.rstrip('.'))", ["North", similar_label, "South"]).columns) == 2
