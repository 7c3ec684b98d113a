"""The immutable specification of a model, which every fit stores."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pmmstan import families
from pmmstan.data.design import ResponseKind
from pmmstan.errors import ModelError, format_names
from pmmstan.families.covariates import CovariateDistribution
from pmmstan.families.family import Family
from pmmstan.families.links import (
    LINKS,
    build_default_regression_metadata,
    get_per_trial_family,
    get_regression_metadata,
)
from pmmstan.families.metadata import RegressionMetadata
from pmmstan.formula.censoring import CensoringSpec, TruncationPrior
from pmmstan.formula.parser import Formula, parse_formula
from pmmstan.formula.terms import parse_terms
from pmmstan.symbolic.parser import format_expression
from pmmstan.targets import Target

PRIOR_PROPERTIES = {
    "pmm": "the predictive mean equals the plug-in estimate, up to o(1/n)",
    "aup": "the predictive mean is unbiased, up to o(1/n)",
    "mm": "each parameter's posterior mean equals its MLE, up to o(1/n); predictions are not matched",
    "jeffreys": "Jeffreys' prior, which promises nothing of the predictive mean",
    "flat": "a flat prior, which promises nothing of the predictive mean",
}
_TILTED_OR_FLAT_PRIORS = ("pmm", "aup", "flat")
_INVERSE_CDF_FUNCTIONS = ("inv_gamma_q", "inv_inc_beta", "inv_student_t_cdf")
SOLVERS = ("auto", "ode", "tilt")


@dataclass(frozen=True, eq=False)
class Spec:
    """A model's validated formulas, family, prior, target and solver."""

    formula: Formula | None
    family: Family
    prior: str
    link: str | None  # set exactly when the model is fitted through linear predictors
    target: Target
    each_row: bool
    covariate_distributions: Mapping[str, CovariateDistribution | Family]
    solver: str
    base_prior: str | None
    formulas: Mapping[str, Formula] = field(default_factory=dict)  # for the parameters that `formula` does not set
    legacy_reading: bool = False  # data is read as it was for files of format version 1
    censoring: CensoringSpec | None = None  # from the formula, or inferred from values such as "<5"
    covariate_columns: Mapping[str, str] = field(default_factory=dict)  # the column of each family covariate
    truncation_prior: TruncationPrior = field(default_factory=TruncationPrior)

    @property
    def has_matching_prior(self) -> bool:
        """Whether the prior is built for the target."""
        return self.prior in ("pmm", "aup")

    @property
    def regression(self) -> RegressionMetadata:
        regression = (
            build_default_regression_metadata(self.family)
            if self.uses_declared_parameters
            else get_regression_metadata(self.family)
        )
        assert regression is not None
        return regression

    @property
    def uses_declared_parameters(self) -> bool:
        """Whether this is an i.i.d. sample in the family's declared parameters, whichever solver `link` selects."""
        regression = get_regression_metadata(self.family)
        return not (self.has_predictors or self.family.covariates) and (
            regression is None or regression.sample_solver != "linear"
        )

    @property
    def uncensored_spec(self) -> Spec:
        """The spec that supplies the base prior: without censoring and, for an i.i.d. sample, in named parameters."""
        uncensored = replace(self, censoring=None, link=None if self.uses_declared_parameters else self.link)
        return (
            replace(uncensored, prior="jeffreys", target=Target())
            if uncensored.link is None and self._has_costly_target
            else uncensored
        )

    def with_censoring(self, form: CensoringSpec) -> Spec:
        """Return a validated copy whose response is censored or truncated as in `form`."""
        _validate_censoring(self)
        return replace(self, censoring=form)._resolve_solver()

    @property
    def _has_costly_target(self) -> bool:
        """Whether the target is an integral or a root, so that reweighting draws is cheaper than sampling with it."""
        needs_root_finding = self.family.quantile is None or any(
            name in self.family.quantile for name in _INVERSE_CDF_FUNCTIONS
        )
        return self.target.kind in ("limited_mean", "layer", "expectation") or (
            self.target.kind == "quantile" and needs_root_finding
        )

    def _resolve_solver(self) -> Spec:
        """Return the validated spec. For an i.i.d. sample, set the `link` that selects its solver."""
        spec, family = self, self.family
        if self.uses_declared_parameters:
            can_choose_solver = (
                self.solver != "ode" and self.base_prior is None and self.prior in _TILTED_OR_FLAT_PRIORS
            )
            supports_predictors = not family.metadata.components and get_per_trial_family(family) is family
            uses_predictors = self.censoring or (self._has_costly_target and can_choose_solver and supports_predictors)
            spec = replace(self, link=build_default_regression_metadata(family).links[0] if uses_predictors else None)
        _validate_covariate_distributions(spec)
        _validate_solver(spec)
        return spec

    @property
    def has_predictors(self) -> bool:
        """False for an i.i.d. sample, whichever solver fits it."""
        regression = get_regression_metadata(self.family) if self.link else None
        return regression is not None and (bool(self.formulas) or not is_iid_sample(self.formula, regression))

    @property
    def response_kind(self) -> ResponseKind:
        is_binomial = self.family.discrete and get_per_trial_family(self.family).support_bounds == (0, 1)
        return self.regression.level_kind or ("binomial" if is_binomial else "numeric")

    @property
    def has_rows(self) -> bool:
        """Whether the distribution of the response differs between rows."""
        return self.has_predictors or bool(self.family.covariates)

    @property
    def is_glm(self) -> bool:
        """Whether the priors have the closed forms of one predictor and an orthogonal dispersion."""
        if not (self.has_predictors and self.regression.is_glm) or self.formulas or self.censoring:
            return False
        # An unknown negative binomial size has no closed-form information, which a target that uses it would need.
        has_unknown_size = self.regression.poisson_limit and self.regression.dispersion not in self.family.fixed_values
        return not (has_unknown_size and self.target.kind not in ("mean", "expression"))

    @property
    def available_priors(self) -> tuple[str, ...]:
        """The available priors. Jeffreys' and 'mm' need the information matrix at every sampler step."""
        return tuple(PRIOR_PROPERTIES) if self.link is None or self.is_glm else _TILTED_OR_FLAT_PRIORS

    @property
    def target_independent_prior(self) -> str:
        """An available prior that does not depend on the target."""
        return "jeffreys" if "jeffreys" in self.available_priors else "flat"

    @property
    def variables(self) -> tuple[str, ...]:
        """The distinct variables of all formulas, in order of appearance."""
        formulas = filter(None, [self.formula, *self.formulas.values()])
        return tuple(dict.fromkeys(name for formula in formulas for name in formula.variables))

    @property
    def is_averaged(self) -> bool:
        """Whether the target is averaged over covariates."""
        return self.has_rows and not self.each_row and self.target.kind != "expression"

    @property
    def dispersion_name(self) -> str | None:
        """The name of a regression's dispersion parameter, if it is unknown."""
        name = self.regression.dispersion if self.is_glm else None
        return None if name in self.family.fixed_values else name

    @property
    def is_single_slope(self) -> bool:
        """Whether this is a GLM with one slope, no intercept and an averaged target. Its prior is known exactly."""
        if not (self.is_glm and self.formula and self.is_averaged):
            return False
        if self.family.metadata.is_quasi_likelihood or self.regression.substitutions:
            return False
        has_single_term = not self.formula.has_intercept and len(self.formula.terms) == 1 and not self.formula.offsets
        if self.covariate_distributions:
            has_single_term = (
                has_single_term
                and len(self.covariate_distributions) == 1
                and self.formula.single_term_expression is not None
            )
        return has_single_term and self.dispersion_name is None and LINKS[str(self.link)].min_eta is None

    @property
    def title(self) -> str:
        family = self.family
        fixed_text = ", ".join(
            f"{name}={value:g}" for name, value in family.fixed_values.items() if not family.metadata.components
        )
        parts = [
            f"{family.name} family" + f" ({fixed_text})" * bool(fixed_text),
            f"{self.link} link" if self.has_predictors else "",
        ]
        parts.append(
            f"target: {self.target}" + " of each row" * self.each_row + " averaged over covariates" * self.is_averaged
        )
        formulas = [self.formula.text] if self.formula else []
        formulas += [f"{name} {_get_right_hand_side(formula)}" for name, formula in self.formulas.items()]
        return "; ".join([*formulas, ", ".join(filter(None, parts))])

    def with_prior(self, prior: str) -> Spec:
        """Return a validated copy with `prior`."""
        validate_choice("prior", prior, tuple(PRIOR_PROPERTIES))
        return replace(
            self, prior=prior, base_prior=self.base_prior if prior in ("pmm", "aup") else None
        )._resolve_solver()

    def with_target(self, target: Any) -> Spec:
        """Return a validated copy with `target`, which takes the same values as in `Model`."""
        scope = target if isinstance(target, str) and target in ("each", "average") else None
        if isinstance(target, list | tuple | np.ndarray):
            raise ModelError("Give one target here. Only predict takes several, as in predict(target=[...]).")
        if (
            target is None
            or scope
            or (isinstance(target, str) and target == "mean" and "mean" not in self.family.params)
        ):
            target = Target()
        elif not isinstance(target, Target):
            target = Target("expression", expression=format_expression(target))
        is_per_row = (
            self.has_rows
            and target.kind != "expression"
            and (scope or ("average" if self.covariate_distributions else "each")) == "each"
        )
        if self.link and self.regression.level_kind and not (is_per_row and target.kind == "mean"):
            raise ModelError(
                f"The {self.family.name} family predicts each level's probability in each row, so it takes no target."
            )
        _validate_threshold(self.family, target)
        return replace(self, target=target, each_row=is_per_row)._resolve_solver()

    @cached_property
    def structure(self) -> str:
        """The cache key: everything that determines the Stan program, excluding values that are passed as data."""
        distributions = {name: distribution.structure for name, distribution in self.covariate_distributions.items()}
        term = self.formula.single_term_expression if self.formula and self.is_single_slope and distributions else None
        target = [self.target.kind, self.target.expression, self.target.upper is None, self.each_row]
        predictors: list[Any] = [self.link, self.has_predictors, list(self.formulas)]
        predictors += (
            [self.censoring.censoring_kinds, self.censoring.truncation_kinds, self.truncation_prior.power]
            if self.censoring
            else []
        )
        return json.dumps(
            [self.family.structure, self.prior, predictors, target, distributions, term, self.solver, self.base_prior]
        )

    def describe(self) -> dict[str, Any]:
        """Return the JSON-serialisable input of `from_description`. Its keys are part of the saved format."""
        return {
            "formula": self.formula and self.formula.text,
            "formulas": {name: formula.text for name, formula in self.formulas.items()},
            "family": self.family.steps,
            "prior": self.prior,
            "link": self.link,
            "target": vars(self.target),
            "each_row": self.each_row,
            "laws": {
                name: {"family": distribution.steps}
                if isinstance(distribution, Family)
                else {"kind": distribution.kind, **distribution.arguments}
                for name, distribution in self.covariate_distributions.items()
            },
            "solver": self.solver,
            "base_prior": self.base_prior,
            "legacy_reading": self.legacy_reading,
            "censoring": self.censoring and self.censoring.text,
            "covariate_columns": dict(self.covariate_columns),
            "truncation_prior": asdict(self.truncation_prior),
        }

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Spec:
        """Rebuild a spec from the output of `describe`."""

        def rebuild_distribution(entry: dict[str, Any]) -> CovariateDistribution | Family:
            if "family" in entry:
                return families.rebuild_family(entry["family"])
            return CovariateDistribution(entry["kind"], {key: value for key, value in entry.items() if key != "kind"})

        formula = parse_formula(description["formula"]) if description["formula"] else None
        family = families.rebuild_family(description["family"])
        # A file without "covariate_columns" was fitted with columns matched by position, unless every name matched.
        names = family.covariates
        columns = names if formula is None or set(formula.variables) == set(names) else formula.variables
        return cls(
            formula=formula,
            covariate_columns=description.get("covariate_columns", dict(zip(names, columns, strict=False))),
            formulas={name: parse_formula(text) for name, text in description.get("formulas", {}).items()},
            family=family,
            target=Target(**description["target"]),
            censoring=parse_formula(f"{text} ~ 1").censoring if (text := description.get("censoring")) else None,
            truncation_prior=TruncationPrior(**description.get("truncation_prior", {})),
            covariate_distributions={name: rebuild_distribution(entry) for name, entry in description["laws"].items()},
            **{
                key: description[key] for key in ("prior", "link", "each_row", "solver", "base_prior", "legacy_reading")
            },
        )


