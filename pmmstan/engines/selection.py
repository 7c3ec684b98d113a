"""Selection of the engine. It depends on the program and the options, never on the contents of the cache."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from pmmstan.codegen.source import parse_declarations
from pmmstan.engines.cmdstan.engine import CmdStanEngine
from pmmstan.engines.embedded import EmbeddedEngine
from pmmstan.engines.interface import Data, Engine, StanRun, UnsupportedError, Variables
from pmmstan.errors import ModelError, format_names
from pmmstan.numerics.arrays import Array

ENGINES = ("auto", "embedded", "cmdstan")
_COMPILER_BYTES = 2 * 2**30


class Runner:
    """The requested `Engine`. With "auto", it falls back to CmdStan when the embedded engine raises `UnsupportedError`.

    `path` is the file of a user-defined program, and `options` are the sampler options that the user passed.
    """

    def __init__(
        self, code: str, engine: str = "auto", path: str | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self.code, self.requested_engine, self.path = code, engine, path
        self.engine: Engine
        try:
            self.engine = CmdStanEngine(code, path) if engine == "cmdstan" else EmbeddedEngine(code, path, options)
        except UnsupportedError as error:
            self._fall_back_to_cmdstan(error)
        _validate_inits((options or {}).get("inits"), parse_declarations(code).parameters)

    @property
    def name(self) -> str:
        return self.engine.name

    def sample(self, data: Data, seed: int, options: Mapping[str, Any], needs_gradients: bool = True) -> StanRun:
        return self._call_with_fallback(lambda: self.engine.sample(data, seed, options, needs_gradients))

    def generate_quantities(self, data: Data, parameters: Mapping[str, Array]) -> Variables:
        return self._call_with_fallback(lambda: self.engine.generate_quantities(data, parameters))

    def compute_log_density(self, data: Data, positions: Array) -> tuple[Array, Array]:
        return self._call_with_fallback(lambda: self.engine.compute_log_density(data, positions))

    def _call_with_fallback[Result](self, call: Callable[[], Result]) -> Result:
        try:
            return call()
        except UnsupportedError as error:
            self._fall_back_to_cmdstan(error)
        return call()

    def _fall_back_to_cmdstan(self, error: UnsupportedError) -> None:
        if self.requested_engine != "auto":
            raise UnsupportedError(f"engine='embedded' cannot be used: {error}. Use 'auto' or 'cmdstan'.") from None
        self.engine = CmdStanEngine(self.code, self.path, fallback_reason=str(error))


def _validate_inits(inits: Any, parameters: tuple[str, ...]) -> None:
    """Raise `ModelError` if `inits` names a variable outside `parameters`, which Stan would silently ignore."""
    chain_inits = [values for values in (inits if isinstance(inits, list) else [inits]) if isinstance(values, Mapping)]
    if unknown_names := sorted({name for values in chain_inits for name in values} - set(parameters)):
        raise ModelError(
            f"The sampler option inits gives {format_names(unknown_names)}, but the program samples "
            f"{format_names(parameters)}, "
            "and computes the rest. Chains already start near the posterior's mode, where z is 0."
        )


def compile_in_parallel(programs: Iterable[str], engine: str, options: Mapping[str, Any]) -> None:
    """Compile the `programs` known to need CmdStan, as many at once as the CPU count and free memory allow."""
    engines = [Runner(code, engine, options=options).engine for code in dict.fromkeys(programs)]
    if cmdstan_engines := [candidate for candidate in engines if isinstance(candidate, CmdStanEngine)]:
        max_compiler_count = psutil.virtual_memory().available // _COMPILER_BYTES
        with ThreadPoolExecutor(max(1, min(os.process_cpu_count() or 1, max_compiler_count))) as pool:
            list(pool.map(CmdStanEngine.ensure_compiled, cmdstan_engines))
