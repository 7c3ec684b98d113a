"""Saving, loading and pickling fits."""

import datetime as dt
import errno
import json
import os
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import programs
import pytest
import xarray as xr
from dateutil.tz import tzoffset
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import pmmstan as pmm
from pmmstan import families
from pmmstan.io.archive import read_archive, write_archive
from pmmstan.io.frames import FrameWriter, read_frame

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
NEW_DATA = pd.DataFrame({"x": [-1.0, 0.4, 2.5]}, index=list("abc"))
Y = programs.PARETO_DATA


@cache
def fit_logistic():
    return programs.logistic().fit(programs.LOGISTIC_DATA, seed=1)


@cache
def fit_rayleigh():
    return programs.rayleigh().fit(Y, method="quadrature", seed=1)


@pytest.fixture
def fit_path(tmp_path):
    return tmp_path / "fit.nc"


def assert_fits_equal(fit, other, newdata=None):
    for intervals in ("calibrated", "posterior"):
        tables = (candidate.predict(newdata, intervals=intervals) for candidate in (fit, other))
        assert_frame_equal(*tables, check_exact=True)
    assert_frame_equal(fit.data, other.data, check_exact=True)
    assert_frame_equal(fit.draws, other.draws, check_exact=True)
    assert (repr(fit), fit.seed, fit.method) == (repr(other), other.seed, other.method)


def assert_round_trip(fit, fit_path, newdata=None, **load_options):
    fit.save(fit_path)
    loaded = pmm.load(fit_path, **load_options)
    assert_fits_equal(fit, loaded, newdata)
    return loaded


def rewrite_archive(fit_path, mutate):
    """Apply `mutate` to the header and arrays at `fit_path`, and update the checksum."""
    header, arrays, _ = read_archive(fit_path)
    mutate(header, arrays)
    write_archive(fit_path, header, arrays)


def run_in_new_process(code, directory):
    """Run `code` in `directory` with an empty cache and no CmdStan installation."""
    environment = os.environ | {"PMMSTAN_CACHE": str(directory / "cache"), "CMDSTAN": str(directory / "no-stan")}
    subprocess.run([sys.executable, "-c", code], cwd=directory, env=environment, check=True)


def test_predictions_are_identical_in_new_process_with_empty_cache(tmp_path):
    fit, user_defined_fit = fit_logistic(), fit_rayleigh()
    fit.save(tmp_path / "fit.nc")
    user_defined_fit.save(tmp_path / "own.nc")
    (tmp_path / "sent").write_bytes(pickle.dumps((NEW_DATA, fit, programs.rayleigh(), Y)))
    code = """
import pickle, sys, pmmstan as pmm
assert not {"arviz", "xarray", "h5netcdf", "h5py"} & set(sys.modules)
rows, fit, model, y = pickle.load(open("sent", "rb"))
tables = pmm.load("fit.nc").predict(rows), pmm.load("own.nc").predict(), fit.predict(rows)
pickle.dump((tables, model.fit(y, method="quadrature", seed=1)), open("returned", "wb"))
"""
    run_in_new_process(code, tmp_path)
    tables, refitted = pickle.loads((tmp_path / "returned").read_bytes())
    for table, expected in zip(
        tables, (fit.predict(NEW_DATA), user_defined_fit.predict(), fit.predict(NEW_DATA)), strict=True
    ):
        assert_frame_equal(table, expected, check_exact=True)
    assert_fits_equal(user_defined_fit, refitted)
    assert not (tmp_path / "cache" / "programs").exists()


def test_loaded_fit_preserves_sampler_metadata_and_can_be_resaved(fit_path):
    fit = fit_logistic()
    loaded = assert_round_trip(assert_round_trip(fit, fit_path, NEW_DATA), fit_path)
    assert loaded.predict(interval_mcse=True).equals(fit.predict(interval_mcse=True))
    assert loaded._result.flags == fit._result.flags
    for group in ("sample_stats", "posterior_predictive"):
        assert loaded.to_arviz()[group].equals(fit.to_arviz()[group])
    assert loaded.to_arviz()["sample_stats"]["diverging"].dtype == bool


