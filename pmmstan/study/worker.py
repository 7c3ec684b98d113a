"""The task that a worker runs for one simulated data set."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import StatusCode
from pmmstan.compare import bind_baseline
from pmmstan.engines.interface import ToolchainError, UnsupportedError
from pmmstan.errors import PmmError, PmmWarning, StorageError
from pmmstan.model import Model
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.threads import ReferenceCountedContext, configure_numerics
from pmmstan.prediction.predictions import PredictionRequest, compute_predictions
from pmmstan.prediction.status import CODES_COLUMN
from pmmstan.spec import Spec

# The `status` column reports the same conditions as these warnings.
_suppress_warnings = ReferenceCountedContext(lambda: warnings.catch_warnings(action="ignore", category=PmmWarning))

PLUG_IN_NAMES = ("plug_in", "plug_in_corrected")

type Columns = dict[str, Array]


@dataclass(frozen=True)
class Estimates:
    """Each prior's predictions and the two plug-in estimates, or the errors raised in computing them."""

    tables: dict[str, Columns | PmmError]
    plug_ins: Columns | PmmError | None  # None if there is no MLE


@dataclass(frozen=True)
class Task:
    """One data set, to be fitted under each of `specs`."""

    specs: Mapping[str, Spec]
    data: pd.DataFrame
    newdata: pd.DataFrame | None
    fit_options: Mapping[str, Any]
    sampler_defaults: Mapping[str, Any]
    predict_options: Mapping[str, Any]

    def run(self) -> Estimates:
        with configure_numerics(), _suppress_warnings:
            tables = {prior: self._fit_and_predict(spec) for prior, spec in self.specs.items()}
            return Estimates(tables, self._compute_plug_ins(tables))

    def build_failure_result(self, error: PmmError) -> Estimates:
        """Return the result of a task that did not complete, with `error` for every estimator."""
        return Estimates(dict.fromkeys(self.specs, error), error)

    def _fit_and_predict(self, spec: Spec) -> Columns | PmmError:
        try:
            fit = Model.from_spec(spec).with_sampler_defaults(self.sampler_defaults).fit(self.data, **self.fit_options)
            table = compute_predictions(fit._fitted, PredictionRequest(self.newdata, **self.predict_options), None)
        except ToolchainError, UnsupportedError, StorageError:
            raise  # every replicate would fail, so the study must stop
        except Exception as error:
            return _make_picklable(error)
        return {name: column.to_numpy() for name, column in table.items()}

    def _compute_plug_ins(self, tables: Mapping[str, Columns | PmmError]) -> Columns | PmmError | None:
        for table in tables.values():
            if (
                isinstance(table, dict)
                and not np.isnan(table["plug_in"]).any()
                and not any(StatusCode.NO_MLE in codes for codes in table[CODES_COLUMN])
            ):
                return {name: table[name] for name in PLUG_IN_NAMES}
        # The plug-in needs no posterior, so its result must not depend on which priors failed.
        try:
            model = bind_baseline(next(iter(self.specs.values())), self.data, None, self.fit_options.get("var_weights"))
            plug_ins = model.select_estimand(self.newdata).plug_ins
            if plug_ins.has_no_mle.any():
                return None
        except Exception as error:
            return _make_picklable(error)
        return dict(zip(PLUG_IN_NAMES, (plug_ins.value, plug_ins.corrected), strict=True))


def _make_picklable(error: Exception) -> PmmError:
    """Return a picklable copy of `error` without its traceback, which would keep the fit in memory."""
    return type(error)(str(error)) if isinstance(error, PmmError) else PmmError(f"{type(error).__name__}: {error}")
