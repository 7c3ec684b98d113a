"""Plot of predictions against one covariate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pmmstan.base.model import BoundModel
from pmmstan.data.censoring import Censoring
from pmmstan.data.design import Design
from pmmstan.data.table import convert_to_frame, infer_column_kind, require_columns
from pmmstan.errors import DataError, ModelError
from pmmstan.families.links import LINKS
from pmmstan.fit import Fit
from pmmstan.formula.terms import collect_columns, parse_terms
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.threads import configure_numerics
from pmmstan.plots.drawing import (
    GRID_POINT_COUNT,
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
from pmmstan.prediction.grids import find_typical_value, is_factor
from pmmstan.prediction.predictions import PredictionRequest, compute_predictions
from pmmstan.spec import Spec, validate_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_QUARTILES = (0.25, 0.5, 0.75)  # the groups for a numeric `by` column
_RESPONSE_SCALE_TARGETS = ("mean", "quantile", "limited_mean", "expression")


@configure_numerics()
def prediction(
    fit: Fit,
    x: str,
    at: Mapping[str, Any] | None = None,
    *,
    by: str | None = None,
    target: Any = None,
    newdata: Any = None,
    logx: bool = False,
    logy: bool = False,
    level: float = 0.95,
    intervals: str = "calibrated",
    ax: Axes | None = None,
) -> Axes:
    """Plot the predictive mean against a covariate, with both intervals, the plug-in estimate and the data.

    Infinite means are marked at the top edge. Rows whose `status` is not "ok" are marked with that status.

    Parameters
    ----------
    fit
        A fit of a model with covariates.
    x
        The column to vary, over its observed range or its levels.
    at
        Values of other columns, which default to their medians or most frequent levels and are shown in the title.
        It may also give the values of `x` or `by`.
    by
        A grouping column, with one curve per level or quartile.
    target, level, intervals
        As for `Fit.predict`, with a single target.
    newdata
        The rows to plot, instead of `at`.
    logx, logy
        Whether each axis is logarithmic.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    Axes
        The axes drawn on.

    Raises
    ------
    ModelError, DataError
        If the model has no such covariates, the options conflict, or the rows to plot lack a value of `x`.
    """
    fitted = get_fitted(fit).with_target(target)
    model, observed, spec = fitted.model, fitted.model.data, fitted.spec
    rows = _build_prediction_rows(model, x, by, at, newdata, logx)
    table, is_categorical, ax = (
        compute_predictions(fitted, PredictionRequest(rows, level, intervals), None),
        is_factor(model, x),
        get_or_create_axes(ax),
    )
    ax.set(xscale="log" if logx else "linear", yscale="log" if logy else "linear")
    if logx:
        set_log_ticks(ax.xaxis, rows[x].max() / rows[x].min())
    positions, data_positions = _compute_x_positions(ax, rows[x], observed.frame[x], is_categorical)
    fixed_values = {
        name: _get_constant_value(rows[name])
        for name in _list_input_columns(model)
        if name not in (x, by) and name in rows
    }
    if observed.levels is not None:
        _draw_levels(ax, positions, table, observed.levels, is_categorical, None if by is None else rows[by])
        label = f"Probability of each {observed.response_name}, with {100 * level:g}% intervals"
        return label_axes(ax, x, label, format_values("At", fixed_values), is_legend_outside=is_categorical)

    bands = {f"{100 * level:g}% interval for the {_get_target_label(spec)}": ["mean_lower", "mean_upper"]}
    y, data_label = _adjust_to_exposure(model, rows) if spec.target.kind in _RESPONSE_SCALE_TARGETS else (None, "")
    # Omit the prediction interval for binary data, where it fills the axes, and for groups, where bands overlap.
    if (
        y is not None
        and by is None
        and not (spec.family.discrete and np.isin(y, (0, 1)).all() and table["upper"].max() <= 1)
    ):
        bands[f"{100 * level:g}% interval for a new observation"] = ["lower", "upper"]
    plotted_values = [
        table[["mean", "plug_in", *(name for band_columns in bands.values() for name in band_columns)]],
        *([] if y is None else [y]),
    ]
    plotter = _CurvePlotter(ax, is_categorical, bands, _set_limits(ax, plotted_values, logy))
    estimator = f"{spec.prior} prior" if fitted.result.edit is None else "edited prior"
    groups = [None] if by is None else list(pd.unique(rows[by]))
    if len(groups) > len(GROUP_COLOURS):
        raise ModelError(
            f"{by!r} has {len(groups)} values, and at most {len(GROUP_COLOURS)} can be distinguished. "
            "Select some in at=."
        )
    is_drawn = np.zeros(len(data_positions), dtype=bool)
    for k, value in enumerate(groups):
        is_in_group = np.ones(len(rows), dtype=bool) if by is None else (rows[by] == value).to_numpy()
        colour, shift = (
            STYLES[spec.prior]["color"] if by is None else GROUP_COLOURS[k],
            is_categorical * 0.6 * ((k + 0.5) / len(groups) - 0.5),
        )
        plotter.draw_curve(
            positions[is_in_group] + shift,
            table[is_in_group],
            colour,
            estimator if by is None else format_values("", {by: value}).strip(),
        )
        if y is not None and by is not None and is_factor(model, by):
            is_drawn |= (is_observed_in_group := (observed.frame[by] == value).to_numpy())
            _draw_data(
                ax,
                np.where(is_observed_in_group, data_positions + shift, np.nan),
                y,
                data_label,
                colour,
                observed.censoring,
            )
    if y is not None and not is_drawn.any():
        _draw_data(ax, data_positions, y, data_label, "0.3", observed.censoring)
    mark_status(ax, positions, table)
    response = observed.response_name if observed.event is None else f"{observed.response_name} = {observed.event}"
    if isinstance(observed, Design) and observed.trials is not None:
        response = f"{observed.formula.response[0]}, as a proportion of trials"
        if (trials := observed.build_rows(rows).trials) is not None:
            fixed_values["trials"] = _get_constant_value(pd.Series(trials))
    label = (
        f"P({response} > {spec.target.argument:g})"
        if spec.target.kind == "exceedance"
        else f"{spec.target} of {response}"
    )
    return label_axes(
        ax, x, label if y is None else response, format_values("At", fixed_values), is_legend_outside=is_categorical
    )


@dataclass(frozen=True)
class _CurvePlotter:
    """Draws one group's mean, plug-in estimate and interval bands."""

    ax: Axes
    is_factor: bool
    bands: Mapping[str, list[str]]  # by label, the narrowest first
    clip_bounds: tuple[float, float]  # just outside the y limits

    def draw_curve(self, positions: Array, table: pd.DataFrame, colour: str, label: str) -> None:
        for (name, columns), alpha, width in zip(self.bands.items(), (0.3, 0.12), (14, 6), strict=False):
            # Clip infinite bounds, which Matplotlib would otherwise omit.
            bounds = table[columns].clip(*self.clip_bounds).to_numpy().T
            if self.is_factor:
                self.ax.vlines(positions, *bounds, alpha=alpha + 0.1, linewidth=width, color=colour, label=name)
            else:
                self.ax.fill_between(positions, *bounds, alpha=alpha, linewidth=0, color=colour, label=name)
        lines: Any = (
            ("mean", label, {"color": colour, "linestyle": "-"}, "o", 7),
            ("plug_in", "plug-in", STYLES["plug_in"], "_", 22),
        )
        for column, name, line, marker, size in lines:
            values, style = (
                table[column].to_numpy(),
                line | ({"linestyle": "", "marker": marker, "markersize": size} if self.is_factor else {}),
            )
            if np.isfinite(values).any():
                self.ax.plot(positions, np.where(np.isfinite(values), values, np.nan), label=name, zorder=4, **style)
            mark_infinite(self.ax, positions, values, line["color"], f"{name}: infinite")


