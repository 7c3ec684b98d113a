"""Derivation of the geometry, prior and Stan program of a spec. Results are cached on disk."""

from dataclasses import dataclass, replace

import sympy as sp

from pmmstan.cache import get_or_compute
from pmmstan.codegen.categorical import generate_categorical_program
from pmmstan.codegen.parametric import generate_parametric_program
from pmmstan.codegen.program import StanProgram
from pmmstan.codegen.regression import generate_regression_program
from pmmstan.derivation.parametric import ParametricGeometry, build_working_family, derive_parametric_geometry
from pmmstan.derivation.rows import RowGeometry, derive_row_geometry
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.families.family import Family
from pmmstan.priors.prior import Prior
from pmmstan.priors.regression import (
    RegressionPrior,
    build_categorical_prior,
    convert_base_priors,
    derive_regression_prior,
)
from pmmstan.priors.selection import choose_prior, derive_interval_prior, restrict_support
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import Statistic


@dataclass(frozen=True)
class ParametricDerivation:
    """The data-independent results for a model with named parameters."""

    family: Family
    geometry: ParametricGeometry
    likelihood_terms: tuple[sp.Expr, ...]  # value, gradient and Hessian in unconstrained coordinates
    statistics: tuple[Statistic, ...]
    prior: Prior
    sampled_space: SymbolicSpace  # where the prior is positive, if that is an interval
    support_conditions: tuple[sp.Expr, ...]  # the prior is zero unless all are positive
    interval_prior: sp.Expr
    base_gradient: tuple[sp.Expr, ...]  # of the user's base prior, if there is one
    program: StanProgram


@dataclass(frozen=True)
class RegressionDerivation:
    """The data-independent results for a model with linear predictors."""

    geometry: RowGeometry | None  # None for an ordinal or categorical response: the data set its level count
    prior: RegressionPrior
    program: StanProgram


def derive_regression(spec: Spec) -> RegressionDerivation:
    def run_derivation() -> RegressionDerivation:
        if spec.regression.level_kind:
            return RegressionDerivation(
                None, build_categorical_prior(spec), generate_categorical_program(spec, build_categorical_prior(spec))
            )
        geometry = derive_row_geometry(spec)
        prior = derive_regression_prior(
            spec,
            geometry,
            _derive_uncensored_priors(spec, geometry) if spec.censoring or spec.uses_declared_parameters else None,
        )
        return RegressionDerivation(geometry, prior, generate_regression_program(spec, geometry, prior))

    return get_or_compute("regression", spec.structure, run_derivation)


def _derive_uncensored_priors(spec: Spec, geometry: RowGeometry) -> RegressionPrior | None:
    """Return the base priors of `spec` without censoring or truncation, or None if they have no closed form."""
    if (uncensored := spec.uncensored_spec).link is not None:
        return derive_regression_prior(uncensored, derive_row_geometry(uncensored)) if uncensored.is_glm else None
    parametric = derive_parametric(uncensored)
    # A prior that is zero where the mean is infinite could give the mode search no valid initial point.
    base = (
        parametric.geometry.log_jeffreys
        if parametric.support_conditions
        else parametric.prior.log_density
        if parametric.prior.base is None
        else parametric.prior.base
    )
    if spec.censoring and spec.censoring.truncation_kinds:
        # Under truncation the mean can tend to 0, so leave its power to the tilt, which is bounded.
        form = (
            None
            if uncensored.family.fixed_values or uncensored.target.kind != "mean"
            else uncensored.family.metadata.closed_form_priors.get(uncensored.prior)
        )
        base = parametric.geometry.log_jeffreys if form is None else parametric.family.parse_expression(form.log_base)
    base_priors, weight = convert_base_priors(spec, geometry, base, parametric.interval_prior), parametric.prior.weight
    return base_priors and replace(
        base_priors, is_exact=uncensored.has_matching_prior and not (weight and weight.is_tilt)
    )


def derive_parametric(spec: Spec) -> ParametricDerivation:
    return get_or_compute("parametric", spec.structure, lambda: _build_parametric_derivation(spec))


def derive_model(spec: Spec) -> ParametricDerivation | RegressionDerivation:
    """Return the derivation of `spec`, assuming that a formula with a single term has a numeric one."""
    return derive_regression(spec) if spec.link and not spec.is_single_slope else derive_parametric(spec)


def _build_parametric_derivation(spec: Spec) -> ParametricDerivation:
    family = build_working_family(spec)
    geometry = derive_parametric_geometry(spec, family)
    prior, space = choose_prior(spec, family, geometry), geometry.space
    # A matching prior is zero where its target is infinite.
    conditions = (
        geometry.aggregate_targets[0].conditions if spec.has_matching_prior and geometry.aggregate_targets else ()
    )
    sampled_space = space
    for condition in conditions:
        if (restricted_space := sampled_space.restrict_to(condition)) is not None:
            sampled_space = restricted_space
        else:
            base = None if prior.base is None else restrict_support(prior.base, (condition,))
            prior = replace(prior, log_density=restrict_support(prior.log_density, (condition,)), base=base)
    interval_base = derive_interval_prior(geometry)
    # One parameter's intervals come from quadrature, so its program needs no second prior.
    second_prior = None if len(space) == 1 or interval_base == prior.log_density else interval_base
    program = generate_parametric_program(spec, family, geometry, sampled_space, prior, second_prior)
    log_likelihood = geometry.log_likelihood.xreplace(space.unconstrained_substitutions)
    gradient = [log_likelihood.diff(symbol) for symbol in space.unconstrained_symbols]
    hessian = [derivative.diff(symbol) for derivative in gradient for symbol in space.unconstrained_symbols]
    expressions = [geometry.log_likelihood, *geometry.information.flat, *geometry.third_derivatives.flat]
    expressions += [
        part for target in geometry.aggregate_targets for part in (target.value, *target.gradient, *target.hessian)
    ]
    statistics = sp.Tuple(*expressions, *geometry.covariate_cross_terms.flat).atoms(Statistic)
    return ParametricDerivation(
        family=family,
        geometry=geometry,
        likelihood_terms=(log_likelihood, *gradient, *hessian),
        statistics=tuple(sorted(statistics, key=lambda statistic: len(statistic.atoms(Statistic)))),
        prior=prior,
        sampled_space=sampled_space,
        support_conditions=conditions,
        interval_prior=interval_base,
        base_gradient=tuple(family.parse_expression(spec.base_prior).diff(s) for s in space.symbols)
        if spec.base_prior
        else (),
        program=program,
    )
