"""pmmstan against its peers: the time of a fit plus 20 means, and those means' Monte Carlo error."""

from collections.abc import Callable
from functools import partial

from benchmarks.suite import Case, Result, Suite
from benchmarks.suites.regressions import SPEED_REGRESSIONS, Regression
from benchmarks.suites.workers import PEERS, PRIORS, SOURCE_PATHS, run_worker, supports_model

LARGE_ROW_COUNT = 2000  # larger regressions get fewer seeds, to bound the run time


def measure_speed(build_regression: Callable[[], Regression]) -> Result:
    """Each ratio compares the best peer with the worse of the two priors."""
    regression = build_regression()
    peer_seed_count, pmmstan_seed_count = (3, 6) if len(regression.train) >= LARGE_ROW_COUNT else (4, 12)
    peers = [peer for peer in PEERS if supports_model(peer, regression)]
    outputs = {prior: run_worker(prior, regression, seed_count=pmmstan_seed_count) for prior in PRIORS}
    outputs |= {peer: run_worker(peer, regression, seed_count=peer_seed_count) for peer in peers}
    seconds = {tool: output.seconds for tool, output in outputs.items()}
    errors = {tool: output.error for tool, output in outputs.items()}
    errors["best_peer"] = min(errors[peer] for peer in peers)
    return {
        "label": regression.label,
        "seconds": seconds,
        "errors": errors,
        "speed_ratio": min(seconds[peer] for peer in peers) / max(seconds[prior] for prior in PRIORS),
        "error_ratio": errors["best_peer"] / max(errors[prior] for prior in PRIORS),
    }


SUITE = Suite(
    "speed",
    {name: Case(partial(measure_speed, build)) for name, build in SPEED_REGRESSIONS.items()},
    (__file__, *SOURCE_PATHS),
)
