"""Validation of the arguments of `Model`, and their conversion to a `Spec`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sympy as sp

from pmmstan import families
from pmmstan.errors import ModelError, format_names
from pmmstan.families.covariates import CovariateDistribution
from pmmstan.families.family import Family
from pmmstan.families.links import build_regression_family, get_regression_metadata
from pmmstan.formula.normalization import find_similar_name
from pmmstan.formula.parser import Formula, parse_formula
from pmmstan.spec import PRIOR_PROPERTIES, SOLVERS, Spec, format_model_call, is_iid_sample, validate_choice
from pmmstan.symbolic.algebra import depends_on
from pmmstan.symbolic.parser import NONSMOOTH_FUNCTIONS, format_expression
from pmmstan.targets import Target

# Common names for a binary regression, and their links. The logistic family is a continuous distribution.
_BINARY_REGRESSION_LINKS = {
    "logistic": "logit",
    "logit": "logit",
    "probit": "probit",
    "cloglog": "cloglog",
    "binary": "logit",
}


def build_spec(
    formula: str | None,
    family: Any,
    prior: str,
    link: str | None,
    target: Any,
    covariates: Mapping[str, Any] | None,
    solver: str,
    base_prior: Any,
    formulas: Mapping[str, str] | None = None,
) -> Spec:
    """Validate the arguments of `Model`, apply their defaults and return the `Spec`."""
    validate_choice("prior", prior, tuple(PRIOR_PROPERTIES))
    validate_choice("solver", solver, SOLVERS)
    if not isinstance(formula, str | None):
        raise ModelError(f"The formula must be text such as 'y ~ x', not {formula!r}. Pass a family as family=.")
    main_formula = None if formula is None else parse_formula(formula)
    _reject_link_as_family(main_formula, family, link)
    resolved_family = families.resolve_family(family)
    link = _resolve_link(main_formula, resolved_family, link, bool(formulas))
    parameter_formulas = (
        _parse_parameter_formulas(formulas, main_formula, resolved_family)
        if formulas is not None and formulas != {}
        else {}
    )
    for parsed in filter(None, [main_formula, *parameter_formulas.values()]):
        if parsed.call_errors:
            raise ModelError(f"In the formula {parsed.text!r}, {parsed.call_errors[0]}")
    _validate_regularity(resolved_family, is_regression=link is not None)
    if not isinstance(covariates, Mapping | None):
        raise ModelError(
            f"covariates must map names to distributions, as in {{'x': stats.norm(1, 1)}}: {covariates!r}."
        )
    distributions = {
        name: distribution
        if isinstance(distribution, Family | CovariateDistribution)
        else CovariateDistribution.from_scipy(name, distribution)
        for name, distribution in (covariates or {}).items()
    }
    base_prior_text = None if base_prior is None else format_expression(base_prior)
    columns = match_covariates(main_formula, resolved_family)
    spec = Spec(
        main_formula,
        resolved_family,
        prior,
        link,
        Target(),
        False,
        distributions,
        solver,
        base_prior_text,
        parameter_formulas,
        covariate_columns=columns,
    )
    if link and main_formula and spec.regression.level_kind == "ordered" and not main_formula.has_intercept:
        raise ModelError("An ordinal model's thresholds replace the intercept, so remove the 0 or the -1.")
    if link and main_formula and spec.regression.level_kind == "unordered" and main_formula.offsets:
        raise ModelError("A categorical model has a predictor for each level, so it cannot take a single offset.")
    spec = spec.with_censoring(main_formula.censoring) if main_formula and main_formula.censoring else spec
    return spec.with_target(target)


def match_covariates(formula: Formula | None, family: Family) -> dict[str, str]:
    """Return the column for each of the family's covariates, matched by name and otherwise by position."""
    names = family.covariates
    if formula is None or not names:
        return {name: name for name in names}
    columns = formula.variables
    if len(columns) != len(names):
        raise ModelError(
            f"With the {family.name} family, the formula {formula.text!r} may only name columns, one for each of its "
            f"covariates: {format_names(names)}."
        )
    other_names = [name for name in names if name not in columns]
    other_columns = [column for column in columns if column not in names]
    matches = {name: name for name in names} | dict(zip(other_names, other_columns, strict=True))
    # Matching by position is safe only if every recognisable column is at its index in `names`.
    is_reordered = any(
        (column if column in names else find_similar_name(column, other_names)) not in (None, name)
        for name, column in zip(names, columns, strict=True)
    )
    if is_reordered and len(other_names) > 1:
        raise ModelError(
            f"The formula {formula.text!r} does not follow the order of the family's covariates, "
            f"{format_names(names)}, so "
            f"the columns {format_names(other_columns)} cannot be matched to {format_names(other_names)} by "
            "position. Write "
            "the terms in that order, or give the columns the covariates' exact names."
        )
    return matches


def _reject_link_as_family(formula: Formula | None, family: Any, link: str | None) -> None:
    """Reject a `family` such as "logit", and suggest the intended binary regression."""
    name = family.lower() if isinstance(family, str) else None
    if name not in _BINARY_REGRESSION_LINKS or family in families.BUILT_IN_CONSTRUCTORS:
        return
    text = formula.text if formula else "y ~ 1"
    link = link or _BINARY_REGRESSION_LINKS[name]
    default_link = _BINARY_REGRESSION_LINKS["binary"]
    suggested_family = "binomial" if formula and len(formula.response) > 1 else "bernoulli"
    raise ModelError(
        f"family={family!r} is not a family. For a binary regression, write "
        f"{format_model_call(text, suggested_family, None if link == default_link else link)}."
    )


