"""Frequentist performance metrics. Arrays have shape (replicates, rows), and NaN marks an excluded replicate."""

from typing import Any

import numpy as np

from pmmstan.numerics.arrays import Array


def compute_mean_and_error(values: Array, control: Any = 0.0) -> tuple[Array, Array]:
    """Return the mean of `values` over the included replicates, and its standard error.

    The control variate `control` has mean zero over all replicates, but not over the included ones. It is therefore
    subtracted for every replicate, and the total is divided by the included count.
    """
    is_included = ~np.isnan(values)
    included_count = is_included.sum(0)
    with np.errstate(all="ignore"):
        terms = np.where(is_included, values, 0.0) - control
        mean = np.where(included_count > 0, terms.sum(0) / included_count, np.nan)
        standard_error = np.sqrt(
            np.square(terms - is_included * mean).sum(0) / (included_count * (included_count - 1.0))
        )
    return mean, np.where((included_count > 1) & np.isfinite(mean), standard_error, np.nan)


def compute_accuracy(estimates: Array, truth: Array, linear_terms: Array, plug_ins: Array) -> dict[str, Array]:
    """Return the bias, mean difference from the plug-in ("gap") and RMSE, each with its standard error."""
    errors = estimates - truth
    with np.errstate(all="ignore"):
        bias, plug_in_difference = (
            compute_mean_and_error(errors, linear_terms),
            compute_mean_and_error(estimates - plug_ins),
        )
        mse, mse_error = compute_mean_and_error(errors**2)
        rmse = np.sqrt(mse), np.where(mse == 0, 0.0, mse_error / (2 * np.sqrt(mse)))
    return build_estimate_columns(bias=bias, gap=plug_in_difference, rmse=rmse)


def build_estimate_columns(**pairs: tuple[Array, Array]) -> dict[str, Array]:
    """Return the columns `<name>` and `<name>_se` for each (estimate, standard error) pair."""
    return {name + suffix: part for name, pair in pairs.items() for suffix, part in zip(("", "_se"), pair, strict=True)}
