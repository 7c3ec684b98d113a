"""The MLE under separation: the fit to the unseparated rows, and the directions in which the estimate diverges."""

from dataclasses import dataclass

import numpy as np

from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.derivation.expansion import Expansion
from pmmstan.likelihood.rows.layout import compute_orthonormal_span
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array

_LENGTH_TOLERANCE = 1e-7  # of a row's length, in orthonormal columns
_STEP_TOLERANCE = 1e-5  # relative to the largest step
_MAX_CONSTRAINT_COUNT = 2000  # rows in a linear program


@dataclass(frozen=True)
class Separation:
    """The finite part of a separated MLE, and the cone of directions in which it diverges."""

    unseparated_point: ExpansionPoint  # the MLE of the rows that are not separated
    null_space: Array  # spans the coefficients that those rows do not identify
    separated_rows: Array  # in the coordinates of `null_space`, with signs such that each tends to +inf
    basis: Array  # makes the design's columns orthonormal

    def compute_limits(self, contrasts: Array) -> Array:
        """Return for each row of `contrasts` 0 if its estimate is finite, and otherwise its infinite limit or NaN."""
        from scipy.optimize import nnls

        projected = contrasts @ self.null_space
        lengths = np.linalg.norm(projected, axis=1)
        is_divergent = lengths > _LENGTH_TOLERANCE * np.linalg.norm(contrasts @ self.basis, axis=1)
        distinct, inverse = np.unique(
            np.round(projected[is_divergent] / lengths[is_divergent, None], 10), axis=0, return_inverse=True
        )

        def compute_limit(contrast: Array) -> float:
            # Its sign is the same in every separating direction if it is a positive sum of the separated rows.
            signs = (sign for sign in (1, -1) if nnls(self.separated_rows.T, sign * contrast)[1] < _LENGTH_TOLERANCE)
            return next(signs, np.nan) * np.inf

        limits = np.zeros(len(contrasts))
        limits[is_divergent] = np.array([compute_limit(contrast) for contrast in distinct])[inverse.ravel()]
        return limits


def build_separation(
    likelihood: RowLikelihood, signs: Array, unseparated: RowLikelihood | None, point: Array | None
) -> Separation:
    """`signs` is the direction in which each row diverges. `point` is the MLE of `unseparated`, if both exist."""
    column_count, is_unseparated, columns = likelihood.column_count, signs == 0, likelihood.columns + 0 * signs[:, None]
    basis, null_space = (
        likelihood.basis[:column_count, :column_count],
        compute_null_space(columns[is_unseparated], likelihood.frequency_weights[is_unseparated]),
    )
    separated_rows = signs[~is_unseparated, None] * columns[~is_unseparated] @ null_space
    separated_rows = np.unique(
        np.round(separated_rows / np.linalg.norm(separated_rows, axis=1, keepdims=True), 10), axis=0
    )
    if unseparated is not None and point is not None:
        fitted = unseparated.build_expansion_point(
            unseparated.to_parameters(point), unseparated.compute_expansion(point)
        )
    else:
        origin, empty_basis = np.full(len(likelihood.basis), np.nan), np.zeros((len(likelihood.basis), 0))
        origin[:column_count] = 0.0 if unseparated is None else np.nan
        empty = Expansion(np.zeros((0, 0)), np.zeros(0), np.zeros(0))
        fitted = ExpansionPoint(likelihood.space.to_parameters(origin), empty, 1.0, likelihood.space, empty_basis)
    return Separation(fitted, basis @ null_space, separated_rows, basis)


def compute_null_space(columns: Array, weights: Array) -> Array:
    """Return an orthonormal basis of the steps that leave the predictors of these rows unchanged."""
    span = compute_orthonormal_span(columns, weights)
    return np.linalg.qr(span, mode="complete")[0][:, span.shape[1] :]


def find_separable_rows(rows: Array) -> tuple[Array, Array]:
    """Return the largest set of `rows` that one direction makes positive, with none negative, and that direction."""
    from scipy.optimize import linprog

    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    unit_rows = np.where(lengths > _LENGTH_TOLERANCE * lengths.max(), rows / np.maximum(lengths, 1e-300), 0)
    distinct, inverse = np.unique(np.round(unit_rows, 12), axis=0, return_inverse=True)
    is_separated, direction = np.zeros(len(distinct), dtype=bool), np.zeros(rows.shape[1])
    while True:
        step = linprog(-distinct[~is_separated].sum(0), A_ub=-distinct, b_ub=np.zeros(len(distinct)), bounds=(-1, 1)).x
        if step is None or not (is_new := (distinct @ step > _STEP_TOLERANCE) & ~is_separated).any():
            return is_separated[inverse.ravel()], direction
        is_separated, direction = is_separated | is_new, direction + step


def _solve_linear_program(objective: Array, **constraints: object) -> float | None:
    from scipy.optimize import linprog

    result = linprog(objective, **constraints)
    return float(result.fun) if result.success else None


def compute_separation_signs(likelihood: RowLikelihood, direction: Array) -> Array:
    """Return the sign of each row's step along `direction`, the last Newton step, or 0 if the row has converged."""
    eta_steps = likelihood.columns @ direction
    return np.where(np.abs(eta_steps) > _STEP_TOLERANCE * np.abs(eta_steps).max(), np.sign(eta_steps), 0)


def find_separating_terms(likelihood: RowLikelihood, direction: Array) -> list[str]:
    """Return a minimal set of terms that separates the same rows as `direction` does."""
    design = likelihood.design
    eta_steps, signs = likelihood.columns @ direction, compute_separation_signs(likelihood, direction)
    columns = design.X - design.X.mean(0) * design.formula.has_intercept * (np.ptp(design.X, axis=0) > 0)
    columns = columns / np.abs(columns).max(0)
    magnitudes = np.abs(np.linalg.lstsq(columns, eta_steps)[0])
    terms = np.array(design.column_terms)
    is_intercept = np.ptp(design.X, axis=0) == 0
    # Only the rows nearest the hyperplane constrain it. An R factor summarises the unseparated rows.
    separated_indices = np.flatnonzero(signs)[np.argsort(np.abs(eta_steps[signs != 0]))[:_MAX_CONSTRAINT_COUNT]]
    r_factor = np.asarray(np.linalg.qr(columns[signs == 0], mode="r"))
    r_factor[np.abs(r_factor) < 1e-10] = 0
    is_required = np.isin(terms, terms[magnitudes > 1e-5 * magnitudes.max()]) | is_intercept
    for term in sorted(set(terms[is_required & ~is_intercept]), key=lambda name: magnitudes[terms == name].max()):
        is_retained = is_required & (terms != term)
        constraints = {
            "A_ub": -signs[separated_indices, None] * columns[separated_indices][:, is_retained],
            "b_ub": -np.ones(len(separated_indices)),
        }
        constraints |= {"A_eq": r_factor[:, is_retained], "b_eq": np.zeros(len(r_factor))}
        if (
            is_retained.any()
            and _solve_linear_program(np.zeros(is_retained.sum()), bounds=(None, None), **constraints) is not None
        ):
            is_required = is_retained
    return list(dict.fromkeys(map(str, terms[is_required & ~is_intercept]))) or ["Intercept"]
