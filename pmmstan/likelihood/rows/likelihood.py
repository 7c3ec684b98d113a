"""The likelihood of a model with linear predictors, with its O(1/n) expansions as sums over the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.derivation.expansion import Expansion
from pmmstan.likelihood.rows.sums import RowSums
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.optimize import compute_covariance_factor
from pmmstan.numerics.threads import map_in_threads

_DIFFERENCE_STEP = 0.01  # posterior standard deviations: well inside the support, and far above rounding error
_ELEMENTS_PER_PAIR = 16  # for each row and pair of predictors, so that a chunk's support points fit in memory


class RowLikelihood(RowSums):
    """`RowSums` with the expected and observed expansions."""

    def compute_expansion(self, point: Array) -> Expansion:
        return _compute_expected_expansion(self, point)

    def compute_observed_expansion(self, point: Array) -> Expansion | None:
        return compute_partial_expansion(self, point, self.model.predictor_count)

    def differentiate_information(self, origin: ExpansionPoint, directions: Array) -> Array:
        return _differentiate_information(
            self, self.to_points(origin.parameters), origin.expansion.covariance, directions
        )


def compute_row_information(likelihood: RowLikelihood, point: Array) -> Array:
    """Return each row's expected information about its predictors."""
    return _map_row_chunks(likelihood, point, lambda rows, *arguments: likelihood.model.compute_information(*arguments))


def compute_information(likelihood: RowLikelihood, point: Array) -> tuple[Array, int]:
    """Return the expected information of one observation, and the number of predictors that it covers."""
    information = compute_row_information(likelihood, point)
    predictor_count, normalized_weights = information.shape[1], likelihood.weights / likelihood.observation_count
    return likelihood.assemble_hessian(
        list(information[:, *np.triu_indices(predictor_count)].T), normalized_weights
    ), predictor_count


def _compute_expected_expansion(likelihood: RowLikelihood, point: Array) -> Expansion:
    """Return the expansion from expected derivatives, for the predictors that the row model's information covers."""
    model, normalized_weights = likelihood.model, likelihood.weights / likelihood.observation_count
    total, predictor_count = compute_information(likelihood, point)
    dimension = 1 + max(block.indices.max() for block in likelihood.blocks[:predictor_count])
    covariance_factor = compute_covariance_factor(total[:dimension, :dimension])
    covariances = _compute_predictor_covariances(likelihood, covariance_factor, predictor_count)
    steps = _compute_difference_steps(likelihood, covariances / likelihood.observation_count)

    def contract_tensors(rows: slice, etas: list[Array], y: Any, v: Any) -> Array:
        return np.stack(
            [
                np.einsum("njr,njrs->sn", covariances[rows], t)
                for t in model.compute_third_order(etas, y, v, steps[rows])
            ]
        ).T

    information_contraction, third_contraction = (
        likelihood.assemble_gradient(part, normalized_weights)[:dimension]
        for part in _map_row_chunks(likelihood, point, contract_tensors).T
    )
    return Expansion(covariance_factor @ covariance_factor.T, third_contraction, information_contraction)


def _differentiate_information(likelihood: RowLikelihood, point: Array, covariance: Array, directions: Array) -> Array:
    """Return v^j v^r v^s d_j I_rs for each row v of `directions`. `covariance` is the inverse of I."""
    model, normalized_weights = likelihood.model, likelihood.weights / likelihood.observation_count
    blocks = [block for block in likelihood.blocks if block.indices.max() < len(covariance)]
    covariance_factor = np.linalg.cholesky(covariance)
    steps = _compute_difference_steps(
        likelihood,
        _compute_predictor_covariances(likelihood, covariance_factor, len(blocks)) / likelihood.observation_count,
    )

    def sum_rows(rows: slice, etas: list[Array], y: Any, v: Any) -> Array:
        derivatives, sums = (
            model.compute_third_order(etas, y, v, steps[rows])[0] * normalized_weights[rows, None, None, None],
            [],
        )
        for chunk in split_into_chunks(len(directions), derivatives[:, 0].size):
            eta_steps = [block.take(rows).X @ directions[chunk][:, block.indices].T for block in blocks]
            stacked = np.stack(np.broadcast_arrays(*eta_steps, derivatives[:, :1, 0, 0])[:-1], axis=1)
            contracted = (derivatives.reshape(len(derivatives), -1, len(blocks)) @ stacked).reshape(
                *derivatives.shape[:3], -1
            )
            sums.append(np.einsum("njrt,njt,nrt->t", contracted, stacked, stacked))
        return np.concatenate(sums)[None]

    return _map_row_chunks(likelihood, point, sum_rows).sum(0)


