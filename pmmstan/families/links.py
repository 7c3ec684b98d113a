"""Link functions, and the reparameterization of a family in terms of linear predictors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.errors import ModelError, format_names
from pmmstan.families.discrete import BERNOULLI
from pmmstan.families.family import Family, Parameter
from pmmstan.families.metadata import RegressionMetadata
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.nodes import constrain_value
from pmmstan.symbolic.parser import format_expression


@dataclass(frozen=True)
class Link:
    """A link function between a parameter and its linear predictor eta."""

    inverse: str  # an expression in eta
    forward: Callable[[Array], Array]  # only for starting values
    min_eta: float | None = None  # the lower bound of eta
    clip_bounds: tuple[float, float] | None = None  # eta is clipped to this range, outside which `inverse` overflows
    is_identity: bool = False
    is_exponential: bool = False  # whether the inverse is exp(eta)


LINKS = {
    "identity": Link("eta", np.asarray, is_identity=True),
    "log": Link("exp(eta)", np.log, is_exponential=True),
    "inverse": Link("1/eta", np.reciprocal, min_eta=0.0),
    "logit": Link("inv_logit(eta)", special.logit),
    "probit": Link("Phi(eta)", special.ndtri),
    "cloglog": Link("1 - exp(-exp(eta))", lambda p: np.log(-np.log1p(-p)), clip_bounds=(-700, 30)),
}


def get_regression_metadata(family: Family) -> RegressionMetadata | None:
    """Return how `family` takes predictors, or None. A user-defined family links its first unknown parameter."""
    if family.metadata.regression or family.covariates:
        return family.metadata.regression
    if (
        not family.unknown_parameters
        or family.metadata.components
        or (family.metadata.is_built_in and not _is_reparameterized(family))
    ):
        return None
    return build_default_regression_metadata(family)


def build_default_regression_metadata(family: Family) -> RegressionMetadata:
    """Return metadata that keeps the declared parameters, with a link chosen from the bounds of the main one."""
    main_name = family.metadata.regression and family.metadata.regression.parameter
    main_parameter = min(family.unknown_parameters, key=lambda parameter: parameter.symbol.name != main_name)
    link = ("identity", "log", "logit")[
        sum(bound.is_finite is True for bound in (main_parameter.lower, main_parameter.upper))
    ]
    return RegressionMetadata(main_parameter.symbol.name, (link,))


def _is_reparameterized(family: Family) -> bool:
    return any("reparameterize" in step for step in family.steps)


def get_per_trial_family(family: Family) -> Family:
    """Return the Bernoulli family for a binomial `family`, whose trials become row weights; otherwise `family`."""
    has_trials = family.metadata.regression is not None and family.metadata.required_fixed_parameters
    return (
        BERNOULLI.replace_attributes(metadata=replace(BERNOULLI.metadata, is_built_in=True)) if has_trials else family
    )


def build_regression_family(family: Family, regression: RegressionMetadata | None = None) -> Family:
    """Return `family` in its regression parameters, with the variance weight v, if any, fixed at 1."""
    family = get_per_trial_family(family)
    regression = regression or get_regression_metadata(family)
    assert regression is not None
    if conflicting_names := [name for name in family.fixed_values if name in regression.substitutions]:
        raise ModelError(
            f"With predictors, the {family.name} family has {format_names(regression.params)}, "
            f"so {format_names(conflicting_names)} cannot be fixed."
        )
    regular_bounds = {
        name: pair for name, pair in family.metadata.regular_bounds.items() if name not in regression.params
    }
    metadata = replace(family.metadata, information=(), closed_form_priors={}, regular_bounds=regular_bounds)
    family = family.replace_attributes(
        metadata=metadata, params=family.params | {k: v for k, v in regression.params.items() if k in family.params}
    )
    if regression.substitutions:
        family = family.substitute_parameters(regression.substitutions, regression.params)
    if regression.weighted_dispersion or regression.total_distribution:
        substitutions = (
            {regression.dispersion: regression.weighted_dispersion}
            if regression.dispersion and regression.weighted_dispersion
            else {}
        )
        family = family.replace_attributes(
            params=family.params | {"v": (0.0, None)},
            metadata=replace(
                family.metadata, scipy_distribution=regression.total_distribution or family.metadata.scipy_distribution
            ),
        )
        family = family.substitute_parameters(substitutions, dict.fromkeys(substitutions, (0.0, None))).fix(v=1.0)
    return family


def format_inverse_link(parameter: Parameter, link: str | None, eta: str) -> str:
    """Return `parameter` as an expression in `eta`: by `link` if its range is standard, otherwise by its bounds."""
    if link is not None and (parameter.lower, parameter.upper) in ((-sp.oo, sp.oo), (0, sp.oo), (0, 1)):
        return LINKS[link].inverse.replace("eta", eta)
    return format_expression(constrain_value(sp.Symbol(eta), parameter.lower, parameter.upper)[0])


def build_single_slope_family(family: Family, link: str) -> Family:
    """Return `family` with the linear predictor theta * x."""
    family = get_per_trial_family(family)
    assert family.metadata.regression is not None
    substitutions = {family.metadata.regression.parameter: LINKS[link].inverse.replace("eta", "(theta*x)")}
    return family.substitute_parameters(substitutions, {"theta": (None, None)}, ("x",))
