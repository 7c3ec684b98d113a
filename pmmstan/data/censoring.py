"""The censoring and truncation intervals of each row, validated against the family's support."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.table import format_row_labels
from pmmstan.errors import DataError
from pmmstan.numerics.arrays import Array

_MIN_RELATIVE_WIDTH = 1e-5  # of the data's range; a narrower interval becomes its midpoint, with error 1e-10
_MAX_MIDPOINT_DISTANCE = 10  # in data ranges, from the endpoint nearer to 0; bounds the initial value of y
_MAX_RELATIVE_BOUND = 1e90  # times the data's magnitude; a larger bound counts as infinite, to avoid overflow


@dataclass(frozen=True)
class Support:
    """The set of values that a family's response can take."""

    family_name: str
    lower: float
    upper: float
    is_discrete: bool
    has_atom: bool  # a point mass at `lower`, in addition to a density


@dataclass(frozen=True)
class RecordedBounds:
    """The bounds as the table records them. `low` and `high` are inclusive, except where `is_strict`."""

    low: Array
    high: Array
    is_strict: Array
    truncation_low: Array
    truncation_high: Array
    limit: Array


@dataclass(frozen=True, eq=False)
class Censoring:
    """The censoring and truncation intervals of each row. An endpoint at a support boundary is infinite.

    The response equals `y` where `low` equals `high`, and otherwise lies in (low, high]. The truncation interval is
    (window_low, window_high]. These four field names also name variables of the ArviZ export.
    """

    y: Array  # for a censored row, its finite bound or a point between its two bounds
    low: Array
    high: Array
    window_low: Array
    window_high: Array
    limit_low: Array  # the row would have been censored outside (limit_low, limit_high], as far as that is known
    limit_high: Array
    is_open_low: Array  # whether the table gives no bound on that side, so that only truncation can make it finite
    is_open_high: Array

    @classmethod
    def from_bounds(
        cls, y: Any, low: Any, high: Any, window_low: Any = -np.inf, window_high: Any = np.inf
    ) -> Censoring:
        """Broadcast the arguments into a `Censoring` with no known censoring limits."""
        return cls(*np.broadcast_arrays(y, low, high, window_low, window_high, -np.inf, np.inf, False, False))

    def __getitem__(self, rows: Any) -> Censoring:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def kind_masks(self) -> dict[str, Array]:
        """Row masks: "exact", "above" (right-censored), "below" (left-censored) and "between" (interval-censored)."""
        is_exact, has_low, has_high = self.low == self.high, np.isfinite(self.low), np.isfinite(self.high)
        return {
            "exact": is_exact,
            "above": has_low & ~has_high,
            "below": has_high & ~has_low,
            "between": has_low & has_high & ~is_exact,
        }

    @cached_property
    def truncation_intervals(self) -> Censoring:
        """Each row's truncation interval, represented as a censoring interval."""
        return Censoring.from_bounds(self.y, self.window_low, self.window_high)

    @cached_property
    def is_truncated(self) -> bool:
        return bool(np.isfinite(self.window_low).any() or np.isfinite(self.window_high).any())

    @property
    def is_bounded(self) -> Array:
        """A mask of the rows that are exact or interval-censored."""
        return self.kind_masks["exact"] | self.kind_masks["between"]

    @property
    def is_uninformative(self) -> Array:
        """A mask of the rows whose censoring interval is the entire support."""
        return np.isinf(self.low) & np.isinf(self.high)

    def remove_bounds(self, is_open_above: Any, is_open_below: Any) -> Censoring:
        """Return a copy in which the masked interval-censored rows have no upper bound, or no lower bound."""
        is_open_above, is_open_below = (
            is_open_above & self.kind_masks["between"],
            is_open_below & self.kind_masks["between"],
        )
        y = np.select([is_open_above, is_open_below], [self.low, self.high], self.y)
        return replace(
            self, y=y, low=np.where(is_open_below, -np.inf, self.low), high=np.where(is_open_above, np.inf, self.high)
        )


