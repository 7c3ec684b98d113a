"""Accumulation of replicate results into a study's table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.errors import PmmError, PosteriorError
from pmmstan.likelihood.simulators.covariates import find_parameter_dependent_covariates
from pmmstan.numerics.arrays import Array
from pmmstan.study.metrics import build_estimate_columns, compute_accuracy, compute_mean_and_error
from pmmstan.study.population import Population
from pmmstan.study.worker import PLUG_IN_NAMES, Columns, Estimates

_MAX_INITIAL_FAILURE_COUNT = 10  # a study stops if this many initial replicates fail with the same error


class ResultAccumulator:
    """Collects the estimates, coverage and errors of the replicates of one sample size."""

    def __init__(self, population: Population, priors: Sequence[str], replicate_count: int) -> None:
        self.population = population
        # No correction is known if a covariate's distribution depends on a parameter.
        self.plug_in_names = (
            PLUG_IN_NAMES[:1] if find_parameter_dependent_covariates(population.spec) else PLUG_IN_NAMES
        )
        names, shape = (*priors, *self.plug_in_names), (replicate_count, len(population.index))
        self.linear_terms = np.zeros(shape)
        self.no_mle = np.zeros(replicate_count, dtype=bool)
        self.estimates, self.covers_mean, self.covers_new = (
            {name: np.full(shape, np.nan) for name in names} for _ in range(3)
        )
        self.flagged_counts = {name: np.zeros(shape[1], dtype=int) for name in names}
        self.errors: dict[str, dict[int, PmmError]] = {name: {} for name in names}

    def add_result(self, replicate_index: int, result: Estimates) -> None:
        for prior, table in result.tables.items():
            if isinstance(table, PmmError):
                self._record_failure(prior, replicate_index, table)
            else:
                self._add_table(prior, replicate_index, table)
        self.no_mle[replicate_index] = result.plug_ins is None
        for name in self.plug_in_names:
            if isinstance(result.plug_ins, PmmError):
                self._record_failure(name, replicate_index, result.plug_ins)
            elif result.plug_ins is not None:
                uncorrected = result.plug_ins["plug_in"]
                self.estimates[name][replicate_index] = np.where(
                    np.isinf(uncorrected), uncorrected, result.plug_ins[name]
                )
                if np.isnan(self.estimates[name][replicate_index]).any():
                    self.errors[name][replicate_index] = PmmError(
                        "The target or its correction is undefined at the MLE."
                    )

    def _add_table(self, prior: str, replicate_index: int, table: Columns) -> None:
        truth, is_missing = self.population.values, np.isnan(table["mean"])
        tolerance = 1e-12 * np.abs(truth)  # a row whose target is a known constant has a zero-width interval
        is_covered = (table["mean_lower"] <= truth + tolerance) & (truth - tolerance <= table["mean_upper"])
        self.estimates[prior][replicate_index] = table["mean"]
        self.covers_mean[prior][replicate_index] = np.where(is_missing, np.nan, is_covered)
        self.covers_new[prior][replicate_index] = self.population.compute_coverage(table["lower"], table["upper"])
        self.flagged_counts[prior] += table["status"] != "ok"
        if is_missing.any():
            self.errors[prior][replicate_index] = PmmError(table["status"][is_missing][0])

    def _record_failure(self, name: str, replicate_index: int, error: PmmError) -> None:
        """Record `error`, or raise it if all initial replicates fail identically, which implies invalid arguments."""
        errors = self.errors[name]
        errors[replicate_index] = error
        has_reached_limit = len(errors) == replicate_index + 1 == min(_MAX_INITIAL_FAILURE_COUNT, len(self.no_mle))
        if has_reached_limit and len(set(map(str, errors.values()))) == 1 and not isinstance(error, PosteriorError):
            raise type(error)(
                f"The first {len(errors)} replicates of {name!r} at n={self.population.n} all failed. {error}"
            )

    def build_tables(self) -> Iterator[pd.DataFrame]:
        """Yield each estimator's rows of the study table."""
        population = self.population
        for name, estimates in self.estimates.items():
            is_missing = np.isnan(estimates)
            is_failed = is_missing & ~(self.no_mle[:, None] & (name in PLUG_IN_NAMES))
            yield pd.DataFrame(
                {
                    "n": population.n,
                    "estimator": name,
                    "row": population.index.to_flat_index(),
                    "truth": population.values,
                    **compute_accuracy(estimates, population.values, self.linear_terms, self.estimates["plug_in"]),
                    **build_estimate_columns(
                        coverage_mean=compute_mean_and_error(self.covers_mean[name]),
                        coverage_new=compute_mean_and_error(self.covers_new[name]),
                    ),
                    "used": (~is_missing).sum(0),
                    "failed": is_failed.sum(0),
                    "no_mle": self.no_mle.sum(),
                    "infinite": np.isinf(estimates).sum(0),
                    "flagged": self.flagged_counts[name],
                    "failure": [self._find_most_common_failure(name, column) for column in is_failed.T],
                }
            )

    def _find_most_common_failure(self, name: str, is_failed: Array) -> str:
        reasons = Counter(
            str(self.errors[name][replicate_index]) for replicate_index in np.flatnonzero(is_failed).tolist()
        )
        return reasons.most_common(1)[0][0] if reasons else ""

    def iterate_failures(self) -> Iterator[dict[str, Any]]:
        for name, errors in self.errors.items():
            for replicate_index, error in errors.items():
                yield {"n": self.population.n, "estimator": name, "replicate": replicate_index, "reason": str(error)}
