"""The global maximum of a symbolic likelihood, which may have several local ones."""

from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from pmmstan.base.estimate import Estimate
from pmmstan.errors import DataError
from pmmstan.families.family import Family
from pmmstan.likelihood.checks import validate_density, validate_fixed_support, validate_identifiability
from pmmstan.likelihood.estimator import describe_bounds
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.likelihood.exact.modes import NEGLIGIBLE_LOG_DROP, find_restart_points, select_distinct_optima
from pmmstan.likelihood.exact.objective import SymbolicObjective
from pmmstan.likelihood.symbol_values import add_statistics, collect_table_values
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Optimum
from pmmstan.spec import Spec
from pmmstan.symbolic.numpy_values import evaluate_stacked

_START_COUNT = 6  # for a user-defined family of several parameters
_MAX_SEARCH_ROW_COUNT = 300  # enough to find starting points
_MAX_STANDARD_ERROR = 100  # on a log or logit scale. Only a likelihood that tends to a constant gives a larger one
_NEAR_BOUND_ERROR = 1.0  # such a standard error is as large as the distance to the bound
_LIMIT_RANGE = (6, 15.0)  # on the log scale: from the first a family equals its limit, and past the second it overflows


@dataclass(frozen=True, eq=False, kw_only=True)
class SymbolicEstimate(Estimate):
    """An estimate that also records whether a parameter is within about a standard error of its bound."""

    is_near_bound: bool = False


def find_maxima(
    spec: Spec, family: Family, likelihood: SymbolicLikelihood, objective: SymbolicObjective
) -> list[Optimum]:
    """Return the results of several searches by decreasing log likelihood, and validate the family near the first."""
    derivation, subset = likelihood.derivation, likelihood.table.subsample_by_response(_MAX_SEARCH_ROW_COUNT)
    subset_objective = replace(
        objective, values=add_statistics(derivation, collect_table_values(spec, family, subset)), table=subset
    )
    start_count = _START_COUNT if not family.metadata.is_built_in and likelihood.dimension > 1 else 1
    terms, initial_points = (
        derivation.likelihood_terms,
        [subset_objective.find_initial_point(sp.S.Zero, seed) for seed in range(start_count)],
    )
    if len(initial_points) > 1:
        best, *remaining = sorted(
            (subset_objective.maximize_likelihood(terms, initial_point) for initial_point in initial_points),
            key=_get_sort_key,
        )
        remaining = [
            optimum for optimum in remaining if optimum.is_attained and optimum.value > best.value - NEGLIGIBLE_LOG_DROP
        ]
        initial_points = [optimum.point for optimum in (best, *select_distinct_optima(best, remaining))]
    first = objective.maximize_likelihood(terms, initial_points[0])
    if not np.isfinite(first.value):
        raise DataError(
            f"The log density {family.log_density!r} is not finite for these data at any parameter values "
            "that were tried. Check the support, the parameters' bounds and the covariates."
        )
    others = (
        objective.maximize_likelihood(terms, initial_point)
        for initial_point in [*initial_points[1:], *find_restart_points(subset_objective, first)]
    )
    # A search that diverges may have found a singularity at one observation, which is no estimate.
    others = (other for other in others if other.is_attained or (not first.is_attained and np.isfinite(other.value)))
    maxima = sorted([first, *select_distinct_optima(first, others)], key=_get_sort_key)
    _validate_family(
        family, likelihood, maxima[0].point if maxima[0].is_attained else np.clip(initial_points[0], -2, 2)
    )
    return maxima


def _get_sort_key(optimum: Optimum) -> float:
    return -optimum.value - 1e-6 * optimum.is_attained


def _validate_family(family: Family, likelihood: SymbolicLikelihood, point: Array) -> None:
    """Check a user-defined density, and that the parameters are identified, at three points near `point`."""
    geometry, parameter_count = likelihood.derivation.geometry, len(point)
    nearby_points = (
        point * (1 + np.array([[0], [0.01], [-0.02]])) + np.array([[0], [0.01], [0.03]]) * geometry.space.is_bounded
    )
    parameters = likelihood.to_parameters(nearby_points)
    if not family.metadata.is_built_in:
        covariates = dict(zip(family.covariate_symbols, likelihood.table.thin_rows(3).columns.T[1:, None], strict=True))
        values = likelihood.get_values(parameters[:, None]) | covariates
        validate_fixed_support(family, values)
        validate_density(family, values)
    if family.covariates or not family.metadata.is_built_in:
        entries = evaluate_stacked(list(geometry.information.flat), likelihood.get_values(parameters), (3,))
        validate_identifiability(entries.reshape(3, parameter_count, parameter_count), geometry.space.symbols)


def build_estimate(spec: Spec, likelihood: SymbolicLikelihood, optimum: Optimum) -> SymbolicEstimate:
    """Return the MLE at `optimum`, or the reason why there is none."""
    space, point = likelihood.space, optimum.point
    is_bounded, errors = (
        likelihood.derivation.geometry.space.is_bounded,
        np.hypot.reduce(optimum.covariance_factor, axis=1, initial=0),
    )
    is_divergent = is_bounded & (errors > _MAX_STANDARD_ERROR)
    if optimum.is_attained and not is_divergent.any():
        is_near_bound = bool((errors[is_bounded] > _NEAR_BOUND_ERROR).any())
        return SymbolicEstimate(parameters=space.to_parameters(point), point=point, is_near_bound=is_near_bound)
    # There is still an estimate if only a nuisance parameter diverges, to where the family becomes a simpler one.
    is_limit = np.array([name == spec.family.metadata.boundary_parameter for name in space.names]) & (
        point >= _LIMIT_RANGE[0]
    )
    if is_limit.any() and spec.target.kind == "mean" and len(point) > 1 and np.ptp(likelihood.table.columns[:, 0]):
        parameters = space.to_parameters(np.where(is_limit, np.inf, point))
        return SymbolicEstimate(
            parameters=parameters, point=np.where(is_limit, np.minimum(point, _LIMIT_RANGE[1]), point)
        )
    bounds = space.to_parameters(np.where(point < 0, -np.inf, np.inf))
    indices = np.flatnonzero(is_divergent & np.isfinite(bounds))
    return SymbolicEstimate(reason=describe_bounds(space, bounds, indices)) if len(indices) else SymbolicEstimate()
