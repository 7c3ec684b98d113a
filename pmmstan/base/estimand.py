"""The interface of an estimand: a function of the parameters for each predicted row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import VALUE, Range, build_placeholder_target
from pmmstan.families.distributions import Distribution
from pmmstan.numerics.arrays import Array
from pmmstan.priors.weights import Weight
from pmmstan.symbolic.numpy_values import Values

_MAX_SIMULATED_FREQUENCY = 16  # observations drawn for one row; a larger sum is approximately normal


@dataclass(frozen=True, eq=False)
class RowMetadata:
    """What is known of the predicted rows apart from their values. Each array has an entry for each label."""

    index: pd.Index
    is_missing: Array
    is_inestimable: Array  # as for an empty cell of an interaction
    frequency_weights: Array
    trial_counts: Array  # converts a row's mean to the count of one observation
    levels: pd.Index | None = None  # of a categorical response: each row of data has consecutive rows for them

    @classmethod
    def from_index(cls, index: pd.Index, **fields: Any) -> RowMetadata:
        """Return complete, estimable and unweighted rows, except as `fields` specify."""
        all_false, ones = np.zeros(len(index), dtype=bool), np.ones(len(index))
        return replace(cls(index, all_false, all_false, ones, ones), **fields)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def level_count(self) -> int:
        """The number of predicted rows for each row of data."""
        return 1 if self.levels is None else len(self.levels)


def expand_index(index: pd.Index, levels: pd.Index, name: str = "level") -> pd.MultiIndex:
    """Return `index` with each label repeated for each of `levels`, which form a further index level."""
    parts = [index.get_level_values(k).repeat(len(levels)) for k in range(index.nlevels)]
    codes = pd.Categorical.from_codes(np.tile(np.arange(len(levels)), len(index)), levels, ordered=True)
    return pd.MultiIndex.from_arrays([*parts, codes], names=[*index.names, name])


@dataclass(frozen=True)
class PlugIns:
    """The estimand at the MLE. Where `has_no_mle` is true, `value` is a limit or NaN."""

    value: Array
    corrected: Array
    has_no_mle: Array


@dataclass(frozen=True)
class WeightRule:
    """How draws under the base prior are reweighted for an estimand, in the symbols of `get_symbol_values`."""

    weight: Weight | None = None
    value: sp.Expr = VALUE
    log_magnitude: sp.Expr | None = None  # log |value|, in a form that does not overflow
    is_unbounded: bool = True  # whether the weight bound must also bound the product of weight and value
    undefined_code: StatusCode | None = StatusCode.OUTSIDE_MODEL  # for a row whose weight is 0 at the mode
    log_factor: sp.Expr | None = None  # an unbounded log weight that replaces `weight`


class ObservationModel:
    """The distribution of a new observation in each predicted row. This base class has none."""

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution | None:
        """Return the distribution of the rows at `indices`, at all draws or at each row's `draw_indices`."""
        return None

    @property
    def is_indicator(self) -> bool:
        """Whether a new observation is 0 or 1, and the estimand is the probability of 1."""
        return False

    def compute_exact_intervals(self, probabilities: Array) -> dict[str, Array]:
        """Return calibrated quantiles of the "target" and of a new "observation", where they have a closed form."""
        return {}

    def draw_totals(
        self, indices: Array, frequency_weights: Array, draws: Draws, generator: np.random.Generator
    ) -> Array | None:
        """For each draw, return the sum of new observations in each row, given a column of `frequency_weights`."""
        if (distribution := self.get_distribution(indices, draws)) is None:
            return None
        counts = np.clip(np.ceil(frequency_weights), 1, _MAX_SIMULATED_FREQUENCY)
        total = sum(np.where(k < counts, distribution.draw_values(generator), 0.0) for k in range(int(counts.max())))
        if (counts == frequency_weights).all():
            return np.asarray(total)
        mean = distribution.mean()
        return frequency_weights * mean + np.sqrt(frequency_weights / counts) * (total - counts * mean)

    def draw_labels(self, parameters: Array, generator: np.random.Generator) -> pd.DataFrame:
        """For a categorical response, return a new label for each draw and each row of data."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimand(ABC):
    """A function of the parameters for each row. `matching.MatchedEstimand` derives its weight and plug-in."""

    rows: RowMetadata
    range: Range = Range.REAL
    weight_rule: WeightRule = field(default_factory=WeightRule)

    @abstractmethod
    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        """Return the values of the rows at `indices`, with the shape (rows, draws)."""

    @abstractmethod
    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        """Return every row's value and derivatives at `point`."""

    @abstractmethod
    def find_infinite_means(self) -> Array:
        """Return which rows have no finite posterior mean under the base prior."""

    def get_symbol_values(self, indices: Array, draws: Draws) -> Values:
        """Return the values of the symbols in `weight_rule`, as arrays that broadcast to (rows, draws)."""
        return {VALUE: self.evaluate_at(indices, draws)}

    @property
    def observations(self) -> ObservationModel:
        return self if isinstance(self, ObservationModel) else ObservationModel()

    @property
    def fixed_bounds(self) -> Array:
        """For each row, the two interval bounds if the data leave them at the estimand's limits, and otherwise NaN."""
        return np.full((len(self.rows), 2), np.nan)

    def compute_plug_ins(self) -> PlugIns | None:
        """Return the plug-in estimates, if they are not simply the values at the MLE or at its limit."""
        return None

    def find_diagnostics(self) -> list[Diagnostic]:
        """Return any diagnostics that follow neither from `rows` nor from the weights."""
        return []

    def find_extrapolation(self, draws: Draws, log_weights: Array) -> list[Diagnostic]:
        """Return diagnostics for rows that depend on an unobserved range of the response, given the posterior."""
        return []

    def get_linear_forms(self, indices: Array) -> Array | None:
        """If each row depends on only one linear function of the first few parameters, return those functions."""
        return None

    def reduce_variance(self, values: Array) -> Array:
        """Return values at the draws with the same posterior mean and, if possible, a finite variance."""
        return values

    def is_ratio_infinite(self, numerator: Array, denominator: Array, is_odds: bool) -> bool:
        """Return whether the ratio of two weighted sums of the rows, or of their odds, may have no posterior mean."""
        return True


def build_tilt_rule(value_range: Range) -> WeightRule:
    """Return the rule that tilts an estimand on the scale of `value_range`."""
    return WeightRule(Weight.from_target(build_placeholder_target(value_range)))
