"""Data in a saved fit: format version 1, Arrow columns, and the file mode."""

import json
import os
import pickle
from decimal import Decimal
from functools import cache
from pathlib import Path

import pandas as pd
import programs
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import pmmstan as pmm

VERSION_1_PATH = Path(__file__).parents[1] / "saved" / "readings.v1.nc"


@cache
def load_version_1_fit():
    return pmm.load(VERSION_1_PATH)


def save_and_load(fit, directory):
    fit.save(directory / "fit.nc")
    return pmm.load(directory / "fit.nc")


@pytest.mark.filterwarnings("error::pmmstan.PmmWarning")
def test_version_1_preserves_its_design_matrix(tmp_path):
    expected = json.loads(VERSION_1_PATH.with_suffix(".json").read_text())
    assert {"region[T.North]", "region[T.North ]"} <= set(expected["parameters"])
    for fit in (
        load_version_1_fit(),
        save_and_load(load_version_1_fit(), tmp_path),
        pickle.loads(pickle.dumps(load_version_1_fit())),
    ):
        assert list(fit.draws) == expected["parameters"]
        table = fit.predict(fit.data)
        assert_allclose(table["plug_in"], expected["predictions"]["plug_in"], rtol=1e-6)
        assert_allclose(table["mean"], expected["predictions"]["mean"], rtol=0.02)


def test_version_1_accepts_other_time_units_and_trailing_whitespace():
    data = load_version_1_fit().data
    new_data = data.assign(wait=data["wait"].dt.as_unit("ns"), day=data["day"].dt.as_unit("s"), kind=data["kind"] + " ")
    assert_frame_equal(load_version_1_fit().predict(new_data), load_version_1_fit().predict(data))


def test_refit_of_version_1_data_uses_current_encoding(tmp_path):
    data = load_version_1_fit().data.query("region != ' '")
    fit = save_and_load(programs.poisson("y ~ region + kind + center(wait)").fit(data, seed=1), tmp_path)
    assert list(fit.draws) == ["Intercept", "region[T.South]", "kind[T.Van]", "kind[T.__other__]", "center(wait)"]


LABELS = ["b", "a"] * 10
COLUMNS = {
    "dictionary": pa.array(LABELS).dictionary_encode(),
    "ordered": pa.array(pd.Categorical(LABELS, ["b", "a"], ordered=True)),
    "decimal": pa.array([Decimal(k) / 4 for k in range(20)], pa.decimal128(6, 2)),
    "string": pa.array(LABELS),
    "large string": pa.array(LABELS, pa.large_string()),
    "double": pa.array([k / 3 for k in range(20)]),
}
ARRAYS = {name: pd.arrays.ArrowExtensionArray(column) for name, column in COLUMNS.items()}
ARRAYS |= {storage: pd.array(LABELS, pd.StringDtype(storage)) for storage in ("python", "pyarrow")}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrow_columns_and_indexes_round_trip(kind, tmp_path):
    data = programs.LOGISTIC_DATA.assign(x=ARRAYS[kind]).set_axis(pd.Index(ARRAYS[kind]))
    fit = programs.logistic().fit(data, seed=1)
    loaded = save_and_load(fit, tmp_path)
    assert_frame_equal(loaded.data, fit.data, check_exact=True, check_index_type=True)
    assert_frame_equal(loaded.predict(data), fit.predict(data), check_exact=True)


@pytest.mark.parametrize("mode", [0o664, 0o666, 0o600, 0o444], ids=oct)
def test_overwriting_a_file_preserves_its_mode(mode, tmp_path):
    path, umask = tmp_path / "fit.nc", os.umask(0o022)
    try:
        load_version_1_fit().save(path)
        assert path.stat().st_mode & 0o777 == 0o644
        path.chmod(mode)
        load_version_1_fit().save(path)
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == mode
