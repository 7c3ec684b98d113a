import threading

import numpy as np
import pandas as pd
import programs
import pytest
from scipy import stats

import pmmstan as pmm
from pmmstan.engines import selection


def test_exponential_means_match_closed_forms():
    # Under the prior rate**a, the posterior mean of 1/rate is sum(y) / (n + a).
    y = np.array([0.4, 1.1, 2.5, 0.2, 3.0, 0.9])
    table = pmm.compare_priors(pmm.Model(family="exponential"), y).set_index("prior")
    exponents = pd.Series({"pmm": 0, "aup": 0, "mm": -1, "jeffreys": -1, "flat": 0})
    assert list(table.index) == list(exponents.index)
    np.testing.assert_allclose(table["mean"], y.sum() / (len(y) + exponents), rtol=1e-6)
    np.testing.assert_allclose(table["plug_in"], y.mean())


def test_improper_posterior_is_reported_in_status():
    table = pmm.compare_priors(pmm.Model(family="poisson"), [0, 0, 0, 0]).set_index("prior")
    assert table.loc["jeffreys", "mean"] == pytest.approx(0.5 / 4, rel=1e-4)
    assert table.loc["pmm"].drop(["row", "status"]).isna().all()
    assert "improper" in table.loc["pmm", "status"]


def test_nonexistent_prior_preserves_newdata_rows():
    model = programs.paper_logistic(law=stats.norm(0, 1))
    new_data = pd.DataFrame({"x": [0.5, 1.0]}, index=["low", "high"])
    table = pmm.compare_priors(model, programs.LOGISTIC_DATA, new_data, priors=["pmm", "jeffreys"])
    assert table["row"].tolist() == ["low", "high"] * 2
    assert table["mean"].isna().tolist() == [True, True, False, False]
    assert "does not exist" in table["status"][0]


def test_sampled_means_match_the_orings_reference_values():
    table = pmm.compare_priors(programs.logistic(), programs.orings(), {"x": [65, 75]}, priors=["pmm", "aup"], seed=1)
    assert (abs(table["mean"] - [0.49155, 0.08318, 0.47181, 0.08665]) < 5 * table["mcse"] + 1e-5).all()


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([1, -2], {}, pmm.DataError, "integers"),
        ([1, 2], {"priors": ["pnm"]}, pmm.ModelError, "'pnm'"),
        ([1, 2], {"priors": []}, pmm.ModelError, "empty"),
        ([1, 2], {"level": 95}, pmm.ModelError, "level=95"),
        ([1, 2], {"seed": -1}, pmm.ModelError, "seed=-1"),
        ([1, 2], {"chians": 2}, pmm.ModelError, "'chians'"),
        ([1, 2], {"stan_file": "edited.stan"}, pmm.ModelError, "one prior"),
    ],
)
def test_invalid_arguments_are_rejected(data, options, error, message):
    with pytest.raises(error, match=message):
        pmm.compare_priors(pmm.Model(family="poisson"), data, **options)


def test_programs_compile_concurrently(monkeypatch):
    barrier, arrival_indices = threading.Barrier(2, timeout=30), []
    monkeypatch.setattr(
        "pmmstan.engines.cmdstan.engine.compile_program", lambda *code: arrival_indices.append(barrier.wait())
    )
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    monkeypatch.setattr(selection, "_COMPILER_BYTES", 1)
    selection.compile_in_parallel(["one", "other", "one"], "cmdstan", {})
    assert sorted(arrival_indices) == [0, 1]
