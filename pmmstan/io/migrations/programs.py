"""Migrations of Stan files from pmmstan 0.1, which declare different data, and of the earlier truncation prior."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.model import BoundModel
from pmmstan.base.program import ProgramFlags
from pmmstan.codegen.source import parse_declarations, tokenize_code
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.numerics.arrays import Array
from pmmstan.posterior.edited import EditedProgram
from pmmstan.priors import weights

_LEGACY_TILT_NAMES = ("tilt_strength", "target_at_mle", "tilt_width")
_TRUNCATION_FACTOR_PATTERN = re.compile(r"-(\d+ \* )?log1p\(4 \* sqrt\(hidden \+ 1e-30\) / 5\)")


def wrap_program(model: BoundModel, code: str, path: str, extra_data: Mapping[str, Any]) -> EditedProgram:
    """Return `code` as an `EditedProgram`, whichever release generated it."""
    is_first_release = "Written by pmmstan. Edit it freely" in code
    # pmmstan 0.1 sampled the dispersion as a separate variable.
    dispersion = [f"z_{model.spec.dispersion_name}"] * bool(is_first_release and model.spec.dispersion_name)
    coordinates = (*model.program.source.sampled_variables, *dispersion)
    return EditedProgram(code, path, extra_data, coordinates, build_compatible_data, is_first_release)


def migrate_program(code: str, model: BoundModel) -> str:
    """Update the truncation statements in old `code`, since the tilt constants assume the current prior factor."""
    if "window_weight" in parse_declarations(code).inputs or not (
        factor := _TRUNCATION_FACTOR_PATTERN.search(model.program.source.code)
    ):
        return code
    code, replacement_count = re.subn(r"vector\[N\] window_low, window_high;", r"\g<0> vector[N] window_weight;", code)
    code = re.sub(r"\bweight(?=\[window_)", "window_weight", code) if replacement_count else code
    return _TRUNCATION_FACTOR_PATTERN.sub(factor[0], code)


def build_compatible_data(model: BoundModel, flags: ProgramFlags, rows: MatchedEstimand | None) -> dict[str, Any]:
    """Return the program's data, plus the variables that the pmmstan 0.1 program for `model` declares."""
    data = model.program.build_data(flags, rows)
    if "free_centre" in data:
        data |= {"centre": np.array([data["free_centre"]]), "spread": np.array([[data["free_spread"]]])}
    if model.spec.is_glm and "P" in data:
        coefficient_count, name = data["P"], model.spec.dispersion_name
        data |= {
            "beta_centre": data["centre"][:coefficient_count],
            "beta_spread": data["spread"][:coefficient_count, :coefficient_count],
        }
        data |= {f"log_{name}_centre": data["centre"][-1], f"log_{name}_spread": data["spread"][-1, -1]} if name else {}
    if "y" in data and "while" in tokenize_code(model.program.source.code):
        data["y_2"] = data["y"]  # in 0.1, a series over y used the name y
    constants = model.likelihood.values if isinstance(model.likelihood, SymbolicLikelihood) else {}
    if (aggregate_target := model.aggregate_target) is not None:
        slope = (constants or aggregate_target.constants).get(weights.TILT_SLOPE)
        if slope is not None:
            data |= {name: float(values[0]) for name, values in _compute_legacy_tilt(aggregate_target, slope).items()}
    if weights.TILT_SLOPE in model.program.source.row_inputs.values():
        constants = (
            dict.fromkeys(_LEGACY_TILT_NAMES, np.zeros(0))
            if rows is None
            else _compute_legacy_tilt(rows, rows.constants[weights.TILT_SLOPE])
        )
        data |= {f"{name}_new": np.nan_to_num(values, nan=1.0) for name, values in constants.items()}
    defaults = {"target_power": constants.get(weights.TARGET_POWER, 0.0), "log_target_limit": weights.NO_LIMIT}
    return defaults | data if "tilt_width" in data else data


def _compute_legacy_tilt(targets: MatchedEstimand, slope: Any) -> dict[str, Array]:
    """Return the constants of 0.1's tilt, -strength * tanh((target - centre) / width), that match `slope`."""
    expansion_point = targets.matching.tilt_point
    derivatives = targets.estimand.compute_derivatives(expansion_point)
    width = np.sqrt(expansion_point.expansion.compute_variance(derivatives))
    width = np.where(width > 0, width, 1.0)
    return dict(
        zip(
            _LEGACY_TILT_NAMES,
            (
                slope * targets.estimand.range.compute_scale_derivative(derivatives.value) * width,
                derivatives.value,
                width,
            ),
            strict=True,
        )
    )
