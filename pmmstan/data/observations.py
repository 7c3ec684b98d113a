"""The data of a model with no design matrix: independent observations, with optional named covariates."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from pmmstan.data.interop import normalize_dtype
from pmmstan.data.response import read_events
from pmmstan.data.row_selection import (
    drop_missing_rows,
    find_missing_rows,
    locate_text_errors,
    read_optional_weights,
    read_weights,
    select_model_data,
    validate_weight_names,
    warn_of_misspelled_columns,
)
from pmmstan.data.table import (
    convert_column,
    convert_to_frame,
    infer_column_kind,
    is_table,
    read_numeric_column,
    require_columns,
)
from pmmstan.data.text_errors import format_separator_advice
from pmmstan.errors import DataError, format_names
from pmmstan.formula.limits import validate_size


@dataclass(frozen=True, eq=False)
class NewCovariates:
    """Rows to predict. Where `is_missing`, the covariates are those of the first training row, which are valid."""

    frame: pd.DataFrame
    index: pd.Index
    covariates: dict[str, np.ndarray]
    is_missing: np.ndarray
    freq_weights: np.ndarray  # as in `NewRows`

    @property
    def is_inestimable(self) -> np.ndarray:
        """All false, since there are no factors."""
        return np.zeros(len(self.index), dtype=bool)


@dataclass(frozen=True, eq=False)
class Observations:
    """Validated training data with no design matrix. Rebuilding from `frame` and `response_name` reproduces it."""

    frame: pd.DataFrame
    index: pd.Index
    y: np.ndarray
    covariates: dict[str, np.ndarray]
    freq_weights: np.ndarray
    weight_columns: tuple[str | None, None]
    response_name: str
    response_columns: tuple[str, ...]
    event: str | None
    covariate_columns: dict[str, str] = field(default_factory=dict)

    # Empty defaults for the attributes that only `Design` uses.
    censoring: ClassVar[None] = None
    trials: ClassVar[None] = None
    levels: ClassVar[None] = None
    columns: ClassVar[tuple[str, ...]] = ()
    aliased_columns: ClassVar[tuple[str, ...]] = ()
    categorical_columns: ClassVar[frozenset[str]] = frozenset()

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(self.covariate_columns.values())

    @property
    def observation_counts(self) -> np.ndarray:
        return np.ones(len(self.y))

    def build_rows(self, newdata: Any = None) -> NewCovariates:
        """Return the covariates of `newdata`, or of the training rows if `newdata` is None."""
        if newdata is None:
            is_missing = np.zeros(len(self.index), dtype=bool)
            return NewCovariates(self.frame, self.index, self.covariates, is_missing, self.freq_weights)
        frame = convert_to_frame(newdata)
        validate_size(len(frame), len(self.covariate_columns))
        require_columns(frame, self.covariate_columns.values())
        is_missing = find_missing_rows(frame, self.covariate_columns.values())
        covariates = {
            name: np.where(is_missing, self.covariates[name][0], read_numeric_column(frame, column))
            for name, column in self.covariate_columns.items()
        }
        warn_of_misspelled_columns(frame, self.frame, self.weight_columns)
        return NewCovariates(
            frame, frame.index, covariates, is_missing, read_optional_weights(frame, self.weight_columns[0])
        )


def build_observations(
    data: Any,
    *,
    response: str | None,
    response_dimension: int = 1,
    covariates: Mapping[str, str] = MappingProxyType({}),
    is_binary: bool = False,
    freq_weights: str | None = None,
    is_legacy: bool = False,
) -> Observations:
    """Validate `data`, a sequence of values or a table, and convert it to arrays.

    A vector response (`response_dimension` above 1) is named "y", and consists of the columns that are neither
    covariates nor weights. `covariates` maps the family's names to columns. For `is_legacy`, see `build_design`.
    """
    weight_columns = validate_weight_names(freq_weights)
    excluded_columns = [*covariates.values(), *weight_columns]
    frame, columns = find_response(data, response, response_dimension, excluded_columns)
    if (
        len(frame.columns) == 1
        and not is_binary
        and infer_column_kind(frame.iloc[:, 0]) == "text"
        and (advice := format_separator_advice(frame.columns))
    ):
        raise DataError(f"The data has one column, and it holds text where numbers are needed.{advice}")
    validate_size(len(frame), response_dimension + len(covariates))
    with locate_text_errors(frame):
        frame = drop_missing_rows(select_model_data(frame, (*columns, *covariates.values()), weight_columns, is_legacy))

        event = None
        if response_dimension > 1:
            y = np.column_stack([read_numeric_column(frame, name) for name in columns])
        elif is_binary:
            events = read_events(frame[columns[0]], columns[0])
            y, event = events.y, events.event
        else:
            y = read_numeric_column(frame, columns[0])
        covariate_values = {name: read_numeric_column(frame, column) for name, column in covariates.items()}
    return Observations(
        frame=frame,
        index=frame.index,
        y=y,
        covariates=covariate_values,
        freq_weights=read_weights(frame, freq_weights),
        weight_columns=(freq_weights, None),
        response_name=columns[0] if response_dimension == 1 else "y",
        response_columns=columns,
        event=event,
        covariate_columns=dict(covariates),
    )


def find_response(
    data: Any, response: str | None, response_dimension: int, excluded_columns: list[str]
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return `data` as a frame, and the names of its response columns, which are not in `excluded_columns`."""
    frame = convert_to_frame(data) if is_table(data) else _convert_sequence_to_frame(data, response, response_dimension)
    require_columns(frame, excluded_columns)
    return frame, _find_response_columns(frame, response, response_dimension, excluded_columns)


