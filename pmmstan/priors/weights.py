"""The bounded weight that turns a base prior into a matching prior for one target.

Usually it is an exponential tilt: a log weight that is linear in the target's identity, log or logit scale.
"""

from dataclasses import dataclass

import numpy as np
import sympy as sp

from pmmstan.derivation.symbolic_target import Range, SymbolicTarget
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.functions import fmax, fmin
from pmmstan.symbolic.nodes import Constant
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_all

MAX_LOG_WEIGHT = 3  # relative to the log weight at the mode
NO_LIMIT = 1e6  # a log magnitude that no target reaches

TARGET_POWER = Constant("target_power", real=True)
TILT_SLOPE = Constant("tilt_slope", real=True)
TILT_ORIGIN = Constant("tilt_origin", real=True)
LOG_WEIGHT_AT_MODE = Constant("log_weight_at_mode", real=True)
LOG_TARGET_LIMIT = Constant("log_target_limit", real=True)

CONSTANT_DESCRIPTIONS = {
    TARGET_POWER: "the base prior is divided by the target to this power",
    TILT_SLOPE: "what cancels the base prior's matching error at the MLE",
    TILT_ORIGIN: "where the tilt is 0: the target at the base posterior's mode, on the tilt's scale",
    LOG_WEIGHT_AT_MODE: "the uncapped log weight at the base posterior's mode",
    LOG_TARGET_LIMIT: "past this log size of the target, the cap falls in step",
}


@dataclass(frozen=True)
class Weight:
    """A log weight with an upper bound, so that both the weight and its product with the target are bounded."""

    raw_log_weight: sp.Expr
    log_magnitude: sp.Expr | None
    unconstrained_target: sp.Expr = sp.S.Zero  # the target on the scale where it is tilted

    @classmethod
    def from_target(cls, target: SymbolicTarget, closed_form: sp.Expr = sp.S.Zero) -> Weight:
        """Return a tilt that is linear in `target.unconstrained_value`, with the slope that matches at the MLE."""
        return cls(
            closed_form - TILT_SLOPE * (target.unconstrained_value - TILT_ORIGIN),
            None if target.range is Range.PROBABILITY else target.log_magnitude,
            target.unconstrained_value,
        )

    @property
    def is_tilt(self) -> bool:
        return self.raw_log_weight.has(TILT_SLOPE)

    @property
    def unclipped_log_weight(self) -> sp.Expr:
        return self.raw_log_weight - LOG_WEIGHT_AT_MODE

    @property
    def max_log_weight(self) -> sp.Expr:
        return (
            sp.Integer(MAX_LOG_WEIGHT)
            if self.log_magnitude is None
            else MAX_LOG_WEIGHT - fmax(0, self.log_magnitude - LOG_TARGET_LIMIT)
        )

    @property
    def log_weight(self) -> sp.Expr:
        return fmin(self.unclipped_log_weight, self.max_log_weight)


def compute_bound_constants(
    weight: Weight, at_mode: Values, is_limited: bool, value_range: Range, variance: Array
) -> dict[sp.Basic, Array]:
    """Return each target's weight constants from `at_mode`. If `is_limited`, large targets are downweighted."""
    origin = evaluate(weight.unconstrained_target, at_mode)
    parts = evaluate_all([weight.raw_log_weight, sp.S(weight.log_magnitude or 0)], {**at_mode, TILT_ORIGIN: origin})
    origin, log_weight, log_magnitude = (np.broadcast_to(part, (len(variance), 1))[:, 0] for part in (origin, *parts))
    if not is_limited:
        log_magnitude = np.full_like(log_weight, NO_LIMIT)
    elif value_range is Range.REAL:
        # The target may be near 0 at the mode, so add its standard deviation for one observation.
        with np.errstate(all="ignore"):
            log_magnitude = np.logaddexp(log_magnitude, np.log(np.nan_to_num(variance)) / 2)
    return {TILT_ORIGIN: origin, LOG_WEIGHT_AT_MODE: log_weight, LOG_TARGET_LIMIT: log_magnitude}
