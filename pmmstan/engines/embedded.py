"""The embedded engine: stanli interprets the program, so nothing is compiled."""

import importlib.util
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pmmstan.codegen.source import parse_declarations
from pmmstan.engines.interface import (
    Data,
    EvaluationError,
    SamplingTimeoutError,
    StanRun,
    UnsupportedError,
    Variables,
    deduplicate_rejections,
    flatten_variables,
    parse_sampler_stats,
    unflatten_variables,
)
from pmmstan.engines.json_data import encode_json
from pmmstan.engines.options import validate_sampler_options
from pmmstan.engines.processes import Job, JobFailedError, run_jobs
from pmmstan.engines.temporary_directories import create_temporary_directory
from pmmstan.errors import ModelError, StanError, format_names
from pmmstan.numerics.arrays import Array
from pmmstan.progress import show_progress

# Longer runs use a subprocess, since only that can report progress or be stopped from any thread.
_LONG_RUN_SECONDS = 20.0
_STANLI_OPTION_NAMES = {
    **{name: name for name in ("chains", "thin", "metric", "inv_metric", "step_size", "adapt_engaged")},
    "iter_warmup": "warmup",
    "iter_sampling": "samples",
    "adapt_delta": "delta",
    "max_treedepth": "max_depth",
}
_CMDSTAN_ONLY_OPTIONS = (
    "output_dir",
    "sig_figs",
    "chain_ids",
    "adapt_init_phase",
    "adapt_metric_window",
    "adapt_step_size",
)
# stanli raises only RuntimeError. Messages about unsupported features contain "stanli"; Stan and data errors do not.
_UNSUPPORTED_PATTERN = re.compile(r"\bstanli\b(?! MIR check| prepare_data: unknown data)")
_STANLI_CALLS_MODULE = "pmmstan.engines.stanli_calls"


class EmbeddedEngine:
    """Runs a program with stanli. A user-defined one (`path` is set) may crash or hang, so it runs in a subprocess."""

    name = "embedded"

    def __init__(self, code: str, path: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        self.code, self.path, self.parameters = code, path, parse_declarations(code).parameters
        self._translate_options(validate_sampler_options(options or {}))
        if not all(map(importlib.util.find_spec, ("stanli", "bridgestan"))):
            raise UnsupportedError("stanli, the embedded engine, is not installed")
        if path is not None:
            try:
                _import_stanli_calls().translate_to_mir(code) if _can_call_in_this_thread() else _call_in_subprocess(
                    "translate_to_mir", (code,)
                )
            except StanError:
                raise
            except RuntimeError as error:
                message = str(error).replace("'string'", f"'{path}'")
                raise StanError(f"Stan cannot read '{path}':\n{message}") from None

    @property
    def _is_in_process(self) -> bool:
        return self.path is None and _can_call_in_this_thread()

    def sample(self, data: Data, seed: int, options: Mapping[str, Any], needs_gradients: bool = True) -> StanRun:
        validated_options = validate_sampler_options(options)
        settings, data_json, timeout = (
            self._translate_options(validated_options),
            encode_json(data).decode(),
            validated_options.get("timeout"),
        )
        iteration_count, result = settings["chains"] * (settings["warmup"] + settings["samples"]), None
        is_progress_enabled = validated_options.get("show_progress", True)
        program = (self.code, self.parameters)
        with _translate_errors("sample", [name for name in ("inits", "inv_metric") if name in settings]):
            if self._is_in_process and timeout is None:
                with show_progress("Sampling", is_enabled=is_progress_enabled):
                    result = _import_stanli_calls().sample(
                        *program, data_json, seed, settings, needs_gradients, _LONG_RUN_SECONDS
                    )
            if result is None:
                with show_progress("Sampling", iteration_count, is_progress_enabled) as bar:
                    arguments = (
                        *program,
                        data_json,
                        seed,
                        settings | {"refresh": validated_options["refresh"]},
                        needs_gradients,
                    )
                    result = _call_in_subprocess(
                        "sample", arguments, timeout, lambda log: bar.update(_count_iterations(log) - bar.n)
                    )
        return StanRun(
            unflatten_variables(result["columns"], result["table"]),
            result["position"],
            result["gradient"],
            parse_sampler_stats(result["stats"], validated_options["max_treedepth"]),
            deduplicate_rejections(result["rejections"]),
        )

    def generate_quantities(self, data: Data, parameters: Mapping[str, Array]) -> Variables:
        draws = {name: parameters[name] for name in self.parameters if name in parameters}
        with _translate_errors("compute the generated quantities"), show_progress("Computing generated quantities"):
            columns, table = self._call_stanli("generate_quantities", data, flatten_variables(draws)[1])
        return unflatten_variables(columns, table.reshape(*next(iter(draws.values())).shape[:2], len(columns)))

    def compute_log_density(self, data: Data, positions: Array) -> tuple[Array, Array]:
        with _translate_errors("evaluate the log density"), show_progress("Evaluating the log density"):
            return self._call_stanli("compute_log_density", data, positions)

    def _call_stanli(self, function_name: str, data: Data, points: Array) -> Any:
        arguments = (self.code, encode_json(data).decode(), points)
        return (
            getattr(_import_stanli_calls(), function_name)(*arguments)
            if self._is_in_process
            else _call_in_subprocess(function_name, arguments)
        )

    def _translate_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `options` as stanli's keyword arguments. Raise `UnsupportedError` for those that need CmdStan."""
        unsupported_options = [name for name in _CMDSTAN_ONLY_OPTIONS if name in options]
        unsupported_options += ["show_console"] * bool(options.get("show_console"))
        settings = {stanli_name: options[name] for name, stanli_name in _STANLI_OPTION_NAMES.items() if name in options}
        settings |= {"refresh": 0, "parallel_chains": options.get("parallel_chains", os.process_cpu_count() or 1)}
        unsupported_options += ["step_size"] * isinstance(options.get("step_size"), list)
        if (metric := options.get("inv_metric")) is not None:
            chain_metrics = metric if isinstance(metric, list) else [metric]
            if all(isinstance(array, np.ndarray) for array in chain_metrics):
                settings.setdefault("metric", "dense_e" if chain_metrics[0].ndim == 2 else "diag_e")
            else:
                unsupported_options.append("inv_metric")
        inits = options.get("inits", 2.0)
        chain_inits = inits if isinstance(inits, list) else [inits] * options["chains"]
        if isinstance(inits, Real):
            settings["init_radius"] = float(inits)
        elif all(isinstance(values, Mapping) and set(self.parameters) <= values.keys() for values in chain_inits):
            settings["inits"] = [
                encode_json({name: values[name] for name in self.parameters}).decode() for values in chain_inits
            ]
        else:
            unsupported_options.append("inits")
        if unsupported_options:
            raise UnsupportedError(f"only CmdStan supports {format_names(unsupported_options)} as given")
        return settings


def _can_call_in_this_thread() -> bool:
    """Return whether this thread loaded stanli. Stan's autodiff stack exists only there, and other threads crash."""
    can_import = threading.current_thread() is threading.main_thread() or _STANLI_CALLS_MODULE in sys.modules
    return can_import and getattr(_import_stanli_calls().thread_state, "loaded_stanli", False)


def _import_stanli_calls() -> ModuleType:
    try:
        return importlib.import_module(_STANLI_CALLS_MODULE)
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"stanli, the embedded engine, does not load here ({error})") from None


