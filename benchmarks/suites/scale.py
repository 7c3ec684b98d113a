"""Large fits, many predicted rows, and a new process, against the peers."""

import re
from functools import partial

import numpy as np

from benchmarks.suite import Case, Result, Suite
from benchmarks.suites.regressions import Regression, simulate_one_factor, simulate_regression, simulate_separated
from benchmarks.suites.workers import PEERS, PRIORS, SOURCE_PATHS, run_worker

LONG_RUN_DRAW_COUNT = 2500  # in each of four chains


def measure_rows() -> Result:
    small, large = (
        {prior: run_worker(prior, simulate_regression("bernoulli", n, 20), seed_count=2) for prior in PRIORS}
        for n in (10_000, 100_000)
    )
    return {
        "label": "n = 100,000, p = 20",
        "seconds": {prior: large[prior].seconds for prior in PRIORS},
        "seconds_at_10000_rows": {prior: small[prior].seconds for prior in PRIORS},
        "peak_megabytes": max(large[prior].runs[-1][key] for prior in PRIORS for key in ("predict_mb", "chain_mb")),
    }


def compare_with_peers(label: str, regression: Regression, seed_count: int) -> Result:
    """Also validate `mcse` under each prior, against the variation over seeds and against a long run."""
    outputs = {peer: run_worker(peer, regression, seed_count=2) for peer in PEERS}
    sd_ratios, z_scores = [], []
    for prior in PRIORS:
        outputs[prior] = output = run_worker(prior, regression, seed_count=seed_count)
        (long_run,) = run_worker(prior, regression, seed_count=1, iter_sampling=LONG_RUN_DRAW_COUNT).runs
        variances = np.mean(np.square([run["mcse"] for run in output.runs]), axis=0)
        differences = np.mean([run["means"] for run in output.runs], axis=0) - long_run["means"]
        sd_ratios.append(np.sqrt(np.mean(output.standard_deviations**2 / variances)))
        z_scores.append(np.sqrt(np.mean(differences**2 / (variances / seed_count + np.square(long_run["mcse"])))))
    return {
        "label": label,
        "seconds": {tool: output.seconds for tool, output in outputs.items()},
        "errors": {tool: output.error for tool, output in outputs.items()},
        "sd_over_mcse": sd_ratios,
        "long_run_z": z_scores,
    }


def measure_columns() -> Result:
    return compare_with_peers("n = 2,000, p = 100", simulate_regression("bernoulli", 2000, 100), 8)


def measure_poisson_levels() -> Result:
    return compare_with_peers("Poisson, 300 levels of 10 rows", simulate_one_factor("poisson", 300), 5)


def measure_levels(family: str) -> Result:
    output = run_worker("pmm", simulate_one_factor(family, 300), seed_count=2)
    label = f"`{family}`, 300 levels of 10 rows, under `pmm`"
    return {"label": label, "seconds": {"pmm": output.seconds}, "errors": {"pmm": output.error}}


def measure_predictions(family: str) -> Result:
    regression = simulate_regression(family, 1000, 10, new_row_count=100_000)
    runs = {tool: run_worker(tool, regression, seed_count=1, intervals=True).runs[0] for tool in (*PRIORS, "bambi")}
    return {
        "label": f"100,000 new `{family}` rows with intervals, from n = 1,000, p = 10",
        "seconds": {tool: run["predict"] for tool, run in runs.items()},
        "prediction_megabytes": max(runs[prior]["predict_mb"] - runs[prior]["fit_mb"] for prior in PRIORS),
    }


def measure_separation() -> Result:
    outputs = {tool: run_worker(tool, simulate_separated(400, 5), seed_count=3) for tool in (*PRIORS, "rstanarm")}
    statuses = [run["status"][0] for prior in PRIORS for run in outputs[prior].runs]
    return {
        "label": "Complete separation, n = 400, p = 5, by [importance sampling](mathematics.md#monte-carlo-error)",
        "seconds": {tool: output.seconds for tool, output in outputs.items()},
        "sampler_warning_count": sum(bool(re.search("R-hat|effective size|divergent", text)) for text in statuses),
    }


def measure_startup() -> Result:
    regression = simulate_regression("bernoulli", 80, 4)
    seconds = {
        tool: min(run_worker(tool, regression, seed_count=1).process_seconds for _ in range(2))
        for tool in ("pmm", "bambi")
    }
    return {"label": "From a new process to 20 means, with warm caches", "seconds": seconds}


SUITE = Suite(
    "scale",
    {
        "rows": Case(measure_rows),
        "columns": Case(measure_columns),
        "levels-poisson": Case(measure_poisson_levels),
        **{
            f"levels-{family}": Case(partial(measure_levels, family))
            for family in ("bernoulli", "negative_binomial", "gamma", "beta")
        },
        **{f"predictions-{family}": Case(partial(measure_predictions, family)) for family in ("bernoulli", "gamma")},
        "separation": Case(measure_separation),
        "startup": Case(measure_startup),
    },
    (__file__, *SOURCE_PATHS),
)
