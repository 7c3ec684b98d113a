import joblib
import numpy as np
import pandas as pd
import programs
import pytest
from scipy import special, stats

import pmmstan as pmm
from pmmstan import families
from pmmstan.compare import bind_baseline
from pmmstan.study.metrics import compute_mean_and_error
from pmmstan.study.population import Population

_rng = np.random.default_rng(0)
DESIGN = pd.DataFrame(
    {
        "x": _rng.normal(size=30),
        "exposure": _rng.uniform(1, 3, 30),
        "trials": _rng.integers(1, 9, 30),
        "group": list("abc") * 10,
    }
)
NEW_DATA = pd.DataFrame({"x": [-0.5, 1.0], "group": ["a", "b"]}, index=["low", "high"])
COEFFICIENTS = {"Intercept": 0.2, "x": 0.5}
ETA = 0.2 + 0.5 * NEW_DATA["x"].to_numpy()
EXPONENTIAL = pmm.Model(family="exponential")
POISSON = pmm.Model(family="poisson")


def is_within_error(row, column, expected):
    return abs(row[column] - expected) < 4 * row[f"{column}_se"] + 1e-6


def run_logistic_study(**options):
    return pmm.simulate(
        programs.logistic(),
        COEFFICIENTS,
        design=DESIGN,
        newdata=NEW_DATA,
        priors="aup",
        replicates=6,
        seed=5,
        **options,
    )


def test_lognormal_with_known_sigma_matches_exact_bias_rmse_and_coverage():
    n, mean = 8, np.exp(0.5)
    model = pmm.Model(family=families.LogNormal(sigma=1))
    study = pmm.simulate(model, {"mu": 0.0}, n, replicates=80, seed=1).set_index("estimator")
    assert list(study.index) == ["pmm", "aup", "jeffreys", "plug_in", "plug_in_corrected"]
    np.testing.assert_allclose(study["truth"], mean)
    assert abs(study.loc["pmm", "gap"]) < 1e-6
    # Each estimate is the plug-in times a constant, and the plug-in is log-normal.
    for name, power in {"aup": 0, "pmm": 1, "plug_in": 1, "jeffreys": 2}.items():
        factor = np.exp(power / (2 * n))
        assert is_within_error(study.loc[name], "bias", mean * (factor - 1))
        assert is_within_error(study.loc[name], "rmse", mean * np.sqrt(factor**2 * np.exp(1 / n) - 2 * factor + 1))
    assert study.loc["aup", "bias_se"] < 0.4 * study.loc["aup", "rmse"] / np.sqrt(80)
    assert is_within_error(study.loc["aup"], "coverage_new", 0.95)
    assert abs(study.loc["aup", "coverage_mean"] - 0.95) < 4 * np.sqrt(0.95 * 0.05 / 80)
    assert study.loc["plug_in", ["coverage_mean", "coverage_new"]].isna().all()


def test_replicates_without_mle_are_counted_and_others_are_scored():
    rate, n, replicate_count = 0.2, 4, 60
    study = pmm.simulate(POISSON, {"rate": rate}, n, replicates=replicate_count, priors=["pmm", "jeffreys"], seed=2)
    population = Population(POISSON, {"rate": rate}, n)
    all_zero_indices = [k for k in range(replicate_count) if not population.draw(2, k).data["y"].any()]
    assert [(failure["estimator"], failure["replicate"]) for failure in study.attrs["failures"]] == [
        ("pmm", k) for k in all_zero_indices
    ]
    study = study.set_index("estimator")
    assert (study["no_mle"] == len(all_zero_indices)).all()
    assert study["failed"].tolist() == [len(all_zero_indices), 0, 0, 0]
    assert study["used"].tolist() == [
        replicate_count - len(all_zero_indices),
        replicate_count,
        *[replicate_count - len(all_zero_indices)] * 2,
    ]
    assert "improper" in study.loc["pmm", "failure"]
    assert study.loc["jeffreys", "bias"] == pytest.approx(0.5 / n, abs=1e-4)
    # Given that some count is positive, their total is a truncated Poisson.
    assert is_within_error(study.loc["pmm"], "bias", rate / np.expm1(n * rate))


def test_control_variate_is_valid_when_selection_depends_on_it():
    z = np.random.default_rng(1).normal(size=(400, 500))
    mean, error = compute_mean_and_error(np.where(z > -0.5, z, np.nan), z)
    assert abs(mean.mean() - stats.truncnorm(-0.5, np.inf).mean()) < 4 * mean.std() / np.sqrt(500)
    assert mean.std() == pytest.approx(error.mean(), rel=4 / np.sqrt(2 * 500))


def test_an_infinite_mean_makes_the_bias_infinite():
    model = pmm.Model(family=families.Pareto(scale=1))
    study = pmm.simulate(model, {"shape": 6.0}, 20, replicates=4, priors=["aup", "jeffreys"], seed=1)
    assert study["infinite"].tolist() == [0, 4, 0, 0]
    assert (study.loc[1, ["bias", "gap", "rmse"]] == np.inf).all()
    assert np.isfinite(study.loc[0, "bias"]) and np.isfinite(study.loc[1, "coverage_new"])