@contextmanager
def _translate_errors(task: str, option_names: Sequence[str] = ()) -> Iterator[None]:
    """Convert stanli's exceptions to pmmstan's. `option_names` are the passed options that only stanli can validate."""
    try:
        yield
    except StanError:
        raise
    except ValueError as error:
        if option_names:
            raise ModelError(f"Invalid sampler option ({' or '.join(option_names)}): {error}") from None
        raise StanError(f"Stan could not {task}:\n{error}") from None
    except RuntimeError as error:
        if _UNSUPPORTED_PATTERN.search(str(error)):
            reason = " ".join(str(error).partition(" | in:")[0].split())
            raise UnsupportedError(f"the embedded engine cannot run this program ({reason:.200})") from None
        raise EvaluationError(f"Stan could not {task}:\n{error}") from None


def _call_in_subprocess(
    function_name: str, arguments: tuple[Any, ...], timeout: float | None = None, on_poll: Callable[[str], object] = len
) -> Any:
    """Call a function of `stanli_calls` in a subprocess. `on_poll` periodically receives the output so far."""
    with create_temporary_directory() as directory:
        (directory / "call").write_bytes(pickle.dumps((function_name, arguments)))
        # -P keeps the script's directory off sys.path, where its files would shadow other modules.
        job = Job([sys.executable, "-P", Path(__file__).with_name("stanli_calls.py"), directory], directory / "log")
        try:
            run_jobs(job, timeout=timeout, on_poll=lambda: on_poll(job.read_output()))
        except TimeoutError:
            raise SamplingTimeoutError(seconds=timeout or 0) from None
        except JobFailedError as failure:
            raise StanError(f"The program crashed the embedded engine:\n{failure.output[-1000:]}") from None
        result = pickle.loads((directory / "result").read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _count_iterations(log: str) -> int:
    """Return the total number of iterations that the chains have reported in `log`."""
    latest_by_chain = dict(re.findall(r"^Chain \[(\d+)\] Iteration: +(\d+) /", log, re.M))
    return sum(map(int, latest_by_chain.values()))