def test_weights_dropped_rows_and_dispersion_round_trip(fit_path):
    frame = pd.DataFrame(
        {
            "y": [*Y, 2.0, 3.0],
            "x": [*range(10), np.nan, 4],
            "n": [1, 2, 3] * 3 + [1, 1, 0],
            "v": [1.0, 2.5] * 6,
        }
    )
    with pytest.warns(pmm.PmmWarning, match="Dropped 1"):
        fit = programs.gamma("y ~ scale(x)").fit(frame, seed=1, freq_weights="n", var_weights="v")
    assert_round_trip(fit, fit_path, NEW_DATA)


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ . - z", "y ~ x + z - z", "y ~ C(x > 1)"])
def test_formulas_that_omit_columns_round_trip(formula, fit_path):
    frame = programs.LOGISTIC_DATA.assign(z=np.cos(np.arange(20)))
    assert_round_trip(programs.logistic(formula).fit(frame, seed=1), fit_path, frame.head(3))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lambda: pmm.Model(family=families.Pareto(scale=1)), pd.Series(Y, name="loss (£)")),
        (lambda: pmm.Model(family="exponential", target=pmm.targets.quantile(0.9), prior="aup"), Y),
        (lambda: pmm.Model(family="bernoulli", target="logit(p)"), ["no", "yes", "yes", "no", "yes"]),
        (
            lambda: pmm.Model(family=families.Poisson().reparameterize(rate="exp(a)", params={"a": (None, None)})),
            [3, 0, 2, 5],
        ),
        (
            lambda: programs.paper_logistic("jeffreys", law=stats.truncnorm(-3, np.inf, 1)),
            programs.LOGISTIC_DATA,
        ),
    ],
    ids=["fixed", "quantile", "expression", "reparameterized", "distribution"],
)
def test_each_model_component_round_trips(model, data, fit_path):
    fit = model().fit(data, method="quadrature")
    assert assert_round_trip(fit, fit_path).spec.structure == fit.spec.structure


def test_family_with_covariates_round_trips(fit_path):
    fit = programs.michaelis_menten().fit(programs.puromycin(), seed=1)
    assert_round_trip(fit, fit_path, {"conc": [0.1, 0.5]})


DAYS = pd.date_range("2024-03-30", periods=3)
VALUES = {
    "float": [0.1, -0.0, np.inf],
    "float32": np.array([0.1, 2, np.nan], "float32"),
    "uint64": np.array([0, 1, 2**64 - 1], "uint64"),
    "bool": [True, False, True],
    "Int64": pd.array([2**62 + 1, None, 3], "Int64"),
    "Float32": pd.array([0.1, None, 3], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "text": ["", "âge\n\x00/", "nan"],
    "string": pd.array(["a", None, "<NA>"], "string"),
    "object text": pd.Index(["b", "a", "b"], dtype=object),
    "mixed": pd.Index([1, "1", None], dtype=object),
    "numbers": pd.Index([Decimal("0.10"), Fraction(1, 3), np.nan], dtype=object),
    "keys": pd.Index([uuid.UUID(int=5), b"\xff", (1, ("a", 2.5))], dtype=object, tupleize_cols=False),
    "dates": pd.Index([dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3), dt.time(4, 5)], dtype=object),
    "ordered": pd.Categorical(["low", None, "high"], ["low", "unused", "high"], ordered=True),
    "numbered levels": pd.Categorical([3, 1, 3], [3, 1]),
    "bands": pd.cut([1, 5, 9], [0, 2.5, 10]),
    "daily": DAYS,
    "seconds": pd.DatetimeIndex(["1500-01-01", None, "2024-01-01"], dtype="datetime64[s]"),
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5, minutes=30))),
    "spans": pd.to_timedelta([1, None, 3], unit="ns"),
    "months": pd.period_range("2020-01", periods=3, freq="M"),
}
INDEXES = {
    **{name: pd.Index(values, name=name, tupleize_cols=False) for name, values in VALUES.items()},
    "range": pd.RangeIndex(10, 4, -2, name=0),
    "levels": pd.MultiIndex.from_arrays([["a", "a", None], DAYS, VALUES["ordered"]], names=["k", None, ("t", 1)]),
}
COLUMNS = VALUES | {"float16": np.array([0.1, 2, 3], "float16"), "sparse": pd.arrays.SparseArray([0, 0, 1])}


