"""A model bound to its data: the record that the stages of a fit fill, and that inference and prediction read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.diagnostics import Diagnostic
from pmmstan.base.likelihood import Likelihood
from pmmstan.base.matching import MatchedEstimand, Matching
from pmmstan.base.program import BoundProgram
from pmmstan.base.responses import ResponseModel
from pmmstan.data.model_frame import ModelFrame
from pmmstan.errors import ModelError
from pmmstan.families.family import Family
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec

type LogDensity = Callable[[Mapping[str, Any], Array], tuple[Array, Array]]
"""From a program's data and rows of positions to the log densities and their gradients."""


class ExistenceChecks:
    """Whether integrals of the posterior exist. This base class is for a posterior that has all its moments."""

    def validate_posterior(self) -> None:
        """Raise `PosteriorError` if the posterior is improper, and `ModelError` if the prior does not exist."""

    def find_infinite_moments(self, order: int) -> Array | bool:
        """Return which parameters have no posterior moment of this order."""
        return False

    def has_light_tails(self, log_density: LogDensity, data: Mapping[str, Any]) -> bool:
        """Return whether the prior of an edited program alone gives every row a finite mean."""
        return False

    def check_edited_density(self, log_density: Callable[[Array], Array]) -> tuple[bool, Array] | None:
        """Return whether a log density of positions is proper, and which aggregate targets have no mean under it.

        Return None if that cannot be decided.
        """
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundModel:
    """The likelihood, priors, estimands and Stan program of one model for one data set."""

    spec: Spec
    data: ModelFrame
    family: Family  # of one observation, in the parameters that are sampled
    matching: Matching
    program: BoundProgram
    interval_density: PosteriorDensity
    responses: ResponseModel
    existence: ExistenceChecks = field(default_factory=ExistenceChecks)
    build_rows: Callable[[Any], MatchedEstimand]  # from new data, or from None for the training rows
    has_rows: bool  # whether the target depends on covariates
    has_dispersion: bool  # whether a parameter besides the location is estimated
    aggregate_target: MatchedEstimand | None = None  # predicted without newdata; if None, the training rows are
    solution: str  # how the prior was obtained, in words
    draws_prior: str  # the prior of the draws, in words
    diagnostics: Sequence[Diagnostic] = ()  # that apply to every row
    coefficient_names: Sequence[str] = ()  # the parameters that multiply a column
    fixed_estimates: Mapping[str, float] = field(default_factory=dict)  # estimated, but not sampled
    posterior_key: Hashable | None = None  # equal for two targets of one model if they can share their draws
    rebind_target: Callable[[Spec], BoundModel] | None = None  # for a target that differs only in its arguments

    @property
    def density(self) -> PosteriorDensity:
        """The posterior for the means."""
        return self.program.density

    @property
    def likelihood(self) -> Likelihood:
        return self.matching.prior.likelihood

    @property
    def names(self) -> tuple[str, ...]:
        return self.likelihood.space.names

    def get_density(self, for_intervals: bool) -> PosteriorDensity:
        return self.interval_density if for_intervals else self.density

    def select_estimand(self, newdata: Any) -> MatchedEstimand:
        """Return what `Fit.predict` reports for `newdata`."""
        if self.aggregate_target is not None and (newdata is None or not self.has_rows):
            return self.aggregate_target
        return self.build_rows(newdata)


def build_no_prior_error(spec: Spec, reason: str) -> ModelError:
    """Return the error for a target that has no matching prior."""
    if spec.is_averaged:
        remedy = "Use target='each' to match every row."
    else:
        remedy = "Give another target, such as an expression in the parameters."
    return ModelError(f"The {spec.prior!r} prior does not exist here: {reason}. {remedy}")
