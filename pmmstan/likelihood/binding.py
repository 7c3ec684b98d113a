"""Read the data for a model's specification, and select the likelihood that fits them."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.model import BoundModel
from pmmstan.data.censored_columns import convert_scipy_censored_data, has_censored_text
from pmmstan.data.design import Design, build_design
from pmmstan.data.model_frame import ModelFrame
from pmmstan.data.observations import Observations, build_observations, find_response
from pmmstan.data.rounding import undo_rounding
from pmmstan.data.row_selection import validate_weight_names
from pmmstan.derive import derive_parametric, derive_regression
from pmmstan.errors import DataError, ModelError
from pmmstan.families.links import get_per_trial_family
from pmmstan.formula.parser import parse_formula
from pmmstan.formula.quoting import quote_column_name
from pmmstan.likelihood.checks import get_support, validate_support
from pmmstan.likelihood.exact.model import build_exact_model
from pmmstan.likelihood.rows.model import build_row_model
from pmmstan.likelihood.support_advice import format_censored_advice, format_support_advice
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec, format_model_call


def bind_model(
    spec: Spec,
    data: Any,
    freq_weights: str | None = None,
    var_weights: str | None = None,
    dispersion: float | None = None,
) -> BoundModel:
    """Bind `spec` to `data`. `dispersion` replaces Pearson's estimate for a quasi-likelihood."""
    spec, data = detect_censoring(spec, data, freq_weights)
    if spec.link is None:
        if var_weights is not None:
            raise ModelError("var_weights needs a regression formula; write one such as 'y ~ 1'.")
        return build_exact_model(spec, _read_observations(spec, data, freq_weights))
    if var_weights is not None:
        _validate_var_weights(spec, var_weights)
    design = _read_design(spec, data, freq_weights, var_weights)
    if _has_exact_prior(spec, design):
        return build_exact_model(spec, design)
    if spec.base_prior is not None or (spec.solver == "ode" and spec.has_matching_prior):
        raise build_single_slope_error(spec, "base_prior" if spec.base_prior else "solver='ode'")
    return build_row_model(spec, design, dispersion)


def _has_exact_prior(spec: Spec, data: ModelFrame) -> bool:
    """Return whether the model is for a sample, or is the paper's regression on a single slope."""
    is_reweighted = data.weight_columns[1] is not None and spec.regression.weighted_dispersion
    return spec.link is None or (spec.is_single_slope and len(data.columns) == 1 and not is_reweighted)


def prepare_derivation(spec: Spec, data: ModelFrame) -> None:
    """Cache the derivation that `bind_model` uses for data like `data`, or raise if the prior does not exist."""
    (derive_parametric if _has_exact_prior(spec, data) else derive_regression)(spec)


def detect_censoring(spec: Spec, data: Any, freq_weights: str | None) -> tuple[Spec, Any]:
    """Return `spec` and `data`, with censoring added if values without a formula are marked as censored."""
    if (
        spec.formula
        or spec.censoring
        or len(spec.family.response_symbols) > 1
        or spec.family.covariates
        or _is_binary(spec)
    ):
        return spec, data
    frame, left_side = convert_scipy_censored_data(data, spec.family.discrete), "interval(low, high)"
    if frame is None:
        frame, (name,) = find_response(data, None, 1, validate_weight_names(freq_weights))
        if not has_censored_text(frame[name]):
            return spec, frame
        left_side = f"censored({quote_column_name(name)})"
    censoring_spec = parse_formula(f"{left_side} ~ 1").censoring
    assert censoring_spec is not None
    return spec.with_censoring(censoring_spec), frame


def _validate_var_weights(spec: Spec, column_name: str) -> None:
    metadata, family_name = spec.regression, spec.family.name
    if not (metadata.weighted_dispersion or metadata.total_distribution) or (
        metadata.total_distribution and not spec.is_glm
    ):
        raise ModelError(
            f"var_weights says that a row is an average, and an average does not follow this {family_name} model. "
            "Use freq_weights for repeated rows, or an offset for exposure."
        )
    if spec.dispersion_name and metadata.poisson_limit:
        raise ModelError(
            f"As in statsmodels, var_weights needs the {family_name} family's {spec.dispersion_name} fixed. "
            f"Fix it, or model the totals with offset(log({column_name}))."
        )
    if spec.dispersion_name and spec.prior == "mm" and spec.family.log_density_expression.has(sp.loggamma):
        raise ModelError(
            f"The 'mm' prior of the {family_name}'s {spec.dispersion_name} has no closed form under var_weights. "
            f"Fix the {spec.dispersion_name}."
        )


