"""Limits of expressions at points where direct evaluation gives 0 * inf or inf - inf."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sympy as sp

from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.algebra import depends_on
from pmmstan.symbolic.functions import where_positive
from pmmstan.symbolic.numpy_values import evaluate

# The first four are extreme on a log or logit scale, without overflow; the rest are extreme in any units.
_DISTANCES = 2.0 ** np.array([6, 7, 8, 9, 200, 300])
_GROWTH_TOLERANCE = 1e-6  # relative, between successive distances
_INFINITIES = (sp.oo, -sp.oo)


def evaluate_limit(function: Callable[[Array], Array], arguments: Array) -> Array:
    """Return `function(arguments)` elementwise, with its limit where an infinite argument gives NaN."""
    result = function(arguments)
    if not (is_indeterminate := np.isnan(result) & np.isinf(arguments)).any():
        return result
    previous = last = np.full(is_indeterminate.shape, np.nan)
    for distance in _DISTANCES:
        values = function(np.clip(arguments, -distance, distance))
        previous, last = np.where(np.isfinite(values), (last, np.broadcast_to(values, last.shape)), (previous, last))
    is_divergent = np.abs(last) > (1 + _GROWTH_TOLERANCE) * np.abs(previous)
    return np.where(is_indeterminate, np.where(is_divergent, np.copysign(np.inf, last), last), result)


def extend_to_zero(expr: sp.Expr, x: sp.Symbol, parameters: Sequence[sp.Symbol], y: Sequence[sp.Symbol]) -> sp.Expr:
    """Give each part of `expr` that is singular at x = 0, such as (x/a)**b, a branch with its limit from above.

    The derivatives in `parameters` are then those of the limit. No branch contains the responses `y`, so the density
    keeps its form. An expression that has no finite limit is returned unchanged.
    """
    is_nonzero = sp.Abs(x, evaluate=False)

    def is_singular(part: sp.Expr) -> bool:
        is_candidate = isinstance(part, sp.log) or (part.is_Pow and not (part.exp.is_Integer and part.exp > 0))
        return bool(is_candidate and part.args[0].has(x) and 0 in _list_branches(_find_limit(part.args[0], x, {})))

    def extend_part(part: sp.Expr) -> tuple[sp.Expr, bool]:
        """Also return whether `part` can still be infinite at 0, so that an enclosing part must take the limit."""
        if part.is_Atom or not part.has(x) or (isinstance(part, where_positive) and part.args[0] in (x, is_nonzero)):
            return part, False
        arguments, are_infinite = zip(*map(extend_part, part.args), strict=True)
        if not (any(are_infinite) or is_singular(part)):
            return part if arguments == part.args else part.func(*arguments), False
        limit = _find_limit(part, x, {})
        are_finite = [_is_finite(branch) for branch in _list_branches(limit)]
        needs_branch = all(are_finite) or (any(are_finite) and part.is_Pow)
        if needs_branch and depends_on(part, parameters) and not depends_on(part, y):
            return where_positive(is_nonzero, part, limit), not all(are_finite)
        return part if arguments == part.args else part.func(*arguments), not all(are_finite)

    extended = extend_part(expr)[0]
    return extended if extended != expr and any(map(_is_finite, _list_branches(_find_limit(expr, x, {})))) else expr


class _UnknownSignError(Exception):
    """The limit depends on the sign of the expression in `args[0]`."""


def _is_finite(expr: sp.Expr) -> bool:
    return not expr.has(sp.nan, sp.zoo, *_INFINITIES)


def _list_branches(expr: sp.Expr) -> list[sp.Expr]:
    is_branched = isinstance(expr, where_positive)
    return [branch for side in expr.args[1:] for branch in _list_branches(side)] if is_branched else [expr]


def _find_limit(expr: sp.Expr, x: sp.Symbol, signs: Mapping[sp.Expr, int]) -> sp.Expr:
    """Return the limit as x decreases to 0, or NaN, with a branch for each sign that matters and is not in `signs`."""

    def get_sign(factor: sp.Expr) -> int:
        if factor.is_extended_positive or factor.is_extended_negative:
            return 1 if factor.is_extended_positive else -1
        if factor.is_Mul:
            return int(np.prod([get_sign(inner) for inner in factor.args]))
        if factor not in signs:
            raise _UnknownSignError(factor)
        return signs[factor]

    def substitute_limit(part: sp.Expr) -> sp.Expr:
        if part.is_Atom or not part.has(x):
            return sp.S.Zero if part == x else part
        if isinstance(part, where_positive) and part.args[0] in (x, sp.Abs(x)):
            return substitute_limit(part.args[2])
        arguments = list(map(substitute_limit, part.args))
        infinities = [argument for argument in arguments if argument in _INFINITIES]
        if sp.nan in arguments:
            return sp.nan
        if part.is_Pow and arguments[0] in (0, sp.oo) and arguments[1] != 0:
            return sp.S.Zero if (arguments[0] == 0) == (get_sign(arguments[1]) > 0) else sp.oo
        if isinstance(part, sp.log) and arguments[0] == 0:
            return -sp.oo
        if not infinities:
            return part.func(*arguments)
        if part.is_Add:
            return sp.Add(*infinities)
        if part.is_Mul:
            return sp.nan if 0 in arguments else sp.oo * sp.prod(map(get_sign, arguments))
        if len(arguments) > 1:
            return sp.nan
        value = float(evaluate(part.func(argument := sp.Dummy(real=True)), {argument: float(infinities[0])}))
        return sp.Integer(value) if value.is_integer() else sp.S(value)

    try:
        return substitute_limit(expr)
    except _UnknownSignError as error:
        positive, negative = (_find_limit(expr, x, {**signs, error.args[0]: sign}) for sign in (1, -1))
        return positive if positive == negative else where_positive(error.args[0], positive, negative)
