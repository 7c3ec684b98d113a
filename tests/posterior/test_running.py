"""End-to-end fits in other processes, and fits whose Stan run fails."""

import os
import subprocess
import sys
from pathlib import Path

import joblib
import psutil
import pytest
from programs import LOGISTIC_DATA, POSITIVE, logistic, paper_logistic, risk

import pmmstan as pmm

FIT_SCRIPT = """
import pmmstan.engines.cmdstan.compiler, pmmstan.derive
del pmmstan.derive.derive_row_geometry, pmmstan.derive.derive_parametric_geometry
del pmmstan.engines.cmdstan.compiler._run_stanc
from programs import *
print(logistic().fit(LOGISTIC_DATA, seed=1).predict()["mean"][0])
print(paper_logistic().fit(LOGISTIC_DATA, seed=1).predict()["mean"][0])
"""


def start_python(script, directory):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(directory)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([sys.executable, "-c", script], cwd=directory, env=environment, **pipes)


@pytest.mark.cmdstan
def test_cached_model_skips_derivation_and_compilation_in_new_process(tmp_path):
    fits = logistic().fit(LOGISTIC_DATA, seed=1), paper_logistic().fit(LOGISTIC_DATA, seed=1)
    directory = tmp_path / "mes données"
    directory.mkdir()
    stdout, stderr = start_python(FIT_SCRIPT, directory).communicate()
    assert list(map(float, stdout.split())) == [fit.predict()["mean"][0] for fit in fits], stderr
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("backend", ["threading", "multiprocessing", "loky"])
def test_parallel_results_equal_serial_results(backend):
    """Covers threads, forked and spawned processes, after the parent process has sampled."""
    serial_results = [risk(seed) for seed in range(4)]
    assert joblib.Parallel(2, backend=backend)(joblib.delayed(risk)(seed) for seed in range(4)) == serial_results


def test_divergent_integral_reports_parameter_value_before_sampling(monkeypatch):
    """The mean is infinite for a <= 1, which these data allow, and has no closed form for a > 1."""
    monkeypatch.delattr("pmmstan.posterior.inference.Runner")
    heavy_tailed_family = pmm.Family(
        "log(a) - (a + 1)*log(2 + y + sqrt(y)) + a*log(2) + log(1 + 1/(2*sqrt(y)))",
        params={"a": POSITIVE},
        support=POSITIVE,
    )
    with pytest.raises(pmm.PosteriorError, match=r"integral for \w+ does not converge at a=\d"):
        pmm.Model(family=heavy_tailed_family).fit([0.1, 0.5, 0.2, 3.0, 0.9])


@pytest.mark.slow
@pytest.mark.cmdstan
def test_integration_failure_in_stan_raises_instead_of_truncating_posterior(tmp_path):
    model, path = paper_logistic(), tmp_path / "fails.stan"
    integrand = """
    real pole(real x, real complement, array[] real theta, data array[] real reals, data array[] int ints) {
      return theta[1] < 1.5 ? 1 : 1 / (1 + x);
    }"""
    call = "target += 0 * integrate_1d(pole, 0, theta < 1.5 ? 1 : positive_infinity(), {theta}, {0.0}, {0}, 1e-7);"
    code = model.stan_code.replace("functions {", "functions {" + integrand)
    path.write_text(code.replace("  // Prior\n", call))
    with pytest.raises(pmm.PosteriorError, match=r"(?s)near theta=\d.*integrate"):
        model.fit(LOGISTIC_DATA, stan_file=path, seed=1)