def build_censoring(recorded: RecordedBounds, support: Support, index: pd.Index, name: str) -> Censoring:
    """Validate `recorded` against `support` and convert it to half-open intervals.

    Exact values are not checked against `support` here, since every response gets that check later.
    """

    def reject_rows(is_invalid: Array, cause: str, remedy: str) -> None:
        if is_invalid.any():
            raise DataError(f"In {name}, {cause} in {format_row_labels(index, is_invalid)}. {remedy}")

    low, high, truncation_low, truncation_high = (
        recorded.low,
        recorded.high,
        recorded.truncation_low,
        recorded.truncation_high,
    )
    is_exact = low == high
    reject_rows(low > high, "the interval's endpoints are reversed", "Put the lower endpoint first.")
    reject_rows(
        truncation_low > truncation_high, "the truncation's lower bound is above its upper one", "Correct them."
    )
    endpoints = np.nan_to_num(np.stack([low, high]), nan=np.nan, posinf=np.nan, neginf=np.nan)
    is_outside_support = ((endpoints < support.lower) & (endpoints != 0)) | (endpoints > support.upper)
    support_remedy = f"The {support.family_name} family needs values between {support.lower:g} and {support.upper:g}."
    reject_rows(~is_exact & is_outside_support.any(0), "a bound is outside the family's range", support_remedy)
    truncation_remedy = "A row can be observed only inside its truncation interval: correct the value or the bound."
    is_outside_truncation = (
        (high < truncation_low)
        | (low > truncation_high)
        | ((low < truncation_low) & (low > support.lower))
        | ((high > truncation_high) & (high < support.upper))
    )
    reject_rows(is_outside_truncation, "the observation is outside its truncation interval", truncation_remedy)

    if support.is_discrete:
        is_strict = recorded.is_strict
        low = np.where(
            is_exact, low, np.maximum(np.where(is_strict, np.floor(low) + 1, np.ceil(low)), np.ceil(truncation_low))
        )
        high = np.where(
            is_exact,
            high,
            np.minimum(np.where(is_strict, np.ceil(high) - 1, np.floor(high)), np.floor(truncation_high)),
        )
        low, high = (
            np.where(is_exact, endpoint, bound)
            for endpoint, bound in ((low, np.maximum(low, support.lower)), (high, np.minimum(high, support.upper)))
        )
        reject_rows(low > high, "no integer is possible for the response", support_remedy)
        is_exact, min_bound = low == high, support.lower - 1
        low, truncation_low, truncation_high = low - ~is_exact, np.ceil(truncation_low) - 1, np.floor(truncation_high)
    else:
        reject_rows(
            truncation_low == truncation_high,
            "the truncation interval has zero width",
            "Such a row has no information: drop it.",
        )
        is_at_atom = support.has_atom & (high == support.lower)
        reject_rows(
            ~is_exact & ~is_at_atom & ((high <= support.lower) | (low >= support.upper)),
            "no value is possible for the response",
            support_remedy,
        )
        reject_rows(
            ~is_exact & ((high == truncation_low) | (low == truncation_high)) & ~is_at_atom,
            "no value is possible inside the truncation interval",
            truncation_remedy,
        )
        is_above_atom = support.has_atom & recorded.is_strict & (low == support.lower)
        low = np.select(
            [is_at_atom, is_above_atom],
            [high, support.lower + np.finfo(float).tiny ** 0.5],
            np.maximum(low, truncation_low),
        )
        high, min_bound = np.minimum(high, truncation_high), support.lower
        is_exact = low == high

    min_magnitudes = np.minimum(np.abs(low), np.abs(high))
    max_magnitude = _MAX_RELATIVE_BOUND * float(min_magnitudes[np.isfinite(min_magnitudes)].max(initial=0) or 1)
    min_bound, max_bound = max(min_bound, -max_magnitude), min(support.upper, max_magnitude)

    def replace_extreme_bounds(lows: Array, highs: Array, is_exempt: Any) -> tuple[Array, Array]:
        return np.where(is_exempt | (lows > min_bound), lows, -np.inf), np.where(
            is_exempt | (highs < max_bound), highs, np.inf
        )

    (low, high), (truncation_low, truncation_high) = (
        replace_extreme_bounds(low, high, is_exact),
        replace_extreme_bounds(truncation_low, truncation_high, False),
    )
    endpoints = np.nan_to_num(np.stack([low, high]), nan=np.nan, posinf=np.nan, neginf=np.nan)
    if np.isnan(endpoints).all():
        raise DataError(f"In {name}, no row has a value or a bound inside the family's range. {support_remedy}")
    # The data's range uses the endpoints nearer to 0, since the other endpoint may be a placeholder.
    near_endpoints = np.where(np.abs(low) < np.abs(high), low, high)
    near_endpoints = np.where(np.isfinite(near_endpoints), near_endpoints, np.nan)
    data_range = np.nanmax(near_endpoints) - np.nanmin(near_endpoints)
    max_distance = _MAX_MIDPOINT_DISTANCE * data_range or np.inf
    y = np.clip(
        np.fmin(*endpoints) + (np.fmax(*endpoints) - np.fmin(*endpoints)) / 2,
        near_endpoints - max_distance,
        near_endpoints + max_distance,
    )
    y = np.where(np.isnan(y), np.nanmedian(y), y)
    if support.is_discrete:
        y = np.where(is_exact, y, np.ceil(y))
    else:
        # Near a support boundary, the distance to that boundary sets the scale.
        is_narrow = high - low < _MIN_RELATIVE_WIDTH * np.minimum(
            data_range, np.minimum(y - support.lower, support.upper - y)
        )
        low, high = np.where(is_narrow, y, low), np.where(is_narrow, y, high)
    open_masks = recorded.low <= support.lower, recorded.high >= support.upper
    return Censoring(
        y, low, high, truncation_low, truncation_high, *_split_limits(recorded, support.is_discrete), *open_masks
    )


def _split_limits(recorded: RecordedBounds, is_discrete: bool) -> tuple[Array, Array]:
    """Return the lower and upper censoring limits. A count's limit is inclusive unless the data show otherwise."""
    limit, is_left_censored, is_right_censored = recorded.limit, recorded.low == -np.inf, recorded.high == np.inf
    is_at_limit = (limit == recorded.low) & (limit == recorded.high)
    is_tie_lower = np.isin(limit, limit[is_left_censored]) | (is_left_censored.any() and not is_right_censored.any())
    is_lower = is_left_censored | (~is_right_censored & (limit < recorded.low)) | (is_at_limit & is_tie_lower)
    low, high = np.where(is_lower, limit, np.nan), np.where(is_lower, np.nan, limit)
    if is_discrete:
        is_exclusive = recorded.is_strict | is_at_limit
        low = np.ceil(low) - 1 if is_exclusive[is_lower].any() else np.floor(low)
        high = np.floor(high) if is_exclusive[~is_lower].any() else np.ceil(high) - 1
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
