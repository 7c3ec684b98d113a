"""The diagnostics that the posterior draws give, and the `status` column."""

from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import UNUSABLE_CODES, Diagnostic, StatusCode
from pmmstan.numerics.arrays import Array
from pmmstan.posterior.joint import NOT_CONVERGED

# In posterior standard deviations.
MAX_WEIGHT_BOUND_SHIFT = 0.1
MAX_MATCHING_ERROR = 0.3
MAX_MATCHING_RATIO = 2.0  # a skewed target can be within 0.3 sd of its plug-in, and yet a small fraction of it
MIN_ROW_ESS = 100

CODES_COLUMN = "codes"  # of an internal table: the `StatusCode`s of each row's status

_PRECEDENCE = {code: index for index, code in enumerate(StatusCode)}


def diagnose_draws(columns: Mapping[str, Array], has_mean: Array) -> list[Diagnostic]:
    """Return the diagnostics of the Monte Carlo estimates, given the table's columns and its working columns."""
    shifts = np.abs(columns["weight_bound_shift"]) / columns["matched_sd"]
    return [
        Diagnostic(StatusCode.NOT_COMPUTED, np.isnan(columns["mean"] + columns["mcse"]) & has_mean),
        Diagnostic(StatusCode.FEW_EFFECTIVE_DRAWS, columns["ess"] < MIN_ROW_ESS),
        Diagnostic(StatusCode.LEVEL_NOT_RESOLVED, columns["unresolved"] > 0),
        Diagnostic(StatusCode.SAMPLER_WARNING, columns["not_converged"] > 0, NOT_CONVERGED),
        Diagnostic(StatusCode.CAP_MATTERS, shifts > MAX_WEIGHT_BOUND_SHIFT, "it moves the mean by {} sd", shifts),
    ]


def diagnose_match(
    columns: Mapping[str, Array], prior_name: str, is_matched: Array, is_positive: bool
) -> list[Diagnostic]:
    """Flag the rows among `is_matched` whose mean is far from the plug-in that the prior matches it to."""
    mean, expected_name = columns["mean"], "plug_in" if prior_name == "pmm" else "plug_in_corrected"
    tolerance = 3 * columns["mcse"] + 1e-9 * np.abs(mean)
    # The interval posterior can be far wider than the row's own, and would then hide any mismatch.
    sd = np.fmin(columns["interval_sd"], columns["matched_sd"])
    distances = np.where(is_matched, (np.abs(mean - columns[expected_name]) - tolerance) / sd, 0.0)
    ratios, expected_ratios = (
        np.maximum((mean - tolerance) / columns[name], columns[name] / (mean + tolerance))
        for name in ("plug_in", expected_name)
    )
    is_near_expected = np.isnan(columns[expected_name]) | (
        (columns[expected_name] > 0) & (expected_ratios < MAX_MATCHING_RATIO)
    )
    is_far = is_matched & is_positive & ~is_near_expected & (ratios > MAX_MATCHING_RATIO)
    return [
        Diagnostic(
            StatusCode.POOR_MATCH,
            (distances > MAX_MATCHING_ERROR) & ~is_far,
            f"the mean is {{}} sd from {expected_name}",
            distances,
        ),
        Diagnostic(StatusCode.POOR_MATCH, is_far, "the mean and plug_in differ by a factor of {}", ratios),
    ]


def format_statuses(
    diagnostics: Iterable[Diagnostic], row_count: int
) -> tuple[list[str], list[tuple[StatusCode, ...]]]:
    """Return each row's status, and its codes."""
    diagnostics = sorted(diagnostics, key=lambda diagnostic: _PRECEDENCE[diagnostic.code])
    masks = np.array([np.broadcast_to(each.mask, row_count) for each in diagnostics], dtype=bool)

    def format_row(index: int, applicable: list[Diagnostic]) -> tuple[str, tuple[StatusCode, ...]]:
        applicable = applicable[:1] if applicable and applicable[0].code in UNUSABLE_CODES else applicable
        messages = dict.fromkeys(diagnostic.format_message(index) for diagnostic in applicable)
        return "; ".join(messages) or "ok", tuple(diagnostic.code for diagnostic in applicable)

    is_common = np.array([each.mask is True for each in diagnostics], dtype=bool)
    common_status, common_codes = format_row(0, list(compress(diagnostics, is_common)))
    statuses, codes = [common_status] * row_count, [common_codes] * row_count
    for index in np.flatnonzero(masks[~is_common].any(0)).tolist():
        statuses[index], codes[index] = format_row(index, list(compress(diagnostics, masks[:, index])))
    return statuses, codes


def drop_codes(table: pd.DataFrame) -> pd.DataFrame:
    """Remove CODES_COLUMN in place, which keeps the table's type and caption."""
    del table[CODES_COLUMN]
    return table
