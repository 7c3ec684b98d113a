"""The CmdStan engine: the program is compiled once, and each chain is a process."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pmmstan.codegen.source import parse_declarations
from pmmstan.engines.cmdstan import console
from pmmstan.engines.cmdstan.commands import SIGNIFICANT_DIGITS, build_chain_commands
from pmmstan.engines.cmdstan.compiler import check_syntax, compile_program, is_compiled
from pmmstan.engines.cmdstan.files import read_csv, write_draws, write_json
from pmmstan.engines.cmdstan.toolchain import ensure_toolchain
from pmmstan.engines.interface import (
    SAMPLER_STAT_TYPES,
    Data,
    EvaluationError,
    SamplingTimeoutError,
    StanRun,
    Variables,
    deduplicate_rejections,
    parse_sampler_stats,
    unflatten_variables,
)
from pmmstan.engines.options import validate_sampler_options
from pmmstan.engines.processes import Job, JobFailedError, run_jobs
from pmmstan.engines.temporary_directories import create_temporary_directory
from pmmstan.errors import StanError, StorageError
from pmmstan.numerics.arrays import Array
from pmmstan.progress import show_progress


class CmdStanEngine:
    """Runs a program with CmdStan.

    `path` is the file of a user-defined program. `fallback_reason` says why "auto" selected this engine.
    """

    name = "cmdstan"

    def __init__(self, code: str, path: str | None = None, fallback_reason: str | None = None) -> None:
        self.code, self.path, self.fallback_reason = code, path, fallback_reason
        if path is not None and not is_compiled(code):
            self._print_fallback_notice()
            check_syntax(code, path)

    def _print_fallback_notice(self) -> None:
        if self.fallback_reason:
            print(
                f"pmmstan is compiling this program with CmdStan, once, since {self.fallback_reason}.", file=sys.stderr
            )
            self.fallback_reason = None

    def ensure_compiled(self) -> Path:
        """Return the path of the executable, compiling it if necessary."""
        if self.fallback_reason and not is_compiled(self.code):
            self._print_fallback_notice()
        return compile_program(self.code, self.path)

    def sample(self, data: Data, seed: int, options: Mapping[str, Any], needs_gradients: bool = True) -> StanRun:
        settings, executable = validate_sampler_options(options), self.ensure_compiled()
        with create_temporary_directory() as directory:
            commands = build_chain_commands(executable, write_json(directory / "data.json", data), seed, settings)
            jobs = [_build_job(command, directory / f"console-{i}.txt") for i, command in enumerate(commands)]
            _run_chains(jobs, settings)
            # Saved warm-up rows come first, and each phase is thinned separately.
            draw_count = len(range(0, settings["iter_sampling"], settings["thin"]))
            names, draws = _read_chains(directory, "draws", len(jobs), draw_count)
            _, diagnostics = _read_chains(directory, "diagnostics", len(jobs), draw_count)
            rejections = deduplicate_rejections(
                [text for job in jobs for text in console.parse_rejections(job.read_output())]
            )
        position, _momentum, potential_gradient = np.split(diagnostics[..., len(SAMPLER_STAT_TYPES) :], 3, axis=-1)
        variables = unflatten_variables(names[len(SAMPLER_STAT_TYPES) :], draws[..., len(SAMPLER_STAT_TYPES) :])
        stats = parse_sampler_stats(draws, settings["max_treedepth"])
        return StanRun(variables, position.copy(), -potential_gradient, stats, rejections)

    def generate_quantities(self, data: Data, parameters: Mapping[str, Array]) -> Variables:
        draws = {name: parameters[name] for name in parse_declarations(self.code).parameters if name in parameters}
        with create_temporary_directory() as directory, show_progress("Computing generated quantities"):
            write_json(directory / "data.json", data)
            write_draws(directory / "draws.csv", draws)
            try:
                run_jobs(self._build_method_job(directory, "generate_quantities", "fitted_params=draws.csv"))
            except JobFailedError as failure:
                if "doesn't generate any quantities" in failure.output:
                    return {}
                raise _build_stan_error("compute the generated quantities", failure) from None
            names, table = read_csv(directory / "output.csv")
        return unflatten_variables(names, table.reshape(*next(iter(draws.values())).shape[:2], len(names)))

    def compute_log_density(self, data: Data, positions: Array) -> tuple[Array, Array]:
        values = np.full((len(positions), 1 + positions.shape[1]), np.nan)
        completed_count = 0
        with (
            create_temporary_directory() as directory,
            show_progress("Evaluating the log density", len(positions)) as bar,
        ):
            write_json(directory / "data.json", data)
            # CmdStan stops at the first point that throws, so it is started again from the next.
            while completed_count < len(positions):
                write_json(directory / "points.json", {"params_r": positions[completed_count:]})
                try:
                    run_jobs(
                        self._build_method_job(directory, "log_prob", "unconstrained_params=points.json", "jacobian=1")
                    )
                except JobFailedError as failure:
                    if "Error during log_prob calculation" not in failure.output:
                        raise _build_stan_error("evaluate the log density", failure) from None
                _, table = read_csv(directory / "output.csv")
                values[completed_count : completed_count + len(table)] = table
                completed_count = min(completed_count + len(table) + 1, len(positions))
                bar.update(completed_count - bar.n)
        return values[:, 0], values[:, 1:]

    def _build_method_job(self, directory: Path, *method: str) -> Job:
        files = ["data", "file=data.json", "output", "file=output.csv", f"sig_figs={SIGNIFICANT_DIGITS}"]
        return _build_job([self.ensure_compiled(), "random", "seed=1", *files, *method], directory / "console.txt")


def _build_job(command: list[Any], log_path: Path) -> Job:
    return Job(command, log_path, env=ensure_toolchain().build_environment())


def _run_chains(jobs: list[Job], settings: Mapping[str, Any]) -> None:
    iteration_count = len(jobs) * (settings["iter_warmup"] + settings["iter_sampling"])
    with show_progress("Sampling", iteration_count, settings.get("show_progress", True)) as bar:

        def update_progress() -> None:
            bar.update(sum(console.parse_iteration_count(job.read_output()) for job in jobs) - bar.n)

        max_parallel = settings.get("parallel_chains", os.process_cpu_count() or 1)
        try:
            run_jobs(*jobs, max_parallel=max_parallel, timeout=settings.get("timeout"), on_poll=update_progress)
        except JobFailedError as failure:
            raise _build_stan_error("sample", failure) from None
        except TimeoutError:
            raise SamplingTimeoutError(seconds=settings["timeout"]) from None
        finally:
            if settings.get("show_console"):
                print(*(job.read_output() for job in jobs), sep="\n")
            if "output_dir" in settings:
                _copy_output(jobs[0].log_path.parent, Path(settings["output_dir"]).expanduser())


def _copy_output(directory: Path, output_directory: Path) -> None:
    try:
        shutil.copytree(directory, output_directory / directory.name)
    except OSError as error:
        raise StorageError(f"output_dir={str(output_directory)!r} must be a writable directory: {error}") from None


def _build_stan_error(task: str, failure: JobFailedError) -> StanError:
    error_type = StanError if failure.was_killed else EvaluationError
    return error_type(f"Stan could not {task}:\n{console.summarize_failure(failure.output)}")


def _read_chains(directory: Path, stem: str, chain_count: int, draw_count: int) -> tuple[list[str], Array]:
    """Return the column names, and the last `draw_count` rows of each chain's CSV file."""
    files = [read_csv(directory / f"{stem}-{i}.csv") for i in range(chain_count)]
    return files[0][0], np.stack([table[-draw_count:] for _, table in files])
