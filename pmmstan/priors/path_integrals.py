"""Priors for several parameters that are computed by integrating along a path."""

from collections.abc import Sequence

import numpy as np
import sympy as sp

from pmmstan.derivation.expansion import Expansion, TargetDerivatives
from pmmstan.derivation.parametric import ParametricGeometry, invert_symbolic_matrix
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.errors import ModelError
from pmmstan.priors.prior import TARGET_AT_MLE, Prior
from pmmstan.symbolic.algebra import simplify_expression
from pmmstan.symbolic.nodes import PathIntegral

MAX_PARAMETER_COUNT = 4


def derive_symbolic_expansion(geometry: ParametricGeometry) -> Expansion:
    if (parameter_count := len(geometry.space)) > MAX_PARAMETER_COUNT:
        raise ModelError(
            f"This prior needs I^-1 as a formula, for at most {MAX_PARAMETER_COUNT} parameters, not {parameter_count}."
        )
    return Expansion.from_tensors(
        invert_symbolic_matrix(geometry.information), geometry.third_derivatives, geometry.information_derivatives
    )


def build_path_integral(
    space: SymbolicSpace, velocity: Sequence[sp.Expr], rate: sp.Expr, length: sp.Expr, terminal_value: sp.Expr
) -> sp.Expr:
    """Return a path integral from the current parameters, in unconstrained coordinates so that it stays in `space`."""
    parts = (sp.Tuple(*velocity), rate, terminal_value)
    velocity, rate, terminal_value = (
        sp.S(part).subs(space.unconstrained_substitutions, simultaneous=True) for part in parts
    )
    return PathIntegral(
        sp.Tuple(*space.unconstrained_symbols),
        sp.Tuple(*space.inverse_transforms),
        velocity,
        rate,
        length,
        terminal_value,
    )


def solve_by_characteristics(geometry: ParametricGeometry, prior_name: str, base: sp.Expr) -> Prior:
    """Return the exact solution of the matching equation that equals `base` where the target equals its MLE."""
    if geometry.covariate_log_density != 0:
        raise ModelError("With several parameters in a covariate's law, use solver='tilt', not 'ode'.")
    space, target = geometry.space, geometry.aggregate_targets[0]
    expansion = derive_symbolic_expansion(geometry)
    # A positive target spans orders of magnitude along a path, so parametrise the path by its log.
    level, terminal_level = (
        (target.log_magnitude, sp.log(TARGET_AT_MLE)) if target.is_positive else (target.value, TARGET_AT_MLE)
    )
    gradient = np.array([simplify_expression(level.diff(symbol)) for symbol in space.symbols])
    hessian = np.array([[derivative.diff(symbol) for symbol in space.symbols] for derivative in gradient])
    if target.is_positive:
        hessian = hessian + np.outer(gradient, gradient)
    derivatives = TargetDerivatives(
        np.array([level]), gradient[None], np.array([(expansion.covariance * hessian).sum()])
    )
    variance = simplify_expression(expansion.compute_variance(derivatives)[0])
    residual = simplify_expression(
        expansion.compute_residual(prior_name, derivatives, np.zeros(len(space), dtype=int))[0]
    )
    direction = gradient @ expansion.covariance
    velocity = [
        simplify_expression(step) / variance * sp.exp(-log_jacobian)
        for step, (_, log_jacobian) in zip(direction, space.transforms, strict=True)
    ]
    log_density = build_path_integral(space, velocity, residual / variance, terminal_level - level, base)
    return Prior(log_density, "exact, along characteristics from the level set of the target at the MLE", base=base)
