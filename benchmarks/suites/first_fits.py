"""A new user's first six fits, from the start of the process, against rstanarm."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.suite import Case, Result, Suite
from benchmarks.suites.regressions import Regression, load_first_fit_regressions
from benchmarks.suites.workers import SOURCE_PATHS, run_worker

ROUND_COUNT = 3


def time_clean_start(models: list[Regression]) -> float:
    """Time pmmstan with empty caches, no CmdStan, no compiler on the path, and downloads disabled."""
    with tempfile.TemporaryDirectory() as home:
        environment = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "PMMSTAN_CACHE", "PMMSTAN_TOOLCHAIN"), home)
        environment |= {"PATH": str(Path(home, "nonexistent")), "CMDSTAN": "", "PMMSTAN_NO_INSTALL": "1"}
        return run_worker("pmm", *models, seed_count=1, environment=environment).process_seconds


def measure_first_fits() -> Result:
    models = load_first_fit_regressions()
    rounds = [
        (time_clean_start(models), run_worker("rstanarm", *models, seed_count=1).process_seconds)
        for _ in range(ROUND_COUNT)
    ]
    return {"seconds": dict(zip(("pmm", "rstanarm"), np.median(rounds, axis=0).tolist(), strict=True))}


SUITE = Suite("first_fits", {"six-fits": Case(measure_first_fits)}, (__file__, *SOURCE_PATHS))
