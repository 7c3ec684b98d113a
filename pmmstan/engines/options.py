"""Validation of the options of cmdstanpy's `sample`, which both engines accept."""

import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from pmmstan.errors import ModelError, format_names
from pmmstan.formula.keywords import reject_unsupported_keywords

PATH_TYPES = (str, os.PathLike)
ADAPTATION_OPTIONS = ("adapt_delta", "adapt_init_phase", "adapt_metric_window", "adapt_step_size")  # need adapt_engaged
METRICS = ("unit_e", "diag_e", "dense_e")

_BOOLEAN_TYPE = ((bool, np.bool_), "True or False")
_INTEGER_TYPE = (Integral, "an integer")
_NUMBER_TYPE = (Real, "a number")
_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(["chains", "parallel_chains", "threads_per_chain", "iter_warmup", "iter_sampling"], _INTEGER_TYPE),
    **dict.fromkeys(["thin", "max_treedepth", "sig_figs", "refresh"], _INTEGER_TYPE),
    **dict.fromkeys(["adapt_init_phase", "adapt_metric_window", "adapt_step_size"], _INTEGER_TYPE),
    **dict.fromkeys(["adapt_engaged", "save_warmup", "save_diagnostics", "save_profile"], _BOOLEAN_TYPE),
    **dict.fromkeys(["show_progress", "show_console", "force_one_process_per_chain"], _BOOLEAN_TYPE),
    **dict.fromkeys(["adapt_delta", "timeout"], _NUMBER_TYPE),
    "metric": (str, f"one of {format_names(METRICS)}"),
    "step_size": ((Real, list), "a number, or a list with one for each chain"),
    "chain_ids": ((Integral, list), "an integer, or a list with one for each chain"),
    "inits": ((Real, Mapping, list, *PATH_TYPES), "a number, a dict, a path, or a list with one for each chain"),
    "inv_metric": ((np.ndarray, Mapping, list, *PATH_TYPES), "an array, a path, or a list with one for each chain"),
    "output_dir": (PATH_TYPES, "a path"),
}
_POSITIVE_OPTIONS = (
    *("chains", "parallel_chains", "threads_per_chain", "iter_sampling"),
    *("thin", "max_treedepth", "refresh", "timeout", "step_size"),
)
_RANGES = {
    **dict.fromkeys(_POSITIVE_OPTIONS, (lambda value: value > 0, "positive")),
    **dict.fromkeys(["iter_warmup", "inits"], (lambda value: value >= 0, "0 or more")),
    "adapt_delta": (lambda value: 0 < value < 1, "between 0 and 1"),
}
_DEFAULTS = {"chains": 4, "iter_warmup": 1000, "iter_sampling": 1000, "thin": 1, "refresh": 20, "max_treedepth": 10}
_METRIC_ALIASES = {name.removesuffix("_e"): name for name in METRICS}


def validate_sampler_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with defaults added. Raise `ModelError` for an unknown name or an invalid type or value."""
    reject_unsupported_keywords(options)
    if unknown_names := sorted(options.keys() - _OPTION_TYPES.keys()):
        raise ModelError(
            f"Unknown sampler option {format_names(unknown_names)}. Use any of {format_names(sorted(_OPTION_TYPES))}."
        )
    given_options = {name: value for name, value in options.items() if value is not None}
    for name, value in given_options.items():
        types, requirement = _OPTION_TYPES[name]
        _require_valid_option(isinstance(value, types), name, requirement, value)
        if name in _RANGES and isinstance(value, Real):
            is_valid, requirement = _RANGES[name]
            _require_valid_option(is_valid(value), name, requirement, value)
    settings: dict[str, Any] = _DEFAULTS | given_options
    chain_count = settings["chains"]
    for name, value in given_options.items():
        if isinstance(value, list) and len(value) != chain_count:
            raise ModelError(f"The sampler option {name} lists {len(value)} values for {chain_count} chains.")
    if isinstance(inv_metric := given_options.get("inv_metric"), list):
        settings["inv_metric"] = [_read_inv_metric(value) for value in inv_metric]
    elif inv_metric is not None:
        settings["inv_metric"] = _read_inv_metric(inv_metric)
    if metric := given_options.get("metric"):
        settings["metric"] = _METRIC_ALIASES.get(metric, metric)
        _require_valid_option(settings["metric"] in METRICS, "metric", _OPTION_TYPES["metric"][1], metric)
    if isinstance(first_id := given_options.get("chain_ids"), Integral):
        settings["chain_ids"] = list(range(int(first_id), int(first_id) + chain_count))
    if "chain_ids" in given_options:
        ids = settings["chain_ids"]
        _require_valid_option(
            len(set(ids)) == chain_count, "chain_ids", "unique, or the chains would be identical", ids
        )
    _validate_option_combination(settings)
    return settings


def _read_inv_metric(value: Any) -> Any:
    """Return one chain's inverse metric as an array, or the path of its file."""
    if isinstance(value, PATH_TYPES):
        return value
    try:
        array = np.asarray(value["inv_metric"] if isinstance(value, Mapping) else value, dtype=float)
    except KeyError, TypeError, ValueError:
        array = None
    _require_valid_option(
        array is not None and array.ndim in (1, 2), "inv_metric", "a vector or a matrix for each chain", value
    )
    return array


def _validate_option_combination(settings: Mapping[str, Any]) -> None:
    is_adapting = settings.get("adapt_engaged", True)
    if not is_adapting and (adaptation_options := [name for name in ADAPTATION_OPTIONS if name in settings]):
        raise ModelError(
            f"The sampler option adapt_engaged=False cannot be combined with {format_names(adaptation_options)}."
        )
    _require_valid_option(
        not is_adapting or settings["iter_warmup"] > 0, "iter_warmup", "positive unless adapt_engaged=False", 0
    )
    if "inv_metric" in settings and settings.get("metric") == "unit_e":
        raise ModelError("The sampler option inv_metric needs metric='diag_e' or 'dense_e', not 'unit_e'.")


def _require_valid_option(is_valid: bool, name: str, requirement: str, value: Any) -> None:
    if not is_valid:
        raise ModelError(f"The sampler option {name} must be {requirement}, not {value!r:.80}.")


def merge_sampler_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` merged with those of `defaults` that do not conflict with them."""
    given_options = {name: value for name, value in options.items() if value is not None}
    conflicting_names = [*ADAPTATION_OPTIONS] * (not given_options.get("adapt_engaged", True)) + ["metric"] * (
        "inv_metric" in given_options
    )
    return {name: value for name, value in defaults.items() if name not in conflicting_names} | given_options
