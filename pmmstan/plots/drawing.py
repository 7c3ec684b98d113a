"""Styles, markers and labels shared by the plots."""

import textwrap
from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import StatusCode
from pmmstan.errors import ModelError
from pmmstan.fit import Fit
from pmmstan.numerics.arrays import Array
from pmmstan.prediction.fitted import FittedModel
from pmmstan.prediction.status import CODES_COLUMN

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's colours. Dashes differ too, since priors often coincide.
STYLES: dict[str, dict[str, Any]] = {
    "pmm": {"color": "#0072B2", "linestyle": "-"},
    "aup": {"color": "#D55E00", "linestyle": (0, (6, 2))},
    "mm": {"color": "#CC79A7", "linestyle": (0, (2, 4))},
    "jeffreys": {"color": "#009E73", "linestyle": "-."},
    "flat": {"color": "#E69F00", "linestyle": ":"},
    "plug_in": {"color": "black", "linestyle": "--"},
    "plug_in_corrected": {"color": "0.5", "linestyle": ":"},
}
GRID_POINT_COUNT = 201
_STATUS_COLOURS = ("crimson", "purple", "saddlebrown")
GROUP_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def get_fitted(fit: Any) -> FittedModel:
    if not isinstance(fit, Fit):
        raise ModelError(f"The fit is of type {type(fit).__name__}. Pass the result of Model.fit.")
    return fit._fitted


def mark_status(ax: Axes, positions: Array, table: pd.DataFrame) -> None:
    """Draw a rug along the bottom edge for each status code in `table`, except those for infinite values."""
    codes = set().union(*table[CODES_COLUMN]) - {StatusCode.MEAN_INFINITE, StatusCode.PLUG_IN_INFINITE}
    for k, (reason, colour) in enumerate(zip(sorted(code.value for code in codes), cycle(_STATUS_COLOURS))):
        marked_positions = positions[[StatusCode(reason) in row_codes for row_codes in table[CODES_COLUMN]]]
        heights = np.full(len(marked_positions), 0.015 + 0.025 * k)
        ax.plot(marked_positions, heights, "|", color=colour, label=reason, transform=ax.get_xaxis_transform())


def set_log_ticks(axis: Axis, limit_ratio: float) -> None:
    """Set decimal tick labels on a log `axis` whose limits have the ratio `limit_ratio`."""
    from matplotlib import ticker

    locator = (
        ticker.AutoLocator() if limit_ratio < 8 else ticker.LogLocator(subs=(1, 2, 5) if limit_ratio < 300 else (1,))
    )
    axis.set(major_locator=locator, minor_formatter=ticker.NullFormatter())
    axis.set_major_formatter("{x:g}")


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def mark_infinite(ax: Axes, positions: Array, values: Array, colour: str, label: str) -> None:
    """Mark the `positions` of infinite `values` with triangles at the top or bottom edge."""
    for infinity, height, marker in ((np.inf, 0.98, "^"), (-np.inf, 0.02, "v")):
        if len(marked_positions := positions[values == infinity]):
            marked_positions = (
                marked_positions[:: max(1, len(marked_positions) // 25)]
                if len(marked_positions) > GRID_POINT_COUNT // 2
                else marked_positions
            )
            transform = ax.get_xaxis_transform()
            ax.plot(
                marked_positions,
                np.full(len(marked_positions), height),
                marker,
                color=colour,
                label=label,
                transform=transform,
            )


def format_values(prefix: str, values: Mapping[str, Any]) -> str:
    parts = [
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}" for name, value in values.items()
    ]
    return f"{prefix} {', '.join(parts)}" if parts else ""


def label_axes(ax: Axes, x_label: str, y_label: str, title: str, is_legend_outside: bool = False) -> Axes:
    """Set the labels, title and legend, with mathtext disabled because column names may contain dollar signs.

    `is_legend_outside` puts the legend beside the axes, since Matplotlib's automatic placement can overlap bars.
    """
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    if title:
        ax.set_title(textwrap.fill(title, 56), fontsize="medium", parse_math=False)
    handles, labels = ax.get_legend_handles_labels()
    entries = {label: handles[labels.index(label)] for label in labels}  # removes duplicate labels
    legend_options: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_legend_outside else {}
    for text in (
        ax.legend(entries.values(), entries.keys(), fontsize="small", **legend_options).get_texts() if entries else ()
    ):
        text.set_parse_math(False)
    return ax
