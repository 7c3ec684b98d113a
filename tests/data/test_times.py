import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from pmmstan.data.design import build_design
from pmmstan.errors import DataError
from pmmstan.formula.parser import parse_formula

pytestmark = pytest.mark.filterwarnings("error")

DAYS = np.random.default_rng(0).integers(1, 400, 30) / 4
DURATIONS = pd.Series((DAYS * 86_400).astype("timedelta64[s]"))
DATES = (DURATIONS + pd.Timestamp("1970-01-01")).astype("datetime64[s]")
TERMS = ["scale(t)", "center(t)", "standardize(t)", "poly(t, 2)", "bs(t, df=4)", "cr(t, df=3, constraints='center')"]


def build_test_design(rhs, t):
    return build_design(parse_formula(f"y ~ {rhs}"), {"y": np.arange(len(t)), "t": t}, response="numeric")


def iterate_representations(times):
    yield from (times.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns"))
    yield times.astype(object)
    yield times.convert_dtypes(dtype_backend="pyarrow")
    yield pl.Series(times.dt.as_unit("ms").to_numpy())


@pytest.mark.parametrize("rhs", TERMS)
@pytest.mark.parametrize("times", [DURATIONS, DATES], ids=["durations", "dates"])
def test_time_is_converted_to_days_from_any_unit(rhs, times):
    expected, design_in_seconds = build_test_design(rhs, DAYS).X, build_test_design(rhs, times)
    for representation in iterate_representations(times):
        assert_allclose(build_test_design(rhs, representation).X, expected, atol=1e-9)
        assert_allclose(design_in_seconds.build_rows({"t": representation}).X, expected, atol=1e-9)


def test_a_finer_unit_is_not_rounded():
    design = build_test_design("center(t)", pd.to_timedelta([1, 3], unit="s").as_unit("s"))
    assert_allclose(design.build_rows({"t": pd.to_timedelta([2500], unit="ms")}).X[0, 1] * 86_400, 0.5)


def test_integer_cast_uses_training_time_unit():
    design = build_test_design("I(t.astype('int64'))", DURATIONS)
    assert_allclose(design.build_rows({"t": DURATIONS.dt.as_unit("ns")}).X[:, 1], DAYS * 86_400)


def test_new_rows_are_converted_to_training_time_zone():
    paris_dates = DATES.dt.tz_localize("Europe/Paris")
    design = build_test_design("I(t.dt.hour)", paris_dates)
    assert_allclose(design.build_rows({"t": paris_dates.dt.tz_convert("Asia/Tokyo")}).X[:, 1], DAYS % 1 * 24)


@pytest.mark.parametrize(
    ("training_values", "new_values", "message"),
    [
        (DURATIONS, [3.0], "held durations in training, but now holds 3.0.*to_timedelta"),
        (DURATIONS, DATES, "held durations"),
        (DURATIONS.astype(object), DATES.astype(object), "held durations"),
        (DATES, DATES.dt.tz_localize("UTC"), "held dates with no time zone"),
        (DATES.dt.tz_localize("UTC"), DATES, "held dates with a time zone"),
    ],
)
def test_new_rows_of_another_temporal_type_are_rejected(training_values, new_values, message):
    with pytest.raises(DataError, match=message):
        build_test_design("scale(t)", training_values).build_rows({"t": new_values})
