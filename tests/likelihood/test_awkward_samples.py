"""I.i.d. samples that are clustered, large-valued, nearly equal or have outliers; typical samples of each family."""

import numpy as np
import pytest
from catalogue import NEED_FORMULA
from scipy import optimize, special, stats

import pmmstan as pmm
from pmmstan.likelihood.binding import bind_model

F = pmm.families
REAL, POSITIVE = (None, None), (0, None)
TWO_CLUSTERS = np.array([-1000, -1000.5, -999.5, 1000, 1000.4, 999.7])
NEARLY_EQUAL = np.array([100.02, 99.97, 100.05, 99.99, 100.01, 99.96, 100.03, 100, 99.98, 100.04])


def fit_and_predict(family, y, prior="pmm", seed=1):
    return pmm.Model(family=family, prior=prior).fit(y, seed=seed, engine="embedded").predict().iloc[0]


def bind_and_validate(family, y):
    bound_model = bind_model(pmm.Model(family=family).spec, y)
    bound_model.existence.validate_posterior()
    return bound_model


def compute_flat_prior_mean(distribution, y):
    locations = np.linspace(-1100, 1100, 44001)
    return special.softmax(distribution.logpdf(y - locations[:, None]).sum(1)) @ locations


class TestMultimodality:
    @pytest.mark.parametrize(
        "family",
        [
            F.StudentT(scale=1, df=3),
            pmm.Family("log(6*sqrt(3)/pi) - 2*log(3 + (y - m)**2)", params={"m": REAL}, support=REAL, mean="m"),
        ],
    )
    def test_single_parameter_is_integrated_over_all_modes(self, family):
        row = fit_and_predict(family, TWO_CLUSTERS)
        assert row["mean"] == pytest.approx(compute_flat_prior_mean(stats.t(3), TWO_CLUSTERS), abs=0.01)
        assert row["mean_lower"] < -1000 < 1000 < row["mean_upper"]
        assert "several modes" in row["status"]

    def test_multimodality_is_reported_for_multiple_parameters(self):
        assert "several modes" in bind_and_validate(F.StudentT(scale=1), TWO_CLUSTERS).diagnostics[0].format_message()

    def test_mle_is_the_global_maximum(self):
        y = np.array([-700, -700.1, -699.9, 0, 1000, 400])
        assert bind_and_validate(F.StudentT(scale=1, df=3), y).matching.estimate.parameters == pytest.approx(
            [-700], abs=0.1
        )

    def test_outlier_is_not_reported_as_a_mode(self):
        assert fit_and_predict(F.StudentT(scale=1, df=3), [0.1, -0.4, 0.7, 1.1, -0.9, 0.2, 40])["status"] == "ok"

    def test_likelihood_with_flat_maximum(self):
        row = fit_and_predict(F.Logistic(scale=1), TWO_CLUSTERS, "jeffreys")
        assert row["mean"] == pytest.approx(compute_flat_prior_mean(stats.logistic, TWO_CLUSTERS), abs=1)
        assert row["mean_upper"] == pytest.approx(950, abs=10)


class TestRounding:
    @pytest.mark.parametrize("family", ["gamma", "inverse_gaussian", "weibull"])
    def test_nearly_equal_values(self, family):
        row = fit_and_predict(family, NEARLY_EQUAL)
        interval = stats.t.interval(0.95, 9, 100.005, stats.sem(NEARLY_EQUAL))
        assert (row["mean"], row["status"]) == (pytest.approx(100.005, abs=1e-3), "ok")
        assert [row["mean_lower"], row["mean_upper"]] == pytest.approx(interval, abs=0.01)

    def test_precision_loss_is_not_reported_as_improper_posterior(self):
        with pytest.raises(pmm.PosteriorError, match="lost to rounding"):
            bind_and_validate("gamma", 100 + (NEARLY_EQUAL - 100) / 1e5)

    @pytest.mark.parametrize("rate", [1e9, 1e12, 1e14])
    @pytest.mark.parametrize("row_count", [5, 100])
    def test_large_counts(self, rate, row_count):
        y = np.random.default_rng(1).poisson(rate, row_count)
        row, exact = fit_and_predict("poisson", y), stats.gamma(y.sum() + 0.5, scale=1 / row_count)
        actual = row[["mean", "mean_lower", "mean_upper"]].tolist()
        assert actual == pytest.approx([y.mean(), *exact.interval(0.95)], abs=0.005 * exact.std(), rel=0)
        assert row["status"] == "ok"

    def test_large_trial_counts(self):
        y = np.random.default_rng(1).binomial(10**13, 0.3, 20)
        assert fit_and_predict(F.Binomial(trials=10**13), y)["mean"] == pytest.approx(y.mean(), abs=1e3, rel=0)

    @pytest.mark.parametrize("row_count", [6, 1000])
    def test_extreme_outlier_in_light_tail(self, row_count):
        y = stats.gumbel_r.rvs(size=row_count, random_state=1)
        y[2] = -2000
        # Under Jeffreys' prior, exp(loc) has a gamma posterior.
        exact = special.digamma(row_count) - special.logsumexp(-y) + np.euler_gamma
        assert fit_and_predict(F.Gumbel(scale=1), y, "jeffreys")["mean"] == pytest.approx(exact, abs=3e-3)


