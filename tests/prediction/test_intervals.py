"""Interval bounds: their values, their stability across seeds and their reported Monte Carlo errors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import integrate, optimize, stats

import pmmstan as pmm

# Soil concentrations, US EPA (1992).
CHROMIUM = np.array([10, 13, 20, 36, 41, 59, 67, 110, 110, 136, 140, 160, 200, 230, 1300])
TEMPERATURES = {"temperature": [31, 53, 65, 70, 75, 81]}


def compute_chromium_quantile(probability):
    """Return the `probability` quantile of exp(mu + s/2) under the prior 1/s, where mu given s is normal."""
    logs, n = np.log(CHROMIUM), len(CHROMIUM)
    variance = stats.invgamma((n - 1) / 2, scale=np.sum((logs - logs.mean()) ** 2) / 2)

    def compute_cdf(t):
        return integrate.quad(
            lambda s: variance.pdf(s) * stats.norm.cdf(t, logs.mean() + s / 2, np.sqrt(s / n)), 0, 60
        )[0]

    return np.exp(optimize.brentq(lambda t: compute_cdf(t) - probability, 3, 12))


def build_wide_logistic_data():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(1000, 9))).add_prefix("x")
    return frame.assign(y=generator.random(1000) < 0.3)


CASES = {
    "chromium": (pmm.Model(family="lognormal"), CHROMIUM, None),
    **{
        f"o-rings {prior}": (
            pmm.Model("failed ~ temperature", family="bernoulli", prior=prior),
            pmm.datasets.orings(),
            TEMPERATURES,
        )
        for prior in ("pmm", "aup")
    },
    "1,000 rows": (
        pmm.Model("y ~ .", family="bernoulli", prior="aup"),
        build_wide_logistic_data(),
        build_wide_logistic_data()[:6],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "chromium")) for name in CASES]
)
def test_interval_bounds_are_stable_across_seeds_and_mcse_is_calibrated(name):
    model, data, rows = CASES[name]
    fits = [model.fit(data, seed=10 * k) for k in range(20)]
    for level in (0.9, 0.95):
        tables = [fit.predict(rows, level=level, interval_mcse=True) for fit in fits]
        bounds, errors = (
            np.array([table[[f"mean_lower{suffix}", f"mean_upper{suffix}"]] for table in tables])
            for suffix in ("", "_mcse")
        )
        width = np.diff(bounds.mean(0))
        relative_sd, relative_mcse = bounds.std(0, ddof=1) / width, np.sqrt(np.mean(errors**2, axis=0)) / width
        assert relative_sd.max() < 0.01
        assert 1 / 1.5 < np.linalg.norm(relative_mcse) / np.linalg.norm(relative_sd) < 1.5
        if name == "chromium":
            np.testing.assert_allclose(bounds[:, 0, 1], compute_chromium_quantile((1 + level) / 2), rtol=0.02)
            prediction_bounds = np.array([table[["lower", "upper"]].iloc[0] for table in tables])
            assert prediction_bounds.std(0).max() < 0.01 * np.diff(prediction_bounds.mean(0))


@pytest.mark.slow
def test_control_variate_bounds_match_a_long_run_without_control_variates():
    model, data, rows = CASES["1,000 rows"]
    table = model.fit(data, seed=1).predict(rows, interval_mcse=True)
    draws = model.with_prior("jeffreys").fit(data, seed=2, iter_sampling=15_000, max_treedepth=6).draws.to_numpy()
    risks = stats.logistic.cdf(draws @ np.vstack([np.ones(6), rows.drop(columns="y").T]))
    for column, probability in (("mean_lower", 0.025), ("mean_upper", 0.975)):
        error = np.hypot(table[f"{column}_mcse"], 0.015 * risks.std(0))
        assert (np.abs(table[column] - np.quantile(risks, probability, axis=0)) < 4 * error).all()


@pytest.mark.parametrize("level", [0.95, 0.9999, 0.99999])
@pytest.mark.parametrize("family", ["normal", "lognormal"])
def test_least_squares_gives_student_t_intervals(level, family):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": generator.normal(size=30), "y": generator.lognormal(size=30), "v": 1 + np.arange(30) % 3}
    )
    table = pmm.Model("y ~ x", family=family).fit(frame, var_weights="v", seed=1).predict(level=level)
    scale = np.log if family == "lognormal" else np.asarray
    fitted = sm.WLS(scale(frame["y"]), sm.add_constant(frame["x"]), frame["v"]).fit()
    expected = fitted.get_prediction(weights=frame["v"]).summary_frame(1 - level)
    np.testing.assert_allclose(scale(table[["lower", "upper"]]), expected[["obs_ci_lower", "obs_ci_upper"]], rtol=1e-7)
    if family == "normal":
        np.testing.assert_allclose(
            table[["mean_lower", "mean_upper"]], expected[["mean_ci_lower", "mean_ci_upper"]], atol=1e-6
        )
        assert (table["status"] == "ok").all()


def test_level_too_extreme_for_the_draw_count_is_flagged():
    model, data, rows = CASES["1,000 rows"]
    fit = model.fit(data, seed=1)
    assert fit.predict(rows, level=0.99999)["status"].str.startswith("level not resolved").all()
    assert (fit.predict(rows, level=0.99)["status"] == "ok").all()


def test_large_counts_have_a_prediction_interval():
    fit = pmm.Model("y ~ x", family="poisson").fit({"x": [0, 1, 2, 3], "y": [10, 100, 1000, 10_000]}, seed=1)
    table = fit.predict({"x": [10, 11, 14]})
    np.testing.assert_allclose(table[["lower", "upper"]], table[["mean_lower", "mean_upper"]], rtol=0.01)


def test_a_printed_table_names_its_target_and_both_intervals():
    table = pmm.Model(family="exponential", target=pmm.targets.quantile(0.9)).fit([1, 2, 4], seed=1).predict(level=0.8)
    heading = str(table).splitlines()[:3]
    assert "quantile(0.9)" in heading[0] and "80%" in heading[1] and heading[2].endswith("for a new observation")
