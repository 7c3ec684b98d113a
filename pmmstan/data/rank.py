"""Validation that a design matrix has full column rank."""

from collections.abc import Sequence

import numpy as np

from pmmstan.errors import DataError, format_names

# A few hundred times machine epsilon. A larger tolerance would report a calendar year and its cube as collinear.
_TOLERANCE = 5e-14
_BLOCK_ROW_COUNT = 2048


def validate_rank(X: np.ndarray, columns: Sequence[str]) -> None:
    """Raise a `DataError` if a column of `X` is a linear combination of the others, up to rounding error."""
    row_count, column_count = X.shape
    if column_count > row_count:
        raise DataError(
            f"The model has {column_count} columns ({format_names(columns)}) but only "
            f"{row_count} row{'s' * (row_count != 1)}, and needs at least as many rows as columns. "
            "Remove terms, or merge the levels of a factor."
        )
    max_magnitudes = np.maximum(X.max(axis=0), -X.min(axis=0))
    if not max_magnitudes.all():
        zero_columns = [name for name, magnitude in zip(columns, max_magnitudes, strict=True) if magnitude == 0]
        raise DataError(
            f"The column {format_names(zero_columns)} is constant at 0, so its coefficient cannot be estimated. Remove "
            "the term, or merge the levels in which it is always 0 with others."
        )
    R = compute_r_factor(X, max_magnitudes)
    R /= np.linalg.norm(R, axis=0)
    inverse = np.zeros((column_count, column_count))
    for j in range(column_count):
        # Column j is `weights` times the earlier ones plus R[j, j], and inherits their rounding errors.
        weights = inverse[:j, :j] @ R[:j, j]
        if abs(R[j, j]) <= _TOLERANCE * (1 + np.abs(weights).sum()):
            raise _build_collinearity_error(
                X[:, j], columns[j], [columns[i] for i in _find_collinear_indices(weights, inverse[:j, :j])]
            )
        inverse[:j, j] = -weights / R[j, j]
        inverse[j, j] = 1 / R[j, j]


def compute_r_factor(X: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
    """Return R of the QR factorisation of `X / scales`, by blocks of rows to limit rounding error and memory."""
    blocks = [
        np.asarray(np.linalg.qr(X[i : i + _BLOCK_ROW_COUNT] / scales, mode="r"))
        for i in range(0, len(X), _BLOCK_ROW_COUNT)
    ]
    return blocks[0] if len(blocks) == 1 else compute_r_factor(np.vstack(blocks), 1.0)


def _find_collinear_indices(weights: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Return the indices of the `weights` that exceed their rounding error."""
    rounding_error = _TOLERANCE * (1 + np.abs(weights).sum()) * np.linalg.norm(inverse, axis=1)
    is_significant = np.abs(weights) > rounding_error
    return np.flatnonzero(is_significant if is_significant.any() else weights)


def _build_collinearity_error(values: np.ndarray, name: str, collinear_names: list[str]) -> DataError:
    if values.min() == values.max():
        return DataError(
            f"The column {name!r} is constant at {values[0]:g}, so its effect is confounded with that of "
            f"{format_names(collinear_names)}. Remove it from the formula."
        )
    remedy = "Remove one of them from the formula."
    if name.startswith(("cr(", "cs(", "cc(")):
        remedy = "This kind of spline includes a constant: give it constraints='center'."
    return DataError(
        f"The column {name!r} is collinear with {format_names(collinear_names)}, so their coefficients "
        f"are not identifiable. {remedy}"
    )