@pytest.mark.parametrize(
    ("family", "y", "expected_status"),
    [
        ("student_t", stats.t.rvs(0.5, size=100, random_state=1), "df is at its bound, 1"),
        ("generalized_pareto", np.linspace(0.1, 5, 40), "shape is at its bound, -0.5"),
        ("poisson", [0] * 6, "rate is at its bound, 0"),
        ("bernoulli", [1] * 6, "p is at its bound, 1"),
    ],
)
def test_parameter_at_bound_is_reported(family, y, expected_status):
    assert fit_and_predict(family, y, "pmm" if family == "student_t" else "jeffreys")["status"].startswith(
        expected_status
    )


class TestNegativeBinomial:
    @staticmethod
    def compute_information(mu, size):
        """Return the Fisher information for `size`, computed from its series expansion."""
        counts = np.arange(200_000)
        tail = stats.nbinom.sf(counts, size, size / (size + mu))
        return (tail / (size + counts) ** 2).sum() - mu / (size * (size + mu))

    @pytest.mark.parametrize(("mu", "size"), [(0.05, 0.3), (5, 0.01), (5, 3), (5, 100), (250, 0.06), (1e4, 3)])
    def test_information(self, mu, size):
        # Jeffreys' prior is the square root of the product of the Fisher information for mu and for size.
        points = {"mu": [mu, 2.0], "size": [size, 1.0]}
        actual = pmm.Model(family="negative_binomial", prior="jeffreys").log_prior(points)
        exact = [
            np.log(self.compute_information(m, s) * s / (m * (m + s))) / 2
            for m, s in zip(*points.values(), strict=True)
        ]
        assert np.diff(actual) == pytest.approx(np.diff(exact), abs=2e-5)

    def test_six_clustered_counts(self):
        y = np.array([0, 0, 0, 1, 500, 480])
        model = pmm.Model(family="negative_binomial")
        row = fit_and_predict("negative_binomial", y)
        mu, size = np.meshgrid(np.exp(np.linspace(-4, 30, 200)), np.exp(np.linspace(-9, 3, 80)))
        log_likelihood = stats.nbinom.logpmf(y[:, None, None], size, size / (size + mu)).sum(0)
        weights = special.softmax(log_likelihood + model.log_prior({"mu": mu, "size": size}, y) + np.log(mu * size))
        assert row["mean"] == pytest.approx((weights * mu).sum(), abs=4 * row["mcse"])


