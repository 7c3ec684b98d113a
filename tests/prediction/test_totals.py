"""Totals, group means and differences equal the corresponding linear combinations of row means."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import assert_within_mcse, spread_over_mcse
from scipy import special, stats

import pmmstan as pmm

CELLS = pd.DataFrame({"g": np.repeat(list("abc"), [40, 40, 20]), "y": np.isin(np.arange(100), [0, 40, 41])})
DOSES = pd.DataFrame({"x": [0, 1, 2], "s": [20, 40, 60], "f": [80, 60, 40]})


def test_cell_without_events_does_not_affect_other_cells():
    fit = pmm.Model("y ~ g", family="bernoulli", prior="aup").fit(CELLS, seed=1)
    rows = fit.predict({"g": list("abc")})
    assert_within_mcse(rows[:2], [0.025, 0.05], slack=0.0015)
    assert rows["plug_in"].tolist() == pytest.approx([0.025, 0.05, 0])
    assert [status[:22] for status in rows["status"]] == ["ok", "ok", "no MLE: separated by g"]
    np.testing.assert_allclose(fit.predict(aggregate="mean", by="g")["mean"], rows["mean"], rtol=1e-9)
    total = fit.predict(aggregate="sum").iloc[0]
    assert total["mean"] == pytest.approx(rows["mean"] @ [40, 40, 20]) and 3 < total["mean"] < 3.4
    assert total["plug_in"] == pytest.approx(3)
    assert fit.summary()["mle"].tolist() == pytest.approx([special.logit(0.025), np.log(2 * 39 / 38), -np.inf])


@pytest.mark.parametrize(
    ("family", "link"), [("bernoulli", "probit"), ("bernoulli", "cloglog"), ("negative_binomial", "log")]
)
def test_exponential_tilting_does_not_require_mle(family, link):
    """Jeffreys' prior alone would add half an event to each of the other cells."""
    counts = CELLS.assign(y=CELLS["y"] * 1 + (np.arange(100) % 8 == 0) * (CELLS["g"] != "c") * ~CELLS["y"])
    table = pmm.Model("y ~ g", family=family, link=link).fit(counts, seed=1).predict({"g": list("ab")})
    assert_within_mcse(table, counts.groupby("g")["y"].mean()[:2], slack=0.1 / 40)
    assert list(table["status"]) == ["ok", "ok"]


def test_plug_in_under_separation_is_per_row_limit():
    frame = pd.DataFrame({"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1]})
    table = pmm.Model("y ~ x", family="bernoulli").fit(frame, seed=1).predict({"x": [-1.5, 0.3, 1, 9]})
    np.testing.assert_array_equal(table["plug_in"], [0, np.nan, 1, 1])

    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=60), "rare": np.arange(60) < 6})
    frame["y"] = frame["rare"] | (generator.random(60) < special.expit(frame["x"]))
    table = pmm.Model("y ~ x + rare", family="bernoulli").fit(frame, seed=1).predict()
    reference_fit = sm.Logit(frame["y"][6:], sm.add_constant(frame["x"][6:])).fit(disp=0, tol=1e-12)
    np.testing.assert_allclose(table["plug_in"], [*[1] * 6, *reference_fit.predict()], rtol=1e-7)
    subset_table = pmm.Model("y ~ x", family="bernoulli").fit(frame[6:], seed=1).predict()
    np.testing.assert_allclose(table["plug_in_corrected"][6:], subset_table["plug_in_corrected"], rtol=1e-6)


@pytest.mark.parametrize("formula", ["s + f ~ x", "share ~ x"])
def test_a_binomial_total_counts_successes(formula):
    frame, weights = DOSES.eval("n = s + f").eval("share = s / n"), {"var_weights": "n"} if "share" in formula else {}
    fit = pmm.Model(formula, family="binomial").fit(frame, seed=1, **weights)
    total = fit.predict(aggregate="sum").iloc[0]
    assert total["mean"] == pytest.approx(120, abs=0.01)
    standard_deviation = np.sqrt(2 * 100 * (0.2 * 0.8 + 0.4 * 0.6 + 0.6 * 0.4))  # sampling plus estimation variance
    assert [total["lower"], total["upper"]] == pytest.approx(
        120 + standard_deviation * stats.norm.ppf([0.025, 0.975]), abs=2
    )