def _convert_sequence_to_frame(data: Any, response: str | None, response_dimension: int) -> pd.DataFrame:
    is_scalar = isinstance(data, str | bytes) or getattr(data, "ndim", 1) == 0
    if is_scalar or isinstance(data, set | frozenset) or not isinstance(data, Sized):
        raise DataError(
            f"The data is of type {type(data).__name__}, which is not a sequence of observations. "
            "Pass a list, an array, a Series or a table."
        )
    validate_size(len(data), response_dimension)
    values = convert_column(data)
    if not isinstance(values, pd.Series | pd.api.extensions.ExtensionArray | np.ndarray):
        # With dtype=object, since a single string would make NumPy convert every number to text.
        values = convert_column(np.array(values, dtype=object))
    shape = values.shape
    if len(values) and shape[1:] != ((response_dimension,) if response_dimension > 1 else ()):
        expected_shape = f"(n, {response_dimension})" if response_dimension > 1 else "(n,)"
        raise DataError(
            f"The data has shape {shape}, but this family needs {expected_shape}: one row for each observation."
        )
    if response_dimension > 1:
        frame = pd.DataFrame(
            values.reshape(-1, response_dimension), columns=[f"y{i + 1}" for i in range(response_dimension)]
        )
    else:
        series_name = getattr(data, "name", None)
        frame = pd.DataFrame(
            {
                response or (series_name if isinstance(series_name, str) and series_name else "y"): normalize_dtype(
                    pd.Series(values)
                )
            }
        )
    return frame if isinstance(data, pd.Series) else frame.infer_objects()


def _find_response_columns(
    frame: pd.DataFrame, response: str | None, response_dimension: int, excluded_columns: list[str]
) -> tuple[str, ...]:
    candidates = tuple(name for name in frame.columns if name not in excluded_columns)
    if response_dimension == 1 and (response is not None or "y" in candidates):
        return ("y" if response is None else response,)
    if response not in (None, "y"):
        raise DataError(
            f"The response {response!r} is one column, but this family needs {response_dimension} values for each "
            "observation. Pass a table of those columns, and name no response."
        )
    if len(candidates) != response_dimension:
        remedy = (
            "Name that column 'y', or pass it alone"
            if response_dimension == 1
            else f"Pass just its {response_dimension} columns"
        )
        raise DataError(f"The response cannot be identified among the columns {format_names(frame.columns)}. {remedy}.")
    return candidates
