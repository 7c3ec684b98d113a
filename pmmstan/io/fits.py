"""Saving and loading fits. Derived state is recomputed on loading, which by default runs no code from the file."""

from pathlib import Path
from typing import Any

import numpy as np

from pmmstan.base.model import BoundModel
from pmmstan.errors import PmmError, StorageError, format_names
from pmmstan.formula.parser import parse_formula
from pmmstan.io.archive import build_corruption_error, convert_to_path, read_archive, write_archive
from pmmstan.io.frames import FrameWriter, read_frame
from pmmstan.io.migrations.fits import migrate_model, migrate_result, migrate_run
from pmmstan.io.results import decode_result, encode_result
from pmmstan.likelihood.binding import bind_model
from pmmstan.posterior.inference import InferenceResult
from pmmstan.spec import Spec
from pmmstan.version import __version__


def save_fit(model: BoundModel, result: InferenceResult, path: Any) -> None:
    """Write a fit to `path`. On failure, any existing file is unchanged."""
    file = convert_to_path(path)
    data_arrays: dict[str, Any] = {}
    frame_entry = FrameWriter(data_arrays).encode_frame(model.data.frame)
    run_entry, arrays = encode_result(model, result)
    freq_weights, var_weights = model.data.weight_columns
    header = {
        "written_by": __version__,
        "model": model.spec.describe(),
        "parameters": list(model.names),
        "freq_weights": freq_weights,
        "var_weights": var_weights,
        "run": run_entry,
        "data": frame_entry,
    }
    write_archive(file, header, arrays | data_arrays)


def read_fit(path: Any, *, trusted: bool = False) -> tuple[BoundModel, InferenceResult]:
    """Read a fit from `path`. A file that contains code is rejected unless `trusted` is True."""
    if not isinstance(trusted, bool | np.bool_):
        raise StorageError(f"trusted={trusted!r} must be True or False.")
    file = convert_to_path(path)
    header, arrays, format_version = read_archive(file)
    try:
        spec = migrate_model(header["model"], format_version)
        if not trusted:
            _reject_executable_code(file, spec, is_edited=bool(header["run"]["edit"]))
        with np.errstate(all="ignore"):
            frame = read_frame(header["data"], arrays)
            model = bind_model(spec, frame, header["freq_weights"], header["var_weights"])
            if list(model.names) != header["parameters"]:
                raise _build_restore_error(
                    file,
                    header,
                    f"it has the parameters {format_names(header['parameters'])}, but its model and data now give "
                    f"{format_names(model.names)}.",
                )
            result = decode_result(model, migrate_run(header["run"], model), arrays)
            return model, migrate_result(model, result, format_version)
    except StorageError:
        raise
    except (PmmError, ImportError) as error:
        raise _build_restore_error(file, header, str(error)) from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise build_corruption_error(file, f"its header is invalid: {error!r}") from error


def _reject_executable_code(file: Path, spec: Spec, is_edited: bool) -> None:
    descriptions = ["an edited Stan program, which predicting compiles and runs"] * is_edited
    censoring_formula = parse_formula(f"{spec.censoring.text} ~ 1") if spec.censoring else None
    formulas = filter(None, [spec.formula, censoring_formula, *spec.formulas.values()])
    if calls := dict.fromkeys(call for formula in formulas for call in formula.untrusted_calls):
        descriptions.append(f"a formula that runs {format_names(calls)} as Python")
    if descriptions:
        raise StorageError(
            f"{str(file)!r} contains {', and '.join(descriptions)}. Loading runs no code from a file by default. "
            "If you trust its source, pass trusted=True."
        )


def _build_restore_error(file: Path, header: dict[str, Any], reason: str) -> StorageError:
    return StorageError(
        f"The fit in {str(file)!r} cannot be rebuilt: {reason} Load it with the packages that saved it "
        f"(pmmstan {header.get('written_by')}), or fit again."
    )
