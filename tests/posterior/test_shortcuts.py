"""Each optimisation for large fits, compared with the direct computation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import assert_within_mcse, logistic_row_means, spread_over_mcse
from scipy import special, stats

import pmmstan as pmm
from pmmstan.base.program import ProgramFlags
from pmmstan.engines.selection import Runner
from pmmstan.likelihood.binding import bind_model
from pmmstan.likelihood.rows.estimands import FamilyEstimand
from pmmstan.numerics.determinants import compute_log_gram_determinants
from pmmstan.posterior import sampler_config
from pmmstan.posterior.tails import TailCheck

LEVEL_COUNT = 40


def simulate_grouped_data(family, rows_per_level=8, level_count=LEVEL_COUNT, seed=0):
    generator = np.random.default_rng(seed)
    codes = np.arange(level_count * rows_per_level) % level_count
    eta = generator.normal(0.3, 0.6, level_count)[codes]
    y = {
        "bernoulli": generator.binomial(1, special.expit(eta)),
        "poisson": generator.poisson(np.exp(eta + 0.5)),
        "negative_binomial": generator.negative_binomial(2, 2 / (2 + np.exp(eta + 1))),
    }[family]
    covariates = {"x": generator.normal(size=len(y)), "h": generator.choice(list("abc"), len(y))}
    return pd.DataFrame(
        {"g": [f"g{code:03}" for code in codes], "y": y, "w": generator.integers(1, 4, len(y))} | covariates
    )


@pytest.fixture
def sampler_runs(monkeypatch):
    """Record the options of each sampler run."""
    recorded_options, sample = [], Runner.sample
    monkeypatch.setattr(
        Runner, "sample", lambda *arguments: recorded_options.append(arguments[3]) or sample(*arguments)
    )
    return recorded_options


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ 0 + g", "y ~ g + x + h", "y ~ C(g, contr.sum) + x", "y ~ g:x"])
@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
def test_grouped_determinant_equals_direct_determinant(formula, family):
    bound = bind_model(pmm.Model(formula, family=family).spec, simulate_grouped_data(family), "w")
    determinant, laplace, coefficient_count = (
        bound.density.prior.determinant,
        bound.density.prior.whitening_approximation,
        bound.likelihood.design.X.shape[1],
    )
    assert (determinant._grouped_columns is None) == (":" in formula)
    points = laplace.point + np.random.default_rng(1).normal(size=(3, len(laplace.point))) @ laplace.covariance_factor.T
    constant = 2 * np.linalg.slogdet(laplace.covariance_factor[:coefficient_count, :coefficient_count])[1]
    direct = [
        [value + constant, *gradient @ laplace.covariance_factor] for value, gradient, _ in map(determinant, points)
    ]
    assert_allclose(determinant.evaluate_at(points, laplace, has_gradient=True), direct, atol=1e-8)


@pytest.mark.parametrize(
    ("family", "link"), [("bernoulli", "logit"), ("bernoulli", "cloglog"), ("negative_binomial", "log")]
)
def test_curvature_corrected_surrogate_agrees_between_stan_and_numpy(family, link):
    bound = bind_model(
        pmm.Model("y ~ g + x", family=family, link=link, prior="aup").spec, simulate_grouped_data(family)
    )
    flags, runner = ProgramFlags(defer=True, bend=True), Runner(bound.program.source.body, "embedded")
    data, z = bound.program.build_data(flags), np.random.default_rng(0).normal(0, 0.7, (4, len(bound.names)))
    assert data["N_bend"] == data["N"]
    values, gradients = runner.compute_log_density(data, z)
    parameters = bound.density.prior.laplace.to_parameters(z)
    assert_allclose(bound.program.compute_gradient(parameters, flags), gradients, atol=1e-6)
    expected_log_weight = runner.compute_log_density(bound.program.build_data(ProgramFlags()), z)[0] - values
    assert np.ptp(bound.program.complete_draws(parameters, flags)[1] - expected_log_weight) < 1e-4
    assert_allclose(runner.generate_quantities(data, {"z": z[None]})["log_weight"][0], expected_log_weight, atol=1e-8)


@pytest.mark.parametrize("prior", ["pmm", "aup"])
def test_many_small_binary_groups_match_exact_means(prior, sampler_runs):
    """Both priors make each group's posterior Beta(events, non-events), apart from the weight bound."""
    data = simulate_grouped_data("bernoulli", 12)
    events = data.groupby("g")["y"].sum()
    data.loc[data["g"] == "g000", "y"] = 0
    table = pmm.Model("y ~ g", family="bernoulli", prior=prior).fit(data, seed=1).predict(data[:LEVEL_COUNT])
    is_moderate = ((events > 3) & (events < 9) & (events.index != "g000")).to_numpy()
    assert_allclose(table["mean"][is_moderate], events[is_moderate] / 12, atol=2e-3)
    assert table["mcse"][is_moderate].max() < 5e-4 and len(sampler_runs) <= 2


