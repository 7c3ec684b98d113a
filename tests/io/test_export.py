"""`Fit.to_arviz`, with the installed ArviZ version."""

import re
from functools import cache

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import programs
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import pmmstan as pmm
from pmmstan import families
from pmmstan.base.draws import Draws
from pmmstan.base.program import ProgramFlags
from pmmstan.io.arviz import build_data_tree
from pmmstan.likelihood.binding import bind_model
from pmmstan.posterior.inference import InferenceResult
from pmmstan.posterior.sample import Posterior

matplotlib.use("Agg")

GROUPS = {"posterior", "sample_stats", "log_likelihood", "posterior_predictive", "observed_data"}
DOSES = pd.DataFrame(
    {
        "x": [-1.5, -0.8, -0.2, 0.3, 0.9, 1.6],
        "dead": [1, 4, 9, 7, 15, 20],
        "alive": [18, 13, 16, 4, 7, 2],
        "size": [2.1, 3.4, 2.9, 5.2, 4.4, 8.3],
        "w": [3, 1, 2, 5, 1, 4],
    }
)


def get_group_names(data):
    return set(data.children)


def flatten_chains(data, group, name):
    values = data[group][name].values
    return values.reshape(-1, *values.shape[2:])


def compute_linear_predictor(fit, x):
    return fit.draws["Intercept"].to_numpy()[:, None] + np.outer(fit.draws["x"], x)


def compute_elpd(data):
    return float(az.loo(data).elpd)


def draw_plots(data):
    az.plot_trace(data)
    az.plot_ppc_dist(data, num_samples=5)
    plt.close("all")


def export_constant_draws(model, data, parameters, **weights):
    """Export 4000 draws that all equal `parameters`, without sampling."""
    posterior = Posterior(Draws(np.tile(parameters, (4000, 1))), np.zeros(4000), chain_count=4)
    return build_data_tree(
        bind_model(model.spec, data, **weights),
        InferenceResult(posterior, None, ProgramFlags(), 1),
        posterior,
        "a point",
    )


def assert_moments_match(draws, distribution):
    """Assert that each column of `draws` has the mean and variance of `distribution`."""
    draw_count = len(draws)
    assert_allclose((draws.mean(0) - distribution.mean()) / distribution.std(), 0, atol=4.5 / np.sqrt(draw_count))
    assert_allclose(
        draws.var(0) / distribution.var(), 1, atol=4.5 * np.sqrt((distribution.stats("k").max() + 2) / draw_count)
    )


@cache
def fit_logistic(formula="y ~ x"):
    return programs.logistic(formula).fit(programs.LOGISTIC_DATA, seed=1)


def test_regression_export_contains_all_groups_and_the_fit_draws():
    fit, frame = fit_logistic(), programs.LOGISTIC_DATA
    data = fit.to_arviz()
    assert get_group_names(data) == GROUPS
    assert data.attrs["prior"] == data["posterior"].attrs["prior"] == fit.draws_prior
    assert data["posterior"].sizes["chain"] == 4
    for name in ("Intercept", "x"):
        assert_array_equal(flatten_chains(data, "posterior", name), fit.draws[name])
    assert_array_equal(data["observed_data"]["y"], frame["y"])
    probability = special.expit(compute_linear_predictor(fit, frame["x"]))
    assert_allclose(
        flatten_chains(data, "log_likelihood", "y"), stats.bernoulli.logpmf(frame["y"], probability), atol=1e-9
    )
    assert_moments_match(flatten_chains(data, "posterior_predictive", "y"), stats.bernoulli(probability.mean(0)))
    assert_array_equal(fit.to_arviz()["posterior_predictive"]["y"], data["posterior_predictive"]["y"])


def test_arviz_summarises_compares_and_plots():
    with_slope, intercept_only = fit_logistic().to_arviz(), fit_logistic("y ~ 1").to_arviz()
    table = az.summary(with_slope, round_to="none")
    assert_allclose(table.loc[["Intercept", "x"], "mean"].astype(float), fit_logistic().draws.mean())
    # Under Jeffreys' prior, leaving out one of 14 ones and 6 zeros gives a beta posterior.
    assert compute_elpd(intercept_only) == pytest.approx(14 * np.log(13.5 / 20) + 6 * np.log(5.5 / 20), abs=0.2)
    ranking = az.compare({"slope": with_slope, "level": intercept_only})
    assert ranking.index[0] == ("slope" if compute_elpd(with_slope) > compute_elpd(intercept_only) else "level")
    draw_plots(with_slope)