def round_trip_frame(frame, fit_path):
    arrays = {}
    write_archive(fit_path, FrameWriter(arrays).encode_frame(frame), arrays)
    return read_frame(*read_archive(fit_path)[:2])


def test_column_names_dtypes_and_values_round_trip(fit_path):
    frame = pd.DataFrame(
        {f'{name}/ "*/\n': pd.Series(values, dtype=getattr(values, "dtype", None)) for name, values in COLUMNS.items()}
    ).rename_axis(columns="measure")
    loaded = round_trip_frame(frame, fit_path)
    assert_frame_equal(loaded, frame, check_exact=True)
    assert [list(map(repr, column)) for _, column in loaded.items()] == [
        list(map(repr, column)) for _, column in frame.items()
    ]


@pytest.mark.parametrize("name", INDEXES)
def test_index_round_trips_exactly(name, fit_path):
    frame = pd.DataFrame({"y": [1.0, 2.0, 3.0]}, index=INDEXES[name])
    assert_frame_equal(round_trip_frame(frame, fit_path), frame, check_exact=True, check_index_type=True)


def test_special_column_names_and_duplicate_index_round_trip(fit_path):
    base = programs.LOGISTIC_DATA
    frame = pd.DataFrame(
        {
            "a/b": np.where(base["y"], "yes", "no"),
            "dose (mg)": base["x"].astype("Float64"),
            "âge": pd.Categorical(["old", "young"] * 10, ["young", "unused", "old"], ordered=True),
        }
    ).set_axis(DAYS.repeat([10, 5, 5]))
    assert_round_trip(programs.logistic("`a/b` ~ `dose (mg)` + âge").fit(frame, seed=1), fit_path)


@pytest.mark.parametrize(
    "index",
    [[frozenset([k]) for k in range(10)], pd.date_range("2020", periods=10, tz=tzoffset("mine", 3600))],
)
def test_unserializable_index_is_rejected(index, fit_path):
    fit = programs.rayleigh().fit(pd.Series(Y, index=index), method="quadrature")
    with pytest.raises(pmm.StorageError, match=r"index cannot be saved.*reset_index"):
        fit.save(fit_path)
    assert not list(fit_path.parent.iterdir())


def test_edited_program_requires_trusted_flag(fit_path, tmp_path):
    (source := tmp_path / "edited.stan").write_text(programs.edited_logistic_code())
    fit = programs.logistic().fit(programs.LOGISTIC_DATA, seed=1, stan_file=source, extra_data={"prior_sd": 0.2})
    source.unlink()
    assert_round_trip(fit, fit_path, NEW_DATA, trusted=True)
    with pytest.raises(pmm.StorageError, match=r"edited Stan program.*trusted=True"):
        pmm.load(fit_path)
    with pytest.raises(pmm.StorageError, match="trusted='no' must be True or False"):
        pmm.load(fit_path, trusted="no")

    def rescale_coordinates(header, arrays):
        arrays["edit/coordinates/spread"] *= 2
        arrays["posterior/variables/z"] /= 2

    rewrite_archive(fit_path, rescale_coordinates)
    assert_allclose(
        pmm.load(fit_path, trusted=True).predict(NEW_DATA)["mean"], fit.predict(NEW_DATA)["mean"], rtol=1e-9
    )


