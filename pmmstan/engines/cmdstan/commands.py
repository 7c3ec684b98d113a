"""Conversion of sampler options to one command line per chain.

cmdstanpy builds the commands but does not run them: its runner changes the working directory and the
environment of the entire process, writes log messages, and waits for the chains after Ctrl-C.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pmmstan.engines.cmdstan.files import write_json
from pmmstan.engines.options import ADAPTATION_OPTIONS, PATH_TYPES
from pmmstan.engines.temporary_directories import register_for_cleanup
from pmmstan.errors import ModelError

SIGNIFICANT_DIGITS = 17  # enough to round-trip every double
_SAMPLER_ARGUMENT_NAMES = (
    *("iter_warmup", "iter_sampling", "save_warmup", "thin", "max_treedepth", "step_size", "adapt_engaged"),
    *ADAPTATION_OPTIONS,
)


def build_chain_commands(executable: Path, data_path: Path, seed: int, settings: Mapping[str, Any]) -> list[list[str]]:
    """Return commands that write `draws-i.csv` and `diagnostics-i.csv` next to `data_path`, for chain i from 0."""
    # Imported lazily: cmdstanpy imports xarray, and most of the package needs neither.
    import cmdstanpy
    from cmdstanpy.cmdstan_args import CmdStanArgs, SamplerArgs
    from cmdstanpy.utils.stancsv import try_deduce_metric_type

    if cmdstanpy_directory := getattr(cmdstanpy, "_TMPDIR", None):
        register_for_cleanup(cmdstanpy_directory)
    directory = data_path.parent
    try:
        metric_file = _convert_to_files(settings.get("inv_metric"), "inv_metric", directory)
        sampler = SamplerArgs(
            metric_type=settings.get("metric") or (metric_file and try_deduce_metric_type(metric_file)),
            metric_file=metric_file,
            **{name: settings[name] for name in _SAMPLER_ARGUMENT_NAMES if name in settings},
        )
        arguments = CmdStanArgs(
            executable.stem,
            str(executable),
            settings.get("chain_ids", list(range(1, settings["chains"] + 1))),
            sampler,
            data=str(data_path),
            seed=seed,
            inits=_convert_to_files(settings.get("inits"), "inits", directory),
            sig_figs=settings.get("sig_figs", SIGNIFICANT_DIGITS),
            refresh=settings["refresh"],
        )
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"Invalid sampler option: {error}") from None
    return [
        arguments.compose_command(
            i, f"draws-{i}.csv", diagnostic_file=f"diagnostics-{i}.csv", profile_file=f"profile-{i}.csv"
        )
        for i in range(settings["chains"])
    ]


def _convert_to_files(value: Any, name: str, directory: Path, chain_index: int = 0) -> Any:
    """Return the option `value` with paths made absolute, and arrays and mappings replaced by paths of JSON files."""
    if isinstance(value, list):
        return [_convert_to_files(item, name, directory, i) for i, item in enumerate(value)]
    if isinstance(value, np.ndarray):
        value = {name: value}
    if isinstance(value, Mapping):
        return str(write_json(directory / f"{name}-{chain_index}.json", value))
    if isinstance(value, PATH_TYPES):
        if not Path(value).is_file():
            raise ValueError(f"{name} names {str(value)!r}, which is not a file.")
        return str(Path(value).absolute())
    return value
