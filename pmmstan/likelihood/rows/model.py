"""The stages that bind a model with linear predictors to its data."""

from dataclasses import replace
from typing import Any

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.diagnostics import Diagnostic
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.model import BoundModel
from pmmstan.data.design import Design
from pmmstan.derivation.functionals import get_target_arguments
from pmmstan.derive import derive_regression
from pmmstan.families.links import get_per_trial_family
from pmmstan.likelihood.rows.aggregate import build_aggregate_estimand
from pmmstan.likelihood.rows.censored_estimate import estimate_censored
from pmmstan.likelihood.rows.context import RowContext, RowMatching
from pmmstan.likelihood.rows.data_checks import find_data_diagnostics, validate_row_count
from pmmstan.likelihood.rows.estimands import build_family_estimand
from pmmstan.likelihood.rows.estimate import RowEstimate, estimate_uncensored
from pmmstan.likelihood.rows.existence import RowExistence
from pmmstan.likelihood.rows.level_estimand import build_level_estimand
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.prior import build_priors
from pmmstan.likelihood.rows.program import build_row_program, can_use_surrogate
from pmmstan.likelihood.rows.responses import RowResponses
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.sums import build_model_and_layout
from pmmstan.likelihood.symbol_values import collect_known_values, estimate_response_scale
from pmmstan.priors.regression import COEFFICIENT_COUNT
from pmmstan.spec import Spec
from pmmstan.symbolic.numpy_values import evaluate


def build_row_model(spec: Spec, design: Design, dispersion: float | None = None) -> BoundModel:
    """Run the stages in order. `dispersion` replaces Pearson's estimate for a quasi-likelihood."""
    derivation = derive_regression(spec)
    symbolic, geometry = derivation.prior, derivation.geometry
    constants = collect_known_values(spec) | {COEFFICIENT_COUNT: float(design.X.shape[1])}
    constants |= estimate_response_scale(get_per_trial_family(spec.family), design.y, constants)
    likelihood = RowLikelihood.from_design(spec, *build_model_and_layout(spec, geometry, design, constants), design)
    spare_row_count = validate_row_count(likelihood, symbolic.base) - likelihood.dimension
    if spec.censoring:
        estimate = estimate_censored(likelihood, spare_row_count, symbolic.needs_regularization)
    else:
        estimate = estimate_uncensored(likelihood)
    if dispersion is not None:
        estimate = replace(estimate, likelihood=replace(estimate.likelihood, dispersion=dispersion))
    prior, interval_prior = build_priors(estimate, symbolic, can_use_surrogate(estimate, symbolic.glm))
    matching = RowMatching(
        prior_name=spec.prior,
        estimate=estimate,
        prior=prior,
        fallback_prior=interval_prior if geometry and geometry.glm else prior,
        is_bias_known=_has_third_moments(estimate),
        has_exact_prior=symbolic.is_exact,
    )
    context = RowContext(spec, derivation, constants, matching, interval_prior)
    return _assemble_model(context, find_data_diagnostics(context))


def _has_third_moments(estimate: RowEstimate) -> bool:
    likelihood, point = estimate.likelihood, estimate.initial_point if estimate.point is None else estimate.point
    if (
        not isinstance(model := likelihood.model, FamilyRows)
        or (condition := model.family.metadata.third_moment_condition) is None
    ):
        return True
    return bool((evaluate(model.family.parse_expression(condition), likelihood.get_symbol_values(point)) > 0).all())


def _assemble_model(context: RowContext, diagnostics: list[Diagnostic]) -> BoundModel:
    """Add everything that depends on the target."""
    spec, likelihood, matching = context.spec, context.likelihood, context.matching
    symbolic, geometry, names = context.derivation.prior, context.derivation.geometry, likelihood.space.names
    estimand = build_aggregate_estimand(context)
    aggregate_target = None if estimand is None else MatchedEstimand(estimand, matching, is_aggregate=True)

    def build_rows(newdata: Any) -> MatchedEstimand:
        build_estimand = build_family_estimand if geometry else build_level_estimand
        return MatchedEstimand(build_estimand(context, likelihood.design.build_rows(newdata)), matching)

    def rebind_target(other: Spec) -> BoundModel:
        constants = {**context.constants, **get_target_arguments(other.target)}
        return _assemble_model(replace(context, spec=other, constants=constants), diagnostics)

    is_reweighted = spec.each_row and symbolic.row_weight
    dispersion_name = "dispersion" + " (Pearson's)" * ("dispersion" in names)
    return BoundModel(
        spec=spec,
        data=likelihood.design,
        family=context.family,
        matching=matching,
        program=build_row_program(context, aggregate_target),
        interval_density=PosteriorDensity(context.interval_prior),
        responses=RowResponses(context),
        existence=RowExistence(context, aggregate_target),
        build_rows=build_rows,
        has_rows=spec.has_rows,
        has_dispersion=bool(
            geometry and (likelihood.model.predictor_count > 1 or context.family.metadata.is_quasi_likelihood)
        ),
        aggregate_target=aggregate_target,
        solution=symbolic.solution,
        draws_prior=f"{symbolic.base_name} (the base prior)" if is_reweighted else f"the {spec.prior!r} prior",
        diagnostics=diagnostics,
        coefficient_names=[name for index, name in enumerate(names) if index not in likelihood.space.linked_parameters],
        fixed_estimates={dispersion_name: likelihood.dispersion} if context.family.metadata.is_quasi_likelihood else {},
        posterior_key=(symbolic.base, symbolic.interval_prior, bool(geometry and geometry.glm))
        if spec.each_row
        else None,
        rebind_target=rebind_target if spec.each_row else None,
    )
