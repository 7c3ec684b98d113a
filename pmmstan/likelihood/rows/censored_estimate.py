"""The estimate from censored or truncated data, and the sech priors for parameters that they do not determine."""

from dataclasses import replace

import numpy as np
import sympy as sp

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.data.table import format_row_labels
from pmmstan.errors import PosteriorError
from pmmstan.families.distributions import get_transform_sign
from pmmstan.likelihood.checks import validate_survival
from pmmstan.likelihood.rows.censored_priors import PseudoEventFactor, TruncationFactor, build_truncation_factors
from pmmstan.likelihood.rows.estimate import (
    RowEstimate,
    estimate_from_regularized_mode,
    find_regularized_mode,
    validate_bounded_likelihood,
)
from pmmstan.likelihood.rows.initial_point import find_initial_point
from pmmstan.likelihood.rows.layout import compute_orthonormal_span
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.placeholders import remove_placeholder_bounds
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.sech_prior import SechPrior, build_regularizing_prior, compute_full_powers
from pmmstan.likelihood.rows.separation import (
    build_separation,
    compute_null_space,
    compute_separation_signs,
    find_separable_rows,
    find_separating_terms,
)
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.nodes import constrain_value, unconstrain_value
from pmmstan.symbolic.numpy_values import evaluate

_SLOPE_POWER = 0.25  # sech power for each slope of a truncated model: enough to make the ridge integrable
_STRONG_POWER_FACTOR = 4.0  # multiplies the sech power of an unidentified scale: a factor of 3, with no funnel
_WIDE_IMPUTATION_STEP = 2.0  # on a log or logit scale: imputed values this far apart have a standard deviation of 1
_MIN_TRUNCATION_LOSS = (
    0.01  # truncated fraction below which the sech powers tend to 0, so a distant bound has no effect
)


def estimate_censored(likelihood: RowLikelihood, spare_row_count: int, needs_regularization: bool) -> RowEstimate:
    """Without a sech prior, a posterior needs one row with two bounds for each parameter, plus `spare_row_count`."""
    if isinstance(model := likelihood.model, FamilyRows) and not model.family.metadata.is_built_in:
        validate_survival(
            model.family, likelihood.get_symbol_values(_fit_imputed_model(likelihood, is_wide=True)[1]), likelihood.y
        )
    estimate = _estimate_with_separation(likelihood, spare_row_count, needs_regularization)
    if (
        unbounded_likelihood := remove_placeholder_bounds(
            likelihood, estimate.initial_point if estimate.point is None else estimate.point
        )
    ) is not None:
        estimate = _estimate_with_separation(unbounded_likelihood, spare_row_count, needs_regularization)
    return replace(estimate, factors=(*estimate.factors, *build_truncation_factors(estimate.likelihood)))


def _estimate_with_separation(
    likelihood: RowLikelihood, spare_row_count: int, needs_regularization: bool
) -> RowEstimate:
    signs, direction = _find_separated_rows(likelihood)
    if not signs.any():
        return _estimate_unseparated(likelihood, spare_row_count, needs_regularization)
    unseparated = likelihood.select_rows(signs == 0).restrict_to_span()
    unseparated_estimate = (
        _estimate_unseparated(unseparated, spare_row_count, needs_regularization)
        if (signs == 0).any() and unseparated.column_count
        else None
    )
    return _build_separated_estimate(likelihood, signs, direction, unseparated_estimate)


