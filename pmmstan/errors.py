"""The exceptions and warnings that pmmstan raises."""

from collections.abc import Iterable


class PmmError(Exception):
    """Base class of pmmstan's exceptions."""


class ModelError(PmmError, ValueError):
    """The model specification is invalid, the model is not regular, or the requested prior does not exist for it."""


class DataError(PmmError, ValueError):
    """The data is ambiguous, malformed or incompatible with the model."""


class PosteriorError(PmmError):
    """The posterior is improper, or its prior cannot be evaluated where it has mass."""


class StanError(PmmError, RuntimeError):
    """Stan could not be installed, or could not compile or run a program."""


class StorageError(PmmError):
    """A file could not be written or read safely."""


class PmmWarning(UserWarning):
    """Base class of pmmstan's warnings."""


def format_names(items: Iterable[object], max_count: int = 30) -> str:
    """Return the reprs of the first `max_count` of `items`, separated by commas, and the count of any others."""
    quoted = [repr(item) for item in items]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix
