"""Score tests for omitted terms, and Cook's distances, from the rows' scores and information without a refit."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pmmstan.likelihood.rows.likelihood import RowLikelihood, compute_row_information
from pmmstan.numerics.arrays import Array

_COLLINEARITY_TOLERANCE = 1e-8  # fraction of a column's information that is orthogonal to the model's columns
_MAX_LEVERAGE = 0.99  # above this, a row determines a coefficient alone and has no residual


@dataclass(frozen=True)
class RowScoreTests:
    """The rows' scores and information at one parameter vector."""

    likelihood: RowLikelihood
    scores: Array  # (rows, predictors)
    information: Array  # (rows, predictors, predictors)
    covariance: Array  # of a point
    predictor: Array  # the main one, standardised

    @classmethod
    def from_likelihood(cls, likelihood: RowLikelihood, parameters: Array) -> RowScoreTests | None:
        """Return None if the scores or the information are not finite at `parameters`."""
        point = likelihood.to_points(parameters)
        information = compute_row_information(likelihood, point)
        predictor_count, row_count = information.shape[1], len(likelihood.y)
        scores = np.column_stack(
            [np.broadcast_to(term, row_count) for term in likelihood.compute_terms(point, 1)[:predictor_count]]
        )
        total = likelihood.assemble_hessian(
            list(information[:, *np.triu_indices(predictor_count)].T), likelihood.weights
        )
        if not (np.isfinite(total).all() and np.isfinite(scores).all()):
            return None
        scales = np.sqrt(np.where(np.diag(total) > 0, np.diag(total), 1.0))
        covariance = np.linalg.pinv(total / np.outer(scales, scales), hermitian=True) / np.outer(scales, scales)
        eta = likelihood.compute_etas(point)[0] - likelihood.blocks[0].offset + np.zeros(row_count)
        return cls(likelihood, scores, information, covariance, (eta - eta.mean()) / (eta.std() or 1.0))

    def compute_p_value(self, column: Array) -> float:
        """Return the p-value of Rao's test for adding `column` to the main formula, or NaN if that spans it."""
        likelihood, predictor_count, level_kind = (
            self.likelihood,
            self.scores.shape[1],
            self.likelihood.spec.regression.level_kind,
        )
        # An ordinal model's term shifts every threshold, and a categorical one has a coefficient for each level.
        contrasts = (
            np.ones((1, predictor_count))
            if level_kind == "ordered"
            else np.eye(predictor_count)[: predictor_count if level_kind else 1]
        )
        weighted, column_information = (
            likelihood.weights * column,
            contrasts @ np.tensordot(likelihood.weights * column**2, self.information, 1) @ contrasts.T,
        )
        cross_information = np.array(
            [likelihood.assemble_gradient(list((self.information @ contrast).T), weighted) for contrast in contrasts]
        )
        residual_information = column_information - cross_information @ self.covariance @ cross_information.T
        if not np.linalg.eigvalsh(residual_information).min() > _COLLINEARITY_TOLERANCE * np.trace(column_information):
            return np.nan
        gradient = likelihood.assemble_gradient(list(self.scores.T), likelihood.weights)  # 0 at an MLE
        score = contrasts @ (weighted @ self.scores) - cross_information @ self.covariance @ gradient
        return float(special.chdtrc(len(contrasts), score @ np.linalg.solve(residual_information, score)))

    def compute_cook_distances(self) -> Array:
        """Return Cook's distance for omitting one observation of each row, by one step of Fisher scoring."""
        likelihood, predictor_count = self.likelihood, self.scores.shape[1]
        blocks, covariances = likelihood.blocks[:predictor_count], np.empty_like(self.information)
        for j, r in np.ndindex(predictor_count, predictor_count):
            covariances[:, j, r] = np.vecdot(
                blocks[j].X @ self.covariance[np.ix_(blocks[j].indices, blocks[r].indices)], blocks[r].X
            )
        covariances *= (likelihood.weights / np.maximum(likelihood.design.freq_weights, 1))[:, None, None]
        weights = likelihood.weights / np.maximum(likelihood.design.freq_weights, 1)
        hat_matrices = self.information @ covariances
        is_saturated = np.trace(hat_matrices, axis1=1, axis2=2) > _MAX_LEVERAGE
        adjusted_scores = np.linalg.solve(
            np.eye(predictor_count) - hat_matrices * ~is_saturated[:, None, None], self.scores[..., None]
        )[..., 0]
        return (
            ~is_saturated
            * weights
            * np.einsum("nj,njr,nr->n", adjusted_scores, covariances, adjusted_scores)
            / np.count_nonzero(np.diag(self.covariance))
        )
