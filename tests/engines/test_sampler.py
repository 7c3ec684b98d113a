import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pmmstan import progress
from pmmstan.engines.interface import EvaluationError, SamplingTimeoutError
from pmmstan.errors import PmmError, StanError

SHORT_RUN_OPTIONS = {"chains": 2, "iter_warmup": 100, "iter_sampling": 50}


def run_sampler(engine, data, seed, **options):
    return engine.sample(data, seed, options)


def generate_regression_data(row_count=5, limit=np.inf):
    rng = np.random.default_rng(0)
    return {
        "n": row_count,
        "p": 2,
        "x": rng.normal(size=(2, row_count)).T,
        "y": rng.normal(size=row_count),
        "limit": limit,
    }


def test_position_and_gradient_match_closed_forms(engine):
    data = generate_regression_data()
    run = run_sampler(engine, data, seed=1, **SHORT_RUN_OPTIONS)
    beta, sigma = run.variables["beta"], run.variables["sigma"][..., None]
    residual = data["y"] - beta @ data["x"].T
    beta_gradient = residual @ data["x"] / sigma**2 - beta
    log_sigma_gradient = (residual**2 / sigma**2 - 1).sum(-1, keepdims=True) - np.log(sigma)
    assert_allclose(run.position, np.dstack([beta, np.log(sigma)]), rtol=0, atol=1e-14)
    assert_allclose(run.gradient, np.dstack([beta_gradient, log_sigma_gradient]), rtol=0, atol=1e-11)
    assert_allclose(run.variables["grid"], beta[..., :1, None] * [[1, 2, 3], [4, 5, 6]], rtol=1e-15)
    assert (run.variables["limit_seen"] == np.inf).all()
    assert (run.stats["energy"] >= -run.stats["lp"]).all()
    assert (run.stats["n_steps"] >= 2 ** run.stats["tree_depth"] - 1).all()


def test_empty_data_samples_the_prior(engine):
    run = run_sampler(engine, generate_regression_data(row_count=0), seed=1)
    assert "fitted" not in run.variables
    assert_allclose(run.position.mean((0, 1)), 0, atol=0.1)
    assert_allclose(run.position.std((0, 1)), 1, atol=0.1)


@pytest.mark.cmdstan
def test_saved_warmup_is_excluded_when_thinning(cmdstan, tmp_path):
    run = run_sampler(
        cmdstan, generate_regression_data(), seed=1, thin=3, save_warmup=True, output_dir=tmp_path, **SHORT_RUN_OPTIONS
    )
    (file,) = tmp_path.glob("*/draws-1.csv")
    after_warmup = np.loadtxt(file.read_text().partition("Adaptation terminated")[2].splitlines(), delimiter=",")
    assert_array_equal(run.stats["lp"][1], after_warmup[:, 0])
    assert_array_equal(run.variables["beta"], run.position[..., :2])


def test_each_chain_starts_at_its_initial_values(engine):
    inits = [{"beta": np.array([start, 0.0]), "sigma": 1.0} for start in (3, -4)]
    stationary_options = {"iter_warmup": 0, "adapt_engaged": False, "step_size": 1e-9, "max_treedepth": 1}
    run = run_sampler(
        engine,
        generate_regression_data(),
        seed=1,
        inits=inits,
        inv_metric=np.eye(3),
        **SHORT_RUN_OPTIONS | stationary_options,
    )
    assert_allclose(run.variables["beta"][:, -1, 0], [3, -4], atol=1e-5)


def test_concurrent_draws_match_sequential_draws(engine):
    def sample_positions(seed):
        return run_sampler(engine, generate_regression_data(), seed=seed, **SHORT_RUN_OPTIONS).position

    with ThreadPoolExecutor(4) as pool:
        concurrent_positions = list(pool.map(sample_positions, range(4)))
    assert_array_equal(concurrent_positions, [sample_positions(seed) for seed in range(4)])
    assert len({chain.tobytes() for run in concurrent_positions for chain in run}) == 8


def test_exception_near_posterior_mass_is_reported(engine):
    (rejection,) = run_sampler(engine, generate_regression_data(limit=0.0), seed=1, **SHORT_RUN_OPTIONS).rejections
    assert "over the limit" in rejection.message and not rejection.is_solver_failure


@pytest.mark.cmdstan
def test_only_rejections_after_warmup_are_reported(cmdstan, tmp_path):
    # With step_size=1e3, early warmup proposals exceed `limit` and throw; proposals after adaptation do not.
    run = run_sampler(
        cmdstan, generate_regression_data(limit=50.0), seed=1, step_size=1e3, output_dir=tmp_path, **SHORT_RUN_OPTIONS
    )
    assert any("Exception" in log.read_text() for log in tmp_path.glob("*/console-*.txt"))
    assert run.rejections == ()