def test_weighted_draws_and_sample_stats_are_resampled_together():
    values = np.linspace(0.5, 2, 400)
    sample_stats = {"lp": -values.reshape(4, 100), "diverging": values.reshape(4, 100) > 1.9}
    posterior = Posterior(Draws(values[:, None]), np.log(values), chain_count=4, stats=sample_stats)
    bound = bind_model(programs.rayleigh().spec, programs.PARETO_DATA)
    data = build_data_tree(bound, InferenceResult(posterior, None, ProgramFlags(), 1), posterior, "a prior")
    resampled = data["posterior"]["s"].values
    assert resampled.mean() == pytest.approx(np.average(values, weights=values), abs=1e-3)
    assert_array_equal(data["sample_stats"]["lp"], -resampled)
    assert_array_equal(data["sample_stats"]["diverging"], resampled > 1.9)


def test_quadrature_gives_the_exact_leave_one_out_density():
    y = programs.PARETO_DATA
    data = pmm.Model(family="exponential", prior="jeffreys").fit(y, method="quadrature", seed=1).to_arviz()
    assert get_group_names(data) == GROUPS
    assert compute_elpd(data) == pytest.approx(stats.lomax.logpdf(y, len(y) - 1, scale=y.sum() - y).sum(), abs=0.02)
    assert float(az.summary(data).loc["rate", "r_hat"]) < 1.01
    assert_moments_match(flatten_chains(data, "posterior_predictive", "y"), stats.lomax(len(y), scale=y.sum()))
    draw_plots(data)


def test_binomial_counts_are_exported_as_counts():
    data = export_constant_draws(pmm.Model("dead + alive ~ x", family="binomial"), DOSES, [-0.2, 1.3])
    distribution = stats.binom(DOSES["dead"] + DOSES["alive"], special.expit(-0.2 + 1.3 * DOSES["x"]))
    assert data["observed_data"]["dead"].values.tolist() == DOSES["dead"].tolist()
    assert_allclose(flatten_chains(data, "log_likelihood", "dead")[0], distribution.logpmf(DOSES["dead"]))
    assert flatten_chains(data, "posterior_predictive", "dead").dtype == np.int64
    assert_moments_match(flatten_chains(data, "posterior_predictive", "dead"), distribution)


def test_proportions_are_exported_as_proportions():
    trials = (DOSES["dead"] + DOSES["alive"]).to_numpy()
    frame = DOSES.assign(y=DOSES["dead"] / trials, n=trials)
    data = export_constant_draws(programs.logistic(), frame, [-0.2, 1.3], var_weights="n")
    distribution = stats.binom(trials, special.expit(-0.2 + 1.3 * DOSES["x"]))
    assert_array_equal(data["observed_data"]["y"], frame["y"])
    assert_allclose(flatten_chains(data, "log_likelihood", "y")[0], distribution.logpmf(DOSES["dead"]))
    assert_moments_match(flatten_chains(data, "posterior_predictive", "y") * trials, distribution)


def test_one_slope_with_fixed_trials():
    model = pmm.Model("dead ~ 0 + x", family=families.Binomial(trials=25), target="average", prior="jeffreys")
    fit = model.fit(DOSES, method="quadrature", seed=1)
    data, probability = fit.to_arviz(), special.expit(np.outer(fit.draws["x"], DOSES["x"]))
    assert_allclose(flatten_chains(data, "log_likelihood", "dead"), stats.binom.logpmf(DOSES["dead"], 25, probability))
    assert_allclose(flatten_chains(data, "posterior_predictive", "dead").mean(0), 25 * probability.mean(0), atol=0.2)


def test_log_likelihood_is_accurate_for_a_probability_near_one():
    data = export_constant_draws(programs.logistic(), programs.LOGISTIC_DATA, [60.0, 0.0])
    assert flatten_chains(data, "log_likelihood", "y")[0, 0] == pytest.approx(-60)


MEAN = np.exp(1.3 + 0.4 * DOSES["x"].to_numpy())
ROW_WEIGHTS = DOSES["w"].to_numpy()


