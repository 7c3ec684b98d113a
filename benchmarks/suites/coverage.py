"""The frequentist coverage of every kind of 95% interval that pmmstan prints.

A cell is one kind of interval in one design. Each data set gives a cell one interval, so its counts are binomial.
"""

import statistics
import time
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special
from tqdm import tqdm

import pmmstan as pmm
from benchmarks.suite import Case, Result, Suite
from benchmarks.suites import coverage_designs
from benchmarks.suites.coverage_designs import DESIGNS, Design

DATA_SET_COUNT = 400
# A default run is up to 16 times as long, for the sake of the means. Fewer draws only add noise to an interval.
SAMPLER_OPTIONS = {"iter_sampling": 250}
NEW_ROWS_PER_LEVEL = 2  # that totals, contrasts and effects combine; the time of a call is proportional to it
QUANTILE_PROBABILITIES = (0.1, 0.9)
OUTCOMES = ("covered", "below", "above", "missing")  # "below": the true value is less than the lower bound
TIE_TOLERANCE = 1e-9  # relative; a discrete observation on a bound is covered, whatever the rounding error
DIFFERENCE_STEP = 1e-5  # in x, for the true average slope
MAX_MESSAGE_LENGTH = 160

MEAN_BOUNDS, BOUNDS = ("mean_lower", "mean_upper"), ("lower", "upper")


@dataclass(frozen=True)
class Cell:
    kind: str
    variant: str = ""
    is_discrete: bool = False  # whether the predicted quantity is discrete


@dataclass(frozen=True)
class Interval:
    """The position of an interval in a table, and the value that it should cover.

    `row` is the index label of a parameter, or None in a table with one row for each `category`.
    """

    cell: Cell
    true_value: float
    columns: tuple[str, str] = MEAN_BOUNDS
    category: int | None = None
    row: str | None = None

    def read_bounds(self, table: pd.DataFrame) -> tuple[float, float]:
        if self.category:
            table = table.xs(self.category, level="level")
        if self.row:
            table = table.loc[[self.row]]
        ((lower, upper),) = table[list(self.columns)].to_numpy(dtype=float)
        return lower, upper


type Query = tuple[Callable[[pmm.Fit], pd.DataFrame], list[Interval]]


def build_queries(design: Design, index: int, generator: np.random.Generator) -> Iterator[Query]:
    """Yield the calls to make on the fit of data set `index`.

    The row, the levels and the choice between a total and an average cycle with `index`.
    """
    level_count, family = design.level_count, design.family
    rows = design.covariates[: NEW_ROWS_PER_LEVEL * level_count]

    def build_intervals(kind: str, variant: str, compute_value: Callable, is_new: bool = False) -> list[Interval]:
        return [
            Interval(
                Cell(
                    kind,
                    ", ".join(filter(None, [variant, category and f"category {category}"])),
                    is_new and family.is_discrete,
                ),
                compute_value(category),
                BOUNDS if is_new else MEAN_BOUNDS,
                category,
            )
            for category in design.categories
        ]

    def compute_average(subset: pd.DataFrame, category: int | None) -> float:
        return design.compute_means(subset, category).mean()

    def compute_total(subset: pd.DataFrame, category: int | None) -> float:
        return family.trial_count * design.compute_means(subset, category).sum()

    def draw_average(subset: pd.DataFrame, category: int | None) -> float:
        return design.draw_observations(subset, category, generator).mean()

    def draw_total(subset: pd.DataFrame, category: int | None) -> float:
        return family.trial_count * design.draw_observations(subset, category, generator).sum()

    def compare_averages(first: pd.DataFrame, second: pd.DataFrame, kind: str, category: int | None) -> float:
        a, b = compute_average(first, category), compute_average(second, category)
        if kind == "odds_ratio":
            return np.exp(special.logit(a) - special.logit(b))
        return a / b if kind == "ratio" else a - b

    def compute_slope(category: int | None) -> float:
        upper, lower = (rows.assign(x=rows["x"] + step) for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP))
        return compare_averages(upper, lower, "difference", category) / (2 * DIFFERENCE_STEP)

    row = design.covariates.iloc[[index % len(design.covariates)]]
    yield (
        methodcaller("predict", row),
        build_intervals("mean", "", partial(compute_average, row))
        + build_intervals("new observation", "", partial(draw_average, row), is_new=True),
    )
    if not family.is_discrete:
        for probability in QUANTILE_PROBABILITIES:
            interval = Interval(Cell("quantile", str(probability)), design.build_distribution(row).ppf(probability)[0])
            yield methodcaller("predict", row, target=pmm.targets.quantile(probability)), [interval]

    is_total = index // level_count % 2 == 0
    compute_aggregate, draw_aggregate = (compute_total, draw_total) if is_total else (compute_average, draw_average)
    for count in (1, 5, level_count) if level_count > 5 else (1, level_count):
        subset, span = rows[(rows["g"] - index) % level_count < count], f"{count} level{'s' * (count > 1)}"
        yield (
            methodcaller("predict", subset, aggregate="sum" if is_total else "mean"),
            build_intervals(f"total or average, {span}", "", partial(compute_aggregate, subset))
            + build_intervals(f"new total or average, {span}", "", partial(draw_aggregate, subset), is_new=True),
        )

    halves = rows[rows["g"] < level_count / 2], rows[rows["g"] >= level_count / 2]
    for kind in ("difference", "ratio", *["odds_ratio"] * (design.family_name == "binomial")):
        intervals = build_intervals(kind.replace("_", " "), "", partial(compare_averages, *halves, kind))
        yield methodcaller("contrast", *halves, kind), intervals

    level = 1 + index % (level_count - 1)
    compute_effect = partial(compare_averages, rows.assign(g=level), rows.assign(g=0), "difference")
    yield (
        methodcaller("effect", "g", values=(0, level), newdata=rows),
        build_intervals("effect", "level", compute_effect),
    )
    yield methodcaller("effect", "x", newdata=rows), build_intervals("effect", "slope", compute_slope)

    yield (
        methodcaller("summary"),
        [
            Interval(Cell("parameter", name.partition("[")[0].replace("|", "/")), value, BOUNDS, row=name)
            for name, value in design.get_true_parameters(level).items()
        ],
    )


