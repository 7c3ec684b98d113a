"""Computes the posteriors of a bound model, by quadrature or by sampling."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.codegen.source import parse_declarations
from pmmstan.engines.interface import EvaluationError
from pmmstan.engines.selection import Runner
from pmmstan.errors import ModelError, PmmWarning, StanError, format_names
from pmmstan.posterior.adaptive import sample_adaptively
from pmmstan.posterior.edit_checks import EditChecks
from pmmstan.posterior.edited import Edit, EditedProgram, EditInvariants
from pmmstan.posterior.nuts import Sampler, sample_both_posteriors
from pmmstan.posterior.sample import Posterior


@dataclass(frozen=True, eq=False)
class InferenceResult:
    """The posteriors for the means and for the intervals, and how they were computed."""

    posterior: Posterior
    interval_posterior: Posterior | None  # None for an edited program, whose intervals come from `posterior`
    flags: ProgramFlags
    seed: int
    engine: str | None = None  # None where Stan did not run
    sampler_warnings: tuple[str, ...] = ()
    edit: Edit | None = None


def infer_by_quadrature(model: BoundModel, seed: int) -> InferenceResult:
    """Compute both posteriors of a one-parameter model on a grid."""
    if len(model.names) > 1:
        raise ModelError(
            f"method='quadrature' needs one unknown parameter, not {format_names(model.names)}. Use 'nuts'."
        )
    model.existence.validate_posterior()
    return InferenceResult(
        Posterior(*model.density.build_grid()), Posterior(*model.interval_density.build_grid()), ProgramFlags(), seed
    )


@dataclass(frozen=True)
class SamplingRequest:
    """The sampling arguments of `Model.fit`."""

    seed: int
    engine: str
    tabulate: bool
    options: Mapping[str, Any]
    is_tuned: bool = False  # whether the user passed any sampler option to `Model.fit`


def infer_by_sampling(
    model: BoundModel, request: SamplingRequest, edited_program: EditedProgram | None = None
) -> InferenceResult:
    """Sample the generated program or `edited_program`, and warn if the sampler's checks fail."""
    result = (
        _run_generated_program(model, request)
        if edited_program is None
        else _run_edited_program(model, edited_program, request)
    )
    if result.sampler_warnings:
        warnings.warn(f"The sampler's checks failed: {'; '.join(result.sampler_warnings)}.", PmmWarning, stacklevel=4)
    return result


def _run_generated_program(model: BoundModel, request: SamplingRequest) -> InferenceResult:
    model.existence.validate_posterior()
    if model.program.needs_quadrature:
        return infer_by_quadrature(model, request.seed)
    # An explicit engine or sampler option selects Stan.
    if request.engine == "auto" and not request.is_tuned and (posteriors := sample_adaptively(model, request.seed)):
        return InferenceResult(*posteriors, ProgramFlags(), request.seed)
    runner = Runner(model.program.source.body, request.engine, options=request.options)
    flags = ProgramFlags(
        tabulate=request.tabulate, defer=model.program.traits.has_surrogate, bend=True, report=False, fence=True
    )
    try:
        posterior, interval_posterior, flags, sampler_warnings = sample_both_posteriors(
            Sampler(model, runner, request.seed, request.options), flags
        )
    except EvaluationError as error:
        # Stan's integrators fail on some priors that NumPy's, which are validated by now, can evaluate.
        if len(model.names) > 1 or not model.program.source.has_solver or "inits" in request.options:
            raise
        warnings.warn(f"The fit is by quadrature, since {error}", PmmWarning, stacklevel=5)
        return infer_by_quadrature(model, request.seed)
    return InferenceResult(posterior, interval_posterior, flags, request.seed, runner.name, tuple(sampler_warnings))


def _run_edited_program(model: BoundModel, program: EditedProgram, request: SamplingRequest) -> InferenceResult:
    runner = Runner(program.code, request.engine, program.path, request.options)
    flags = model.program.get_edit_flags(request.tabulate)
    _validate_inputs(program, program.build_data(model, flags))
    sampler_result = Sampler(model, runner, request.seed, request.options, program).sample_posterior(flags)
    posterior = sampler_result.posterior
    checks = EditChecks(
        model, program, runner, sampler_result.flags, sampler_result.stan_run, posterior.draws.parameters
    )
    generated_declarations, edited_declarations = (
        parse_declarations(model.program.source.code),
        parse_declarations(program.code),
    )
    names = (*edited_declarations.parameters, *edited_declarations.transformed_parameters)
    added_names = tuple(
        name
        for name in names
        if name in posterior.variables
        and name not in program.sampled_variables + generated_declarations.transformed_parameters
    )
    if program.may_be_generated and not added_names and checks.is_equivalent_to_generated(posterior.log_weight):
        return _run_generated_program(model, request)
    has_light_tails = checks.has_only_model_coordinates and model.existence.has_light_tails(
        runner.compute_log_density, checks.data
    )
    invariants = EditInvariants(checks.preserves_likelihood(), checks.preserves_weight_bound(), has_light_tails)
    may_lack_mean = np.zeros(0, dtype=bool) if model.aggregate_target is None else checks.find_infinite_targets()
    is_integrability_checked = may_lack_mean is not None
    if may_lack_mean is None:
        assert model.aggregate_target is not None
        may_lack_mean = invariants.find_unverified_means(model.aggregate_target)
    edit = Edit(program, runner.name, added_names, may_lack_mean, invariants, is_integrability_checked)
    return InferenceResult(
        posterior, None, sampler_result.flags, request.seed, runner.name, tuple(sampler_result.sampler_warnings), edit
    )


def _validate_inputs(program: EditedProgram, data: Mapping[str, Any]) -> None:
    """Raise StanError if `program` has no parameters, or if its data block does not match `data`."""
    declared, path = parse_declarations(program.code), program.path
    if not declared.parameters:
        raise StanError(f"{path} declares no parameters. Write the program again with write_stan, and edit that.")
    if missing_names := [name for name in declared.inputs if name not in data]:
        raise StanError(
            f"{path} reads {format_names(missing_names)}, which this model does not supply. Pass what "
            "your edit added in "
            "extra_data, and check that the file was written from this model."
        )
    if unused_names := [name for name in program.extra_data if name not in declared.inputs]:
        raise StanError(
            f"extra_data gives {format_names(unused_names)}, which {path} does not declare in its data block."
        )
