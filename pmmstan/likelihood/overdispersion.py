"""A score test of whether counts vary more than their family allows."""

from scipy import special

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.families.family import Family
from pmmstan.numerics.arrays import Array

_MIN_VARIANCE_RATIO = 1.3  # below this, 95% intervals still have over 91% coverage
_SIGNIFICANCE_LEVEL = 0.001


def detect_overdispersion(
    family: Family, y: Array, mean: Array, trials: Array, frequency_weights: Array, is_bounded: bool, leverage: float
) -> list[Diagnostic]:
    """Return a diagnostic if the score test rejects. `y` and `mean` are per trial; `leverage` is the mean over rows.

    Unlike Pearson's statistic, the score is robust to one event in a cell whose expected count is near 0.
    """
    is_informative = trials > 1 if is_bounded else trials > 0
    y, mean, trials, frequency_weights = (values[is_informative] for values in (y, mean, trials, frequency_weights))
    variance, residual = trials * mean * (1 - is_bounded * mean), trials * (y - mean)
    scores = residual**2 - variance * (1 - leverage) - (1 - 2 * is_bounded * mean) * residual
    expected, score_variance = (
        frequency_weights @ variance,
        frequency_weights @ (2 * variance**2 * (1 - is_bounded / trials)),
    )
    if not score_variance > 0 or leverage >= 1:
        return []
    # The ratio is treated as a chi-squared variable divided by its degrees of freedom, since a few rows may dominate.
    ratio, degrees_of_freedom = (
        1 + frequency_weights @ scores / (expected * (1 - leverage)),
        2 * expected**2 * (1 - leverage) / score_variance,
    )
    if (
        ratio < _MIN_VARIANCE_RATIO
        or special.chdtrc(degrees_of_freedom, degrees_of_freedom * ratio) > _SIGNIFICANCE_LEVEL
    ):
        return []
    detail = f"the variance is {ratio:.1f} times the family's, so intervals are too short"
    return [Diagnostic(StatusCode.OVERDISPERSED, detail=f"{detail} (use {family.metadata.overdispersed_alternative})")]
