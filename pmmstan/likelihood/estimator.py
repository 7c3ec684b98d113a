"""Maximum likelihood for any `Likelihood`, and the limit of the estimate where the supremum is not attained."""

import numpy as np

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.estimate import BoundaryLimit, Estimate
from pmmstan.base.likelihood import Likelihood, Penalty
from pmmstan.base.space import ParameterSpace
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Optimum

_LIKELIHOOD_POWERS = (30.0, 1e3, 1e6)  # the stages of a path along which the prior's weight tends to 0
_MIN_DIVERGENT_STEP = 0.1  # posterior standard deviations between the last two stages
_MAX_ERROR_RATIO = 300.0  # of a standard error to the posterior's. Only rounding error gives a larger one


def estimate_from_mode(likelihood: Likelihood, prior: Penalty, mode: Optimum, max_increase: float = np.inf) -> Estimate:
    """Return the MLE or its limit, given the posterior `mode` under `prior`.

    A log likelihood that increases by over `max_increase` from there, with no maximum, is considered unbounded.
    """

    def compute_errors(optimum: Optimum) -> Array:
        return np.linalg.norm(likelihood.basis @ optimum.covariance_factor, axis=1)

    maximum, errors, space = likelihood.maximize(mode.point), compute_errors(mode), likelihood.space
    if maximum.is_attained and (compute_errors(maximum) <= _MAX_ERROR_RATIO * errors).all():
        return Estimate(parameters=likelihood.to_parameters(maximum.point), point=maximum.point)
    if maximum.value > likelihood.compute_derivatives(mode.point)[0] + max_increase:
        return Estimate(reason=Diagnostic(StatusCode.NO_MLE, detail="the likelihood has no bound"))

    previous = final = mode
    for power in _LIKELIHOOD_POWERS:
        previous, final = (
            final,
            likelihood.maximize(final.point, prior, likelihood.compute_threshold_log_jacobian, power=power),
        )
    steps, limits = likelihood.basis @ (final.point - previous.point) / errors, likelihood.basis @ final.point
    # Along a direction that the likelihood does not depend on, the posterior neither moves nor narrows.
    limits[compute_errors(final) > _MIN_DIVERGENT_STEP * errors] = np.nan
    is_divergent = np.abs(steps) > _MIN_DIVERGENT_STEP
    limits[is_divergent] = steps[is_divergent] * np.inf
    indices, estimates = np.flatnonzero(~np.isfinite(limits)), space.to_parameters(limits)
    is_on_boundary = len(indices) > 0 and set(indices) <= set(space.linked_parameters) and not np.isnan(limits).any()
    names = ", ".join(space.names[index] for index in indices)
    reason = Diagnostic(StatusCode.NO_MLE, detail=names and f"no finite estimate of {names}")
    previous_parameters, final_parameters = (likelihood.to_parameters(stage.point) for stage in (previous, final))
    mode_neighbors, final_neighbors = (
        likelihood.to_parameters(stage.point + stage.covariance_factor.T / 2) for stage in (mode, final)
    )
    limit = BoundaryLimit(
        previous_parameters, final_parameters, mode_neighbors, final_neighbors, estimates, is_on_boundary
    )
    return Estimate(reason=describe_bounds(space, estimates, indices) if is_on_boundary else reason, limit=limit)


def describe_bounds(space: ParameterSpace, bounds: Array, indices: Array) -> Diagnostic:
    """Return the diagnostic for the parameters at `indices`, whose estimates are their entries of `bounds`."""
    detail = "; ".join(f"{space.names[index]} is at its bound, {bounds[index]:g}" for index in indices)
    return Diagnostic(StatusCode.AT_BOUND, detail=detail)