def classify_interval(lower: float, upper: float, true_value: float) -> str:
    """Return one of OUTCOMES. An interval with a NaN bound, or with `lower > upper`, is missing."""
    if not lower <= upper:
        return "missing"
    tolerance = TIE_TOLERANCE * abs(true_value)
    return "below" if true_value < lower - tolerance else "above" if true_value > upper + tolerance else "covered"


@dataclass(frozen=True)
class DataSetScore:
    outcomes: dict[Cell, str]
    unbounded_cells: set[Cell]  # those whose interval has an infinite bound
    fit_failed: bool
    error_messages: set[str]
    cpu_seconds: float


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:MAX_MESSAGE_LENGTH]


def score_data_set(design: Design, index: int) -> DataSetScore:
    """Fit data set `index`. An exception in pmmstan is recorded, and leaves the affected intervals missing."""
    start = time.process_time()
    generator = np.random.default_rng([zlib.crc32(design.name.encode()), index])
    data, seed = design.draw_data_set(generator), int(generator.integers(1, 2**31))
    queries = list(build_queries(design, index, generator))
    outcomes = {interval.cell: "missing" for _, intervals in queries for interval in intervals}
    unbounded_cells, messages = set(), set()
    with warnings.catch_warnings(action="ignore", category=pmm.PmmWarning):
        try:
            fit = pmm.Model(design.formula, family=design.family_name).fit(data, seed=seed, **SAMPLER_OPTIONS)
        except Exception as error:
            return DataSetScore(outcomes, set(), True, {format_error(error)}, time.process_time() - start)
        for call, intervals in queries:
            try:
                table = call(fit)
            except Exception as error:
                messages.add(format_error(error))
                continue
            for interval in intervals:
                bounds = interval.read_bounds(table)
                outcomes[interval.cell] = classify_interval(*bounds, interval.true_value)
                if np.isinf(bounds).any():
                    unbounded_cells.add(interval.cell)
    return DataSetScore(outcomes, unbounded_cells, False, messages, time.process_time() - start)


def measure_coverage(design: Design, data_set_count: int, job_count: int) -> Result:
    tasks = (delayed(score_data_set)(design, index) for index in range(data_set_count))
    iterator = Parallel(job_count, return_as="generator")(tasks)
    scores = list(tqdm(iterator, total=data_set_count, leave=False, disable=None))
    counts: dict[Cell, Counter[str]] = defaultdict(Counter)
    for score in scores:
        for cell, outcome in score.outcomes.items():
            counts[cell].update({outcome: 1, "unbounded": int(cell in score.unbounded_cells)})
    return {
        "row_count": len(design.covariates),
        "failed_fit_count": sum(score.fit_failed for score in scores),
        "error_counts": dict(Counter(message for score in scores for message in score.error_messages)),
        # The median excludes each process's first fit, which fills the caches.
        "cpu_seconds_per_data_set": round(statistics.median_low(score.cpu_seconds for score in scores), 2),
        "cells": [
            vars(cell) | {"data_set_count": data_set_count} | {key: count[key] for key in (*OUTCOMES, "unbounded")}
            for cell, count in counts.items()
        ],
    }


SUITE = Suite(
    "coverage",
    {design.name: Case(partial(measure_coverage, design), DATA_SET_COUNT) for design in DESIGNS},
    (__file__, coverage_designs.__file__),
)