def _estimate_unseparated(likelihood: RowLikelihood, spare_row_count: int, needs_regularization: bool) -> RowEstimate:
    """Return the estimate under the weakest sech prior that gives a finite posterior mode."""
    censoring = likelihood.censoring
    assert censoring is not None
    bounded_count, last_error = likelihood.frequency_weights[censoring.is_bounded].sum(), None
    # Where few exact values can be fitted exactly, each gives the likelihood one more power of the precision.
    strengths = [0.0] * bool(bounded_count >= likelihood.dimension + spare_row_count) + [1.0] * (
        likelihood.informative_count > likelihood.dimension
    )
    strengths += [_STRONG_POWER_FACTOR, _STRONG_POWER_FACTOR + min(bounded_count, likelihood.dimension)]
    for strength in strengths:
        try:
            imputed_prior, start = _fit_imputed_model(likelihood, is_wide=strength > 0)
            powers = compute_full_powers(likelihood)
            min_powers = powers * np.append(strength > 0, np.full(len(powers) - 1, strength))
            if censoring.is_truncated:
                truncation_loss = -TruncationFactor.from_likelihood(
                    likelihood
                ).truncation_likelihood.compute_log_likelihood(start[None])[0]
                # A slope's range grows along the ridge, so its power exceeds an intercept's or a constant's.
                slope_counts = np.array([len(block.indices) - 1 for block in likelihood.blocks])
                intercept_powers = likelihood.spec.truncation_prior.anchor_power * (powers - slope_counts)
                attenuation = min(1.0, truncation_loss / _MIN_TRUNCATION_LOSS)
                min_powers = np.maximum(min_powers, attenuation * (intercept_powers + _SLOPE_POWER * slope_counts))
            search_prior = imputed_prior.raise_powers(min_powers)
            mode = likelihood.maximize(start, search_prior)
            validate_bounded_likelihood(likelihood, mode)
        except PosteriorError as error:
            last_error = error
            continue
        sech_prior = (
            search_prior
            if needs_regularization
            else replace(imputed_prior, hyperparameters=imputed_prior.hyperparameters * [0, 1, 1]).raise_powers(
                min_powers
            )
        )
        can_diverge = bool(strength or (needs_regularization and imputed_prior.hyperparameters[:, 0].any()))
        return replace(
            estimate_from_regularized_mode(likelihood, search_prior, mode),
            sech_prior=sech_prior,
            is_weakly_identified=strength > 0,
            can_diverge=can_diverge,
        )
    raise last_error or AssertionError


def _fit_imputed_model(likelihood: RowLikelihood, is_wide: bool) -> tuple[SechPrior, Array]:
    """Return the sech prior and mode with two imputed values for each censored row. Both are scale equivariant."""
    censoring, model, symbol = likelihood.censoring, likelihood.model, sp.Symbol("free", real=True)
    assert censoring is not None and isinstance(model, FamilyRows)
    lower, upper = (bound.subs(likelihood.spec.family.constants) for bound in model.family.support_bounds)
    lower -= int(model.family.discrete)
    unconstrained = evaluate(
        unconstrain_value(symbol, lower, upper), {symbol: censoring.y + 0.5 * model.family.discrete}
    )
    weights = likelihood.frequency_weights * np.isfinite(unconstrained)
    mean = np.average(np.nan_to_num(unconstrained, neginf=0, posinf=0), weights=weights + 1e-300)
    deviation = np.sqrt(np.average(np.where(weights > 0, unconstrained - mean, 0) ** 2, weights=weights + 1e-300))
    deviation = deviation if np.ptp(censoring.y) else 0.0
    deviation = (
        (max(deviation, _WIDE_IMPUTATION_STEP * is_wide) or 1.0)
        if lower.is_finite or upper.is_finite
        else (deviation or abs(mean) or 1.0)
    )
    censored_indices = np.flatnonzero(~censoring.kind_masks["exact"])
    step = (
        deviation * get_transform_sign(lower, upper) * np.where(censoring.kind_masks["below"], -1, 1)[censored_indices]
    )
    shifted = evaluate(constrain_value(symbol, lower, upper)[0], {symbol: unconstrained[censored_indices] + step})
    is_interval, imputed = (
        censoring.kind_masks["between"][censored_indices],
        np.array([censoring.y[censored_indices], shifted]),
    )
    intervals = censoring[censored_indices[is_interval]]
    imputed[:, is_interval] = intervals.y + np.outer(
        [-0.5, 0.5], np.minimum(intervals.y - intervals.low, intervals.high - intervals.y)
    )
    if model.family.discrete:
        imputed = np.maximum(np.ceil(imputed - 0.5), float(lower + 1))
    uncensored = replace(likelihood, censoring=None).select_rows(
        np.append(np.arange(len(censoring.y)), censored_indices)
    )
    uncensored.y[censored_indices], uncensored.y[len(censoring.y) :] = imputed
    uncensored.frequency_weights[censored_indices] = uncensored.frequency_weights[len(censoring.y) :] = (
        likelihood.frequency_weights[censored_indices] / 2
    )
    sech_prior, mode = find_regularized_mode(uncensored, find_initial_point(uncensored))
    validate_bounded_likelihood(uncensored, mode)
    hyperparameters = (
        sech_prior.hyperparameters
        if sech_prior.hyperparameters[:, 0].any()
        else build_regularizing_prior(uncensored, mode.point).hyperparameters * [0, 1, 1]
    )
    return SechPrior(likelihood, hyperparameters), mode.point


