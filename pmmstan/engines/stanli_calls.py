"""The calls into stanli. As a script, `stanli_calls.py DIRECTORY` executes the call pickled in that directory.

This module does not import pmmstan, so a subprocess starts in a tenth of a second.
"""

import functools
import pickle
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

# Stan's autodiff has a stack only in the thread that loads stanli. After an earlier import, that thread is unknown.
thread_state = threading.local()
thread_state.loaded_stanli = "stanli" not in sys.modules

import stanli  # noqa: E402

_STEPS_PER_ITERATION = 4  # gradient evaluations, for a posterior that is close to standard normal
_SEARCH_POINT_COUNT = 200
_SEARCH_DISTANCES = (0.5, 1.0, 2.0)  # in posterior standard deviations: about the length of one leapfrog step


@functools.lru_cache(maxsize=64)
def translate_to_mir(code: str) -> str:
    return stanli.stan_to_mir(code)


def _build_model(code: str, data: str, seed: int) -> stanli.Model:
    mir = translate_to_mir(code)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        model = stanli.Model(mir=mir, data=data, seed=seed)
    for warning in caught_warnings:
        # stanli would fall back to a slower interpreter, which can fail later, at run time.
        if str(warning.message).startswith("stanli"):
            raise RuntimeError(str(warning.message).partition(". Please report")[0])
    return model


def _build_bridgestan_model(code: str, data: str, seed: int = 1) -> Any:
    """Return the model with BridgeStan's interface, which provides generated quantities and Stan's error messages."""
    return stanli.bridgestan_model(mir=translate_to_mir(code), data=data, seed=seed, capture_stan_prints=False)


def sample(
    code: str,
    parameter_names: tuple[str, ...],
    data: str,
    seed: int,
    settings: dict[str, Any],
    needs_gradients: bool,
    max_seconds: float = np.inf,
) -> dict[str, Any] | None:
    """Return the results of NUTS, or None if the estimated run time exceeds `max_seconds`."""
    model = _build_model(code, data, seed)
    start_time = time.perf_counter()
    _evaluate_points(model.log_prob_grad, np.zeros((1, model.n_unconstrained)))
    iteration_count = settings["chains"] * (settings["warmup"] + settings["samples"])
    if (time.perf_counter() - start_time) * _STEPS_PER_ITERATION * iteration_count > max_seconds:
        return None
    if "inits" in settings:
        settings = settings | {"inits": [model.unconstrain(values) for values in settings["inits"]]}
    fit = model.sample(seed=seed, **settings)
    columns = [name.replace("[", ".").replace(",", ".").removesuffix("]") for name in fit.names]
    get_bridge = functools.cache(lambda: _build_bridgestan_model(code, data, seed))
    position = _compute_positions(model, fit, parameter_names, get_bridge)
    flat_positions = position.reshape(-1, model.n_unconstrained)
    is_divergent = fit["divergent__"] > 0
    return {
        "columns": columns,
        "table": fit.draws(),
        "stats": fit.sampler_stats,
        "position": position,
        "gradient": _evaluate_points(model.log_prob_grad, flat_positions)[1].reshape(position.shape)
        if needs_gradients
        else None,
        "rejections": _find_rejections(get_bridge(), flat_positions, is_divergent) if is_divergent.any() else [],
    }


def _compute_positions(
    model: stanli.Model, fit: stanli.Fit, parameter_names: tuple[str, ...], get_bridge: Any
) -> np.ndarray:
    """Return the unconstrained draws. stanli returns only constrained ones, which are equal if there are no bounds."""
    table = fit.draws()[..., : len(model.constrained_names)]
    # A parameter of size 0 has no column, but `unconstrain` requires a value for it.
    last_position = model.unconstrain(
        {name: fit.draws(name)[-1, -1] if name in fit else [] for name in parameter_names}
    )
    if np.array_equal(last_position, table[-1, -1]):
        return table.copy()
    return np.apply_along_axis(lambda draw: get_bridge().param_unconstrain(draw.copy()), -1, table)


def _find_rejections(bridge: Any, positions: np.ndarray, is_divergent: np.ndarray) -> list[str]:
    """Return the exception messages at random points near the divergent draws, since stanli does not record any."""
    starts = np.resize(positions[is_divergent], (_SEARCH_POINT_COUNT, positions.shape[1]))
    steps = np.random.default_rng(0).normal(size=starts.shape) * positions.std(0)
    return _evaluate_points(bridge.log_density_gradient, np.vstack([starts + k * steps for k in _SEARCH_DISTANCES]))[2]


def _evaluate_points(function: Any, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the values and gradients of `function` at `points` (NaN where it raises), and the error messages."""
    values, gradients, messages = np.full(len(points), np.nan), np.full(points.shape, np.nan), []
    for k, point in enumerate(np.ascontiguousarray(points, dtype=float)):
        try:
            values[k], gradients[k] = function(point)
        except RuntimeError as error:
            messages.append(str(error))
    return values, gradients, messages


def compute_log_density(code: str, data: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _evaluate_points(_build_model(code, data, 1).log_prob_grad, positions)[:2]


def generate_quantities(code: str, data: str, draws: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the column names and values of the generated quantities, for constrained parameters in rows of `draws`."""
    _build_model(code, data, 1)  # raises for programs about which BridgeStan's interface only warns
    bridge = _build_bridgestan_model(code, data)
    columns, generator, parameter_count = bridge.param_names(include_gq=True), bridge.new_rng(1), bridge.param_num()
    table = np.full((len(draws), len(columns)), np.nan)
    for row, draw in zip(table, np.ascontiguousarray(draws), strict=True):
        try:
            bridge.param_constrain(bridge.param_unconstrain(draw), include_gq=True, rng=generator, out=row)
        except RuntimeError:
            row[:] = np.nan
    return columns[parameter_count:], table[:, parameter_count:]


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    name, arguments = pickle.loads((directory / "call").read_bytes())
    try:
        result = globals()[name](*arguments)
    except (RuntimeError, ValueError) as error:
        result = error
    (directory / "result").write_bytes(pickle.dumps(result))
