"""A likelihood whose unit is a pair of correlated observations gets everything from the package's interfaces.

The logs of a pair are normal, with the mean `mu`, the standard deviation `sigma` and a known correlation.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import stats

import pmmstan as pmm
from pmmstan.base.density import PosteriorDensity
from pmmstan.base.estimand import Estimand, ObservationModel, RowMetadata, build_tilt_rule
from pmmstan.base.likelihood import Likelihood
from pmmstan.base.matching import MatchedEstimand, Matching
from pmmstan.base.model import BoundModel
from pmmstan.base.program import BoundProgram, SamplerTraits
from pmmstan.base.responses import PointwiseObservations, ResponseModel
from pmmstan.base.space import build_parameter_space
from pmmstan.codegen.program import StanProgram
from pmmstan.data.observations import build_observations
from pmmstan.derivation.expansion import Expansion
from pmmstan.derivation.symbolic_target import Range
from pmmstan.families.distributions import ScipyDistribution
from pmmstan.families.family import Parameter
from pmmstan.likelihood.estimator import estimate_from_mode
from pmmstan.likelihood.term_prior import TermPrior
from pmmstan.posterior.inference import SamplingRequest, infer_by_sampling

CORRELATION, PAIR_COUNT = 0.6, 40
COVARIANCE = np.array([[1, CORRELATION], [CORRELATION, 1]])
MEAN_PRECISION = 2 / (1 + CORRELATION)  # of one pair, for sigma = 1
LOGS = np.random.default_rng(0).multivariate_normal([1, 1], COVARIANCE, PAIR_COUNT)

STAN_CODE = """
data {
  int N;
  vector[N] first, second;
  real rho;
  vector[2] centre;
  matrix[2, 2] spread;
}
parameters {
  vector[2] z;
}
transformed parameters {
  vector[2] free = centre + spread * z;
  real mu = free[1];
  real sigma = exp(free[2]);
}
model {
  first ~ normal(mu, sigma);
  second ~ normal(mu + rho * (first - mu), sigma * sqrt(1 - rho^2));
}
"""


def compute_squares(mu):
    """Return the sum over pairs of the squared Mahalanobis distances for sigma = 1."""
    residuals = LOGS - np.asarray(mu)[..., None, None]
    return np.einsum("...ni,ij,...nj->...", residuals, np.linalg.inv(COVARIANCE), residuals)


class PairLikelihood(Likelihood):
    """A point is (mu, log sigma)."""

    observation_count = PAIR_COUNT

    def compute_log_likelihood(self, points):
        return -2 * PAIR_COUNT * points[:, 1] - compute_squares(points[:, 0]) * np.exp(-2 * points[:, 1]) / 2

    def compute_derivatives(self, point):
        precision = np.exp(-2 * point[1])
        squares, information = precision * compute_squares(point[0]), precision * PAIR_COUNT * MEAN_PRECISION
        score = information * (LOGS.mean() - point[0])
        hessian = -np.array([[information, 2 * score], [2 * score, 2 * squares]])
        return self.compute_log_likelihood(point[None])[0], np.array([score, squares - 2 * PAIR_COUNT]), hessian

    def compute_expansion(self, point):
        information = MEAN_PRECISION * np.exp(-2 * point[1])
        third, information_derivatives = np.zeros((2, 2, 2, 2))
        third[0, 0, 1] = third[0, 1, 0] = third[1, 0, 0] = 2 * information
        third[1, 1, 1], information_derivatives[1, 0, 0] = 8, -2 * information
        return Expansion.from_tensors(np.diag([1 / information, 1 / 4]), third, information_derivatives)


def build_marginal(parameters):
    return ScipyDistribution("lognorm", {"s": parameters[..., 1], "scale": np.exp(parameters[..., 0])})


@dataclass(frozen=True, eq=False, kw_only=True)
class MarginalMean(Estimand, ObservationModel):
    def evaluate_at(self, indices, draws):
        return np.exp(draws.parameters[None, :, 0] + draws.parameters[:, 1] ** 2 / 2)

    def compute_derivatives(self, point):
        mu, sigma = point.parameters
        mean, log_gradient = np.exp(mu + sigma**2 / 2), np.array([1, sigma])
        hessian = mean * (np.outer(log_gradient, log_gradient) + np.diag([0, 1]))
        return point.transform_derivatives(np.array([mean]), mean * log_gradient[None], hessian[None])

    def find_infinite_means(self):
        return np.array([True])

    def get_distribution(self, indices, draws, draw_indices=None):
        return build_marginal(draws.parameters[draw_indices])


class PairResponses(ResponseModel):
    def get_distribution(self, parameters):
        return build_marginal(parameters)

    def select_observations(self, indices):
        def evaluate_at(draws, generator):
            mu, sigma = draws.parameters.T[:, :, None, None]
            standard = stats.multivariate_normal(cov=COVARIANCE, seed=generator)
            log_density = standard.logpdf((LOGS[indices] - mu) / sigma) - (np.log(sigma) + LOGS[indices]).sum(-1)
            return log_density, np.exp(mu + sigma * standard.rvs(log_density.shape))

        return PointwiseObservations("y", np.exp(LOGS[indices]), False, evaluate_at)


def fit_pairs(prior_name):
    spec = pmm.Model(family="lognormal", prior=prior_name).spec
    space = build_parameter_space(
        (Parameter(sp.Symbol("mu"), -sp.oo, sp.oo), Parameter(sp.Symbol("sigma"), sp.S.Zero, sp.oo))
    )
    likelihood = PairLikelihood(space=space, basis=np.eye(2), inverse_basis=np.eye(2))
    prior = TermPrior(likelihood=likelihood, initial_point=np.zeros(2))
    estimate = estimate_from_mode(likelihood, prior, prior.mode)
    matching = Matching(prior_name=prior_name, estimate=estimate, prior=prior, fallback_prior=prior)
    rows = RowMetadata.from_index(pd.RangeIndex(1))
    mean = MarginalMean(rows=rows, range=Range.POSITIVE, weight_rule=build_tilt_rule(Range.POSITIVE))
    overall = MatchedEstimand(mean, matching, is_aggregate=True)
    program = BoundProgram(
        source=StanProgram(STAN_CODE, {}, {}, space.names),
        density=PosteriorDensity(prior, overall),
        traits=SamplerTraits(gradient_cost=10 * PAIR_COUNT),
        data={"N": PAIR_COUNT, "first": LOGS[:, 0], "second": LOGS[:, 1], "rho": CORRELATION},
    )
    model = BoundModel(
        spec=spec,
        data=build_observations(np.exp(LOGS), response=None, response_dimension=2, covariates={}, is_binary=False),
        family=spec.family,
        matching=matching,
        program=program,
        interval_density=PosteriorDensity(prior),
        responses=PairResponses(),
        build_rows=lambda newdata: overall,
        has_rows=False,
        has_dispersion=True,
        aggregate_target=overall,
        solution="the flat prior, with a tilt",
        draws_prior=f"the {prior_name!r} prior",
    )
    return pmm.Fit(model, infer_by_sampling(model, SamplingRequest(1, "auto", True, {})))


@pytest.mark.parametrize("prior_name", ["pmm", "aup"])
def test_the_mean_matches_its_closed_form(prior_name):
    row, variance = fit_pairs(prior_name).predict().iloc[0], compute_squares(LOGS.mean()) / (2 * PAIR_COUNT)
    plug_in = np.exp(LOGS.mean() + variance / 2)
    bias = plug_in * (variance / (2 * MEAN_PRECISION) - variance / 4 + variance**2 / 8) / PAIR_COUNT
    assert_allclose(row[["plug_in", "plug_in_corrected"]].astype(float), [plug_in, plug_in - bias], rtol=1e-8)
    assert abs(row["mean"] - (plug_in - bias * (prior_name == "aup"))) < 0.2 * bias
    assert row["status"] == "ok"


def test_the_intervals_are_those_of_the_exact_posterior():
    generator, draw_count = np.random.default_rng(1), 200_000
    variances = compute_squares(LOGS.mean()) / generator.chisquare(2 * PAIR_COUNT - 1, draw_count)
    means = generator.normal(LOGS.mean(), np.sqrt(variances / (PAIR_COUNT * MEAN_PRECISION)))
    quantities = np.exp([means + variances / 2, generator.normal(means, np.sqrt(variances))])
    fit = fit_pairs("aup")
    bounds = fit.predict()[["mean_lower", "mean_upper", "lower", "upper"]].iloc[0]
    assert_allclose(bounds, np.quantile(quantities, [0.025, 0.975], axis=1).T.ravel(), rtol=0.02)
    assert fit.to_arviz()["log_likelihood"]["y"].shape[-1] == PAIR_COUNT
