"""Regularising priors for predictors along which the likelihood tends to a constant, where a flat prior is improper."""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
from scipy import special

from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives

_LINK_TEST_DISTANCE, _SCALED_TEST_DISTANCE = 20.0, 1e6
_SCORE_TOLERANCE = 0.01  # a score below this, at the test distance, counts as 0
_CONSTANT_POWER = 2  # makes a constant with two bounds uniform between them


@dataclass(frozen=True, eq=False)
class SechPrior:
    """For each predictor, sech((eta - center) / (2 scale)) to a power that is divided among the rows."""

    likelihood: RowLikelihood
    hyperparameters: Array  # a row of power, center and scale for each predictor

    def raise_powers(self, powers: Array) -> SechPrior:
        """Return a copy in which each predictor's power is at least its entry of `powers`."""
        return replace(
            self,
            hyperparameters=np.column_stack(
                [np.maximum(self.hyperparameters[:, 0], powers), self.hyperparameters[:, 1:]]
            ),
        )

    def _compute_terms(self, points: Array, order: int) -> list[Array]:
        """Return, for each predictor, the derivative of this `order` of each row's log density."""
        terms = []
        for block, (power, center, scale) in zip(self.likelihood.blocks, self.hyperparameters, strict=True):
            u = (block.evaluate_at(points) - center) / scale if power else np.zeros((*points.shape[:-1], 1))
            if order == 0:
                terms.append(power * (-np.abs(u) / 2 - np.log1p(np.exp(-np.abs(u)))))
            else:
                probability = special.expit(u)
                terms.append(
                    power / scale**order * (0.5 - probability if order == 1 else probability * (probability - 1))
                )
        return terms

    @property
    def _normalized_weights(self) -> Array:
        return self.likelihood.frequency_weights / self.likelihood.observation_count

    def _sum_log_density(self, points: Array) -> Array:
        return np.sum(
            [
                term[..., 0] if term.shape[-1] == 1 else term @ self._normalized_weights
                for term in self._compute_terms(points, 0)
            ],
            axis=0,
        )

    def _sum_gradient(self, points: Array) -> Array:
        return self.likelihood.assemble_gradient(self._compute_terms(points, 1), self._normalized_weights)

    def compute_log_density(self, points: Array) -> Array:
        return self.likelihood.map_points(self._sum_log_density, points)

    def compute_gradient(self, points: Array) -> Array:
        return self.likelihood.map_points(self._sum_gradient, points)

    def __call__(self, point: Array) -> Derivatives:
        second_derivatives = self._compute_terms(point, 2)
        triangle = [
            second_derivatives[j] * (j == r)
            for j, r in combinations_with_replacement(range(len(second_derivatives)), 2)
        ]
        return (
            float(self._sum_log_density(point)),
            self._sum_gradient(point),
            self.likelihood.assemble_hessian(triangle, self._normalized_weights),
        )


def compute_full_powers(likelihood: RowLikelihood) -> Array:
    """Return each predictor's standard power: its coefficient count, or _CONSTANT_POWER for a constant."""
    return np.array(
        [_CONSTANT_POWER if block.is_constant else len(block.indices) for block in likelihood.blocks], float
    )


def build_regularizing_prior(likelihood: RowLikelihood, initial_point: Array) -> SechPrior:
    """Build a sech prior for each predictor with its own formula, or whose score tends to 0 far from the point."""
    model, weights, etas = likelihood.model, likelihood.frequency_weights, likelihood.compute_etas(initial_point)
    if isinstance(model, CategoricalRows):
        return SechPrior(
            likelihood, np.tile([len(initial_point) / model.predictor_count, 0.0, 1.0], (model.predictor_count, 1))
        )
    hyperparameters, powers, second_derivatives = (
        [],
        compute_full_powers(likelihood),
        model.build_symmetric_matrix(likelihood.compute_terms(initial_point, 2)),
    )
    for k, block in enumerate(likelihood.blocks):
        eta, unit, distance = np.broadcast_to(etas[k], len(weights)), 1.0, _LINK_TEST_DISTANCE
        center = np.average(eta, weights=weights)
        if model.has_units[k]:
            # The scale combines the variance from one observation with the variance between rows.
            precision = np.average(np.abs(second_derivatives[..., k, k]) + 0 * weights, weights=weights)
            unit, distance = (
                np.sqrt(1 / precision + np.average((eta - center) ** 2, weights=weights)),
                _SCALED_TEST_DISTANCE,
            )
        distant_etas = [*etas[:k], eta + unit * distance * np.array([[-1.0], [1.0]]), *etas[k + 1 :]]
        with np.errstate(all="ignore"):
            is_flat = (
                np.abs(model.compute_terms(distant_etas, likelihood.responses, likelihood.v, (1,))[k]) * unit
                < _SCORE_TOLERANCE
            )
        is_required = is_flat.any() or (k > 0 and not block.is_constant)
        # If most scores tend to 0, the data do not determine a center and `initial_point` is arbitrary.
        if not model.has_units[k] and (model.is_logit[k] or (k > 0 and is_flat.mean(1).max() > 0.5)):
            center = 0.0
        hyperparameters.append([is_required * powers[k], center, unit])
    return SechPrior(likelihood, np.array(hyperparameters))
