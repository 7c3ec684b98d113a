"""Predictions from an edited Stan program, whose targets and weights are read from its generated quantities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, ObservationModel
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.matching import MatchedEstimand, WeightedValues
from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.codegen.source import parse_declarations
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.engines.selection import Runner
from pmmstan.errors import StanError
from pmmstan.families.distributions import Distribution
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.posterior.sample import Posterior
from pmmstan.symbolic.numpy_values import evaluate

MAX_GENERATED_ELEMENT_COUNT = 2**24  # rows times draws, in one run of the generated quantities


@dataclass(frozen=True)
class EditInvariants:
    """The properties that still hold after an edit. The field names are keys of the saved format."""

    likelihood: bool  # whether the log likelihood is unchanged
    cap: bool  # whether the weight bound is respected
    light_tails: bool  # whether a regression's edited prior gives every row a finite mean

    def find_unverified_means(self, matched: MatchedEstimand) -> Array:
        """Return which rows are not known to have a mean."""
        is_finite = self.light_tails or (self.cap and matched.weight is not None)
        return np.zeros(len(matched), dtype=bool) if is_finite else matched.estimand.find_infinite_means()


@dataclass(frozen=True, eq=False)
class EditedProgram:
    """A user's program, and the data that their edit added."""

    code: str
    path: str
    extra_data: Mapping[str, Any]
    sampled_variables: tuple[str, ...]  # the variables that contain the generated program's coordinates
    build_model_data: Callable[[BoundModel, ProgramFlags, MatchedEstimand | None], dict[str, Any]]
    may_be_generated: bool  # whether it may be an unedited program from an earlier release

    def build_data(self, model: BoundModel, flags: ProgramFlags, rows: MatchedEstimand | None = None) -> dict[str, Any]:
        return self.build_model_data(model, flags, rows) | dict(self.extra_data)


@dataclass(frozen=True, eq=False)
class Edit:
    """An edited program, with the results of `EditChecks`."""

    program: EditedProgram
    engine: str
    added_names: tuple[str, ...]  # parameters and transformed parameters that the edit added
    may_lack_mean: Array  # one flag for each aggregate target
    invariants: EditInvariants
    is_integrability_checked: bool  # whether the numerical integrability check determined `may_lack_mean`

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.program.code, "cmdstan" if self.engine == "cmdstan" else "auto", self.program.path)


def build_variables_at(
    variables: Mapping[str, Array], sampled_variables: tuple[str, ...], z: Array
) -> dict[str, Array]:
    """Return one chain of draws with `sampled_variables` at the rows of `z`, and the others at their first draw."""
    repeated = {name: np.repeat(array[:1, :1], len(z), axis=1) for name, array in variables.items()}
    offsets = np.cumsum([repeated[name][0, 0].size for name in sampled_variables])
    parts = zip(sampled_variables, np.split(z, offsets[:-1], axis=1), strict=True)
    return repeated | {name: part.reshape(repeated[name].shape) for name, part in parts}


def apply_edit(
    original: MatchedEstimand, model: BoundModel, edit: Edit, posterior: Posterior, flags: ProgramFlags
) -> MatchedEstimand:
    """Return `original` with its values and weights taken from the program's generated quantities."""
    estimand = EditedEstimand(
        rows=original.rows,
        range=original.estimand.range,
        original=original,
        model=model,
        edit=edit,
        posterior=posterior,
        flags=flags,
    )
    mixture = original.mixture and (apply_edit(original.mixture[0], model, edit, posterior, flags), original.mixture[1])
    return _EditedMatchedEstimand(estimand, original.matching, original.is_aggregate, mixture)


@dataclass(frozen=True, eq=False)
class _EditedMatchedEstimand(MatchedEstimand):
    """A `MatchedEstimand` whose weights come from the edited program."""

    estimand: EditedEstimand

    def evaluate_weighted(self, indices: Array, draws: Draws) -> WeightedValues:
        return self.estimand.read_generated(indices)