def _compute_x_positions(
    ax: Axes, predicted: pd.Series, observed: pd.Series, is_categorical: bool
) -> tuple[Array, Array]:
    """Return the x coordinates of `predicted` and `observed`, and set the ticks of a categorical axis."""
    if not is_categorical:
        return predicted.to_numpy(), observed.to_numpy()
    levels = pd.Index(pd.unique(predicted.to_numpy()))
    ax.set_xticks(range(len(levels)), list(map(str, levels)), parse_math=False)
    ax.set_xlim(-0.6, len(levels) - 0.4)
    codes, jitter = (
        levels.get_indexer(observed.to_numpy()),
        np.random.default_rng(0).uniform(-0.14, -0.07, len(observed)),
    )
    return levels.get_indexer(predicted.to_numpy()).astype(float), np.where(codes < 0, np.nan, codes + jitter)


def _set_limits(ax: Axes, plotted_values: list[Any], logy: bool) -> tuple[float, float]:
    """Set the y limits to cover `plotted_values`, and return bounds just outside those limits."""
    values, scale = np.concatenate([np.ravel(part) for part in plotted_values]), ax.yaxis.get_transform()
    values = scale.transform(values[np.isfinite(values) & ((values > 0) | (not logy))])
    low, high = (values.min(), values.max()) if values.size else (0.0, 1.0)
    bottom, *limits, top = scale.inverted().transform(
        np.array([low, low, high, high]) + 0.08 * (high - low or 1.0) * np.array([-2, -1, 1, 2])
    )
    ax.set_ylim(*limits)
    return bottom, top


