"""The target as a symbolic expression: its derivatives, its range, and the conditions under which it is finite."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import sympy as sp

from pmmstan.derivation.conditional import ConditionalMoments
from pmmstan.derivation.functionals import evaluate_over_support, parse_integrand
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.errors import ModelError
from pmmstan.families.family import Family
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.algebra import depends_on, expand_log_abs
from pmmstan.symbolic.functions import fmax, fmin, where_positive
from pmmstan.symbolic.nodes import is_elementary
from pmmstan.symbolic.numpy_values import evaluate
from pmmstan.symbolic.parser import NONSMOOTH_FUNCTIONS
from pmmstan.targets import Target

_MIN_MAGNITUDE = sp.Float(1e-300)
_MAX_GROWTH_FACTOR = 1e6  # a power of log(y) grows by less than this factor over the support
_MAX_LOGIT = 700  # beyond this logit, a probability or its complement underflows


class Range(Enum):
    """The range of a target, which determines the scale of its tilt: identity, log or logit."""

    REAL = "real"
    POSITIVE = "positive"
    PROBABILITY = "probability"

    @property
    def limits(self) -> tuple[float, float]:
        return {Range.REAL: (-np.inf, np.inf), Range.POSITIVE: (0.0, np.inf), Range.PROBABILITY: (0.0, 1.0)}[self]

    def compute_scale_derivative(self, value: Array) -> Array:
        """Return the derivative of the identity, log or logit transform at `value`."""
        return (
            1 / {Range.REAL: np.ones_like(value), Range.POSITIVE: value, Range.PROBABILITY: value * (1 - value)}[self]
        )


@dataclass(frozen=True)
class SymbolicTarget:
    """A target and its derivatives with respect to the parameters."""

    value: sp.Expr
    log_magnitude: sp.Expr
    gradient: tuple[sp.Expr, ...]
    hessian: tuple[sp.Expr, ...]  # in row-major order
    range: Range
    conditions: tuple[sp.Expr, ...] = ()  # the target is infinite unless all are positive
    has_pole: bool = False
    has_bounded_growth: bool = False  # bounded, or growing so slowly that its mean is always finite

    @property
    def is_bounded(self) -> bool:
        return self.has_bounded_growth or self.range is Range.PROBABILITY

    @property
    def is_positive(self) -> bool:
        return self.range is not Range.REAL

    @property
    def unconstrained_value(self) -> sp.Expr:
        """The value on the identity, log or logit scale, according to `range`."""
        if self.range is not Range.PROBABILITY:
            return self.log_magnitude if self.is_positive else self.value
        logit = self.log_magnitude - expand_log_abs(1 - self.value, is_positive=True)
        return fmax(-_MAX_LOGIT, fmin(logit, _MAX_LOGIT))

    @property
    def guarded_value(self) -> sp.Expr:
        """`value`, or infinity where one of `conditions` is not positive."""
        value = self.value
        for condition in self.conditions:
            value = where_positive(condition, value, sp.oo)
        return value


def build_symbolic_target(
    value: sp.Expr, conditional: ConditionalMoments, target: Target, space: SymbolicSpace
) -> SymbolicTarget:
    """Return the expression `value` of `target` with its derivatives, range, poles and finiteness conditions."""
    family = conditional.family
    value_range, has_bounded_growth = _infer_range(family, target, value)
    conditions: tuple[sp.Expr, ...] = ()
    poles = (
        []
        if has_bounded_growth or (family.metadata.is_built_in and target.kind not in ("expression", "expectation"))
        else _find_poles(value, space)
    )
    needs_mean = target.kind == "mean" or (target.kind == "layer" and target.upper is None)
    if needs_mean and family.metadata.finite_mean_condition:
        conditions = (family.parse_expression(family.metadata.finite_mean_condition),)
    elif (needs_mean or target.kind == "expectation") and value_range is not Range.REAL:
        conditions, poles = tuple(poles), []
    symbolic_target = replace(
        differentiate_target(value, space.symbols, value_range, conditions, bool(poles)),
        has_bounded_growth=has_bounded_growth,
    )
    # A difference of limited means can round to below 0, and a quantile can fall on a point mass at 0.
    can_be_zero = target.kind == "layer" or (
        target.kind == "quantile"
        and family.metadata.scipy_distribution
        and family.metadata.scipy_distribution.zero_probability
    )
    return (
        replace(symbolic_target, log_magnitude=sp.log(fmax(value, _MIN_MAGNITUDE))) if can_be_zero else symbolic_target
    )


def _infer_range(family: Family, target: Target, value: sp.Expr) -> tuple[Range, bool]:
    """Return the range of `target`, and the value of `SymbolicTarget.has_bounded_growth`."""
    is_support_nonnegative, is_support_unit_interval = (
        bool(family.support_bounds[0].is_nonnegative),
        family.support_bounds == (0, 1),
    )
    if target.kind == "expectation":
        values = evaluate_over_support(family, parse_integrand(family, target))[1]
        minimum, maximum, median_magnitude = np.nanmin(values), np.nanmax(values), np.nanmedian(np.abs(values))
        value_range = Range.REAL if minimum < 0 else Range.POSITIVE if maximum > 1 else Range.PROBABILITY
        return value_range, bool(max(maximum, -minimum) < _MAX_GROWTH_FACTOR * max(median_magnitude, 1))
    if target.kind == "layer":
        return Range.POSITIVE, target.upper is not None
    if target.kind == "exceedance" or (target.kind != "expression" and is_support_unit_interval):
        return Range.PROBABILITY, False
    has_response_range = target.kind != "expression" and not (target.kind == "mean" and family.metadata.location)
    is_positive = value.is_positive or (has_response_range and is_support_nonnegative)
    return Range.POSITIVE if is_positive else Range.REAL, target.kind == "limited_mean" and is_support_nonnegative


def differentiate_target(
    value: sp.Expr,
    symbols: Sequence[sp.Symbol],
    value_range: Range,
    conditions: tuple[sp.Expr, ...] = (),
    has_pole: bool = False,
) -> SymbolicTarget:
    """Return `value` with its gradient and Hessian in `symbols`. Raise ModelError if it is not smooth in them."""
    if nonsmooth_parts := [part for part in value.atoms(*NONSMOOTH_FUNCTIONS) if depends_on(part, symbols)]:
        raise ModelError(f"The target must be smooth in the parameters, and {nonsmooth_parts[0]} is not.")
    gradient = tuple(value.diff(symbol) for symbol in symbols)
    hessian = tuple(derivative.diff(symbol) for derivative in gradient for symbol in symbols)
    return SymbolicTarget(
        value,
        expand_log_abs(value, value_range is not Range.REAL),
        gradient,
        hessian,
        value_range,
        conditions,
        has_pole,
    )


def _find_poles(value: sp.Expr, space: SymbolicSpace) -> list[sp.Expr]:
    """Return the denominators and gamma arguments that change sign, each signed to be positive where `value` is."""
    if not is_elementary(value):
        return []
    denominators = {power.base for power in value.atoms(sp.Pow) if power.exp.is_negative}
    denominators |= {sp.cos(call.args[0]) for call in value.atoms(sp.tan)}
    gamma_arguments = {call.args[0] for call in value.atoms(sp.gamma)}
    values = space.generate_test_values([value], 400, scale=3)
    poles = []
    for candidate in sorted(denominators | gamma_arguments, key=str):
        if (
            depends_on(candidate, space.symbols)
            and (candidate_values := evaluate(candidate, values)).min() < 0 < candidate_values.max()
        ):
            has_same_sign = (
                candidate in gamma_arguments or np.mean(np.sign(candidate_values * evaluate(value, values))) > 0
            )
            poles.append(candidate if has_same_sign else -candidate)
    return poles


def has_pole(value: sp.Expr, space: SymbolicSpace) -> bool:
    return bool(_find_poles(value, space))


VALUE = sp.Symbol("value", real=True)


def build_placeholder_target(value_range: Range) -> SymbolicTarget:
    """Return a target that is computed elsewhere, such as an average of rows, and enters expressions as `VALUE`."""
    return differentiate_target(VALUE, (), value_range)
