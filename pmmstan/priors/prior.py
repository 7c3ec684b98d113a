"""A prior for named parameters, as an expression."""

from dataclasses import dataclass

import sympy as sp

from pmmstan.priors.weights import Weight
from pmmstan.symbolic.nodes import Constant

INTEGRATION_ORIGIN = Constant("anchor", real=True)
TARGET_AT_MLE = Constant("target_at_mle", real=True)


@dataclass(frozen=True)
class Prior:
    """A symbolic log prior, and how it was derived."""

    log_density: sp.Expr
    solution: str  # a description for the summary and the program's header
    base: sp.Expr | None = None  # the part of `log_density` that needs no MLE, if another part does
    base_power: float = 0.0  # Jeffreys' prior, or the user's base, is divided by the target to this power
    candidate_powers: tuple[float, ...] = ()  # if the integrability check selects that power
    weight: Weight | None = None  # a bounded factor of the prior, included in `log_density`
    has_finite_mean: bool = False  # whether the predictive mean is finite by construction
    row_weight: Weight | None = None
