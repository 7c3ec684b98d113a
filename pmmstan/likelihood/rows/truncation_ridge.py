"""Calibrates the sech prior of a truncated model so that the prior decays along the ridge as the exact factor does.

The exact factor is sqrt(det I truncated / det I untruncated). The program's closed form is a power of H, minus the
average log probability of a truncation interval. That is the exact rate for a normal tail, but for a gamma or logistic
one the exact factor decays exponentially in H, and the sech prior supplies the difference.
"""

from dataclasses import dataclass

import numpy as np

from pmmstan.likelihood.rows.estimate import RowEstimate
from pmmstan.likelihood.rows.likelihood import compute_information
from pmmstan.likelihood.rows.sech_prior import SechPrior, compute_full_powers
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives

_RIDGE_STEP = 5.0  # in H: far enough to show the rate of decay, and near enough for the information's quadrature
_PENALTY_PRECISION = 100.0  # of the penalty on log H, which fixes H to within about 10%
_TOLERANCE = 0.5  # in the log factor: the closed form's own error for a normal tail, over that step
_MAX_MASS_DROP = 15.0  # of the log likelihood plus the log volume. Beyond it the minimum sech powers suffice


@dataclass(frozen=True)
class Ridge:
    """Two points on the ridge of a truncated likelihood, along which the truncated fraction increases."""

    points: Array  # the mode, and a point far along the ridge
    shortfall: float  # how much further the exact log factor falls between them than the closed form does

    def calibrate_sech_prior(self, sech_prior: SechPrior, log_base: Array) -> SechPrior:
        """Raise the powers to cover `shortfall`, and any rise of the base prior, whose values are `log_base`."""
        powers = compute_full_powers(sech_prior.likelihood)
        full_prior = SechPrior(sech_prior.likelihood, np.column_stack([powers, sech_prior.hyperparameters[:, 1:]]))
        required_drop = self.shortfall - _TOLERANCE + max(-_compute_drop(log_base), 0)
        fraction = np.nan_to_num(required_drop / _compute_drop(full_prior.compute_log_density(self.points)))
        return sech_prior.raise_powers(np.clip(fraction, 0, 1) * powers)


def find_ridge(estimate: RowEstimate) -> Ridge | None:
    """Return None without truncation, or where the likelihood rules out that most of the distribution is unobserved."""
    likelihood, sech_prior = estimate.likelihood, estimate.sech_prior
    if (
        sech_prior is None
        or likelihood.truncation_likelihood is None
        or not likelihood.spec.truncation_prior.is_calibrated
    ):
        return None
    truncation_likelihood, mode = (
        likelihood.truncation_likelihood,
        likelihood.maximize(estimate.initial_point, sech_prior, *estimate.factors).point,
    )
    target_loss = (
        _RIDGE_STEP * likelihood.observation_count - truncation_likelihood.compute_log_likelihood(mode[None])[0]
    )

    def penalize_distance(point: Array) -> Derivatives:
        value, gradient, hessian = truncation_likelihood.compute_derivatives(point)
        distance, log_gradient = np.log(-value / target_loss), gradient / value
        curvature = (1 - distance) * np.outer(log_gradient, log_gradient) + distance * hessian / value
        return (
            -_PENALTY_PRECISION * distance**2 / 2,
            -_PENALTY_PRECISION * distance * log_gradient,
            -_PENALTY_PRECISION * curvature,
        )

    points = np.stack([mode, likelihood.maximize(mode, sech_prior, penalize_distance).point])
    if (
        not -truncation_likelihood.compute_log_likelihood(points)[1] > target_loss / 2
    ):  # a bound so far away that H underflows has no ridge
        return None
    truncated, untruncated = (
        np.array([compute_information(variant, point)[0] for point in points])
        for variant in (likelihood, likelihood.untruncated)
    )
    if (
        not _compute_drop(likelihood.compute_log_likelihood(points) - _compute_half_log_determinant(truncated))
        < _MAX_MASS_DROP
    ):
        return None
    # Along the ridge the scale grows, and every slope's range with it. That volume must not add to the ridge's mass.
    column_count = likelihood.column_count
    log_slope_density = (1 - 1 / column_count) * _compute_half_log_determinant(
        untruncated[:, :column_count, :column_count]
    )
    exact = _compute_half_log_determinant(truncated) - _compute_half_log_determinant(untruncated) + log_slope_density
    return Ridge(points, _compute_drop(exact - sum(factor.compute_log_density(points) for factor in estimate.factors)))


def _compute_drop(values: Array) -> float:
    return float(values[0] - values[1])


def _compute_half_log_determinant(matrices: Array) -> Array:
    return np.linalg.slogdet(matrices)[1] / 2
