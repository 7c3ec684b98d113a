"""Numerical checks of which properties of the generated Stan program still hold after a user's edit."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.derivation.averages import ROW_WEIGHT
from pmmstan.engines.interface import StanRun, Variables
from pmmstan.engines.selection import Runner
from pmmstan.errors import PosteriorError
from pmmstan.numerics.arrays import Array
from pmmstan.posterior.edited import EditedProgram, build_variables_at
from pmmstan.symbolic.nodes import RowSum, Statistic

_COMPARED_DRAW_COUNT = 8  # at which two functions are compared
_COMPARED_ROW_COUNT = 3
_TAIL_DISTANCES = (3.0, 30.0, 300.0)  # in posterior standard deviations
_ADDED_PARAMETER_SHIFTS = (0.0, 8.0, -8.0)  # of the parameters that an edit added, on the unconstrained scale
_TOLERANCE = 1e-5  # in a log density; a tabulated prior is accurate to 1e-6


@dataclass(frozen=True, eq=False)
class EditChecks:
    """Compares what `program` computes in `run` with what `model` computes."""

    model: BoundModel
    program: EditedProgram
    runner: Runner
    flags: ProgramFlags
    run: StanRun
    parameters: Array  # the model's parameters at each draw; fewer columns if the edit removed some

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.program.build_data(self.model, self.flags)

    @property
    def _compared_indices(self) -> Array:
        return np.linspace(0, len(self.parameters) - 1, _COMPARED_DRAW_COUNT).astype(int)

    @property
    def positions(self) -> Array:
        return self.run.position.reshape(len(self.parameters), -1)

    @cached_property
    def model_columns(self) -> list[int] | None:
        """The columns of `positions` that hold the generated program's coordinates, or None if any is missing."""
        if not all(name in self.run.variables for name in self.program.sampled_variables):
            return None
        z = np.hstack([self._flatten_variable(name) for name in self.program.sampled_variables])
        indices = [int(np.abs(self.positions - column[:, None]).sum(0).argmin()) for column in z.T]
        is_complete = self.parameters.shape[1] == z.shape[1] == len(self.model.names)
        return indices if is_complete and np.array_equal(self.positions[:, indices], z) else None

    @property
    def has_only_model_coordinates(self) -> bool:
        return self.model_columns == list(range(self.positions.shape[1]))

    def _flatten_variable(self, name: str) -> Array:
        return self.run.variables[name].reshape(len(self.parameters), -1)

    def preserves_likelihood(self) -> bool:
        """Return whether doubling the frequency weights adds the model's log likelihood to the log density."""
        if self.parameters.shape[1] != len(self.model.names):
            return False
        doubled_data = {name: 2 * value for name, value in self.data.items() if self._is_linear_in_weights(name)}
        doubled_log_density = self.runner.compute_log_density(
            self.data | doubled_data, self.positions[self._compared_indices]
        )[0]
        log_density = self.run.stats["lp"].ravel()[self._compared_indices]
        return _is_difference_constant(
            doubled_log_density - log_density,
            self.model.likelihood.evaluate_at(self.parameters[self._compared_indices]),
        )

    def _is_linear_in_weights(self, name: str) -> bool:
        """Return whether the data variable `name` is a frequency weight, or a sum weighted by those."""
        symbol = self.model.program.source.inputs.get(name)
        is_weighted_sum = (
            isinstance(symbol, Statistic) and isinstance(symbol.body, RowSum) and symbol.body.args[1] == ROW_WEIGHT
        )
        return is_weighted_sum or symbol == ROW_WEIGHT or name in ("distinct_weight", "window_weight")

    def preserves_weight_bound(self) -> bool:
        """Return whether the program's weights stay under the model's weight bound at the tail points."""
        targets = self._weighted_targets
        if targets.weight is None or self.model_columns is None:
            return targets.weight is None
        generated, draws = self._tail_quantities
        max_log_weight = targets.evaluate_weighted(np.arange(len(targets)), draws).max_log_weight
        assert max_log_weight is not None
        return not (self._sum_log_weights(generated) > max_log_weight + 1e-6 * (1 + np.abs(max_log_weight))).any()

    def is_equivalent_to_generated(self, log_weight: Array) -> bool:
        """Return whether the posterior, the targets and their weights all equal the model's."""
        if self.model_columns is None or len(self.model_columns) < self.positions.shape[1] or self.program.extra_data:
            return False
        model, parameters, targets = self.model, self.parameters[self._compared_indices], self._weighted_targets
        expected_log_density = model.density.compute_log_density(model.density.prior.build_draws(parameters))
        generated, draws = self._tail_quantities
        evaluated = targets.evaluate_weighted(np.arange(len(targets)), draws)
        pairs = [(generated["target_value" if targets.is_aggregate else "target_new"], evaluated.value)]
        if evaluated.log_weight is not None and evaluated.max_log_weight is not None:
            pairs.append((self._sum_log_weights(generated), np.fmin(evaluated.log_weight, evaluated.max_log_weight)))
        return (
            _is_difference_constant(
                self.run.stats["lp"].ravel()[self._compared_indices] + log_weight[self._compared_indices],
                expected_log_density,
            )
            and not self.run.rejections
            and all(np.allclose(*_select_finite_pairs(actual, expected), rtol=1e-5) for actual, expected in pairs)
        )

    def find_infinite_targets(self) -> Array | None:
        """Return which aggregate targets have no mean, or None if the model's existence checks are inconclusive.

        Added parameters are fixed: a mean that is infinite given some of their values is infinite.
        """
        if (columns := self.model_columns) is None:
            return None
        medians, results = np.median(self.positions, axis=0), []

        def compute_log_density(shift: float, model_positions: Array) -> Array:
            positions = np.tile(medians + shift, (len(model_positions), 1))
            positions[:, columns] = model_positions
            return self.runner.compute_log_density(self.data, positions)[0]

        for shift in _ADDED_PARAMETER_SHIFTS[: 1 if len(columns) == len(medians) else None]:
            if (result := self.model.existence.check_edited_density(partial(compute_log_density, shift))) is None:
                return None
            if not result[0] and shift == 0:
                raise PosteriorError("The edited program's posterior is improper: its tails do not decay.")
            results.append(result[1])
        return np.any(results, axis=0)

    @cached_property
    def _weighted_targets(self) -> MatchedEstimand:
        model = self.model
        return model.aggregate_target or model.build_rows(model.data.frame.iloc[:_COMPARED_ROW_COUNT])

    @cached_property
    def _tail_quantities(self) -> tuple[Variables, Draws]:
        """The generated quantities, of shape (entries, points), and the draws, at points far along each axis."""
        dimension, targets = len(self.model.names), self._weighted_targets
        z = np.vstack([sign * distance * np.eye(dimension) for distance in _TAIL_DISTANCES for sign in (1, -1)])
        variables = build_variables_at(self.run.variables, self.program.sampled_variables, z)
        data = self.program.build_data(
            self.model, replace(self.flags, defer=False), None if targets.is_aggregate else targets
        )
        generated = {
            name: array.reshape(len(z), -1).T
            for name, array in self.runner.generate_quantities(data, variables).items()
        }
        prior = self.model.density.prior
        return generated, prior.build_draws(prior.laplace.to_parameters(z))

    @staticmethod
    def _sum_log_weights(generated: Variables) -> Any:
        return generated.get("log_weight", 0.0) + generated.get("log_weight_new", 0.0)


def _is_difference_constant(first: Array, second: Array) -> bool:
    return bool(np.ptp(first - second) < _TOLERANCE + 1e-12 * np.abs(second).max())


def _select_finite_pairs(first: Array, second: Array) -> tuple[Array, Array]:
    first, second = np.broadcast_arrays(first, second)
    is_finite = np.isfinite(first) & np.isfinite(second)
    return first[is_finite], second[is_finite]
