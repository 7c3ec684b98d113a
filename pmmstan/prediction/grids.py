"""Prediction grids, and the types and typical values of the covariates."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.model import BoundModel
from pmmstan.data.column_reader import find_observed_levels
from pmmstan.data.table import infer_column_kind
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.formula.limits import validate_size


def list_covariates(model: BoundModel) -> list[str]:
    """Return the names of the columns that a row's target depends on."""
    data = model.data
    return [name for name in data.frame if name in data.variables] if model.has_rows else []


def validate_covariate(model: BoundModel, name: Any) -> None:
    if not (isinstance(name, str) and name in list_covariates(model)):
        raise ModelError(
            f"Unknown covariate {name!r}. The model's are: {format_names(list_covariates(model)) or 'none'}."
        )


def find_typical_value(model: BoundModel, name: str) -> Any:
    """Return the weighted median, or a factor's mode. Either occurs in the data, so it suits numeric labels too."""
    values, weights = model.data.frame[name].reset_index(drop=True), pd.Series(model.data.freq_weights)
    if is_factor(model, name):
        return weights.groupby(values, observed=True).sum().idxmax()
    order = values.sort_values().index
    return values[order[np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]]


def is_factor(model: BoundModel, name: str) -> bool:
    """Return whether the column `name` is categorical, binary, or numeric and coded as a factor by the formula."""
    values, data = model.data.frame[name], model.data
    if infer_column_kind(values) not in ("number", "other") or name in data.categorical_columns:
        return True
    return bool(infer_column_kind(values) == "number" and values.isin((0, 1)).all())


def list_factor_levels(model: BoundModel, name: str) -> list[Any]:
    """Return the observed levels of the factor `name`, with the formula's reference level first."""
    levels = find_observed_levels(model.data.frame[name])
    columns = [column for column in model.data.columns if name in column]
    uncoded = [level for level in levels if not any(f"[T.{level}]" in column for column in columns)]
    return sorted(levels, key=lambda level: level not in uncoded) if len(uncoded) == 1 else levels


def build_prediction_grid(model: BoundModel, values_by_name: Mapping[str, Any]) -> pd.DataFrame:
    """Return every combination of `values_by_name`, with the other covariates at their typical values."""
    axes = {}
    for name, values in values_by_name.items():
        validate_covariate(model, name)
        axes[name] = list(values) if pd.api.types.is_list_like(values) else [values]
        if not axes[name]:
            raise DataError(f"The grid has no value of {name!r}. Give at least one.")
    validate_size(prod(map(len, axes.values())))
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)) if axes else pd.RangeIndex(1)
    columns = {
        name: index.get_level_values(name) if name in axes else find_typical_value(model, name)
        for name in list_covariates(model)
    }
    return pd.DataFrame(columns, index=index.get_level_values(0) if len(axes) == 1 else index)
