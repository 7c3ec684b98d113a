"""Studies and fits after a worker crash, a termination signal or a full disk."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import pandas as pd
import psutil
import pytest
from programs import LOGISTIC_DATA, logistic

import pmmstan as pmm

SLOW = pytest.mark.slow
LOG_FILE_STEMS = ("log", "console-0")
STUDY_OPTIONS = {"model": pmm.Model(family="exponential"), "truth": {"rate": 1.0}, "n": 5, "priors": "aup", "seed": 1}

# Worker initializer: logs the seed of every fit, and sends itself SIGKILL on the first `crash_count` fits of `seed`.
WORKER_CRASH_SCRIPT = """
import os, pathlib, signal
import pmmstan as pmm
original_fit, log = pmm.Model.fit, pathlib.Path({log!r})
def fit(self, data, **options):
    with log.open("a") as file:
        print(options["seed"], file=file)
    if options["seed"] == {seed} and log.read_text().split().count("{seed}") <= {crash_count}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_fit(self, data, **options)
pmm.Model.fit = fit
"""
SCRIPT_PREAMBLE = """
import signal, sys
from programs import *
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
options = dict(seed=1, iter_warmup=10**8, timeout=100)
"""
EMBEDDED_FIT = "logistic().fit(LOGISTIC_DATA, **options)"
CMDSTAN_FIT = "paper_logistic().fit(LOGISTIC_DATA, engine='cmdstan', **options)"
PARALLEL_STUDY = (
    "pmm.simulate(logistic(), {'Intercept': 0, 'x': 1}, design=LOGISTIC_DATA, priors='aup', n_jobs=2, **options)"
)
CMDSTAN_STUDY = "pmm.simulate(paper_logistic(), {'x': 1}, 20, priors='pmm', n_jobs=2, engine='cmdstan', **options)"


@SLOW
@pytest.mark.parametrize(("backend", "crash_count"), [("loky", 1), ("loky", 99), ("multiprocessing", 1)])
def test_killed_worker_affects_only_in_flight_replicates(backend, crash_count, monkeypatch, tmp_path):
    original_fit, seeds, log = pmm.Model.fit, [], tmp_path / "fits"
    monkeypatch.setattr(
        pmm.Model, "fit", lambda *args, **options: seeds.append(options["seed"]) or original_fit(*args, **options)
    )
    expected = pmm.simulate(**STUDY_OPTIONS, replicates=60)
    script = WORKER_CRASH_SCRIPT.format(log=str(log), seed=seeds[3], crash_count=crash_count)
    parallel = joblib.Parallel
    monkeypatch.setattr(
        joblib, "Parallel", lambda *args, **options: parallel(*args, initializer=exec, initargs=(script, {}), **options)
    )
    with joblib.parallel_config(backend=backend, n_jobs=2):
        study = pmm.simulate(**STUDY_OPTIONS, replicates=60)
    logged_seeds = log.read_text().split()
    assert logged_seeds.count(str(seeds[3])) > 1 and logged_seeds.count(str(seeds[0])) < 3 and len(logged_seeds) < 75
    if crash_count == 1:
        pd.testing.assert_frame_equal(study, expected, check_exact=True)
    else:
        assert study["failed"].tolist() == [1, 1, 1] and study["used"].tolist() == [59, 59, 59]
        assert {failure["replicate"] for failure in study.attrs["failures"]} == {3}
        assert "worker died" in study["failure"][0]


@pytest.mark.parametrize("crash_count", [1, 99])
def test_study_continues_after_terminated_worker_error(crash_count, monkeypatch):
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    expected, replicate_indices = pmm.simulate(**STUDY_OPTIONS, replicates=8), []

    def run_with_crashes(calls):
        for function, (replicate_index, *arguments), _ in list(calls):
            replicate_indices.append(replicate_index)
            if replicate_index == 3 and replicate_indices.count(3) <= crash_count:
                raise TerminatedWorkerError
            yield function(replicate_index, *arguments)

    monkeypatch.setattr(joblib, "Parallel", lambda *_, **__: run_with_crashes)
    study = pmm.simulate(**STUDY_OPTIONS, replicates=8)
    assert sorted(replicate_index for replicate_index in replicate_indices if replicate_index != 3) == [
        0,
        1,
        2,
        4,
        5,
        6,
        7,
    ]
    assert study["failed"].tolist() == [int(crash_count > 1)] * 3
    assert study.equals(expected) == (crash_count == 1)


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_every_backend_gives_identical_results(backend):
    with joblib.parallel_config(backend=backend, n_jobs=2):
        study = pmm.simulate(**STUDY_OPTIONS, replicates=6)
    pd.testing.assert_frame_equal(study, pmm.simulate(**STUDY_OPTIONS, replicates=6), check_exact=True)


def start_python(script, temporary_directory):
    tests_directory = Path(__file__).parents[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tests_directory), str(tests_directory.parent)]),
        "TMPDIR": str(temporary_directory),
    }
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script]
    return psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("script", "send_signal", "signal_number", "exit_code"),
    [
        pytest.param(EMBEDDED_FIT, os.kill, signal.SIGTERM, -signal.SIGTERM, id="embedded"),
        pytest.param(CMDSTAN_FIT, os.kill, signal.SIGTERM, -signal.SIGTERM, id="cmdstan", marks=pytest.mark.cmdstan),
        pytest.param(EMBEDDED_FIT, os.kill, signal.SIGHUP, -signal.SIGHUP, id="hang-up", marks=SLOW),
        pytest.param(PARALLEL_STUDY, os.killpg, signal.SIGINT, -signal.SIGINT, id="study, terminal", marks=SLOW),
        pytest.param(PARALLEL_STUDY, os.kill, signal.SIGINT, -signal.SIGINT, id="study, notebook", marks=SLOW),
        pytest.param(PARALLEL_STUDY, os.kill, signal.SIGTERM, -signal.SIGTERM, id="study, terminated", marks=SLOW),
        pytest.param(
            CMDSTAN_STUDY,
            os.killpg,
            signal.SIGINT,
            -signal.SIGINT,
            id="study, cmdstan",
            marks=[SLOW, pytest.mark.cmdstan],
        ),
        pytest.param(
            f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); {EMBEDDED_FIT}",
            *(os.kill, signal.SIGTERM, 7),
            id="custom handler",
        ),
    ],
)
def test_signal_leaves_no_temporary_directory_or_process(script, send_signal, signal_number, exit_code, tmp_path):
    child, descendants = start_python(script, tmp_path), []
    try:
        run_count = 2 if "n_jobs=2" in script else 1
        while (
            sum(b"Iteration" in log.read_bytes() for log in tmp_path.rglob("*") if log.stem in LOG_FILE_STEMS)
            < run_count
        ):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.05)
        descendants = child.children(recursive=True)
        send_signal(child.pid, signal_number)
        assert child.wait(30) == exit_code
        deadline = time.monotonic() + 10
        while any(map(is_alive, descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert descendants and not any(map(is_alive, descendants))
        assert list(tmp_path.iterdir()) == []
    finally:
        for process in filter(is_alive, [child, *descendants]):
            process.kill()


def test_signal_handler_is_restored():
    def fit_model():
        return logistic().fit(LOGISTIC_DATA, seed=1, timeout=100)

    original_handler = signal.getsignal(signal.SIGTERM)
    fit_model()
    assert signal.getsignal(signal.SIGTERM) is original_handler
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit_model).result()


@pytest.mark.parametrize(
    "script", [EMBEDDED_FIT, pytest.param(CMDSTAN_FIT, marks=pytest.mark.cmdstan)], ids=["embedded", "cmdstan"]
)
def test_write_failure_in_child_reports_temporary_directory(script, tmp_path):
    """RLIMIT_FSIZE simulates a full disk. The first fit populates the caches."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))"
    child = start_python(f"options.update(iter_warmup=100, iter_sampling=1000); {script}; {limit}; {script}", tmp_path)
    last_line = child.communicate(timeout=300)[1].splitlines()[-1]
    assert "StorageError: There is no space" in last_line and repr(str(tmp_path)) in last_line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("call", ["os.mkdir", "pathlib.Path.write_bytes"])
def test_full_disk_aborts_study(call, monkeypatch, tmp_path):
    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    logistic().fit(LOGISTIC_DATA, seed=1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(call, raise_no_space)
    with pytest.raises(pmm.StorageError, match=f"^There is no space.*{tmp_path.name}.*No space left.*TMPDIR"):
        pmm.simulate(logistic(), {"Intercept": 0, "x": 1}, design=LOGISTIC_DATA, priors="aup", seed=1, timeout=100)
