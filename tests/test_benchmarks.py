"""The benchmark runner resumes and stores results, and docs/benchmarks.md matches the data file."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from statsmodels.miscmodels.ordinal_model import OrderedModel

from benchmarks import __main__ as cli
from benchmarks.coverage_report import list_violations
from benchmarks.report import BLOCK_PATTERN, DOCUMENT_PATH, render_document, render_section
from benchmarks.store import RESULTS_PATH, load_records, save_record
from benchmarks.suite import Case, Suite
from benchmarks.suites import SUITES, coverage
from benchmarks.suites.coverage_designs import FAMILIES, Design


class ToyBenchmark:
    """A suite of three cases that logs its calls. `side_effects` maps a case name to a function that it calls."""

    def __init__(self, directory):
        self.source_path, self.results_path = directory / "toy.py", directory / "results.json"
        self.source_path.write_text("version = 1")
        self.calls, self.side_effects = [], {}
        cases = {name: Case(partial(self.measure, name), 10 if name == "c" else None) for name in "abc"}
        self.suites = {"toy": Suite("toy", cases, (self.source_path,))}

    def measure(self, name, *arguments):
        self.side_effects.get(name, lambda: None)()
        self.calls.append(name)
        return {f"call {len(self.calls)}": list(arguments)}

    def run(self, *arguments, exit_code=0):
        """Return the names of the cases that were measured."""
        call_count = len(self.calls)
        assert cli.main(["run", "toy", *arguments, "--results", str(self.results_path)], self.suites) == exit_code
        return "".join(self.calls[call_count:])

    def load_results(self):
        return {name: record["result"] for name, record in load_records(self.results_path)["toy"].items()}


@pytest.fixture
def toy(tmp_path):
    return ToyBenchmark(tmp_path)


def raise_error(error):
    raise error


def test_document_matches_the_data_file():
    text, records = DOCUMENT_PATH.read_text(encoding="utf-8"), load_records(RESULTS_PATH)
    assert text == render_document(text, records), "Run `python -m benchmarks report`"
    assert sorted(match["suite"] for match in BLOCK_PATTERN.finditer(text)) == sorted(SUITES)
    assert all(set(stored) <= set(SUITES[name].cases) for name, stored in records.items())


def test_section_derives_its_figures_and_names_commits_and_missing_cases():
    template = load_records(RESULTS_PATH)["speed"]["poisson-80x4"]
    stored = {
        name: template | {"commit": commit, "result": template["result"] | {"speed_ratio": ratio}}
        for name, commit, ratio in (("poisson-80x4", "aaaaaaa", 4), ("gamma-80x4", "bbbbbbb", 25))
    }
    section = render_section("speed", stored)
    assert "geometric mean is 10.0 times faster and the least is 4.0" in section
    assert "| `aaaaaaa` |" in section and "| `bbbbbbb` |" in section
    assert "no stored result yet: `bernoulli-80x4`" in section and "`gamma-80x4`" not in section


def test_one_case_runs_alone_and_current_cases_are_skipped(toy):
    assert toy.run("b") == "b"
    assert toy.run() == "ac"
    assert toy.run() == ""
    assert toy.run("b", "--force") == "b"
    assert toy.load_results() == {"a": {"call 2": []}, "b": {"call 4": []}, "c": {"call 3": [10, -1]}}


def test_source_change_outdates_results(toy, capsys):
    toy.run("[ab]")
    toy.source_path.write_text("version = 2")
    assert toy.run("a") == "a"
    capsys.readouterr()
    cli.main(["list", "--results", str(toy.results_path)], toy.suites)
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == ["current", "outdated", "missing"]


def test_source_change_during_a_case_outdates_its_result(toy):
    toy.side_effects["a"] = partial(toy.source_path.write_text, "version = 2")
    toy.run("a")
    toy.source_path.write_text("version = 1")
    assert toy.run("a") == "a"


def test_interrupted_run_resumes(toy):
    toy.side_effects["b"] = partial(raise_error, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        toy.run()
    toy.side_effects.clear()
    assert toy.run() == "bc"


def test_error_keeps_the_previous_record_and_later_cases_run(toy):
    toy.run("a")
    toy.side_effects["a"] = partial(raise_error, RuntimeError("peer failed"))
    assert toy.run("--force", exit_code=1) == "bc"
    assert toy.load_results()["a"] == {"call 1": []}


def test_trial_run_does_not_count_as_a_full_run(toy, monkeypatch):
    monkeypatch.setattr(cli, "RESULTS_PATH", toy.results_path)
    cli.main(["run", "toy", "c", "--data-sets", "2"], toy.suites)
    assert toy.calls == ["c"] and not toy.results_path.exists()
    toy.run("c", "--data-sets", "2", "--jobs", "3")
    assert toy.load_results() == {"c": {"call 2": [2, 3]}}
    assert toy.run("c") == "c"


def test_unknown_case_is_rejected(toy, capsys):
    with pytest.raises(SystemExit):
        toy.run("a", "z")
    assert "No case of toy matches 'z'" in capsys.readouterr().err and not toy.calls


def test_concurrent_writers_keep_all_records(tmp_path):
    path, names = tmp_path / "results.json", [str(index) for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: save_record(path, "toy", name, {"result": name}), names))
    assert json.loads(path.read_text()) == {"toy": {name: {"result": name} for name in names}}


def build_cell(below, above, missing=0, is_discrete=False):
    counts = {"covered": 400 - below - above - missing, "below": below, "above": above, "missing": missing}
    return {"kind": "mean", "variant": "", "is_discrete": is_discrete, "data_set_count": 400, "unbounded": 0} | counts


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (build_cell(10, 10), []),
        (build_cell(10, 30), []),  # 90% and 7.5% are within noise of the limits
        (build_cell(30, 30), ["coverage too low"]),
        (build_cell(42, 0), ["too often below"]),
        (build_cell(0, 42), ["too often above"]),
        (build_cell(0, 0), ["coverage too high"]),
        (build_cell(0, 0, is_discrete=True), []),
        (build_cell(10, 10, missing=40), ["coverage too low"]),
    ],
)
def test_coverage_criterion(cell, expected):
    assert list_violations(cell) == expected


def test_coverage_section_shows_the_worst_cell():
    stored = {
        name: {"commit": "aaaaaaa", "data_set_count": 400, "result": {"cells": [cell], "failed_fit_count": 0}}
        for name, cell in (("normal-2levels-5rows", build_cell(10, 10)), ("gamma-30levels-5rows", build_cell(80, 0)))
    }
    section = render_section("coverage", stored)
    assert "| mean | 1 of 2 | `gamma-30levels-5rows` | 400 | 80.0% | 20.0% | 0.0% | 0 | 0 | FAIL" in section
    assert "no stored result yet: `normal-2levels-20rows`" in section


def test_interval_classification():
    bounds = [(0, 1), (0.4, 1), (0, 0.2), (0.1 + 0.2, np.inf), (np.nan, 1), (1, 0)]
    outcomes = [coverage.classify_interval(*pair, true_value=0.3) for pair in bounds]
    assert outcomes == ["covered", "below", "above", "covered", "missing", "missing"]


def test_failed_fits_count_as_missing_intervals(monkeypatch):
    monkeypatch.setattr(coverage.pmm, "Model", lambda *_, **__: raise_error(RuntimeError("no fit")))
    result = coverage.measure_coverage(Design("poisson", 2, 5), data_set_count=3, job_count=1)
    assert result["failed_fit_count"] == 3 and result["error_counts"] == {"RuntimeError: no fit": 3}
    assert {(cell["data_set_count"], cell["missing"], cell["covered"]) for cell in result["cells"]} == {(3, 3, 0)}


def test_true_ordinal_parameters_match_statsmodels():
    design = Design("ordinal", 2, 2000)
    data = design.draw_data_set(np.random.default_rng(0))
    fit = OrderedModel(data["y"], data[["g", "x"]], distr="logit").fit(method="bfgs", disp=False)
    estimates = [*fit.params[:2], *fit.model.transform_threshold_params(fit.params)[1:-1]]
    assert estimates == pytest.approx(list(design.get_true_parameters(1).values()), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("family_name", FAMILIES)
def test_true_values_match_a_large_fit(family_name):
    """With many rows an interval is narrow, so a true value of the wrong sign, scale or row is far outside it."""
    design, generator = Design(family_name, 2, 300), np.random.default_rng(0)
    fit = coverage.pmm.Model(design.formula, family=family_name).fit(design.draw_data_set(generator), seed=1)
    for call, intervals in coverage.build_queries(design, 0, generator):
        table = call(fit)
        for interval in intervals:
            lower, upper = interval.read_bounds(table)
            assert abs(interval.true_value - (lower + upper) / 2) <= 1.5 * (upper - lower), interval