def validate_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise `ModelError` unless `value`, the argument called `name`, is one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ModelError(f"Unknown {name} {value!r}. Use one of {format_names(choices)}.")


def format_model_call(formula: str | None, family: str, link: str | None = None) -> str:
    """Return the source text of a `Model` call, for an error message that suggests a correction."""
    arguments = [repr(formula)] * bool(formula) + [f"family={family!r}"] + [f"link={link!r}"] * bool(link)
    return f"Model({', '.join(arguments)})"


def is_iid_sample(formula: Formula | None, regression: RegressionMetadata) -> bool:
    """Return whether `formula` describes an i.i.d. sample rather than a regression."""
    if formula is None:
        return True
    is_intercept_only = not (formula.terms or formula.offsets) and formula.has_intercept and len(formula.response) == 1
    keeps_intercept = (
        regression.sample_solver == "named, unless written y ~ 1"
        or regression.level_kind
        or (regression.is_glm and regression.sample_solver == "linear")
    )
    return is_intercept_only and not keeps_intercept and parse_terms(formula.text).response[0].code is None


def _get_right_hand_side(formula: Formula) -> str:
    return "~" + formula.text.partition("~")[2]


def _validate_threshold(family: Family, target: Target) -> None:
    """Reject a `target` whose threshold is below the family's support."""
    lower = family.support_bounds[0].subs(family.constants)
    if not lower.is_number:  # it depends on a covariate
        return
    if target.kind == "layer" and target.argument < lower:
        raise ModelError(f"Every value of the {family.name} family is {float(lower):g} or more: start the layer there.")
    is_below_support = target.kind == "exceedance" and target.argument < lower
    if is_below_support or (target.kind == "limited_mean" and target.argument <= lower):
        raise ModelError(
            f"Every value of the {family.name} family is {float(lower):g} or more, so {target} is a constant."
        )


