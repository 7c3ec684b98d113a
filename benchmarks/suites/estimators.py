"""Estimates that compete with `aup` in a logistic or Poisson regression.

FLIC and FLAC are from Puhr, Heinze, Nold, Lusa and Geroldinger (2017), who define them for the logistic model.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pmmstan.likelihood.binding import bind_model
from pmmstan.spec import Spec

MAX_STEP_COUNT, TOLERANCE = 100, 1e-9


def fit_logistic(X: np.ndarray, y: np.ndarray, start: np.ndarray, weights: Any = 1.0, offset: Any = 0.0) -> np.ndarray:
    """By Newton's method with short steps; NaN if there is no maximum."""
    beta = start
    for _ in range(MAX_STEP_COUNT):
        probabilities = special.expit(X @ beta + offset)
        information = (X.T * weights * probabilities * (1 - probabilities)) @ X
        step = np.linalg.lstsq(information, X.T @ (weights * (y - probabilities)), rcond=0)[0]
        beta = beta + step / max(1.0, np.abs(step).max())
        if np.abs(step).max() < TOLERANCE:
            return beta
    return np.nan * beta


def fit_flic(X: np.ndarray, y: np.ndarray, firth: np.ndarray) -> np.ndarray:
    """Firth's slopes, with the intercept's MLE given them."""
    return firth + np.eye(len(firth))[0] * fit_logistic(X[:, :1], y, np.zeros(1), offset=X @ firth)


def fit_flac(X: np.ndarray, y: np.ndarray, firth: np.ndarray) -> np.ndarray:
    """The MLE from the data and the pseudo-data of Firth's method, with a covariate that marks the second."""
    probabilities = special.expit(X @ firth)
    scaled = X * np.sqrt(probabilities * (1 - probabilities))[:, None]
    leverages = np.sum(np.linalg.qr(scaled)[0] ** 2, axis=1)
    augmented = np.block([[X, 0 * X[:, :1]], [X, 1 + 0 * X[:, :1]]])
    responses, weights = np.append(y, 0.5 + 0 * y), np.append(1 + 0 * y, leverages)
    return fit_logistic(augmented, responses, np.append(firth, 0), weights)[:-1]


def estimate_means(spec: Spec, rows: pd.DataFrame, data: pd.DataFrame) -> dict[str, np.ndarray]:
    """Each rival's predicted means, with NaN where it has none."""
    bound = bind_model(spec, data)
    targets, firth = bound.build_rows(rows), bound.interval_density.prior.mode_parameters
    plug_ins, X, y, new = targets.plug_ins, bound.data.X, bound.data.y, bound.data.build_rows(rows).X
    exists = np.where(bound.matching.estimate.parameters is None, np.nan, 1.0)
    result = {"MLE": exists * plug_ins.value, "corrected plug-in": exists * plug_ins.corrected}
    if spec.family.support_bounds[1] != 1:
        return result | {"Firth": np.exp(new @ firth)}
    coefficients = {"Firth": firth, "FLIC": fit_flic(X, y, firth), "FLAC": fit_flac(X, y, firth)}
    return result | {name: special.expit(new @ beta) for name, beta in coefficients.items()}
