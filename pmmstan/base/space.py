"""The parameter space, and its map from unconstrained coordinates.

*Parameters* are what the user sees. *Coefficients* are the same with each bounded parameter on its log or logit scale.
*Unconstrained* coordinates also have the differences between ordered thresholds on their log scales.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.derivation.rows import LINK_SCALE, Predictor
from pmmstan.families.family import Parameter
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.integrability_check import build_distant_axis_steps
from pmmstan.symbolic.numpy_values import evaluate


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """The names of the parameters, and the transforms between parameters, coefficients and unconstrained values."""

    names: tuple[str, ...]
    linked_parameters: Mapping[int, Predictor] = field(
        default_factory=dict
    )  # the parameters that have a link, by index

    def to_parameters(self, coefficients: Array) -> Array:
        return self._evaluate_links(coefficients, "from_link_scale")

    def to_coefficients(self, parameters: Array) -> Array:
        return self._evaluate_links(parameters, "to_link_scale")

    def compute_jacobians(self, parameters: Array) -> Array:
        """Return the derivative of each parameter with respect to its coefficient."""
        return self._evaluate_links(parameters, "jacobian", np.ones_like(parameters))

    def compute_log_jacobian_derivatives(self, parameters: Array) -> Array:
        """Return the derivative of the log of each Jacobian entry with respect to its coefficient."""
        return self._evaluate_links(parameters, "log_jacobian_derivative", np.zeros_like(parameters))

    def _evaluate_links(self, values: Array, expression_name: str, defaults: Array | None = None) -> Array:
        result = np.array(values, dtype=float) if defaults is None else defaults
        for index, predictor in self.linked_parameters.items():
            inputs: dict[sp.Basic, Any] = dict.fromkeys((predictor.symbol, LINK_SCALE), values[..., index])
            result[..., index] = evaluate(getattr(predictor, expression_name), inputs)
        return result

    @property
    def threshold_differences(self) -> Array:
        """The linear functions of the coefficients that must be positive, one in each row."""
        return np.zeros((0, len(self.names)))

    def unconstrain_thresholds(self, coefficients: Array) -> Array:
        """Return `coefficients` with each of `threshold_differences` on its log scale."""
        return coefficients

    def constrain_thresholds(self, unconstrained: Array) -> Array:
        """Invert `unconstrain_thresholds`."""
        return unconstrained

    def constrain(self, unconstrained: Array) -> Array:
        return self.to_parameters(self.constrain_thresholds(unconstrained))

    def unconstrain(self, parameters: Array) -> Array:
        return self.unconstrain_thresholds(self.to_coefficients(parameters))

    def compute_link_log_jacobian(self, parameters: Array) -> Array:
        """Return the log Jacobian determinant of `parameters` with respect to the coefficients."""
        return np.log(np.abs(self.compute_jacobians(parameters))).sum(-1)

    def compute_log_jacobian(self, parameters: Array) -> Array:
        """Return the log Jacobian determinant of `constrain`."""
        return self.compute_link_log_jacobian(parameters) + np.log(parameters @ self.threshold_differences.T).sum(-1)


@lru_cache(maxsize=256)
def build_parameter_space(parameters: tuple[Parameter, ...]) -> ParameterSpace:
    """Return the space of `parameters`, each of which is a constant predictor."""
    links = {index: Predictor(p, p.symbol, has_units=False) for index, p in enumerate(parameters) if p.is_bounded}
    return ParameterSpace(tuple(parameter.symbol.name for parameter in parameters), links)


@dataclass(frozen=True, eq=False)
class LaplaceApproximation:
    """A normal approximation in unconstrained coordinates. A *position* is standard normal under it."""

    space: ParameterSpace
    center: Array
    scale_matrix: Array

    def to_parameters(self, positions: Array) -> Array:
        return self.space.constrain(self.center + positions @ self.scale_matrix.T)

    def to_positions(self, parameters: Array) -> Array:
        return np.linalg.solve(self.scale_matrix, (self.space.unconstrain(parameters) - self.center).T).T

    def build_far_positions(self) -> Array:
        """Return positions far along each parameter's axis in both directions, and then the same a tenth further."""
        has_link = np.isin(np.arange(len(self.center)), list(self.space.linked_parameters))
        return build_distant_axis_steps(self.scale_matrix, has_link)
