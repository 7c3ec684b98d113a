"""Expectations in a location-scale family, which reduce to constants that are computed once by quadrature."""

from dataclasses import dataclass

import numpy as np
import sympy as sp

from pmmstan.families.distributions import UNCONSTRAINED_RESPONSE, build_unconstrained_density
from pmmstan.families.family import Family
from pmmstan.symbolic.algebra import depends_on, factor_if_cheap, separate_terms, stabilize_expression
from pmmstan.symbolic.nodes import ResponseQuadrature
from pmmstan.symbolic.numpy_values import evaluate_all

STANDARD_VARIABLE = sp.Symbol("u", real=True)


@dataclass(frozen=True)
class LocationScale:
    """y is `response` evaluated at location + scale * u, and the `log_density` of u contains no other symbol."""

    response: sp.Expr
    location: sp.Expr
    scale: sp.Expr
    log_density: sp.Expr

    def derive_expectation(self, expr: sp.Expr, y: sp.Symbol) -> sp.Expr | None:
        """Return E[expr], or None if it does not reduce to finite moments of u."""
        standardised = _standardise_expression(
            stabilize_expression(expr.xreplace({y: self.response})), self.location, self.scale
        )
        terms = separate_terms(standardised, [STANDARD_VARIABLE])
        if any(atom.free_symbols - {STANDARD_VARIABLE} for atom in terms):
            return None
        integrands = [*terms, *(sp.Abs(atom, evaluate=False) for atom in terms)]
        nodes = [
            ResponseQuadrature(integrand, STANDARD_VARIABLE, self.log_density, -sp.oo, sp.oo, 0, 1)
            for integrand in integrands
        ]
        moments, absolute_moments = np.reshape(evaluate_all(nodes, {}), (2, -1))
        if not np.isfinite(moments).all() or np.isinf(absolute_moments).any():
            return None
        # Group terms by their symbolic factor, so that a total that cancels can be recognised as 0.
        totals: dict[sp.Expr, list[float]] = {}
        for coefficient, moment, magnitude in zip(
            terms.values(), moments, np.fmax(absolute_moments, np.abs(moments)), strict=True
        ):
            for term in sp.Add.make_args(coefficient):
                number, formula = term.as_independent(STANDARD_VARIABLE, *term.free_symbols, as_Add=False)
                total = totals.setdefault(formula, [0.0, 0.0])
                total[0] += float(number) * moment
                total[1] += abs(float(number)) * magnitude
        return sp.Add(
            *(
                formula * _rationalise(total)
                for formula, (total, magnitude) in totals.items()
                if abs(total) > 1e-11 * magnitude
            )
        )


def _rationalise(value: float) -> sp.Expr:
    """Return `value` as a fraction with denominator at most 100 if one matches, and otherwise as a Float."""
    rational = sp.Rational(value).limit_denominator(100)
    return rational if abs(rational - value) < 1e-11 * abs(value) else sp.Float(value)


def _is_linear(part: sp.Expr) -> bool:
    return depends_on(part, [UNCONSTRAINED_RESPONSE]) and not depends_on(
        part.diff(UNCONSTRAINED_RESPONSE), [UNCONSTRAINED_RESPONSE]
    )


def _standardise_expression(expr: sp.Expr, location: sp.Expr, scale: sp.Expr) -> sp.Expr:
    """Substitute location + scale * u for the unconstrained response in `expr`."""
    if _is_linear(expr):
        return factor_if_cheap(expr.diff(UNCONSTRAINED_RESPONSE) * scale) * STANDARD_VARIABLE + factor_if_cheap(
            expr.xreplace({UNCONSTRAINED_RESPONSE: location})
        )
    if not depends_on(expr, [UNCONSTRAINED_RESPONSE]):
        return expr
    first, *others = (_standardise_expression(part, location, scale) for part in expr.args)
    # Factoring extracts the scale from a sum such as s**2 + (s*u)**2.
    if isinstance(expr, sp.log):
        return stabilize_expression(sp.log(factor_if_cheap(first)))
    return expr.func(factor_if_cheap(first) if expr.is_Pow else first, *others)


def detect_location_scale(family: Family) -> LocationScale | None:
    """Return the location-scale form of `family` on the unconstrained scale of y, or None if it has none."""
    if family.discrete or len(family.response_symbols) > 1:
        return None
    response, log_density = build_unconstrained_density(family)
    linear_parts = (part for part in sp.preorder_traversal(log_density) if _is_linear(part))
    roots = (
        -part.xreplace({UNCONSTRAINED_RESPONSE: sp.S.Zero}) / part.diff(UNCONSTRAINED_RESPONSE) for part in linear_parts
    )
    for location in dict.fromkeys(roots):
        # The density at the location is a constant divided by the scale.
        log_density_at_location = _standardise_expression(log_density, location, sp.S.Zero)
        symbols = log_density_at_location.free_symbols
        log_scale = -sp.Add(
            *(
                coefficient * atom
                for atom, coefficient in separate_terms(log_density_at_location, symbols).items()
                if atom != 1
            )
        )
        scale = sp.exp(log_scale)
        standardised = _standardise_expression(log_density, location, scale) + log_scale
        terms = separate_terms(standardised, standardised.free_symbols, expand_powers=False)
        standardised = sp.Add(*(coefficient * atom for atom, coefficient in terms.items()))
        if standardised.free_symbols == {STANDARD_VARIABLE}:
            return LocationScale(response, location, scale, standardised)
    return None
