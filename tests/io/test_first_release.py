"""Stan files and fits that the first release wrote."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracles import assert_within_mcse

import pmmstan as pmm
from pmmstan.codegen.source import parse_declarations

WRITER = runpy.run_path(str(Path(__file__).parents[1] / "saved" / "write_kinds.py"))
DIRECTORY, KINDS, EDITS = WRITER["FOLDER"], WRITER["KINDS"], WRITER["EDITS"]
# Only CmdStan runs these files unmodified. For the others, `move_jacobian` moves the `jacobian +=` statement.
COMPILED = ["probit", "paper", "weibull"]
CMDSTAN_MARKS = [pytest.mark.slow, pytest.mark.cmdstan]
MARKS = dict.fromkeys(["saturation", "negative_binomial", "lognormal_regression"], pytest.mark.slow)
MARKS |= dict.fromkeys(COMPILED, CMDSTAN_MARKS)
TILTED = ["probit", "average", "saturation", "weibull"]


def read_recorded_predictions(name):
    return pd.DataFrame(json.loads((DIRECTORY / f"{name}.json").read_text())["predictions"])


def move_jacobian(code):
    """Replace `jacobian +=`, which the embedded engine lacks, by the same term in the model block."""
    if (statement := re.search(r"jacobian \+= (.*);", code)) is None:
        return code
    declaration = re.search(r"vector\[\d\] free = .*;|$", code)[0]
    return code.replace(statement[0], "").replace(
        "\nmodel {", f"\nmodel {{ {{{declaration} target += {statement[1]};}}"
    )


def assert_as_recorded(table, name):
    expected = read_recorded_predictions(name)
    # The tilt's functional form has changed since that release, which shifts the mean by a term of order 1/n**2.
    tilt_tolerance = 0.01 * (expected["mean_upper"] - expected["mean_lower"]).to_numpy() * (name in TILTED)
    # The saved fits have only 1,000 draws.
    assert_within_mcse(
        table, expected["mean"], 4 * expected["mcse"].to_numpy() + tilt_tolerance + 1e-9, max_relative_mcse=0.02
    )
    if not (name in TILTED and table["status"].str.startswith("edited").all()):
        np.testing.assert_allclose(table["plug_in"], expected["plug_in"], rtol=1e-6)
    width = (expected["upper"] - expected["lower"]).to_numpy()
    assert (np.abs(table["upper"].to_numpy() - expected["upper"]) <= 0.15 * width).all()


@pytest.mark.parametrize("name", KINDS)
def test_stan_data_contains_every_input_of_a_legacy_stan_file(name):
    model, data, rows = KINDS[name]
    assert set(parse_declarations((DIRECTORY / f"{name}.stan").read_text()).inputs) <= set(model.stan_data(data, rows))


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in KINDS])
def test_legacy_stan_file_reproduces_the_recorded_predictions(name, tmp_path):
    model, data, rows = KINDS[name]
    code = (DIRECTORY / f"{name}.stan").read_text()
    (tmp_path / "old.stan").write_text(code if name in COMPILED else move_jacobian(code))
    assert_as_recorded(model.fit(data, stan_file=tmp_path / "old.stan", seed=2).predict(rows), name)


@pytest.mark.parametrize("name", [pytest.param("gamma", marks=CMDSTAN_MARKS), "poisson"])
def test_edited_legacy_stan_file_reproduces_the_recorded_predictions(name, tmp_path):
    model, data, rows = KINDS[name]
    code = (DIRECTORY / f"{name}.stan").read_text().replace("  // Prior\n", "  // Prior\n" + EDITS[name])
    (tmp_path / "mine.stan").write_text(code if name == "gamma" else move_jacobian(code))
    assert_as_recorded(model.fit(data, stan_file=tmp_path / "mine.stan", seed=2).predict(rows), f"{name}_edited")


def test_weak_prior_edit_of_a_legacy_stan_file_is_detected(tmp_path):
    model, data, rows = KINDS["logistic"]
    code = (DIRECTORY / "logistic.stan").read_text().replace("  // Prior\n", "  beta ~ normal(0, 100);\n")
    (tmp_path / "mine.stan").write_text(code)
    table = model.fit(data, stan_file=tmp_path / "mine.stan", seed=2).predict(rows)
    assert table["status"].str.startswith("edited").all() and np.isfinite(table["upper"]).all()


@pytest.mark.parametrize("name", [*KINDS, "poisson_edited", pytest.param("gamma_edited", marks=CMDSTAN_MARKS)])
def test_legacy_fit_loads_and_reproduces_the_recorded_predictions(name):
    fit = pmm.load(DIRECTORY / f"{name}.nc", trusted=True)
    assert_as_recorded(fit.predict(KINDS[name.removesuffix("_edited")][2]), name)
    expected = json.loads((DIRECTORY / f"{name}.json").read_text())["parameters"]
    assert fit.summary()["mean"].to_dict() == pytest.approx(expected, rel=1e-3)
    assert fit.engine == "cmdstan"
