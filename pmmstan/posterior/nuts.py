"""Runs NUTS, checks the run, and reruns it with a configuration that addresses the failed checks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.engines.interface import Engine, StanRun
from pmmstan.engines.options import merge_sampler_options
from pmmstan.errors import PosteriorError
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.convergence import compute_rhat_and_ess
from pmmstan.numerics.weighted import MIN_RELATIVE_ESS, are_weights_reliable, compute_relative_ess
from pmmstan.posterior import sampler_config
from pmmstan.posterior.edited import EditedProgram
from pmmstan.posterior.importance import draw_importance_sample
from pmmstan.posterior.joint import NOT_CONVERGED, JointPosterior
from pmmstan.posterior.sample import Posterior
from pmmstan.posterior.tails import TailCheck

MAX_RHAT = 1.02
MIN_ESS = 150
_MAX_ATTEMPT_COUNT = 3
_NEAR_NORMAL_NONLINEARITY = 0.025  # below this gradient nonlinearity, interval bounds are accurate to 1% of the width


@dataclass(frozen=True)
class SamplerResult:
    """The posterior from the last attempt of a `Sampler`."""

    posterior: Posterior
    flags: ProgramFlags  # of the last run
    sampler_warnings: list[str]  # of the last run
    stan_run: StanRun
    is_near_normal: bool  # whether the draws, with control variates, give intervals as accurate as an importance sample


@dataclass(frozen=True)
class Sampler:
    """Runs NUTS on the generated program of `model`, or on `edited_program`."""

    model: BoundModel
    engine: Engine
    seed: int
    options: Mapping[str, Any]  # the user's, which override the automatic configuration
    edited_program: EditedProgram | None = None

    def sample_posterior(self, flags: ProgramFlags) -> SamplerResult:
        if self.edited_program:
            return self._run_attempts(flags, sampler_config.EDITED_PROGRAM_CONFIG)
        tails = TailCheck.from_program(self.model.program)
        return self._run_attempts(
            tails.adjust_flags(flags), sampler_config.build_initial_config(self.model, tails.has_long_tails)
        )

    def _run_attempts(self, flags: ProgramFlags, initial_config: sampler_config.SamplerConfig) -> SamplerResult:
        """Rerun while that may fix a warning, and restart without `defer` or `fence` if either fails its check."""
        model, config = self.model, initial_config
        data = self.edited_program.build_data(model, flags) if self.edited_program else model.program.build_data(flags)
        init_options = {"inits": model.program.init_radius}
        needs_engine_gradient = bool(self.edited_program or not model.program.has_gradient)
        for attempt in range(_MAX_ATTEMPT_COUNT):
            options = merge_sampler_options(config | init_options, self.options)
            run = self.engine.sample(data, (self.seed + attempt) % 2**32, options, needs_engine_gradient)
            posterior = self._build_posterior(run, flags)
            sampler_warnings = self._find_warnings(run, posterior)
            if flags.defer and not are_weights_reliable(posterior.log_weight):
                return self._run_attempts(replace(flags, defer=False), initial_config)
            if data.get("fence") and ((run.position < data["table_from"]) | (run.position > data["table_to"])).any():
                return self._run_attempts(replace(flags, fence=False), initial_config)
            fixable_warnings = sampler_warnings.keys() - {"weights", *["ess"] * ("iter_sampling" in self.options)}
            next_config = sampler_config.build_next_config(
                model, config, run, 0.0 if self.edited_program else posterior.gradient_nonlinearity, fixable_warnings
            )
            if merge_sampler_options(next_config | init_options, self.options) == options:
                break
            config = next_config
        if "divergences" in sampler_warnings:
            _raise_on_solver_failure(run)
        is_near_normal = (
            sampler_config.is_short_run(config) and posterior.gradient_nonlinearity < _NEAR_NORMAL_NONLINEARITY
        )
        return SamplerResult(posterior, flags, list(sampler_warnings.values()), run, is_near_normal)

    def _build_posterior(self, run: StanRun, flags: ProgramFlags) -> Posterior:
        """Return the draws of `run`, with positions and gradients only if control variates are valid."""
        chain_count, draw_count = run.position.shape[:2]

        def flatten_chains(array: Array) -> Array:
            return array.reshape(chain_count * draw_count, -1)

        names = [name for name in self.model.program.source.parameters if name in run.variables]
        parameters = np.hstack(
            [np.zeros((chain_count * draw_count, 0)), *(flatten_chains(run.variables[name]) for name in names)]
        )
        if self.edited_program:
            draws, log_weight = (
                Draws(parameters),
                flatten_chains(run.variables.get("log_weight", np.zeros((chain_count, draw_count))))[:, 0],
            )
        else:
            draws, log_weight = self.model.program.complete_draws(parameters, flags)
        variables = run.variables if self.edited_program else {}
        position = flatten_chains(run.position)
        gradient = (
            self.model.program.compute_gradient(parameters, flags)
            if run.gradient is None
            else flatten_chains(run.gradient)
        )
        skewness = None if self.edited_program else self.model.program.skewness
        posterior = Posterior(draws, log_weight, chain_count, position, gradient, run.stats, variables, skewness)
        may_have_boundary = self.edited_program or self.model.program.traits.has_hard_boundary
        has_crossed_boundary = run.stats["diverging"].any() and (
            self.edited_program or not self.model.program.traits.vanishes_at_boundary
        )
        is_smooth = np.isfinite(gradient).all() and not (
            may_have_boundary and (has_crossed_boundary or not posterior.has_zero_mean_controls())
        )
        return posterior if is_smooth else replace(posterior, position=None, gradient=None)

    def _find_warnings(self, run: StanRun, posterior: Posterior) -> dict[str, str]:
        """Return the message of each failed check, by the name of the check."""
        sampler_warnings = {}
        rhat, ess = compute_rhat_and_ess(run.position)
        divergence_count = int(run.stats["diverging"].sum())
        # A step across a support boundary is reported as a divergence, but is harmless.
        if divergence_count and not self.model.program.traits.has_hard_boundary:
            sampler_warnings["divergences"] = f"{divergence_count} divergent transitions"
        if not rhat.max() < MAX_RHAT + 0.002 * np.log(len(rhat)) * 1000 / run.position.shape[1]:
            sampler_warnings["rhat"] = f"R-hat is {rhat.max():.3f}"
        if not ess.min() > MIN_ESS:
            sampler_warnings["ess"] = f"effective size is {ess.min():.0f}"
        # Only the edited program can evaluate its posterior, so no other sampler can replace these weights.
        if self.edited_program and (relative_ess := compute_relative_ess(posterior.log_weight)) < MIN_RELATIVE_ESS:
            sampler_warnings["weights"] = f"unstable weights keep {relative_ess:.0%} of the draws"
        return sampler_warnings


def _raise_on_solver_failure(run: StanRun) -> None:
    """Raise if a solver failed. The sampler treats that as zero density, which would truncate the posterior."""
    for rejection in run.rejections:
        if rejection.is_solver_failure:
            divergent_index = np.argwhere(run.stats["diverging"])[0]
            scalars = {name: array[tuple(divergent_index)] for name, array in run.variables.items() if array.ndim == 2}
            location = ", ".join(
                f"{name}={value:.6g}"
                for name, value in scalars.items()
                if name not in ("z", "free", "lprior", "target_value")
            )
            raise PosteriorError(
                f"Stan could not evaluate the prior near {location}, where the posterior has mass: {rejection.message} "
                "Use method='quadrature' for one parameter or solver='tilt' for several, or narrow the bounds."
            )


def sample_both_posteriors(
    sampler: Sampler, flags: ProgramFlags
) -> tuple[Posterior, Posterior, ProgramFlags, list[str]]:
    """Return the posteriors for the means and the intervals, the flags and the warnings.

    The second posterior comes from reweighting if those weights are reliable, and otherwise from another run.
    """
    model = sampler.model
    result = sampler.sample_posterior(replace(flags, for_intervals=model.program.traits.samples_interval_prior))
    first, used_flags, sampler_warnings = result.posterior, result.flags, result.sampler_warnings
    if len(model.names) == 1:
        return first, Posterior(*model.interval_density.build_grid()), used_flags, sampler_warnings
    qmc_posterior = (
        None
        if result.is_near_normal or model.program.traits.has_ridge
        else draw_importance_sample(model, first, sampler.seed)
    )
    has_long_tails = qmc_posterior is not None and not _is_reliable(qmc_posterior)
    qmc_posterior = None if has_long_tails else qmc_posterior
    second = None if used_flags.for_intervals else qmc_posterior
    candidates = _generate_reweighted_posteriors(model, first, used_flags)
    if has_long_tails and not used_flags.for_intervals:
        # The draws have lighter tails than the importance sample, so their weights can look reliable and not be.
        candidates = (candidate for candidate in islice(candidates, 1) if candidate is first)
    second = second or next(filter(_is_reliable, candidates), None)
    if second is None and model.program.traits.contains_interval_prior:
        second_result = replace(sampler, seed=sampler.seed + _MAX_ATTEMPT_COUNT).sample_posterior(
            replace(used_flags, for_intervals=not used_flags.for_intervals)
        )
        second, sampler_warnings = (
            second_result.posterior,
            list(dict.fromkeys([*sampler_warnings, *second_result.sampler_warnings])),
        )
    second = second or JointPosterior(model, first, True, sampler.seed).sample_chains()
    posterior, interval_posterior = (second, qmc_posterior or first) if used_flags.for_intervals else (first, second)
    if not _is_reliable(posterior):
        posterior = JointPosterior(model, posterior, False, sampler.seed).sample_chains()
    sampler_warnings += [NOT_CONVERGED] * (not (posterior.has_converged and interval_posterior.has_converged))
    return (
        posterior,
        interval_posterior,
        replace(used_flags, for_intervals=False, bend=False, fence=False),
        sampler_warnings,
    )


def _generate_reweighted_posteriors(model: BoundModel, first: Posterior, flags: ProgramFlags) -> Iterator[Posterior]:
    """Yield candidates for the other posterior: `first` reweighted, and then also translated from mode to mode."""
    if (log_ratio := model.density.compute_log_ratio(model.interval_density, first.draws)) is not None:
        yield (
            first
            if not log_ratio.any()
            else _replace_log_weights(first, first.log_weight + (-1) ** flags.for_intervals * log_ratio)
        )
    if first.position is None or flags.for_intervals:
        return
    prior = model.interval_density.prior
    draws = prior.build_nearby_draws(prior.laplace.to_parameters(first.position), first.draws)
    log_density = model.interval_density.compute_log_density(draws)
    yield _replace_log_weights(replace(first, draws=draws), log_density - first.stats["lp"].ravel())


def _replace_log_weights(posterior: Posterior, log_weight: Array) -> Posterior:
    return replace(posterior, log_weight=np.nan_to_num(log_weight, nan=-np.inf, neginf=-np.inf))


def _is_reliable(posterior: Posterior) -> bool:
    return are_weights_reliable(posterior.log_weight)
