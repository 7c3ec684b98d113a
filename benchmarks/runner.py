"""Runs the cases of a suite, and skips those whose stored result is current."""

import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks.provenance import compute_source_hash, get_commit
from benchmarks.store import Record, load_records, save_record
from benchmarks.suite import Result, Suite


def get_status(record: Record | None, source_hash: str, data_set_count: int | None) -> str:
    """Return "current" if `record` has this `source_hash` and at least `data_set_count` data sets."""
    if record is None:
        return "missing"
    has_enough_data = (record["data_set_count"] or 0) >= (data_set_count or 0)
    return "current" if record["source_hash"] == source_hash and has_enough_data else "outdated"


def run_cases(
    suite: Suite,
    case_names: list[str],
    results_path: Path | None,
    *,
    force: bool,
    data_set_count: int | None,
    job_count: int,
    format_result: Callable[[Result], str],
) -> list[str]:
    """Print each result, and save it unless `results_path` is None. Return the names of the cases that raised."""
    source_hash, commit, failed_names = compute_source_hash(suite), get_commit(suite), []
    for name in case_names:
        case = suite.cases[name]
        requested_count = case.data_set_count and (data_set_count or case.data_set_count)
        # Reloaded for each case, since a concurrent run may have finished it.
        record = load_records(results_path).get(suite.name, {}).get(name) if results_path else None
        if record and not force and get_status(record, source_hash, requested_count) == "current":
            print(f"{suite.name} {name}: skipped, the result from {record['commit']} is current")
        else:
            print(f"{suite.name} {name}: running", flush=True)
            try:
                result = case.measure(requested_count, job_count) if requested_count else case.measure()
            except Exception:
                traceback.print_exc()
                failed_names.append(name)
                continue
            record = Record(commit=commit, source_hash=source_hash, data_set_count=requested_count, result=result)
            # Worker processes import the files again, so after an edit a result may mix two versions.
            if compute_source_hash(suite) != source_hash:
                print(f"{suite.name} {name}: the source changed during the run, so the result is outdated")
                record.update(commit=commit.removesuffix("-dirty") + "-dirty", source_hash=None)
            if results_path:
                save_record(results_path, suite.name, name, record)
        print(format_result(record["result"]), flush=True)
    return failed_names
