"""Detection of aliased columns, which are linearly dependent because some combinations of levels never occur."""

from dataclasses import dataclass

import numpy as np

from pmmstan.data.rank import compute_r_factor

# Level codes are of order 1, so a column's residual is either rounding error or far above this.
_TOLERANCE = 1e-9
# Columns with the same numeric part get the same multiplier, up to rounding error.
_MULTIPLIER_TOLERANCE = 1e-12


@dataclass(frozen=True)
class _LinearDependency:
    """In every training row, column `dropped_index` equals the columns `retained_indices` times `weights`."""

    dropped_index: int
    retained_indices: list[int]
    weights: np.ndarray


@dataclass(frozen=True)
class Aliases:
    """The linear dependencies among the columns of a design matrix."""

    dependencies: tuple[_LinearDependency, ...] = ()

    @property
    def dropped_indices(self) -> list[int]:
        return sorted(dependency.dropped_index for dependency in self.dependencies)

    def drop_columns(self, X: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.delete(X, self.dropped_indices, axis=1)) if self.dependencies else X

    def find_inestimable_rows(self, X: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of the unreduced `X` that lie outside the span of the training rows."""
        is_violated = np.zeros(len(X), dtype=bool)
        for dependency in self.dependencies:
            value, retained_columns = X[:, dependency.dropped_index], X[:, dependency.retained_indices]
            magnitude = np.abs(value) + np.abs(retained_columns).sum(axis=1)
            is_violated |= np.abs(value - retained_columns @ dependency.weights) > _TOLERANCE * magnitude
        return is_violated


def find_aliases(codes: np.ndarray, scaled: np.ndarray) -> Aliases:
    """Return the dependencies that hold for all values of the numeric columns. The last column of each is dropped.

    `codes` is the design matrix with every numeric value set to 1, and `scaled` with each numeric column set to a
    distinct constant. Their ratio identifies the columns that share a numeric part. Only those can be aliased.
    """
    squared_norms = np.einsum("ij,ij->j", codes, codes)
    nonzero_indices = np.flatnonzero(squared_norms > _TOLERANCE**2)
    dependencies = [
        _LinearDependency(int(j), [], np.zeros(0)) for j in np.setdiff1d(np.arange(len(squared_norms)), nonzero_indices)
    ]
    peak_indices = np.abs(codes).argmax(axis=0)[nonzero_indices]
    scaled_peaks, code_peaks = scaled[peak_indices, nonzero_indices], codes[peak_indices, nonzero_indices]
    ratios = scaled_peaks / code_peaks
    log_multipliers = np.log(ratios)
    order = np.argsort(log_multipliers)
    for group in np.split(
        nonzero_indices[order], np.flatnonzero(np.diff(log_multipliers[order]) > _MULTIPLIER_TOLERANCE) + 1
    ):
        dependencies += _find_dependencies(codes, sorted(group.tolist()))
    return Aliases(tuple(dependencies))


def _find_dependencies(codes: np.ndarray, column_indices: list[int]) -> list[_LinearDependency]:
    """Return the linear dependencies among the columns `column_indices` of `codes`, by Gram-Schmidt."""
    R = compute_r_factor(codes[:, column_indices], 1.0)
    orthonormal_basis = np.zeros((len(R), 0))
    is_retained = np.zeros(len(column_indices), dtype=bool)
    for j, column in enumerate(R.T):
        residual = column - orthonormal_basis @ (orthonormal_basis.T @ column)
        residual -= orthonormal_basis @ (orthonormal_basis.T @ residual)  # reorthogonalise to remove rounding error
        if np.linalg.norm(residual) > _TOLERANCE * np.linalg.norm(column):
            orthonormal_basis, is_retained[j] = (
                np.column_stack([orthonormal_basis, residual / np.linalg.norm(residual)]),
                True,
            )
    weights = np.linalg.lstsq(R[:, is_retained], R[:, ~is_retained])[0]
    retained_indices, dropped_indices = (
        np.array(column_indices)[mask].tolist() for mask in (is_retained, ~is_retained)
    )
    return [
        _LinearDependency(j, retained_indices, column_weights)
        for j, column_weights in zip(dropped_indices, weights.T, strict=True)
    ]
