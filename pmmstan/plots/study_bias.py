"""Plot of a study's bias against the sample size."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pmmstan.data.table import convert_to_frame, require_columns
from pmmstan.errors import DataError, format_names
from pmmstan.plots.drawing import STYLES, get_or_create_axes, label_axes, mark_infinite
from pmmstan.study.worker import PLUG_IN_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bias(study: pd.DataFrame, ax: Axes | None = None, *, row: Any = None) -> Axes:
    """Plot each estimator's bias against the sample size, with error bars of two standard errors.

    An infinite bias is marked at the top edge, and the legend gives the count of excluded replicates.

    Parameters
    ----------
    study
        The result of `simulate`, or a subset of its rows.
    ax
        The axes to draw on; by default those of a new figure.
    row
        The label of one predicted row. By default each row has its own line.

    Returns
    -------
    Axes
        The axes drawn on.

    Raises
    ------
    DataError
        If `study` is empty, lacks a required column, or does not contain `row`.
    """
    study = convert_to_frame(study)
    require_columns(study, ["n", "estimator", "row", "bias", "bias_se", "used", "failed", "no_mle"])
    labels = study["row"].drop_duplicates().tolist()
    if not labels or not (row is None or row in labels):
        raise DataError(f"The study has no row {row!r}. Its rows are {format_names(labels) or 'none'}.")
    labels = labels if row is None else [row]
    study = study[study["row"].isin(labels)].sort_values("n", kind="stable")
    ax, sample_sizes = get_or_create_axes(ax), study["n"].unique()
    estimators = list(study.groupby("estimator", sort=False))
    markers = dict(zip(labels, cycle("osDvP*X<>")))
    # Offset the estimators horizontally, so that equal biases do not overlap.
    step = 0.012 * (np.log(sample_sizes[-1] / sample_sizes[0]) or 1.0)
    ax.axhline(0, color="0.8", linewidth=1, zorder=0)
    for k, (name, estimator_rows) in enumerate(estimators):
        style, shift = STYLES.get(name, {"color": f"C{k}"}), np.exp(step * (k - (len(estimators) - 1) / 2))
        excluded_count = (
            (estimator_rows["failed"] + estimator_rows["no_mle"] * (name in PLUG_IN_NAMES))
            .groupby(estimator_rows["n"])
            .max()
            .sum()
        )
        ax.plot([], [], label=f"{name}" + f" ({excluded_count} replicates excluded)" * bool(excluded_count), **style)
        for label, line in estimator_rows.groupby("row", sort=False, dropna=False):
            finite_bias = line["bias"].where(np.isfinite(line["bias"]))
            marker = markers.get(label, "o")
            ax.errorbar(line["n"] * shift, finite_bias, 2 * line["bias_se"], marker=marker, markersize=4, **style)
        mark_infinite(
            ax,
            estimator_rows["n"].to_numpy() * shift,
            estimator_rows["bias"].to_numpy(),
            style["color"],
            f"{name}: infinite",
        )
    if 1 < len(labels) <= len(set(markers.values())):
        for label, marker in markers.items():
            ax.plot([], [], marker, color="0.3", markersize=4, label=f"row {label}")
    ax.set_xscale("log")
    ax.set_xticks(sample_sizes, list(map(str, sample_sizes)))
    ax.set_xticks([], minor=True)
    return label_axes(ax, "n", "bias ± 2 standard errors", "" if row is None else f"Row {row}")
