"""Second-order terms, exponential tilts and weight bounds, each compared with a closed form."""

import numpy as np
import pytest

import pmmstan as pmm
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import compute_tilt_slopes
from pmmstan.base.space import ParameterSpace
from pmmstan.derivation.expansion import Expansion, TargetDerivatives, expand_by_differences
from pmmstan.derivation.symbolic_target import VALUE, Range, build_placeholder_target
from pmmstan.priors.weights import LOG_TARGET_LIMIT, LOG_WEIGHT_AT_MODE, MAX_LOG_WEIGHT, TILT_ORIGIN, TILT_SLOPE, Weight
from pmmstan.symbolic.numpy_values import evaluate


def test_observed_expansion_matches_third_derivatives_of_the_likelihood():
    """A Poisson regression, whose third derivatives are sums of -mean * x_j * x_r * x_s."""
    x, point = np.column_stack([np.ones(9), np.linspace(-1, 2, 9)]), np.array([0.3, 0.5])

    def compute_information(beta):
        return x.T * np.exp(x @ beta) @ x

    actual, inverse = expand_by_differences(compute_information, point, 9), np.linalg.inv(compute_information(point))
    np.testing.assert_allclose(actual.covariance, 9 * inverse)
    np.testing.assert_allclose(
        actual.third_derivative_contraction, -np.einsum("jr,i,ij,ir,is", inverse, np.exp(x @ point), x, x, x), rtol=1e-5
    )


@pytest.mark.parametrize("prior", ["pmm", "aup"])
@pytest.mark.parametrize("power", [0.0, 0.5, 1.0])
def test_tilt_recovers_the_known_prior_for_a_poisson_mean(prior, power):
    """`power` and the tilt together must transform Jeffreys' prior, mean**-0.5, into 1 / mean."""
    mean = np.array([3.0])
    expansion = Expansion(
        mean[None], third_derivative_contraction=2 / mean, information_derivative_contraction=-1 / mean
    )
    expansion_point, target_derivatives = (
        ExpansionPoint(mean, expansion, 10, ParameterSpace(("mean",)), np.eye(1), -0.5 / mean),
        TargetDerivatives(mean, np.ones((1, 1)), np.zeros(1)),
    )
    assert power + compute_tilt_slopes(
        prior, expansion_point, target_derivatives, Range.POSITIVE, power
    ) == pytest.approx(0.5)


def test_weight_bound_limits_the_product_of_weight_and_target():
    weight = Weight.from_target(build_placeholder_target(Range.POSITIVE))
    log_targets = np.array([0.5, 4.0, 10.0, 50.0])
    log_products = log_targets + evaluate(
        weight.log_weight,
        {
            VALUE: np.exp(log_targets),
            TILT_SLOPE: -2.0,
            TILT_ORIGIN: 0.0,
            LOG_WEIGHT_AT_MODE: 0.0,
            LOG_TARGET_LIMIT: 5.0,
        },
    )
    np.testing.assert_allclose(log_products, [1.5, MAX_LOG_WEIGHT + 4, MAX_LOG_WEIGHT + 5, MAX_LOG_WEIGHT + 5])


def test_risk_ratio_is_corrected_by_its_known_bias():
    """The plug-in a / b of independent proportions is biased upward by the factor 1 + (1 - b) / (n b)."""
    data = {"g": ["a"] * 40 + ["b"] * 50, "y": [1] * 24 + [0] * 16 + [1] * 15 + [0] * 35}
    fit = pmm.Model("y ~ g", family="bernoulli", prior="aup").fit(data, seed=1)
    ratio = fit.contrast({"g": ["a"]}, {"g": ["b"]}, "ratio")
    assert ratio["plug_in_corrected"].item() == pytest.approx(2 * (1 - 0.7 / 15))
