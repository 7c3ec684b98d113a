"""The numerical methods, on problems with known answers."""

import arviz
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import integrate, optimize, signal, special, stats

from pmmstan.base.draws import Draws
from pmmstan.numerics import quadrature
from pmmstan.numerics.convergence import compute_rhat_and_ess
from pmmstan.numerics.integrability_check import IntegrabilityCheck
from pmmstan.numerics.ode import solve_ode_batch
from pmmstan.numerics.optimize import maximize
from pmmstan.numerics.threads import configure_numerics
from pmmstan.numerics.weighted import SortedDraws, estimate_pareto_k, has_heavy_tail
from pmmstan.posterior.sample import Posterior
from pmmstan.prediction.observation import _solve_quantile


def build_posterior(z, gradient):
    return Posterior(Draws(z), np.zeros(len(z)), 4, z, gradient)


@pytest.mark.parametrize("dimension", [1, 4, 25])
def test_control_variates_are_unbiased_and_mcse_is_calibrated(dimension):
    """Each coordinate is the log of a gamma variable, and each draw is repeated to simulate autocorrelation."""
    results, exact = [], special.poch(8, -1 / dimension) ** dimension
    for seed in range(60):
        z = np.log(np.random.default_rng(seed).gamma(8, size=(800, dimension))).repeat(2, axis=0)
        with configure_numerics():
            means = build_posterior(z, 8 - np.exp(z)).compute_means(np.exp(-z.mean(1))[None])
        results.append([means.value[0] - exact, means.mcse[0]])
    errors, mcse = np.array(results).T
    assert 1 / 1.5 < np.sqrt(np.mean(errors**2) / np.mean(mcse**2)) < 1.5


def test_support_boundary_is_detected():
    z = np.random.default_rng(0).normal(size=(8000, 2))
    assert build_posterior(z[:4000], -z[:4000]).has_zero_mean_controls()
    truncated = z[z[:, 0] < 1][:4000]
    assert not build_posterior(truncated, -truncated).has_zero_mean_controls()


IS_FIRST_CHAIN = np.arange(4)[:, None] == 0
# A transform of four converged chains, and the minimum expected R-hat.
CHAIN_TRANSFORMS = {
    "good": (lambda x: x, 0.99),
    "shifted": (lambda x: x + np.arange(4)[:, None] / 4, 1.01),
    "one stuck": (lambda x: np.where(IS_FIRST_CHAIN, 0.0, x), 1.4),
    "one narrow": (lambda x: np.where(IS_FIRST_CHAIN, x / 5, x), 1.15),
    "counts": (np.round, 0.99),
    "sticky": (lambda x: x[:, ::4].repeat(4, axis=1), 0.99),
    "heavy, odd length": (lambda x: np.sinh(3 * x[:, 1:]), 0.99),
}


@pytest.mark.parametrize("case", CHAIN_TRANSFORMS)
def test_convergence_diagnostics_agree_with_arviz(case):
    transform, min_rhat = CHAIN_TRANSFORMS[case]
    converged = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=(5, 4, 1000)))
    quantities = [transform(chains) for chains in converged]
    rhat, ess = compute_rhat_and_ess(np.stack(quantities, axis=-1))
    np.testing.assert_allclose(rhat, [arviz.rhat(chains) for chains in quantities], rtol=1e-10)
    np.testing.assert_allclose(ess, [arviz.ess(chains) for chains in quantities], rtol=0.05)
    assert rhat.min() > min_rhat


def test_a_constant_or_undefined_quantity_has_no_diagnostics():
    draws = np.random.default_rng(0).normal(size=(4, 100, 4))
    draws[..., 0], draws[0, 0, 1], draws[..., 2] = 1.0, np.nan, np.arange(4)[:, None]
    rhat, ess = compute_rhat_and_ess(draws)
    assert np.isnan([rhat[:2], ess[:2]]).all() and rhat[2] > 100 and rhat[3] < 1.05


def test_weighted_quantiles():
    values = np.random.default_rng(0).permutation(np.linspace(-6, 6, 1001))
    weights = stats.norm.pdf(values) / stats.norm.pdf(values).sum()
    actual = SortedDraws(np.array([values, 2 * values]), weights).compute_quantiles(np.array([0.025, 0.6]))
    np.testing.assert_allclose(actual, np.outer([1, 2], stats.norm.ppf([0.025, 0.6])), atol=2e-4)


