"""The coefficients of each predictor, their names, and the columns that they multiply."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pmmstan.base.space import ParameterSpace
from pmmstan.data.design import Design, NewRows
from pmmstan.derivation.rows import RowGeometry
from pmmstan.numerics.arrays import Array

_RANK_TOLERANCE = 1e-8  # of a column's length


@dataclass(frozen=True, eq=False)
class Block:
    """One predictor, `X @ coefficients[indices] + offset`. A constant has one row, which is broadcast."""

    X: Array
    offset: Array
    indices: Array
    is_constant: bool = False

    def evaluate_at(self, coefficients: Array) -> Array:
        """Return the predictor, with the rows on the last axis."""
        return coefficients[..., self.indices] @ self.X.T + self.offset

    def take(self, rows: Any) -> Block:
        return self if self.is_constant else Block(self.X[rows], self.offset[rows], self.indices)

    def build_contrast_matrix(self, row_count: int, dimension: int) -> Array:
        """Return the matrix that maps all `dimension` coefficients to this predictor in `row_count` rows."""
        matrix = np.zeros((row_count, dimension))
        matrix[:, self.indices] = self.X
        return matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class Layout(ParameterSpace):
    """A block of coefficients for each parameter of the family: a formula's, or one for a constant."""

    block_indices: tuple[Array, ...]  # for each predictor
    formulas: tuple[str | None, ...]  # for each predictor, the parameter whose formula it uses, or None

    def build_blocks(self, rows: Design | NewRows) -> list[Block]:
        sources: list[Any] = [rows if name is None else rows.other_matrices[name] for name in self.formulas]
        return [
            Block(np.ones((1, 1)), np.zeros(1), indices, is_constant=True)
            if indices[0] in self.linked_parameters
            else Block(source.X, source.offset, indices)
            for indices, source in zip(self.block_indices, sources, strict=True)
        ]

    def compute_orthonormal_basis(self, design: Design, weights: Array) -> tuple[Array, Array]:
        """Return the matrix that maps the coefficients of orthonormal columns to the original ones, and its inverse."""
        basis, inverse = np.eye(len(self.names)), np.eye(len(self.names))
        for block in self.build_blocks(design):
            if not block.is_constant:
                submatrix = np.ix_(block.indices, block.indices)
                basis[submatrix], inverse[submatrix] = _orthonormalize_columns(block.X, weights)
        return basis, inverse

    def compute_unconstrained_gradient(self, coefficients: Array, gradient: Array) -> Array:
        """Return a log density's `gradient` in the unconstrained coordinates, plus that of their log Jacobian."""
        difference_count = len(self.threshold_differences)
        tail_sums = np.cumsum(gradient[:, : -difference_count - 2 : -1], axis=1)[:, ::-1]
        return np.hstack(
            [
                gradient[:, : -difference_count - 1],
                tail_sums[:, :1],
                tail_sums[:, 1:] * (coefficients @ self.threshold_differences.T) + 1,
            ]
        )


class OrdinalLayout(Layout):
    """Slopes, then thresholds. Predictor j is threshold j minus the linear predictor, which has no intercept."""

    def build_blocks(self, rows: Design | NewRows) -> list[Block]:
        X = np.column_stack([-rows.X[:, 1:], np.ones(len(rows.X))])
        return [Block(X, -rows.offset, indices) for indices in self.block_indices]

    def compute_orthonormal_basis(self, design: Design, weights: Array) -> tuple[Array, Array]:
        basis, inverse, slope_count = np.eye(len(self.names)), np.eye(len(self.names)), self._slope_count
        if slope_count:
            column_means = np.average(design.X[:, 1:], axis=0, weights=weights)
            basis[:slope_count, :slope_count], inverse[:slope_count, :slope_count] = _orthonormalize_columns(
                design.X[:, 1:] - column_means, weights
            )
            basis[slope_count:, :slope_count], inverse[slope_count:, :slope_count] = (
                column_means @ basis[:slope_count, :slope_count],
                -column_means,
            )
        return basis, inverse

    @property
    def _slope_count(self) -> int:
        return len(self.names) - len(self.block_indices)

    @property
    def threshold_differences(self) -> Array:
        return np.diff(np.eye(len(self.names))[self._slope_count :], axis=0)

    def unconstrain_thresholds(self, coefficients: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.concatenate(
                [coefficients[..., : self._slope_count + 1], np.log(coefficients @ self.threshold_differences.T)], -1
            )

    def constrain_thresholds(self, unconstrained: Array) -> Array:
        slopes, first_threshold, log_differences = np.split(
            unconstrained, [self._slope_count, self._slope_count + 1], axis=-1
        )
        return np.concatenate(
            [slopes, first_threshold, first_threshold + np.cumsum(np.exp(log_differences), axis=-1)], axis=-1
        )


def _orthonormalize_columns(X: Array, weights: Array) -> tuple[Array, Array]:
    scales = np.abs(X).max(0)
    r_factor = np.linalg.qr(X / scales * np.sqrt(weights)[:, None], mode="r")
    return np.linalg.inv(r_factor) / scales[:, None], r_factor * scales


def compute_orthonormal_span(X: Array, weights: Array) -> Array:
    """Return a matrix B such that X @ B is orthonormal under `weights`. X is some rows of orthonormal columns."""
    _, values, vectors = np.linalg.svd(np.linalg.qr(X * np.sqrt(weights)[:, None], mode="r"), full_matrices=False)
    rank = int(np.count_nonzero(values > _RANK_TOLERANCE))
    return vectors[:rank].T / values[:rank]


def build_family_layout(geometry: RowGeometry, design: Design) -> Layout:
    names: list[str] = []
    block_indices, constants = [], {}
    for k, predictor in enumerate(geometry.predictors):
        if predictor.is_constant:
            constants[len(names)] = predictor
            block_names = [predictor.name + " (dispersion)" * (predictor.name in names)]
        elif k:
            block_names = [
                f"{predictor.name}: {column}" for column in design.other_matrices[predictor.name].basis.columns
            ]
        else:
            block_names = list(design.columns)
        block_indices.append(len(names) + np.arange(len(block_names)))
        names += block_names
    formulas = (
        predictor.name if predictor.name in design.other_matrices else None for predictor in geometry.predictors
    )
    return Layout(tuple(names), constants, block_indices=tuple(block_indices), formulas=tuple(formulas))


def build_categorical_layout(design: Design, is_ordered: bool) -> Layout:
    assert design.levels is not None
    column_count, predictor_count = len(design.columns), len(design.levels) - 1
    if is_ordered:
        names = (*design.columns[1:], *(f"cut: {lower}|{upper}" for lower, upper in pairwise(design.levels)))
        block_indices = tuple(
            np.append(np.arange(column_count - 1), column_count - 1 + j) for j in range(predictor_count)
        )
        return OrdinalLayout(names, block_indices=block_indices, formulas=(None,) * predictor_count)
    names = tuple(f"{level}: {column}" for level in design.levels[1:] for column in design.columns)
    return Layout(
        names,
        block_indices=tuple(np.arange(column_count * predictor_count).reshape(predictor_count, column_count)),
        formulas=(None,) * predictor_count,
    )
