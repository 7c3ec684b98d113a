"""The definition of a benchmark suite."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

type Result = dict[str, Any]  # JSON-serialisable


@dataclass(frozen=True)
class Case:
    """The unit that is run and stored. All tools that one ratio compares belong to one case.

    A simulation has a default `data_set_count`, and is called as `measure(data_set_count, job_count)`.
    Any other case is called as `measure()`.
    """

    measure: Callable[..., Result]
    data_set_count: int | None = None


@dataclass(frozen=True)
class Suite:
    """`source_paths` are the files and directories, besides the `pmmstan` package, that determine the results."""

    name: str
    cases: dict[str, Case]
    source_paths: tuple[str | Path, ...]

    def select_cases(self, patterns: list[str]) -> list[str]:
        """Return the case names that match any glob in `patterns`, or all names if `patterns` is empty."""
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in self.cases):
                raise ValueError(f"No case of {self.name} matches {pattern!r}. The cases are: {', '.join(self.cases)}")
        return [name for name in self.cases if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
