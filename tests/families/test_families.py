"""Each built-in family's declarations, compared with its SciPy distribution and with quadrature."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy import stats

import pmmstan as pmm
from pmmstan.derivation.conditional import RESPONSE_ORIGIN, RESPONSE_SCALE, ConditionalMoments
from pmmstan.derivation.rows import derive_row_geometry
from pmmstan.families.distributions import TabulatedDistribution, build_distribution
from pmmstan.likelihood.symbol_values import QUADRATURE_VALUES
from pmmstan.symbolic.nodes import is_elementary
from pmmstan.symbolic.numpy_values import evaluate, evaluate_stacked

F = pmm.families
FIXED_PARAMETERS = {"pareto": {"scale": 0.5}, "binomial": {"trials": 7}}
FAMILIES = {
    name: constructor(**FIXED_PARAMETERS.get(name, {}))
    for name, constructor in F.BUILT_IN_CONSTRUCTORS.items()
    if not constructor().metadata.is_quasi_likelihood and name not in ("ordinal", "categorical")
}
LINKED_FAMILIES = {
    f"{name} {link}": derive_row_geometry(pmm.Model("y ~ x", family=family, link=link).spec).family
    for name, family in FAMILIES.items()
    for link in (family.metadata.regression.links if family.metadata.regression else ())
    if family.metadata.regression.is_glm
}
SUMMED_OVER_SUPPORT = [
    name for name, family in FAMILIES.items() if getattr(family.metadata.regression, "sample_solver", "") == "linear"
]
PROBABILITIES = np.array([0.02, 0.3, 0.6, 0.975])


def draw_parameter_values(family, seed):
    generator = np.random.default_rng(seed)
    values = {symbol: generator.uniform(0.3, 0.9) for symbol in family.unknowns}
    values |= {
        symbol: 3 + values[symbol]
        for symbol in values
        if (family.name, symbol.name) in [("pareto", "shape"), ("student_t", "df"), ("loglogistic", "shape")]
    }
    return values | family.constants | {RESPONSE_ORIGIN: 1.0, RESPONSE_SCALE: 1.0}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", FAMILIES)
def test_declarations_agree_with_scipy(name, seed):
    family = FAMILIES[name]
    values = draw_parameter_values(family, seed)
    scipy_distribution = build_distribution(family, values)
    base_distribution, base_probability = (
        getattr(scipy_distribution, "base", scipy_distribution),
        1 - getattr(scipy_distribution, "zero_probability", 0),
    )
    y = scipy_distribution.ppf(1 - base_probability * (1 - PROBABILITIES))

    def evaluate_formula(text, **extra):
        return evaluate(
            family.parse_expression(text, **dict.fromkeys(extra, family.response_symbols[0])),
            values | {family.response_symbols[0]: next(iter(extra.values()), y)},
        )

    density = base_probability * np.exp(base_distribution.compute_log_density(y)) + (1 - base_probability) * (y == 0)
    np.testing.assert_allclose(evaluate_formula(family.log_density), np.log(density), rtol=1e-9, atol=1e-12)
    assert evaluate_formula(family.mean or family.metadata.location) == pytest.approx(scipy_distribution.mean())
    if family.quantile:
        np.testing.assert_allclose(evaluate_formula(family.quantile, q=scipy_distribution.cdf(y)), y, rtol=1e-9)
    if family.survival:
        np.testing.assert_allclose(evaluate_formula(family.survival, t=y), 1 - scipy_distribution.cdf(y), atol=1e-10)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "hurdle" not in name and name != "gev"])
def test_numerical_inversion_agrees_with_scipy(name):
    family = FAMILIES[name]
    values = draw_parameter_values(family, 0)
    scipy_distribution, table = build_distribution(family, values), TabulatedDistribution(family, values)
    y = scipy_distribution.ppf(PROBABILITIES)
    np.testing.assert_allclose(table.cdf(y), scipy_distribution.cdf(y), atol=2e-4)
    np.testing.assert_allclose(table.ppf(PROBABILITIES), y, rtol=3e-3, atol=1e-3)


def test_numerical_inversion_of_large_counts():
    family = F.Poisson()
    table = TabulatedDistribution(family, {family.unknowns[0]: np.array([[3.0], [2e6]])})
    np.testing.assert_allclose(table.ppf(PROBABILITIES), stats.poisson([[3.0], [2e6]]).ppf(PROBABILITIES), rtol=3e-5)


@pytest.mark.parametrize("name", [name for name in FAMILIES | LINKED_FAMILIES if name not in SUMMED_OVER_SUPPORT])
def test_symbolic_expectations_agree_with_quadrature(name):
    family = (FAMILIES | LINKED_FAMILIES)[name]
    conditional, values = ConditionalMoments(family), draw_parameter_values(family, 1)
    pairs, triples = (list(combinations_with_replacement(family.unknowns, order)) for order in (2, 3))
    symbolic = [conditional.derive_information(*pair) for pair in pairs] + [
        conditional.derive_third_derivative(*triple) for triple in triples
    ]
    integrands = [-conditional.differentiate(*pair) for pair in pairs] + [
        conditional.differentiate(*triple) for triple in triples
    ]
    scipy_distribution = build_distribution(family, values)
    if family.discrete:
        y = np.arange(400.0)
        weights = np.exp(scipy_distribution.compute_log_density(y))
    else:
        scores = np.linspace(-7.5, 7.5, 601)
        y, weights = scipy_distribution.ppf(stats.norm.cdf(scores)), stats.norm.pdf(scores) * 0.025
    y, weights = y[weights > 0], weights[weights > 0]
    expected = weights @ np.nan_to_num(evaluate_stacked(integrands, values | {family.response_symbols[0]: y}, y.shape))
    np.testing.assert_allclose(evaluate_stacked(symbolic, values | QUADRATURE_VALUES), expected, rtol=1e-5, atol=1e-6)


REAL, POSITIVE = (None, None), (0, None)
# A density in a and b, its support, and the SciPy distribution at a = 2.5, b = 1.7.
USER_DEFINED_DENSITIES = {
    "lomax": ("log(a) + a*log(b) - (a + 1)*log(b + y)", POSITIVE, stats.lomax(2.5, scale=1.7)),
    "log-logistic": ("log(a/b) + (a - 1)*log(y/b) - 2*log(1 + (y/b)**a)", POSITIVE, stats.fisk(2.5, scale=1.7)),
    "burr": ("log(a*b) + (a - 1)*log(y) - (b + 1)*log1p(y**a)", POSITIVE, stats.burr12(2.5, 1.7)),
    "dagum": ("log(a*b) - (a + 1)*log(y) - (b + 1)*log(1 + y**(-a))", POSITIVE, stats.burr(2.5, 1.7)),
    "gumbel": ("-log(b) - (y - a)/b - exp(-(y - a)/b)", REAL, stats.gumbel_r(2.5, 1.7)),
    "logistic by rate": ("log(b) + b*(a - y) - 2*log1p(exp(a*b - b*y))", REAL, stats.logistic(2.5, 1 / 1.7)),
    "t": ("log(12) + 4*log(b) - 5/2*log(4*b**2 + (y - a)**2)", REAL, stats.t(4, 2.5, 1.7)),
    "hyperbolic secant": ("-log(pi*b) - log(cosh((y - a)/b))", REAL, stats.hypsecant(2.5, 1.7)),
}


@pytest.mark.parametrize("name", USER_DEFINED_DENSITIES)
def test_user_defined_densities_have_closed_form_expectations(name):
    density, support, scipy_distribution = USER_DEFINED_DENSITIES[name]
    family = pmm.Family(density, params={"a": POSITIVE, "b": POSITIVE}, support=support)
    conditional, values = ConditionalMoments(family), dict(zip(family.unknowns, [2.5, 1.7], strict=True))
    pairs, triples = (list(combinations_with_replacement(family.unknowns, order)) for order in (2, 3))
    symbolic = [-conditional.derive_information(*pair) for pair in pairs] + [
        conditional.derive_third_derivative(*symbols) for symbols in triples
    ]
    assert all(map(is_elementary, [*symbolic, *conditional.means]))
    scores = np.linspace(-7, 7, 561)
    values[family.response_symbols[0]] = y = scipy_distribution.ppf(stats.norm.cdf(scores))
    np.testing.assert_allclose(
        evaluate_stacked([family.log_density_expression], values)[:, 0], scipy_distribution.logpdf(y), atol=1e-9
    )
    derivatives = evaluate_stacked(
        [conditional.differentiate(*symbols) for symbols in pairs + triples], values, y.shape
    )
    expected = [*(0.025 * stats.norm.pdf(scores) @ derivatives), scipy_distribution.mean()]
    np.testing.assert_allclose(evaluate_stacked([*symbolic, *conditional.means], values), expected, atol=1e-6)


def test_integral_is_finite_when_the_integrand_overflows_at_zero_density():
    """Kumaraswamy's distribution: the derivative of its mean contains y**a * log(y), which is NaN once y underflows."""
    family = pmm.Family("log(2*a) + (a - 1)*log(y) + log(1 - y**a)", params={"a": POSITIVE}, support=(0, 1))
    (a,) = family.unknowns
    (mean,) = ConditionalMoments(family, is_numerical=True).means
    actual = evaluate_stacked([mean, mean.diff(a)], {a: 0.8, RESPONSE_ORIGIN: 0.0, RESPONSE_SCALE: 1.0})
    np.testing.assert_allclose(actual, [2 * 0.8**2 / (1.8 * 2.6), 2 * 0.8 * (3 * 0.8 + 2) / (1.8 * 2.6) ** 2])


