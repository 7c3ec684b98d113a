"""The trial counts of new rows, in which the number of successes may be missing."""

import numpy as np
import pandas as pd

from pmmstan.data.response import evaluate_response, is_count
from pmmstan.data.table import convert_to_floats, infer_column_kind, require_columns
from pmmstan.errors import DataError
from pmmstan.formula.expression import Expression
from pmmstan.formula.terms import collect_columns

_FILL_VALUE_COUNT = 3  # the minimum and maximum training values, and one above the maximum


def infer_trials(response: tuple[Expression, ...], frame: pd.DataFrame, training_frame: pd.DataFrame) -> np.ndarray:
    """Return successes plus failures in each row whose columns determine that sum, and NaN in the others.

    In k + I(n - k) the sum is n for any k. Each missing value is therefore replaced by several fill values, and the sum
    is accepted if it is the same for all of them.
    """
    names, all_nan = collect_columns(response), np.full(len(frame), np.nan)
    needs_both_columns = all(part.code is None for part in response)
    if not len(frame) or (needs_both_columns and not set(names) <= set(frame.columns)):
        return all_nan
    try:
        columns = {
            name: _fill_missing_values(frame, training_frame[name], column_index)
            for column_index, name in enumerate(names)
        }
        rows = pd.DataFrame(columns, index=pd.RangeIndex(_FILL_VALUE_COUNT * len(frame)))
        sums = np.sum([evaluate_response(part, rows) for part in response], axis=0).reshape(_FILL_VALUE_COUNT, -1)
    except DataError:  # new rows need no response, so failing to evaluate it is not an error
        return all_nan
    rounded_sums = np.round(sums)
    return np.where((is_count(sums) & (rounded_sums == rounded_sums[0])).all(axis=0), rounded_sums[0], np.nan)


def _fill_missing_values(frame: pd.DataFrame, training_column: pd.Series, column_index: int) -> np.ndarray:
    """Return the column repeated once for each fill value, which replaces its missing entries."""
    name, new_values = str(training_column.name), np.full(len(frame), np.nan)
    if name in frame.columns:
        require_columns(frame, [name])
    if infer_column_kind(training_column) in ("number", "bool"):
        training_values = convert_to_floats(training_column, name)
        # The fraction differs between columns, and changes the sum even where a column was constant in training.
        fill_values = np.array(
            [training_values.min(), training_values.max(), training_values.max() + 1 + 1 / (np.pi + column_index)]
        )
        if name in frame.columns:
            new_values = pd.to_numeric(frame[name].to_numpy(dtype=object), errors="coerce").astype(float)
            # A placeholder such as -1 is not a count.
            new_values[~np.isfinite(new_values) | (new_values < min(training_values.min(), 0))] = np.nan
    else:
        fill_values = np.resize(training_column.unique().tolist(), _FILL_VALUE_COUNT).astype(object)
        new_values = frame[name].to_numpy(dtype=object) if name in frame.columns else new_values
    return np.where(pd.isna(new_values), fill_values[:, None], new_values).ravel()
