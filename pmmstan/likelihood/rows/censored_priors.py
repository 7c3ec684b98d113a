"""The factors that censoring and truncation add to a prior, in NumPy."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import sympy as sp

from pmmstan.derivation.censoring import TRUNCATION_LOSS
from pmmstan.derivation.rows import derive_link_derivatives
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives
from pmmstan.symbolic.numpy_values import evaluate


@dataclass(frozen=True, eq=False)
class RowFactor:
    """A prior factor that is a product over rows, and so is evaluated as a likelihood."""

    rows: RowLikelihood

    def compute_log_density(self, points: Array) -> Array:
        return self.rows.compute_log_likelihood(points)

    def compute_gradient(self, points: Array) -> Array:
        return self.rows.compute_scores(points)

    def __call__(self, point: Array) -> Derivatives:
        return self.rows.compute_derivatives(point)


@dataclass(frozen=True, eq=False)
class PseudoEventFactor(RowFactor):
    """Half a pseudo-event for each level whose rows are all censored on the same side."""

    event_weights: Array  # one for each row, and 0 unless the row is separated

    @classmethod
    def from_likelihood(cls, likelihood: RowLikelihood, event_weights: Array) -> PseudoEventFactor:
        model = likelihood.model
        assert isinstance(model, FamilyRows) and model.geometry.censoring_terms is not None
        (value,), scores, second_derivatives = derive_link_derivatives(
            model.geometry.censoring_terms.pseudo_event_prior, model.geometry.predictors
        )
        event_model = replace(
            model,
            geometry=replace(model.geometry, log_density=value, scores=scores, second_derivatives=second_derivatives),
        )
        return cls(
            replace(likelihood, model=event_model, censoring=None, frequency_weights=event_weights).select_rows(
                event_weights > 0
            ),
            event_weights,
        )


def build_truncation_factors(likelihood: RowLikelihood) -> list[TruncationFactor | RowFactor]:
    """Return the prior factors for truncation, or an empty list if no row is truncated."""
    if likelihood.censoring is None or not likelihood.censoring.is_truncated:
        return []
    factor = TruncationFactor.from_likelihood(likelihood)
    model, is_two_sided = likelihood.model, likelihood.censoring.truncation_intervals.kind_masks["between"]
    assert isinstance(model, FamilyRows) and model.geometry.censoring_terms is not None
    if (two_sided_prior := model.geometry.censoring_terms.two_sided_prior) is None or not is_two_sided.any():
        return [factor]
    geometry = replace(
        model.geometry,
        censoring_terms=replace(model.geometry.censoring_terms, log_probabilities={"between": two_sided_prior}),
    )
    return [
        factor,
        RowFactor(
            replace(factor.truncation_likelihood, model=replace(model, geometry=geometry)).select_rows(is_two_sided)
        ),
    ]


@cache
def _differentiate_factor(factor: sp.Expr, order: int) -> sp.Expr:
    return factor.diff((TRUNCATION_LOSS, order))


@dataclass(frozen=True, eq=False)
class TruncationFactor:
    """A function of TRUNCATION_LOSS, which is minus the mean log probability of the truncation intervals."""

    truncation_likelihood: RowLikelihood  # its log is -TRUNCATION_LOSS

    @classmethod
    def from_likelihood(cls, likelihood: RowLikelihood) -> TruncationFactor:
        assert likelihood.truncation_likelihood is not None
        return cls(
            replace(
                likelihood.truncation_likelihood,
                frequency_weights=likelihood.frequency_weights / likelihood.observation_count,
            )
        )

    def _evaluate_derivative(self, log_probability: Array | float, order: int) -> Array:
        """Return the log factor's derivative of this `order` with respect to `log_probability`."""
        model = self.truncation_likelihood.model
        assert (
            isinstance(model, FamilyRows)
            and model.geometry.censoring_terms
            and model.geometry.censoring_terms.truncation_prior
        )
        derivative = _differentiate_factor(model.geometry.censoring_terms.truncation_prior, order)
        return (-1) ** order * evaluate(derivative, {TRUNCATION_LOSS: np.maximum(-log_probability, 0)})

    def compute_log_density(self, points: Array) -> Array:
        return self._evaluate_derivative(self.truncation_likelihood.compute_log_likelihood(points), 0)

    def compute_gradient(self, points: Array) -> Array:
        return self._evaluate_derivative(self.truncation_likelihood.compute_log_likelihood(points), 1)[
            :, None
        ] * self.truncation_likelihood.compute_scores(points)

    def __call__(self, point: Array) -> Derivatives:
        value, gradient, hessian = self.truncation_likelihood.compute_derivatives(point)
        log_density, first, second = (self._evaluate_derivative(value, order) for order in range(3))
        return float(log_density), first * gradient, first * hessian + second * np.outer(gradient, gradient)
