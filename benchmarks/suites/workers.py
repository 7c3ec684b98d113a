"""Runs one tool on regressions in a subprocess, through the scripts in benchmarks/peers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite import ROOT
from benchmarks.suites import regressions
from benchmarks.suites.regressions import Regression

PEERS = ("rstanarm", "bambi", "brms")
PRIORS = ("pmm", "aup")
WORKER_DIRECTORY = ROOT / "benchmarks" / "peers"
SOURCE_PATHS = (__file__, regressions.__file__, WORKER_DIRECTORY)


@dataclass(frozen=True)
class WorkerOutput:
    runs: list[dict[str, Any]]
    process_seconds: float

    @property
    def seconds(self) -> float:
        """The median time of fit plus prediction, leaving out a first run that warms the process."""
        return float(np.median([run["fit"] + run["predict"] for run in self.runs[1:] or self.runs]))

    @property
    def standard_deviations(self) -> np.ndarray:
        """The standard deviation of each row's predicted mean over seeds."""
        return np.std([run["means"] for run in self.runs], axis=0, ddof=1)

    @property
    def error(self) -> float:
        """The root mean square of `standard_deviations`."""
        return float(np.sqrt(np.mean(self.standard_deviations**2)))


def supports_model(tool: str, regression: Regression) -> bool:
    return tool != "rstanarm" or not (regression.formulas or regression.family in ("weibull", "zero_inflated_poisson"))


def run_worker(
    tool: str,
    *models: Regression,
    seed_count: int,
    intervals: bool = False,
    engine: str = "auto",
    environment: dict[str, str] | None = None,
    **sampler_options: Any,
) -> WorkerOutput:
    """Fit `models` in one process. `tool` is in PEERS or PRIORS; BAMBI_PYTHON and RSCRIPT locate the peers."""
    options = {"intervals": intervals, "engine": engine, "sampler": sampler_options}
    environment = os.environ | (environment or {})
    if tool in PRIORS:
        # The source hash is of this checkout, so the worker must not import another installed pmmstan.
        environment["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as directory:
        tasks, task_path, output_path = [], Path(directory, "task"), Path(directory, "output")
        for index, model in enumerate(models):
            paths = {key: str(Path(directory, f"{key}{index}")) for key in ("train", "new")}
            model.train.to_csv(paths["train"], index=False)
            model.new.to_csv(paths["new"], index=False)
            fields = {"formula": model.formula, "family": model.family, "link": model.link, "formulas": model.formulas}
            tasks += [paths | fields | options | {"seed": seed} for seed in range(1, seed_count + 1)]
        task_path.write_text(json.dumps(tasks))
        python = os.environ.get("BAMBI_PYTHON", sys.executable) if tool == "bambi" else sys.executable
        command = [python, WORKER_DIRECTORY / "worker.py"]
        if tool in ("rstanarm", "brms"):
            command = [os.environ.get("RSCRIPT", "Rscript"), WORKER_DIRECTORY / "worker.R"]
        start = time.perf_counter()
        process = subprocess.run(
            [*command, task_path, output_path, tool], capture_output=True, text=True, check=False, env=environment
        )
        if process.returncode:
            raise RuntimeError(f"{tool} failed on {models[0].label}:\n{process.stderr[-2000:]}")
        return WorkerOutput(json.loads(output_path.read_text()), time.perf_counter() - start)
