"""log det(Z'WZ) for many diagonal matrices W."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.threads import map_in_threads

_ROWS_PER_BLOCK = 256
_MAX_ELEMENT_COUNT = 2**23
_MIN_EIGENVALUE = 1e-13  # of a matrix with a unit diagonal; a smaller one has few correct digits
_MAX_DIRECT_INVERSE_SIZE = 10  # up to this size, LAPACK inverts a stack of matrices as fast as block inversion

type WeightFunction = Callable[[slice, slice], Array]
type ChainRule = Callable[[slice, slice, Array], Array]


def compute_log_gram_determinants(
    columns: Array, weights: WeightFunction, matrix_count: int, chain_rule: ChainRule | None = None
) -> Array:
    """Return a row for each of `matrix_count` matrices: the log determinant, then its gradient if `chain_rule` is set.

    `weights(batch, rows)` returns the diagonal entries at `rows` for the matrices in `batch`.
    `chain_rule(batch, rows, derivatives)` maps the derivatives in those entries to their contribution to the gradient.
    The products of pairs of `columns` form a matrix, so that one matrix product serves many determinants.
    """
    column_count = columns.shape[1]
    upper, lower = np.triu_indices(column_count)
    packed_indices = np.zeros((column_count, column_count), dtype=int)
    packed_indices[upper, lower] = packed_indices[lower, upper] = np.arange(len(upper))
    blocks = list(split_into_chunks(len(columns), 1, _ROWS_PER_BLOCK))

    def multiply_column_pairs(rows: slice) -> Array:
        block = columns[rows].T.copy()
        products = np.empty((len(upper), block.shape[1]), block.dtype)
        for j, start in enumerate(packed_indices.diagonal()):
            np.multiply(block[j], block[j:], out=products[start : start + column_count - j])
        return products

    def compute_batch(batch: slice) -> Array:
        packed = np.zeros((batch.stop - batch.start, len(upper)))
        for rows in blocks:
            packed += weights(batch, rows) @ multiply_column_pairs(rows).T
        if chain_rule is None:
            return _compute_log_determinants(packed.take(packed_indices, axis=1))[:, None]
        log_determinants, inverses = _invert_matrices(packed.astype(columns.dtype).take(packed_indices, axis=1))
        inverses = inverses[:, upper, lower] * (1 + (upper != lower)).astype(columns.dtype)
        return np.column_stack(
            [log_determinants, sum(chain_rule(batch, rows, inverses @ multiply_column_pairs(rows)) for rows in blocks)]
        )

    elements_per_matrix = max(
        column_count * column_count, _MAX_ELEMENT_COUNT // 256 if len(columns) > _ROWS_PER_BLOCK else 32 * len(columns)
    )
    with np.errstate(all="ignore"):
        results = list(
            map_in_threads(
                compute_batch, split_into_chunks(matrix_count, elements_per_matrix, _MAX_ELEMENT_COUNT), warm_up=False
            )
        )
    return np.concatenate(results) if results else np.zeros((0, 1))


def _compute_log_determinants(grams: Array) -> Array:
    """Return the log determinants; -inf if numerically singular, so that rounding cannot stop a density decaying."""
    results, scales = np.linalg.slogdet(grams)[1], np.sqrt(np.diagonal(grams, axis1=1, axis2=2))
    suspect_indices = np.flatnonzero(
        np.isfinite(results) & (results - 2 * np.log(scales).sum(1) < np.log(_MIN_EIGENVALUE))
    )
    min_eigenvalues = np.linalg.eigvalsh(
        grams[suspect_indices] / scales[suspect_indices, None] / scales[suspect_indices, :, None]
    )[:, 0]
    results[suspect_indices[min_eigenvalues < _MIN_EIGENVALUE]] = -np.inf
    return results


def _invert_matrices(grams: Array) -> tuple[Array, Array]:
    """Return the log determinants and inverses of positive definite `grams`. Block inversion is 3 times as fast."""
    if (size := grams.shape[1]) <= _MAX_DIRECT_INVERSE_SIZE:
        log_determinants = np.linalg.slogdet(grams.astype(float))[1]
        return log_determinants, np.linalg.inv(
            np.where(np.isfinite(log_determinants)[:, None, None], grams, np.eye(size, dtype=grams.dtype))
        )
    first, second = slice(size // 2), slice(size // 2, None)
    first_logs, first_inverse = _invert_matrices(grams[:, first, first])
    coefficients = first_inverse @ grams[:, first, second]
    second_logs, schur_inverse = _invert_matrices(grams[:, second, second] - grams[:, second, first] @ coefficients)
    off_diagonal = -coefficients @ schur_inverse
    return first_logs + second_logs, np.block(
        [[first_inverse - off_diagonal @ coefficients.mT, off_diagonal], [off_diagonal.mT, schur_inverse]]
    )


@dataclass(frozen=True)
class GroupedColumns:
    """Orthonormal columns that span the indicators of groups of rows, split into the groups and the remaining columns.

    The determinant is then the product of the groups' total weights and a small within-group determinant.
    """

    group_indices: Array  # of each row, counted from 0
    within_columns: Array  # orthonormal, and of mean 0 in each group

    @classmethod
    def from_columns(cls, columns: Array, weights: Array, group_indices: Array) -> GroupedColumns | None:
        """Return the split of `columns`, which are orthonormal under `weights`, or None unless they span the groups."""
        indicators = _build_indicator_matrix(group_indices).multiply(weights).tocsr()
        within = columns - (indicators @ columns / indicators.sum(1)[:, None])[group_indices]
        eigenvalues, eigenvectors = np.linalg.eigh(within.T @ (within * weights[:, None]))
        is_nonzero = eigenvalues > 0.5  # a projection's eigenvalues are 0 or 1
        is_spanned = np.allclose(eigenvalues, is_nonzero, atol=1e-9) and (~is_nonzero).sum() == indicators.shape[0]
        return cls(group_indices, within @ eigenvectors[:, is_nonzero]) if is_spanned else None

    def compute_log_determinants(
        self, weights: WeightFunction, matrix_count: int, chain_rule: ChainRule | None = None
    ) -> Array:
        """Return the result of `compute_log_gram_determinants`, up to an additive constant in the log determinant."""
        indicators, columns, all_rows = _build_indicator_matrix(self.group_indices), self.within_columns, slice(None)

        def compute_batch(batch: slice) -> Array:
            diagonals = np.broadcast_to(weights(batch, all_rows), (batch.stop - batch.start, len(columns))).T.astype(
                float
            )
            totals, weighted = indicators @ diagonals, diagonals[:, :, None] * columns[:, None]
            means = (indicators @ weighted.reshape(len(columns), -1)).reshape(*totals.shape, -1) / totals[..., None]
            within = (columns[:, None] - means[self.group_indices]).swapaxes(0, 1)
            grams = weighted.transpose(1, 2, 0) @ within
            group_term = np.log(totals).sum(0)
            if chain_rule is None:
                return (group_term + np.linalg.slogdet(grams)[1])[:, None]
            log_determinants, inverses = _invert_matrices(grams)
            derivatives = (1 / totals)[self.group_indices].T + np.vecdot(within @ inverses, within)
            return np.column_stack([group_term + log_determinants, chain_rule(batch, all_rows, derivatives)])

        batches = split_into_chunks(matrix_count, len(columns) * (1 + columns.shape[1]), _MAX_ELEMENT_COUNT // 16)
        with np.errstate(all="ignore"):
            return np.concatenate([*map_in_threads(compute_batch, batches, warm_up=False)] or [np.zeros((0, 1))])


def _build_indicator_matrix(group_indices: Array) -> sparse.csr_array:
    """Return the sparse (groups, rows) matrix that is 1 where a row belongs to a group."""
    return sparse.csr_array((np.ones(len(group_indices)), (group_indices, np.arange(len(group_indices)))))
