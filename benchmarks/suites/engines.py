"""The embedded engine against CmdStan, warm, on the generalised linear models of the speed suite."""

from collections.abc import Callable
from functools import partial

from benchmarks.suite import Case, Result, Suite
from benchmarks.suites.regressions import GLM_REGRESSIONS, Regression
from benchmarks.suites.workers import PRIORS, SOURCE_PATHS, run_worker

LARGE_ROW_COUNT = 5000  # larger regressions get fewer seeds, to bound the run time


def measure_engines(build_regression: Callable[[], Regression]) -> Result:
    regression = build_regression()
    seed_count = 4 if len(regression.train) >= LARGE_ROW_COUNT else 8

    def measure_engine(prior: str, engine: str) -> Result:
        output = run_worker(prior, regression, seed_count=seed_count, engine=engine)
        return {"seconds": output.seconds, "error": output.error}

    return {"label": regression.label} | {
        prior: {engine: measure_engine(prior, engine) for engine in ("embedded", "cmdstan")} for prior in PRIORS
    }


SUITE = Suite(
    "engines",
    {name: Case(partial(measure_engines, build)) for name, build in GLM_REGRESSIONS.items()},
    (__file__, *SOURCE_PATHS),
)
