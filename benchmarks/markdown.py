"""Markdown tables."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.store import Record

type Row = Sequence[str]


def format_table(header: Row, rows: Iterable[Row], *, align: bool = False) -> str:
    lines = [header, ["---"] * len(header), *rows]
    if align:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines = [list(map(str.ljust, line, widths, strict=True)) for line in lines]
    return "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)


def format_table_with_commits(header: Row, rows: list[tuple[Row, str]]) -> str:
    """Each row is paired with its commit. One shared commit becomes a caption, and several become a column."""
    commits = {commit for _, commit in rows}
    if len(commits) > 1:
        return format_table([*header, "Commit"], ([*row, f"`{commit}`"] for row, commit in rows))
    return f"{format_table(header, (row for row, _ in rows))}\n\nMeasured at `{commits.pop()}`." if rows else ""


def format_records(header: Row, records: dict[str, Record], build_rows: Callable[[Record], Iterable[Row]]) -> str:
    rows = [(row, record["commit"]) for record in records.values() for row in build_rows(record)]
    return format_table_with_commits(header, rows)


def join_words(words: Iterable[str]) -> str:
    *initial, last = words
    return f"{', '.join(initial)} and {last}" if initial else last