@dataclass(frozen=True, eq=False, kw_only=True)
class EditedEstimand(Estimand, ObservationModel):
    """The estimand of `original`, with the values that the edited program generates."""

    original: MatchedEstimand
    model: BoundModel
    edit: Edit
    posterior: Posterior
    flags: ProgramFlags
    _last_block: dict[slice, tuple[Array, Array]] = field(default_factory=dict)

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        if draws is self.original.matching.mode:
            return self.original.evaluate_at(indices, draws)
        return self.read_generated(indices).value

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        return self.original.estimand.compute_derivatives(point)

    def read_generated(self, indices: Array) -> WeightedValues:
        """Return the program's values and log weights for the rows at `indices`, at its own draws."""
        if self.original.is_aggregate:
            return WeightedValues(self._get_variable(self.posterior.variables, "target_value")[indices])
        draw_count = len(self.posterior.log_weight)
        values, log_weights = np.empty((2, len(indices), draw_count))
        for block in split_into_chunks(len(self.rows), draw_count, MAX_GENERATED_ELEMENT_COUNT):
            if (is_inside := (indices >= block.start) & (indices < block.stop)).any():
                parts = (part[indices[is_inside] - block.start] for part in self._generate_block(block))
                values[is_inside], log_weights[is_inside] = parts
        return WeightedValues(values, log_weights)

    def _generate_block(self, block: slice) -> tuple[Array, Array]:
        if block not in self._last_block:
            data = self.edit.program.build_data(self.model, self.flags, self.original)
            data |= {name: data[name][block] for name in data if name.endswith("_new") and name != "N_new"}
            data |= {"N_new": block.stop - block.start, "report_weights": 0}
            generated = self.edit.runner.generate_quantities(data, self.posterior.variables)
            values, log_weights = (self._get_variable(generated, name) for name in ("target_new", "log_weight_new"))
            self._last_block.clear()
            self._last_block[block] = values, log_weights
        return self._last_block[block]

    def _get_variable(self, variables: Mapping[str, Array], name: str) -> Array:
        if name not in variables:
            raise StanError(
                f"{self.edit.program.path} has no generated quantity {name!r}, which predictions need. Restore it."
            )
        return variables[name].reshape(len(self.posterior.log_weight), -1).T

    @cached_property
    def _is_unverified(self) -> Array:
        return (
            self.edit.may_lack_mean
            if self.original.is_aggregate
            else self.edit.invariants.find_unverified_means(self.original)
        )

    @cached_property
    def _is_infinite(self) -> Array:
        if (self.original.is_aggregate and self.edit.is_integrability_checked) or not self._is_unverified.any():
            return self._is_unverified
        return self._is_unverified & self._find_increasing_integrands()

    def find_infinite_means(self) -> Array:
        return self._is_infinite

    def find_diagnostics(self) -> list[Diagnostic]:
        return [Diagnostic(StatusCode.MEAN_UNDECIDED, self._is_unverified & ~self._is_infinite)]

    def _find_increasing_integrands(self) -> Array:
        """Return for which rows the density, times the weight and the target, increases along some parameter's axis."""
        program, original, prior, row_count = self.edit.program, self.original, self.model.density.prior, len(self.rows)
        log_magnitude = original.estimand.weight_rule.log_magnitude
        if parse_declarations(program.code).parameters != program.sampled_variables or log_magnitude is None:
            return np.zeros(row_count, dtype=bool)
        z = prior.laplace.build_far_positions()
        data = program.build_data(
            self.model, replace(self.flags, defer=False), None if original.is_aggregate else original
        )
        generated = self.edit.runner.generate_quantities(
            data, build_variables_at(self.posterior.variables, program.sampled_variables, z)
        )
        log_weights = sum(
            generated[name].reshape(len(z), -1).T for name in ("log_weight", "log_weight_new") if name in generated
        )
        values = original.estimand.get_symbol_values(np.arange(row_count), Draws(prior.laplace.to_parameters(z)))
        log_integrands = (
            self.edit.runner.compute_log_density(data, z)[0] + log_weights + evaluate(log_magnitude, values)
        )
        near, far = np.split(np.broadcast_to(log_integrands, (row_count, len(z))), 2, axis=1)
        return np.any(np.isfinite(far) & (far > near + 1e-6 * np.abs(near)), axis=1)

    def is_ratio_infinite(self, numerator: Array, denominator: Array, is_odds: bool) -> bool:
        return self.original.estimand.is_ratio_infinite(numerator, denominator, is_odds)

    @property
    def _original_observations(self) -> ObservationModel:
        """The original observation model, or an empty one if the edit changed the likelihood or removed a parameter."""
        is_known = self.posterior.draws.parameters.shape[1] == len(self.model.names) and self.edit.invariants.likelihood
        return self.original.estimand.observations if is_known else ObservationModel()

    @property
    def is_indicator(self) -> bool:
        return self.rows.levels is not None

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution | None:
        return self._original_observations.get_distribution(indices, draws, draw_indices)

    def draw_totals(
        self, indices: Array, frequency_weights: Array, draws: Draws, generator: np.random.Generator
    ) -> Array | None:
        return self._original_observations.draw_totals(indices, frequency_weights, draws, generator)

    def draw_labels(self, parameters: Array, generator: np.random.Generator) -> pd.DataFrame:
        return self._original_observations.draw_labels(parameters, generator)
