"""Selection of the prior, and of the method that solves its equation, for a model with named parameters."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import sympy as sp

from pmmstan.derivation.parametric import ParametricGeometry
from pmmstan.derivation.symbolic_target import Range, SymbolicTarget
from pmmstan.errors import ModelError
from pmmstan.families.family import Family
from pmmstan.priors.moment_matching import derive_moment_matching_prior
from pmmstan.priors.one_parameter import derive_exact_prior
from pmmstan.priors.path_integrals import solve_by_characteristics
from pmmstan.priors.prior import Prior
from pmmstan.priors.weights import TARGET_POWER, Weight
from pmmstan.spec import Spec
from pmmstan.symbolic.algebra import depends_on, drop_constants, expand_log_abs, factor_if_cheap
from pmmstan.symbolic.functions import where_positive
from pmmstan.symbolic.nodes import is_elementary

TILT_DESCRIPTION = "a local tilt at the MLE, which depends on the data"


def choose_prior(spec: Spec, family: Family, geometry: ParametricGeometry) -> Prior:
    if spec.prior == "flat":
        return Prior(sp.S.Zero, "flat in the declared parameters")
    if spec.prior == "jeffreys":
        return Prior(geometry.log_jeffreys, "the root of the information's determinant")
    has_one_parameter = len(geometry.space) == 1
    if spec.prior == "mm":
        return (
            derive_exact_prior(geometry, "mm", spec.solver == "ode")
            if has_one_parameter
            else derive_moment_matching_prior(geometry)
        )
    base, base_name = geometry.log_jeffreys, "Jeffreys' prior"
    if spec.base_prior is not None:
        base, base_name = family.parse_expression(spec.base_prior), "the given base prior"
        if depends_on(base, [*family.response_symbols, *family.covariate_symbols]):
            raise ModelError(f"base_prior={spec.base_prior!r} may use only the parameters.")
    if spec.each_row and geometry.row_target:
        weight = Weight.from_target(geometry.row_target)
        return Prior(base, f"{base_name}, reweighted for each row by {TILT_DESCRIPTION}", row_weight=weight)
    if len(geometry.aggregate_targets) > 1:
        return _build_declared_prior(spec, family, geometry, is_required=True)
    if has_one_parameter and spec.solver != "tilt":
        if spec.base_prior is not None:
            raise ModelError("With one parameter the prior is unique, so base_prior needs solver='tilt'.")
        return derive_exact_prior(geometry, spec.prior, spec.solver == "ode")
    if spec.solver == "ode":
        return solve_by_characteristics(geometry, spec.prior, base)
    target = geometry.aggregate_targets[0]
    if spec.base_prior is not None:
        return _add_tilt(Prior(base, base_name), target)
    if not family.metadata.is_built_in or family.metadata.components or spec.target.kind != "mean":
        return _build_tail_dependent_prior(spec, geometry, target)
    if spec.solver == "auto" and spec.prior in family.metadata.closed_form_priors and not family.fixed_values:
        return _build_declared_prior(spec, family, geometry)
    return _build_known_tail_prior(spec, family, geometry, target)


def _build_declared_prior(spec: Spec, family: Family, geometry: ParametricGeometry, is_required: bool = False) -> Prior:
    """Return the closed-form prior that `family` declares. With `is_required`, no other solver applies."""
    if is_required and (
        spec.solver != "auto" or spec.base_prior or spec.prior not in family.metadata.closed_form_priors
    ):
        raise ModelError("A vector's mean is matched in closed form. Other solvers need a single target.")
    form, target = family.metadata.closed_form_priors[spec.prior], geometry.aggregate_targets[0]
    base, factor = family.parse_expression(form.log_base), -sp.Rational(form.power) * target.log_magnitude
    if not form.has_weight_bound:
        return Prior(base + factor, "exact, in closed form", has_finite_mean=True)
    weight = Weight(factor, target.log_magnitude)
    solution = "in closed form, capped far out so that the mean is finite"
    return Prior(base + weight.log_weight, solution, base=base, weight=weight, has_finite_mean=True)


def _build_known_tail_prior(spec: Spec, family: Family, geometry: ParametricGeometry, target: SymbolicTarget) -> Prior:
    """Return the prior for the mean of a built-in family, whose tail behaviour is known without the data."""
    min_power = int(family.metadata.has_infinite_jeffreys_mean)
    exact_power = _find_exact_power(spec, geometry, target)
    is_closed_form = exact_power is not None and exact_power >= min_power
    power = exact_power if exact_power is not None and is_closed_form else sp.Integer(min_power)
    base = drop_constants(geometry.log_jeffreys - power * target.log_magnitude, geometry.space.symbols)
    name = "Jeffreys' prior" + {0: "", 1: " divided by the mean"}.get(
        power, f" divided by the mean to the power {power}"
    )
    prior = Prior(base, f"exact, in closed form: {name}", base_power=float(power), has_finite_mean=bool(min_power))
    return prior if is_closed_form else _add_tilt(replace(prior, solution=name), target)


def _add_tilt(base: Prior, target: SymbolicTarget) -> Prior:
    weight = Weight.from_target(target)
    log_density, solution = base.log_density + weight.log_weight, f"{base.solution}, with {TILT_DESCRIPTION}"
    return replace(
        base, log_density=log_density, solution=solution, base=base.log_density, weight=weight, has_finite_mean=True
    )


def _build_tail_dependent_prior(spec: Spec, geometry: ParametricGeometry, target: SymbolicTarget) -> Prior:
    """Return a prior whose power and weight bound are data, so one program serves every integrability check result."""
    base, powers = geometry.log_jeffreys, [0.0]
    if target.range is Range.POSITIVE:
        base -= TARGET_POWER * target.log_magnitude
        exact_power = _find_exact_power(spec, geometry, target)
        powers = [
            *([] if exact_power is None else [float(exact_power)]),
            0.0,
            *([1.0] if spec.target.kind == "mean" else []),
        ]
    name = "Jeffreys' prior, divided by a power of the target where its tails need that"
    return _add_tilt(Prior(base, name, candidate_powers=tuple(dict.fromkeys(powers))), target)


def _find_exact_power(spec: Spec, geometry: ParametricGeometry, target: SymbolicTarget) -> sp.Expr | None:
    """Return the c for which Jeffreys' prior divided by target**c solves the equation everywhere, or None."""
    parts = [*geometry.information.flat, *geometry.third_derivatives.flat, target.value]
    if spec.solver != "auto" or spec.family.covariates or not is_elementary(sp.Tuple(*parts)):
        return None
    values = geometry.space.generate_test_values(parts, 6)
    powers: list[float] = []
    for index in range(6):
        point = values | {symbol: values[symbol][index] for symbol in geometry.space.symbols}
        expansion, gradient = geometry.expand_at(point)
        derivatives = geometry.evaluate_target_derivatives(target, point, expansion)
        magnitude = derivatives.value if target.is_positive else 1.0
        powers.extend(
            expansion.compute_residual(spec.prior, derivatives, gradient)
            * magnitude
            / expansion.compute_variance(derivatives)
        )
    if not np.isfinite(powers).all():
        return None
    power = Fraction(powers[0]).limit_denominator(12) if target.is_positive else Fraction(0)
    return sp.Rational(power) if np.allclose(powers, float(power), rtol=0, atol=1e-8) else None


def restrict_support(log_density: sp.Expr, conditions: tuple[sp.Expr, ...]) -> sp.Expr:
    """Return `log_density` where all `conditions` are positive, and -inf elsewhere."""
    for condition in conditions:
        log_density = where_positive(condition, log_density, -sp.oo)
    return log_density


def derive_interval_prior(geometry: ParametricGeometry) -> sp.Expr:
    """Return Jeffreys' log prior without the powers of a scale or dispersion that other parameters contribute."""
    symbols, diagonal = geometry.space.symbols, [factor_if_cheap(entry) for entry in geometry.information.diagonal()]
    for index, symbol in enumerate(symbols):
        others = diagonal[:index] + diagonal[index + 1 :]
        factors = [entry.as_independent(symbol, as_Add=False)[1] for entry in others if depends_on(entry, [symbol])]
        are_powers = all(factor.as_base_exp()[0] == symbol and factor.free_symbols == {symbol} for factor in factors)
        if factors and are_powers and depends_on(diagonal[index], [symbol]):
            return drop_constants(
                geometry.log_jeffreys - expand_log_abs(sp.Mul(*factors), is_positive=True) / 2, symbols
            )
    return geometry.log_jeffreys