def test_failed_ode_does_not_affect_other_batch_elements():
    with np.errstate(all="ignore"):
        final_states = solve_ode_batch(lambda batch_indices, time, state: state**2, np.array([[0.5], [2.0], [-1.0]]))
    np.testing.assert_allclose(final_states[:, 0], [1, np.nan, -0.5], rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_maximum_at_infinity_is_detected_at_any_scale(unit):
    def build_poisson_objective(count):
        return lambda x: (
            count * unit * x[0] - np.exp(unit * x[0]),
            unit * (count - np.exp(unit * x)),
            -(unit**2) * np.exp(unit * x)[None],
        )

    actual = maximize(build_poisson_objective(3), np.zeros(1))
    assert actual.is_attained and unit * actual.point[0] == pytest.approx(np.log(3))
    assert not maximize(build_poisson_objective(0), np.zeros(1)).is_attained


def test_rounding_error_in_a_flat_likelihood_is_not_treated_as_a_maximum():
    def compute_log_likelihood(unconstrained):
        size = np.exp(unconstrained[:, 0])
        return 30 * (special.gammaln(size + 1) - special.gammaln(size) - np.log(size)) - 1 / size

    def compute_log_prior(unconstrained):
        return -unconstrained[:, 0] / 2

    with configure_numerics():
        integrability_check = IntegrabilityCheck(
            compute_log_likelihood,
            compute_log_prior,
            np.zeros(1),
            np.ones(1),
            np.array([True]),
            30,
            lambda unconstrained: 0 * unconstrained[:, 0],
        )
        unconstrained, log_weight = integrability_check.build_grid()
    assert np.average(unconstrained[:, 0], weights=np.exp(log_weight)) == pytest.approx(-special.psi(0.5), abs=1e-3)


@pytest.mark.parametrize("draw_count", [100, 4000])
@pytest.mark.parametrize("shape", [-0.5, 0.1, 0.5, 1.2])
def test_pareto_k_agrees_with_arviz(shape, draw_count):
    log_weights = np.log(stats.genpareto.rvs(shape, size=draw_count, random_state=0))
    for tested_log_weights, tolerance in ((log_weights, 1e-8), (log_weights[: draw_count // 2].repeat(2), 0.02)):
        # ArviZ takes log likelihoods, whose negatives are the log weights. It keeps a tie at the cutoff.
        assert estimate_pareto_k(tested_log_weights) == pytest.approx(
            float(array_stats.psislw(-tested_log_weights)[1]), abs=tolerance
        )


def test_heavy_tail_detection_excludes_widely_dispersed_and_nearly_constant_weights():
    squares = np.random.default_rng(0).normal(size=4000) ** 2
    assert has_heavy_tail(squares / 3) and has_heavy_tail(np.full(100, np.nan))
    assert not has_heavy_tail(-10 * squares) and not has_heavy_tail(np.zeros(100))
    assert not has_heavy_tail(np.append(squares / 30, [np.nan, -np.inf]))
    nearly_constant = 1e-6 * np.exp(squares / 2)
    assert estimate_pareto_k(nearly_constant) > 0.7 and not has_heavy_tail(nearly_constant)


@pytest.mark.parametrize("probability", [1e-4, 0.025, 0.5, 0.975])
def test_mixture_quantiles_agree_with_scipy(probability):
    centres, initial_values = np.array([[1.0, 2.0, 40.0], [300.0, 310.0, 1000.0]]), np.array([500.0, 1.0])
    actual = _solve_quantile(
        lambda y: stats.t.cdf(y[:, None], 3, centres),
        probability,
        initial_values,
        np.nan * initial_values,
        np.ones(2),
        False,
    )[0]
    counts = _solve_quantile(
        lambda y: stats.poisson.cdf(y[:, None], centres),
        probability,
        initial_values,
        np.nan * initial_values,
        np.ones(2),
        True,
    )[0]
    for row, quantile, count in zip(centres, actual, counts, strict=True):
        exact = optimize.brentq(lambda y, row=row: stats.t.cdf(y, 3, row).mean() - probability, -1e4, 1e4)
        assert quantile == pytest.approx(exact, rel=1e-3)
        assert count == np.argmax(stats.poisson.cdf(np.arange(2000)[:, None], row).mean(1) >= probability)


def build_moment_integrand(log_density):
    return lambda batch_indices, y: (log_density(y), np.array([y, np.cos(y / 7)]))


@pytest.mark.parametrize(
    "distribution", [stats.norm(50, 0.1), stats.gamma(0.5), stats.beta(0.7, 3), stats.lognorm(1), stats.gumbel_r(3, 2)]
)
def test_integrals_agree_with_scipy(distribution):
    origin, scale = np.array([distribution.median()]), np.array([distribution.std()])
    lower, upper = ((bound - origin) / scale for bound in distribution.support())
    with configure_numerics():
        actual = quadrature.integrate_batch(build_moment_integrand(distribution.logpdf), lower, upper, origin, scale)[
            :, 0
        ]
    bounds = distribution.ppf([1e-14, 1 - 1e-14])
    expected_cosine = integrate.quad(lambda y: distribution.pdf(y) * np.cos(y / 7), *bounds, points=origin, limit=500)[
        0
    ]
    np.testing.assert_allclose(actual, [distribution.mean(), expected_cosine], rtol=1e-5)


@pytest.mark.parametrize(
    "distribution", [stats.poisson(0.01), stats.poisson(900), stats.nbinom(0.5, 0.02), stats.binom(9, 0.8)]
)
def test_sums_agree_with_scipy(distribution):
    lower, upper, origin = np.array([*distribution.support(), distribution.mean()])[:, None]
    with configure_numerics():
        actual = quadrature.sum_series(build_moment_integrand(distribution.logpmf), lower, upper, origin)[:, 0]
    counts = np.arange(5000)
    np.testing.assert_allclose(actual, [distribution.mean(), distribution.pmf(counts) @ np.cos(counts / 7)], rtol=1e-9)


def test_integrals_over_intervals_agree_with_scipy():
    def evaluate_integrand(x):
        return 1 / (1e-3 + x**2)

    lower_limits, upper_limits = np.array([-1.0, 0.5, 3.0]), np.array([2.0, 0.6, 0.1])
    expected = [integrate.quad(evaluate_integrand, *pair)[0] for pair in zip(lower_limits, upper_limits, strict=True)]
    np.testing.assert_allclose(
        quadrature.integrate_intervals(evaluate_integrand, lower_limits, upper_limits), expected, rtol=1e-7
    )


def test_large_negative_value_does_not_affect_the_sort_order():
    sorted_draws = SortedDraws(np.array([[3.0, 1, 2, 4, -1e20]]), np.full(5, 0.2))
    np.testing.assert_allclose(sorted_draws.compute_quantiles(np.array([0.4, 0.5, 0.7])), [[1.5, 2, 3]])
