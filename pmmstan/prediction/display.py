"""Captioned tables that fit 80 columns and show only the digits that their Monte Carlo errors support."""

import textwrap
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.design import Design
from pmmstan.data.model_frame import ModelFrame

DISPLAY_WIDTH = 80
_MAX_ROW_COUNT, _HEAD_ROW_COUNT = 60, 5  # a longer table shows only its head and tail
_INTERVAL_COLUMNS = (("mean_lower", "mean_upper"), ("lower", "upper"))
_TEXT_COLUMNS = ("finding", "advice")
_RELATIVE_PRECISION = 1 / 300  # of an estimate, as a fraction of its interval's width
_MAX_DIGIT_COUNT = 7


class CaptionedFrame(pd.DataFrame):
    """A DataFrame that prints the lines of `attrs["heading"]` above its rows, and its statuses as footnotes."""

    def __repr__(self) -> str:
        cells, notes = _format_cells(self)
        body = _format_findings(cells) if set(_TEXT_COLUMNS) <= set(cells.columns) else _format_blocks(cells)
        return "\n".join([*map(_wrap_line, self.attrs.get("heading", ())), *body, *map(_wrap_line, notes)])

    def _repr_html_(self) -> str:
        cells, notes = _format_cells(self)
        header, footer = (
            "".join(f"<div>{escape(line)}</div>" for line in lines) for lines in (self.attrs.get("heading", ()), notes)
        )
        with pd.option_context("display.max_colwidth", None):
            return f"{header}{cells.to_html()}{footer}"


def add_caption(table: pd.DataFrame, heading: list[str], **attrs: str) -> CaptionedFrame:
    result = CaptionedFrame(table)
    result.attrs = {"heading": heading, **attrs}
    return result


def describe_response(description: str, data: ModelFrame, is_mean: bool) -> str:
    """Append the response to `description`, which ends with the target. A mean of events is named as a probability."""
    name = data.response_name
    if data.event is not None:
        event = f"{name} = {data.event!r}"
        name = f"the indicator of {event}"
    elif isinstance(data, Design) and data.trials is not None:
        event = f"the event that {data.formula.response[0]} counts"
    elif data.levels is not None:
        event = f"each level of {name}"
    else:
        event = None
    if event and is_mean and description.endswith(" mean"):
        return f"{description.removesuffix('mean')}probability of {event}"
    return f"{description} of {name}"