@pytest.mark.parametrize("family", ["poisson", "normal"])
def test_frequency_weights_apply_when_rows_have_weight_column(family):
    frame = pd.DataFrame({"y": [1, 3, 2, 6], "g": list("aabb"), "n": 100, "x": [0, 0, 1, 1]})
    model = pmm.Model("y ~ x", family=family)
    fit, expanded_fit = (
        model.fit(frame, freq_weights="n", seed=1),
        model.fit(frame.loc[frame.index.repeat(100)], seed=2),
    )
    totals = fit.predict(frame, aggregate="sum", by="g")
    assert_within_mcse(totals, [400, 800], slack=1e-3)
    assert fit.predict(aggregate="sum", by="g").equals(totals)
    expected = expanded_fit.predict(aggregate="sum", by="g")
    np.testing.assert_allclose(totals["upper"] - totals["lower"], expected["upper"] - expected["lower"], rtol=0.05)
    assert fit.predict(frame.drop(columns="n"), aggregate="sum")["mean"].item() == pytest.approx(12, abs=1e-3)


def test_an_empty_cell_of_an_interaction_is_not_estimable():
    frame = pd.DataFrame({"a": list("uuuuvv"), "b": list("ppqqpp"), "y": [2, 4, 5, 7, 1, 3]})
    fit, rows = pmm.Model("y ~ a*b", family="poisson").fit(frame, seed=1), {"a": list("uvv"), "b": list("qpq")}
    for table in (fit.predict(rows), fit.predict(rows, aggregate="mean", by=["a", "b"])):
        assert_within_mcse(table[:2], [6, 2], slack=0.02)
        assert table.iloc[2, :-1].isna().all() and table["status"].iloc[2].startswith("not estimable")
    assert fit.predict_draws(rows)[2].isna().all()


def simulate_design(generator):
    """Return a model, data and row weights with small cells, some of which have no events or only events."""
    family = generator.choice(["binomial", "poisson", "gamma"])
    link = generator.choice(["logit", "probit"]) if family == "binomial" else "log"
    row_count = int(generator.integers(12, 30))
    frame = pd.DataFrame({"g": generator.choice(list("abc"), row_count), "x": generator.normal(size=row_count)})
    frame["n"], frame["w"] = generator.integers(1, 5, (2, row_count))
    eta = (
        frame["g"].map(dict(zip("abc", generator.choice([-9, -1, 0, 1], 3, replace=False), strict=True)))
        + frame["x"] / 2
    )
    frame["y"] = {
        "binomial": generator.binomial(frame["n"], special.expit(eta)),
        "poisson": generator.poisson(np.exp(eta)),
        "gamma": generator.gamma(3, np.exp(eta)),
    }[family]
    formula = "y + I(n - y) ~ g + x" if family == "binomial" else "y ~ g + x"
    model = pmm.Model(formula, family=str(family), link=str(link), prior=str(generator.choice(["pmm", "aup"])))
    return model, frame, frame["w"] * (frame["n"] if family == "binomial" else 1)


@pytest.mark.filterwarnings("ignore::pmmstan.PmmWarning")
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(k, marks=pytest.mark.slow) for k in range(12, 60))])
def test_aggregates_are_linear_combinations_of_row_means(seed):
    model, frame, counts = simulate_design(np.random.default_rng(seed))
    fit = model.fit(frame, freq_weights="w", seed=seed)
    rows, totals, means = (
        fit.predict(frame, **options)
        for options in ({}, *({"aggregate": aggregate, "by": "g"} for aggregate in ("sum", "mean")))
    )
    expected = (rows["mean"] * counts).groupby(frame["g"]).sum()
    np.testing.assert_allclose(totals["mean"], expected, rtol=1e-8)
    np.testing.assert_allclose(means["mean"], expected / counts.groupby(frame["g"]).sum(), rtol=1e-8)
    difference = fit.contrast(*(frame[frame["g"] == level] for level in means.index[:2]))
    assert difference["mean"].item() == pytest.approx(means["mean"].iloc[0] - means["mean"].iloc[1], rel=1e-7)
    assert (rows["mean"] > 0).all() and (model.spec.family.name != "binomial" or (rows["mean"] < 1).all())
    for table in (rows, totals, means, difference):
        assert table.loc[table["status"] == "ok", ["mean", "mcse"]].notna().all().all()


@pytest.mark.slow
def test_mcse_of_total_accounts_for_shared_draws():
    launches = pmm.datasets.orings()
    model = pmm.Model("failed ~ temperature", family="bernoulli", prior="aup")
    tables = [model.fit(launches, seed=10 * k).predict(aggregate="sum") for k in range(25)]
    assert 1 / 1.5 < spread_over_mcse(tables)[0] < 1.5
