"""Exact priors for one parameter: the paper's (2.4), (2.6) and (3.2)."""

import sympy as sp

from pmmstan.derivation.parametric import ParametricGeometry
from pmmstan.priors.prior import INTEGRATION_ORIGIN, Prior
from pmmstan.symbolic.algebra import depends_on, drop_constants, expand_log_abs, factor_if_cheap, find_antiderivative
from pmmstan.symbolic.nodes import Named, OuterIntegral, is_elementary, name_if_numerical


def integrate_skewness(information: sp.Expr, third: sp.Expr, symbol: sp.Symbol) -> sp.Expr | None:
    """Return the integral of a3 / I, that is `third` / `information`, or None if it is not elementary."""
    if not is_elementary(information + third):
        return None
    information_derivative = information.diff(symbol)
    if information_derivative != 0 and not depends_on(
        ratio := factor_if_cheap(third / information_derivative), [symbol]
    ):
        return ratio * expand_log_abs(information, is_positive=True)
    if (direct := find_antiderivative(third / information, symbol)) is not None:
        return direct
    remainder = find_antiderivative((third + information_derivative) / information, symbol)
    return None if remainder is None else remainder - expand_log_abs(information, is_positive=True)


def derive_exact_prior(geometry: ParametricGeometry, prior_name: str, force_ode: bool) -> Prior:
    """Return the prior `prior_name` in closed form, or as an ODE if it has none or `force_ode` is true."""
    (symbol,), information, third = (
        geometry.space.symbols,
        geometry.information[0, 0],
        geometry.third_derivatives[0, 0, 0],
    )
    closed_form, log_prior_derivative = None, -third / (2 * information)
    if prior_name == "aup":
        closed_form = expand_log_abs(information, is_positive=True)
        information_derivative = name_if_numerical(information.diff(symbol), "information_slope", "The derivative of I")
        log_prior_derivative = information_derivative / information
    elif (integral := integrate_skewness(information, third, symbol)) is not None:
        closed_form = -integral / 2
    target_term = sp.S.Zero
    if prior_name != "mm":
        target = geometry.aggregate_targets[0]
        target_derivative = name_if_numerical(
            factor_if_cheap(target.gradient[0]), "target_slope", "The target's derivative"
        )
        if geometry.covariate_log_density == 0:
            # Kept out of the ODE, which then stays regular where the target's derivative is 0.
            target_term = -expand_log_abs(target_derivative) / (2 if prior_name == "pmm" else 1)
        else:
            second_derivative = name_if_numerical(
                target.hessian[0] + 2 * geometry.covariate_cross_terms[0, 0], "target_bend", "b2 of (S6)"
            )
            log_prior_derivative -= second_derivative / (2 * target_derivative)
            remainder = (
                find_antiderivative(second_derivative / target_derivative, symbol)
                if is_elementary(second_derivative / target_derivative)
                else None
            )
            closed_form = None if closed_form is None or remainder is None else closed_form - remainder / 2
    if closed_form is not None and not force_ode:
        log_density = drop_constants(closed_form + target_term, [symbol])
        return Prior(log_density, "exact, in closed form" + ("" if is_elementary(log_density) else " up to quadrature"))
    ((value, log_jacobian),), (unconstrained,) = geometry.space.transforms, geometry.space.unconstrained_symbols
    rate = Named(
        log_prior_derivative, "log_prior_slope", "The slope of the part of the log prior that the ODE accumulates"
    )
    if value == unconstrained:
        value = unconstrained = symbol
    outer_integral = OuterIntegral(
        sp.exp(log_jacobian) * rate.subs(symbol, value),
        unconstrained,
        INTEGRATION_ORIGIN,
        geometry.space.inverse_transforms[0],
    )
    return Prior(outer_integral + drop_constants(target_term, [symbol]), "exact, by inner quadrature and an outer ODE")
