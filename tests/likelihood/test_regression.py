"""Regressions, compared with reference values, statsmodels and independent quadrature."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from oracles import (
    Grid,
    assert_same,
    assert_within_mcse,
    log_det_two_columns,
    logistic_row_means,
    lognormal_unbiased_means,
    sample_with_log_moments,
    spread_over_mcse,
)
from programs import gamma, logistic, lognormal, orings, poisson
from scipy import special, stats

import pmmstan as pmm
from pmmstan.base.diagnostics import StatusCode
from pmmstan.base.program import ProgramFlags
from pmmstan.likelihood.binding import bind_model

SLOW = pytest.mark.slow
TEMPERATURES = {"x": [31, 53, 65, 70, 75, 81]}
EXPECTED_ORING_MEANS = {
    "pmm": [0.99933, 0.94714, 0.49155, 0.22966, 0.08318, 0.02045],
    "aup": [0.99930, 0.94887, 0.47181, 0.23873, 0.08665, 0.02006],
    "jeffreys": [0.9797, 0.8777, 0.4906, 0.2458, 0.1108, 0.0475],
}
links = sm.families.links
# For each family and link: the statsmodels family, and a sampler of y given the linear predictor.
FAMILIES = {
    ("bernoulli", "logit"): (sm.families.Binomial(), lambda g, eta: g.binomial(1, special.expit(eta - 1.5))),
    ("bernoulli", "probit"): (
        sm.families.Binomial(links.Probit()),
        lambda g, eta: g.binomial(1, special.ndtr(eta - 1)),
    ),
    ("bernoulli", "cloglog"): (
        sm.families.Binomial(links.CLogLog()),
        lambda g, eta: g.binomial(1, -np.expm1(-np.exp(eta - 2))),
    ),
    ("poisson", "log"): (sm.families.Poisson(), lambda g, eta: g.poisson(np.exp(eta))),
    ("negative_binomial", "log"): (None, lambda g, eta: g.negative_binomial(2, 2 / (2 + np.exp(eta)))),
    ("normal", "identity"): (sm.families.Gaussian(), lambda g, eta: g.normal(eta)),
    ("normal", "log"): (sm.families.Gaussian(links.Log()), lambda g, eta: g.normal(np.exp(eta))),
    ("gamma", "log"): (sm.families.Gamma(links.Log()), lambda g, eta: g.gamma(3, np.exp(eta) / 3)),
    ("gamma", "inverse"): (sm.families.Gamma(), lambda g, eta: g.gamma(3, 1 / (1 + eta) / 3)),
    ("inverse_gaussian", "log"): (
        sm.families.InverseGaussian(links.Log()),
        lambda g, eta: g.wald(np.exp(eta), 10),
    ),
    ("lognormal", "identity"): (None, lambda g, eta: g.lognormal(eta)),
}


def simulate_data(family, link, n, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": generator.uniform(-1.5, 1.5, n), "g": generator.choice(["a", "b"], n)})
    return frame.assign(y=FAMILIES[family, link][1](generator, 1 + 0.5 * frame["x"] + 0.3 * (frame["g"] == "b")))


def compute_reference_plug_in(family, link, frame):
    x, y = np.column_stack([np.ones(len(frame)), frame["x"], frame["g"] == "b"]), frame["y"].to_numpy()
    if family == "lognormal":
        fit = sm.OLS(np.log(y), x).fit()
        return np.exp(fit.fittedvalues + fit.ssr / len(y) / 2)
    if family == "negative_binomial":
        model = sm.NegativeBinomial(y, x)
        return model.fit(model.fit(disp=0).params, method="newton", tol=1e-12, disp=0).predict()
    return sm.GLM(y, x, FAMILIES[family, link][0]).fit(tol=1e-13, maxiter=300).mu


@pytest.mark.filterwarnings("ignore:The InversePower link")
@pytest.mark.parametrize(("family", "link"), FAMILIES)
def test_plug_in_matches_statsmodels(family, link):
    frame = simulate_data(family, link, 150)
    bound = bind_model(pmm.Model("y ~ x + g", family=family, link=link).spec, frame)
    np.testing.assert_allclose(
        bound.build_rows(None).derivatives.value, compute_reference_plug_in(family, link, frame), rtol=1e-6
    )


@pytest.mark.parametrize("prior", ["pmm", "aup", pytest.param("jeffreys", marks=SLOW)])
def test_oring_predictions_match_reference_values(prior):
    table = logistic(prior=prior).fit(orings(), seed=1).predict(TEMPERATURES)
    assert_within_mcse(table, EXPECTED_ORING_MEANS[prior], slack=6e-5 if prior == "jeffreys" else 1e-5)
    np.testing.assert_allclose(table["plug_in"], [0.9996, 0.9392, 0.4881, 0.2300, 0.0855, 0.0227], atol=6e-5)
    assert table["status"][0].startswith("ok" if prior == "jeffreys" else "cap matters")
    assert list(table["status"][2:5]) == ["ok"] * 3


def test_summary_reports_prior_and_firth_estimate():
    fit = logistic(prior="aup").fit(orings(), seed=1)
    summary, ratios = fit.summary(), fit.summary(exponentiate=True)
    x, y = orings()["x"].to_numpy() - 70.0, orings()["y"].to_numpy()

    def compute_penalised_log_likelihood(a, b):
        eta = a[:, None] + b[:, None] * x
        return special.log_expit(eta * (2 * y - 1)).sum(1) + log_det_two_columns(x, stats.logistic.pdf(eta)) / 2

    assert summary.loc["x", "jeffreys_mode"] == pytest.approx(
        Grid(compute_penalised_log_likelihood, [0, 0], points=3).mode[1], rel=1e-5
    )
    assert summary["mle"].tolist() == pytest.approx([15.0429, -0.232163], rel=1e-5)
    assert ratios.loc["x", "mle"] == pytest.approx(np.exp(-0.232163), rel=1e-5) and "mean" not in ratios
    assert "Prior of the draws: det I" in repr(summary) and "unbiased" in repr(fit)


def test_lognormal_sample_matches_reference_values():
    """The sample has the sufficient statistics of 15 chromium concentrations (US EPA, 1992)."""
    table = lognormal().fit(sample_with_log_moments(15, 4.3786357244, 1.2045028401), seed=1).predict()
    assert_within_mcse(table, 165.2171, slack=1e-3)
    assert table["plug_in"][0] == pytest.approx(164.68742, abs=1e-5)


def test_lognormal_regression_has_the_closed_form_unbiased_mean():
    frame = simulate_data("lognormal", "identity", 25)
    x = np.column_stack([np.ones(25), frame["x"]])
    model = pmm.Model("y ~ x", family="lognormal", prior="aup")
    assert_within_mcse(
        model.fit(frame, seed=1).predict(frame[:5]),
        lognormal_unbiased_means(x, frame["y"], x[:5]),
        slack=3e-4,
    )
    single_row_total = model.fit(frame, seed=1).predict(frame[:1], aggregate="sum")
    assert_within_mcse(single_row_total, lognormal_unbiased_means(x, frame["y"], x[:1]), slack=3e-4)
    sample = {"y": sample_with_log_moments(15, 4.3786357244, 1.2045028401)}
    assert_within_mcse(
        pmm.Model("y ~ 1", family="lognormal", prior="aup").fit(sample, seed=1).predict()[:1], 158.65587, 0.02
    )


def compute_sampled_matching_error(fit, rows):
    """Return the mean of the draws minus the plug-in, which is finite even if the posterior mean is infinite."""
    targets, posterior = fit._model.build_rows(rows), fit._result.posterior
    return (
        posterior.compute_means(targets.evaluate_at(np.arange(len(rows)), posterior.draws)).value
        - fit.predict(rows)["plug_in"]
    )


@pytest.mark.parametrize(
    ("family", "link"),
    [pytest.param(*pair, marks=[SLOW] * (pair[1] in ("probit", "cloglog", "inverse"))) for pair in FAMILIES],
)
def test_pmm_has_smaller_matching_error_than_jeffreys(family, link):
    model, pmm_errors, jeffreys_errors = pmm.Model("y ~ x + g", family=family, link=link), [], []
    jeffreys = model.with_prior("jeffreys")
    for seed in range(3):
        frame = simulate_data(family, link, 400, seed)
        fit = model.fit(frame, seed=seed)
        table = fit.predict(frame[:10])
        pmm_errors.append(table["mean"] - table["plug_in"])
        jeffreys_errors.append(compute_sampled_matching_error(jeffreys.fit(frame, seed=seed), frame[:10]))
    # Under the normal's identity link, Jeffreys' prior is itself matched.
    assert np.sqrt(np.mean(np.square(pmm_errors))) < max(
        np.sqrt(np.mean(np.square(jeffreys_errors))) / 5, 1e-4 * (link == "identity")
    )


@SLOW
@pytest.mark.parametrize(
    ("family", "link"),
    [("bernoulli", "cloglog"), ("gamma", "inverse"), ("negative_binomial", "log"), ("normal", "log")],
)
def test_aup_mean_approximates_corrected_plug_in(family, link):
    frame = simulate_data(family, link, 400)
    table = pmm.Model("y ~ x + g", family=family, link=link, prior="aup").fit(frame, seed=1).predict(frame[:10])
    corrected = table["plug_in_corrected"]
    assert np.linalg.norm(table["mean"] - corrected) < np.linalg.norm(
        table["plug_in"] - corrected
    ) / 3 + 3 * np.linalg.norm(table["mcse"])


def test_matching_error_predicts_jeffreys_mean_minus_plug_in():
    frame = simulate_data("poisson", "log", 500)
    model = pmm.Model("y ~ 0 + x", family="poisson", prior="jeffreys")
    fit = model.fit(frame, method="quadrature")
    table = fit.predict(frame[:4])
    errors = model.matching_error(lambda point: model.log_prior(point, frame), fit.summary()["mle"], frame, frame[:4])
    np.testing.assert_allclose(500 * (table["mean"] - table["plug_in"]), errors, rtol=0.02)


@pytest.mark.parametrize("prior", [pytest.param("pmm", marks=SLOW), "aup"])
@pytest.mark.parametrize(
    ("n", "p"), [(23, 2), *(pytest.param(*size, marks=SLOW) for size in [(100, 10), (300, 30), (1000, 10)])]
)
def test_mcse_matches_standard_deviation_across_seeds(n, p, prior):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(n, p - 1))).add_prefix("x")
    frame["y"] = generator.random(n) < special.expit(frame.sum(axis=1) / np.sqrt(p))
    frame = orings() if n == 23 else frame
    ratios = spread_over_mcse(
        [logistic("y ~ .", prior).fit(frame, seed=seed).predict(frame[:40]) for seed in range(30)]
    )
    assert np.mean((ratios > 1 / 1.5) & (ratios < 1.5)) >= 0.9, np.sort(ratios)


def test_separated_data_fits_and_names_the_term():
    frame = pd.DataFrame({"x": np.arange(10) - 4.5, "noise": np.random.default_rng(0).normal(size=10)}).eval(
        "y = x > 0"
    )
    table = logistic().fit(frame, seed=1).predict(frame[3:7])
    assert_within_mcse(
        table, logistic_row_means(frame["x"].to_numpy(), frame["y"].to_numpy(), frame["x"][3:7], "pmm"), 3e-4
    )
    assert table["plug_in"].tolist() == [0, 0, 1, 1]
    assert (
        bind_model(logistic("y ~ x + noise").spec, frame).matching.estimate.reason.format_message()
        == "no MLE: separated by x"
    )
    with pytest.raises(pmm.PosteriorError, match="improper under the 'flat' prior"):
        logistic(prior="flat").fit(frame)


CELLS = pd.DataFrame({"g": list("aaabbbccc"), "y": [0, 0, 0, 1, 3, 2, 5, 4, 7]})


def test_all_zero_level_is_flagged_and_other_levels_are_unbiased():
    table = poisson("y ~ g").fit(CELLS, seed=1).predict(CELLS[::3])
    assert [status[:22] for status in table["status"]] == ["no MLE: separated by g", "ok", "ok"]
    assert table["plug_in"].tolist() == pytest.approx([0, 2, 16 / 3])
    assert 0 < table["mean"].iloc[0] < 0.2
    assert_within_mcse(table[1:], [2, 16 / 3], slack=2e-4)
    np.testing.assert_allclose(table["mean_upper"], stats.gamma.ppf(0.975, [0.5, 6.5, 16.5]) / 3, rtol=0.15)


def test_totals_and_contrasts_are_unbiased():
    cells = CELLS.assign(y=[2, 4, 3, 1, 3, 2, 5, 4, 7])
    fit = poisson("y ~ g").fit(cells, seed=1)
    totals = fit.predict(cells, aggregate="sum", by="g")
    assert list(totals.index) == ["a", "b", "c"]
    assert_within_mcse(totals, [9, 6, 16], slack=1e-3)
    assert totals.loc["c", ["lower", "upper"]].tolist() == pytest.approx(
        stats.nbinom.ppf([0.025, 0.975], 16.5, 0.5), abs=2
    )
    assert_within_mcse(fit.predict(aggregate="mean"), 31 / 9, slack=1e-4)
    assert_within_mcse(fit.contrast(cells[6:], cells[3:6]), 10 / 3, slack=1e-6)
    ratio = fit.contrast(cells[6:], cells[3:6], "ratio")
    assert_within_mcse(ratio, 16 / 7, slack=1e-3)  # the usual unbiased estimate of a ratio of Poisson means
    assert ratio[["plug_in", "plug_in_corrected"]].iloc[0].tolist() == pytest.approx([16 / 6, 16 / 6 * (1 - 1 / 6)])


def test_a_risk_difference_is_matched():
    frame = simulate_data("bernoulli", "logit", 200)
    fit = logistic("y ~ x + g").fit(frame, seed=1)
    for kind in ("difference", "ratio"):
        row = fit.contrast(frame.assign(g="b"), frame.assign(g="a"), kind).iloc[0]
        assert abs(row["mean"] - row["plug_in"]) < 0.004 * (row["mean_upper"] - row["mean_lower"])


@pytest.mark.parametrize(
    "options", [{"target": "average"}, pytest.param({"covariates": {"x": stats.norm(65, 5)}}, id="distribution")]
)
def test_aggregate_target_matches_quadrature(options):
    model = pmm.Model("y ~ x", family="bernoulli", **options)
    fit, x, y = model.fit(orings(), seed=1), orings()["x"].to_numpy(), orings()["y"].to_numpy()
    points = x if "target" in options else stats.norm(65, 5).ppf((np.arange(400) + 0.5) / 400)

    def compute_log_posterior(a, b):
        prior = model.log_prior({"Intercept": a - 70 * b, "x": b}, orings()) if len(a) > 1 else 0
        return special.log_expit((a[:, None] + b[:, None] * (x - 70)) * (2 * y - 1)).sum(1) + prior

    table = fit.predict()
    expected = Grid(compute_log_posterior, [0, 0], points=101).mean(
        lambda a, b: special.expit(a[:, None] + b[:, None] * (points - 70)).mean(1)
    )
    assert_within_mcse(table, expected, slack=5e-5)
    assert abs(table["mean"][0] - table["plug_in"][0]) < 0.004
    assert fit.predict({"x": [70]})["status"][0] == "matched on average only"


@SLOW
def test_expression_and_quantile_targets_are_matched_in_regression():
    frame = simulate_data("bernoulli", "logit", 600)
    median_dose = pmm.Model("y ~ x", family="bernoulli", target="-Intercept/x").fit(frame, seed=1).predict().iloc[0]
    assert abs(median_dose["mean"] - median_dose["plug_in"]) < 0.01 * (
        median_dose["mean_upper"] - median_dose["mean_lower"]
    )
    frame = simulate_data("lognormal", "identity", 200)
    table = (
        pmm.Model("y ~ x", family="lognormal", target=pmm.targets.quantile(0.9)).fit(frame, seed=1).predict(frame[:3])
    )
    ols = sm.OLS(np.log(frame["y"]), sm.add_constant(frame["x"])).fit()
    np.testing.assert_allclose(
        table["plug_in"], np.exp(ols.fittedvalues[:3] + stats.norm.ppf(0.9) * np.sqrt(ols.ssr / 200))
    )
    np.testing.assert_allclose(table["mean"], table["plug_in"], rtol=1e-3)


def test_normal_intervals_match_student_t_intervals():
    frame = simulate_data("normal", "identity", 20)
    fit = pmm.Model("y ~ x + g", family="normal").fit(frame, seed=1)
    table = fit.predict()
    ols = sm.OLS.from_formula("y ~ x + g", frame).fit().get_prediction().summary_frame()
    assert_within_mcse(table, ols["mean"], slack=1e-9)
    for column, reference_column in (
        ("mean_upper", "mean_ci_upper"),
        ("lower", "obs_ci_lower"),
        ("upper", "obs_ci_upper"),
    ):
        np.testing.assert_allclose(
            table[column] - ols["mean"], ols[reference_column] - ols["mean"], rtol=0.1 if "mean" in column else 0.04
        )
    draws = fit.predict_draws(frame[:2])
    assert "Jeffreys" in draws.attrs["prior"]
    np.testing.assert_allclose(draws.quantile(0.975), ols["obs_ci_upper"][:2], atol=0.3)


def test_infinite_means_are_detected():
    def get_infinite_mask(family, frame, rows, prior="jeffreys", formula="y ~ x"):
        return (
            bind_model(pmm.Model(formula, family=family, prior=prior).spec, frame)
            .build_rows(rows)
            .get_mask(StatusCode.MEAN_INFINITE)
            .tolist()
        )

    # Where Jeffreys' prior is constant or decays polynomially, log(likelihood * mean) is unbounded.
    large_values, small_shape = np.array([[100.0], [200.0], [400.0]]), 0.01
    log_integrands = {
        "gamma": lambda y: (
            stats.gamma.logpdf(y, small_shape, scale=np.exp(large_values) / small_shape).sum(1) + large_values[:, 0]
        ),
        "negative_binomial": lambda y: (
            stats.nbinom.logpmf(y, small_shape, small_shape / (small_shape + np.exp(large_values))).sum(1)
            + large_values[:, 0]
        ),
        "lognormal": lambda y: stats.lognorm.logpdf(y, large_values).sum(1) + large_values[:, 0] ** 2 / 2,
    }
    for family, log_integrand in log_integrands.items():
        link = "identity" if family == "lognormal" else "log"
        frame = simulate_data(family, link, 50)
        assert (np.diff(log_integrand(frame["y"].to_numpy())) > 40).all()
        jeffreys, matched = (
            pmm.Model("y ~ x + g", family=family, prior=prior).fit(frame, seed=1).predict(frame[:1])["mean"].item()
            for prior in ("jeffreys", "pmm")
        )
        assert jeffreys == np.inf and matched == pytest.approx(
            compute_reference_plug_in(family, link, frame)[0], rel=0.01
        )
    # The means at x = 0 and 1 are gamma with shapes 2.5 and 1.5, and the mean at x is m0**(1 - x) * m1**x.
    counts = {"x": [0, 1], "y": [2, 1]}
    assert get_infinite_mask("poisson", counts, {"x": [-1.6, -1.4, 0.5, 3.4, 3.6]}) == [
        True,
        False,
        False,
        False,
        True,
    ]


def test_negative_binomial_without_overdispersion_is_matched_at_the_poisson_limit():
    frame = simulate_data("poisson", "log", 80).assign(y=lambda rows: np.round(np.exp(1 + rows["x"] / 2)))
    bound_models = [
        bind_model(pmm.Model("y ~ x", family=name).spec, frame) for name in ("negative_binomial", "poisson")
    ]
    assert bound_models[0].matching.estimate.parameters[-1] == np.inf
    np.testing.assert_allclose(*(bound.build_rows(None).derivatives.value for bound in bound_models), rtol=1e-8)


def test_programs_do_not_depend_on_formula_or_data():
    assert logistic("`a */ b` ~ bs(x, df=4) * g + offset(t)").stan_code == logistic().stan_code
    assert gamma("y ~ 1").stan_code == gamma().stan_code


def test_estimation_prior_matches_the_coefficients():
    frame = simulate_data("gamma", "log", 100).assign(x=lambda rows: rows["x"] + 2)
    for family in (pmm.families.Gamma(shape=3), pmm.families.InverseGaussian(shape=3)):
        summary = pmm.Model("y ~ 0 + x", family=family, prior="mm").fit(frame, method="quadrature").summary().iloc[0]
        assert abs(summary["mean"] - summary["mle"]) < 0.003 * summary["sd"]
    with pytest.raises(pmm.ModelError, match="no solution"):
        pmm.Model("y ~ x", family="bernoulli", link="probit", prior="mm").fit(orings())


def test_low_effective_sample_size_warns_and_sets_status():
    with pytest.warns(pmm.PmmWarning, match="effective size"):
        fit = logistic().fit(orings(), seed=1, iter_sampling=20, iter_warmup=20)
    assert "effective size" in fit.predict({"x": [70]})["status"][0]


@pytest.mark.parametrize(("family", "link"), [("bernoulli", "probit"), ("negative_binomial", "log"), ("normal", "log")])
def test_surrogate_log_weight_gradient_matches_finite_differences(family, link):
    bound = bind_model(
        pmm.Model("y ~ x + g", family=family, link=link, prior="aup").spec, simulate_data(family, link, 60)
    )
    laplace, parameter_count = bound.density.prior.whitening_approximation, len(bound.names)
    z = np.random.default_rng(0).normal(size=parameter_count) + 0.05 * np.vstack(
        [np.zeros(parameter_count), np.eye(parameter_count), -np.eye(parameter_count)]
    )
    parameters = bound.likelihood.to_parameters(laplace.point + z @ laplace.covariance_factor.T)
    draws, log_weight = bound.program.complete_draws(parameters, ProgramFlags(defer=True))
    differences = (log_weight[1 : parameter_count + 1] - log_weight[parameter_count + 1 :]) / 0.1
    assert np.abs(differences).max() > 1e-3
    np.testing.assert_allclose(draws.smooth_weight.gradient[0], differences, atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_means_with_many_coefficients_are_exact_within_small_mcse(family):
    """With a coefficient for each of 30 groups, a group's mean has a closed form."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"g": pd.Categorical(np.repeat(np.arange(30), 10))})
    frame["y"] = generator.poisson(3, 300) if family == "poisson" else generator.gamma(3, 1, 300)
    model = poisson("y ~ g") if family == "poisson" else gamma("y ~ g")
    table = model.fit(frame, seed=1).predict(frame[::10])
    # Under both priors the posterior mean is the group's sample mean, for any gamma shape.
    z_scores = (table["mean"] - frame.groupby("g")["y"].transform("mean")[::10]) / table["mcse"]
    assert np.sqrt(np.mean(z_scores**2)) < 1.5 and z_scores.abs().max() < 5
    independent_draw_mcse = (table["mean_upper"] - table["mean_lower"]) / 4 / np.sqrt(4000)
    assert np.median(table["mcse"] / independent_draw_mcse) < 0.1


