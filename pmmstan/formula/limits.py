"""Size limits of the design matrix, which reject a mistaken formula or table before it exhausts memory."""

from pmmstan.errors import DataError

MAX_ROWS = 5_000_000
MAX_COLUMNS = 500
MAX_CELLS = 100_000_000


def validate_size(row_count: int, column_count: int = 1, source: str = "The model") -> None:
    """Raise a `DataError` if a matrix of this shape exceeds a limit. `source` names what needs the columns."""
    if row_count > MAX_ROWS:
        raise DataError(
            f"The data has {row_count:,} rows, and the limit is {MAX_ROWS:,}. "
            "Use a sample, or collapse equal rows and count them in freq_weights."
        )
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"{source} needs at least {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Use fewer terms or levels; an identifier used as a factor has a level for every row."
        )
    if row_count * column_count > MAX_CELLS:
        raise DataError(
            f"{source} needs at least {column_count:,} columns of {row_count:,} rows, and the limit is "
            f"{MAX_CELLS:,} cells. Use fewer terms or rows."
        )
