"""Data in any type, scale or layout gives the same predictions as clean data, or an error that names the cause."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from oracles import assert_same, assert_within_mcse
from programs import PARETO_DATA, gamma, logistic, poisson, rayleigh

import pmmstan as pmm

FORMULA = "y ~ x + g"


def build_clean_data():
    generator = np.random.default_rng(1)
    frame = pd.DataFrame({"x": generator.normal(size=90), "g": generator.choice(["a", "b", "c"], 90)})
    return frame.assign(y=(generator.logistic(frame["x"]) > 0).astype(int), k=generator.integers(1, 4, 90))


@cache
def fit_clean_data():
    return logistic(FORMULA).fit(build_clean_data(), seed=1)


def fit_and_predict(frame, formula=FORMULA, rows=None, **options):
    return logistic(formula).fit(frame, seed=2, **options).predict(frame[:6] if rows is None else rows)


TRANSFORMS = {
    "bool": lambda f: f.assign(y=f["y"] == 1),
    "float": lambda f: f.astype({"y": float}),
    "nullable boolean": lambda f: f.astype({"y": "boolean"}),
    "nullable integer": lambda f: f.astype({"y": "Int64", "x": "Float64"}),
    "strings": lambda f: f.assign(y=f["y"].map({0: "no", 1: "yes"})),
    "times 1e12": lambda f: f.assign(x=f["x"] * 1e12),
    "times 1e-12": lambda f: f.assign(x=f["x"] * 1e-12),
    "shifted": lambda f: f.assign(x=f["x"] + 1e6),
    "calendar year": lambda f: f.assign(x=f["x"] * 5 + 2010),
    "empty category": lambda f: f.assign(g=pd.Categorical(f["g"], ["z", "c", "b", "a"])),
    "NaN in an unused column": lambda f: f.assign(other=np.nan),
    "duplicate index": lambda f: f.set_axis(["row"] * len(f)),
    "polars": lambda f: pl.DataFrame(f.to_dict("list")),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_data_gives_the_same_predictions(transform):
    frame = TRANSFORMS[transform](build_clean_data())
    original = frame.clone() if transform == "polars" else frame.copy()
    assert_same(fit_and_predict(frame), fit_clean_data().predict(build_clean_data()[:6]))
    assert frame.equals(original)


@pytest.mark.parametrize("seed", range(4))
def test_predictions_are_invariant_to_row_order_units_and_coding(seed):
    generator = np.random.default_rng(seed)
    frame = build_clean_data().assign(x=lambda f: f["x"] * 10 ** generator.uniform(-6, 6) + generator.normal())
    coding = generator.choice(["C(g, Sum)", "C(g, Helmert)", "0 + g", "C(g, Treatment('c'))"])
    shuffled = frame.sample(frac=1, random_state=seed)
    assert_same(
        fit_and_predict(shuffled, f"y ~ {coding} + x", frame[:6]), fit_clean_data().predict(build_clean_data()[:6])
    )


def test_dict_of_arrays_is_accepted():
    assert_same(
        fit_and_predict(build_clean_data().to_dict("list"), rows=build_clean_data()[:6].to_dict("series")),
        fit_clean_data().predict(build_clean_data()[:6]),
    )


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pl.Series, lambda values: values[:, None], lambda values: {"y": values}]
)
def test_sample_containers_give_identical_predictions(wrap):
    expected = rayleigh().fit(PARETO_DATA, method="quadrature").predict()
    assert rayleigh().fit(wrap(PARETO_DATA), method="quadrature").predict().equals(expected)


def test_row_predictions_are_independent_of_other_rows():
    fit, frame = fit_clean_data(), build_clean_data()
    full_table = fit.predict(frame)
    only_b = frame[frame["g"] == "b"]
    for subset in (
        frame[3:4],
        only_b,
        frame.assign(g=pd.Categorical(frame["g"], ["c", "a", "b"]))[:9],
        frame[:0],
    ):
        pd.testing.assert_frame_equal(fit.predict(subset), full_table.loc[subset.index], rtol=1e-7, check_dtype=False)
    with pytest.raises(pmm.DataError, match=r"'g'.*'new'|'new'.*'g'"):
        fit.predict({"x": [0], "g": ["new"]})


def test_row_with_missing_input_stays_in_the_output():
    rows = build_clean_data()[:3].assign(x=lambda f: f["x"].mask(f.index == 1)).set_axis(list("pqr"))
    table = fit_clean_data().predict(rows)
    assert list(table.index) == list("pqr") and list(table["status"]) == ["ok", "missing input", "ok"]
    assert table.loc["q"].drop("status").isna().all()
    np.testing.assert_allclose(table["mean"].iloc[[0, 2]], fit_clean_data().predict()["mean"].iloc[[0, 2]])
    assert fit_clean_data().predict(rows, aggregate="sum")["status"].item() == "missing input"


@pytest.mark.parametrize("term", ["x", "scale(x)", "poly(x, 2)", "bs(scale(x), df=4)"])
def test_incomplete_training_rows_are_dropped_before_building_the_basis(term):
    frame, formula = build_clean_data(), f"y ~ {term}"
    incomplete = pd.concat([frame, pd.DataFrame({"x": [np.nan, 99.0], "y": [1, np.nan]})], ignore_index=True)
    with pytest.warns(pmm.PmmWarning, match="2") as caught:
        table = fit_and_predict(incomplete, formula)
    assert len(caught) == 1
    assert_same(table, logistic(formula).fit(frame, seed=1).predict()[:6])


def test_the_summary_names_the_event():
    assert "the event is 'yes'" in repr(logistic().fit(TRANSFORMS["strings"](build_clean_data()), seed=1).summary())


@pytest.mark.parametrize("name", ["dose (mg)", "âge", "target", "real", 'it\'s "x"', "a */ b", "two\nlines", "<b>"])
def test_column_names_with_special_characters_or_keywords(name):
    fit = logistic(f"y ~ `{name}` + g").fit(build_clean_data().rename(columns={"x": name}), seed=2)
    assert_same(fit.predict()[:6], fit_clean_data().predict()[:6])
    assert name in fit.draws and "<b>" not in fit._repr_html_()


def test_offsets():
    frame = pd.DataFrame({"y": [3, 8, 1, 6], "exposure": [1.0, 4.0, 0.5, 3.5]})
    table = poisson("y ~ offset(log(exposure))").fit(frame, seed=1).predict({"exposure": [1, 10]})
    assert_within_mcse(table, [2, 20], slack=1e-6)


def test_counts_and_frequency_weights_equal_repeated_rows():
    frame = build_clean_data()
    expected = fit_and_predict(frame.loc[frame.index.repeat(frame["k"])], rows=frame[:6])
    with_zero_weight_row = pd.concat([frame, frame[:1].assign(x=50.0, g="unseen", k=0)], ignore_index=True)
    assert_same(fit_and_predict(with_zero_weight_row, freq_weights="k"), expected)
    counts = frame.assign(s=frame["y"] * frame["k"], f=(1 - frame["y"]) * frame["k"])
    assert_same(pmm.Model("s + f ~ x + g", family="binomial").fit(counts, seed=1).predict(frame[:6]), expected)


def test_variance_weights_differ_from_frequency_weights():
    frame = build_clean_data().assign(k=lambda f: 10 * f["k"])
    frame["y"] = np.random.default_rng(0).gamma(2 * frame["k"], np.exp(frame["x"] / 3) / (2 * frame["k"]))
    variance_weighted, frequency_weighted = (
        gamma().fit(frame, seed=1, **{kind: "k"}).predict() for kind in ("var_weights", "freq_weights")
    )
    glm = sm.GLM.from_formula(
        "y ~ x", frame, family=sm.families.Gamma(sm.families.links.Log()), var_weights=frame["k"]
    ).fit(tol=1e-12)
    np.testing.assert_allclose(variance_weighted["plug_in"], glm.mu, rtol=1e-6)
    bounds = glm.get_prediction().conf_int()
    widths = [
        (table["mean_upper"] - table["mean_lower"]).mean() / np.diff(bounds).mean()
        for table in (variance_weighted, frequency_weighted)
    ]
    assert widths[0] == pytest.approx(1, abs=0.1) and widths[1] < 0.3


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ 0 + x", "y ~ 1", "y ~ g"])
def test_small_models_fit(formula):
    frame = pd.DataFrame({"x": [1.0, 2, 3], "g": list("abc"), "y": [4, 9, 30]})
    table = poisson(formula).fit(frame, seed=1).predict()
    np.testing.assert_allclose(
        table["plug_in"],
        sm.GLM.from_formula(formula, frame, family=sm.families.Poisson()).fit().mu,
        rtol=1e-6,
    )
    np.testing.assert_allclose(table["mean"], table["plug_in_corrected"], rtol=0.01)


def replace_first_value(frame, column, value):
    return frame.assign(**{column: [value, *frame[column][1:]]})


ERRORS = {
    "third spelling": (logistic(), lambda f: replace_first_value(TRANSFORMS["strings"](f), "y", "Yes"), "'Yes'"),
    "decimal comma": (logistic(), lambda f: replace_first_value(f, "x", "1,5"), "'x'.*'1,5'"),
    "censored": (logistic(), lambda f: replace_first_value(f, "x", "<0.5"), "(?i)censored"),
    "collinear": (logistic("y ~ x + w"), lambda f: f.assign(w=2 * f["x"]), "'w'"),
    "constant": (logistic("y ~ x + w"), lambda f: f.assign(w=3.0), "'w'"),
    "more columns than rows": (logistic("y ~ x + k"), lambda f: f[:2], "'x'|'k'"),
    "zero log-normal": (
        pmm.Model("k ~ x", family="lognormal"),
        lambda f: replace_first_value(f, "k", 0),
        "is 0 in row 0",
    ),
    "fractional count": (poisson(), lambda f: replace_first_value(f, "y", 2.5), "integers.*2.5 in row 0"),
    "negative count": (pmm.Model(family="poisson"), lambda f: replace_first_value(f, "y", -1), "-1 in row 0"),
    "two in a binary response": (logistic(), lambda f: replace_first_value(f, "y", 2), "is 2 in row 0"),
    "infinity": (logistic(), lambda f: replace_first_value(f, "x", np.inf), "row 0"),
    "empty": (logistic(), lambda f: f[:0], "no rows|empty"),
    "too few rows": (pmm.Model("k ~ x", family="normal"), lambda f: f[:3], "at least 4"),
    "one value": (pmm.Model(family="normal"), lambda f: [1.0], "at least 2"),
    "perfect fit": (pmm.Model("w ~ x", family="normal"), lambda f: f.assign(w=2 * f["x"]), "exactly"),
    "constant response": (pmm.Model("w ~ x", family="gamma"), lambda f: f.assign(w=2.0), "exactly"),
    "misspelt column": (logistic("y ~ xx"), lambda f: f, "'xx'.*'x'"),
}


@pytest.mark.parametrize("case", ERRORS)
def test_invalid_data_is_rejected_before_stan_runs(case, monkeypatch):
    monkeypatch.delattr("pmmstan.posterior.inference.Runner")
    model, transform, message = ERRORS[case]
    with pytest.raises(pmm.PmmError, match=message):
        model.fit(transform(build_clean_data()))


@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({"family": "bernouli"}, "bernoulli"),
        ({"link": "logti"}, "logit"),
        ({"prior": "PMM"}, "aup"),
        ({"solver": "od"}, "tilt"),
    ],
)
def test_invalid_option_error_lists_valid_values(options, valid):
    with pytest.raises(pmm.ModelError, match=f"'{valid}'"):
        pmm.Model("y ~ x", **{"family": "bernoulli"} | options)


def test_seeded_fits_are_deterministic_across_threads():
    def predict_with_seed(seed):
        return logistic(FORMULA).fit(build_clean_data(), seed=seed).predict()

    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(predict_with_seed, [1, 2, 1, 2]))
    assert tables[0].equals(fit_clean_data().predict()) and tables[0].equals(tables[2])
    assert tables[1].equals(tables[3]) and not tables[0].equals(tables[1])


def test_short_fit_prints_nothing(capfd):
    fit_clean_data()
    capfd.readouterr()
    rayleigh().fit(PARETO_DATA, method="quadrature").predict()
    assert capfd.readouterr() == ("", "")
