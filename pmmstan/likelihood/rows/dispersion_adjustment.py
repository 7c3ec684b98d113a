"""Removes the dispersion from Jeffreys' prior for the coefficients, as restricted maximum likelihood would."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pmmstan.likelihood.rows.determinant import Determinant
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives
from pmmstan.symbolic.numpy_values import evaluate

# From the mode, on the log scale. The factor is constant beyond them, and so cannot make a posterior improper.
_NODE_OFFSETS = np.linspace(-3, 9, 25)


@dataclass(frozen=True, eq=False)
class DispersionAdjustment:
    """A factor in the dispersion alone: 1 / sqrt(det X'WX), with the coefficients and leverages held at `mode`.

    Where the working weights W depend on the dispersion, as a negative binomial's do, Jeffreys' prior penalises
    overdispersion once for each coefficient. No Stan program contains this factor.
    """

    determinant: Determinant
    mode: Array

    @cached_property
    def _spline(self) -> Any:
        from scipy.interpolate import CubicSpline

        likelihood, working_weight = self.determinant.likelihood, self.determinant.glm.working_weight
        leverages = self.determinant.compute_leverages(
            evaluate(working_weight, likelihood.get_symbol_values(self.mode))
        )[0]
        points = self.mode + np.outer(_NODE_OFFSETS, np.eye(len(self.mode))[-1])
        return CubicSpline(
            points[:, -1], -np.log(evaluate(working_weight, likelihood.get_symbol_values(points))) @ leverages / 2
        )

    def compute_log_density(self, points: Array) -> Array:
        return self._spline(np.clip(points[:, -1], *self._spline.x[[0, -1]]))

    def __call__(self, point: Array) -> Derivatives:
        clipped, axis = np.clip(point[-1], *self._spline.x[[0, -1]]), np.eye(len(point))[-1]
        value, derivative, curvature = (self._spline(clipped, order) for order in range(3))
        is_inside = clipped == point[-1]
        return float(value), is_inside * derivative * axis, is_inside * curvature * np.outer(axis, axis)
