"""Engine selection, and the engine name that a fit reports."""

import subprocess
import sys

import numpy as np
import pytest
from oracles import assert_same
from programs import LOGISTIC_DATA, POSITIVE, logistic, paper_logistic, rayleigh

import pmmstan as pmm
from pmmstan.engines.cmdstan.engine import CmdStanEngine
from pmmstan.engines.interface import EvaluationError, UnsupportedError
from pmmstan.engines.selection import Runner


@pytest.fixture
def no_toolchain(no_cmdstan, tmp_path, monkeypatch):
    monkeypatch.setenv("PMMSTAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PMMSTAN_NO_INSTALL", "1")
    monkeypatch.setenv("PATH", "")


def test_default_fits_need_no_toolchain(no_toolchain, capfd):
    lomax = pmm.Family("log(a/s) - (a + 1)*log1p(y/s)", params={"a": (2, None), "s": POSITIVE}, support=POSITIVE)
    y = np.random.default_rng(0).pareto(4, 200)
    fits = [logistic().fit(LOGISTIC_DATA), rayleigh().fit(y), pmm.Model(family=lomax).fit(y, seed=1)]
    assert [fit.engine for fit in fits] == ["embedded"] * 3
    assert "CmdStan" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [(paper_logistic(), {}, "integrate_1d"), (logistic(), {"sig_figs": 9}, "'sig_figs'")],
)
def test_reason_for_requiring_cmdstan_is_reported(no_toolchain, capsys, model, options, reason):
    with pytest.raises(pmm.StanError, match="PMMSTAN_NO_INSTALL"):
        model.fit(LOGISTIC_DATA, **options)
    (line,) = capsys.readouterr().err.splitlines()
    assert "CmdStan" in line and reason in line
    with pytest.raises(UnsupportedError, match=f"engine='embedded'.*{reason}"):
        model.fit(LOGISTIC_DATA, engine="embedded", **options)


@pytest.mark.cmdstan
def test_cached_executable_does_not_affect_engine_selection(code, executable):
    assert Runner(code).name == "embedded"
    assert Runner(code, options={"inits": {"sigma": 1}}).name == "cmdstan"


def test_cmdstan_is_selected_without_stanli(code, monkeypatch):
    monkeypatch.setitem(sys.modules, "stanli", None)
    assert Runner(code).name == "cmdstan"


@pytest.mark.cmdstan
def test_engine_name_is_preserved_by_save_and_load(tmp_path):
    sampled, exact = (paper_logistic().fit(LOGISTIC_DATA, seed=1, method=method) for method in ("nuts", "quadrature"))
    assert_same(sampled.predict(), exact.predict())
    for fit, engine in ((sampled, "cmdstan"), (exact, None), (logistic().fit(LOGISTIC_DATA), "embedded")):
        fit.save(tmp_path / "fit.nc")
        assert fit.engine == pmm.load(tmp_path / "fit.nc").engine == engine


def test_timeout_option_does_not_change_predictions():
    without_timeout, with_timeout = (
        logistic().fit(LOGISTIC_DATA, seed=1, **options) for options in ({}, {"timeout": 600})
    )
    assert without_timeout.predict().equals(with_timeout.predict())


def test_child_process_crash_raises_stan_error(code, monkeypatch):
    original_popen = subprocess.Popen
    monkeypatch.setattr(
        subprocess,
        "Popen",
        lambda _, **kwargs: original_popen([sys.executable, "-c", "import os; os.abort()"], **kwargs),
    )
    with pytest.raises(pmm.StanError, match=r"(?s)crashed.*signal"):
        Runner(code, "embedded", "mine.stan").compute_log_density({}, np.zeros((1, 3)))


def test_only_evaluation_error_falls_back_to_quadrature_with_warning(monkeypatch):
    def fit_with_error(error):
        def sample(*arguments):
            raise error

        monkeypatch.setattr(CmdStanEngine, "sample", sample)
        return paper_logistic().fit(LOGISTIC_DATA, engine="cmdstan")

    with pytest.warns(pmm.PmmWarning, match="by quadrature, since it threw"):
        assert fit_with_error(EvaluationError("it threw")).method == "quadrature"
    with pytest.raises(pmm.StanError, match="integrate"):
        fit_with_error(pmm.StanError("killed in integrate_1d"))


def test_sampler_options_are_applied_or_rejected_by_name():
    model, data = logistic(), {"x": np.linspace(-2, 2, 400), "y": np.arange(400) % 3 == 0}
    fixed_step_sizes = model.fit(data, seed=1, adapt_engaged=False, step_size=0.25).to_arviz()["sample_stats"][
        "step_size"
    ]
    assert (fixed_step_sizes == 0.25).all()
    unit_metric_fit, small_metric_fit = (model.fit(data, seed=1, inv_metric=np.full(2, scale)) for scale in (1.0, 0.01))
    mean_step_sizes = [
        float(fit.to_arviz()["sample_stats"]["step_size"].mean()) for fit in (unit_metric_fit, small_metric_fit)
    ]
    assert 5 < mean_step_sizes[1] / mean_step_sizes[0] < 20
    with pytest.raises(pmm.ModelError, match=r"inits gives 'beta'.*samples 'z'"):
        model.fit(data, inits={"beta": [0, 0]})
    with pytest.raises(pmm.ModelError, match="Unknown engine"):
        model.fit(data, engine="stanli")
