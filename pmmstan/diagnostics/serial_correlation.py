"""A test of the residuals' lag-1 correlation in the order of the rows."""

import numpy as np
import pandas as pd
from scipy import linalg, special

from pmmstan.base.model import BoundModel
from pmmstan.numerics.arrays import Array
from pmmstan.prediction.grids import list_covariates

_MIN_DEGREES_OF_FREEDOM = 10  # with fewer, the test has almost no power and the beta approximation is poor
_MIN_VARIANCE = 1e-12  # below this the design alone determines the correlation
_MAX_KEY_CHANGE_FRACTION = 0.5  # of adjacent rows, for a sort key: its runs then average at least two rows


def compute_lag_one_test(residuals: Array, tangents: Array) -> tuple[float, float] | None:
    """Return the lag-1 correlation and its two-sided p-value, or None if there are too few residuals.

    Fitting removes the span of `tangents` from the residuals, which correlates neighbours in sorted data. As in
    Durbin and Watson's test, the null distribution is a beta with the exact mean and variance given that span.
    """
    norms = np.linalg.norm(tangents, axis=0)
    basis = linalg.orth(tangents[:, norms > 0] / norms[norms > 0])
    row_count, rank = basis.shape
    if (degrees_of_freedom := row_count - rank) < _MIN_DEGREES_OF_FREEDOM:
        return None
    residuals = residuals - basis @ (basis.T @ residuals)
    # The statistic is e'Ae / e'e, where A averages each row's two neighbours, and M projects off the basis.
    neighbor_means = np.zeros_like(basis)
    neighbor_means[1:] += basis[:-1] / 2
    neighbor_means[:-1] += basis[1:] / 2
    inner = basis.T @ neighbor_means
    mean = -np.trace(inner) / degrees_of_freedom  # tr(MA) / degrees_of_freedom
    squared_trace = (row_count - 1) / 2 - 2 * np.sum(neighbor_means**2) + np.sum(inner**2)  # tr(MAMA)
    variance = 2 * (squared_trace / degrees_of_freedom - mean**2) / (degrees_of_freedom + 2)
    if not (variance > _MIN_VARIANCE and residuals.any()):
        return None
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
    concentration = (1 - mean**2) / variance - 1
    arguments = concentration * (1 + mean) / 2, concentration * (1 - mean) / 2, (1 + correlation) / 2
    return float(correlation), float(2 * min(special.betainc(*arguments), special.betaincc(*arguments)))


def is_sorted_by_response(model: BoundModel) -> bool:
    """Whether the response is monotone within each run of equal sort keys, which alone would correlate residuals."""
    data = model.data
    keys = [pd.factorize(data.frame[name])[0] for name in list_covariates(model)]
    if data.censoring is not None:
        keys.append(data.censoring.kind_masks["exact"].astype(int))
    responses = [data.y, data.y * data.observation_counts]
    if data.levels is not None:  # labels may be sorted alphabetically
        responses.append(np.argsort(np.argsort(data.levels.astype(str)))[data.y.astype(int)])
    is_same_run = np.ones(len(data.y) - 1, dtype=bool)
    for key in keys:
        if (changes := np.diff(key) != 0).mean() <= _MAX_KEY_CHANGE_FRACTION:
            is_same_run &= ~changes
    steps = [np.diff(response)[is_same_run] for response in responses]
    return any((step >= 0).all() or (step <= 0).all() for step in steps)