def test_hundreds_of_levels_match_exact_means_with_small_mcse():
    data = simulate_grouped_data("poisson", 20, 300)
    table = pmm.Model("y ~ g", family="poisson").fit(data, seed=1).predict(data[:300])
    z_scores = (table["mean"].to_numpy() - data.groupby("g")["y"].mean()) / table["mcse"].to_numpy()
    assert np.sqrt(np.mean(z_scores**2)) < 1.5 and table["mcse"].max() < 1e-4


@pytest.mark.parametrize(("family", "link"), [("poisson", None), ("bernoulli", "cloglog"), ("negative_binomial", None)])
def test_sparse_design_matrix_preserves_log_density(family, link):
    data = simulate_grouped_data(family, 12)
    data["x"], data["o"] = np.random.default_rng(1).normal(size=(2, len(data))) / 4
    bound = bind_model(pmm.Model("y ~ g + x + offset(o)", family=family, link=link).spec, data)
    sparse, dense = (bound.program.build_data(ProgramFlags(report=report)) for report in (False, True))
    assert (sparse["P_sparse"], dense["P_sparse"]) == (3, 0)
    z, runner = (
        np.random.default_rng(2).normal(size=(3, len(bound.names))),
        Runner(bound.program.source.body, "embedded"),
    )
    for actual, expected in zip(
        runner.compute_log_density(sparse, z), runner.compute_log_density(dense, z), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-8)


def test_transformed_draws_give_jeffreys_intervals(sampler_runs):
    data = simulate_grouped_data("poisson", 10, 80)
    fit = pmm.Model("y ~ g", family="poisson", prior="aup").fit(data, seed=1)
    table, totals = fit.predict(data[:80], interval_mcse=True), data.groupby("g")["y"].sum().to_numpy()
    assert len(sampler_runs) == 1 and fit._result.interval_posterior.draws is not fit._result.posterior.draws
    assert_allclose(table["mean"][totals > 7], totals[totals > 7] / 10, rtol=3e-4)  # the weight bound shifts the rest
    for endpoint, probability in (("mean_lower", 0.025), ("mean_upper", 0.975)):
        z_scores = (table[endpoint] - stats.gamma.ppf(probability, totals + 0.5) / 10) / table[f"{endpoint}_mcse"]
        assert abs(z_scores.mean()) < 0.6 and z_scores.std() < 1.5


@pytest.mark.parametrize(("relative_scaling", "is_used"), [(0.05, True), (1.0, False)])
def test_determinant_is_linearised_only_where_accurate(relative_scaling, is_used):
    generator = np.random.default_rng(0)
    data = pd.DataFrame(generator.normal(size=(240, 23))).add_prefix("x").assign(y=generator.integers(2, size=240))
    bound = bind_model(pmm.Model("y ~ .", family="bernoulli", prior="aup").spec, data)
    z = generator.normal(size=(640, 24))
    base_draws = bound.program.complete_draws(bound.density.prior.laplace.to_parameters(z), ProgramFlags(defer=True))[0]
    prior = bound.interval_density.prior
    parameters = bound.density.prior.laplace.to_parameters((1 + relative_scaling) * z + 0.1)
    draw_sets = prior.build_nearby_draws(parameters, base_draws), prior.build_draws(parameters, is_approximate=True)
    errors = np.subtract(*map(prior.compute_log_density, draw_sets))
    assert errors.any() == is_used and errors.std() < 0.02


