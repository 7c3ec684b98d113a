"""The determinant of the information, which is a factor of Jeffreys' prior and of related priors."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from pmmstan.derivation.rows import GlmTerms
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.term_prior import NormalApproximation
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.determinants import GroupedColumns, compute_log_gram_determinants
from pmmstan.numerics.differences import differentiate
from pmmstan.numerics.optimize import Derivatives
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_all

_MAX_EXACT_COST = 5e5  # multiplications for one categorical determinant, above which its tangent may replace it
_MIN_TANGENT_ROW_COUNT = 100  # observations for each parameter
_MIN_GROUPED_LEVEL_COUNT = 20  # of a term that also has most of the columns, from which grouping its rows is faster
_DIFFERENCE_STEP = 1e-4  # on the logit scale


@dataclass(frozen=True, eq=False)
class Determinant:
    """log det(X'WX) of a generalised linear model."""

    likelihood: RowLikelihood
    model: FamilyRows
    glm: GlmTerms

    def compute_leverages(self, working_weights: Array) -> tuple[Array, float]:
        """Return the hat values and the log determinant, or NaN if the matrix is singular."""
        columns, weights = self.likelihood.columns, self.likelihood.weights * working_weights
        try:
            cholesky_factor = np.linalg.cholesky(columns.T @ (columns * weights[:, None]))
        except np.linalg.LinAlgError:
            return np.full(len(weights), np.nan), np.nan
        whitened = columns @ np.linalg.inv(cholesky_factor).T
        return np.vecdot(whitened, whitened) * weights, 2 * np.log(np.diag(cholesky_factor)).sum()

    @cached_property
    def fixed_leverages(self) -> Array:
        """The hat values, where they do not depend on the parameters."""
        values = {**self.model.constants, self.model.geometry.v: self.likelihood.v}
        return self.compute_leverages(evaluate(self.glm.working_weight, values))[0]

    def __call__(self, point: Array) -> Derivatives:
        """Return the value, the gradient, and the Hessian with the leverages held fixed."""
        likelihood = self.likelihood
        exprs = [self.glm.working_weight, *self.glm.log_weight_derivatives]
        weight, eta_derivative, second_derivative, dispersion_derivative = evaluate_all(
            exprs, likelihood.get_symbol_values(point)
        )
        leverages, value = self.compute_leverages(weight)
        return (
            value,
            likelihood.assemble_gradient([eta_derivative, dispersion_derivative], leverages),
            likelihood.assemble_hessian([second_derivative], leverages),
        )

    def whiten_columns(self, approximation: NormalApproximation) -> Array:
        """Return the matrix Z of the Stan program."""
        return (
            self.likelihood.columns
            @ approximation.covariance_factor[: self.likelihood.column_count, : self.likelihood.column_count]
        )

    @cached_property
    def _grouped_columns(self) -> GroupedColumns | None:
        likelihood, terms = self.likelihood, np.array(self.likelihood.design.column_terms)
        (largest_term, column_count), *_ = Counter(terms).most_common()
        if column_count < max(_MIN_GROUPED_LEVEL_COUNT, len(terms) / 2):
            return None
        term_columns = pd.DataFrame(likelihood.design.X[:, terms == largest_term])
        groups = pd.factorize(pd.util.hash_pandas_object(term_columns, index=False))[0]
        return (
            GroupedColumns.from_columns(likelihood.columns, likelihood.weights, groups)
            if groups.max() <= column_count
            else None
        )

    def evaluate_at(
        self,
        points: Array,
        approximation: NormalApproximation,
        is_approximate: bool = False,
        has_gradient: bool = False,
    ) -> Array:
        """Return log det(Z'WZ) for each point, followed by its gradient in z if `has_gradient`.

        `is_approximate` selects single precision. That is accurate to about 1e-6 near the center of `approximation`,
        where the matrix is close to a multiple of the identity.
        """
        likelihood, glm, geometry = self.likelihood, self.glm, self.model.geometry
        column_count, dtype, v = likelihood.column_count, np.float32 if is_approximate else np.float64, likelihood.v
        whitened: Array = self.whiten_columns(approximation).astype(dtype)
        center, row_weights = (
            likelihood.blocks[0].evaluate_at(approximation.point).astype(dtype),
            likelihood.weights.astype(dtype),
        )
        z = np.linalg.solve(
            approximation.covariance_factor[:column_count, :column_count],
            (points - approximation.point)[:, :column_count].T,
        ).T.astype(dtype)

        def get_values(batch: slice, rows: slice) -> Values:
            etas = [z[batch] @ whitened[rows].T + center[rows], points[batch, column_count:]]
            return self.model.bind_predictors(etas[: self.model.predictor_count]) | {
                geometry.v: v[rows] if np.ndim(v) else v
            }

        def compute_weights(batch: slice, rows: slice) -> Array:
            return (evaluate(glm.working_weight, get_values(batch, rows)) * row_weights[rows]).astype(dtype, copy=False)

        def compute_gradient(batch: slice, rows: slice, derivatives: Array) -> Array:
            exprs = [glm.working_weight, glm.log_weight_derivatives[0], glm.log_weight_derivatives[-1]]
            weight, eta_derivative, dispersion_derivative = evaluate_all(exprs, get_values(batch, rows))
            leverages = derivatives * weight * row_weights[rows]
            gradient = np.matmul(leverages * eta_derivative, whitened[rows], dtype=dtype)
            if glm.dispersion is None:
                return gradient
            return np.column_stack(
                [gradient, np.sum(leverages * dispersion_derivative, axis=1) * approximation.covariance_factor[-1, -1]]
            )

        arguments = compute_weights, len(points), compute_gradient if has_gradient else None
        if (grouped := self._grouped_columns) is None:
            results = compute_log_gram_determinants(whitened, *arguments)
        else:
            results = grouped.compute_log_determinants(*arguments)
            results[:, 0] -= np.log(np.bincount(grouped.group_indices, likelihood.weights)).sum()
            results[:, 0] += 2 * np.linalg.slogdet(approximation.covariance_factor[:column_count, :column_count])[1]
        if is_approximate and not np.isfinite(results).all():
            return self.evaluate_at(points, approximation, has_gradient=has_gradient)
        return results


@dataclass(frozen=True, eq=False)
class CategoricalJeffreysPrior:
    """Jeffreys' log prior for an ordinal or categorical response, whose information is a finite sum."""

    likelihood: RowLikelihood
    center: Array  # a point in the posterior's bulk

    def compute_log_density(self, points: Array) -> Array:
        """Return the exact value, or its tangent at `center` if that is costly and there are many rows."""
        likelihood, dimension = self.likelihood, len(self.center)
        cost = len(likelihood.frequency_weights) * (likelihood.model.predictor_count + 1) * dimension**2
        if cost > _MAX_EXACT_COST and likelihood.observation_count > _MIN_TANGENT_ROW_COUNT * dimension:
            return points @ self(self.center)[1]
        return self._compute_exact_log_density(points)

    def _compute_exact_log_density(self, points: Array) -> Array:
        likelihood, model, blocks = self.likelihood, self.likelihood.model, self.likelihood.blocks
        assert isinstance(model, CategoricalRows)
        # Every predictor has the same columns. An ordinal model's also share their slopes, which need one product.
        is_shared = blocks[0].indices == blocks[-1].indices
        shared, specific = blocks[0].X[:, is_shared], blocks[0].X[:, ~is_shared]
        slope_indices, specific_indices = blocks[0].indices[is_shared], [block.indices[~is_shared] for block in blocks]
        specific_products, cross_products, shared_products = (
            first[:, :, None] * second[:, None] * likelihood.weights[:, None, None]
            for first, second in ((specific, specific), (specific, shared), (shared, shared))
        )

        def evaluate_batch(batch: Array) -> Array:
            total, sums = (
                np.zeros((len(batch), *[len(self.center)] * 2)),
                np.zeros((len(blocks), len(batch), len(specific))),
            )
            for (j, r), entries in model.compute_information_entries(likelihood.compute_etas(batch)).items():
                part = np.tensordot(entries, specific_products, 1)
                for first, second in {(j, r), (r, j)}:
                    total[:, *np.ix_(specific_indices[first], specific_indices[second])] = part
                    sums[first] += entries
            for indices, part in zip(specific_indices, np.tensordot(sums, cross_products, 1), strict=True):
                total[:, *np.ix_(indices, slope_indices)], total[:, *np.ix_(slope_indices, indices)] = part, part.mT
            total[:, *np.ix_(slope_indices, slope_indices)] = np.tensordot(sums.sum(0), shared_products, 1)
            return np.linalg.slogdet(total)[1] / 2

        return likelihood.map_points(evaluate_batch, points)

    def __call__(self, point: Array) -> Derivatives:
        """Return the value, the gradient, and a Hessian of 0, since the likelihood's dominates."""
        steps = np.zeros(len(point))
        for block in self.likelihood.blocks:
            steps[block.indices] = _DIFFERENCE_STEP / np.abs(block.X).max(0)
        gradient = differentiate(self._compute_exact_log_density, point[None], steps)[0]
        return self._compute_exact_log_density(point[None])[0], gradient, np.zeros((len(point),) * 2)