def _draw_data(ax: Axes, positions: Array, y: Array, label: str, colour: str, censoring: Censoring | None) -> None:
    """Draw `y`, with a triangle at a left- or right-censoring bound and a line over a censoring interval."""
    kinds = censoring.kind_masks if censoring else {"exact": np.ones(len(y), dtype=bool)}
    style: dict[str, Any] = {"alpha": 0.6, "zorder": 3}
    for kind, rows in ((kind, rows) for kind, rows in kinds.items() if rows.any()):
        if kind == "exact":
            ax.scatter(positions[rows], y[rows], s=12, color=colour, linewidths=0, label=label, **style)
        elif kind == "between" and censoring:
            bounds = np.array([censoring.low[rows], censoring.high[rows]]) * np.nan_to_num(y / censoring.y, nan=1)[rows]
            ax.vlines(positions[rows], *bounds, color=colour, linewidth=1, label="interval-censored", **style)
        else:
            marker, text = "^" if kind == "above" else "v", f"{'right' if kind == 'above' else 'left'}-censored"
            ax.scatter(
                positions[rows], y[rows], s=22, marker=marker, facecolors="none", edgecolors=colour, label=text, **style
            )


def _draw_levels(
    ax: Axes, positions: Array, table: pd.DataFrame, levels: pd.Index, is_categorical: bool, by: pd.Series | None
) -> None:
    """Draw the level probabilities, with one colour per level and one line style per group."""
    codes, groups = (np.zeros(len(positions)), [None]) if by is None else pd.factorize(by)
    for k, (group, level) in enumerate(np.ndindex(len(groups), len(levels))):
        mean, lower, upper = (
            table[["mean", "mean_lower", "mean_upper"]].to_numpy()[level :: len(levels)][codes == group].T
        )
        group_positions = positions[codes == group] + is_categorical * 0.6 * (
            (k + 0.5) / (len(levels) * len(groups)) - 0.5
        )
        label = str(levels[level]) + ("" if by is None else format_values(",", {str(by.name): groups[group]}))
        style = ("os^D" if is_categorical else ("-", "--", ":", "-."))[group % 4]
        ax.plot(group_positions, mean, style, color=f"C{level}", label=label)
        (ax.vlines if is_categorical else ax.fill_between)(
            group_positions, lower, upper, color=f"C{level}", alpha=0.6 if is_categorical else 0.15 / len(groups)
        )
    mark_status(ax, positions.repeat(len(levels)), table)


