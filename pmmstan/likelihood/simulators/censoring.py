"""How a study's responses are truncated and censored, and written into the columns that the formula names."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.censored_columns import read_argument_values
from pmmstan.data.table import read_numeric_column, require_columns
from pmmstan.errors import ModelError, format_names
from pmmstan.families.distributions import Distribution, draw_truncated
from pmmstan.formula.censoring import CensoringSpec
from pmmstan.formula.parser import parse_formula
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec

_CENSOR_KEYS = ("left", "right", "cuts", "visits")
_SIMULATED_ARGUMENTS = ("y", "event", "left", "right", "low", "high")  # the arguments that a data set fills
_MAX_VISIT_COUNT = 10_000


def add_censoring(spec: Spec, censor: Any) -> Spec:
    """Return `spec` with a left side that can read the censoring in `censor`, or raise `ModelError`."""
    if censor is None:
        return spec
    if not isinstance(censor, Mapping) or not censor or not set(censor) <= set(_CENSOR_KEYS):
        raise ModelError(
            f"censor must map some of {format_names(_CENSOR_KEYS)} to limits, as in {{'right': 100}}, unlike "
            f"{censor!r:.80}."
        )
    is_binned, censoring_spec = bool({"cuts", "visits"} & set(censor)), spec.censoring
    left_side = "interval(low, high)" if is_binned else f"censored(y{''.join(f', {side}={side}' for side in censor)})"
    if spec.formula is None and censoring_spec is None:
        return spec.with_censoring(_parse_left_side(left_side))
    readable_kinds = (
        () if censoring_spec is None or censoring_spec.function_name is None else censoring_spec.censoring_kinds
    )
    if not set(_parse_left_side(left_side).censoring_kinds) <= set(readable_kinds) or (
        is_binned and censoring_spec and censoring_spec.function_name != "interval"
    ):
        raise ModelError(
            f"The formula cannot read what censor does to the response. Write its left side like {left_side}."
        )
    return spec


def _parse_left_side(left_side: str) -> CensoringSpec:
    censoring_spec = parse_formula(f"{left_side} ~ 1").censoring
    assert censoring_spec is not None
    return censoring_spec


def get_simulated_columns(censoring_spec: CensoringSpec) -> dict[str, str]:
    """Return the column of each argument of `censoring_spec` that a simulated data set fills."""
    arguments = {name: argument for name, argument in censoring_spec.arguments.items() if name in _SIMULATED_ARGUMENTS}
    if computed_labels := [argument.label for argument in arguments.values() if argument.code is not None]:
        raise ModelError(
            f"{format_names(computed_labels)} is computed, and a study draws it directly. "
            "Give it a plain name in the formula."
        )
    return {name: argument.label for name, argument in arguments.items()}


@dataclass(frozen=True)
class CensoringSimulator:
    """Draws truncated responses, and censors them at `limits`, which is the study's `censor` argument."""

    censoring_spec: CensoringSpec
    limits: Mapping[str, Any]
    is_discrete: bool

    def draw_columns(
        self, distribution: Distribution, frame: pd.DataFrame, generator: np.random.Generator
    ) -> dict[str, Any]:
        """Return the response's columns for the rows of `frame`, drawn from `distribution` and then censored."""
        censoring_spec, row_count = self.censoring_spec, len(frame)
        lower, upper = (
            self._read_argument(name, frame, default) for name, default in (("lower", -np.inf), ("upper", np.inf))
        )
        y = draw_truncated(
            distribution, np.ceil(lower) - 1 if self.is_discrete else lower, upper, generator.random(row_count)
        )
        left, right = (
            self._resolve_limit(side, frame, generator, default)
            for side, default in (("left", -np.inf), ("right", np.inf))
        )
        if "above" in censoring_spec.censoring_kinds and "left" not in censoring_spec.arguments:
            limit = self._read_argument("limit", frame, np.inf)
            right = np.minimum(
                right, np.ceil(limit) - 1 if self.is_discrete and censoring_spec.function_name != "Surv" else limit
            )
        else:
            left = np.maximum(left, self._read_argument("limit", frame, -np.inf))
        low, high = self._find_enclosing_intervals(y, right, generator)
        left, right = np.clip(left, lower, upper), np.clip(right, lower, upper)
        is_left_censored, is_right_censored = y <= left, (y > right) & (y > left) & (low == high)
        low, high = (
            np.select([is_left_censored, is_right_censored], [-np.inf, right], low),
            np.select([is_left_censored, is_right_censored], [left, np.inf], high),
        )
        if self.is_discrete:  # recorded bounds are inclusive
            low = np.where((low == high) | (censoring_spec.function_name == "Surv"), np.floor(low), np.floor(low) + 1)
        value = np.where(is_left_censored, high, low)
        values = {
            "y": value,
            "event": ~is_right_censored,
            "left": is_left_censored,
            "right": is_right_censored,
            "low": np.where(low < lower, -np.inf, low),
            "high": np.where(high > upper, np.inf, high),
        }
        if censoring_spec.is_read_from_text:
            values["y"] = np.char.add(
                np.select([is_left_censored, is_right_censored], ["<=", ">="], ""), value.astype(str)
            ).astype(object)
        return {column: values[name] for name, column in get_simulated_columns(censoring_spec).items()}

    def _read_argument(self, name: str, frame: pd.DataFrame, default: float) -> Array:
        if name in self.censoring_spec.arguments:
            require_columns(frame, self.censoring_spec.arguments[name].columns)
        return read_argument_values(self.censoring_spec, name, frame, default)

    def _resolve_limit(self, side: str, frame: pd.DataFrame, generator: np.random.Generator, default: float) -> Array:
        """Return each row's censoring limit on `side`, from numbers, a column or a distribution."""
        limit = self.limits.get(side, default)
        if hasattr(limit, "rvs"):
            return np.asarray(limit.rvs(len(frame), random_state=generator), dtype=float)
        values = (
            read_numeric_column(frame, limit)
            if isinstance(limit, str)
            else np.resize(_read_numbers(side, limit), len(frame))
        )
        return np.where(np.isnan(values), default, values)

    def _find_enclosing_intervals(
        self, y: Array, right_limit: Array, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the thresholds or visits on either side of each of `y`. There are none above `right_limit`."""
        if "cuts" in self.limits:
            thresholds = np.concatenate([[-np.inf], np.unique(_read_numbers("cuts", self.limits["cuts"])), [np.inf]])
            indices = np.searchsorted(thresholds, np.minimum(y, np.nextafter(right_limit, np.inf)))
            low, high = thresholds[indices - 1], thresholds[indices]
        elif hasattr(spacing_distribution := self.limits.get("visits", ()), "rvs"):
            low, high = np.full(len(y), -np.inf), spacing_distribution.rvs(len(y), random_state=generator)
            for _ in range(_MAX_VISIT_COUNT):
                if not (is_pending := (high < y) & (high <= right_limit)).any():
                    break
                low = np.where(is_pending, high, low)
                high = high + is_pending * spacing_distribution.rvs(len(y), random_state=generator)
            high = np.where(high < y, np.inf, high)
        elif "visits" not in self.limits:
            return y, y
        else:
            raise ModelError(
                "censor['visits'] is the distribution of the time between visits, such as stats.uniform(1, 2)."
            )
        return low, np.where(high > right_limit, np.inf, high)


def _read_numbers(key: str, argument: Any) -> Array:
    values = list(argument) if pd.api.types.is_list_like(argument) else [argument]
    if not (values and all(isinstance(value, Real) for value in values)):
        raise ModelError(
            f"censor[{key!r}] must be numbers, unlike {argument!r:.80}. "
            "A limit may also be a column's name or a distribution."
        )
    return np.array(values, dtype=float)