def compute_partial_expansion(
    likelihood: RowLikelihood, point: Array, predictor_count: int, prior_hessian: Any = 0.0
) -> Expansion | None:
    """Return the expansion from observed derivatives for the first `predictor_count` predictors.

    The result is None if `point` is not a maximum. `prior_hessian` is for a `point` that is a posterior mode.
    """
    dimension = 1 + max(block.indices.max() for block in likelihood.blocks[:predictor_count])
    try:
        covariance_factor = np.linalg.inv(
            np.linalg.cholesky(-(likelihood.compute_derivatives(point)[2] + prior_hessian)[:dimension, :dimension])
        ).T
    except np.linalg.LinAlgError:
        return None
    covariances = _compute_predictor_covariances(likelihood, covariance_factor, predictor_count)
    steps = _compute_difference_steps(likelihood, covariances)
    contractions = [
        np.einsum(
            "njr,njr->n",
            covariances,
            compute_third_derivatives(likelihood, point, k, steps[:, k])[:, :predictor_count, :predictor_count],
        )
        for k in range(predictor_count)
    ]
    third_contraction = likelihood.assemble_gradient(contractions, likelihood.weights)[:dimension]
    expansion = Expansion(
        likelihood.observation_count * covariance_factor @ covariance_factor.T,
        third_contraction,
        np.full(dimension, np.nan),
    )
    return expansion if np.isfinite(third_contraction).all() else None


def compute_third_derivatives(likelihood: RowLikelihood, point: Array, k: int, steps: Array) -> Array:
    """Return the derivative of each row's Hessian with respect to predictor k, by central differences."""
    model, etas = likelihood.model, likelihood.compute_etas(point)
    forward, backward = (
        model.compute_terms(
            [*etas[:k], etas[k] + sign * steps, *etas[k + 1 :]], likelihood.responses, likelihood.v, (2,)
        )
        for sign in (1, -1)
    )
    return model.build_symmetric_matrix(
        [(first - second) / (2 * steps) for first, second in zip(forward, backward, strict=True)]
    )


def _map_row_chunks(likelihood: RowLikelihood, point: Array, function: Callable[..., Array]) -> Array:
    """Concatenate `function(rows, etas, y, v)` over chunks of rows."""
    row_count, v, y = len(likelihood.frequency_weights), likelihood.v, likelihood.responses
    etas = [np.broadcast_to(eta, row_count) for eta in likelihood.compute_etas(point)]

    def evaluate_chunk(rows: slice) -> Array:
        with np.errstate(all="ignore"):
            return function(rows, [eta[rows] for eta in etas], y[rows], v[rows] if np.ndim(v) else v)

    return np.concatenate(
        list(
            map_in_threads(
                evaluate_chunk, split_into_chunks(row_count, _ELEMENTS_PER_PAIR * len(etas) ** 2), warm_up=False
            )
        )
    )


def _compute_predictor_covariances(likelihood: RowLikelihood, covariance_factor: Array, predictor_count: int) -> Array:
    """Return each row's covariance matrix of its predictors, given the factor of the point's covariance."""
    whitened = [block.X @ covariance_factor[block.indices] for block in likelihood.blocks[:predictor_count]]
    covariances = np.empty((len(likelihood.frequency_weights), predictor_count, predictor_count))
    for j, r in zip(*np.triu_indices(predictor_count), strict=True):
        covariances[:, j, r] = covariances[:, r, j] = np.vecdot(whitened[j], whitened[r])
    return covariances


def _compute_difference_steps(likelihood: RowLikelihood, covariances: Array) -> Array:
    deviations = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    # Near a bound, a log or a logit has a huge standard deviation, but is nonlinear within one unit.
    max_deviations = np.where(likelihood.model.has_units, np.inf, 1.0)[: deviations.shape[1]]
    return _DIFFERENCE_STEP * np.where(deviations > 0, np.minimum(deviations, max_deviations), 1.0)
