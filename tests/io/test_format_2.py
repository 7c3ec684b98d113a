"""Fits and Stan files that release 0.2.0 wrote."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import assert_within_mcse

import pmmstan as pmm
from pmmstan.codegen.source import parse_declarations

WRITER = runpy.run_path(str(Path(__file__).parents[1] / "saved" / "write_format_2.py"))
DIRECTORY, KINDS = WRITER["DIRECTORY"], WRITER["KINDS"]
# The program for text with non-detects depends on the data, so `write_stan` wrote the uncensored model's program.
WITH_FILES = [name for name in KINDS if name != "non_detects"]
EDITED = [name for name, kind in KINDS.items() if kind.edit]
TRUNCATED = ["truncated", "truncated_sample", "late_entry", "truncated_edited"]
# The "covariate_distribution" program has an integral inside an ODE.
MARKS = {"covariate_distribution": [pytest.mark.slow, pytest.mark.cmdstan]}
MARKS |= dict.fromkeys(
    ["truncated", "truncated_sample", "characteristics", "separated", "late_entry"], pytest.mark.slow
)


def read_record(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def assert_means_as_recorded(table, name, is_sampled_again=False):
    expected = pd.DataFrame(read_record(name)["predictions"])
    # Truncation has a new prior, which shifts a mean by a term of order 1/n**2.
    width = (table["mean_upper"] - table["mean_lower"]).to_numpy()
    shift = 0.01 * width if is_sampled_again and name in TRUNCATED else 0.0
    assert_within_mcse(table, expected["mean"], 4 * expected["mcse"].to_numpy() + shift + 1e-9)


@pytest.mark.parametrize("name", [*KINDS, *(f"{name}_edited" for name in EDITED)])
def test_saved_fit_loads_with_its_metadata_draws_and_predictions(name):
    kind, record = KINDS[name.removesuffix("_edited")], read_record(name)
    fit = pmm.load(DIRECTORY / f"{name}.nc", trusted=True)
    assert (fit.method, fit.engine, fit.seed, len(fit.data)) == (record["method"], record["engine"], 1, len(kind.data))
    assert fit.draws.mean().to_dict() == pytest.approx(record["draw_means"], rel=1e-9)
    assert set(record["draw_means"]) <= set(fit.summary().index)
    table = fit.predict(kind.rows)
    assert_means_as_recorded(table, name)
    assert_allclose(table["plug_in"], record["predictions"]["plug_in"], rtol=1e-6)


@pytest.mark.parametrize("name", WITH_FILES)
def test_stan_data_contains_every_input_of_a_stan_file(name):
    kind = KINDS[name]
    inputs = parse_declarations((DIRECTORY / f"{name}.stan").read_text()).inputs
    assert set(inputs) <= set(kind.model.stan_data(kind.data, kind.rows, **kind.weights))


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in WITH_FILES])
def test_a_stan_file_gives_the_recorded_means(name):
    kind = KINDS[name]
    fit = kind.model.fit(kind.data, stan_file=DIRECTORY / f"{name}.stan", seed=2, **kind.weights)
    assert_means_as_recorded(fit.predict(kind.rows), name, is_sampled_again=True)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in EDITED])
def test_an_edited_stan_file_gives_the_recorded_means(name, tmp_path):
    kind, path = KINDS[name], tmp_path / "edited.stan"
    path.write_text((DIRECTORY / f"{name}.stan").read_text().replace("  // Prior\n", kind.edit))
    assert_means_as_recorded(
        kind.model.fit(kind.data, stan_file=path, seed=2).predict(kind.rows), f"{name}_edited", True
    )


def test_an_unedited_file_for_truncated_data_gets_the_current_prior():
    kind = KINDS["late_entry"]
    from_file, generated = (
        kind.model.fit(kind.data, stan_file=path, seed=2).predict(kind.rows)
        for path in (DIRECTORY / "late_entry.stan", None)
    )
    pd.testing.assert_frame_equal(from_file, generated)


def test_truncated_fit_preserves_its_prior_when_saved_again(tmp_path):
    fit, rows = pmm.load(DIRECTORY / "truncated.nc"), KINDS["truncated"].rows
    fit.save(tmp_path / "again.nc")
    pd.testing.assert_frame_equal(pmm.load(tmp_path / "again.nc").predict(rows), fit.predict(rows))
    assert fit.spec.truncation_prior.power == 8 and "-3 * log1p" in pmm.Model.from_spec(fit.spec).stan_code
