import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pmmstan.data.design import build_design
from pmmstan.errors import DataError
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")


def build_test_design(text, data, response="binomial", **weights):
    return build_design(parse_formula(text), data, response=response, **weights)


@pytest.mark.parametrize("response", ["binary", "binomial"])
@pytest.mark.parametrize(
    ("values", "event"),
    [
        ([True, False, True], None),
        ([1.0, 0.0, 1.0], None),
        (pd.array([True, False, True], dtype="boolean"), None),
        (pd.array([1, 0, 1], dtype="Int64"), None),
        (pd.Categorical([1, 0, 1], categories=[1, 0]), None),
        (["yes", "no", "yes"], "yes"),
        (["Yes", "no", "Yes"], "Yes"),
        (pd.Categorical(["dead", "well", "dead"], categories=["well", "dead"]), "dead"),
        (pd.Categorical(["b", "a", "b"], categories=["a", "b", "unused"]), "b"),
    ],
)
def test_binary_values_are_encoded_as_events(values, event, response):
    design = build_test_design("y ~ 1", {"y": values}, response)
    assert (design.y.tolist(), design.event, design.trials) == ([1, 0, 1], event, None)


def test_event_may_be_an_expression_or_unobserved():
    assert build_test_design("I(y == 'b') ~ 1", {"y": list("abc")}).y.tolist() == [0, 1, 0]
    design = build_test_design("y ~ 1", {"y": pd.Categorical(["no", "no"], categories=["no", "yes"])})
    assert (design.y.tolist(), design.event) == ([0, 0], "yes")


def test_non_binary_numbers_are_unchanged():
    assert build_test_design("y ~ 1", {"y": [0.25, 2]}).y.tolist() == [0.25, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["no", "yes", "Yes"], "its values are 'no', 'Yes', 'yes'"),
        (["yes", "Yes"], "its values are 'Yes', 'yes'"),
        (["no", "no"], "its values are 'no'"),
        (["0,1", "0,5", "0,7"], "holds text, such as '0,1'"),
    ],
)
def test_ambiguous_event_level_is_rejected(values, message):
    with pytest.raises(DataError, match=message):
        build_test_design("y ~ 1", {"y": values})


def test_binomial_counts_match_expanded_rows():
    n, s = np.array([4, 1, 9, 2, 5, 3, 7]), np.array([1, 0, 9, 1, 2, 0, 3])
    data = pd.DataFrame({"s": s, "n": n, "x": np.arange(7.0)})
    design = build_test_design("s + I(n - s) ~ bs(x, df=4)", data)
    assert_allclose(design.y, s / n)
    assert_allclose(design.trials, n)
    assert design.response_name == "s + I(n - s)"
    expanded = build_test_design("y ~ bs(x, df=4)", {"y": np.zeros(n.sum()), "x": np.repeat(data["x"], n)})
    assert_allclose(np.repeat(design.X, n, axis=0), expanded.X)


def test_row_with_zero_trials_is_dropped():
    data = {"s": [1, 0, 0, 2], "f": [1, 0, 0, 0], "g": ["a", "rare", None, "b"]}
    design = build_test_design("s + f ~ g", data)
    assert (list(design.index), design.columns) == ([0, 3], ("Intercept", "g[T.b]"))


def test_counts_computed_from_proportions_are_integers():
    design = build_test_design("I(p * n) + I((1 - p) * n) ~ 1", {"p": [0.07], "n": [100]})
    assert (design.y.tolist(), design.trials.tolist()) == ([0.07], [100])


@pytest.mark.parametrize("failures", [-1, 2.5, -2])
def test_invalid_counts_are_rejected(failures):
    with pytest.raises(DataError, match=f"'f' has values such as {failures}.* row 1"):
        build_test_design("s + f ~ 1", {"s": [1, 1], "f": [1, failures]})


def test_trials_of_new_rows():
    design = build_test_design("s + f ~ x", {"s": [1, 2], "f": [3, 4], "x": [0, 1]})
    assert design.build_rows(None).trials.tolist() == [4, 6]
    assert design.build_rows({"x": [0, 1, 2], "s": [2, None, 0], "f": [8, 1, 0]}).trials.tolist() == [10, 1, 1]
    for unusable in ({}, {"s": [1]}, {"s": [None], "f": [None]}, {"s": ["?"], "f": ["?"]}):
        assert design.build_rows({"x": [0], **unusable}).trials is None