def _find_separated_rows(likelihood: RowLikelihood) -> tuple[Array, Array]:
    """Return the sign with which each row's main predictor diverges (0 if finite), and a separating direction."""
    censoring, model, row_count = likelihood.censoring, likelihood.model, len(likelihood.y)
    assert censoring is not None and isinstance(model, FamilyRows)
    columns, is_one_sided = (
        likelihood.columns + np.zeros((row_count, 1)),
        censoring.kind_masks["above"] | censoring.kind_masks["below"],
    )
    null_space = compute_null_space(columns[censoring.is_bounded], likelihood.frequency_weights[censoring.is_bounded])
    if (
        null_space.size
        and (
            unidentified := compute_null_space(
                columns[~censoring.is_uninformative], likelihood.frequency_weights[~censoring.is_uninformative]
            )
        ).size
    ):
        rows = format_row_labels(likelihood.design.index, compute_separation_signs(likelihood, unidentified[:, 0]) != 0)
        raise PosteriorError(f"A level has no data but {rows}, censored before anything could be seen. Drop them.")
    if not (null_space.size and is_one_sided.any()):
        return np.zeros(row_count), np.zeros(likelihood.column_count)
    # A larger predictor means larger values, unless it is a rate.
    scores = likelihood.compute_terms(_fit_imputed_model(likelihood, is_wide=True)[1], 1)[0]
    sides = censoring.kind_masks["above"] * 1.0 - censoring.kind_masks["below"]
    # The scores underflow to 0 for a location whose fixed scale is small relative to the bounds.
    signs = sides * (np.sign(np.nansum(scores * sides)) or 1.0)
    is_separated, direction = find_separable_rows(signs[:, None] * columns @ null_space)
    return signs * is_separated, null_space @ direction


def _validate_scale_coefficients(likelihood: RowLikelihood, unseparated: RowLikelihood, location_text: str) -> None:
    """Raise PosteriorError unless the `unseparated` rows identify every coefficient of each scale parameter."""
    for k, (name, block) in enumerate(zip(likelihood.space.formulas, likelihood.blocks, strict=True)):
        is_scale = name and not (block.is_constant or likelihood.model.is_logit[k])
        if is_scale and len(unseparated.blocks[k].indices) < len(block.indices):
            raise PosteriorError(
                f"There is no exact observation{location_text}, so nothing measures their own {name}. "
                f"Take that term out of the formula for {name}, or drop those rows."
            )


def _build_separated_estimate(
    likelihood: RowLikelihood, signs: Array, direction: Array, unseparated: RowEstimate | None
) -> RowEstimate:
    """Return the estimate under separation. `unseparated` is the fit to the rows whose `signs` are 0."""
    columns, is_separated = likelihood.columns + 0 * signs[:, None], signs != 0
    terms = find_separating_terms(likelihood, direction) if is_separated.sum() < len(is_separated) else ["Intercept"]
    location_text = "" if terms == ["Intercept"] else f" for some values of {', '.join(terms)}"
    if unseparated:
        _validate_scale_coefficients(likelihood, unseparated.likelihood, location_text)
    projected = columns[is_separated] @ compute_null_space(
        columns[~is_separated], likelihood.frequency_weights[~is_separated]
    )
    event_weights = np.zeros(len(signs))
    event_weights[is_separated] = likelihood.frequency_weights[is_separated] * np.square(
        projected @ compute_orthonormal_span(projected, likelihood.frequency_weights[is_separated])
    ).sum(1)
    sech_prior, start = _fit_imputed_model(likelihood, is_wide=unseparated is None or unseparated.is_weakly_identified)
    if unseparated is None or unseparated.sech_prior is None:
        sech_prior = sech_prior.raise_powers(
            _STRONG_POWER_FACTOR * compute_full_powers(likelihood) * (np.arange(likelihood.model.predictor_count) > 0)
        )
    else:
        sech_prior = replace(sech_prior, hyperparameters=unseparated.sech_prior.hyperparameters)
    explanation = "the data give one end of the interval, and the prior the mean"
    if unseparated is None and likelihood.model.predictor_count > 1:
        explanation = "the prior sets the mean and the spread, and only with the spread fixed do the data give one end"
    return RowEstimate(
        likelihood=likelihood,
        initial_point=start,
        reason=Diagnostic(StatusCode.NO_MLE, detail=f"no exact observation{location_text}, so {explanation}"),
        separation=build_separation(
            likelihood, signs, *((unseparated.likelihood, unseparated.point) if unseparated else (None, None))
        ),
        sech_prior=sech_prior,
        factors=(PseudoEventFactor.from_likelihood(likelihood, event_weights),),
        is_weakly_identified=unseparated is None or unseparated.is_weakly_identified,
        can_diverge=True,
        unseparated_estimate=unseparated,
    )
