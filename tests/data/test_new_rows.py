import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pmmstan.data.design import build_design
from pmmstan.data.observations import build_observations
from pmmstan.errors import DataError, PmmWarning
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")

DATA = pd.DataFrame({"k": [22, 35, 61], "n": 200, "f": 5, "x": [0, 1, 2], "w": [3, 1, 2], "r": ["no", "yes", "no"]})
DATA["p"] = DATA["k"] / 200


def get_trials(lhs, new_data):
    trials = build_design(parse_formula(f"{lhs} ~ x"), DATA, response="binomial").build_rows({"x": 2} | new_data).trials
    return trials if trials is None else trials.tolist()


@pytest.mark.parametrize(
    "lhs",
    [
        "k + I(n - k)",
        "I(n - k) + k",
        "I(p * n) + I((1 - p) * n)",
        "I(round(p * n)) + I(n - round(p * n))",
        "I(n * (r == 'yes')) + I(n * (r == 'no'))",
    ],
)
def test_trials_are_computed_from_required_columns_only(lhs):
    assert get_trials(lhs, {"n": 200}) == [200]
    assert get_trials(lhs, {"n": [3, None, 10**9]}) == [3, 1, 10**9]
    assert get_trials(lhs, {"k": 5}) is None


def test_successes_may_be_missing_or_a_placeholder():
    assert get_trials("k + I(n - k)", {"n": 50, "k": [None, -1, "?", 999, 7]}) == [50] * 5


def test_constant_trials_are_read_from_formula():
    assert get_trials("k + I(300 - k)", {}) == [300]


def test_constant_training_column_is_still_required():
    assert get_trials("k + f", {"k": 4}) is None
    assert get_trials("k + f", {"k": 4, "f": -1}) is None


@pytest.fixture(params=["design", "observations"])
def weighted_data(request):
    if request.param == "design":
        return build_design(parse_formula("k ~ x"), DATA, response="numeric", freq_weights="w")
    return build_observations(DATA, response="k", covariates={"x": "x"}, freq_weights="w")


def test_frequency_weights_of_new_rows(weighted_data):
    assert weighted_data.build_rows().freq_weights.tolist() == [3, 1, 2]
    assert weighted_data.build_rows({"x": [1, 2]}).freq_weights.tolist() == [1, 1]
    rows = weighted_data.build_rows({"x": 1, "w": [2.5, 0, None]})
    assert_array_equal(rows.freq_weights, [2.5, 0, np.nan])
    assert not rows.is_missing.any() and not rows.is_inestimable.any()


@pytest.mark.parametrize(("weight", "message"), [(-1, "negative"), (np.inf, "infinite"), ("2", "text")])
def test_invalid_frequency_weights_of_new_rows_are_rejected(weighted_data, weight, message):
    with pytest.raises(DataError, match=f"'w'.* {message}"):
        weighted_data.build_rows({"x": 1, "w": weight})


def test_misspelled_optional_column_warns(weighted_data):
    with pytest.warns(PmmWarning, match="no column 'w', and their 'W' is not used"):
        weighted_data.build_rows({"x": 1, "W": 5})
    with pytest.warns(PmmWarning, match="no column 'n', and their 'n ' is not used"):
        get_trials("k + I(n - k)", {"n ": 5})
