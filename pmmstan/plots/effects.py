"""Plots of effects with their intervals, and of return levels against return periods."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pmmstan.errors import ModelError
from pmmstan.fit import Fit
from pmmstan.numerics.threads import configure_numerics
from pmmstan.plots.drawing import (
    GROUP_COLOURS,
    STYLES,
    format_values,
    get_fitted,
    get_or_create_axes,
    label_axes,
    mark_infinite,
    mark_status,
    set_log_ticks,
)
from pmmstan.prediction.effects import compute_effect
from pmmstan.prediction.predictions import PredictionRequest, compute_predictions
from pmmstan.prediction.status import CODES_COLUMN
from pmmstan.targets import quantile

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_RETURN_PERIODS = (1.1, 1.5, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


def effect(
    fit: Fit, variable: str, *, kind: str = "difference", level: float = 0.95, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot the rows of `Fit.effect` with their intervals. Ratios use a log axis.

    Parameters
    ----------
    fit
        A fit of a model with covariates.
    variable, kind, level, **options
        As for `Fit.effect`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    Axes
        The axes drawn on.

    Raises
    ------
    ModelError, DataError
        If `fit` is not a `Fit`, or as for `Fit.effect`.
    """
    spec = (fitted := get_fitted(fit)).spec
    with configure_numerics():
        table, ax = compute_effect(fitted, variable, kind=kind, level=level, **options), get_or_create_axes(ax)
    is_ratio, colour, positions = kind.endswith("ratio"), STYLES[spec.prior]["color"], np.arange(len(table))
    estimates = table[["mean", "plug_in", "mean_lower", "mean_upper"]].to_numpy()
    is_log_scale = bool(is_ratio and not (estimates < 0).any())
    estimates = np.where(is_log_scale & (estimates == 0), -np.inf, estimates)
    ax.set_xscale("log" if is_log_scale else "linear")
    ax.update_datalim([(value, 0) for value in [*estimates[np.isfinite(estimates)], float(is_ratio)]])
    ax.autoscale_view()
    ax.set(xlim=ax.get_xlim(), ylim=(len(table) - 0.4, -0.6 - 0.25 * len(table)))
    ax.axvline(float(is_ratio), color="0.6", linewidth=1)
    bounds = np.clip(estimates[:, 2:], *ax.get_xlim()).T  # an infinite bound extends to the axis limit
    ax.hlines(positions, *bounds, color=colour, alpha=0.5, linewidth=5, label=f"{100 * level:g}% interval")
    ax.plot(estimates[:, 0], positions, "o", color=colour, label=f"{spec.prior} prior")
    ax.plot(estimates[:, 1], positions, "|", color="black", markersize=16, label="plug-in")
    if is_log_scale:
        set_log_ticks(ax.xaxis, ax.get_xlim()[1] / ax.get_xlim()[0])
    keys = table.index.to_frame(index=False).astype(str).to_numpy()
    labels = [", ".join(f"{name} {value}" for name, value in zip(table.index.names, key, strict=True)) for key in keys]
    status_notes = [f"\n({codes[0].value})" if codes else "" for codes in table[CODES_COLUMN]]
    ax.set_yticks(
        positions,
        [label + status_note for label, status_note in zip(labels, status_notes, strict=True)],
        parse_math=False,
    )
    return label_axes(
        ax,
        "slope" if "slope" in keys else kind.replace("_", " "),
        "",
        table.attrs["heading"][0].replace("mean: the", "The", 1),
    )


@configure_numerics()
def return_levels(
    fit: Fit,
    at: Mapping[str, Any] | None = None,
    *,
    periods: Iterable[float] = DEFAULT_RETURN_PERIODS,
    level: float = 0.95,
    logy: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the return level, which is exceeded on average once per period, against the period.

    A model without covariates or censoring also shows its data at their empirical return periods.

    Parameters
    ----------
    fit
        The fitted model.
    at
        Covariate values as for `Fit.grid`, with one curve per row of the grid.
    periods
        The return periods, in observations. Each must exceed 1.
    level
        The nominal coverage of the intervals.
    logy
        Whether the y axis is logarithmic.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    Axes
        The axes drawn on.

    Raises
    ------
    ModelError
        If `periods` is invalid, or `at` gives more than 8 curves.
    """
    fitted, return_periods = get_fitted(fit), np.unique(np.asarray(list(periods), dtype=float))
    if not (return_periods.size and (return_periods > 1).all()):
        raise ModelError("periods must be numbers above 1, such as [10, 100].")
    rows, data = fit.grid(at) if fitted.model.has_rows or at else None, fitted.model.data
    curve_count = 1 if rows is None else len(rows)
    if curve_count > len(GROUP_COLOURS):
        raise ModelError(f"at= makes {curve_count} curves, and at most {len(GROUP_COLOURS)} can be distinguished.")
    table, ax = (
        compute_predictions(fitted, PredictionRequest(rows, level, "calibrated"), quantile(1 - 1 / return_periods)),
        get_or_create_axes(ax),
    )
    for k, colour in enumerate(GROUP_COLOURS[:curve_count]):
        curve = table.iloc[k * len(return_periods) : (k + 1) * len(return_periods)]
        label = (
            format_values("", rows[list(at or ())].iloc[k].to_dict()).strip()
            if rows is not None and curve_count > 1
            else f"{fitted.spec.prior} prior"
        )
        ax.fill_between(
            return_periods,
            curve["mean_lower"],
            curve["mean_upper"],
            color=colour,
            alpha=0.2,
            linewidth=0,
            label=f"{100 * level:g}% interval",
        )
        ax.plot(return_periods, curve["mean"], color=colour, label=label)
        ax.plot(return_periods, curve["plug_in"], label="plug-in", **STYLES["plug_in"])
        mark_infinite(ax, return_periods, curve["mean"].to_numpy(), colour, f"{label}: infinite")
    if rows is None and data.censoring is None:
        order = np.argsort(-data.y)
        ranks = np.cumsum(data.freq_weights[order]) - (data.freq_weights[order] - 1) / 2
        ax.scatter((data.freq_weights.sum() + 1) / ranks, data.y[order], s=12, color="0.3", label="data", zorder=3)
    mark_status(ax, np.tile(return_periods, curve_count), table)
    ax.set(xscale="log", yscale="log" if logy else "linear")
    ax.xaxis.set_major_formatter("{x:g}")
    fixed_values = (
        {} if rows is None else {name: values.iloc[0] for name, values in rows.items() if values.nunique() == 1}
    )
    return label_axes(ax, "Return period", f"Return level of {data.response_name}", format_values("At", fixed_values))
