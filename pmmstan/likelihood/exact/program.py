"""The Stan program of a model with exact priors, bound to its data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.program import BoundProgram, ProgramFlags, collect_inputs
from pmmstan.likelihood.exact.context import ExactContext
from pmmstan.likelihood.exact.estimands import CovariateEstimand
from pmmstan.likelihood.exact.rounding import MAX_ROUNDING_FOR_WEIGHTS
from pmmstan.likelihood.traits import build_traits
from pmmstan.priors import weights
from pmmstan.priors.prior import INTEGRATION_ORIGIN
from pmmstan.symbolic.nodes import Expectation, PathIntegral, RowSum, is_elementary

_TABLE_DROP = 18  # the prior's table covers the posterior down to this many log units below its mode
# The extent of a posterior in standard deviations at its mode. NUTS diverges at the boundaries of a narrower one,
# and cannot explore a wider one.
_MIN_EXTENT, _MAX_EXTENT = 2.5, 1000
_ROW_COST, _SOLVER_COST = 10.0, 20_000  # of a gradient: for each row of a sum, and for an integral or an ODE


def build_exact_program(context: ExactContext) -> ExactProgram:
    derivation, values, is_multiparameter = (
        context.derivation,
        context.likelihood.values,
        not context.existence.has_one_parameter,
    )
    log_prior, family = derivation.prior.log_density, context.family
    sum_count = context.geometry.log_likelihood.has(RowSum) + 3 * (is_multiparameter and log_prior.has(RowSum))
    cost = _ROW_COST * len(context.likelihood.table.weights) * sum_count
    cost += _SOLVER_COST * (is_multiparameter and log_prior.has(Expectation, PathIntegral))
    has_hard_boundary = bool(family.metadata.support_condition or (derivation.support_conditions and is_multiparameter))
    # Under a prior that only just makes the mean finite, the target has no variance. Its weight cancels it.
    is_barely_finite = (
        derivation.support_conditions
        or values[weights.TARGET_POWER] > 0
        or (derivation.prior.has_finite_mean and values.get(weights.TILT_SLOPE) is None)
        or context.existence.needs_weight_bound
    )
    traits = replace(
        build_traits(context.spec, family, cost, has_hard_boundary),
        samples_interval_prior=is_multiparameter and bool(is_barely_finite) and not log_prior.has(PathIntegral),
    )
    density = PosteriorDensity(context.matching.prior)
    return ExactProgram(source=derivation.program, density=density, traits=traits, context=context)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExactProgram(BoundProgram):
    """A program whose data are the values of the symbols in the likelihood and the prior."""

    context: ExactContext

    @cached_property
    def needs_quadrature(self) -> bool:
        if not (existence := self.context.existence).has_one_parameter:
            return False
        extent = (
            np.abs(
                np.array(existence.integrability_check.find_mass_interval(12)) - existence.integrability_check.center
            ).max()
            / existence.integrability_check.scale[0]
        )
        return bool(
            existence.other_modes
            or existence.rounding_error > MAX_ROUNDING_FOR_WEIGHTS
            or not _MIN_EXTENT < extent <= _MAX_EXTENT
        )

    def build_data(self, flags: ProgramFlags, rows: MatchedEstimand | None = None) -> dict[str, Any]:
        existence, geometry = self.context.existence, self.context.geometry
        mode = existence.interval_mode if flags.for_intervals else existence.mode
        covariates = (
            rows.estimand.covariates if rows is not None and isinstance(rows.estimand, CovariateEstimand) else {}
        )
        data = collect_inputs(self.source, self.context.likelihood.values, rows, covariates)
        if existence.has_one_parameter:
            data |= {"free_centre": mode.point.item(), "free_spread": mode.covariance_factor.item()}
        else:
            data |= {"centre": mode.point, "spread": mode.covariance_factor, "for_intervals": int(flags.for_intervals)}
        if existence.has_one_parameter and not is_elementary(self.context.derivation.prior.log_density):
            extent = np.clip(
                existence.integrability_check.find_mass_interval(_TABLE_DROP), *existence.monotone_interval
            )
            lower, upper = map(float, (extent - mode.point) / mode.covariance_factor[0])
            if flags.tabulate and INTEGRATION_ORIGIN.name in data:
                data[INTEGRATION_ORIGIN.name] = float(
                    extent[0]
                )  # the table's one solve then starts at the integration origin
            data |= {"tabulate": int(flags.tabulate), "fence": int(flags.fence), "table_from": lower, "table_to": upper}
        if geometry.aggregate_targets and not is_elementary(geometry.aggregate_targets[0].value):
            data["report_target"] = int(flags.report)
        if geometry.row_target:
            data["N_new"] = len(rows) if covariates and rows else 0
        return data
