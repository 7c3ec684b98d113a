"""Ghosh and Liu's moment matching prior for several parameters: the solution of the system (2.5), if one exists."""

import numpy as np
import sympy as sp

from pmmstan.derivation.parametric import ParametricGeometry
from pmmstan.errors import ModelError
from pmmstan.priors.path_integrals import build_path_integral, derive_symbolic_expansion
from pmmstan.priors.prior import Prior
from pmmstan.symbolic.algebra import drop_constants, factor_if_cheap, find_antiderivative, simplify_expression
from pmmstan.symbolic.nodes import is_elementary

NO_SOLUTION_MESSAGE = (
    "The 'mm' prior does not exist for this model: the paper's system (2.5) has no solution. "
    "Use 'pmm', which needs only one equation."
)


def derive_moment_matching_prior(geometry: ParametricGeometry) -> Prior:
    space = geometry.space
    values = space.generate_test_values([*geometry.information.flat, *geometry.third_derivatives.flat], 2)
    points = np.column_stack([values[symbol] for symbol in space.symbols])

    def compute_gradients(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log prior gradient that (2.5) requires, and that of Jeffreys' prior."""
        expansion, jeffreys_gradient = geometry.expand_at(values | space.bind_parameters(point))
        return -expansion.third_derivative_contraction / 2, jeffreys_gradient

    if all(np.allclose(*compute_gradients(point), rtol=1e-7, atol=1e-9) for point in points):
        return Prior(geometry.log_jeffreys, "exact; here it is Jeffreys' prior")
    for point in points:
        steps = 1e-4 * np.eye(len(space))
        jacobian = (
            np.array([compute_gradients(point + step)[0] - compute_gradients(point - step)[0] for step in steps]) / 2e-4
        )
        if not np.allclose(jacobian, jacobian.T, rtol=1e-4, atol=1e-5 * (1 + np.abs(jacobian).max())):
            raise ModelError(NO_SOLUTION_MESSAGE)
    gradient = [
        simplify_expression(-entry / 2) for entry in derive_symbolic_expansion(geometry).third_derivative_contraction
    ]
    for start in (sp.S.Zero, geometry.log_jeffreys) if is_elementary(sp.Tuple(*gradient)) else ():
        potential = start
        for symbol, derivative in zip(space.symbols, gradient, strict=True):
            part = find_antiderivative(factor_if_cheap(derivative - potential.diff(symbol)), symbol)
            if part is None:
                break
            potential += part
        else:
            return Prior(drop_constants(potential, space.symbols), "exact, in closed form")
    # The integral of a gradient field is path-independent, so use the straight line to the origin.
    velocity = [-sp.Symbol(f"start_{k}") for k in range(len(space))]
    rate = -sum(
        derivative * sp.exp(log_jacobian) * step
        for derivative, (_, log_jacobian), step in zip(gradient, space.transforms, velocity, strict=True)
    )
    path = build_path_integral(space, velocity, rate, sp.S.One, sp.S.Zero)
    log_density = path.xreplace({-step: start for step, start in zip(velocity, space.inverse_transforms, strict=True)})
    return Prior(log_density, "exact, by an ODE along a straight path")