@pytest.mark.parametrize("options", [{}, {"aggregate": "sum", "by": "pair"}], ids=["rows", "totals"])
def test_wide_regression_bias_is_small_relative_to_mcse(options):
    """Rows share their draws, so a bias shifts all rows in one direction. The reference has iter_sampling=4000."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(300, 29))).add_prefix("x")
    frame["y"] = generator.poisson(np.exp(0.7 + frame.sum(axis=1) / np.sqrt(30)))
    model, rows = poisson("y ~ ."), frame[:60].assign(pair=np.arange(60) // 2)
    reference = model.fit(frame, seed=99, iter_sampling=4000).predict(rows, **options)["mean"]
    tables = [model.fit(frame, seed=10 * k).predict(rows, **options) for k in range(4)]
    z_scores = np.array([(table["mean"] - reference) / table["mcse"] for table in tables])
    assert abs(z_scores.mean()) < 0.6 and np.sqrt(np.mean(z_scores**2)) < 1.4


def test_printed_summary_includes_every_column():
    summary = logistic().fit(orings(), seed=1).summary()
    with pd.option_context("display.max_columns", 4):
        assert set(summary.columns) <= set(str(summary).split())


@pytest.mark.parametrize("link", ["probit", "cloglog"])
@pytest.mark.parametrize("extreme_x", [50, 3000])
def test_row_with_probability_rounding_to_one_does_not_change_predictions(link, extreme_x):
    generator = np.random.default_rng(2)
    x = generator.lognormal(0, 0.7, 60)
    frame = pd.DataFrame({"x": x, "y": x + generator.logistic(size=60) / 2 > 1.2})
    model, rows = pmm.Model("y ~ x", family="bernoulli", link=link), {"x": [0.5, 1.5]}
    extreme_fit = model.fit(pd.concat([frame, pd.DataFrame({"x": [extreme_x], "y": [True]})]), seed=1)
    assert_same(extreme_fit.predict(rows), model.fit(frame, seed=2).predict(rows))
    assert extreme_fit.predict()["mean"].iloc[-1] == pytest.approx(1)
