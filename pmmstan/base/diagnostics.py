"""Diagnostics of a prediction, as data. `prediction.status` formats them into the `status` column."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from pmmstan.numerics.arrays import Array


class StatusCode(Enum):
    """The kinds of diagnostic, in the order in which a status lists them. Each value is a short label."""

    MISSING_INPUT = "missing input"
    NOT_ESTIMABLE = "not estimable"
    OUTSIDE_MODEL = "outside the model"
    NO_MLE = "no MLE"
    AT_BOUND = "estimate at its bound"
    SEVERAL_MODES = "several modes"
    OVERDISPERSED = "overdispersed"
    FEW_EXACT_OBSERVATIONS = "few exact observations"
    EDITED_PROGRAM = "edited program"
    SAMPLER_WARNING = "sampler warning"
    MATCHED_ON_AVERAGE = "matched on average only"
    MATCHED_FOR_TARGET = "matched for the target only"
    MOSTLY_UNSEEN = "mostly unseen"
    MOSTLY_TAIL = "mostly tail"
    MEAN_INFINITE = "mean infinite"
    MEAN_UNDECIDED = "mean undecided"
    NOT_COMPUTED = "not computed"
    PLUG_IN_INFINITE = "plug-in infinite"
    NOT_MATCHED = "not matched"
    FEW_EFFECTIVE_DRAWS = "few effective draws"
    LEVEL_NOT_RESOLVED = "level not resolved"
    CAP_MATTERS = "cap matters"
    POOR_MATCH = "poor match"


# A row with one of these has no prediction, and no other diagnostic.
UNUSABLE_CODES = (StatusCode.MISSING_INPUT, StatusCode.NOT_ESTIMABLE, StatusCode.OUTSIDE_MODEL)

_DEFAULT_DETAILS = {
    StatusCode.NOT_ESTIMABLE: "no training row has this combination of levels",
    StatusCode.OUTSIDE_MODEL: "the mean is not positive",
    StatusCode.EDITED_PROGRAM: "no match is claimed",
    StatusCode.MEAN_INFINITE: "the posterior's tail is too heavy under this prior",
    StatusCode.MEAN_UNDECIDED: "it may be infinite; restore the weight bound, or give every parameter a normal prior",
    StatusCode.NOT_COMPUTED: "the target or its weight is not a number at the draws",
    StatusCode.PLUG_IN_INFINITE: "no match is claimed",
    StatusCode.NOT_MATCHED: "no tilt exists here",
    StatusCode.FEW_EFFECTIVE_DRAWS: "mcse is approximate",
    StatusCode.LEVEL_NOT_RESOLVED: "too few draws lie beyond the interval; raise iter_sampling",
}
_UNLABELLED_CODES = (StatusCode.AT_BOUND, StatusCode.SAMPLER_WARNING)  # their details are complete messages
_MAX_PRINTED_VALUE = 100  # a larger distance or ratio has no significant digits


@dataclass(frozen=True, eq=False)
class Diagnostic:
    """One finding about the predicted rows for which `mask` is true.

    If there are `values`, one for each row, `detail` is a format string with one field for the row's value.
    """

    code: StatusCode
    mask: Array | bool = True
    detail: str = ""
    values: Array | None = None

    def format_message(self, row_index: int = 0) -> str:
        """Return the text of this diagnostic for one row."""
        detail = self.detail or _DEFAULT_DETAILS.get(self.code, "")
        if self.values is not None:
            value = self.values[row_index]
            detail = detail.format(f"{value:.1f}" if value < _MAX_PRINTED_VALUE else f"over {_MAX_PRINTED_VALUE}")
        return detail if self.code in _UNLABELLED_CODES else ": ".join(filter(None, [self.code.value, detail]))


def get_mask(diagnostics: Iterable[Diagnostic], row_count: int, *codes: StatusCode) -> Array:
    """Return which of `row_count` rows have a diagnostic with one of `codes`."""
    mask = np.zeros(row_count, dtype=bool)
    for diagnostic in diagnostics:
        if diagnostic.code in codes:
            mask |= diagnostic.mask
    return mask