@lru_cache(maxsize=64)
def _get_regression_parameter_names(family: Family) -> tuple[str, ...]:
    return tuple(symbol.name for symbol in build_regression_family(family).unknowns)


def _parse_parameter_formulas(formulas: Any, main_formula: Formula | None, family: Family) -> dict[str, Formula]:
    """Parse each of `formulas` with the response of `main_formula`, so that `.` expands to the same columns in all."""
    if not (isinstance(formulas, Mapping) and all(isinstance(text, str) for text in formulas.values())):
        raise ModelError(f"formulas must map parameters to text, as in {{'sigma': '~ site'}}, unlike {formulas!r:.80}.")
    regression = get_regression_metadata(family)
    if main_formula is None or regression is None:
        raise ModelError("formulas needs a main formula, such as 'y ~ 1', and a family that takes predictors.")
    names = [name for name in _get_regression_parameter_names(family) if name != regression.parameter]
    if unknown_names := [name for name in formulas if name not in names]:
        raise ModelError(
            f"formulas names {format_names(unknown_names)}, but the main formula sets "
            f"{regression.parameter!r}, and the "
            f"other unknown parameters of the {family.name} family are: {format_names(names) or 'none'}."
        )
    parsed = {}
    for name in (name for name in names if name in formulas):
        left, _, right = formulas[name].rpartition("~")
        if left.strip() not in ("", name):
            raise ModelError(f"The formula for {name!r} has no response. Write {'~' + right!r}.")
        parsed[name] = parse_formula(f"{main_formula.text.partition('~')[0]}~ {right.strip()}")
    return parsed


def _resolve_link(
    formula: Formula | None, family: Family, link: str | None, has_parameter_formulas: bool
) -> str | None:
    """Validate and return the link, or None if the model has no linear predictor."""
    regression = get_regression_metadata(family)
    if regression is not None and (
        regression.sample_solver == "linear"
        or (formula and has_parameter_formulas)
        or not is_iid_sample(formula, regression)
    ):
        if (regression.level_kind or family.metadata.is_quasi_likelihood) and formula is None:
            raise ModelError(f"The {family.name} family needs a formula, such as 'y ~ 1'.")
        if regression.parameter in family.fixed_values and (
            has_parameter_formulas or not is_iid_sample(formula, regression)
        ):
            raise ModelError(f"The formula sets {regression.parameter!r}, so it cannot be fixed too.")
        validate_choice(f"link for the {family.name} family", link or regression.links[0], regression.links)
        return link or regression.links[0]
    if link is not None and not (formula and regression and link in regression.links):
        raise ModelError(f"link={link!r} needs a formula and a family that takes it.")
    if formula is not None and (formula.offsets or len(formula.terms) != len(family.covariates)):
        regression_families = [
            name for name, constructor in families.BUILT_IN_CONSTRUCTORS.items() if constructor().metadata.regression
        ]
        raise ModelError(
            f"The family {family.name!r} takes no linear predictor, so the formula may only name the response "
            f"and one column for each of its covariates ({format_names(family.covariates) or 'it has none'}). "
            f"Write the predictor into a Family, or use one of {format_names(regression_families)}."
        )
    return None


def _validate_regularity(family: Family, is_regression: bool) -> None:
    """Check the regularity conditions: unknown parameters, a fixed support and a smooth, defined density."""
    if not family.unknown_parameters:
        raise ModelError(f"Every parameter of {family.name} is fixed, so there is nothing to estimate.")
    if not is_regression and (
        unfixed_names := [name for name in family.metadata.required_fixed_parameters if name not in family.fixed_values]
    ):
        raise ModelError(
            f"The {family.name} family needs {format_names(unfixed_names)} fixed, by keyword in pmmstan.families."
        )
    bound_symbols = set().union(*(bound.free_symbols for bound in family.support_bounds))
    support_parameters = sorted(symbol.name for symbol in bound_symbols if symbol in family.unknowns)
    if support_parameters and not (is_regression and family.metadata.required_fixed_parameters):
        raise ModelError(
            f"The support of {family.name} depends on {format_names(support_parameters)}, so the model is not regular "
            "and has no matching prior. Fix it, as in families.Pareto(scale=1) or "
            f"family.fix({support_parameters[0]}=...)."
        )
    if nonsmooth_terms := [
        term for term in family.log_density_expression.atoms(*NONSMOOTH_FUNCTIONS) if depends_on(term, family.unknowns)
    ]:
        raise ModelError(f"{nonsmooth_terms[0]} is not smooth in the parameters, so the model is not regular.")
    zeros = {symbol: 0 for symbol, value in family.constants.items() if value == 0}
    if zeros and family.log_density_expression.subs(zeros).has(sp.zoo, sp.nan):
        raise ModelError(
            f"The density of {family.name} is 0/0 at {family.fixed_values}. Use the family that it tends "
            "to, such as the "
            "exponential for the generalised Pareto, or the Gumbel for the GEV."
        )
