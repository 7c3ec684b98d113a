"""The paper's one-parameter examples, by quadrature and through compiled Stan."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_within_mcse, logistic_log_prior, spread_over_mcse
from programs import LOGISTIC_DATA, PARETO_DATA, POSITIVE, RAYLEIGH, REAL, paper_logistic, rayleigh
from scipy import special, stats

import pmmstan as pmm
from pmmstan.derive import derive_model
from pmmstan.engines.selection import Runner

F = pmm.families
COVARIATE_DISTRIBUTIONS = {"x": stats.norm(1, 1)}
# At 0 itself the gradient of an integral is only rounding error, which Stan rejects.
THETAS = np.array([1e-7, -1, 0.5, 2])
LOG_PRIORS = {
    "logit": [0, -0.0748666, -0.0260987, -0.1607972],
    "probit": [0, 0.1560853, 0.0755333, 0.2365212],
}
NONLINEAR = pmm.Family("-log(2*pi)/2 - (y - x*exp(theta))**2/2", params={"theta": REAL}, support=REAL, covariates=["x"])


def predict_by_quadrature(model, data):
    return model.fit(data, method="quadrature").predict().iloc[0]


@pytest.mark.parametrize(("prior", "shift"), [("pmm", 0), ("aup", -1 / 20), ("jeffreys", 1 / 20)])
def test_lognormal_with_known_sigma(prior, shift):
    row = predict_by_quadrature(pmm.Model(family=F.LogNormal(sigma=1), prior=prior), PARETO_DATA)
    centre = np.log(PARETO_DATA).mean()
    assert row["mean"] == pytest.approx(np.exp(centre + 0.5 + shift), rel=1e-9)
    assert (row["mcse"], row["status"]) == (0, "ok")
    assert row["mean_upper"] == pytest.approx(np.exp(stats.norm(centre + 0.5, 0.1**0.5).ppf(0.975)), rel=3e-4)
    assert row["upper"] == pytest.approx(np.exp(stats.norm(centre, 1.1**0.5).ppf(0.975)), rel=0.01)


@pytest.mark.parametrize(("prior", "mean"), [("pmm", 1.759966), ("aup", 1.665494), ("jeffreys", np.inf)])
def test_pareto(prior, mean):
    row = predict_by_quadrature(pmm.Model(family=F.Pareto(scale=1), prior=prior), PARETO_DATA)
    assert (row["mean"], row["plug_in"]) == pytest.approx((mean, 1.771845), abs=1e-6)
    assert ("mean infinite" in row["status"]) == (prior == "jeffreys")
    assert np.isfinite(row[["mean_lower", "mean_upper", "lower", "upper"]].astype(float)).all()


@pytest.mark.parametrize(("prior", "mean"), [("pmm", 0.709965), ("aup", 0.707493), ("jeffreys", 0.696709)])
def test_logistic(prior, mean):
    row = predict_by_quadrature(paper_logistic(prior), LOGISTIC_DATA)
    assert (row["mean"], row["plug_in"]) == pytest.approx((mean, 0.709461), abs=1e-6)


@pytest.mark.parametrize("link", LOG_PRIORS)
def test_log_prior_needs_no_data(link):
    values = paper_logistic(link=link).log_prior({"x": THETAS})
    np.testing.assert_allclose(values - values[0], LOG_PRIORS[link], atol=1e-6)


def test_closed_form_priors_match_the_paper():
    points = np.array([1.5, 2.0, 4.0])
    cases = [
        (F.Poisson().reparameterize({"rate": "exp(theta)"}, params={"theta": REAL}), "theta", {}, 0 * points),
        (F.Poisson(), "rate", {}, -np.log(points)),
        (F.LogNormal(sigma=1), "mu", {}, -points / 2),
        (F.Pareto(scale=2), "shape", {}, np.log(1 - 1 / points)),
        (NONLINEAR, "theta", {"covariates": COVARIATE_DISTRIBUTIONS}, points),
    ]
    for family, name, options, expected in cases:
        for solver in ("auto", "ode"):
            model = pmm.Model(family=family, solver=solver, **options)
            assert np.ptp(model.log_prior({name: points}) - expected) < 1e-6, (family, solver)
            assert ("ode_rk45" in model.stan_code) == (solver == "ode")


@pytest.mark.parametrize("tabulate", [True, False])
@pytest.mark.parametrize("link", ["logit", pytest.param("probit", marks=pytest.mark.slow)])
@pytest.mark.cmdstan
def test_compiled_log_prior(link, tabulate):
    model = paper_logistic(link=link)
    data = model.stan_data(LOGISTIC_DATA, tabulate=tabulate)
    # Without `tabulate` the last point is solved directly; with it, that point is outside the table.
    z = np.append((THETAS - data["free_centre"]) / data["free_spread"], data["table_to"] + 1)
    values = compute_compiled_log_prior(model, data, z)
    np.testing.assert_allclose(values[:4] - values[0], LOG_PRIORS[link], atol=1e-6)
    expected = model.log_prior({"x": [0, data["free_centre"] + data["free_spread"] * z[-1]]})
    assert values[-1] - values[0] == pytest.approx(expected[1] - expected[0], abs=1e-6)
    at_integration_origin = np.append(data["table_from"], np.nextafter(data["table_from"], -np.inf))
    assert not tabulate or np.ptp(compute_compiled_log_prior(model, data, at_integration_origin)) < 1e-9


@pytest.mark.cmdstan
def test_table_restricted_prior_is_unchanged_inside_the_table_and_decays_outside():
    model = paper_logistic()
    data = model.stan_data(LOGISTIC_DATA)
    z = np.array([-1.0, 2.0, data["table_to"] - 1e-9, data["table_to"] + 4])
    unrestricted, restricted = (
        compute_compiled_log_prior(model, data | {"fence": is_restricted}, z) for is_restricted in (0, 1)
    )
    np.testing.assert_allclose(restricted, [*unrestricted[:3], unrestricted[2] - 8], atol=1e-8)


@pytest.mark.cmdstan
def test_draws_outside_the_table_disable_the_restriction(monkeypatch):
    monkeypatch.setattr("pmmstan.likelihood.exact.program._TABLE_DROP", 1)
    assert_within_mcse(paper_logistic().fit(LOGISTIC_DATA, seed=1, iter_sampling=300).predict(), 0.7099645, 1e-6)


def compute_compiled_log_prior(model, data, z):
    prior_only_data = data | {"weight": 0 * data["weight"]} | {name: 0.0 for name in data if name.startswith("sum_")}
    return Runner(derive_model(model.spec).program.body).compute_log_density(prior_only_data, z[:, None])[0]


@pytest.mark.cmdstan
def test_logistic_mcse_in_stan_is_small_and_calibrated():
    tables = [paper_logistic().fit(LOGISTIC_DATA, seed=seed).predict() for seed in range(30)]
    assert_within_mcse(pd.concat(tables), 0.7099645, slack=1e-6)
    assert max(table["mcse"][0] for table in tables) < 3e-4
    assert len(paper_logistic().fit(LOGISTIC_DATA, seed=1).draws) <= 4000
    assert 1 / 1.5 < spread_over_mcse(tables)[0] < 1.5


@pytest.mark.cmdstan
def test_new_covariate_distribution_and_data_reuse_the_program():
    model = paper_logistic(law=stats.norm(70, 7))
    assert model.stan_code == paper_logistic().stan_code
    generator = np.random.default_rng(0)
    x = generator.normal(70, 7, 40)
    data = {"x": x, "y": generator.random(40) < special.expit(0.01 * x)}
    values = model.log_prior({"x": [0.0, 0.01, 0.03]})
    assert np.ptp(values - [logistic_log_prior(theta, 70, 7) for theta in (0, 0.01, 0.03)]) < 1e-6
    assert_within_mcse(model.fit(data, seed=1).predict(), predict_by_quadrature(model, data)["mean"], slack=1e-7)


def test_rows_under_an_averaged_target_are_flagged():
    fit = paper_logistic().fit(LOGISTIC_DATA, method="quadrature")
    assert list(fit.predict({"x": [0.0, 1.0]})["status"]) == ["matched on average only"] * 2


SLOW = pytest.mark.slow
COMPILED = ["lognormal by ode", "logistic aup", "logistic jeffreys", "probit", "series"]
STAN_CASES = {
    "rayleigh": (rayleigh(), PARETO_DATA),
    "lognormal by ode": (pmm.Model(family=F.LogNormal(sigma=1), prior="aup", solver="ode"), PARETO_DATA),
    "pareto": (pmm.Model(family=F.Pareto(scale=1)), PARETO_DATA),
    "pareto aup": (pmm.Model(family=F.Pareto(scale=1), prior="aup"), PARETO_DATA),
    "lognormal": (pmm.Model(family=F.LogNormal(sigma=1)), PARETO_DATA),
    "logistic aup": (paper_logistic("aup"), LOGISTIC_DATA),
    "logistic jeffreys": (paper_logistic("jeffreys"), LOGISTIC_DATA),
    "probit": (paper_logistic(link="probit"), LOGISTIC_DATA),
    "series": (
        pmm.Model(family=F.NegativeBinomial(mu=3), target="1/(1 + size)"),
        [0, 0, 1, 9, 3, 0, 14, 2, 0, 1, 6, 0],
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[SLOW] * (k > 2 or name in COMPILED) + [pytest.mark.cmdstan] * (name in COMPILED))
        for k, name in enumerate(STAN_CASES)
    ],
)
def test_stan_agrees_with_quadrature(name):
    model, data = STAN_CASES[name]
    table, reference = model.fit(data, seed=1).predict(), predict_by_quadrature(model, data)
    assert_within_mcse(table, reference["mean"], slack=1e-6)
    assert table["status"][0] == "ok"


def test_asymptotically_constant_likelihood_avoids_cancellation_error():
    """As `size` grows, the log gamma terms of the likelihood cancel."""
    y = np.array(STAN_CASES["series"][1])
    model = pmm.Model(family=F.NegativeBinomial(mu=3), target="size", prior="jeffreys")
    sizes, counts = np.exp(np.linspace(-4, 6, 2001)), np.arange(4000)[:, None]
    distribution = stats.nbinom(sizes, sizes / (sizes + 3))
    scores = special.psi(counts + sizes) - special.psi(sizes) - np.log1p(3 / sizes) + (3 - counts) / (3 + sizes)
    weights = (
        np.exp(distribution.logpmf(y[:, None]).sum(0))
        * np.sqrt(np.sum(distribution.pmf(counts) * scores**2, axis=0))
        * sizes
    )
    expected = np.interp([0.025, 0.975], (np.cumsum(weights) - weights / 2) / weights.sum(), sizes)
    np.testing.assert_allclose(
        predict_by_quadrature(model, y)[["mean_lower", "mean_upper"]].tolist(), expected, rtol=0.01
    )


@SLOW
@pytest.mark.parametrize(
    "name", ["rayleigh", "pareto", "pareto aup", pytest.param("probit", marks=pytest.mark.cmdstan)]
)
def test_mcse_is_calibrated(name):
    model, data = STAN_CASES[name]
    assert 1 / 1.5 < spread_over_mcse([model.fit(data, seed=seed).predict() for seed in range(30)])[0] < 1.5


@SLOW
@pytest.mark.cmdstan
def test_untabulated_fit_gives_the_same_mean():
    assert_within_mcse(paper_logistic().fit(LOGISTIC_DATA, seed=1, tabulate=False).predict(), 0.7099645, 1e-6)


def build_quantile_sampler(distribution):
    return lambda n: distribution.ppf((np.arange(n) + 0.5) / n)


def build_row_sampler(response):
    """Return a function of n that gives x at the N(1, 1) quantiles and y from `response` at low-discrepancy points."""

    def build_rows(n):
        x = stats.norm(1, 1).ppf((np.arange(n) + 0.5) / n)
        return pd.DataFrame({"x": x, "y": response(x, (np.arange(n) * 0.6180339887 + 0.3) % 1)})

    return build_rows


SLOPE_ONLY_OPTIONS = {"formula": "y ~ 0 + x", "family": "bernoulli"}
MATCHING_CASES = {
    "exponential": ({"family": "exponential"}, build_quantile_sampler(stats.expon(scale=2)), "jeffreys"),
    "poisson": ({"family": "poisson"}, build_quantile_sampler(stats.poisson(3)), "jeffreys"),
    "bernoulli": ({"family": "bernoulli"}, build_quantile_sampler(stats.bernoulli(0.2)), "jeffreys"),
    "binomial": ({"family": F.Binomial(trials=8)}, build_quantile_sampler(stats.binom(8, 0.2)), "flat"),
    "geometric": ({"family": "geometric"}, build_quantile_sampler(stats.geom(0.3, loc=-1)), "jeffreys"),
    "lognormal": ({"family": F.LogNormal(sigma=1)}, build_quantile_sampler(stats.lognorm(1)), "jeffreys"),
    "pareto": ({"family": F.Pareto(scale=1)}, build_quantile_sampler(stats.pareto(3)), "aup"),
    "rayleigh": ({"family": RAYLEIGH}, build_quantile_sampler(stats.rayleigh(scale=4)), "jeffreys"),
    "nonlinear": (
        {"family": NONLINEAR, "covariates": COVARIATE_DISTRIBUTIONS},
        build_row_sampler(lambda x, u: x + special.ndtri(u)),
        "mm",
    ),
    "logistic": (
        SLOPE_ONLY_OPTIONS | {"covariates": COVARIATE_DISTRIBUTIONS},
        build_row_sampler(lambda x, u: u < special.expit(x)),
        "jeffreys",
    ),
    "probit": (
        SLOPE_ONLY_OPTIONS | {"covariates": COVARIATE_DISTRIBUTIONS, "link": "probit"},
        build_row_sampler(lambda x, u: u < special.ndtr(x / 2)),
        "jeffreys",
    ),
    "observed rows": (
        SLOPE_ONLY_OPTIONS | {"target": "average"},
        build_row_sampler(lambda x, u: u < special.expit(x)),
        "jeffreys",
    ),
}


@pytest.mark.parametrize("name", MATCHING_CASES)
def test_matching_error_vanishes_faster_than_one_over_n(name):
    options, build_data, unmatched_prior = MATCHING_CASES[name]

    def compute_scaled_error(prior, n, column="plug_in"):
        row = predict_by_quadrature(pmm.Model(prior=prior, **options), build_data(n))
        return abs(n * (row["mean"] - row[column]))

    baseline_error = compute_scaled_error(unmatched_prior, 2000)
    assert baseline_error > 0.1
    assert compute_scaled_error("pmm", 2000) < min(0.02 * baseline_error, compute_scaled_error("pmm", 50) + 1e-6)
    assert compute_scaled_error("aup", 2000, "plug_in_corrected") < 0.02 * baseline_error


def test_covariate_distribution_that_depends_on_the_parameter_is_matched():
    distribution = pmm.Family("-log(2*pi)/2 - (y - theta)**2/2", params={"theta": REAL}, support=REAL)
    data = build_row_sampler(lambda x, u: u < special.expit(x))(2000)
    pmm_row, jeffreys_row = (
        predict_by_quadrature(pmm.Model(prior=prior, covariates={"x": distribution}, **SLOPE_ONLY_OPTIONS), data)
        for prior in ("pmm", "jeffreys")
    )
    assert abs(pmm_row["mean"] - pmm_row["plug_in"]) < 0.03 * abs(jeffreys_row["mean"] - jeffreys_row["plug_in"])


@pytest.mark.parametrize("name", MATCHING_CASES)
def test_pmm_and_aup_are_invariant_and_mm_is_not(name):
    options, build_data, _ = MATCHING_CASES[name]
    if "formula" in options:
        probability = {"logit": "inv_logit", "probit": "Phi"}[options.get("link", "logit")] + "(theta*x)"
        family = pmm.Family(
            f"y*log({probability}) + (1 - y)*log(1 - {probability})",
            params={"theta": REAL},
            support=(0, 1),
            discrete=True,
            covariates=["x"],
        )
        options = {key: options[key] for key in ("covariates", "target") if key in options}
    else:
        family, options = pmm.families.resolve_family(options["family"]), {"covariates": options.get("covariates")}
    (parameter,) = family.unknown_parameters
    text, bounds = (
        ("sinh(b)", REAL)
        if parameter.lower != 0
        else ("b**2", POSITIVE)
        if parameter.upper != 1
        else ("1 - exp(-b)", POSITIVE)
    )
    reparameterized = family.reparameterize({str(parameter.symbol): text}, params={"b": bounds})
    data = build_data(30)
    for prior in ("pmm", "aup", "mm"):
        first, second = (
            predict_by_quadrature(pmm.Model(family=tested_family, prior=prior, **options), data)["mean"]
            for tested_family in (family, reparameterized)
        )
        if (name, prior) == ("pareto", "mm"):
            assert first == second == np.inf  # "mm" puts mass on shapes below 1
        else:
            # Each target is the mean response, and these samples closely follow the model.
            assert [first, second] == pytest.approx([np.mean(data["y"] if np.ndim(data) == 2 else data)] * 2, rel=0.15)
            assert (first == pytest.approx(second, rel=1e-6)) == (prior != "mm"), prior


@pytest.mark.parametrize("prior", ["pmm", "aup"])
class TestDegenerateCases:
    def test_symmetric_covariate_distribution(self, prior):
        symmetric = stats.norm(0, 1)
        for model in (
            paper_logistic(prior, law=symmetric),
            pmm.Model(family=NONLINEAR, prior=prior, covariates={"x": symmetric}),
        ):
            with pytest.raises(pmm.ModelError, match="target='each'"):
                model.fit(LOGISTIC_DATA)

    @pytest.mark.parametrize("shift", [0, -0.02])
    def test_centred_covariate(self, prior, shift):
        centred = LOGISTIC_DATA.assign(x=LOGISTIC_DATA["x"] - LOGISTIC_DATA["x"].mean() + shift)
        with pytest.raises(pmm.ModelError, match="target='each'"):
            pmm.Model(prior=prior, target="average", **SLOPE_ONLY_OPTIONS).fit(centred)

    def test_constant_mean(self, prior):
        with pytest.raises(pmm.ModelError, match="Give a target"):
            pmm.Model(family=F.Normal(mu=0), prior=prior).fit(PARETO_DATA)

    def test_constant_row(self, prior):
        fit = pmm.Model(prior=prior, **SLOPE_ONLY_OPTIONS).fit(LOGISTIC_DATA, method="quadrature")
        assert fit.predict({"x": [0]})["mean"][0] == pytest.approx(0.5)

    def test_no_mean(self, prior):
        cauchy = pmm.Family("-log(pi) - log(1 + (y - m)**2)", params={"m": REAL}, support=REAL)
        with pytest.raises(pmm.ModelError, match=r"no mean.*Give a target"):
            pmm.Model(family=cauchy, prior=prior).fit(PARETO_DATA)

    def test_no_mle(self, prior):
        separated = LOGISTIC_DATA.assign(y=LOGISTIC_DATA["x"] > 0)
        cases = [
            (pmm.Model(family="poisson"), [0] * 6),
            (pmm.Model(family="bernoulli"), [1] * 6),
            (paper_logistic(), separated),
        ]
        for model, data in cases:
            with pytest.raises(pmm.PosteriorError, match=r"improper.*No MLE.*jeffreys"):
                model.with_prior(prior).fit(data)

    def test_infinite_plug_in(self, prior):
        row = predict_by_quadrature(pmm.Model(family=F.Pareto(scale=1), prior=prior), PARETO_DATA**3)
        assert (row["plug_in"], row["status"]) == (np.inf, "plug-in infinite: no match is claimed")
        assert 1 < row["mean"] < np.inf

    def test_parameter_dependent_support(self, prior):
        with pytest.raises(pmm.ModelError, match="not regular"):
            pmm.Model(family="pareto", prior=prior)


def test_jeffreys_handles_data_without_an_mle():
    assert predict_by_quadrature(pmm.Model(family="poisson", prior="jeffreys"), [0] * 6)["mean"] == pytest.approx(
        1 / 12, rel=1e-6
    )
    fit = paper_logistic("jeffreys").fit(LOGISTIC_DATA.assign(y=LOGISTIC_DATA["x"] > 0))
    row = fit.predict().iloc[0]
    assert (fit.method, row["status"]) == ("quadrature", "no MLE")
    assert 0.8 < row["mean"] < stats.norm.cdf(1)


DISTRIBUTIONS = [
    stats.uniform(0.5, 2),
    stats.expon(scale=2),
    stats.gamma(0.7),
    stats.lognorm(0.5),
    stats.beta(0.8, 2),
    stats.t(5, 1),
    stats.laplace(1),
    stats.logistic(2),
    stats.truncnorm(-1, np.inf),
    stats.chi2(3),
    stats.weibull_min(2),
    stats.halfnorm(),
    stats.gumbel_r(1),
    stats.binom(4, 0.3),
    stats.poisson(2),
    stats.bernoulli(0.4),
    stats.randint(1, 5),
    stats.nbinom(3, 0.5),
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda distribution: distribution.dist.name)
def test_covariate_distributions(distribution):
    thetas = np.array([0.3, 1.2])
    second_moment, first_moment = (
        np.array([distribution.expect(lambda x, k=k, t=t: x**k * stats.logistic.pdf(t * x)) for t in thetas])
        for k in (2, 1)
    )
    assert (
        np.ptp(paper_logistic(law=distribution).log_prior({"x": thetas}) - np.log(second_moment / first_moment) / 2)
        < 1e-5
    )


@pytest.mark.cmdstan
def test_generated_target_is_the_average_over_the_covariate_distribution():
    model = paper_logistic()
    data = model.stan_data(LOGISTIC_DATA)
    theta = data["centre"][0]
    generated = Runner(derive_model(model.spec).program.body).generate_quantities(data, {"z": np.zeros((1, 1))})
    assert generated["target_value"].item() == pytest.approx(
        stats.norm(1, 1).expect(lambda x: special.expit(theta * x)), abs=1e-7
    )