def test_exception_in_one_fit_does_not_affect_plug_in(monkeypatch):
    original_fit, calls = pmm.Model.fit, iter(range(100))

    def fit_with_failure(self, data, *, method, seed):
        if next(calls) == 2:
            raise np.linalg.LinAlgError("Singular matrix")
        return original_fit(self, data, method=method, seed=seed)

    options = {"replicates": 5, "priors": "aup", "seed": 1}
    expected = pmm.simulate(EXPONENTIAL, {"rate": 1.0}, 5, **options)
    monkeypatch.setattr(pmm.Model, "fit", fit_with_failure)
    study = pmm.simulate(EXPONENTIAL, {"rate": 1.0}, 5, **options)
    assert study["used"].tolist() == [4, 5, 5]
    assert study["failure"][0] == "LinAlgError: Singular matrix"
    np.testing.assert_allclose(study["rmse"][1:], expected["rmse"][1:], rtol=1e-6)


COVARIATE_FAMILY = families.Normal(sigma=1).reparameterize(mu="theta", params={"theta": (None, None)})
EXPONENTIAL_REGRESSION = pmm.Family(
    "a + b*x - y*exp(a + b*x)", params=dict.fromkeys("ab", (None, None)), support=(0, None), covariates=["x"]
)
DESIGN_OPTIONS = {"design": DESIGN, "n": 300, "newdata": NEW_DATA}
WEIGHTED_OPTIONS = DESIGN_OPTIONS | {"var_weights": "trials"}
POPULATIONS = {
    "own family": (programs.rayleigh(), {"s": 2.0}, {"n": 300}, [2 * np.sqrt(np.pi / 2)]),
    "quantile": (
        pmm.Model(family="weibull", target=pmm.targets.quantile(0.9)),
        {"shape": 2.0, "scale": 1.0},
        {"n": 300},
        [np.sqrt(np.log(10))],
    ),
    "vector": (
        pmm.Model(family=families.Multinomial(3, trials=4)),
        {"log_odds1": 0.0, "log_odds2": np.log(2)},
        {"n": 50},
        [1, 2, 1],
    ),
    "own regression": (
        pmm.Model("life ~ load", family=EXPONENTIAL_REGRESSION),
        {"a": 0.5, "b": 1.0},
        {"design": {"load": [0.0, 0.5, 1.0]}, "n": 200, "newdata": {"load": [0.5]}},
        [np.exp(-1)],
    ),
    "two columns": (
        pmm.Model("hits + misses ~ x + group", family="binomial"),
        COEFFICIENTS | {"group[T.b]": 1.0, "group[T.c]": 0.0},
        DESIGN_OPTIONS,
        special.expit(ETA + np.array([0, 1])),
    ),
    "computed failures": (
        pmm.Model("hits + I(trials - hits) ~ x", family="binomial", link="probit"),
        COEFFICIENTS,
        DESIGN_OPTIONS,
        special.ndtr(ETA),
    ),
    "fixed trials": (
        pmm.Model("y ~ x", family=families.Binomial(trials=5)),
        COEFFICIENTS,
        DESIGN_OPTIONS,
        special.expit(ETA),
    ),
    "proportions": (programs.logistic(), COEFFICIENTS, WEIGHTED_OPTIONS, special.expit(ETA)),
    "weighted gamma": (programs.gamma(), COEFFICIENTS | {"shape": 2.0}, WEIGHTED_OPTIONS, np.exp(ETA)),
    "dispersion in the mean": (
        pmm.Model("y ~ x", family="lognormal"),
        COEFFICIENTS | {"sigma": 1.0},
        DESIGN_OPTIONS,
        np.exp(ETA + 0.5),
    ),
    "average with an offset": (
        pmm.Model("y ~ x + offset(log(exposure))", family="poisson", target="average"),
        COEFFICIENTS,
        {"design": DESIGN},
        [np.mean(DESIGN["exposure"] * np.exp(0.2 + 0.5 * DESIGN["x"]))],
    ),
    "expression": (
        pmm.Model("y ~ x", family="poisson", target="exp(x)"),
        COEFFICIENTS,
        DESIGN_OPTIONS | {"newdata": None},
        [np.exp(0.5)],
    ),
    "known law": (
        programs.paper_logistic(),
        {"x": 1.0},
        {"n": 300},
        [stats.norm(1, 1).expect(special.expit)],
    ),
    "law with the parameter": (
        pmm.Model("y ~ 0 + x", family=families.Normal(sigma=1), covariates={"x": COVARIATE_FAMILY}),
        {"x": 1.5},
        {"n": 300},
        [1.5**2],
    ),
}


