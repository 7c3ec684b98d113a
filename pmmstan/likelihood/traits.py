"""The sampler's traits that follow from a model's specification."""

from dataclasses import replace

from pmmstan.base.program import LARGE_SAMPLE_ROW_COUNT, REGRESSION_ROW_COUNT, SamplerTraits
from pmmstan.families.family import Family
from pmmstan.spec import Spec

_INTEGRAL_COST = 2e4  # of a gradient that contains an integral
_COSTLY_FRACTION = 0.8  # of the rows that a short run otherwise needs: a costly model accepts more risk of a rerun


def build_traits(spec: Spec, family: Family, gradient_cost: float, has_hard_boundary: bool) -> SamplerTraits:
    """Return the traits that `spec` determines, such as the sample sizes from which a short run is tried."""
    # Truncation hides the location of the mean.
    has_ridge = bool(spec.censoring and spec.censoring.truncation_kinds)
    traits = SamplerTraits(gradient_cost=gradient_cost, has_hard_boundary=has_hard_boundary, has_ridge=has_ridge)
    if spec.is_glm:
        # Under 'aup' a probability's weight is 1 / (p * (1 - p)), which is the most uneven of all.
        is_uneven = spec.prior == "aup" and family.discrete and bool(family.support_bounds[1].is_finite)
        row_counts = REGRESSION_ROW_COUNT, _COSTLY_FRACTION * REGRESSION_ROW_COUNT
        return replace(traits, short_run_row_counts=row_counts, has_uneven_weights=is_uneven)
    if has_ridge or has_hard_boundary or not (spec.has_predictors or gradient_cost >= _INTEGRAL_COST):
        return traits
    row_count = REGRESSION_ROW_COUNT if spec.has_predictors else LARGE_SAMPLE_ROW_COUNT
    return replace(traits, short_run_row_counts=(row_count, row_count))