def build_single_slope_error(spec: Spec, option: str) -> ModelError:
    """Return the error for `option`, which needs the paper's single slope, where the data give a general regression."""
    assert spec.formula is not None
    equivalent_formula = f"{spec.formula.text.partition('~')[0]}~ {spec.formula.terms[0]}"
    return ModelError(
        f"With {spec.formula.text!r}, {option} is for the paper's model: one numeric term, and no variance weights. "
        f"If the term is a factor, {equivalent_formula!r} is the same model, and has the program of a regression."
    )


def _is_binary(spec: Spec) -> bool:
    return spec.family.discrete and spec.family.support_bounds == (0, 1)


def _read_design(spec: Spec, data: Any, freq_weights: str | None, var_weights: str | None) -> Design:
    """Return the design of a regression, after validating the response against the family's support."""
    family, formula = get_per_trial_family(spec.family), spec.formula
    if formula is None and spec.censoring is not None:
        formula = parse_formula(f"{spec.censoring.text} ~ 1")
    elif formula is None:
        sample = build_observations(
            data, response=None, response_dimension=1, covariates={}, is_binary=False, freq_weights=freq_weights
        )
        data, formula = sample.frame, parse_formula(f"{quote_column_name(sample.response_name)} ~ 1")
    design = build_design(
        formula,
        data,
        response=spec.response_kind,
        other_formulas=spec.formulas,
        freq_weights=freq_weights,
        var_weights=var_weights,
        is_legacy=spec.legacy_reading,
        support=get_support(family) if spec.censoring else None,
    )
    if design.levels is not None:
        return design
    if design.censoring is not None:
        is_exact, get_advice = (
            design.censoring.kind_masks["exact"],
            partial(format_censored_advice, family, design.y[design.censoring.kind_masks["exact"]]),
        )
        if is_exact.any():
            validate_support(family, design.y[is_exact], design.index[is_exact], design.response_name, get_advice)
        return design
    if family.metadata.is_quasi_likelihood:
        family = family.replace_attributes(discrete=False, log_density="0")  # accept any number within the bounds
    if family.discrete and var_weights is not None and design.trials is None and not spec.legacy_reading:
        design = replace(design, y=undo_rounding(design.y, design.var_weights))
    if (trials := spec.family.fixed_values.get("trials")) and design.trials is None:
        design = replace(design, y=design.y / trials, trials=np.full(len(design.y), trials))
    counts = design.y * design.var_weights * (1 if design.trials is None else design.trials)
    validate_support(
        family, design.y, design.index, design.response_name, partial(format_support_advice, spec, design), counts
    )
    _reject_binary_response(spec, design.y, design.response_name)
    return design


def _read_observations(spec: Spec, data: Any, freq_weights: str | None) -> Observations:
    """Return the observations of a model without a link, after validating them against the family's support."""
    family, formula = spec.family, spec.formula
    if formula is not None and (len(formula.response) > 1 or set(formula.terms) != set(formula.variables)):
        raise ModelError(f"With the {family.name} family, the formula {formula.text!r} may only name columns.")
    observations = build_observations(
        data,
        response=formula.response[0].strip("`") if formula else None,
        response_dimension=len(family.response_symbols),
        covariates=spec.covariate_columns,
        is_binary=_is_binary(spec),
        freq_weights=freq_weights,
        is_legacy=spec.legacy_reading,
    )
    response_name = observations.response_name
    _reject_binary_response(spec, observations.y, response_name)
    get_advice = partial(format_support_advice, spec, observations)
    validate_support(
        family, observations.y, observations.index, response_name, get_advice, covariates=observations.covariates
    )
    return observations


def _reject_binary_response(spec: Spec, y: Array, response_name: str) -> None:
    """Raise `DataError` if `y` is binary and the family is a continuous one that is mistaken for a binary model."""
    if spec.family.metadata.is_confusable_with_binary and not spec.legacy_reading and np.isin(y, (0, 1)).all():
        raise DataError(
            f"The {spec.family.name} family is a distribution of real numbers, but {response_name!r} is always "
            f"0 or 1. For events, write {format_model_call(spec.formula.text if spec.formula else None, 'bernoulli')}."
        )