def test_sampling_has_no_side_effects(engine, tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    caplog.set_level(logging.DEBUG, "cmdstanpy")
    environment = dict(os.environ)
    run_sampler(engine, generate_regression_data(limit=0.0), seed=1, **SHORT_RUN_OPTIONS)
    assert capfd.readouterr() == ("", "")
    assert caplog.records == []
    assert list(tmp_path.iterdir()) == []
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    "option",
    [
        {"draws": 10},
        {"chains": 0},
        {"chains": "4"},
        {"iter_sampling": 0},
        {"iter_warmup": -1},
        {"adapt_delta": 2},
        {"metric": "round"},
        {"step_size": [0.1]},
        {"inits": "absent.json"},
        {"chain_ids": [1, 1, 2, 3]},
        {"adapt_engaged": False, "adapt_delta": 0.9},
        {"inv_metric": np.ones(7)},
        {"thin": 0},
    ],
    ids=str,
)
def test_invalid_option_error_names_the_option(engine, option):
    with pytest.raises(PmmError, match=next(iter(option))):
        run_sampler(engine, generate_regression_data(), **{"seed": 1} | option)


def test_errors_include_stan_message(engine):
    incomplete_data = {name: value for name, value in generate_regression_data().items() if name != "limit"}
    with pytest.raises(StanError, match=r"variable (name=)?limit"):
        run_sampler(engine, incomplete_data, seed=1)
    with pytest.raises(StanError, match=r"variable (name=)?limit"):
        engine.compute_log_density(incomplete_data, np.zeros((1, 3)))
    with pytest.raises(EvaluationError, match="over the limit"):
        run_sampler(engine, generate_regression_data(limit=-100.0), seed=1)


def test_a_timeout_stops_the_chains(engine):
    with pytest.raises(SamplingTimeoutError, match=r"timeout=0\.5 "):
        run_sampler(engine, generate_regression_data(), seed=1, iter_warmup=10**8, timeout=0.5)
    assert not [child for child in psutil.Process().children() if "pmmstan" in " ".join(child.cmdline()[:4])]


LONG_RUN_SCRIPT = """
import pathlib, signal, sys
import pmmstan.engines.embedded, pmmstan.progress
from pmmstan.engines.selection import Runner
signal.signal(signal.SIGINT, signal.default_int_handler)
pmmstan.progress.DELAY_SECONDS, pmmstan.engines.embedded._LONG_RUN_SECONDS = 0.3, float(sys.argv[3])
sys.stderr.isatty = lambda: True
data = dict(n=0, p=1, x=[], y=[], limit=99)
Runner(pathlib.Path(sys.argv[1]).read_text(), sys.argv[2]).sample(data, 1, dict(iter_warmup=10**8, parallel_chains=2))
"""


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["notebook", "terminal"])
@pytest.mark.parametrize(
    ("engine_name", "long_run_seconds", "child_count"), [("cmdstan", 0, 2), ("embedded", 0, 1), ("embedded", 1e9, 0)]
)
@pytest.mark.cmdstan
def test_long_run_shows_progress_and_cleans_up_on_interrupt(
    executable, tmp_path, send_signal, engine_name, long_run_seconds, child_count
):
    process = psutil.Popen(
        [
            sys.executable,
            "-c",
            LONG_RUN_SCRIPT,
            Path(__file__).with_name("regression.stan"),
            engine_name,
            str(long_run_seconds),
        ],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert b"Sampling" in process.stderr.read1()
    child_processes = process.children()
    send_signal(process.pid, signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert [child.is_running() for child in child_processes] == [False] * child_count
    assert list(tmp_path.iterdir()) == []


def test_quantities_are_generated_for_new_data(engine):
    run = run_sampler(engine, generate_regression_data(), seed=1, **SHORT_RUN_OPTIONS)
    new_data = generate_regression_data(row_count=3)
    generated = engine.generate_quantities(new_data, dict(reversed(run.variables.items())))
    assert {"grid", "fitted", "limit_seen", "noise"} <= set(generated)
    assert_allclose(generated["fitted"], run.variables["beta"] @ new_data["x"].T, rtol=0, atol=1e-14)
    assert_allclose(generated["grid"], run.variables["grid"], rtol=1e-15)


def test_log_density_matches_sampler_and_is_nan_where_stan_throws(engine):
    data = generate_regression_data(limit=5.0)
    run = run_sampler(engine, data, seed=1, **SHORT_RUN_OPTIONS)
    points, expected = run.position[0].copy(), run.stats["lp"][0].copy()
    points[[0, 7, 8, -1], 0] = 6.0
    points[20, 1] = np.nan
    expected[[0, 7, 8, 20, -1]] = np.nan
    assert_allclose(engine.compute_log_density(data, points)[0], expected, rtol=1e-13)
    assert engine.compute_log_density(data, np.empty((0, 3)))[0].shape == (0,)