def _validate_censoring(spec: Spec) -> None:
    family = spec.family
    if family.covariates:
        raise ModelError(
            "A Family with covariates cannot be censored or truncated. Declare it without them, and give a formula "
            "for each parameter that depends on them."
        )
    if family.survival is None and family.metadata.is_built_in:
        raise ModelError(
            f"The {family.name} family cannot be censored or truncated: it has no distribution function here."
        )
    if family.survival is None:
        raise ModelError(
            "Censoring and truncation need the family's distribution function. Declare the Family with survival=, "
            "the probability of exceeding t, as in survival='exp(-rate*t)'."
        )


def _validate_covariate_distributions(spec: Spec) -> None:
    """Check that the covariate distributions match the model and give a finite mean."""
    if not spec.covariate_distributions:
        return
    required_names = spec.variables if spec.link else spec.family.covariates
    if set(required_names) != set(spec.covariate_distributions):
        raise ModelError(
            f"covariates gives distributions for {format_names(spec.covariate_distributions)}, but the model's "
            "covariates are "
            f"{format_names(required_names) or 'none'}. Give one distribution for each."
        )
    if not spec.is_averaged:
        raise ModelError("The distributions in covariates apply only to target='average'. Omit them for this target.")
    for name, distribution in spec.covariate_distributions.items():
        if isinstance(distribution, Family):
            _validate_covariate_family(spec, name, distribution)
        elif (
            spec.link
            and LINKS[spec.link].is_exponential
            and spec.formula
            and name in spec.formula.terms
            and not distribution.has_all_exponential_moments
        ):
            raise ModelError(
                f"With a log link, the mean over a {distribution.kind} distribution of {name!r} is infinite "
                "for some slopes. Give a normal or bounded distribution, or average over the observed rows."
            )