def _adjust_to_exposure(model: BoundModel, rows: pd.DataFrame) -> tuple[Array, str]:
    """Return the responses and their label, rescaled to the exposure of `rows` if that is constant."""
    data = model.data
    if isinstance(data, Design) and LINKS[str(model.spec.link)].is_exponential and data.offset.any():
        offsets = data.build_rows(rows).offset
        if np.ptp(offsets) == 0:
            return data.y * np.exp(offsets[0] - data.offset), "data, at this offset"
    return data.y, "data"


def _get_target_label(spec: Spec) -> str:
    return {"exceedance": "probability", "expression": "mean"}.get(spec.target.kind, spec.target.kind.replace("_", " "))


def _list_input_columns(model: BoundModel) -> list[str]:
    """Return the columns that a prediction depends on, except trial counts."""
    data = model.data
    if not isinstance(data, Design):
        return list(data.covariate_columns.values())
    response_columns = {*collect_columns(parse_terms(data.formula.text).left_expressions), data.weight_columns[0]}
    return [name for name in data.frame if name in data.variables or name not in response_columns]


def _build_prediction_rows(
    model: BoundModel, x: str, by: str | None, at: Mapping[str, Any] | None, newdata: Any, logx: bool
) -> pd.DataFrame:
    """Return the rows to predict, sorted by `x` unless it is a factor."""
    data, names, at = model.data, _list_input_columns(model), None if at is None else dict(at)
    if not (model.has_rows and names):
        raise ModelError("This model's target has no covariate to vary. See Fit.predict for its one value.")
    if at is not None and newdata is not None:
        raise ModelError("Give at= or newdata=, not both: newdata already contains every column.")
    for name in (x, *(at or {}), *([] if by is None else [by])):
        validate_choice("covariate", name, tuple(names))
    if by == x or (
        logx and (infer_column_kind(data.frame[x]) != "number" or is_factor(model, x) or data.frame[x].min() <= 0)
    ):
        raise ModelError(
            f"{x!r} is on the x axis, so it cannot be by= too."
            if by == x
            else f"logx needs {x!r} to be numbers above 0."
        )
    if newdata is None:
        base = data.frame
        if isinstance(data, Design) and data.trials is not None:
            base = base.take(np.argsort(data.trials)[[(len(base) - 1) // 2]])
        default_values = (
            base.iloc[0].to_dict()
            | {name: find_typical_value(model, name) for name in names}
            | {x: _build_x_values(model, x, logx)}
        )
        if by is None:
            newdata = default_values | (at or {})
        else:
            groups = np.atleast_1d((at or {}).pop(by) if by in (at or {}) else _select_group_values(model, by)).tolist()
            newdata = pd.concat(
                [convert_to_frame(default_values | (at or {}) | {by: value}) for value in groups], ignore_index=True
            )
    rows = convert_to_frame(newdata)
    require_columns(rows, [x, *([] if by is None else [by])])
    if rows.empty or rows[x].isna().any():
        raise DataError(f"The rows to draw need a value of {x!r} in each, and at least one row.")
    return rows if is_factor(model, x) else rows.sort_values(x, kind="stable")


def _build_x_values(model: BoundModel, name: str, logx: bool) -> list[Any]:
    values = model.data.frame[name].drop_duplicates().sort_values().tolist()
    if is_factor(model, name) or infer_column_kind(model.data.frame[name]) != "number":
        return values
    minimum, maximum = float(values[0]), float(values[-1])
    return list(
        np.geomspace(minimum, maximum, GRID_POINT_COUNT) if logx else np.linspace(minimum, maximum, GRID_POINT_COUNT)
    )


def _select_group_values(model: BoundModel, name: str) -> list[Any]:
    values = model.data.frame[name]
    if is_factor(model, name) or values.nunique() <= len(_QUARTILES):
        return list(values.drop_duplicates().sort_values())
    return list(values.quantile(_QUARTILES, interpolation="nearest").unique())


def _get_constant_value(values: pd.Series) -> Any:
    return values.iloc[0] if values.nunique() == 1 else "varying"
