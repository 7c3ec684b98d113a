"""The engine protocol, its result types and its exceptions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import stanio

from pmmstan.errors import StanError
from pmmstan.numerics.arrays import Array

type Data = Mapping[str, Any]
type Variables = dict[str, Array]

# In the order of Stan's own columns.
SAMPLER_STAT_TYPES = {
    "lp": float,
    "acceptance_rate": float,
    "step_size": float,
    "tree_depth": int,
    "n_steps": int,
    "diverging": bool,
    "energy": float,
}
_SOLVER_ERROR_PATTERN = re.compile(r"integrate|quadrature|gradient_of_f|ode_rk45|series in")


class UnsupportedError(StanError):
    """This engine does not support the program or an option. Another engine may."""


class EvaluationError(StanError):
    """Stan threw an unrecoverable exception, for example because no initial point has a finite log density."""


class SamplingTimeoutError(StanError):
    """Sampling exceeded the `timeout` option."""

    def __init__(self, *message: str, seconds: float = 0) -> None:
        super().__init__(
            *message or [f"Sampling took longer than timeout={seconds} seconds. Increase it, or request fewer draws."]
        )


class ToolchainError(StanError):
    """CmdStan could not be found or installed, or a build failed. Retrying with other data cannot succeed."""


@dataclass(frozen=True)
class Rejection:
    """An exception that Stan caught and treated as a density of zero."""

    message: str

    @property
    def is_solver_failure(self) -> bool:
        """Whether an integral, a series or an ODE failed. Only the message text identifies these exceptions."""
        return bool(_SOLVER_ERROR_PATTERN.search(self.message))


@dataclass(frozen=True)
class StanRun:
    """The draws after warm-up. Every array starts with the axes (chains, draws)."""

    variables: Variables  # parameters, transformed parameters and generated quantities, unless empty
    position: Array  # the parameters on Stan's unconstrained scale
    gradient: Array | None  # of the log density at `position`, Jacobian included
    stats: Variables
    rejections: tuple[Rejection, ...]  # distinct exceptions in regions with posterior mass


class Engine(Protocol):
    """Runs one Stan program on any data."""

    @property
    def name(self) -> str: ...

    def sample(self, data: Data, seed: int, options: Mapping[str, Any], needs_gradients: bool = True) -> StanRun:
        """Run NUTS with the `options` of cmdstanpy's `sample`. Gradients may be omitted unless `needs_gradients`."""

    def generate_quantities(self, data: Data, parameters: Mapping[str, Array]) -> Variables:
        """Return the generated quantities for draws of shape (chains, draws, ...), using a fixed random seed."""

    def compute_log_density(self, data: Data, positions: Array) -> tuple[Array, Array]:
        """Return the sampler's log density and its gradient at unconstrained `positions`; NaN where Stan throws."""


def parse_sampler_stats(table: Array, max_treedepth: int) -> Variables:
    """Return Stan's sampler columns of `table`, keyed by ArviZ's names."""
    stats: Variables = {
        name: table[..., column].astype(dtype) for column, (name, dtype) in enumerate(SAMPLER_STAT_TYPES.items())
    }
    return stats | {"reached_max_treedepth": stats["tree_depth"] >= max_treedepth}


def unflatten_variables(columns: list[str], table: Array) -> Variables:
    """Return one array per variable, from `columns` with names such as `beta.2`."""
    layout = stanio.parse_header(",".join(columns)) if columns else {}
    return {name: variable.extract_reshape(table) for name, variable in layout.items()}


def flatten_variables(variables: Mapping[str, Array]) -> tuple[list[str], Array]:
    """Invert `unflatten_variables`, with one row per draw. The first index of a variable varies fastest."""
    rows = {name: array.reshape(-1, *array.shape[2:]) for name, array in variables.items() if array.size}
    columns = [
        ".".join([name, *(str(i + 1) for i in reversed(index))])
        for name, values in rows.items()
        for index in np.ndindex(values.shape[:0:-1])
    ]
    return columns, np.hstack([values.reshape(len(values), -1, order="F") for values in rows.values()], dtype=float)


def deduplicate_rejections(messages: list[str]) -> tuple[Rejection, ...]:
    """Return one `Rejection` for each group of `messages` that differ only in their numbers."""
    return tuple(Rejection(message) for message in {mask_numbers(text): text for text in messages}.values())


def mask_numbers(message: str) -> str:
    """Return `message` with each number replaced by "#", except line numbers."""
    return re.sub(r"(?<!line )-?\b(\d+(\.\d+)?(e[-+]?\d+)?|inf|nan)\b", "#", message)
