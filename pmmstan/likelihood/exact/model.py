"""The stages that bind a model with exact priors to its data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.estimand import RowMetadata
from pmmstan.base.matching import MatchedEstimand, compute_tilt_slopes
from pmmstan.base.model import BoundModel, build_no_prior_error
from pmmstan.base.space import build_parameter_space
from pmmstan.data.design import Design
from pmmstan.data.model_frame import ModelFrame
from pmmstan.derivation.averages import POINT_WEIGHT, to_column
from pmmstan.derivation.symbolic_target import Range
from pmmstan.derive import derive_parametric
from pmmstan.errors import ModelError
from pmmstan.likelihood.checks import format_point
from pmmstan.likelihood.exact.context import ExactContext
from pmmstan.likelihood.exact.estimands import AggregateEstimand, build_covariate_estimand
from pmmstan.likelihood.exact.estimate import build_estimate, find_maxima
from pmmstan.likelihood.exact.integrability import SymbolicExistenceChecks
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.likelihood.exact.objective import SymbolicObjective
from pmmstan.likelihood.exact.prior import SymbolicMatching, SymbolicPrior
from pmmstan.likelihood.exact.program import build_exact_program
from pmmstan.likelihood.exact.responses import SampleResponses, SlopeResponses
from pmmstan.likelihood.overdispersion import detect_overdispersion
from pmmstan.likelihood.symbol_values import ObservationTable, add_statistics, collect_table_values
from pmmstan.priors import weights
from pmmstan.priors.prior import INTEGRATION_ORIGIN, TARGET_AT_MLE
from pmmstan.priors.selection import TILT_DESCRIPTION
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import is_elementary
from pmmstan.symbolic.numpy_values import ColumnValues, evaluate, evaluate_all

_MIN_TILT_SLOPE = 1e-5  # a smaller one is only the error of finite differences
_MIN_RELATIVE_ERROR = 1e-7  # a mean's standard error / the response's sd. With less, the mean is constant


def build_exact_model(spec: Spec, data: ModelFrame) -> BoundModel:
    """Run the stages in order. Several add the values of constants to the likelihood's `values`."""
    derivation = derive_parametric(spec)
    geometry, family = derivation.geometry, derivation.family.adopt_fixed_values(spec.family)
    space, table, identity = (
        build_parameter_space(geometry.space.parameters),
        ObservationTable.from_data(data, family),
        np.eye(len(geometry.space)),
    )
    values = add_statistics(derivation, collect_table_values(spec, family, table))
    likelihood = SymbolicLikelihood(
        space=replace(space, names=data.columns or space.names),
        basis=identity,
        inverse_basis=identity,
        derivation=derivation,
        values=values,
        table=table,
    )
    objective = SymbolicObjective(geometry.space, values, geometry.log_likelihood, table)
    maxima = find_maxima(spec, family, likelihood, objective)
    estimate = build_estimate(spec, likelihood, maxima[0])
    mle = None if estimate.point is None else likelihood.to_parameters(estimate.point)
    existence = SymbolicExistenceChecks(spec, derivation, objective.stabilize_at(maxima[0]), mle, maxima)
    existence.validate_interval_posterior()
    prior = SymbolicPrior(likelihood=likelihood, existence=existence, for_intervals=False)
    interval_prior = replace(prior, for_intervals=True)
    condition = family.parse_expression(family.metadata.third_moment_condition or "1")
    has_third_moments = (
        evaluate(condition, likelihood.get_values(interval_prior.center_parameters if mle is None else mle)) > 0
    )
    matching = SymbolicMatching(
        prior_name=spec.prior,
        estimate=estimate,
        prior=prior,
        fallback_prior=interval_prior,
        is_bias_known=geometry.covariate_log_density == 0 and bool(has_third_moments),
    )
    context = ExactContext(spec, data, family, likelihood, existence, matching)
    if spec.covariate_distributions and not geometry.has_exact_average:
        _, covariates, row_weights = context.averaged_rows
        values |= {to_column(symbol, "point_"): ColumnValues(entries) for symbol, entries in covariates.items()}
        values |= add_statistics(derivation, values | {POINT_WEIGHT: ColumnValues(row_weights)})
    aggregate = _build_aggregate_target(context) if geometry.aggregate_targets else None
    aggregate, solution = _set_prior_constants(context, aggregate)
    base_name = "Jeffreys' prior (the base prior)" if spec.base_prior is None else "the base prior"
    return BoundModel(
        spec=spec,
        data=data,
        family=family,
        matching=matching,
        program=build_exact_program(context),
        interval_density=PosteriorDensity(interval_prior),
        responses=SlopeResponses(context, data) if isinstance(data, Design) else SampleResponses(context, data),
        existence=existence,
        build_rows=lambda newdata: build_covariate_estimand(context, *context.read_covariates(newdata)),
        has_rows=geometry.row_target is not None,
        has_dispersion=len(geometry.space) > 1,
        aggregate_target=aggregate,
        solution=solution,
        draws_prior=base_name if derivation.prior.row_weight else f"the {spec.prior!r} prior",
        diagnostics=[*_find_several_modes(existence), *_test_overdispersion(context)],
        coefficient_names=data.columns,
    )


