"""Completely separated data, whose posterior is computed by adaptive importance sampling."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, assert_within_mcse, logistic_row_means, spread_over_mcse
from scipy import special

import pmmstan as pmm
from pmmstan.posterior import adaptive


def generate_separated_data(row_count, covariate_count, seed=0):
    """Return completely separated data, sorted by increasing distance from the separating hyperplane."""
    data = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, covariate_count))).add_prefix("x")
    margin = data.iloc[:, :2].sum(axis=1) - 0.2
    return data.assign(y=(margin > 0).astype(int)).loc[margin.abs().sort_values().index].reset_index(drop=True)


@pytest.mark.parametrize("prior", ["pmm", "aup"])
def test_one_covariate_means_match_quadrature(prior):
    data, new_x = generate_separated_data(16, 1), np.array([-0.3, 0.1, 0.2, 0.6])
    fit = pmm.Model("y ~ x0", family="bernoulli", prior=prior).fit(data, seed=1)
    assert (fit.method, fit.engine) == ("importance", None)
    expected = logistic_row_means(data["x0"].to_numpy(), data["y"].to_numpy(), new_x, prior)
    assert_within_mcse(fit.predict({"x0": new_x}), expected, 1e-4, max_relative_mcse=0.015)


@pytest.mark.filterwarnings("ignore:The sampler's checks failed")
@pytest.mark.parametrize(("prior", "link", "target"), [("aup", "probit", "each"), ("pmm", "logit", "average")])
def test_two_covariate_means_and_intervals_match_long_nuts_run(prior, link, target):
    data, model = (
        generate_separated_data(12, 2),
        pmm.Model("y ~ .", family="bernoulli", prior=prior, link=link, target=target),
    )
    fits = [model.fit(data, seed=1, **options) for options in ({}, {"iter_sampling": 4000, "adapt_delta": 0.95})]
    assert [fit.method for fit in fits] == ["importance", "nuts"]
    importance_table, nuts_table = (
        fit.predict(data[:3] if target == "each" else None, interval_mcse=True) for fit in fits
    )
    assert_same(importance_table, nuts_table)
    for endpoint in ("mean_lower", "mean_upper"):
        errors = np.hypot(importance_table[f"{endpoint}_mcse"], nuts_table[f"{endpoint}_mcse"])
        assert (
            abs(importance_table[endpoint] - nuts_table[endpoint]) <= 4 * errors + 1e-9
        ).all()  # some endpoints are numerically 0


@pytest.mark.slow
def test_large_sample_converges_and_mcse_matches_variation_across_seeds():
    data = generate_separated_data(400, 4)
    fits = [pmm.Model("y ~ .", family="bernoulli").fit(data, seed=seed) for seed in range(12)]
    assert max(fit.summary()["r_hat"].max() for fit in fits) < 1.02
    assert 0.6 < np.sqrt(np.mean(spread_over_mcse([fit.predict(data[:6]) for fit in fits]) ** 2)) < 1.5


@pytest.mark.filterwarnings("ignore:The sampler's checks failed")
def test_low_importance_ess_falls_back_to_nuts(monkeypatch):
    monkeypatch.setattr(adaptive, "_MIN_ESS", np.inf)
    monkeypatch.setattr(adaptive, "_ATTEMPT_POINT_COUNTS", (2**12,))
    assert pmm.Model("y ~ x0", family="bernoulli").fit(generate_separated_data(16, 1), seed=1).method == "nuts"


def test_importance_sampling_fit_is_preserved_by_save_and_load(tmp_path):
    data = generate_separated_data(30, 2)
    fit = pmm.Model("y ~ .", family="bernoulli", prior="aup").fit(data, seed=1)
    fit.save(tmp_path / "fit.nc")
    loaded = pmm.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict(data[:3]), fit.predict(data[:3]))
    assert loaded.method == "importance" and loaded.to_arviz().posterior.sizes == {"chain": 4, "draw": 1000}


@pytest.mark.parametrize("seed", [1, 2, 9])
def test_determinant_rounding_error_gives_no_extreme_draws_along_ridge(seed):
    x = np.sort(np.random.default_rng(0).normal(size=30))
    grid = np.meshgrid(np.linspace(-12, 12, 1201), np.geomspace(0.05, 1e4, 100))
    # Integrate over the slope and the linear predictor at the midpoint between the two classes.
    # The determinant is a sum over pairs of rows.
    midpoint = (x[x < 0].max() + x[x > 0].min()) / 2
    midpoint_predictors, slopes = (grid[0] * (1 + grid[1] / 100)).ravel(), grid[1].ravel()
    eta = midpoint_predictors[:, None] + slopes[:, None] * (x - midpoint)
    weights = special.expit(eta) * special.expit(-eta)
    determinants = np.vecdot(weights @ np.subtract.outer(x, x) ** 2, weights)
    mass = special.expit(eta * np.sign(x)).prod(1) * np.sqrt(determinants) * slopes * (1 + slopes / 100)
    actual = pmm.Model("y ~ x", family="bernoulli").fit({"x": x, "y": x > 0}, seed=seed).summary().loc[["x"]]
    assert_within_mcse(actual, mass @ slopes / mass.sum())
    assert actual["mcse"].item() < 15


@pytest.mark.parametrize("margin", [5e-5, 2e-5, 1e-6])
def test_separation_is_detected_with_small_margin(margin):
    data = pd.DataFrame({"x": [-3, -2, -1, -margin, margin, 1, 2, 3], "y": [0] * 4 + [1] * 4})
    table = pmm.Model("y ~ x", family="bernoulli", prior="jeffreys").fit(data, seed=1).predict({"x": [-1, 0, 1]})
    assert table["plug_in"][[0, 2]].tolist() == [0, 1]
    assert_within_mcse(table.iloc[[1]], 0.5)


@pytest.mark.parametrize("other_row_count", [0, 10])
@pytest.mark.filterwarnings("ignore:The sampler's checks failed")
def test_all_zero_counts_have_infinite_mean_beyond_half_a_step_outside_the_data(other_row_count):
    """For large slope b, Jeffreys' posterior decays as exp(-b / 2), and the mean at x grows as exp(b (x - 19))."""
    data = pd.DataFrame({"x": np.arange(20.0 + other_row_count), "g": ["a"] * 20 + ["b"] * other_row_count}).eval(
        "y = 3 * (x >= 20)"
    )
    fit = pmm.Model("y ~ x" + " * g" * bool(other_row_count), family="poisson", prior="jeffreys").fit(data, seed=0)
    means = fit.predict({"x": [-0.6, -0.4, 10, 19.4, 19.6, 25], "g": ["a"] * 6})["mean"]
    assert np.isinf(means).tolist() == [True, False, False, False, True, True]