class TestParameterDependentSupport:
    @pytest.mark.parametrize(
        ("density", "other_params"),
        [
            ("where_positive(y - a, a - y, -1e300)", {}),
            ("log(y - a) - (y - a)", {}),
            ("log(3/4) + log(1 - (y - a)**2)", {}),
            ("-log(2*pi)/2 - log(y - a) - (log(y - a) - m)**2/2", {"m": REAL}),
            ("5*log(y - a) - 6*log(s) - (y - a)/s - log(120)", {"s": POSITIVE}),
        ],
    )
    def test_is_rejected(self, density, other_params):
        with pytest.raises(pmm.ModelError, match=r"support moves with 'a'.*not regular"):
            bind_and_validate(
                pmm.Family(density, params={"a": REAL} | other_params, support=REAL), [1.2, 1.5, 1.9, 2.2, 1.4, 1.6]
            )

    def test_piecewise_density_breakpoint_is_not_a_support_boundary(self):
        density = "-log(2*pi)/2 - log(3/2) - (y - a)**2/where_positive(y - a, 8, 2)"
        y = np.array([1.2, 1.5, 1.9, 4.2, -0.4, 1.6])
        expected_mle = optimize.minimize_scalar(lambda a: ((y - a) ** 2 / np.where(y > a, 8, 2)).sum()).x
        family = pmm.Family(density, params={"a": REAL}, support=REAL, mean="a + sqrt(2/pi)")
        assert bind_and_validate(family, y).matching.estimate.parameters == pytest.approx([expected_mle], abs=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_student_t_is_scale_equivariant(scale):
    y = stats.t.rvs(10, size=100, random_state=2)
    unscaled, scaled = fit_and_predict("student_t", y), fit_and_predict("student_t", y * scale)
    assert scaled["status"] == "ok"
    assert scaled["mean"] / scale == pytest.approx(unscaled["mean"], abs=6 * unscaled["mcse"])


def test_mcse_matches_actual_error_at_parameter_bound():
    y = stats.genpareto.rvs(-0.27, scale=10, size=100, random_state=3)
    # Parameterized by sqrt(shape + 1/2), the prior has no pole.
    sqrt_distance, scale = np.meshgrid(np.arange(0.002, 1.1, 0.004), np.linspace(3, 25, 300))
    shape = sqrt_distance**2 - 0.5
    prior = pmm.Model(family="generalized_pareto").log_prior({"shape": shape, "scale": scale}, y)
    weights = special.softmax(
        stats.genpareto.logpdf(y[:, None, None], shape, scale=scale).sum(0) + prior + np.log(sqrt_distance)
    )
    exact = (weights * scale / (1 - shape)).sum()
    rows = [fit_and_predict("generalized_pareto", y, seed=seed) for seed in range(12)]
    errors = np.array([(row["mean"] - exact) / row["mcse"] for row in rows])
    assert 0.4 < np.sqrt(np.mean(errors**2)) < 1.6


def draw_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


# Each entry maps (rng, scale) to a sampling distribution with finite variance and 10 or more expected events.
DISTRIBUTIONS = {
    "normal": lambda rng, s: stats.norm(s * rng.normal(0, 10), s),
    "lognormal": lambda rng, s: stats.lognorm(draw_log_uniform(rng, 0.1, 1.5), scale=s),
    "exponential": lambda rng, s: stats.expon(scale=s),
    "gamma": lambda rng, s: stats.gamma(draw_log_uniform(rng, 0.2, 100), scale=s),
    "inverse_gaussian": lambda rng, s: stats.invgauss(draw_log_uniform(rng, 0.02, 5), scale=s),
    "weibull": lambda rng, s: stats.weibull_min(draw_log_uniform(rng, 0.5, 20), scale=s),
    "gumbel": lambda rng, s: stats.gumbel_r(s * rng.normal(0, 10), s),
    "logistic": lambda rng, s: stats.logistic(s * rng.normal(0, 10), s),
    "student_t": lambda rng, s: stats.t(draw_log_uniform(rng, 2.1, 50), s * rng.normal(0, 10), s),
    "beta": lambda rng, s: stats.beta(draw_log_uniform(rng, 0.3, 50), draw_log_uniform(rng, 0.3, 50)),
    "pareto": lambda rng, s: stats.pareto(draw_log_uniform(rng, 2.1, 20), scale=s),
    "generalized_pareto": lambda rng, s: stats.genpareto(rng.uniform(-0.25, 0.45), scale=s),
    "bernoulli": lambda rng, s: stats.bernoulli(rng.uniform(0.1, 0.9)),
    "binomial": lambda rng, s: stats.binom(20, rng.uniform(0.005, 0.995)),
    "poisson": lambda rng, s: stats.poisson(draw_log_uniform(rng, 0.1, 1e6)),
    "geometric": lambda rng, s: stats.geom(1 / (1 + draw_log_uniform(rng, 0.1, 1e4)), loc=-1),
    "negative_binomial": lambda rng, s: stats.nbinom(
        size := draw_log_uniform(rng, 0.3, 50), size / (size + draw_log_uniform(rng, 0.1, 1e3))
    ),
    "loglogistic": lambda rng, s: stats.fisk(draw_log_uniform(rng, 2.1, 20), scale=s),
    "gev": lambda rng, s: stats.genextreme(-rng.uniform(-0.25, 0.45), s * rng.normal(0, 10), s),
    "zero_inflated_poisson": lambda rng, s: stats.poisson(draw_log_uniform(rng, 2, 1e3)),
    "zero_inflated_negative_binomial": lambda rng, s: stats.nbinom(
        size := draw_log_uniform(rng, 2, 50), size / (size + draw_log_uniform(rng, 5, 1e3))
    ),
    "hurdle_lognormal": lambda rng, s: stats.lognorm(draw_log_uniform(rng, 0.1, 1.5), scale=s),
    "hurdle_gamma": lambda rng, s: stats.gamma(draw_log_uniform(rng, 0.2, 100), scale=s),
}


def fit_typical_samples(name, sample_count):
    """Yield each sample's status and |mean - plug_in| in posterior standard deviations."""
    for seed in range(sample_count):
        rng = np.random.default_rng([seed, *name.encode()])
        scale = draw_log_uniform(rng, 1e-6, 1e9)
        fixed_params = {"pareto": {"scale": scale}, "binomial": {"trials": 20}}.get(name, {})
        family, y = (
            F.BUILT_IN_CONSTRUCTORS[name](**fixed_params),
            DISTRIBUTIONS[name](rng, scale).rvs(100, random_state=rng),
        )
        if "zero" in family.params:
            y = y * (rng.random(100) > rng.uniform(0.1, 0.6))
        row = fit_and_predict(family, y, seed=seed)
        posterior_sd = (row["mean_upper"] - row["mean_lower"]) / (2 * 1.96)
        yield row["status"], np.nan_to_num(abs(row["mean"] - row["plug_in"]) / posterior_sd, nan=np.inf)


@pytest.mark.parametrize("sample_count", [3, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name in F.BUILT_IN_CONSTRUCTORS if name not in NEED_FORMULA])
def test_posterior_mean_matches_plug_in_for_typical_samples(name, sample_count):
    statuses, matching_errors = zip(*fit_typical_samples(name, sample_count), strict=True)
    assert statuses.count("ok") >= int(0.9 * sample_count), set(statuses)
    assert np.median(matching_errors) < 0.03
