"""The uncertainty of Pearson's dispersion, which the intervals of a quasi-likelihood include."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array, generate_golden_sequence
from pmmstan.numerics.optimize import Derivatives

_MAX_DEVIANCE = 1e12  # past this, the factor and the likelihood cancel to within rounding


@dataclass(frozen=True, eq=False)
class UncertainDispersion:
    """The factor that integrates out a dispersion whose posterior is scaled inverse chi-squared.

    For a log likelihood that is quadratic, it turns the normal posterior of the coefficients into Student's t on the
    residual degrees of freedom. No Stan program contains it.
    """

    likelihood: RowLikelihood  # divided by Pearson's dispersion
    initial_point: Array

    @property
    def _residual_degrees(self) -> float:
        return float(self.likelihood.design.freq_weights.sum() - self.likelihood.column_count)

    @property
    def _total_degrees(self) -> float:
        return self._residual_degrees + self.likelihood.column_count

    @cached_property
    def _supremum(self) -> float:
        return self.likelihood.maximize(self.initial_point).value

    def _compute_deviance(self, points: Array) -> Array:
        return np.maximum(2 * (self._supremum - self.likelihood.compute_log_likelihood(points)), 0)

    def compute_log_density(self, points: Array) -> Array:
        deviance = self._compute_deviance(points)
        log_factor = (deviance - self._total_degrees * np.log1p(deviance / self._residual_degrees)) / 2
        return np.where(deviance < _MAX_DEVIANCE, log_factor, -np.inf)

    def compute_precision_ratios(self, points: Array) -> Array:
        """Return the factor that multiplies the likelihood's score at each point."""
        return self._total_degrees / (self._residual_degrees + self._compute_deviance(points))

    def draw_ratios(self, points: Array) -> Array:
        """Draw a dispersion from its conditional posterior at each point, divided by Pearson's."""
        chi_squares = special.chdtri(self._total_degrees, generate_golden_sequence(len(points)))
        return (self._residual_degrees + self._compute_deviance(points)) / chi_squares

    def __call__(self, point: Array) -> Derivatives:
        """Return zeros, so that the mode stays that of the fixed dispersion."""
        return 0.0, np.zeros(len(point)), np.zeros((len(point),) * 2)
