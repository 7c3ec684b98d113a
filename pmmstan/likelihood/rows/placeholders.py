"""Placeholder bounds, such as 999 for infinity. The likelihood is the same, but their rows are censored, not binned."""

from dataclasses import replace

import numpy as np

from pmmstan.data.censoring import Censoring
from pmmstan.likelihood.checks import get_support
from pmmstan.likelihood.rows.censoring_limits import CensoringWithLimits, add_censoring_limits
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array

_MAX_INFORMATION_CHANGE = 0.02  # relative, in any direction. A tail of probability 1e-4 can have a third of it


def remove_placeholder_bounds(likelihood: RowLikelihood, point: Array) -> RowLikelihood | None:
    """Return `likelihood` without the extreme bounds that add no information at `point`, or None if all add some."""
    assert isinstance(likelihood.censoring, CensoringWithLimits)
    censoring = likelihood.censoring.effective_censoring
    is_interval, bounds = censoring.kind_masks["between"], np.array([censoring.low, censoring.high])
    bounds = bounds[np.isfinite(bounds)]

    def compute_hessian(rows: Censoring) -> Array:
        return replace(likelihood, censoring=rows).compute_derivatives(point)[2]

    def is_negligible(is_upper_removed: Array, is_lower_removed: Array) -> bool:
        if not (is_upper_removed | is_lower_removed).any():
            return False
        hessian = np.nan_to_num(compute_hessian(censoring))
        change = np.linalg.pinv(hessian) @ (
            compute_hessian(censoring.remove_bounds(is_upper_removed, is_lower_removed)) - hessian
        )
        return bool(abs(np.trace(change @ change)) < _MAX_INFORMATION_CHANGE**2)

    no_rows, min_bound, max_bound = np.zeros_like(is_interval), bounds.min(initial=np.inf), bounds.max(initial=-np.inf)
    is_upper_removed = is_interval & (censoring.high == max_bound) & (censoring.low < max_bound).all()
    is_lower_removed = is_interval & (censoring.low == min_bound) & (censoring.high > min_bound).all()
    is_upper_removed, is_lower_removed = (
        is_upper_removed & is_negligible(is_upper_removed, no_rows),
        is_lower_removed & is_negligible(no_rows, is_lower_removed),
    )
    if not (is_upper_removed | is_lower_removed).any():
        return None
    effective_censoring, support = (
        censoring.remove_bounds(is_upper_removed, is_lower_removed),
        get_support(likelihood.spec.family),
    )
    return replace(
        likelihood,
        censoring=add_censoring_limits(likelihood.design, effective_censoring, likelihood.frequency_weights, support),
    )
