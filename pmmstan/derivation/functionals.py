"""Each kind of target as an expression in a family's parameters: a closed form, or else a numerical node."""

from itertools import pairwise

import numpy as np
import sympy as sp

from pmmstan.derivation.conditional import ConditionalMoments
from pmmstan.errors import ModelError
from pmmstan.families.distributions import UNCONSTRAINED_RESPONSE
from pmmstan.families.family import Family
from pmmstan.symbolic.algebra import depends_on, stabilize_expression
from pmmstan.symbolic.functions import fmin, where_positive
from pmmstan.symbolic.nodes import Constant, Quadrature, ResponseQuadrature, Root, constrain_value
from pmmstan.symbolic.numpy_values import Values, evaluate
from pmmstan.symbolic.parser import parse
from pmmstan.targets import Target

PROBABILITY = Constant("probability", positive=True)
THRESHOLD, LAYER_UPPER_BOUND = Constant("threshold", real=True), Constant("layer_top", real=True)
_EXPONENTIAL = sp.Symbol("depth", positive=True)
_UNIFORM = sp.exp(-_EXPONENTIAL)  # uniform on (0, 1), and never rounded to 0
_UNCONSTRAINED_GRID = np.sinh(np.linspace(-6, 6, 24_001))  # unconstrained points at which y is evaluated


def get_target_arguments(target: Target) -> dict[sp.Basic, float]:
    """Return the numeric arguments of `target`, which are passed to the Stan program as data."""
    arguments = {
        PROBABILITY if target.kind == "quantile" else THRESHOLD: target.argument,
        LAYER_UPPER_BOUND: target.upper,
    }
    return {symbol: number for symbol, number in arguments.items() if number is not None}


def derive_target_expressions(conditional: ConditionalMoments, target: Target) -> tuple[sp.Expr, ...]:
    """Return `target` conditional on the covariates: one expression, or one per component of a vector mean."""
    family = conditional.family
    if target.kind == "expression":
        value = family.parse_expression(str(target.expression))
        if depends_on(value, [*family.response_symbols, *family.covariate_symbols]):
            raise ModelError(
                f"The target {target.expression!r} may use only the parameters, not y or a covariate. "
                "For the mean of an expression in y, use targets.expectation."
            )
        return (value,)
    if target.kind == "mean":
        return (family.parse_expression(family.metadata.location),) if family.metadata.location else conditional.means
    if family.metadata.is_quasi_likelihood or family.metadata.components:
        raise ModelError(f"The {family.name} family defines no univariate distribution, so it has no {target}.")
    if target.kind == "expectation":
        return (_derive_expectation(conditional, parse_integrand(family, target)),)
    if target.kind == "quantile":
        return (_derive_quantile(family, target, PROBABILITY),)
    if target.kind == "exceedance":
        return (_derive_exceedance(conditional, target),)
    if target.kind == "limited_mean":
        return (_derive_limited_mean(conditional, target, THRESHOLD),)
    upper_mean = (
        conditional.means[0] if target.upper is None else _derive_limited_mean(conditional, target, LAYER_UPPER_BOUND)
    )
    if target.upper is not None and family.survival and not (family.metadata.partial_mean or family.discrete):
        return (_integrate_survival(family, target, THRESHOLD, LAYER_UPPER_BOUND),)
    lower = family.support_bounds[0]
    lower_mean = _derive_limited_mean(conditional, target, THRESHOLD)
    return (upper_mean - (where_positive(THRESHOLD - lower, lower_mean, THRESHOLD) if lower.is_finite else lower_mean),)


def _derive_survival(family: Family, target: Target, threshold: sp.Expr) -> sp.Expr:
    if family.survival is None:
        raise ModelError(
            f"The {family.name} family has no closed form for {target}. Write the target as an expression in "
            "the parameters, or declare a Family with survival= in terms of t, or quantile= in terms of q."
        )
    return family.parse_expression(family.survival, t=threshold)


def _derive_exceedance(conditional: ConditionalMoments, target: Target) -> sp.Expr:
    if conditional.family.discrete and conditional.family.survival is None:
        return conditional.derive_expectation(where_positive(conditional.y - THRESHOLD, 1, 0))
    return _derive_survival(conditional.family, target, THRESHOLD)


def _derive_quantile(family: Family, target: Target, probability: sp.Expr) -> sp.Expr:
    if family.quantile is not None:
        return family.parse_expression(family.quantile, q=probability)
    if family.discrete:
        raise ModelError(
            f"A count's quantile is a step function, so there is no closed form for {target} that a prior can match. "
            "Use targets.exceedance, or the columns lower and upper, which are quantiles of a new count."
        )
    y = constrain_value(UNCONSTRAINED_RESPONSE, *family.support_bounds)[0]
    residual = _derive_survival(family, target, y) + probability - 1
    return y.xreplace({UNCONSTRAINED_RESPONSE: Root(residual, UNCONSTRAINED_RESPONSE)})


def _average_over_uniform(body: sp.Expr) -> sp.Expr:
    """Return the expectation of `body` over `_UNIFORM`."""
    return Quadrature(body, _EXPONENTIAL, -_EXPONENTIAL, -1, sp.oo, 1, 1)


def _integrate_survival(family: Family, target: Target, low: sp.Expr, high: sp.Expr) -> sp.Expr:
    """Return the integral of the survival function from `low` to `high`."""
    return (high - low) * _average_over_uniform(_derive_survival(family, target, low + (high - low) * _UNIFORM))


