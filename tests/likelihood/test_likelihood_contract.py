"""Every likelihood's derivatives agree with finite differences of its values."""

import numpy as np
import pytest
from catalogue import EVERY
from numpy.testing import assert_allclose

import pmmstan as pmm
from pmmstan.base.likelihood import Likelihood
from pmmstan.likelihood.binding import bind_model

DEFAULT_NAMES = ["gamma", "counts", "typed rayleigh", "nonlinear", "poisson log", "ordinal logit", "weibull log"]
DEFAULT_NAMES += ["lognormal with a formula for sigma", "censored lognormal", "late entry"]
SLOW_NAMES = ["categorical logit", "gamma inverse", "truncated", "hurdle_gamma log", "censored poisson", "discrete law"]


@pytest.fixture(scope="module", params=[*DEFAULT_NAMES, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_NAMES)])
def matching(request):
    arguments, data = EVERY[request.param]
    return bind_model(pmm.Model(**arguments).spec, data).matching


def test_the_score_and_the_hessian_are_derivatives(matching):
    likelihood = matching.prior.likelihood
    point = likelihood.to_points(matching.prior.laplace.to_parameters(np.full(likelihood.dimension, 0.5)))
    value, score, hessian = likelihood.compute_derivatives(point)
    errors = np.abs(np.diag(hessian)) ** -0.5
    steps = 1e-4 * np.diag(errors)
    assert_allclose(likelihood.compute_log_likelihood(point[None]), value, rtol=1e-10)
    differences = (
        likelihood.compute_log_likelihood(point + steps) - likelihood.compute_log_likelihood(point - steps)
    ) / 2e-4
    assert_allclose(differences, score * errors, atol=1e-6)
    scores = [
        likelihood.compute_derivatives(point + step)[1] - likelihood.compute_derivatives(point - step)[1]
        for step in steps
    ]
    assert_allclose(scores * errors / 2e-4, hessian * np.outer(errors, errors), atol=1e-6)


def test_the_derivative_of_the_information_agrees_with_differences(matching):
    likelihood, point = matching.prior.likelihood, matching.central_point
    directions = np.linalg.cholesky(point.expansion.covariance).T
    expected = Likelihood.differentiate_information(likelihood, point, directions)
    assert_allclose(likelihood.differentiate_information(point, directions), expected, rtol=1e-2, atol=1e-2)