def test_separated_ordinal_slope_interval_matches_quadrature():
    x, y = np.linspace(-1, 1, 12), np.arange(12) // 4
    fit = pmm.Model("y ~ x", family="ordinal").fit({"x": x, "y": y}, seed=1)
    # The thresholds are the slope times cut points in the units of x, on a grid.
    slopes, points = np.geomspace(1, 250, 60), np.linspace(-1.2, 1.2, 97)
    pairs, masses = np.stack([points[indices] for indices in np.triu_indices(len(points), 1)], axis=1), []
    for slope in slopes:
        cumulative = special.expit(slope * (pairs[:, None] - x[:, None]))
        probabilities = np.diff(cumulative, prepend=0, append=1)
        densities = cumulative * (1 - cumulative)
        gradients = densities[..., None] * np.stack(
            [np.column_stack([-x, np.tile(unit, (12, 1))]) for unit in np.eye(2)], 1
        )
        gradients = np.diff(gradients, axis=2, prepend=0, append=0)
        information = np.einsum("pnki,pnkj->pij", gradients / np.maximum(probabilities, 1e-12)[..., None], gradients)
        jeffreys = np.sqrt(np.abs(np.linalg.det(information)))
        masses.append(slope**3 * jeffreys @ probabilities[:, np.arange(12), y].prod(1))
    cumulative_probabilities = (np.cumsum(masses) - np.divide(masses, 2)) / np.sum(masses)
    expected = np.interp([0.025, 0.975], cumulative_probabilities, slopes)
    np.testing.assert_allclose(fit.summary().loc["x", ["lower", "upper"]].astype(float), expected, rtol=0.12)
