"""The interface to the training responses, for residuals, model checks and export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.families.distributions import Distribution
from pmmstan.numerics.arrays import Array


@dataclass(frozen=True)
class PointwiseObservations:
    """Some training observations, with their log densities and predictive distributions."""

    name: str
    observed: Array
    is_count: bool
    # Returns each observation's log density and a new value of it, with the axes (draws, observations).
    evaluate_at: Callable[[Draws, np.random.Generator], tuple[Array, Array]]


class ScoreTests(Protocol):
    """Tests and influence measures from the score and the information, which need no refit."""

    @property
    def predictor(self) -> Array:
        """Each row's standardised linear predictor."""

    def compute_p_value(self, column: Array) -> float:
        """Return the p-value for adding `column` to the main formula, or NaN if the formula spans it."""

    def compute_cook_distances(self) -> Array:
        """Return Cook's distance for omitting one observation of each row."""


class ResponseModel(ABC):
    """The distribution of the training responses, given the parameters."""

    @abstractmethod
    def get_distribution(self, parameters: Array) -> Distribution:
        """Return the distribution of each training row, or one for all of them, at one parameter vector."""

    @abstractmethod
    def select_observations(self, indices: Array) -> PointwiseObservations:
        """Return the training observations in the rows at `indices`."""

    def build_score_tests(self, parameters: Array) -> ScoreTests | None:
        return None

    def compute_tangents(self, fitted_values: Array, score_tests: ScoreTests | None) -> Array:
        """Return columns that span the directions which estimation removes from the residuals."""
        return np.column_stack([np.ones(len(fitted_values)), fitted_values - fitted_values.mean()])
