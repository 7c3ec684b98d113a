"""The criterion that a cell of the coverage suite must meet, and that suite's tables."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from scipy import stats

from benchmarks.markdown import Row, format_table, format_table_with_commits, join_words
from benchmarks.store import Record
from benchmarks.suite import Result

MIN_COVERAGE, MAX_COVERAGE, MAX_TAIL_RATE = 0.91, 0.99, 0.07
# One-sided: a cell fails if the rate's 95% Clopper-Pearson interval is entirely beyond the limit.
SIGNIFICANCE_LEVEL = 0.025
CELL_HEADER = ["Data sets", "Coverage", "Below", "Above", "Missing", "Unbounded", "Verdict"]

type CellCounts = dict[str, Any]


def compute_p_values(cell: CellCounts) -> dict[str, float]:
    """Test each limit with an exact binomial test. A missing interval counts as not covering."""
    interval_count = cell["data_set_count"] - cell["missing"]
    p_values = {
        "coverage too low": stats.binom.cdf(cell["covered"], cell["data_set_count"], MIN_COVERAGE),
        "too often below": stats.binom.sf(cell["below"] - 1, interval_count, MAX_TAIL_RATE),
        "too often above": stats.binom.sf(cell["above"] - 1, interval_count, MAX_TAIL_RATE),
    }
    if not cell["is_discrete"]:
        p_values["coverage too high"] = stats.binom.sf(cell["covered"] - 1, interval_count, MAX_COVERAGE)
    return p_values


def list_violations(cell: CellCounts) -> list[str]:
    return [name for name, p_value in compute_p_values(cell).items() if p_value < SIGNIFICANCE_LEVEL]


def format_cell(cell: CellCounts) -> Row:
    violations = list_violations(cell)
    return [
        f"{cell['data_set_count']:,}",
        *(f"{cell[key] / cell['data_set_count']:.1%}" for key in ("covered", "below", "above")),
        *(str(cell[key]) for key in ("missing", "unbounded")),
        f"FAIL: {', '.join(violations)}" if violations else "pass",
    ]


def format_design(result: Result) -> str:
    """Format every cell of one design, for the output of a run."""
    cells = result["cells"]
    rows = ([cell["kind"], cell["variant"], *format_cell(cell)] for cell in cells)
    return "\n".join(
        [
            format_table(["Interval", "Variant", *CELL_HEADER], rows, align=True),
            *(f"Error in {count} data sets: {message}" for message, count in result["error_counts"].items()),
            f"Rows: {result['row_count']}. Failed fits: {result['failed_fit_count']}. "
            f"Failing cells: {sum(bool(list_violations(cell)) for cell in cells)} of {len(cells)}. "
            f"CPU seconds for each data set: {result['cpu_seconds_per_data_set']}.\n",
        ]
    )


def render_coverage(records: dict[str, Record]) -> Iterator[str]:
    """Yield the worst cell of each kind, which is the one with the smallest p-value."""
    cells = [cell | {"design": name} for name, record in records.items() for cell in record["result"]["cells"]]
    cells_by_kind = defaultdict(list)
    for cell in cells:
        cells_by_kind[cell["kind"]].append(cell)
    rows = []
    for kind, group in cells_by_kind.items():
        worst = min(group, key=lambda cell: min(compute_p_values(cell).values()))
        failing = f"{sum(bool(list_violations(cell)) for cell in group)} of {len(group)}"
        label = ", ".join(filter(None, [f"`{worst['design']}`", worst["variant"]]))
        rows.append(([kind, failing, label, *format_cell(worst)], records[worst["design"]]["commit"]))
    yield format_table_with_commits(["Interval", "Failing cells", "Worst cell", *CELL_HEADER], rows)
    commits = join_words(f"`{commit}`" for commit in sorted({record["commit"] for record in records.values()}))
    failures = [
        f"{count} of {record['data_set_count']:,} in `{name}`"
        for name, record in records.items()
        if (count := record["result"]["failed_fit_count"])
    ]
    yield (
        f"In all, {sum(bool(list_violations(cell)) for cell in cells)} of {len(cells)} cells fail, "
        f"in {len(records)} designs from {commits}. "
        f"Missing intervals: {sum(cell['missing'] for cell in cells):,} of "
        f"{sum(cell['data_set_count'] for cell in cells):,}. "
        + (f"Failed fits: {join_words(failures)}." if failures else "No fit failed.")
    )