@pytest.mark.parametrize(
    ("family", "link", "dispersion", "distribution"),
    [
        ("normal", "log", [0.7], stats.norm(MEAN, 0.7 / np.sqrt(ROW_WEIGHTS))),
        (families.Normal(sigma=2), "log", [], stats.norm(MEAN, 2 / np.sqrt(ROW_WEIGHTS))),
        ("lognormal", "identity", [0.3], stats.lognorm(0.3 / np.sqrt(ROW_WEIGHTS), scale=MEAN)),
        ("gamma", "log", [6.0], stats.gamma(6 * ROW_WEIGHTS, scale=MEAN / (6 * ROW_WEIGHTS))),
        ("inverse_gaussian", "log", [30.0], stats.invgauss(MEAN / (30 * ROW_WEIGHTS), scale=30 * ROW_WEIGHTS)),
    ],
    ids=["normal", "known sigma", "lognormal", "gamma", "inverse_gaussian"],
)
def test_variance_weights_scale_the_row_variance(family, link, dispersion, distribution):
    model = pmm.Model("size ~ x", family=family, link=link, prior="jeffreys")
    data = export_constant_draws(model, DOSES, [1.3, 0.4, *dispersion], var_weights="w")
    assert_allclose(flatten_chains(data, "log_likelihood", "size")[0], distribution.logpdf(DOSES["size"]))
    assert_moments_match(flatten_chains(data, "posterior_predictive", "size"), distribution)


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        ("poisson", stats.poisson(ROW_WEIGHTS * MEAN)),
        (families.NegativeBinomial(size=3), stats.nbinom(3 * ROW_WEIGHTS, 3 / (3 + MEAN))),
    ],
    ids=["poisson", "negative_binomial"],
)
def test_rate_has_the_log_likelihood_of_its_count(family, distribution):
    model = pmm.Model("rate ~ x", family=family, prior="jeffreys")
    data = export_constant_draws(model, DOSES.assign(rate=DOSES["dead"] / ROW_WEIGHTS), [1.3, 0.4], var_weights="w")
    assert_allclose(flatten_chains(data, "log_likelihood", "rate")[0], distribution.logpmf(DOSES["dead"]))
    assert_moments_match(flatten_chains(data, "posterior_predictive", "rate") * ROW_WEIGHTS, distribution)


@pytest.mark.parametrize("weights", [ROW_WEIGHTS, ROW_WEIGHTS / 2], ids=["copies", "fractions"])
def test_frequency_weights_and_offsets_agree_with_statsmodels(weights):
    frame = DOSES.assign(w=weights)
    glm = sm.GLM(
        frame["dead"],
        sm.add_constant(frame["x"]),
        sm.families.Poisson(),
        exposure=frame["size"],
        freq_weights=weights,
    ).fit()
    data = export_constant_draws(programs.poisson("dead ~ x + offset(log(size))"), frame, glm.params, freq_weights="w")
    assert flatten_chains(data, "log_likelihood", "dead")[0].sum() == pytest.approx(glm.llf)
    rows = np.repeat(np.arange(6), ROW_WEIGHTS) if weights is ROW_WEIGHTS else np.arange(6)
    assert_array_equal(data["observed_data"]["dead"], frame["dead"].iloc[rows])
    predictive = flatten_chains(data, "posterior_predictive", "dead")
    assert_moments_match(predictive, stats.poisson(glm.mu[rows]))
    assert abs(np.corrcoef(predictive[:, 0], predictive[:, 1])[0, 1]) < 0.07


def test_export_of_a_user_defined_family():
    y = programs.PARETO_DATA
    data = export_constant_draws(programs.rayleigh(), pd.Series(y, name="wind"), [1.2])
    assert_allclose(flatten_chains(data, "log_likelihood", "wind")[0], stats.rayleigh.logpdf(y, scale=1.2))
    predictive = flatten_chains(data, "posterior_predictive", "wind")
    assert_moments_match(predictive, stats.rayleigh(scale=1.2))
    assert abs(np.corrcoef(predictive[:, 0], predictive[:, 1])[0, 1]) < 0.07


def test_export_of_a_family_with_covariates():
    frame = programs.puromycin()
    data = export_constant_draws(programs.michaelis_menten(), frame, [210, 0.06, 11])
    distribution = stats.norm(210 * frame["conc"].to_numpy() / (0.06 + frame["conc"].to_numpy()), 11)
    assert_allclose(flatten_chains(data, "log_likelihood", "rate")[0], distribution.logpdf(frame["rate"]))
    assert_moments_match(flatten_chains(data, "posterior_predictive", "rate"), distribution)


def test_log_likelihood_includes_a_covariate_distribution_that_depends_on_the_slope():
    distribution = families.Normal(sigma=1).reparameterize(mu="theta", params={"theta": programs.REAL})
    frame = programs.LOGISTIC_DATA
    data = export_constant_draws(programs.paper_logistic("jeffreys", law=distribution), frame, [0.9])
    expected = stats.bernoulli.logpmf(frame["y"], special.expit(0.9 * frame["x"]))
    assert_allclose(flatten_chains(data, "log_likelihood", "y")[0], expected + stats.norm.logpdf(frame["x"], 0.9))


