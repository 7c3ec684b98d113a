"""Randomised quantile residuals."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pmmstan.base.draws import Draws
from pmmstan.data.censoring import Censoring
from pmmstan.errors import ModelError
from pmmstan.families.distributions import Distribution, ScaledCountDistribution
from pmmstan.numerics.arrays import Array
from pmmstan.prediction.fitted import FittedModel

_MIN_PROBABILITY = 1e-15  # limits residuals to about ±8, beyond which 1 - p rounds to 1


@dataclass(frozen=True)
class CdfIntervals:
    """The fitted probabilities P(Y < y) and P(Y <= y) for each training row's response y."""

    lower_cdf: Array
    upper_cdf: Array
    distribution: Distribution | None  # None for an ordinal or categorical response
    fitted_values: Array  # each row's mean, or its median if the mean is not finite
    parameters: Array

    def draw_residuals(self, generator: np.random.Generator, row_indices: Array | slice = slice(None)) -> Array:
        """Return randomised quantile residuals (Dunn and Smyth, 1996), which are standard normal under the model."""
        lower_cdf, upper_cdf = self.lower_cdf[row_indices], self.upper_cdf[row_indices]
        probabilities = lower_cdf + (upper_cdf - lower_cdf) * generator.random(len(lower_cdf))
        return special.ndtri(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def compute_cdf_intervals(fitted: FittedModel) -> CdfIntervals:
    """Evaluate the CDF intervals at the MLE, or at the posterior median if there is none or the program is edited."""
    model, data, edit = fitted.model, fitted.model.data, fitted.result.edit
    if model.family.metadata.components or (edit and not edit.invariants.likelihood):
        raise ModelError(
            "Residuals need a univariate distribution, which a multivariate family or an edited likelihood lacks."
        )
    parameters = model.matching.central_parameters
    if edit or model.matching.estimate.parameters is None:
        posterior = fitted.result.posterior
        parameters = np.median(posterior.draws.parameters[posterior.resampled_indices], axis=0)
    point, row_count = Draws(parameters[None]), len(data.y)
    if data.levels is not None:
        rows = model.build_rows(None)
        probabilities = rows.evaluate_at(np.arange(len(rows)), point).reshape(row_count, -1)
        upper_cdf, observed_probabilities = (
            part[np.arange(row_count), data.y.astype(int)] for part in (probabilities.cumsum(1), probabilities)
        )
        return CdfIntervals(
            upper_cdf - observed_probabilities,
            upper_cdf,
            None,
            probabilities @ np.arange(probabilities.shape[1]),
            parameters,
        )
    distribution = model.responses.get_distribution(parameters)

    def evaluate_cdf(y: Array) -> Array:
        return np.where(
            np.isfinite(y), np.broadcast_to(distribution.cdf(np.nan_to_num(y)[:, None]), (row_count, 1))[:, 0], y > 0
        )

    censoring = data.censoring or Censoring.from_bounds(data.y, data.y, data.y)
    low, high = censoring.low, censoring.high
    if model.family.is_count_valued:
        trial_counts = np.ravel(distribution.trials) if isinstance(distribution, ScaledCountDistribution) else 1.0
        counts = np.round(censoring.y * trial_counts)  # quasi-likelihood responses need not be integer counts
        low, high = (
            np.where(censoring.kind_masks["exact"], (counts - k) / trial_counts, bound)
            for k, bound in ((1, low), (0, high))
        )
    else:
        low = np.where(low == high, np.nextafter(low, -np.inf), low)  # excludes any point mass at the value
    truncation_low_cdf, truncation_high_cdf = evaluate_cdf(censoring.window_low), evaluate_cdf(censoring.window_high)
    lower_cdf, upper_cdf = (
        np.clip((evaluate_cdf(bound) - truncation_low_cdf) / (truncation_high_cdf - truncation_low_cdf), 0, 1)
        for bound in (low, high)
    )
    fitted_values = np.where(np.isfinite(mean := distribution.mean()), mean, distribution.ppf(0.5))
    return CdfIntervals(
        lower_cdf, upper_cdf, distribution, np.broadcast_to(fitted_values, (row_count, 1))[:, 0], parameters
    )
