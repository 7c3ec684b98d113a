"""Which posterior means a model with linear predictors has."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.derivation.rows import RowGeometry
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.determinant import Determinant
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.sech_prior import SechPrior
from pmmstan.likelihood.rows.tail_rates import TailRates, compute_tail_rates
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate

_TAIL_ETA = 30.0  # on the link scale, where the derivative of a log working weight has converged


@dataclass(frozen=True, eq=False)
class MeanExistence:
    """Tests which posterior means exist under a base prior with these determinant, leverage and sech terms."""

    likelihood: RowLikelihood
    geometry: RowGeometry
    mode: Array
    determinant: Determinant | None
    determinant_power: float
    leverage_coefficient: float
    sech_prior: SechPrior | None

    def __post_init__(self) -> None:
        vars(self)["get_tail_rates"] = cache(self.get_tail_rates)

    @property
    def _has_scale(self) -> bool:
        return any(not predictor.is_logit for predictor in self.geometry.predictors[1:])

    @property
    def _can_flatten(self) -> bool:
        """Whether an extreme dispersion flattens the likelihood for any data, as for a positive response."""
        return self._has_scale and self.geometry.family.support_bounds[0] != -sp.oo

    def _compute_log_weight_derivatives(self, side: Any) -> Array:
        """Return the derivative of each row's log working weight at eta = `side` * _TAIL_ETA."""
        assert self.determinant is not None
        values = self.likelihood.get_symbol_values(self.mode) | {self.geometry.eta: side * _TAIL_ETA}
        return np.nan_to_num(evaluate(self.determinant.glm.log_weight_derivatives[0], values))

    @cached_property
    def _determinant_rates(self) -> tuple[TailRates, TailRates]:
        """The rates without the decaying working weights, and the rates that such a weight adds to its row."""
        rates = self._compute_tail_rates(0, include_decay=False)
        left, right = (
            np.broadcast_to(
                np.maximum(-side * self.determinant_power * self._compute_log_weight_derivatives(side), 0),
                len(rates.left),
            )
            for side in (-1, 1)
        )
        return rates, TailRates(rates.columns, left, right)

    def get_tail_rates(self, k: int) -> TailRates:
        """Return the rates along predictor k, with the determinant replaced by its tangent at the mode."""
        return self._compute_tail_rates(k, include_decay=True)

    def _compute_tail_rates(self, k: int, include_decay: bool) -> TailRates:
        likelihood, determinant, prior_derivatives = self.likelihood, self.determinant, []
        for side in (-1, 1):
            derivative: Any = 0.0
            if determinant is not None and not k:
                weights = evaluate(determinant.glm.working_weight, likelihood.get_symbol_values(self.mode))
                weight_derivatives = self.determinant_power * self._compute_log_weight_derivatives(side)
                weight_derivatives = np.where(include_decay | (side * weight_derivatives > 0), weight_derivatives, 0.0)
                derivative = determinant.compute_leverages(weights)[0] * (
                    weight_derivatives + self.leverage_coefficient
                )
            if self.sech_prior is not None:
                power, _, scale = self.sech_prior.hyperparameters[k]
                # As a scale grows, so does the range of the location's coefficients, which offsets their leverages.
                leverages = (
                    likelihood.frequency_weights * np.square(likelihood.columns).sum(1)
                    if k and self.geometry.predictors[0].has_units
                    else 0.0
                )
                derivative = (
                    derivative
                    - side * power / (2 * scale) * likelihood.frequency_weights / likelihood.observation_count
                    + (side > 0) * leverages
                )
            prior_derivatives.append(derivative)
        return compute_tail_rates(
            likelihood, self.mode, k, (prior_derivatives[0], prior_derivatives[1]), self._has_scale
        )

    def is_exponential_mean_infinite(self, contrasts: Array, k: int = 0) -> Array:
        """Return whether E exp(row @ point) is infinite for each row of `contrasts`, in predictor k's coordinates."""
        if self._can_flatten:
            return np.ones(len(contrasts), dtype=bool)
        if self.determinant_power > 0 and not k:
            rates, determinant = self._determinant_rates
            return rates.is_exponential_mean_infinite(contrasts, determinant)
        return self.get_tail_rates(k).is_exponential_mean_infinite(contrasts)

    def is_target_mean_infinite(self, contrasts: list[Array]) -> Array:
        """Return whether each row's unbounded target has an infinite mean. `contrasts` has each predictor's columns."""
        geometry, link, row_count = self.geometry, LINKS[str(self.likelihood.spec.link)], max(map(len, contrasts))
        target = geometry.target
        if link.min_eta is not None:
            return np.ones(row_count, dtype=bool) if self._has_scale else self._is_pole_reachable(contrasts[0])
        if link.is_exponential and geometry.glm is not None:
            return self.is_exponential_mean_infinite(contrasts[0]) & contrasts[0].any(1)
        if self._can_flatten or target.has_pole or target.conditions:
            return np.ones(row_count, dtype=bool)
        is_infinite = np.zeros(row_count, dtype=bool)
        for k, (predictor, derivative) in enumerate(zip(geometry.predictors, target.gradient, strict=True)):
            if derivative != 0 and not (
                predictor.has_units
                or predictor.is_logit
                or predictor.name == geometry.family.metadata.boundary_parameter
            ):
                is_infinite |= self.is_exponential_mean_infinite(contrasts[k], k) & contrasts[k].any(1)
        return is_infinite

    def _is_pole_reachable(self, contrasts: Array) -> Array:
        from scipy.optimize import nnls

        # The pole is excluded only for a positive combination of data rows, whose likelihood vanishes there.
        likelihood = self.likelihood
        shape = likelihood.spec.family.fixed_values[str(likelihood.spec.regression.dispersion)]
        vanishes_fast = shape * likelihood.design.var_weights.min() > 1
        is_outside_cone = [
            nnls(likelihood.columns.T, contrast)[1] > 1e-9 * np.linalg.norm(contrast) for contrast in contrasts
        ]
        return np.array(is_outside_cone, dtype=bool) | (not vanishes_fast)
