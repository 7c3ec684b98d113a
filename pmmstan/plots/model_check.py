"""Residual plots, and fitted against nonparametric survival curves for censored data."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from pmmstan.data.censoring import Censoring
from pmmstan.diagnostics.kaplan_meier import estimate_survival_curve
from pmmstan.diagnostics.residuals import CdfIntervals, compute_cdf_intervals
from pmmstan.errors import ModelError
from pmmstan.fit import Fit
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.threads import configure_numerics
from pmmstan.plots.drawing import GRID_POINT_COUNT, STYLES, get_fitted, label_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BIN_COUNT, _MIN_ROWS_PER_BIN = 10, 8
_COLOUR = STYLES["pmm"]["color"]


@configure_numerics()
def check(fit: Fit, *, ax: Any = None) -> Array:
    """Plot `Fit.residuals` against normal quantiles and fitted values, titled with the checks that `Fit.check` flags.

    For censored data, a third panel compares the fitted survival curve with the Kaplan-Meier estimate, or with
    Turnbull's for interval censoring.

    Parameters
    ----------
    fit
        The fitted model.
    ax
        One Axes per panel; by default those of a new figure.

    Returns
    -------
    ndarray
        The axes drawn on.

    Raises
    ------
    ModelError
        If `ax` has too few axes, or the fit has no residuals.
    """
    from matplotlib import pyplot

    fitted = get_fitted(fit)
    data, intervals, z = fitted.model.data, compute_cdf_intervals(fitted), fit.residuals().to_numpy()
    censoring = data.censoring
    panel_count = 2 + (censoring is not None)
    axes = (
        pyplot.subplots(1, panel_count, figsize=(4 * panel_count, 3.8), layout="constrained")[1]
        if ax is None
        else np.ravel(ax)
    )
    if len(axes) < panel_count:
        raise ModelError(f"This check has {panel_count} panels. Pass that many axes, or none.")
    table = fit.check()
    _draw_qq_plot(axes[0], z, ", ".join(table.index[table["status"] != "ok"]))
    _draw_residuals_against_fitted(axes[1], z, intervals.fitted_values, data.response_name)
    if censoring is not None:
        _draw_survival_curves(axes[2], censoring, data.freq_weights, intervals, data.response_name)
    return axes


def _draw_qq_plot(ax: Axes, z: Array, flagged_checks: str) -> None:
    ranks = np.arange(1, len(z) + 1)
    expected, band_indices = (
        special.ndtri((ranks - 0.5) / len(z)),
        np.unique(np.linspace(0, len(z) - 1, 5 * GRID_POINT_COUNT).astype(int)),
    )
    band = (
        special.ndtri(special.betaincinv(ranks[band_indices], len(z) + 1 - ranks[band_indices], tail))
        for tail in (0.025, 0.975)
    )
    ax.fill_between(expected[band_indices], *band, color=_COLOUR, alpha=0.15, linewidth=0, label="pointwise 95% band")
    ax.axline((0, 0), slope=1, color=_COLOUR, linewidth=1)
    ax.scatter(expected, np.sort(z), s=10, color="0.3", linewidths=0, zorder=3)
    label_axes(
        ax, "Normal quantile", "Residual", f"Flagged: {flagged_checks}" if flagged_checks else "No check is flagged"
    )


def _draw_residuals_against_fitted(ax: Axes, z: Array, fitted_values: Array, response_name: str) -> None:
    has_variation = np.ptp(fitted_values) > 0
    x = fitted_values if has_variation else np.arange(len(z))
    ax.axhline(0, color="0.6", linewidth=1)
    ax.scatter(x, z, s=10, color="0.3", alpha=0.5, linewidths=0)
    bins = np.array_split(np.argsort(x, kind="stable"), int(np.clip(len(z) // _MIN_ROWS_PER_BIN, 1, _MAX_BIN_COUNT)))
    centres, means, errors = np.array([(np.median(x[rows]), z[rows].mean(), 2 / np.sqrt(len(rows))) for rows in bins]).T
    ax.errorbar(centres, means, errors, fmt="o", color=_COLOUR, markersize=4, label="bin means ± 2 standard errors")
    if has_variation and x.min() > 0 and x.max() > 30 * x.min():
        ax.set_xscale("log")
    else:
        ax.locator_params(axis="x", nbins=5)
    label_axes(ax, f"Fitted {response_name}" if has_variation else "Row", "Residual", "")


def _draw_survival_curves(
    ax: Axes, censoring: Censoring, weights: Array, intervals: CdfIntervals, response_name: str
) -> None:
    assert intervals.distribution is not None
    distribution, (points, survival) = intervals.distribution, estimate_survival_curve(censoring, weights)
    bounds = np.concatenate([censoring.low, censoring.high, censoring.window_low])
    start, stop = bounds[np.isfinite(bounds)].min(), bounds[np.isfinite(bounds)].max()
    grid = np.linspace(start, stop, GRID_POINT_COUNT)
    cdf_values = np.hstack(
        [np.broadcast_to(distribution.cdf(np.array([[value]])), (len(weights), 1)) for value in grid]
    )
    censoring_kinds = {
        kind
        for part in (censoring, censoring.truncation_intervals)
        for kind, rows in part.kind_masks.items()
        if rows.any()
    } - {"exact"}
    if censoring_kinds == {"above"}:
        fitted_survival = _compute_expected_kaplan_meier(
            grid, 1 - cdf_values, censoring.window_low, censoring.y, weights
        )
    elif censoring_kinds == {"below"}:
        fitted_survival = (
            1
            - _compute_expected_kaplan_meier(
                -grid[::-1], cdf_values[:, ::-1], -censoring.window_high, -censoring.y, weights
            )[::-1]
        )
    else:
        lower_cdf, upper_cdf = (
            np.average(np.ravel(distribution.cdf(np.array([[bound]]))) + 0 * weights, weights=weights)
            if np.isfinite(bound)
            else bound > 0
            for bound in (censoring.window_low.min(), censoring.window_high.max())
        )
        fitted_survival = (1.0 * upper_cdf - np.average(cdf_values, axis=0, weights=weights)) / (
            1.0 * upper_cdf - lower_cdf
        )
    steps = np.concatenate([[start], points, [stop]]), np.concatenate([[1.0], survival, survival[-1:]])
    method = "Kaplan–Meier" if len(censoring_kinds) < 2 and "between" not in censoring_kinds else "Turnbull"
    ax.step(*steps, where="post", color="0.3", label=method)
    ax.plot(grid, fitted_survival, color=_COLOUR, label="fitted")
    ax.locator_params(axis="x", nbins=5)
    ax.set_ylim(0, 1.03)
    label_axes(ax, response_name, "Survival probability", "")


def _compute_expected_kaplan_meier(grid: Array, survival: Array, entries: Array, exits: Array, weights: Array) -> Array:
    """Return the model's expected Kaplan-Meier curve on `grid`, averaging each step over the rows at risk."""
    risk_weights = weights[:, None] * (
        (entries[:, None] <= grid[:-1]) & (grid[:-1] < exits[:, None]) & (survival[:, :-1] > 0)
    )
    conditional_survival = np.sum(
        risk_weights * np.nan_to_num(survival[:, 1:] / survival[:, :-1]), axis=0
    ) / risk_weights.sum(0)
    initial_survival = (
        1.0 if np.isfinite(entries).all() else np.average(survival[:, 0], weights=weights * ~np.isfinite(entries))
    )
    return initial_survival * np.cumprod(np.append(1.0, np.nan_to_num(conditional_survival, nan=1.0)))
