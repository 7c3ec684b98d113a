"""Tables of predictions, for one target or several."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.estimand import expand_index
from pmmstan.data.table import convert_to_frame
from pmmstan.errors import ModelError
from pmmstan.prediction.aggregation import aggregate_rows
from pmmstan.prediction.fitted import FittedModel
from pmmstan.spec import validate_choice

_OBSERVATION_COLUMNS = ["lower", "upper"]


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments of `Fit.predict`, apart from the target."""

    newdata: Any
    level: float
    intervals: str
    interval_mcse: bool = False
    aggregate: str | None = None
    by: Any = None

    def __post_init__(self) -> None:
        validate_aggregate(self.aggregate, self.by)


def validate_aggregate(aggregate: str | None, by: Any) -> None:
    validate_choice("aggregate", aggregate, (None, "sum", "mean"))
    if by is not None and aggregate is None:
        raise ModelError("by= groups rows for a total. Give aggregate='sum' or 'mean' too.")


def compute_predictions(fitted: FittedModel, request: PredictionRequest, target: Any) -> pd.DataFrame:
    """Return the table of `Fit.predict`, with its status codes."""
    if isinstance(target, list | tuple | np.ndarray):
        table, name = _predict_multiple_targets(fitted, request, _flatten_targets(target)), "each target"
    else:
        fitted = fitted.with_target(target)
        table, name = _predict_target(fitted, request, include_observations=True), f"the {fitted.spec.target}"
    if request.aggregate is None:
        return fitted.caption_table(table, name, "a new observation", request.level)
    total = f"the {request.aggregate}"
    return fitted.caption_table(table, f"{total} over rows of {name}", f"{total} of new observations", request.level)


def _predict_target(fitted: FittedModel, request: PredictionRequest, include_observations: bool) -> pd.DataFrame:
    predictor = fitted.build_predictor(request.level, request.intervals, request.interval_mcse, include_observations)
    if request.aggregate is not None:
        totals, observation_totals = aggregate_rows(
            fitted.build_rows(request.newdata), fitted.read_group_labels(request.newdata, request.by), request.aggregate
        )
        return predictor.predict_totals(totals, observation_totals if include_observations else None)
    table = predictor.predict_rows(fitted.select_estimand(request.newdata))
    if request.newdata is not None and not fitted.model.has_rows and len(table) == 1:
        index = convert_to_frame(request.newdata).index
        table = table.iloc[np.zeros(len(index), dtype=int)].set_axis(index)
    return table


def _flatten_targets(targets: Any) -> list[Any]:
    return [
        target for item in targets for target in (_flatten_targets(item) if isinstance(item, list | tuple) else [item])
    ]


def _predict_multiple_targets(fitted: FittedModel, request: PredictionRequest, targets: list[Any]) -> pd.DataFrame:
    """Return each row once for each of `targets`, with the extra index level `target`."""
    tables: dict[Any, pd.DataFrame] = {}
    for target in targets:
        refitted = fitted.with_target("each" if target is None else target)
        # The calibrated interval of a new observation is the same for every target.
        first_table = next(iter(tables.values()), None) if request.intervals == "calibrated" else None
        table = tables[refitted.spec.target] = _predict_target(
            refitted, request, include_observations=first_table is None
        )
        if not table.index.equals(next(iter(tables.values())).index):
            raise ModelError(
                f"The target {refitted.spec.target} has different rows from the preceding ones. Predict it separately."
            )
        if first_table is not None:
            table[_OBSERVATION_COLUMNS] = first_table[_OBSERVATION_COLUMNS]
    if not tables:
        raise ModelError("target is an empty list. Give at least one.")
    # Each quantile has a separate prior, so adjacent ones can cross. Sorting cannot increase their error.
    quantiles = [
        tables[key] for key in sorted((key for key in tables if key.kind == "quantile"), key=lambda key: key.argument)
    ]
    for name in ("mean", "mean_lower", "mean_upper") if len(quantiles) > 1 else ():
        values = np.array([table[name] for table in quantiles]).T
        is_finite = np.isfinite(values)
        sorted_values = np.sort(np.where(is_finite, values, np.nan))
        values[is_finite] = sorted_values[~np.isnan(sorted_values)]
        for table, column in zip(quantiles, values.T, strict=True):
            table[name] = column
    order = np.arange(len(tables) * len(table)).reshape(len(tables), -1).T.ravel()
    index = expand_index(table.index, pd.Index(list(map(str, tables))), "target")
    return pd.concat(tables.values(), ignore_index=True).take(order).set_axis(index)
