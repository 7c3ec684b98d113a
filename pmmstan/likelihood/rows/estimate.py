"""The maximum-likelihood estimate of a model with linear predictors, or its limit if it does not exist."""

from dataclasses import dataclass, replace

import numpy as np

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.estimate import Estimate
from pmmstan.derivation.rows import GlmTerms
from pmmstan.errors import DataError, PosteriorError, format_names
from pmmstan.families.links import LINKS
from pmmstan.likelihood.estimator import estimate_from_mode
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.initial_point import find_initial_point
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.quasi_checks import validate_negative_responses, validate_quasi_optimum
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.sech_prior import SechPrior, build_regularizing_prior
from pmmstan.likelihood.rows.separation import (
    Separation,
    build_separation,
    compute_separation_signs,
    find_separating_terms,
)
from pmmstan.likelihood.term_prior import PriorTerm
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives, Optimum, maximize
from pmmstan.symbolic.numpy_values import evaluate, evaluate_all

_MIN_RELATIVE_STANDARD_ERROR = 1e-13  # of a predictor. A smaller standard error means an exact fit
_MAX_LOG_LIKELIHOOD_GAIN = 15.0  # more than a sech prior can cost, so a larger gain means a scale that tends to 0


@dataclass(frozen=True, eq=False, kw_only=True)
class RowEstimate(Estimate):
    """The estimate, and the terms of the prior that the data make necessary."""

    likelihood: RowLikelihood  # divided by Pearson's dispersion, if it is a quasi-likelihood
    initial_point: Array  # of the search for a posterior mode
    separation: Separation | None = None
    sech_prior: SechPrior | None = None
    can_diverge: bool = False  # whether a predictor can diverge, so that an MLE may be next to a bound
    factors: tuple[PriorTerm, ...] = ()  # for censoring and truncation
    is_weakly_identified: bool = False  # whether so few rows have two bounds that every predictor has a sech prior
    unseparated_estimate: RowEstimate | None = None  # from the censored rows that are not separated

    def compute_limits(self) -> Array | float:
        if self.separation is None:
            return super().compute_limits()
        space, limits = self.likelihood.space, self.separation.compute_limits(np.eye(self.likelihood.column_count))
        limits = np.pad(limits, (0, len(space.names) - len(limits)))
        return space.to_parameters(space.to_coefficients(self.separation.unseparated_point.parameters) + limits)


def estimate_uncensored(likelihood: RowLikelihood) -> RowEstimate:
    validate_negative_responses(likelihood)
    initial_point, model = find_initial_point(likelihood), likelihood.model
    if not isinstance(model, FamilyRows) or (glm := model.geometry.glm) is None:
        sech_prior, mode = find_regularized_mode(likelihood, initial_point)
        validate_bounded_likelihood(likelihood, mode)
        return estimate_from_regularized_mode(likelihood, sech_prior, mode)
    if not likelihood.spec.family.metadata.is_quasi_likelihood:
        return _estimate_glm(likelihood, model, glm, initial_point)
    # The search's tolerances are in log likelihood, so that must have roughly the right scale first.
    likelihood = _scale_by_dispersion(likelihood, model, glm, initial_point)
    optimum = _maximize_coefficients(likelihood, model, glm, initial_point)
    validate_quasi_optimum(likelihood, optimum, _find_exact_rows(likelihood, model, glm, optimum.point))
    return _estimate_glm(_scale_by_dispersion(likelihood, model, glm, optimum.point), model, glm, initial_point)


def find_regularized_mode(likelihood: RowLikelihood, point: Array) -> tuple[SechPrior, Optimum]:
    """Return the sech prior and the posterior mode under it, searching from `point`."""
    # The second iteration centres the sech prior at a mode, so that it hardly depends on the initial point.
    for _ in range(1 if isinstance(likelihood.model, CategoricalRows) else 2):
        sech_prior = build_regularizing_prior(likelihood, point)
        mode = likelihood.maximize(point, sech_prior, likelihood.compute_threshold_log_jacobian)
        if not (mode.is_attained and sech_prior.hyperparameters[:, 0].any()):
            break
        point = mode.point
    return sech_prior, mode