def test_vector_observations_have_one_log_likelihood_each():
    counts = pd.DataFrame([[3, 1, 2], [2, 2, 2], [0, 5, 1], [4, 0, 2]], columns=["red", "green", "blue"])
    data = export_constant_draws(pmm.Model(family=families.Multinomial(3, trials=6)), counts, [0.4, -0.3])
    probabilities = special.softmax([0.4, -0.3, 0])
    assert_allclose(
        flatten_chains(data, "log_likelihood", "y")[0], stats.multinomial.logpmf(counts.values, 6, probabilities)
    )
    assert_array_equal(data["observed_data"]["y"].sel(component="green"), counts["green"])
    predictive = flatten_chains(data, "posterior_predictive", "y")
    assert (predictive.sum(-1) == 6).all()
    assert_moments_match(predictive[:, 0], stats.binom(6, probabilities))

    covariance = [[2, 0.6], [0.6, 1]]
    points = DOSES[["x", "size"]]
    data = export_constant_draws(pmm.Model(family=families.MultivariateNormal(covariance)), points, [0.1, 4.0])
    assert_allclose(
        flatten_chains(data, "log_likelihood", "y")[0], stats.multivariate_normal.logpdf(points, [0.1, 4], covariance)
    )
    assert_allclose(np.cov(flatten_chains(data, "posterior_predictive", "y")[:, 0].T), covariance, atol=0.15)


@pytest.mark.parametrize("trials", [3, 6])
def test_models_with_the_same_program_have_independent_fixed_values(trials):
    counts = np.array([[1, 1, 1], [2, 0, 1], [0, 2, 1]]) * trials // 3
    data = export_constant_draws(pmm.Model(family=families.Multinomial(3, trials)), counts, [0.0, 0.0])
    assert (flatten_chains(data, "posterior_predictive", "y").sum(-1) == trials).all()


def test_reserved_and_non_ascii_names_are_exported(tmp_path):
    names = ["chain", "draw", "draw_", "mg/kg", "mg÷kg", "âge (ans)", "sample"]
    generator = np.random.default_rng(3)
    frame = pd.DataFrame(generator.normal(size=(60, len(names))), columns=names)
    frame["observation"] = generator.poisson(3, 60)
    fit = programs.poisson("observation ~ .").fit(frame, seed=1, iter_sampling=250)
    data = fit.to_arviz()
    expected = ["Intercept", "chain_", "draw__", "draw_", "mg÷kg_", "mg÷kg", "âge (ans)", "sample_"]
    assert list(az.summary(data).index) == expected
    for name, column in zip(expected, fit.draws, strict=True):
        assert_array_equal(flatten_chains(data, "posterior", name), fit.draws[column])
    assert_array_equal(data["observed_data"]["observation_"], frame["observation"])
    draw_plots(data)
    data.to_netcdf(str(tmp_path / "arviz.nc"))
    assert compute_elpd(az.from_netcdf(str(tmp_path / "arviz.nc"))) == pytest.approx(compute_elpd(data))


@pytest.mark.parametrize(
    ("index", "is_preserved"),
    [
        (pd.Index(list("abcdef")), True),
        (pd.date_range("2020-01-01", periods=6), True),
        (pd.Index([5, 5, 3, 2, 1, 0]), False),
        (pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]]), False),
    ],
    ids=["text", "dates", "duplicates", "levels"],
)
def test_observation_coordinate_preserves_only_a_unique_single_level_index(index, is_preserved):
    data = export_constant_draws(programs.poisson("dead ~ x"), DOSES.set_axis(index), [2.0, 0.5])
    assert list(data["log_likelihood"].indexes["observation"]) == list(index if is_preserved else range(6))


def test_edited_prior_exports_all_groups_and_added_parameters(tmp_path):
    (file := tmp_path / "edited.stan").write_text(programs.edited_logistic_code())
    frame = programs.LOGISTIC_DATA
    fit = programs.logistic().fit(frame, seed=1, stan_file=file, extra_data={"prior_sd": 0.2})
    data = fit.to_arviz()
    assert get_group_names(data) == GROUPS
    assert data.attrs["prior"] == "the edited program's prior"
    assert flatten_chains(data, "posterior", "spare").mean() == pytest.approx(3, abs=0.1)
    expected = stats.bernoulli.logpmf(frame["y"], special.expit(compute_linear_predictor(fit, frame["x"])))
    assert_allclose(flatten_chains(data, "log_likelihood", "y"), expected)

    file.write_text(re.sub(r"y ~ (\w+)\((.*)\);", r"target += 0.5 * \1_lpdf(y | \2);", file.read_text()))
    changed = programs.logistic().fit(frame, seed=1, stan_file=file, extra_data={"prior_sd": 0.2}).to_arviz()
    assert get_group_names(changed) == {"posterior", "sample_stats", "observed_data"}


def test_oversized_export_is_rejected_before_allocation():
    frame = pd.DataFrame({"y": [0, 1, 2], "n": [5e11, 3e11, 2e11]})
    with pytest.raises(pmm.DataError, match=r"4,000 draws of 1,000,000,000,000 .* 100,000,000\. .*fit\.draws"):
        export_constant_draws(pmm.Model(family="poisson"), frame, [0.7], freq_weights="n")
