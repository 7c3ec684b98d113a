"""The data file: the latest record of each case, by suite name and case name."""

import json
from pathlib import Path
from typing import NotRequired, TypedDict

from filelock import FileLock

from benchmarks.suite import ROOT, Result

RESULTS_PATH = ROOT / "benchmarks" / "results.json"


class Record(TypedDict):
    commit: str
    source_hash: str | None  # None if unknown, so the record is never current
    data_set_count: int | None
    result: Result
    note: NotRequired[str]


def load_records(path: Path) -> dict[str, dict[str, Record]]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def save_record(path: Path, suite_name: str, case_name: str, record: Record) -> None:
    """Replace one record. The lock serialises concurrent writers, and the rename is atomic for readers."""
    with FileLock(f"{path}.lock"):
        records = load_records(path)
        records.setdefault(suite_name, {})[case_name] = record
        temporary_path = Path(f"{path}.tmp")
        temporary_path.write_text(json.dumps(records, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        temporary_path.replace(path)