def validate_bounded_likelihood(likelihood: RowLikelihood, mode: Optimum) -> None:
    """Raise PosteriorError unless `mode` is attained with standard errors above rounding error."""
    main = likelihood.blocks[0]
    magnitude = np.abs(main.evaluate_at(mode.point)).max() + (not likelihood.model.has_units[0])
    if not (
        mode.is_attained
        and np.linalg.norm(main.X @ mode.covariance_factor[main.indices], axis=1).max()
        > _MIN_RELATIVE_STANDARD_ERROR * magnitude
    ):
        raise PosteriorError(
            "The likelihood has no bound, so there is no posterior. That happens where the model can fit some rows "
            "exactly, so that their scale is 0. Merge small levels, use fewer terms, or check the response."
        )


def estimate_from_regularized_mode(likelihood: RowLikelihood, sech_prior: SechPrior, mode: Optimum) -> RowEstimate:
    """Return the MLE or its limit, given the posterior mode under `sech_prior`."""
    estimate = estimate_from_mode(
        likelihood, sech_prior, mode, _MAX_LOG_LIKELIHOOD_GAIN if likelihood.censoring else np.inf
    )
    if (levels := likelihood.design.levels) is not None:
        if estimate.point is not None:  # the log likelihood is concave, so the flat prior then gives a proper posterior
            sech_prior = replace(sech_prior, hyperparameters=sech_prior.hyperparameters * [0, 1, 1])
        elif len(unused := levels.delete(np.unique(likelihood.design.y).astype(int))):
            estimate = replace(
                estimate, reason=Diagnostic(StatusCode.NO_MLE, detail=f"no row has the level {format_names(unused)}")
            )
    can_diverge = bool(sech_prior.hyperparameters[:, 0].any())
    return RowEstimate(
        **vars(estimate),
        likelihood=likelihood,
        initial_point=mode.point,
        sech_prior=sech_prior,
        can_diverge=can_diverge,
    )


def _scale_by_dispersion(likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, point: Array) -> RowLikelihood:
    """Return the quasi-likelihood divided by Pearson's dispersion at `point`."""
    degrees_of_freedom = likelihood.design.freq_weights.sum() - likelihood.column_count
    if not degrees_of_freedom > 0:
        raise DataError(
            f"Pearson's dispersion needs more rows than the {likelihood.column_count} coefficients. Use fewer terms."
        )
    squared_residuals = evaluate(model.geometry.scores[0] ** 2 / glm.information, likelihood.get_symbol_values(point))
    return replace(
        likelihood,
        dispersion=float(likelihood.frequency_weights @ np.nan_to_num(squared_residuals) / degrees_of_freedom) or 1.0,
    )


def _maximize_coefficients(
    likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, initial_point: Array
) -> Optimum:
    """Maximise over the coefficients, with any dispersion fixed at its value in `initial_point`."""
    columns, weights, column_count = likelihood.columns, likelihood.weights, likelihood.column_count
    terms = [glm.log_density_in_eta, model.geometry.scores[0], model.geometry.second_derivatives[0]]

    def evaluate_objective(coefficients: Array) -> Derivatives:
        log_density, score, second_derivative = evaluate_all(
            terms, likelihood.get_symbol_values(np.append(coefficients, initial_point[column_count:]))
        )
        return (
            float(weights @ log_density),
            columns.T @ (weights * score),
            columns.T @ (columns * (weights * second_derivative)[:, None]),
        )

    return maximize(evaluate_objective, initial_point[:column_count])