@pytest.mark.parametrize(
    ("density", "support", "limit"),
    [
        (F.NegativeBinomial().log_density.replace("mu", "3").replace("size", "a"), POSITIVE, stats.poisson(3)),
        ("lchoose(9, y) + lbeta(y + a, 9 - y + 3*a) - lbeta(a, 3*a)", (0, 9), stats.binom(9, 0.25)),
    ],
)
def test_log_gamma_differences_avoid_cancellation_error(density, support, limit):
    family, y = pmm.Family(density, params={"a": POSITIVE}, support=support, discrete=True), np.arange(10.0)
    actual = evaluate_stacked(
        [family.log_density_expression], {family.unknowns[0]: 1e30, family.response_symbols[0]: y}
    )
    np.testing.assert_allclose(actual[:, 0], limit.logpmf(y), rtol=1e-9)


def test_a_family_is_rebuilt_from_its_steps():
    family = F.Gamma(shape=2).reparameterize(mu="exp(a)", params={"a": (None, None)})
    assert F.rebuild_family(family.steps) == family != F.Gamma(shape=2)


@pytest.mark.parametrize(
    ("fixed_values", "message"),
    [({"sd": 1}, "'mu', 'sigma'"), ({"sigma": -1}, "between 0"), ({"sigma": "1"}, "must be a number")],
)
def test_invalid_fixed_values_are_rejected(fixed_values, message):
    with pytest.raises(pmm.ModelError, match=message):
        F.Normal(**fixed_values)
