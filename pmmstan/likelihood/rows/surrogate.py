"""The surrogate that replaces the log determinant during sampling. Importance weights correct the difference."""

from dataclasses import dataclass, replace

import numpy as np

from pmmstan.likelihood.rows.determinant import Determinant
from pmmstan.likelihood.term_prior import NormalApproximation
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate, evaluate_all

_MAX_TANGENT_ERROR = 0.15  # columns**1.5 / rows, which is about the standard deviation of the tangent's error
_MAX_TANGENT_LEVERAGE = 0.2  # above this, a level is so rare that the determinant is curved at any row count
_MIN_CURVATURE_FRACTION = 0.7  # continuous covariates give less, and then the correction only costs time
_TEST_PAIR_COUNT = 8  # pairs of opposite points, at which the determinant's curvature is measured


@dataclass(frozen=True, eq=False)
class DeterminantSurrogate:
    """`linear_coefficients @ point`, plus the rows' log working weights times `leverages`, unless that is empty.

    With the hat values this is exact for a model of one factor, and keeps the posterior proper for a level
    without events.
    """

    determinant: Determinant
    linear_coefficients: Array
    leverages: Array
    log_determinant_at_mode: float  # exact

    @classmethod
    def from_tangent(cls, determinant: Determinant, approximation: NormalApproximation) -> DeterminantSurrogate:
        value, gradient, _ = determinant(approximation.point)
        return cls(determinant, gradient, np.zeros(0), value)

    def add_curvature(self, approximation: NormalApproximation) -> DeterminantSurrogate:
        """Return the tangent plus the fraction of the hat values that matches the determinant's mean curvature."""
        determinant, likelihood, glm = self.determinant, self.determinant.likelihood, self.determinant.glm
        leverages = determinant.compute_leverages(
            evaluate(glm.working_weight, likelihood.get_symbol_values(approximation.point))
        )[0]
        is_linear = (
            likelihood.column_count**1.5 < _MAX_TANGENT_ERROR * likelihood.observation_count
            and (leverages / likelihood.frequency_weights).max() < _MAX_TANGENT_LEVERAGE
        )
        if is_linear or glm.log_weight_derivatives[1] == 0:
            return self
        steps = (
            np.random.default_rng(0).normal(size=(_TEST_PAIR_COUNT, len(approximation.point)))
            @ approximation.covariance_factor.T
        )
        changes = np.abs(likelihood.columns @ steps[:, : likelihood.column_count].T).max(1)
        steps *= min(1.0, likelihood.compute_max_step(approximation.point, changes) / 2)
        points = approximation.point + np.vstack([0 * approximation.point, steps, -steps])
        correction = replace(self, linear_coefficients=0 * self.linear_coefficients, leverages=leverages)
        exact, approximate = determinant.evaluate_at(points, approximation)[:, 0], correction.evaluate_at(points)
        fraction = min(np.mean(exact - exact[0]) / np.mean(approximate - approximate[0]), 1.0)
        if not fraction > _MIN_CURVATURE_FRACTION:
            return self
        return replace(
            self,
            linear_coefficients=self.linear_coefficients - fraction * correction.compute_gradients(points[:1])[0],
            leverages=fraction * leverages,
        )

    def evaluate_at(self, points: Array) -> Array:
        likelihood, log_weight = self.determinant.likelihood, self.determinant.glm.log_weight

        def evaluate_correction(batch: Array) -> Array:
            return evaluate(log_weight, likelihood.get_symbol_values(batch)) @ self.leverages

        return points @ self.linear_coefficients + (
            likelihood.map_points(evaluate_correction, points) if self.leverages.size else 0.0
        )

    def compute_gradients(self, points: Array) -> Array:
        likelihood, (eta_derivative, _, dispersion_derivative) = (
            self.determinant.likelihood,
            self.determinant.glm.log_weight_derivatives,
        )

        def evaluate_correction(batch: Array) -> Array:
            return likelihood.assemble_gradient(
                evaluate_all([eta_derivative, dispersion_derivative], likelihood.get_symbol_values(batch)),
                self.leverages,
            )

        return self.linear_coefficients + (
            likelihood.map_points(evaluate_correction, points) if self.leverages.size else 0 * points
        )