@pytest.mark.parametrize("column_count", [3, 11, 47])
def test_blockwise_determinants_match_numpy(column_count):
    generator = np.random.default_rng(column_count)
    columns, weights = generator.normal(size=(300, column_count)), generator.lognormal(0, 2, (5, 300))
    actual = compute_log_gram_determinants(
        columns,
        lambda batch, rows: weights[batch, rows],
        5,
        lambda batch, rows, derivatives: derivatives @ np.eye(300)[rows],
    )
    grams = columns.T * weights[:, None] @ columns
    assert_allclose(actual[:, 0], np.linalg.slogdet(grams)[1], rtol=1e-10)
    assert_allclose(actual[:, 1:], np.vecdot(columns @ np.linalg.inv(grams), columns), rtol=1e-8)


def test_binary_prediction_interval_equals_mixture_interval(monkeypatch):
    x = np.linspace(-3, 3, 200)
    data = {"x": x, "y": np.random.default_rng(0).binomial(1, special.expit(x))}
    fit, rows = pmm.Model("y ~ x", family="bernoulli").fit(data, seed=1), {"x": [-9, -2.5, 0, 2.5, 9]}
    assert fit._model.build_rows(rows).estimand.is_indicator
    direct = fit.predict(rows)
    monkeypatch.setattr(FamilyEstimand, "is_indicator", False)
    pd.testing.assert_frame_equal(direct, fit.predict(rows))
    assert (direct["lower"] + direct["upper"]).tolist() == [0, 1, 1, 1, 2]


def test_count_bounded_by_fixed_parameter_is_not_treated_as_binary():
    density = "lgamma(n + 1) - lgamma(y + 1) - lgamma(n - y + 1) + y * log(p) + (n - y) * log(1 - p)"
    family = pmm.Family(density, params={"p": (0, 1), "n": (0, None)}, support=(0, "n"), discrete=True, mean="n * p")
    data = {"x": np.tile([-1.0, 1.0], 30), "y": np.repeat([1, 2, 2, 3, 3], 12)}
    table = pmm.Model("y ~ x", family=family.fix(n=5)).fit(data, seed=1).predict({"x": [0]})
    assert table[["lower", "upper"]].to_numpy().tolist() == [stats.binom.ppf([0.025, 0.975], 5, 2.2 / 5).tolist()]


def test_transformed_draws_round_trip(tmp_path):
    data = simulate_grouped_data("poisson", 10, 80)
    fit = pmm.Model("y ~ g", family="poisson", prior="aup").fit(data, seed=1)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(pmm.load(tmp_path / "fit.nc").predict(data[:3]), fit.predict(data[:3]))


def test_short_run_with_long_tails_falls_back_to_full_run(sampler_runs, monkeypatch):
    monkeypatch.setattr(TailCheck, "has_long_tails", False)
    generator = np.random.default_rng(2)
    data = pd.DataFrame({"x": generator.normal(size=200)})
    data["y"] = generator.poisson(np.exp(data["x"] / 2)) * (generator.random(200) > 0.03)
    pmm.Model("y ~ x", family="zero_inflated_poisson").fit(data, seed=1)
    assert sampler_config.is_short_run(sampler_runs[0]) and not sampler_config.is_short_run(sampler_runs[-1])


def simulate_rare_events():
    generator = np.random.default_rng(0)
    x = generator.normal(size=300)
    return pd.DataFrame({"x": x, "y": np.isin(np.arange(300), generator.choice(300, 3, p=special.softmax(x)))})


def test_three_events_trigger_long_run_and_match_quadrature(sampler_runs):
    data, rows = simulate_rare_events(), np.array([-2.0, 0.0, 2.0])
    table = pmm.Model("y ~ x", family="bernoulli").fit(data, seed=1).predict({"x": rows})
    assert (
        sampler_config.is_short_run(sampler_runs[0])
        and sampler_runs[-1]["iter_sampling"] > 3 * sampler_config.MAX_DRAW_COUNT
    )
    assert_within_mcse(table, logistic_row_means(data["x"].to_numpy(), data["y"].to_numpy(), rows, "pmm"))


