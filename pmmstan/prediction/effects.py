"""Comparisons of averages: two sets of rows, or the same rows with one column changed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pmmstan.base.combinations import LinearCombination, combine_rows
from pmmstan.data.discontinuities import DIFFERENCE_STEP, reject_discontinuities
from pmmstan.data.table import convert_to_frame, infer_column_kind, read_numeric_column
from pmmstan.errors import DataError, ModelError
from pmmstan.numerics.arrays import Array
from pmmstan.prediction.aggregation import add_level_index, average_groups, build_ratio, find_groups, merge_duplicates
from pmmstan.prediction.fitted import FittedModel
from pmmstan.prediction.grids import is_factor, list_covariates, list_factor_levels, validate_covariate
from pmmstan.spec import validate_choice

COMPARISON_KINDS = ("difference", "ratio", "odds_ratio")


@dataclass(frozen=True)
class Comparison:
    """Computes the tables of `Fit.contrast` and `Fit.effect`."""

    fitted: FittedModel
    kind: str
    level: float
    intervals: str
    interval_mcse: bool

    def compute_contrast(self, rows_a: Any, rows_b: Any) -> pd.DataFrame:
        """Compare the average target of `rows_a` with that of `rows_b`."""
        validate_choice("kind", self.kind, COMPARISON_KINDS)
        first, second = convert_to_frame(rows_a), convert_to_frame(rows_b)
        if first.empty or second.empty:
            raise DataError("A contrast needs at least one row on each side.")
        # Each side must have all the columns, and is weighted only if it has the weight columns.
        sides = (self.fitted.build_rows(side).rows for side in (first, second))
        weights = np.concatenate([side.frequency_weights * side.trial_counts for side in sides])
        frame = pd.concat([first, second], ignore_index=True)
        averages = average_groups(self.fitted.build_rows(frame), np.repeat([0, 1], [len(first), len(second)]), weights)
        keys = pd.util.hash_pandas_object(frame[list_covariates(self.fitted.model)].assign(_=0), index=False)
        averages = merge_duplicates(averages, keys.to_numpy())
        return self._compare_halves(averages, pd.Index([self.kind]), f"the {self.kind} of the average")

    def compute_effect(self, variable: str, values: Any, by: Any, newdata: Any) -> pd.DataFrame:
        """Compare the average targets at different values of `variable`, or return its average slope."""
        validate_choice("kind", self.kind, (*COMPARISON_KINDS, "slope"))
        model = self.fitted.model
        validate_covariate(model, variable)
        frame = model.data.frame if newdata is None else convert_to_frame(newdata)
        if not len(frame):
            raise DataError("There are no rows to average the effect over.")
        labels = self.fitted.read_group_labels(newdata, by)
        codes, groups = (np.zeros(len(frame), dtype=int), None) if labels is None else find_groups(labels)
        if values is None and not is_factor(model, variable) and self.kind in ("difference", "slope"):
            return self._compute_average_slope(variable, frame, codes, groups)
        reference, *others = self._resolve_values(variable, values)
        group_count, value_count = codes.max() + 1, len(others) + 1
        rows = self.fitted.build_rows(
            pd.concat([frame.assign(**{variable: value}) for value in (reference, *others)], ignore_index=True)
        )
        averages = average_groups(rows, np.add.outer(group_count * np.arange(value_count), codes).ravel())
        indices = (
            np.arange(value_count * group_count * rows.rows.level_count)
            .reshape(value_count, group_count, rows.rows.level_count)
            .swapaxes(0, 1)
        )
        order = np.append(indices[:, 1:], indices[:, [0] * len(others)])
        names = [f"{_format_value(value)} vs {_format_value(reference)}" for value in others]
        pairs = combine_rows(rows, pd.RangeIndex(len(order)), averages.matrix[order])
        return self._compare_halves(
            pairs, _build_effect_index(groups, variable, names), f"the {self.kind} by {variable} of the standardised"
        )

    def _resolve_values(self, variable: str, values: Any) -> list[Any]:
        """Return the distinct values of `variable` to compare, with the reference first."""
        if self.kind == "slope":
            raise ModelError(f"A slope needs a numeric column and no values=. For {variable!r}, use kind='difference'.")
        if values is None and not is_factor(self.fitted.model, variable):
            raise ModelError(f"The {self.kind} for {variable!r} needs two values to compare. Pass values=(from, to).")
        if values is None:
            values = list_factor_levels(self.fitted.model, variable)
        if (
            not pd.api.types.is_list_like(values)
            or isinstance(values, set | dict)
            or len(set(values := list(values))) < 2
        ):
            raise ModelError(
                f"values must list a reference for {variable!r} and the values to compare with it, not {values!r:.80}."
            )
        return list(dict.fromkeys(values))

    def _compute_average_slope(
        self, variable: str, frame: pd.DataFrame, codes: Array, groups: pd.Index | None
    ) -> pd.DataFrame:
        """Return each group's average slope in `variable`, by central differences."""
        data = self.fitted.model.data
        if infer_column_kind(data.frame[variable]) != "number":
            raise ModelError(f"{variable!r} is not numeric, so it has no slope. Pass values=(from, to).")
        x, observed = read_numeric_column(frame, variable), read_numeric_column(data.frame, variable)
        sd, minimum, maximum = float(observed.std()), float(observed.min()), float(observed.max())
        magnitude = np.where(x == 0, sd or 1.0, np.abs(x)) if minimum >= 0 or not sd else np.inf
        step = DIFFERENCE_STEP * np.minimum(sd or np.inf, magnitude)
        upper, lower = x + step, x - step
        if sd:  # a spline may be undefined outside the range of the data
            upper[(x <= maximum) & (upper > maximum)] = maximum
            lower[(x >= minimum) & (lower < minimum)] = minimum
        perturbed = pd.concat([frame.assign(**{variable: values}) for values in (upper, lower)], ignore_index=True)
        reject_discontinuities(data, self.fitted.spec.formulas.values(), perturbed, variable)
        rows = self.fitted.build_rows(perturbed)
        averages = average_groups(rows, np.append(codes, codes + codes.max() + 1))
        widths = np.nan_to_num(np.tile(upper - lower, 2), nan=1.0).repeat(rows.rows.level_count)
        pairs = combine_rows(rows, averages.index, averages.matrix @ sparse.diags_array(1 / widths))
        return self._compare_halves(
            pairs, _build_effect_index(groups, variable, ["slope"]), f"the average slope in {variable} of the"
        )

    def _compare_halves(self, pairs: LinearCombination, index: pd.Index, description: str) -> pd.DataFrame:
        """Return the table that compares the first half of `pairs` with the second half."""
        predictor = self.fitted.build_predictor(
            self.level, self.intervals, self.interval_mcse, include_observations=False
        )
        index = add_level_index(index, pairs.source.rows)
        if self.kind in ("difference", "slope"):
            table = predictor.predict_totals(pairs.subtract_halves(index))
        else:
            table = predictor.predict_rows(
                build_ratio(pairs, index, self.kind == "odds_ratio", self.fitted.spec.each_row)
            )
        heading = f"{description.replace('odds_ratio', 'odds ratio', 1)} {self.fitted.spec.target}"
        return self.fitted.caption_table(table.drop(columns=["lower", "upper"]), heading, None, self.level)


def _format_value(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _build_effect_index(groups: pd.Index | None, variable: str, names: list[str]) -> pd.Index:
    if groups is None:
        return pd.Index(names, name=variable)
    parts = [groups.get_level_values(k).repeat(len(names)) for k in range(groups.nlevels)]
    level_name = variable + " changed" * (variable in groups.names)
    return pd.MultiIndex.from_arrays([*parts, names * len(groups)], names=[*groups.names, level_name])


def compute_effect(
    fitted: FittedModel,
    variable: str,
    *,
    by: Any = None,
    kind: str = "difference",
    values: Any = None,
    newdata: Any = None,
    target: Any = None,
    level: float = 0.95,
    intervals: str = "calibrated",
    interval_mcse: bool = False,
) -> pd.DataFrame:
    """Return the table of `Fit.effect`, with its status codes."""
    comparison = Comparison(fitted.with_target(target), kind, level, intervals, interval_mcse)
    return comparison.compute_effect(variable, values, by, newdata)