def test_formula_with_arbitrary_calls_requires_trusted_flag(fit_path):
    fit = programs.logistic("y ~ I(x.clip(0, 2))").fit(programs.LOGISTIC_DATA, seed=1)
    assert_round_trip(fit, fit_path, NEW_DATA, trusted=True)
    with pytest.raises(pmm.StorageError, match=r"x\.clip\(0, 2\).*trusted=True"):
        pmm.load(fit_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"formula": "y ~ I(np.savetxt('ran', x) or x)"}, "trusted=True"),
        ({"formula": "y ~ x + offset(np.savetxt('ran', x) or x)"}, "trusted=True"),
        ({"formula": "I(np.savetxt('ran', x) or y) ~ x"}, "trusted=True"),
        ({"laws": {"x": {"kind": "describe", "a": [1, 2]}}}, "not one of the distributions"),
        (
            {
                "family": [
                    {
                        "declare": {
                            "log_density": "open('ran', 'w')",
                            "params": {"s": [0, 1]},
                            "support": [0, 1],
                        }
                    }
                ]
            },
            "cannot be rebuilt",
        ),
    ],
    ids=["term", "offset", "response", "distribution", "family"],
)
def test_load_executes_no_code_from_file(overrides, message, fit_path, monkeypatch):
    monkeypatch.chdir(fit_path.parent)
    fit_logistic().save(fit_path)
    rewrite_archive(fit_path, lambda header, _: header["model"].update(overrides))
    with pytest.raises(pmm.StorageError, match=message):
        pmm.load(fit_path)
    assert list(fit_path.parent.iterdir()) == [fit_path]


def test_constant_shift_of_log_determinant_preserves_predictions(fit_path):
    fit = programs.logistic(prior="aup").fit(programs.LOGISTIC_DATA, seed=1)
    assert_round_trip(fit, fit_path, NEW_DATA)

    def shift_log_determinant(header, arrays):
        arrays["posterior/log_determinant"] += 50

    rewrite_archive(fit_path, shift_log_determinant)
    assert_allclose(pmm.load(fit_path).predict(NEW_DATA)["mean"], fit.predict(NEW_DATA)["mean"], rtol=1e-9)


def test_invalid_paths_and_other_file_formats_are_rejected(fit_path):
    for path, message in [
        (fit_path, "Cannot read.*No such file"),
        (fit_path.parent, "Cannot read"),
        (None, "not a path"),
    ]:
        with pytest.raises(pmm.StorageError, match=message):
            pmm.load(path)
    writers = [
        lambda: fit_path.write_text("x,y\n1,2\n"),
        lambda: fit_path.write_bytes(pickle.dumps(fit_rayleigh())),
        lambda: xr.Dataset({"y": ("row", Y)}).to_netcdf(fit_path, engine="h5netcdf"),
    ]
    for write in writers:
        write()
        with pytest.raises(pmm.StorageError, match=r"fit\.nc' is not a saved pmmstan fit"):
            pmm.load(fit_path)


def test_truncated_and_corrupt_files_are_rejected(fit_path):
    fit_rayleigh().save(fit_path)
    content = fit_path.read_bytes()
    for byte_count in (0, 5, 100, len(content) // 2, len(content) - 1):
        fit_path.write_bytes(content[:byte_count])
        with pytest.raises(pmm.StorageError, match=r"fit\.nc' is truncated or damaged"):
            pmm.load(fit_path)
    assert content.count(Y.tobytes()) == 1
    fit_path.write_bytes(content.replace(Y.tobytes(), (Y + 1).tobytes()))
    with pytest.raises(pmm.StorageError, match="checksum does not match"):
        pmm.load(fit_path)


def test_corrupt_hdf5_global_heap_is_not_read(fit_path):
    fit_rayleigh().save(fit_path)
    content = bytearray(fit_path.read_bytes())
    heap_offset = content.index(b"GCOL")  # the global heap contains only the dimension lists
    content[heap_offset + 16 : heap_offset + 200] = bytes(184)
    fit_path.write_bytes(content)
    assert_fits_equal(fit_rayleigh(), pmm.load(fit_path))


def test_newer_format_version_error_suggests_upgrade(fit_path):
    fit_rayleigh().save(fit_path)
    with h5py.File(fit_path, "r+") as root:
        root.attrs["format_version"] = 5
        del root["header"]
    with pytest.raises(pmm.StorageError, match=r"format version 5, which is newer.*Upgrade"):
        pmm.load(fit_path)


def test_mismatched_parameter_names_are_rejected(fit_path):
    fit_logistic().save(fit_path)
    rewrite_archive(fit_path, lambda header, _: header["parameters"].reverse())
    with pytest.raises(pmm.StorageError, match=r"'x', 'Intercept', but .* 'Intercept', 'x'"):
        pmm.load(fit_path)


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), pmm.StorageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_failed_save_preserves_old_file_and_leaves_no_temporary_file(failure, expected_error, fit_path, monkeypatch):
    fit = fit_logistic()
    fit_rayleigh().save(fit_path)
    original_content, write_bytes = fit_path.read_bytes(), Path.write_bytes

    def write_half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(expected_error):
        fit.save(fit_path)
    assert fit_path.read_bytes() == original_content
    assert list(fit_path.parent.iterdir()) == [fit_path]


