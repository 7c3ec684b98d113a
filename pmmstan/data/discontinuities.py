"""Detection of discontinuities in a design, across which an average slope would be meaningless."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from pmmstan.data.design import Design
from pmmstan.data.model_frame import ModelFrame
from pmmstan.data.table import read_numeric_column
from pmmstan.errors import ModelError
from pmmstan.formula.parser import Formula

DIFFERENCE_STEP = 1e-6  # in standard deviations of a column; even a one-sided difference is then accurate to 1e-6
_SAMPLE_ROW_COUNT = 50
_JUMP_THRESHOLD = 1e-2  # in standard deviations of a term; a smooth term changes less in one step


def reject_discontinuities(
    data: ModelFrame, formulas: Iterable[Formula], shifted_rows: pd.DataFrame, variable: str
) -> None:
    """Raise a `ModelError` if a term is discontinuous in `variable`, so that finite differences are invalid.

    The test points are the row pairs in `shifted_rows` (first half against second half) and the numeric literals in the
    formulas.
    """
    if not isinstance(data, Design):
        return
    formula_text = " ".join(formula.text for formula in (data.formula, *formulas))
    observed_values, sample_rows = (
        read_numeric_column(data.frame, variable),
        data.frame.iloc[:: max(1, len(data.frame) // _SAMPLE_ROW_COUNT)],
    )
    paired_frames = [shifted_rows]
    for point in {
        sign * float(number) for number in re.findall(r"\d+\.?\d*(?:e[-+]?\d+)?", formula_text) for sign in (1, -1)
    }:
        for other in (point - DIFFERENCE_STEP * observed_values.std(), point + DIFFERENCE_STEP * observed_values.std()):
            if observed_values.min() <= min(point, other) and max(point, other) <= observed_values.max():
                paired_frames.append(pd.concat([sample_rows.assign(**{variable: value}) for value in (point, other)]))
    for paired_frame in paired_frames:
        rows = data.build_rows(paired_frame)
        for new_matrix, training_matrix in [
            (rows.X, data.X),
            *((rows.other_matrices[name].X, other.X) for name, other in data.other_matrices.items()),
        ]:
            has_jump = (
                np.abs(np.subtract(*np.split(new_matrix, 2)))
                > _JUMP_THRESHOLD * training_matrix.std(0) + 1e-12 * np.abs(training_matrix).max(0)
            ).any(1)
            if has_jump.any():
                raise ModelError(
                    f"A term jumps as {variable!r} passes {paired_frame[variable].iloc[has_jump.argmax()]:.5g}, "
                    "so a slope would mislead. Pass values=(from, to)."
                )