def _derive_limited_mean(conditional: ConditionalMoments, target: Target, t: sp.Symbol) -> sp.Expr:
    """Return E[min(y, t)]."""
    family, lower = conditional.family, conditional.family.support_bounds[0]
    if family.metadata.partial_mean:
        return family.parse_expression(family.metadata.partial_mean, t=t) + t * _derive_survival(family, target, t)
    if family.discrete:
        return conditional.build_numerical_expectation(fmin(conditional.y, t))
    if lower.is_finite:
        return lower + _integrate_survival(family, target, lower, t)
    cdf = 1 - _derive_survival(family, target, t)
    return t - where_positive(cdf, cdf * _average_over_uniform(t - _derive_quantile(family, target, cdf * _UNIFORM)), 0)


def parse_integrand(family: Family, target: Target) -> sp.Expr:
    """Return the expression in y of an expectation target. Raise ModelError if it is constant or undefined."""
    expr = stabilize_expression(parse(str(target.expression), {"y": family.response_symbols[0]}))
    if not expr.free_symbols:
        raise ModelError(f"{target} does not use y, so there is nothing to match.")
    y, values = evaluate_over_support(family, expr)
    # Ignore overflow at extreme values of y.
    if (is_undefined := ~np.isfinite(values) & (np.abs(y) < 1e2) & ((np.abs(y) > 1e-2) | (y == 0))).any():
        raise ModelError(
            f"{target} is undefined at y = {y[is_undefined][0]:.3g}, which is in the {family.name} family's support."
        )
    return expr


def evaluate_over_support(family: Family, expr: sp.Expr) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid that covers the support of `family` at every order of magnitude, and `expr` on that grid."""
    lower, upper = (bound.subs(family.constants) for bound in family.support_bounds)
    # A bound that depends on a covariate can have any value.
    lower, upper = lower if lower.is_number else -sp.oo, upper if upper.is_number else sp.oo
    y = evaluate(
        constrain_value(UNCONSTRAINED_RESPONSE, lower, upper)[0], {UNCONSTRAINED_RESPONSE: _UNCONSTRAINED_GRID}
    )
    y = np.unique(np.round(y)) if family.discrete else y[(y > float(lower)) & (y < float(upper))]
    y = (
        np.append(0.0, y)
        if family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability
        else y
    )
    return y, np.broadcast_to(evaluate(expr, {family.response_symbols[0]: y}), y.shape)


def _derive_expectation(conditional: ConditionalMoments, expr: sp.Expr) -> sp.Expr:
    family, y = conditional.family, conditional.y
    if family.discrete:
        return conditional.derive_expectation(expr)
    if expr.has(sp.floor):
        raise ModelError(
            "floor has too many discontinuities to integrate. Write the relevant ones with where_positive."
        )
    if expr.has(sp.Abs, where_positive) and depends_on(sp.Tuple(*family.support_bounds), family.covariate_symbols):
        raise ModelError(
            f"The expectation of {expr} needs a support that is the same in every row, unlike {family.support}. "
            "Use targets.exceedance or targets.limited_mean."
        )
    has_atom, breakpoints = (
        family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability,
        _find_breakpoints(family, expr),
    )
    if not (breakpoints or has_atom):
        return conditional.derive_expectation(expr)
    # Quadrature converges only where the integrand is smooth, so integrate between breakpoints.
    density = family.log_density_expression.args[1] if has_atom else family.log_density_expression
    total = family.parse_expression(str(has_atom)) * _select_branch(expr, {y: 0.0}).subs(y, 0) if has_atom else 0
    for endpoints in pairwise([family.support_bounds[0], *breakpoints, family.support_bounds[1]]):
        point, log_jacobian = constrain_value(UNCONSTRAINED_RESPONSE, *endpoints)
        branch = _select_branch(
            expr, {**family.constants, y: evaluate(point, {**family.constants, UNCONSTRAINED_RESPONSE: 0.0})}
        )
        body, log_density = (part.xreplace({y: point}) for part in (branch, density))
        total += ResponseQuadrature(
            body, UNCONSTRAINED_RESPONSE, log_density + log_jacobian, -sp.oo, sp.oo, 0, 1
        ) * int(branch != 0)
    return total


def _select_branch(expr: sp.Expr, values: Values) -> sp.Expr:
    """Return the smooth branch of the piecewise `expr` that applies at `values`."""
    expr = expr.replace(where_positive, lambda condition, a, b: a if evaluate(condition, values) > 0 else b)
    return expr.replace(sp.Abs, lambda argument: argument if evaluate(argument, values) > 0 else -argument)


def _find_breakpoints(family: Family, expr: sp.Expr) -> list[sp.Expr]:
    """Return the sorted values of y at which `expr` changes branch."""
    from scipy.optimize import brentq

    breakpoints = set()
    for test in {call.args[0] for call in expr.atoms(sp.Abs, where_positive)}:
        y, values = evaluate_over_support(family, test)
        for k in np.flatnonzero(
            np.diff(values > 0) & (y[:-1] > float(family.support_bounds[0].subs(family.constants)))
        ):
            root = brentq(
                lambda point, test=test: float(evaluate(test, {family.response_symbols[0]: point})),
                y[k],
                y[k + 1],
                xtol=1e-300,
            )
            breakpoints.add(sp.Rational(f"{root:.14g}"))
    return sorted(breakpoints)