def test_save_creates_directories_follows_symlinks_and_rejects_invalid_paths(tmp_path):
    target_path, symlink_path = tmp_path / "new folder" / "modèle", tmp_path / "latest.nc"
    fit_rayleigh().save(str(target_path))
    target_path.chmod(0o600)
    symlink_path.symlink_to(target_path)
    fit_logistic().save(symlink_path)
    assert symlink_path.is_symlink() and target_path.stat().st_mode & 0o777 == 0o600
    assert list(pmm.load(target_path).draws) == ["Intercept", "x"]
    with pytest.raises(pmm.StorageError, match="is a directory"):
        fit_rayleigh().save(tmp_path)
    with pytest.raises(pmm.StorageError, match="Cannot write"):
        fit_rayleigh().save(target_path / "inside.nc")


def test_other_netcdf_readers_open_the_file(fit_path):
    fit_logistic().save(fit_path)
    with xr.open_datatree(fit_path, engine="h5netcdf") as tree:
        assert (tree.attrs["format"], tree.attrs["format_version"]) == ("pmmstan fit", 4)
        assert_allclose(tree["posterior/parameters"], fit_logistic()._result.posterior.draws.parameters)


@pytest.mark.parametrize("name", ["regression", "own_family", "averaged_law", "edited"])
def test_format_version_1_loads(name):
    expected = json.loads((SAVED_DIRECTORY / f"{name}.v1.json").read_text())
    fit = pmm.load(SAVED_DIRECTORY / f"{name}.v1.nc", trusted=name == "edited")
    summary = fit.summary()
    assert list(summary.index) == list(expected["parameters"])
    # A change of estimator may shift a mean by a small fraction of the posterior standard deviation.
    assert_allclose((summary["mean"] - pd.Series(expected["parameters"])) / summary["sd"], 0, atol=0.02)
    # Predicting new rows with an edited program requires compiling the saved source.
    if name != "edited":
        table = fit.predict(expected["newdata"])
        saved_predictions = pd.DataFrame(expected["predictions"])
        assert_allclose(table["plug_in"], saved_predictions["plug_in"], rtol=1e-6)
        assert_allclose(table["mean"], saved_predictions["mean"], rtol=1e-3)
        # The saved endpoints are empirical quantiles of 800 draws, with an error of about 2% of the interval width.
        for column in ("mean_lower", "mean_upper"):
            assert_allclose(
                (table[column] - saved_predictions[column])
                / (saved_predictions["mean_upper"] - saved_predictions["mean_lower"]),
                0,
                atol=0.08,
            )


@pytest.mark.slow
@pytest.mark.cmdstan
def test_an_edited_program_of_format_version_1_still_predicts():
    expected = json.loads((SAVED_DIRECTORY / "edited.v1.json").read_text())
    table = pmm.load(SAVED_DIRECTORY / "edited.v1.nc", trusted=True).predict(expected["newdata"])
    assert_allclose(table["mean"], expected["predictions"]["mean"], rtol=1e-3)


def test_format_version_1_preserves_data():
    data = pmm.load(SAVED_DIRECTORY / "regression.v1.nc").data
    assert data.index[-1] == ("b", pd.Timestamp("2024-01-20", tz="Europe/Paris"))
    assert list(data["zone"].cat.categories) == ["south", "north", "east"]
    assert list(map(str, data.dtypes)) == ["float64", "category", "Int64", "int64", "int64"]