def test_near_normal_posterior_reuses_draws_for_intervals():
    data = simulate_grouped_data("poisson", rows_per_level=20, level_count=3)
    fit = pmm.Model("y ~ g", family="poisson", prior="aup").fit(data, seed=1)
    table, totals = fit.predict(data[:3], interval_mcse=True), data.groupby("g")["y"].sum().to_numpy()
    assert fit._result.interval_posterior.draws is fit._result.posterior.draws
    for endpoint, probability in (("mean_lower", 0.025), ("mean_upper", 0.975)):
        assert (
            np.abs(table[endpoint] - stats.gamma.ppf(probability, totals + 0.5) / 20) < 4 * table[f"{endpoint}_mcse"]
        ).all()
        assert (table[f"{endpoint}_mcse"] < 0.01 * (table["mean_upper"] - table["mean_lower"])).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lognormal", "weibull"])
def test_mcse_bounds_variation_across_seeds_in_small_truncated_regression(family):
    generator = np.random.default_rng(1)
    x = generator.normal(size=200)
    y = np.exp(0.4 * x) * (generator.lognormal(size=200) if family == "lognormal" else generator.weibull(1.5, 200))
    data = pd.DataFrame({"x": x, "y": y}).query("y > 0.5")[:40]
    model = pmm.Model("truncated(y, lower=0.5) ~ x", family=family, prior="aup")
    tables = [model.fit(data, seed=10 * seed).predict({"x": [-1.5, 0, 1.5]}) for seed in range(20)]
    assert spread_over_mcse(tables).max() < 1.5


def test_long_tail_from_high_leverage_row_is_sampled():
    """The row at x = 208 narrows the mode, and much of the mass lies over 10 Laplace standard deviations away."""
    generator = np.random.default_rng(41)
    x = np.exp(1.5 * generator.normal(size=600))
    y = generator.binomial(1, 0.015, 600)
    a, b = (grid.ravel() for grid in np.meshgrid(np.linspace(-6, -2, 41), np.linspace(-1, 0.1, 441)))
    eta = a[:, None] + b[:, None] * x
    w = special.expit(eta) * special.expit(-eta)
    log_density = eta @ y - np.logaddexp(0, eta).sum(1) + np.log(w.sum(1) * (w @ x**2) - (w @ x) ** 2)
    probability = special.expit(a)
    exact = probability @ special.softmax(log_density - np.log(probability * (1 - probability)))
    model = pmm.Model("y ~ x", family="bernoulli", prior="aup")
    assert_within_mcse(model.fit({"x": x, "y": y}, seed=61).predict({"x": [0.0]}), exact)
    tails = TailCheck.from_program(bind_model(model.spec, {"x": x, "y": y}).program)
    assert tails.has_long_tails and not tails.adjust_flags(ProgramFlags(defer=True, bend=True)).defer
    assert not TailCheck.from_program(bind_model(model.spec, {"x": np.log(x), "y": y}).program).has_long_tails


@pytest.mark.parametrize("row_count", [12, 2000])
def test_prediction_interval_inverts_mixture_cdf(row_count):
    tail_probabilities = []
    for seed in range(6):
        generator = np.random.default_rng(seed)
        data = pd.DataFrame({"x": generator.normal(size=row_count)}).assign(y=generator.gamma(3, size=row_count))
        fit = pmm.Model("y ~ x", family="gamma").fit(data, seed=1)
        posterior, endpoints = (
            fit._result.interval_posterior,
            fit.predict({"x": [1.0]})[["lower", "upper"]].to_numpy().T,
        )
        intercept, slope, shape = posterior.draws.parameters.T
        tail_probabilities.append(
            stats.gamma.cdf(endpoints, shape, scale=np.exp(intercept + slope) / shape) @ posterior.weights
        )
    assert_allclose(np.mean(tail_probabilities, axis=0), [0.025, 0.975], atol=6e-4)
