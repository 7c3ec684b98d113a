"""Evaluation of one formula expression on validated columns."""

from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor

from pmmstan.data.column_reader import Inputs
from pmmstan.data.table import convert_to_floats, format_row_labels, infer_column_kind
from pmmstan.errors import DataError, ModelError, PmmError, format_names
from pmmstan.formula.expression import Expression
from pmmstan.formula.transforms import ALLOWED_FUNCTIONS, NAMESPACE, CategoricalValues, InvalidRowsError

type TransformStates = list[dict[str, Any]]


def create_states(expression: Expression) -> TransformStates:
    """Return empty states, which the transforms in `expression` fill on their first call and only read afterwards."""
    return [{} for _ in range(expression.state_count)]


def evaluate_expression(
    expression: Expression, inputs: Inputs, states: TransformStates, index: pd.Index, require_finite: bool = True
) -> Any:
    """Return the value of `expression`: `CategoricalValues`, a float vector, or several columns in formulaic's form."""
    columns = [inputs[entry] for entry in expression.inputs]
    value = columns[0] if expression.code is None else _execute_code(expression, columns, states, index)
    if isinstance(value, FactorValues) and value.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL:
        value = CategoricalValues(value.__wrapped__)
    if isinstance(value, CategoricalValues):
        return _validate_categorical(expression, value, index)
    is_matrix = getattr(value, "ndim", 1) == 2 and len(value) == len(index)
    if is_matrix or isinstance(value, dict):
        return value
    values = _convert_to_series(expression, value, index)
    if infer_column_kind(values) in ("text", "category"):
        return _validate_categorical(expression, CategoricalValues(values), index)
    if expression.code is None:
        return convert_to_floats(values, expression.label)
    floats = convert_to_floats(values, expression.label, allow_infinite=True)
    if require_finite and not np.isfinite(floats).all():
        raise build_nonfinite_error(expression.label, index, ~np.isfinite(floats))
    return floats


def convert_to_vector(expression: Expression, value: Any) -> np.ndarray:
    """Return `value` as one float for each row, or raise an error if it has several columns."""
    if isinstance(value, CategoricalValues):
        return convert_to_floats(value.data, expression.label)
    if isinstance(value, dict) or value.ndim != 1:
        raise ModelError(f"{expression.label!r} makes several columns, where one is needed. Use it only as a term.")
    return value


def build_nonfinite_error(label: str, index: pd.Index, mask: np.ndarray) -> DataError:
    return DataError(
        f"The term {label!r} is undefined or infinite in {format_row_labels(index, mask)}, and every term must be "
        "finite. Use a transform that is defined for those values, or leave the rows out."
    )


@lru_cache(maxsize=1024)
def _compile_code(code: str) -> CodeType:
    return compile(code, "<formula>", "eval")


def _execute_code(expression: Expression, columns: list[pd.Series], states: TransformStates, index: pd.Index) -> Any:
    """Execute the code of `expression`, and convert its exceptions into errors that name the term."""
    # The inputs are copied, because a NumPy function writes into a surplus positional argument.
    scope = {**NAMESPACE, "_inputs": [values.copy() for values in columns], "_states": states}
    try:
        with np.errstate(all="ignore"):
            return eval(_compile_code(str(expression.code)), scope)
    except PmmError:
        raise
    except InvalidRowsError as error:
        if error.bounds is None:
            raise build_nonfinite_error(expression.label, index, error.mask) from None
        raise DataError(
            f"The spline {expression.label!r} is defined from {error.bounds[0]:g} to {error.bounds[1]:g}, "
            f"and its argument is outside those bounds in {format_row_labels(index, error.mask)}. Fit with a wider "
            "lower_bound and upper_bound, or with extrapolation='extend'."
        ) from None
    except NameError as error:
        raise ModelError(
            f"The term {expression.label!r} uses {error.name!r}, which formulas do not have. They can call "
            f"NumPy as np, and {', '.join(sorted(ALLOWED_FUNCTIONS))}. Compute anything else as a column first."
        ) from None
    except Exception as error:
        hints = [
            f" Column {name!r} holds labels, such as {values.iloc[:1].tolist()[0]!r}, not numbers."
            for (name, use), values in zip(expression.inputs, columns, strict=True)
            if use in ("value", "number") and infer_column_kind(values) in ("text", "category")
        ]
        if "^" in str(expression.code):
            hints.append(f" A power is written **, as in {expression.label.replace(' ^ ', '**')}.")
        raise DataError(
            f"The term {expression.label!r} cannot be evaluated ({type(error).__name__}: {error})."
            f"{''.join(hints)} Check its arguments and the columns that it uses."
        ) from error


def _convert_to_series(expression: Expression, value: Any, index: pd.Index) -> pd.Series:
    if np.isscalar(value):
        value = np.full(len(index), value)
    elif isinstance(value, list | tuple):
        value = pd.Series(value)
    if np.ndim(value) != 1 or len(value) != len(index):
        raise DataError(
            f"The term {expression.label!r} does not give one value for each of the {len(index):,} rows. "
            "Compute it as a column first."
        )
    return value if isinstance(value, pd.Series) else pd.Series(value)


def _validate_categorical(expression: Expression, categorical: CategoricalValues, index: pd.Index) -> CategoricalValues:
    """Return `categorical` with its data as a Series. A computed level must not be missing."""
    values = _convert_to_series(expression, categorical.data, index)
    if expression.code is not None and values.isna().any():
        raise build_nonfinite_error(expression.label, index, values.isna().to_numpy())
    return CategoricalValues(values, categorical.contrasts, categorical.levels, categorical.spans_intercept)


def describe_expression(expression: Expression) -> str:
    """Return the phrase that names `expression` at the start of a message."""
    if expression.code is None or not expression.columns:
        return f"Column {expression.label!r}"
    return f"Column {format_names(expression.columns)}, in the term {expression.label!r},"
