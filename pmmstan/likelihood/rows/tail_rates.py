"""Which posterior means of a regression exist, from the decay rate of each row's likelihood in either direction."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array

_MAX_RATE = 1e9
_MIN_FINITE_MULTIPLE, _MAX_MULTIPLE = 1 + 1e-6, 1e4  # multiples of a row
_DEPENDENCE_TOLERANCE = 1e-8  # fraction of a row's length outside a subspace, below which the row lies in it
_TAIL_ETAS = (100.0, 200.0)  # on the link scale


def compute_tail_rates(
    likelihood: RowLikelihood, mode: Array, k: int, prior_derivatives: tuple[Any, Any], has_scale: bool
) -> TailRates:
    """Return the decay rates along predictor k.

    `prior_derivatives` holds each row's derivative of the log prior in the left and right tails. If `has_scale`, a
    growing scale turns any faster decay into a power law.
    """
    etas, columns = likelihood.compute_etas(mode), likelihood.blocks[k].X

    def compute_rates(side: int, prior_derivative: Any) -> Array:
        tail_etas = [*etas[:k], side * np.array(_TAIL_ETAS)[:, None] + 0 * likelihood.weights, *etas[k + 1 :]]
        scores = (
            likelihood.model.compute_terms(tail_etas, likelihood.responses, likelihood.v, (1,))[k] + 0 * tail_etas[k]
        )
        near, far = -side * np.nan_to_num(scores, nan=-side * np.inf)
        rates = np.where(
            np.abs(far) < 1e-20, 0.0, np.where(far > 1.5 * np.abs(near), _MAX_RATE, np.minimum(far, _MAX_RATE))
        )
        return np.clip(
            likelihood.weights * (np.minimum(rates, 1.0) if has_scale else rates) - side * prior_derivative,
            -_MAX_RATE,
            _MAX_RATE,
        )

    return TailRates(
        np.broadcast_to(columns, (len(likelihood.weights), columns.shape[1])),
        *map(compute_rates, (-1, 1), prior_derivatives, strict=True),
    )


@dataclass(frozen=True, eq=False)
class TailRates:
    """The decay rates of the log posterior, for each row, as one of its predictors tends to -inf and to +inf."""

    columns: Array
    left: Array
    right: Array

    @property
    def has_flat_side(self) -> bool:
        return bool((self.left <= 0).all() or (self.right <= 0).all())

    @cached_property
    def _whitening_matrix(self) -> Array | None:
        """Maps a row to a length below 1 if that alone shows its mean to be finite."""
        columns, min_rates = self.columns, np.minimum(np.minimum(self.left, self.right), 1e3)
        if (min_rates < 0).any():
            return None
        values, vectors = np.linalg.eigh(columns.T @ (columns * min_rates[:, None]))
        if values[0] < 1e-9 * values[-1] or values[-1] == 0:
            return None
        inverse_factor = vectors / np.sqrt(values)
        return inverse_factor * np.linalg.norm(columns[min_rates > 0] @ inverse_factor, axis=1).max()

    def is_exponential_mean_infinite(self, rows: Array, determinant: TailRates | None = None) -> Array:
        """Return whether E exp(row @ point) is infinite for each of `rows`.

        It is finite if the row is a combination of data rows with coefficients within their rates. `determinant` holds
        the additional rates that a data row has if it is in a term of the prior's determinant.
        """
        is_infinite = (
            np.ones(len(rows), dtype=bool)
            if self._whitening_matrix is None
            else np.linalg.norm(rows @ self._whitening_matrix, axis=1) >= 1
        )

        def is_divergent(row: Array) -> bool:
            return (
                self._find_max_multiple(row)[0] <= _MIN_FINITE_MULTIPLE
                if determinant is None
                else self._has_divergent_term(row, determinant)
            )

        distinct, inverse = np.unique(rows[is_infinite], axis=0, return_inverse=True)
        is_infinite[is_infinite] = np.array([is_divergent(row) for row in distinct], dtype=bool)[inverse.ravel()]
        return is_infinite

    def _has_divergent_term(self, row: Array, determinant: TailRates) -> bool:
        """Search all terms of the determinant, by branch and bound, for one under which the mean is infinite.

        By the Cauchy-Binet formula each term is the product of the weights of a basis of data rows. A node has some
        rows included in the basis. Omitting the others' rates can only increase the integral, so it is a bound.
        """
        row_count = len(self.columns)
        is_duplicate = ~np.isin(np.arange(row_count), np.unique(self.columns, axis=0, return_index=True)[1])
        nodes = [(np.zeros(row_count, dtype=bool), is_duplicate)]
        while nodes:
            is_included, is_excluded = nodes.pop()
            left, right = self.left + is_included * determinant.left, self.right + is_included * determinant.right
            multiple, direction = replace(self, left=left, right=right)._find_max_multiple(row)
            if multiple > _MIN_FINITE_MULTIPLE:
                continue
            steps = self.columns @ direction
            decay_rates = np.maximum(-steps * determinant.left, steps * determinant.right)
            dominant_basis = _find_minimum_basis(self.columns, decay_rates)[0]
            if multiple + decay_rates[dominant_basis].sum() - decay_rates[is_included].sum() <= _MIN_FINITE_MULTIPLE:
                return True
            # Every basis has a row outside any hyperplane. This one contains the included and the slowest rows.
            is_outside = _find_minimum_basis(self.columns, np.where(is_included, -1.0, decay_rates))[1]
            candidates = np.flatnonzero(is_outside & ~is_excluded & ~is_included)
            for index in candidates[np.argsort(decay_rates[candidates])]:
                is_candidate = np.arange(row_count) == index
                nodes.append((is_included | is_candidate, is_excluded))
                is_excluded = is_excluded | is_candidate
        return False

    def _find_max_multiple(self, row: Array) -> tuple[float, Array]:
        """Return the largest multiple of `row` with a finite mean, and the direction in which a larger one diverges."""
        from scipy.optimize import linprog

        bounds = [*zip(-self.left, np.maximum(self.right, -self.left), strict=True), (0, _MAX_MULTIPLE)]
        objective = np.append(np.zeros(len(self.columns)), -1)
        result = linprog(objective, A_eq=np.column_stack([self.columns.T, -row]), b_eq=0 * row, bounds=bounds)
        return (-result.fun, result.eqlin.marginals) if result.success else (0.0, 0 * row)


def _find_minimum_basis(rows: Array, costs: Array) -> tuple[list[int], Array]:
    """Return the indices of the basis of least total cost, and which rows are outside the span of all but its last."""
    residuals, lengths, indices = rows.copy(), np.linalg.norm(rows, axis=1), []
    for _ in range(rows.shape[1]):
        is_outside = np.linalg.norm(residuals, axis=1) > _DEPENDENCE_TOLERANCE * lengths
        indices.append(index := int(np.where(is_outside, costs, np.inf).argmin()))
        pivot = residuals[index]
        residuals -= np.outer(residuals @ pivot, pivot / (pivot @ pivot))
    return indices, is_outside
