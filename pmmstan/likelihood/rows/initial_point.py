"""The initial point of the search for a maximum."""

import numpy as np

from pmmstan.errors import PosteriorError
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.layout import Block
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import search_coordinates
from pmmstan.spec import Spec

_SAMPLE_ROW_COUNT = 100
_LOG_GRID = np.arange(-60.0, 61)  # every order of magnitude that data come in
_LOGIT_GRID = np.arange(-6.0, 7)
_REAL_GRID = np.sinh(np.arange(-30.0, 31))


def find_initial_point(likelihood: RowLikelihood) -> Array:
    """Return least squares on the link scale for the main predictor, and a grid search's intercept for each other."""
    model = likelihood.model
    if isinstance(model, CategoricalRows):
        counts = np.bincount(likelihood.y.astype(int), likelihood.frequency_weights, model.predictor_count + 1) + 0.5
        point = np.zeros(likelihood.dimension)
        for block, intercept in zip(likelihood.blocks, model.compute_initial_etas(counts / counts.sum()), strict=True):
            point[block.indices] = _fit_least_squares(likelihood, block, intercept)
        return point
    log_likelihood, point = max(
        (_search_intercepts(likelihood, response) for response in _build_working_responses(likelihood)),
        key=lambda t: t[0],
    )
    if log_likelihood == -np.inf:
        raise PosteriorError(
            f"No coefficients were found that give every row a valid mean under the {likelihood.spec.link} link."
        )
    return point


def _is_location(spec: Spec) -> bool:
    """Return whether the main parameter is known to be a location of the response."""
    declared = spec.family.metadata.regression
    return spec.family.metadata.is_built_in and declared is not None and declared.parameter == spec.regression.parameter


def _fit_least_squares(likelihood: RowLikelihood, block: Block, eta: Array | float) -> Array:
    """Return the coefficients of `block` that best fit `eta`. Its columns are orthogonal."""
    return (
        (block.X * likelihood.frequency_weights[:, None]).T
        @ (eta - block.offset + 0 * likelihood.frequency_weights)
        / (likelihood.frequency_weights @ (block.X**2 + 0 * likelihood.frequency_weights[:, None]))
    )


def _build_working_responses(likelihood: RowLikelihood) -> list[Array]:
    """Return candidate approximations to the main predictor in each row."""
    spec, y, weights = likelihood.spec, likelihood.y, likelihood.frequency_weights
    link, center = LINKS[str(spec.link)], np.average(y, weights=weights)
    if spec.family.discrete:
        center = (center * likelihood.observation_count + 0.5) / (likelihood.observation_count + 1)
    elif not link.is_identity:
        center = np.average(np.abs(y), weights=weights) or 1.0
    with np.errstate(all="ignore"):
        if not link.is_identity:
            responses = [link.forward(mean) for mean in ((y + center) / 2, np.full(len(y), center))]
        else:
            responses = [
                np.log(np.where(y > 0, y, np.median(y[y > 0]))) if spec.family.support_bounds[0] == 0 and y.any() else y
            ]
        if not _is_location(spec):  # the parameter may be a rate, or no kind of location
            responses += [y, -responses[0], 0 * y]
    return [response for response in responses if np.isfinite(response).all()]


def _search_intercepts(likelihood: RowLikelihood, response: Array) -> tuple[float, Array]:
    """Fit `response`, search the intercepts, and return the log likelihood of a subsample and the point."""
    blocks, model, y = likelihood.blocks, likelihood.model, likelihood.y
    origin, directions = np.zeros(likelihood.dimension), np.zeros((len(blocks), likelihood.dimension))
    for k, block in enumerate(blocks):
        origin[block.indices] = _fit_least_squares(likelihood, block, 0.0 if k else response)
        directions[k, block.indices] = _fit_least_squares(likelihood, block, block.offset + 1.0)
    eta, min_eta = blocks[0].evaluate_at(origin), LINKS[str(likelihood.spec.link)].min_eta
    if min_eta is not None and not (eta > min_eta).all():
        return -np.inf, origin
    # Include the extreme rows, since they are the first to leave a support that depends on the parameters.
    sample_indices = np.append(
        np.arange(0, len(y), max(1, len(y) // _SAMPLE_ROW_COUNT)),
        [find_index(response - eta) for find_index in (np.argmin, np.argmax)],
    )
    sample_blocks, v = (
        [block.take(sample_indices) for block in blocks],
        likelihood.v[sample_indices] if np.ndim(likelihood.v) else likelihood.v,
    )
    is_count = likelihood.spec.family.discrete and likelihood.spec.family.metadata.is_built_in  # counts have no units
    grids = [
        _LOGIT_GRID if is_logit or is_count else _REAL_GRID if has_units else _LOG_GRID
        for is_logit, has_units in zip(model.is_logit, model.has_units, strict=True)
    ]
    search_indices = [*range(1, len(blocks)), *[0] * (not _is_location(likelihood.spec))]

    def compute_log_likelihood(intercepts: Array) -> Array:
        points = origin + intercepts @ directions[search_indices]
        with np.errstate(all="ignore"):
            return model.compute_terms(
                [block.evaluate_at(points) for block in sample_blocks], y[sample_indices], v, (0,)
            )[0].sum(-1)

    intercepts = search_coordinates(
        compute_log_likelihood, np.zeros(len(search_indices)), [grids[k] for k in search_indices]
    )
    return float(
        np.nan_to_num(compute_log_likelihood(intercepts), nan=-np.inf, neginf=-np.inf)
    ), origin + intercepts @ directions[search_indices]