def _build_aggregate_target(context: ExactContext) -> MatchedEstimand:
    """Return the aggregate target, or raise `ModelError` if it does not exist or is constant."""
    spec, matching, targets = context.spec, context.matching, context.geometry.aggregate_targets
    rows = RowMetadata.from_index(pd.Index(context.data.response_columns) if len(targets) > 1 else pd.RangeIndex(1))
    mixture = None
    if context.geometry.covariate_log_density != 0:
        # A new covariate is itself informative, so each of its values has its own posterior.
        points, covariates, row_weights = context.averaged_rows
        mixture = build_covariate_estimand(context, points, covariates), row_weights
    aggregate = MatchedEstimand(
        AggregateEstimand(rows=rows, range=targets[0].range, context=context), matching, True, mixture
    )
    if not (np.isfinite(aggregate.derivatives.value).all() or is_elementary(targets[0].value) or targets[0].conditions):
        location = format_point(
            context.geometry.space.symbols, context.likelihood.get_values(matching.central_parameters)
        )
        raise ModelError(
            f"This distribution has no mean at {location}: the integral for it diverges, or converges too slowly. "
            "Give a target that exists, such as an expression in the parameters, or a formula as Family(mean=)."
        )
    if spec.has_matching_prior and spec.target.kind == "mean" and matching.estimate.parameters is not None:
        errors = np.sqrt(matching.central_point.expansion.compute_variance(aggregate.derivatives))
        if (errors < _MIN_RELATIVE_ERROR * (np.std(context.likelihood.table.columns[:, 0]) or 1.0)).any():
            cause = (
                "the covariate's distribution is symmetric about 0, or similar"
                if spec.is_averaged
                else "it is constant"
            )
            raise build_no_prior_error(spec, f"the mean does not depend on the parameters ({cause})")
    return aggregate


def _set_prior_constants(
    context: ExactContext, aggregate: MatchedEstimand | None
) -> tuple[MatchedEstimand | None, str]:
    """Set the constants of the prior. Return `aggregate`, marked if it has no tilt, and the solution as text."""
    prior, existence, values, matching = (
        context.derivation.prior,
        context.existence,
        context.likelihood.values,
        context.matching,
    )
    values[weights.TARGET_POWER] = power = existence.choose_power() if prior.candidate_powers else prior.base_power
    values[INTEGRATION_ORIGIN] = float(existence.mode.point[0])
    if aggregate is None or prior.base is None:
        return aggregate, prior.solution
    target, mode, point, slope = (
        context.geometry.aggregate_targets[0],
        matching.prior.center_parameters,
        matching.tilt_point,
        0.0,
    )
    if not np.isfinite(aggregate.derivatives.value[0]):  # the plug-in is infinite, and the prior is zero there
        point = matching.prior.add_gradient(context.likelihood.expand_at(mode))
    derivatives = aggregate.estimand.compute_derivatives(point)
    values[TARGET_AT_MLE], variance = float(derivatives.value[0]), point.expansion.compute_variance(derivatives)
    if prior.weight is None:
        return aggregate, prior.solution
    if prior.weight.is_tilt:
        slope = float(compute_tilt_slopes(context.spec.prior, point, derivatives, target.range, power)[0])
        if np.isnan(slope):
            estimand = AggregateEstimand(rows=aggregate.rows, range=target.range, context=context, is_unmatched=True)
            aggregate, slope = replace(aggregate, estimand=estimand), 0.0
        values[weights.TILT_SLOPE] = slope
    is_tilted = abs(slope) > _MIN_TILT_SLOPE * (1 if target.is_positive else 1 / np.sqrt(variance[0]))
    is_limited = (
        existence.needs_weight_bound or not prior.candidate_powers or (is_tilted and target.range is Range.POSITIVE)
    )
    constants = weights.compute_bound_constants(
        prior.weight, context.likelihood.get_values(mode), is_limited, target.range, variance
    )
    values |= {symbol: float(np.ravel(value)[0]) for symbol, value in constants.items()}
    if not prior.candidate_powers:
        return aggregate, prior.solution
    base_name = "Jeffreys' prior" + (f" divided by the target to the power {power:g}" if power else "")
    return aggregate, base_name + f", with {TILT_DESCRIPTION}" * bool(
        is_tilted
    ) + ", bounded so that the mean is finite" * existence.needs_weight_bound


def _find_several_modes(existence: SymbolicExistenceChecks) -> list[Diagnostic]:
    if not existence.other_modes:
        return []
    space, modes = existence.full_objective.space, (existence.interval_mode, existence.other_modes[0])
    first, second = (format_point(space.symbols, space.bind_parameters(space.constrain(mode.point))) for mode in modes)
    detail = f"at {first} and at {second}" + ", and the draws may miss some" * (len(space) > 1)
    return [Diagnostic(StatusCode.SEVERAL_MODES, detail=detail)]


def _test_overdispersion(context: ExactContext) -> list[Diagnostic]:
    family, table = context.family, context.likelihood.table
    if family.metadata.overdispersed_alternative is None or context.matching.estimate.parameters is None:
        return []
    (y, *covariates), is_bounded = table.columns.T, bool(family.support_bounds[1].is_finite)
    values = context.likelihood.get_values(context.matching.central_parameters)
    values |= dict(zip(family.covariate_symbols, covariates, strict=True))
    expressions = [family.parse_expression(str(family.mean)), family.support_bounds[1] if is_bounded else sp.S.One]
    mean, upper_bounds = (np.broadcast_to(array, len(y)) for array in evaluate_all(expressions, values))
    frequency_weights = context.data.freq_weights if isinstance(context.data, Design) else table.weights
    trials = upper_bounds * table.weights / frequency_weights
    return detect_overdispersion(
        family,
        y / upper_bounds,
        mean / upper_bounds,
        trials,
        frequency_weights,
        is_bounded,
        1 / frequency_weights.sum(),
    )
