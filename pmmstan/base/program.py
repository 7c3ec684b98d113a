"""A Stan program bound to its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.density import PosteriorDensity
from pmmstan.base.draws import Draws
from pmmstan.base.matching import MatchedEstimand
from pmmstan.codegen.builder import get_length_variable
from pmmstan.codegen.program import StanProgram
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.control_variates import Skewness
from pmmstan.symbolic.nodes import Column
from pmmstan.symbolic.numpy_values import Values

SURROGATE_COLUMN_COUNT = 20  # with this many, the determinant is so slow that its surrogate is tried first
# Observations for each parameter from which a posterior is usually near normal, for a regression and for any model.
REGRESSION_ROW_COUNT, LARGE_SAMPLE_ROW_COUNT, ASYMPTOTIC_ROW_COUNT = 10, 15, 200
_MIN_COST_FOR_EDITED_SURROGATE = 3000  # an edit moves the posterior away from the surrogate's centre


@dataclass(frozen=True)
class ProgramFlags:
    """The switches of a Stan program that do not change the model."""

    tabulate: bool = True
    for_intervals: bool = False
    defer: bool = False  # whether a surrogate replaces the determinant, and the draws are reweighted
    bend: bool = False  # whether the surrogate has a curvature correction
    report: bool = True  # whether Stan, and not NumPy, computes that weight and a costly target
    fence: bool = False  # whether the density is 0 outside the prior's table, where warm-up would have to solve it


@dataclass(frozen=True, kw_only=True)
class SamplerTraits:
    """What the choice of a sampler and its configuration may know of a model."""

    gradient_cost: float  # in units of about 10 ns
    # Observations for each parameter from which a short run is tried, if the usual run is cheap and if it is costly.
    short_run_row_counts: tuple[float, float] = (np.inf, ASYMPTOTIC_ROW_COUNT)
    has_hard_boundary: bool = False  # whether the density is 0 in part of the unconstrained space
    vanishes_at_boundary: bool = False  # whether it tends to 0 there fast enough for control variates
    has_ridge: bool = False  # a thin one, which only a long run follows
    has_varying_scale: bool = False  # whether adaptive importance sampling should be considered
    has_separation_ridges: bool = False  # whether it is needed, although the weights may not show that
    has_uneven_weights: bool = False  # whether the matching weights need the maximum number of draws
    has_surrogate: bool = False
    samples_interval_prior: bool = False  # whether the means come from reweighted draws of the interval posterior
    contains_interval_prior: bool = True  # whether `ProgramFlags.for_intervals` selects the whole of that prior


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundProgram:
    """A program that samples the position `z` under `density`, given `data` and the Laplace approximation.

    The program omits the weight of an aggregate target, which is applied to its draws.
    """

    source: StanProgram
    density: PosteriorDensity
    traits: SamplerTraits
    data: Mapping[str, Any] = field(default_factory=dict)

    def build_data(self, flags: ProgramFlags, rows: MatchedEstimand | None = None) -> dict[str, Any]:
        """Return the program's data, with those for predicting `rows`."""
        laplace = self.density.prior.laplace
        return {**self.data, "centre": laplace.center, "spread": laplace.scale_matrix}

    def complete_draws(self, parameters: Array, flags: ProgramFlags) -> tuple[Draws, Array]:
        """Return the draws of a run with `flags`, and the log weight that the sampler omitted."""
        draws = self.density.prior.build_draws(parameters)
        return draws, self.density.compute_log_weight(draws)

    @property
    def has_gradient(self) -> bool:
        """Whether `compute_gradient` is implemented, and is faster than the engine's."""
        return False

    def compute_gradient(self, parameters: Array, flags: ProgramFlags) -> Array:
        """Return the gradient of the program's log density with respect to positions."""
        raise NotImplementedError

    @property
    def needs_quadrature(self) -> bool:
        """Whether the posterior has one parameter, and a shape that NUTS cannot sample."""
        return False

    @property
    def init_radius(self) -> float:
        """The maximum absolute coordinate of an initial position. The density is positive within it."""
        return 1.0

    @property
    def weak_directions(self) -> Array:
        """Unit vectors of positions, along which few observations constrain the posterior."""
        return np.zeros((0, self.density.prior.likelihood.dimension))

    @property
    def skewness(self) -> Skewness | None:
        """The third derivatives of the log density with respect to positions, for control variates."""
        return None

    def get_edit_flags(self, tabulate: bool) -> ProgramFlags:
        """Return the flags for running an edited copy of the program."""
        is_costly = self.traits.gradient_cost > _MIN_COST_FOR_EDITED_SURROGATE
        return ProgramFlags(tabulate=tabulate, defer=self.traits.has_surrogate and is_costly)


def collect_inputs(
    source: StanProgram, values: Values, rows: MatchedEstimand | None, row_values: Mapping[sp.Basic, Array]
) -> dict[str, Any]:
    """Return the data variables that the expressions in `source` refer to, from the values of their symbols."""
    data: dict[str, Any] = {}
    for name, symbol in source.inputs.items():
        data[name] = values[symbol]
        if isinstance(symbol, Column):
            data[name] = data[name].values
            data[get_length_variable(symbol)] = len(data[name])
    row_values = {**row_values, **(rows.constants if rows is not None else {})}
    for name, symbol in source.row_inputs.items():
        data[name] = np.zeros(0) if rows is None else np.nan_to_num(row_values[symbol], nan=0.0)
    return data