def _estimate_glm(likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, initial_point: Array) -> RowEstimate:
    """Estimate the coefficients first, with any dispersion fixed, since they depend on it little or not at all."""
    spec, column_count, undefined = (
        likelihood.spec,
        likelihood.column_count,
        RowEstimate(likelihood=likelihood, initial_point=initial_point),
    )
    limit = spec.regression.poisson_limit if glm.dispersion else None
    fixed_dispersion = np.log([limit]) if limit else initial_point[column_count:]
    optimum = _maximize_coefficients(likelihood, model, glm, np.append(initial_point[:column_count], fixed_dispersion))
    point, is_attained = np.append(optimum.point, fixed_dispersion), optimum.is_attained
    if not is_attained and (spec.family.discrete or spec.family.metadata.is_quasi_likelihood):
        if len(likelihood.y) < len(likelihood.design.y):  # the separated rows have already been removed
            return undefined
        terms = ", ".join(find_separating_terms(likelihood, optimum.step))
        reason = Diagnostic(StatusCode.NO_MLE, detail=f"separated by {terms}")
        return replace(undefined, reason=reason, separation=_fit_separation(likelihood, model, glm, optimum.step))
    if limit:
        return _estimate_negative_binomial(likelihood, point)
    if glm.dispersion is not None:
        _validate_residuals(likelihood, model, glm, point)
        joint = likelihood.maximize(point)
        point, is_attained = joint.point, joint.is_attained
    return (
        replace(undefined, initial_point=point, point=point, parameters=likelihood.to_parameters(point))
        if is_attained
        else undefined
    )


def _fit_separation(likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, direction: Array) -> Separation:
    """Find all separated rows, starting from the divergent `direction`, and fit the others."""
    signs = compute_separation_signs(likelihood, direction)
    while (unseparated := likelihood.select_rows(signs == 0).restrict_to_span()).column_count:
        initial_point = find_initial_point(unseparated)
        if (point := _estimate_glm(unseparated, model, glm, initial_point).point) is not None:
            return build_separation(likelihood, signs, unseparated, point)
        # Rows very near the separating hyperplane appear to converge until they are fitted alone.
        new_signs = compute_separation_signs(
            unseparated, _maximize_coefficients(unseparated, model, glm, initial_point).step
        )
        if not new_signs.any():
            return build_separation(likelihood, signs, unseparated, None)
        signs[signs == 0] = new_signs
    return build_separation(likelihood, signs, None, None)


def _estimate_negative_binomial(likelihood: RowLikelihood, limit_point: Array) -> RowEstimate:
    """Estimate the size parameter. Without overdispersion the maximum is at `limit_point`, the Poisson limit."""
    y, mean = likelihood.y, np.exp(likelihood.blocks[0].evaluate_at(limit_point))
    point, parameters = limit_point, np.append(likelihood.to_parameters(limit_point)[:-1], np.inf)
    if likelihood.weights @ ((y - mean) ** 2 - y) > 0:
        joint = likelihood.maximize(np.append(limit_point[:-1], 0.0))
        if joint.is_attained:
            point, parameters = joint.point, likelihood.to_parameters(joint.point)
    initial_point = np.append(point[:-1], min(point[-1], np.log(10 + 10 * y.mean())))
    return RowEstimate(likelihood=likelihood, initial_point=initial_point, point=point, parameters=parameters)


def _find_exact_rows(likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, point: Array) -> Array:
    """Return which rows have a working residual of 0 at `point`, to within the accuracy of the optimiser."""
    values = likelihood.get_symbol_values(point)
    residuals = evaluate(model.geometry.scores[0] / glm.information, values)
    magnitude = np.abs(values[model.geometry.eta]).max() + LINKS[str(likelihood.spec.link)].is_exponential
    return ~(np.abs(residuals) > (1e-13 if glm.is_least_squares else 1e-7) * magnitude)


def _validate_residuals(likelihood: RowLikelihood, model: FamilyRows, glm: GlmTerms, point: Array) -> None:
    if _find_exact_rows(likelihood, model, glm, point).all():
        raise PosteriorError(
            f"The response lies exactly on the fitted curve, so the posterior of {likelihood.spec.dispersion_name} "
            "is improper. Fix it by keyword in pmmstan.families, or check the data."
        )