def _wrap_line(line: str) -> str:
    return textwrap.fill(line, DISPLAY_WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _format_cells(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the displayed rows as strings, and the footnotes."""
    frame, is_truncated = pd.DataFrame(table), len(table) > _MAX_ROW_COUNT
    shown = frame.iloc[np.r_[:_HEAD_ROW_COUNT, -_HEAD_ROW_COUNT:0]] if is_truncated else frame
    cells = pd.DataFrame(index=shown.index)
    for column_index, (name, values) in enumerate(shown.items()):
        texts = _format_column(shown, str(name), values) if values.dtype.kind == "f" else values.astype(str).tolist()
        cells.insert(column_index, name, pd.Series(texts, dtype=object).to_numpy(), allow_duplicates=True)
    notes = [f"The first and last {_HEAD_ROW_COUNT} of {len(table):,} rows."] * is_truncated
    if "mean" in frame and isinstance(status := frame.get("status"), pd.Series):
        counts = status[status != "ok"].value_counts(sort=False)
        shown_counts = counts[counts.index.isin(shown["status"])]
        markers = {text: f"[{k}]" for k, text in enumerate(shown_counts.index, 1)}
        cells["status"] = [markers.get(text, text) for text in shown["status"]]
        notes += [f"{marker} {text}" for text, marker in markers.items()]
        if hidden_count := counts.sum() - (shown["status"] != "ok").sum():
            notes.append(f"Among the rest, {hidden_count:,} are not ok.")
    return cells, notes


def _format_column(table: pd.DataFrame, name: str, values: pd.Series) -> list[str]:
    """Format `values`, the column `name` of `table`, to the precision that each row's interval and MCSE support."""

    def get_column(label: str) -> Any:
        series = table.get(label)
        return (
            series.to_numpy(float)
            if isinstance(series, pd.Series) and series.dtype.kind == "f"
            else np.full(len(table), np.nan)
        )

    pairs = [pair for pair in _INTERVAL_COLUMNS if pair[0] in table]
    bound_names = next((pair for pair in pairs if name in pair), pairs[0] if pairs else _INTERVAL_COLUMNS[0])
    with np.errstate(all="ignore"):
        # The shorter half of a skewed interval sets the precision, and a bound needs at most three digits.
        center = np.where(np.isfinite(get_column("median")), get_column("median"), get_column("mean"))
        widths = 2 * np.fmin(np.abs(get_column(bound_names[1]) - center), np.abs(center - get_column(bound_names[0])))
        precisions, magnitudes = (
            np.where(np.isfinite(widths) & (widths > 0), widths * _RELATIVE_PRECISION, np.nan),
            np.abs(values.to_numpy()),
        )
        if name in bound_names:
            precisions = np.fmax(np.fmin(3 * precisions, magnitudes / 10), np.abs(values.to_numpy() - center) / 100)
        elif name == "mean":
            precisions = np.fmax(precisions, get_column("mcse"))
        elif name.endswith("mcse") or name == "p_value":
            precisions = magnitudes / (1 if name.endswith("mcse") else 10)
        elif name in ("r_hat", "ess"):
            precisions = np.full(len(table), 1e-3 if name == "r_hat" else 1.0)
        precisions = np.where(
            precisions > 0,
            np.fmin(precisions, magnitudes if name.endswith("mcse") else magnitudes / 10),
            magnitudes / 1000,
        )
    return [_format_number(value, precision) for value, precision in zip(values, precisions, strict=True)]


def _format_number(value: float, precision: float) -> str:
    """Format `value` to the decimal place of `precision`."""
    if not (np.isfinite(value) and value and 0 < precision < np.inf) or (value % 1 == 0 and precision < 1):
        return "NaN" if np.isnan(value) else f"{value:.12g}"
    first_exponent = int(np.floor(np.log10(abs(value))))
    last_exponent = max(int(np.floor(np.log10(precision))), first_exponent + 1 - _MAX_DIGIT_COUNT)
    if first_exponent >= 9 or first_exponent < -4:
        return f"{value:.{max(first_exponent - last_exponent, 0)}e}"
    return f"{round(value, -last_exponent):{',' * (first_exponent > 3)}.{max(-last_exponent, 0)}f}"


def _format_blocks(cells: pd.DataFrame) -> list[str]:
    """Format `cells`. If too wide, the interval columns move to a second block, and `status` stays in the first."""
    if cells.empty:
        return [repr(cells)]
    if _fits_display_width(text := cells.to_string()):
        return [text]
    names = list(cells.columns)
    split_index = next((names.index(name) for name in ("mean_lower", "mle") if name in names), len(names))
    first_indices = [k for k, name in enumerate(names) if k < split_index or name == "status"]
    blocks = (
        cells.iloc[:, indices]
        for indices in (first_indices, [k for k in range(len(names)) if k not in first_indices])
        if indices
    )
    texts = ((block.to_string(), block) for block in blocks)
    return [
        "\n\n".join(
            text if _fits_display_width(text) else block.to_string(line_width=DISPLAY_WIDTH - 2)
            for text, block in texts
        )
    ]


def _fits_display_width(text: str) -> bool:
    return max(map(len, text.splitlines())) <= DISPLAY_WIDTH


def _format_findings(cells: pd.DataFrame) -> list[str]:
    """Format the table of `Fit.check`, with the finding and the advice of each row as wrapped text."""
    lines = []
    name_width = 2 + max((len(str(name)) for name in cells.index), default=0)
    for name, row in cells.iterrows():
        p_value = f" (p = {row['p_value']})" * (row.get("p_value", "NaN") != "NaN")
        prefix, indent = f"{name!s:<{name_width}}{row.get('status', ''):<9}", " " * (name_width + 9)
        lines += textwrap.wrap(
            f"{row['finding']}{p_value}", DISPLAY_WIDTH, initial_indent=prefix, subsequent_indent=indent
        )
        lines += textwrap.wrap(row["advice"], DISPLAY_WIDTH, initial_indent=indent, subsequent_indent=indent)
    return lines
