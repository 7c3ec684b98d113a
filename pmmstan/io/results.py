"""Serialisation of an `InferenceResult` as a JSON entry and arrays. Every key here is part of the file format."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pmmstan.base.draws import Draws
from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.errors import StorageError
from pmmstan.io.migrations.programs import build_compatible_data, wrap_program
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.control_variates import SmoothWeight
from pmmstan.posterior.edited import Edit, EditInvariants
from pmmstan.posterior.inference import InferenceResult
from pmmstan.posterior.sample import Posterior

type Arrays = Mapping[str, Array]

_FLAG_NAMES = ("tabulate", "for_intervals", "defer", "report")


def encode_result(model: BoundModel, result: InferenceResult) -> tuple[dict[str, Any], dict[str, Array]]:
    posterior, interval_posterior, edit = result.posterior, result.interval_posterior, result.edit
    entry: dict[str, Any] = {
        "seed": int(result.seed),
        "engine": result.engine,
        "problems": list(result.sampler_warnings),
        "setting": {name: bool(getattr(result.flags, name)) for name in _FLAG_NAMES},
        "posterior": {"chains": int(posterior.chain_count)},
        "calibrating": None,
        "edit": None,
    }
    arrays = _encode_posterior("posterior", posterior)
    if interval_posterior is not None:
        shares_draws = interval_posterior.draws is posterior.draws
        entry["calibrating"] = {
            "chains": int(interval_posterior.chain_count),
            "replicates": interval_posterior.replicate_count,
            "shares_draws": shares_draws,
        }
        arrays |= (
            {"calibrating/log_weight": interval_posterior.log_weight}
            if shares_draws
            else _encode_posterior("calibrating", interval_posterior)
        )
    if edit is not None:
        entry["edit"] = {
            "code": edit.program.code,
            "path": edit.program.path,
            "added": list(edit.added_names),
            "kept": asdict(edit.invariants),
            "probed": edit.is_integrability_checked,
        }
        arrays |= _build_group("edit", {"infinite": edit.may_lack_mean})
        arrays |= _build_group("edit/extra_data", edit.program.extra_data)
        arrays |= _build_group("edit/coordinates", _build_coordinate_data(model, result.flags))
    return entry, arrays


def decode_result(model: BoundModel, entry: Mapping[str, Any], arrays: Arrays) -> InferenceResult:
    flags = ProgramFlags(**{name: entry["setting"][name] for name in _FLAG_NAMES})
    posterior = _decode_posterior(model, "posterior", entry["posterior"]["chains"], arrays)
    interval_posterior = edit = None
    engine = entry["engine"]
    if not entry["edit"]:
        posterior = replace(posterior, skewness=model.program.skewness)
    if saved := entry["calibrating"]:
        if saved["shares_draws"]:
            interval_posterior = replace(posterior, log_weight=arrays["calibrating/log_weight"])
        else:
            interval_posterior = _decode_posterior(model, "calibrating", saved["chains"], arrays)
            interval_posterior = replace(interval_posterior, replicate_count=saved["replicates"])
    if saved := entry["edit"]:
        # The draws are in the coordinates of the release that sampled them, which may differ from the current ones.
        current = _build_coordinate_data(model, flags)
        changed_coordinates = {
            name: array
            for name, array in _extract_group("edit/coordinates", arrays).items()
            if not np.array_equal(array, current.get(name, np.nan))
        }
        edit = Edit(
            program=wrap_program(
                model, saved["code"], saved["path"], changed_coordinates | _extract_group("edit/extra_data", arrays)
            ),
            engine=engine,
            added_names=tuple(saved["added"]),
            is_integrability_checked=saved["probed"],
            may_lack_mean=arrays["edit/infinite"],
            invariants=EditInvariants(**saved["kept"]),
        )
    return InferenceResult(
        posterior=posterior,
        interval_posterior=interval_posterior,
        flags=flags,
        seed=entry["seed"],
        engine=engine,
        sampler_warnings=tuple(entry["problems"]),
        edit=edit,
    )


def _encode_posterior(group: str, posterior: Posterior) -> dict[str, Array]:
    members = {"log_weight": posterior.log_weight, "position": posterior.position, "gradient": posterior.gradient}
    members |= {"parameters": posterior.draws.parameters, "log_determinant": posterior.draws.log_determinant}
    if (weight := posterior.draws.smooth_weight) is not None:
        members |= {"smooth_weight/log": weight.log_weights, "smooth_weight/gradient": weight.gradient}
    return (
        _build_group(group, members)
        | _build_group(f"{group}/stats", posterior.stats)
        | _build_group(f"{group}/variables", posterior.variables)
    )


def _decode_posterior(model: BoundModel, group: str, chain_count: int, arrays: Arrays) -> Posterior:
    members = _extract_group(group, arrays)
    weight_arrays = _extract_group("smooth_weight", members)
    weight = SmoothWeight(weight_arrays["log"], weight_arrays["gradient"]) if weight_arrays else None
    draws = _align_log_determinants(
        model, Draws(members["parameters"], members.get("log_determinant"), weight), members["log_weight"]
    )
    return Posterior(
        draws=draws,
        log_weight=members["log_weight"],
        chain_count=chain_count,
        position=members.get("position"),
        gradient=members.get("gradient"),
        stats=_extract_group("stats", members),
        variables=_extract_group("variables", members),
    )


def _align_log_determinants(model: BoundModel, draws: Draws, log_weight: Array) -> Draws:
    """Shift saved log determinants to this release's additive constant, which the row weight bound depends on."""
    if draws.log_determinant is None:
        return draws
    max_weight_index = [np.nanargmax(log_weight)]
    current = model.density.prior.build_draws(draws.parameters[max_weight_index], is_approximate=True).log_determinant
    shift = 0.0 if current is None else (current - draws.log_determinant[max_weight_index])[0]
    return replace(draws, log_determinant=draws.log_determinant + shift) if abs(shift) > 1e-6 else draws


def _build_coordinate_data(model: BoundModel, flags: ProgramFlags) -> dict[str, Any]:
    """Return the Stan data variables that map the sampler's coordinates to the parameters."""
    data = build_compatible_data(model, flags, None)
    return {name: value for name, value in data.items() if name.endswith(("centre", "spread"))}


def _build_group(group: str, members: Mapping[str, Any]) -> dict[str, Array]:
    """Return the `members` that are not None as numeric arrays, with keys prefixed by `group`."""
    arrays = {}
    for name, member in members.items():
        if member is None:
            continue
        array = np.asarray(member)
        array = np.array(array.tolist()) if array.dtype == object else array
        if array.dtype.kind not in "biufc":
            raise StorageError(
                f"The Stan variable {name!r} is a tuple, and a saved fit holds only numbers and arrays. "
                "Declare its parts as separate variables."
            )
        arrays[f"{group}/{name}"] = array
    return arrays


def _extract_group(group: str, arrays: Arrays) -> dict[str, Array]:
    """Return the arrays under `group`, with that prefix removed from their keys."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
