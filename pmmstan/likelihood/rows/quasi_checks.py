"""Checks that a quasi-likelihood has estimates of its coefficients and of its dispersion."""

import numpy as np

from pmmstan.data.table import format_row_labels
from pmmstan.errors import DataError, PosteriorError
from pmmstan.likelihood.checks import get_support
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.separation import find_separable_rows
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Optimum

_MAX_SEPARATED_SCORE = 1e-6  # the optimiser stops once the scores of separated rows sum to about 1e-8
_ZERO_TOTAL = 1e-9  # relative to the total of the absolute responses


def validate_negative_responses(likelihood: RowLikelihood) -> None:
    """Reject a quasi-Poisson response with negative values if no positive means solve the score equations."""
    y, design = likelihood.y, likelihood.design
    if likelihood.spec.family.metadata.variance_power != 1 or (y >= 0).all():
        return
    columns, weighted_y = likelihood.columns + 0 * y[:, None], likelihood.frequency_weights * y
    total = weighted_y @ columns / np.abs(weighted_y).sum()
    total[np.abs(total) < _ZERO_TOTAL * np.abs(columns).max()] = 0
    # The quasi-likelihood does not decrease along d if columns @ d <= 0 and total @ d >= 0.
    is_vanishing = find_separable_rows(np.vstack([-columns, total / (np.linalg.norm(total) or 1.0)]))[0][:-1]
    if (is_invalid := is_vanishing & (y < 0)).any():
        raise DataError(
            f"The {likelihood.spec.family.name} estimate does not exist: {design.response_name!r} is negative in "
            f"{format_row_labels(design.index, is_invalid)}, and no positive means match the totals of "
            "the response, as "
            "when a level sums to 0 or less. Merge that level with another, use fewer terms, or correct those rows."
        )


def validate_quasi_optimum(likelihood: RowLikelihood, optimum: Optimum, is_exact: Array) -> None:
    """Reject a fit with no residual variation or an unbounded objective. `is_exact` marks working residuals of 0."""
    family, design, y = likelihood.spec.family, likelihood.design, likelihood.y
    support = get_support(family)
    # A separated row is fitted exactly in the limit, although its working residual does not tend to 0.
    scores = likelihood.weights * likelihood.compute_terms(optimum.point, 1)[0]
    is_separated = np.isin(y, (support.lower, support.upper)) & (np.abs(scores) < _MAX_SEPARATED_SCORE)
    if (is_exact | is_separated).all() or not y.any():
        alternative = "'binomial' for successes out of trials" if support.upper == 1 else "'poisson' for counts"
        raise PosteriorError(
            f"The dispersion of the {family.name} family cannot be estimated: {design.response_name!r} lies exactly "
            f"on the fitted curve, so every residual is 0. Use a family with no dispersion, such as {alternative}, "
            "or check the data."
        )
    if not optimum.is_attained and (family.metadata.variance_power or 0) >= 2 and not y.all():
        raise DataError(
            f"The {family.name} estimate does not exist: {design.response_name!r} is 0 in "
            f"{format_row_labels(design.index, y == 0)}, and with power={family.metadata.variance_power:g} the "
            "quasi-likelihood increases without bound as a mean there tends to 0. Use a power below 2."
        )