def _validate_covariate_family(spec: Spec, name: str, distribution: Family) -> None:
    """Validate a covariate distribution that is a `Family`."""
    allowed_names = ["theta"] if spec.is_single_slope else [] if spec.link else list(map(str, spec.family.unknowns))
    if unknown_names := [symbol.name for symbol in distribution.unknowns if symbol.name not in allowed_names]:
        raise ModelError(
            f"The distribution of {name!r} has the unknown {format_names(unknown_names)}, which the model lacks. "
            f"It may share only these parameters: {format_names(allowed_names) or 'none'}. Fix the others."
        )
    if distribution.covariates or (distribution.unknowns and spec.prior == "aup"):
        raise ModelError(
            f"The distribution of {name!r} may not have covariates, and no unbiased prior is known for one that "
            "depends on the parameters. Use prior='pmm'."
        )


def _validate_solver(spec: Spec) -> None:
    """Reject unsupported combinations of `solver`, `prior` and `base_prior`."""
    if spec.censoring and (spec.base_prior is not None or spec.solver == "ode"):
        raise ModelError(
            "A censored or truncated response is matched by a tilt, so it takes no base_prior or solver='ode'."
        )
    if spec.base_prior is not None and (not spec.has_matching_prior or (spec.link and not spec.is_single_slope)):
        raise ModelError(
            "base_prior applies to 'pmm' and 'aup' in a model with named parameters. "
            "For a regression formula, write the Stan program and edit its prior."
        )
    if spec.prior not in spec.available_priors:
        raise ModelError(
            f"The {spec.prior!r} prior has no closed form for this model, whose information is a sum over outcomes. "
            f"Use one of {format_names(spec.available_priors)}."
        )
    if spec.solver == "ode" and spec.has_matching_prior and (spec.each_row or (spec.link and not spec.is_single_slope)):
        raise ModelError(
            "solver='ode' solves for one target in named parameters, or for one slope under target='average'. "
            "Use solver='auto' here."
        )
