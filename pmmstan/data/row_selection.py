"""Selection of the rows that a fit uses, and their weights."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from pmmstan.data.table import format_row_labels, infer_column_kind, read_numeric_column, require_columns
from pmmstan.data.text_errors import TextColumnError, build_text_error
from pmmstan.errors import DataError, PmmWarning, format_names
from pmmstan.formula.limits import validate_size
from pmmstan.formula.normalization import find_similar_name, normalize_columns

# A context-manager decorator wraps the public calls, which adds a stack frame in contextlib.
_INTERNAL_FILES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


def validate_weight_names(*weights: str | None) -> list[str]:
    """Return the `weights` that are not None, each of which must be a column name."""
    for name in weights:
        if name is not None and not isinstance(name, str):
            raise DataError(
                f"Weights are given by the name of a column, not as {type(name).__name__}. "
                "Add them to the data as a column and pass its name."
            )
    return [name for name in weights if name is not None]


def read_weights(frame: pd.DataFrame, name: str | None) -> np.ndarray:
    """Return the weights in the column `name`, or ones if `name` is None."""
    if name is None:
        return np.ones(len(frame))
    weights = read_numeric_column(frame, name)
    if (weights < 0).any():
        raise DataError(
            f"The weight {name!r} is negative in {format_row_labels(frame.index, weights < 0)} (such as "
            f"{weights[weights < 0][0]:g}). Weights must be 0 or more; 0 leaves a row out."
        )
    return weights


def read_optional_weights(frame: pd.DataFrame, name: str | None) -> np.ndarray:
    """Return the weights of new rows, with NaN where one is missing, or ones if `frame` has no column `name`."""
    return read_weights(frame, name if name in frame.columns else None)


def warn_of_misspelled_columns(
    frame: pd.DataFrame, training_frame: pd.DataFrame, optional_columns: Iterable[str | None]
) -> None:
    """Warn if one of `optional_columns` is absent from `frame`, but an unused column has a similar name."""
    unused_columns = [name for name in frame.columns if name not in training_frame.columns]
    for name in optional_columns:
        if (
            name is not None
            and name not in frame.columns
            and (similar_name := find_similar_name(name, unused_columns)) is not None
        ):
            issue_warning(
                f"The new rows have no column {name!r}, and their {similar_name!r} is not used. Rename it to use it."
            )


def select_model_data(
    frame: pd.DataFrame, names: Iterable[str], weight_columns: list[str], is_legacy: bool
) -> pd.DataFrame:
    """Return the normalised columns `names` and `weight_columns`, in table order, without rows of weight 0."""
    validate_size(len(frame))
    if len(frame) == 0:
        raise DataError("The data has no rows. A fit needs at least one observation.")
    used_columns = dict.fromkeys([*names, *weight_columns])
    require_columns(frame, used_columns)
    frame = frame.take([i for i, name in enumerate(frame.columns) if name in used_columns], axis=1)
    frame = frame if is_legacy else normalize_columns(frame, used_columns)
    for name in weight_columns:
        frame = drop_rows(frame, read_weights(frame, name) == 0, f"the weight {name!r} is 0")
    return frame


def drop_rows(frame: pd.DataFrame, is_dropped: np.ndarray, reason: str) -> pd.DataFrame:
    """Return `frame` without the rows where `is_dropped`, or raise a `DataError` if none would remain."""
    if is_dropped.all():
        raise DataError(f"No rows are left, because {reason} in each. A fit needs at least one observation.")
    return frame.take(np.flatnonzero(~is_dropped)) if is_dropped.any() else frame


def find_missing_rows(frame: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return a mask of the rows in which any of the columns `names` is missing."""
    is_missing = np.zeros(len(frame), dtype=bool)
    for name in names:
        is_missing |= pd.isna(frame[name].array)
    return is_missing


def drop_missing_rows(frame: pd.DataFrame, is_missing: np.ndarray | None = None) -> pd.DataFrame:
    """Drop the rows where `is_missing`, by default those with any missing value, and issue one warning."""
    is_missing = find_missing_rows(frame, frame.columns) if is_missing is None else is_missing
    if not is_missing.any():
        return frame
    names = format_names(name for name in frame.columns if frame[name].isna()[is_missing].any())
    complete_frame = drop_rows(frame, is_missing, f"a value of {names} is missing")
    issue_warning(
        f"Dropped {is_missing.sum():,} of {len(frame):,} rows for missing values in {names}: "
        f"{format_row_labels(frame.index, is_missing)}."
    )
    return complete_frame


@contextlib.contextmanager
def locate_text_errors(frame: pd.DataFrame) -> Iterator[None]:
    """Make a `TextColumnError` quote its cell from all rows of `frame`.

    One cell makes a CSV reader store its whole column as text, and that cell's row may since have been dropped.
    """
    try:
        yield
    except TextColumnError as error:
        if not isinstance(column := frame.get(error.column), pd.Series) or infer_column_kind(column) not in (
            "text",
            "category",
        ):
            raise
        raise build_text_error(error.column, column, error.alternative, first_row=column.iloc[0]) from None


def issue_warning(message: str) -> None:
    """Issue a `PmmWarning` at the line that called into this package."""
    warnings.warn(message, PmmWarning, skip_file_prefixes=_INTERNAL_FILES)