@pytest.mark.parametrize("case", POPULATIONS)
def test_linear_term_has_zero_mean_and_dominates_plug_in_error(case):
    model, truth, options, expected_values = POPULATIONS[case]
    population = Population(model, truth, **options)
    np.testing.assert_allclose(population.values, expected_values, rtol=1e-6)
    replicates = [population.draw(1, index) for index in range(200)]
    terms = np.array([replicate.linear_term for replicate in replicates])
    assert (np.abs(terms.mean(0)) < 4 * terms.std(0) / np.sqrt(len(terms))).all()
    bound_models = (
        bind_baseline(model.spec, replicate.data, None, options.get("var_weights")) for replicate in replicates[:6]
    )
    errors = np.array(
        [bound.select_estimand(population.newdata).derivatives.value - expected_values for bound in bound_models]
    )
    assert (np.linalg.norm(errors - terms[:6], axis=0) < 0.25 * np.linalg.norm(errors, axis=0)).all()


def test_count_interval_includes_both_endpoints():
    design = DESIGN.assign(trials=5)
    new_data = NEW_DATA.assign(trials=[4, 10])
    population = Population(
        pmm.Model("hits + misses ~ x", family="binomial"), COEFFICIENTS, design=design, newdata=new_data
    )
    distribution = stats.binom([4, 10], special.expit(ETA))
    coverage = population.compute_coverage(np.array([0.0, 0.3]), np.array([0.5, 0.7]))
    np.testing.assert_allclose(coverage, distribution.cdf([2, 7]) - distribution.cdf([-1, 2]))


def test_coverage_of_average_target_averages_over_rows():
    model = pmm.Model("y ~ .", family="poisson", target="average")
    coverage = Population(model, COEFFICIENTS, design=DESIGN[["x"]]).compute_coverage(np.zeros(1), np.ones(1))
    assert coverage[0] == pytest.approx(stats.poisson(np.exp(0.2 + 0.5 * DESIGN["x"])).cdf(1).mean(), abs=2e-3)


def test_design_is_recycled_and_sample_sizes_are_independent():
    model, design = (
        pmm.Model("y ~ 0 + x", family="poisson"),
        pd.DataFrame({"x": [1.0, 2.0]}, index=["a", "b"]),
    )
    options = {"replicates": 3, "priors": "aup", "seed": 3}
    two_size_study, single_size_study = (pmm.simulate(model, {"x": 1.0}, n, design, **options) for n in ([4, 7], 7))
    assert two_size_study["row"].tolist() == ["a", "b"] * 6
    pd.testing.assert_frame_equal(
        two_size_study[two_size_study["n"] == 7].reset_index(drop=True), single_size_study, check_exact=True
    )
    assert Population(model, {"x": 1.0}, 5, design).draw(0, 0).data["x"].tolist() == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (POISSON, {"truth": {"rte": 1.0}}, "'rte'.*'rate'"),
        (POISSON, {"truth": {"rate": -1.0}}, "-1.0"),
        (POISSON, {"n": None}, "Give n"),
        (POISSON, {"n": [10, 2.5]}, "n=2.5"),
        (POISSON, {"n": DESIGN}, "design="),
        (POISSON, {"replicates": 1}, "replicates=1"),
        (POISSON, {"chians": 2}, "'chians'"),
        (POISSON, {"freq_weights": "w"}, "Repeat the rows"),
        (POISSON, {"method": "quadrature", "chains": 2}, "all failed.*no Stan"),
        (pmm.Model(family=families.Pareto(scale=1)), {"truth": {"shape": 0.9}}, "target is inf"),
        (programs.logistic(), {"truth": COEFFICIENTS}, "design="),
        (programs.logistic(), {"truth": COEFFICIENTS, "design": DESIGN, "newdata": {"x": [np.nan]}}, "lacks a value"),
        (programs.logistic(), {"truth": COEFFICIENTS, "design": {"x": [0, 1, np.nan]}}, "missing value"),
        (pmm.Model("log(y) ~ x", family="normal"), {"truth": COEFFICIENTS, "design": DESIGN}, "plain name"),
        (pmm.Model("s + f ~ x", family="binomial"), {"truth": COEFFICIENTS, "design": DESIGN[["x"]]}, "'trials'"),
        (programs.paper_logistic(law=stats.norm(0, 1)), {"truth": {"x": 1.0}, "n": 60}, "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(model, options, message):
    with pytest.raises(pmm.PmmError, match=message):
        pmm.simulate(model, **({"truth": {"rate": 1.0}, "n": 10, "priors": "pmm", "seed": 1} | options))


@pytest.mark.cmdstan
def test_a_missing_toolchain_stops_the_study(monkeypatch, tmp_path):
    monkeypatch.setenv("CMDSTAN", str(tmp_path))
    with pytest.raises(pmm.StanError, match=r"^CMDSTAN is"):
        run_logistic_study(engine="cmdstan")


def test_two_jobs_give_identical_results():
    serial_study = run_logistic_study()
    assert (serial_study["used"] == 6).all()
    pd.testing.assert_frame_equal(serial_study, run_logistic_study(n_jobs=2), check_exact=True)


@pytest.mark.slow
def test_dask_cluster_gives_identical_results():
    from distributed import Client

    cluster_options = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
    with Client(**cluster_options), joblib.parallel_config(backend="dask"):
        distributed_study = run_logistic_study()
    pd.testing.assert_frame_equal(run_logistic_study(), distributed_study, check_exact=True)
