"""Metadata that a built-in family declares besides its density. Formulas are strings in the family's parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

type Bounds = tuple[Any, Any]


@dataclass(frozen=True)
class ScipyDistributionSpec:
    """The name and arguments of the equivalent `scipy.stats` distribution."""

    name: str
    arguments: Mapping[str, str]
    zero_probability: str | None = None  # the mixture probability of a point mass at 0


@dataclass(frozen=True)
class StanDistributionSpec:
    """The name and arguments of the equivalent Stan distribution."""

    name: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Pivot:
    """The observation as a function of a standard variable u, which gives expectations in closed form.

    For a beta distribution, `ubar` is 1 - u. Multiple `values` are equally likely branches.
    """

    distribution: Literal["normal", "gamma", "beta"]
    shapes: tuple[str, ...]
    values: tuple[str, ...]


@dataclass(frozen=True)
class ClosedFormPrior:
    """A known matching prior, exp(log_base) / mean**power, with a weight bound if its tail needs one."""

    log_base: str
    power: str = "0"
    has_weight_bound: bool = False


@dataclass(frozen=True)
class Component:
    """One component of a vector observation: its mean and marginal distribution."""

    mean: str
    scipy_distribution: ScipyDistributionSpec


@dataclass(frozen=True)
class RegressionMetadata:
    """How the family takes linear predictors. The main formula sets `parameter`."""

    parameter: str
    links: tuple[str, ...]
    # Parameters that a regression has in place of the family's own, or with other bounds.
    params: Mapping[str, Bounds] = field(default_factory=dict)
    substitutions: Mapping[str, str] = field(default_factory=dict)  # each replaced parameter, in terms of `params`
    # Whether an i.i.d. sample is fitted in named parameters or through linear predictors, and how `y ~ 1` is treated.
    sample_solver: Literal["named", "named, unless written y ~ 1", "linear"] = "named"
    # A generalised linear model has an orthogonal dispersion, and priors in closed form. `v` is a variance weight.
    is_glm: bool = False
    dispersion: str | None = None
    # The dispersion of a row with weight v. Without it, a row counts v times, and v * y follows `total_distribution`.
    weighted_dispersion: str | None = None
    total_distribution: ScipyDistributionSpec | None = None
    # Log priors of the dispersion by prior name, if not 1 / dispersion. `columns` is the coefficient count.
    dispersion_priors: Mapping[str, str] = field(default_factory=dict)
    # The dispersion at which the family becomes Poisson, to working precision.
    poisson_limit: float | None = None
    level_kind: Literal["ordered", "unordered"] | None = None  # set for ordinal and categorical responses


def build_glm_metadata(
    parameter: str, links: tuple[str, ...], dispersion: str | None = None, **overrides: Any
) -> RegressionMetadata:
    """Return the regression metadata of a generalised linear model; `overrides` sets further fields."""
    overrides = {"sample_solver": "named, unless written y ~ 1"} | overrides
    return RegressionMetadata(parameter, links, is_glm=True, dispersion=dispersion, **overrides)


@dataclass(frozen=True)
class FamilyMetadata:
    """Known properties of a family. The defaults describe a user-defined family."""

    is_built_in: bool = False
    is_quasi_likelihood: bool = (
        False  # the log density is only a quasi-likelihood, to be divided by Pearson's dispersion
    )
    variance_power: float | None = None  # for a quasi-likelihood whose variance is a power of the mean
    scipy_distribution: ScipyDistributionSpec | None = None
    stan_distribution: StanDistributionSpec | None = None
    overdispersed_alternative: str | None = None  # the families to suggest if the counts are overdispersed
    is_confusable_with_binary: bool = False  # the name is easily confused with logistic regression
    required_fixed_parameters: tuple[str, ...] = ()
    regular_bounds: Mapping[str, Bounds] = field(default_factory=dict)  # narrower bounds for unknown parameters
    support_condition: str | None = None  # positive exactly where the density is positive
    boundary_parameter: str | None = (
        None  # a parameter whose upper bound gives a simpler family and is a valid estimate
    )
    location: str | None = None  # the default target, in place of the mean
    third_moment_condition: str | None = (
        None  # positive where the third derivatives have a finite mean that is far from its pole
    )
    finite_mean_condition: str | None = None  # positive where the mean is finite
    partial_mean: str | None = None  # E[y * 1(y <= t)]
    has_infinite_jeffreys_mean: bool = False  # when several parameters are unknown
    closed_form_priors: Mapping[str, ClosedFormPrior] = field(
        default_factory=dict
    )  # by prior name, if no parameter is fixed
    pivot: Pivot | None = None
    information: tuple[tuple[str, ...], ...] = ()  # to be averaged over a standard exponential u
    # The expectation of each statistic that the log density is linear in.
    statistic_means: Mapping[str, str] = field(default_factory=dict)
    components: tuple[Component, ...] = ()
    total_parameter: str | None = None  # the parameter that equals the sum of the components
    regression: RegressionMetadata | None = None

    def rewrite_expressions(self, rewrite_expression: Callable[[str], str], log_jacobian: str | None) -> FamilyMetadata:
        """Return this metadata in new parameters. Closed-form priors are densities, so they need `log_jacobian`."""

        def rewrite_optional(text: str | None) -> str | None:
            return None if text is None else rewrite_expression(text)

        def rewrite_distribution(distribution: ScipyDistributionSpec) -> ScipyDistributionSpec:
            return ScipyDistributionSpec(
                distribution.name,
                {key: rewrite_expression(text) for key, text in distribution.arguments.items()},
                rewrite_optional(distribution.zero_probability),
            )

        pivot = self.pivot and Pivot(
            self.pivot.distribution,
            tuple(map(rewrite_expression, self.pivot.shapes)),
            tuple(map(rewrite_expression, self.pivot.values)),
        )
        closed_forms = {
            prior: replace(form, log_base=f"{rewrite_expression(form.log_base)} + {log_jacobian}")
            for prior, form in self.closed_form_priors.items()
            if log_jacobian is not None
        }
        return replace(
            self,
            scipy_distribution=self.scipy_distribution and rewrite_distribution(self.scipy_distribution),
            stan_distribution=self.stan_distribution
            and StanDistributionSpec(
                self.stan_distribution.name, tuple(map(rewrite_expression, self.stan_distribution.arguments))
            ),
            support_condition=rewrite_optional(self.support_condition),
            location=rewrite_optional(self.location),
            third_moment_condition=rewrite_optional(self.third_moment_condition),
            finite_mean_condition=rewrite_optional(self.finite_mean_condition),
            partial_mean=rewrite_optional(self.partial_mean),
            closed_form_priors=closed_forms,
            pivot=pivot,
            information=(),
            statistic_means={statistic: rewrite_expression(mean) for statistic, mean in self.statistic_means.items()},
            components=tuple(
                Component(rewrite_expression(component.mean), rewrite_distribution(component.scipy_distribution))
                for component in self.components
            ),
            regression=None,
        )
