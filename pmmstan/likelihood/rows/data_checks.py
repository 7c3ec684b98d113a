"""The errors and diagnostics of a model with linear predictors that depend on its data."""

import numpy as np
import sympy as sp

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.errors import DataError
from pmmstan.families.distributions import ZeroInflatedDistribution, build_distribution
from pmmstan.likelihood.overdispersion import detect_overdispersion
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimands import build_family_estimand
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.priors.regression import LEVERAGE_SUM, LOG_DETERMINANT


def validate_row_count(likelihood: RowLikelihood, base: sp.Expr) -> int:
    """Return the minimum row count for a proper posterior with a mean. Raise DataError if there are fewer rows."""
    spec, column_count = likelihood.spec, likelihood.column_count
    if not (spec.is_glm or spec.regression.level_kind) and likelihood.model.predictor_count > 1:
        min_row_count, description = len(likelihood.basis) + 1, f"{len(likelihood.basis)} parameters"
    elif spec.dispersion_name and spec.regression.weighted_dispersion:
        # As the dispersion grows, a prior that increases with the mean needs more than one row per coefficient.
        is_real_valued = spec.family.support_bounds[0] == -sp.oo
        growth_rate = 2 * base.diff(LOG_DETERMINANT) if is_real_valued else 1 - base.diff(LEVERAGE_SUM)
        min_row_count, description = (
            int(max(1, growth_rate) * column_count) + 2,
            f"{column_count} coefficients and an unknown {spec.dispersion_name}",
        )
    else:
        return likelihood.dimension
    if likelihood.observation_count < min_row_count:
        raise DataError(
            f"With {description}, a proper posterior with a mean needs at least {min_row_count} observations, "
            f"not {likelihood.observation_count:g}. Use fewer terms, or fix a parameter."
        )
    return min_row_count


def find_data_diagnostics(context: RowContext) -> list[Diagnostic]:
    """Return the diagnostics that apply to every predicted row."""
    estimate, likelihood, diagnostics = context.estimate, context.likelihood, []
    if (limit := estimate.limit) is not None and limit.is_on_boundary:
        # The limit of a parameter at which the family reduces to a simpler one is an estimate like any other.
        is_at_bound = ~np.isclose(limit.estimates, limit.final_parameters, rtol=1e-12, atol=0)
        is_reduced = np.isposinf(limit.estimates) & (
            np.array(likelihood.space.names) == context.family.metadata.boundary_parameter
        )
        diagnostics += [estimate.reason] * bool((is_at_bound & ~is_reduced).any())
    if (
        estimate.is_weakly_identified
        and estimate.separation is None
        and likelihood.informative_count <= likelihood.dimension
    ):
        diagnostics.append(Diagnostic(StatusCode.FEW_EXACT_OBSERVATIONS, detail="weak priors constrain the parameters"))
    return [*diagnostics, *_test_overdispersion(context)]


def _test_overdispersion(context: RowContext) -> list[Diagnostic]:
    estimate, likelihood, family = context.estimate, context.likelihood, context.family
    design, limit = likelihood.design, estimate.limit
    if family.metadata.overdispersed_alternative is None or design.censoring:
        return []
    if estimate.parameters is None and estimate.separation is None and limit is None:
        return []
    trials, is_bounded = likelihood.frequency_weights / design.freq_weights, family.support_bounds[1].is_finite
    if is_bounded and (trials <= 1).all():
        return []
    estimand, frequency_weights = build_family_estimand(context, design.build_rows(None)), design.freq_weights
    if family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability:
        # Test the family without zero inflation. Each 0 is weighted by its probability of coming from that family.
        fitted = Draws((context.matching.central_parameters if limit is None else limit.final_parameters)[None])
        distribution = build_distribution(family, estimand.get_symbol_values(np.arange(len(frequency_weights)), fitted))
        assert isinstance(distribution, ZeroInflatedDistribution)
        mean, inflation = (
            np.broadcast_to(part, (len(frequency_weights), 1))[:, 0]
            for part in (distribution.base.mean(), distribution.zero_probability / distribution.cdf(0))
        )
        frequency_weights = frequency_weights * (1 - inflation * (design.y == 0))
    else:
        mean = np.nan_to_num(
            estimand.evaluate_at_mle(estimand.geometry.family.parse_expression(str(estimand.geometry.family.mean)))
        )
    return detect_overdispersion(
        family, design.y, mean, trials, frequency_weights, is_bounded, likelihood.column_count / frequency_weights.sum()
    )
