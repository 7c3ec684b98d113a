"""The functions that a formula can call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from pmmstan.formula.datetimes import convert_times_to_floats, convert_to_times
from pmmstan.formula.limits import validate_size

# Each row's result depends on that row alone. These can be called with or without the prefix "np.".
ELEMENTWISE_FUNCTIONS = frozenset({
    "abs", "sign", "sqrt", "cbrt", "square", "power", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh",
    "arctanh", "floor", "ceil", "round", "minimum", "maximum", "clip", "where", "isin",
})  # fmt: skip
CONSTANTS = frozenset({"pi", "e"})
BASIS_FUNCTIONS = frozenset({"bs", "cr", "cs", "cc", "poly"})
# These compute knots or moments from the training rows, and reuse them for new rows.
STATEFUL_FUNCTIONS = BASIS_FUNCTIONS | {"scale", "center", "standardize"}
CONTRASTS = frozenset({"Treatment", "Sum", "Helmert", "Diff", "Poly"})
CONTRAST_METHODS = frozenset({"treatment", "sum", "helmert", "diff", "poly", "SAS"})
ALLOWED_FUNCTIONS = ELEMENTWISE_FUNCTIONS | STATEFUL_FUNCTIONS | CONTRASTS | {"exp10", "I", "C", "Q"}


@dataclass(frozen=True)
class CategoricalValues:
    """Values to be encoded as a factor, with the arguments of formulaic's `C`."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


class InvalidRowsError(Exception):
    """A transform is undefined for the rows in `mask`. The caller adds their labels to the message."""

    def __init__(self, mask: np.ndarray, bounds: tuple[float, float] | None = None) -> None:
        self.mask = mask
        self.bounds = bounds


def convert_operand(value: Any) -> Any:
    """Prepare `value` for arithmetic: convert booleans to floats, and reject text and sequences."""
    kind = value.dtype.kind if isinstance(value, pd.Series | np.ndarray) else None
    if kind in ("O", "U") or isinstance(value, str | bytes | list | tuple):
        raise TypeError("arithmetic needs numbers")
    return value.astype(float) if kind == "b" else value


def _call_stateful_transform(
    name: str, data: Any, *args: Any, _state: dict[str, Any], _ticks: bool = False, **options: Any
) -> Any:
    """Call the stateful transform `name`, after rejecting non-finite rows, which would corrupt its state."""
    if isinstance(data, dict) or np.ndim(data) != 1:
        return TRANSFORMS[name](data, *args, _state=_state, **options)
    times = convert_to_times(data if isinstance(data, pd.Series) else pd.Series(data))
    x = (
        np.asarray(convert_operand(data), dtype=float)
        if times is None
        else convert_times_to_floats(times, _state, _ticks)
    )
    if not np.isfinite(x).all():
        raise InvalidRowsError(~np.isfinite(x))
    if name in BASIS_FUNCTIONS:
        # Positional: df or degree first, and the degree of bs third.
        size_arguments = [*args[: 3 if name == "bs" else 1], options.get("df"), options.get("degree")]
        column_count = max((int(size) for size in size_arguments if isinstance(size, int | float)), default=1)
        validate_size(len(x), column_count, f"{name}(...)")
    try:
        return TRANSFORMS[name](x, *args, _state=_state, **options)
    except ValueError as error:
        lower, upper = _state.get("lower_bound", -np.inf), _state.get("upper_bound", np.inf)
        is_out_of_bounds = (x < lower) | (x > upper)
        if is_out_of_bounds.any():
            raise InvalidRowsError(is_out_of_bounds, (lower, upper)) from error
        raise


NAMESPACE: dict[str, Any] = {
    **TRANSFORMS,
    **{name: getattr(np, name) for name in ELEMENTWISE_FUNCTIONS},
    **{name: partial(_call_stateful_transform, name) for name in STATEFUL_FUNCTIONS},
    "exp10": partial(np.power, 10.0),  # formulaic 1.2 has x**10 under this name
    "C": CategoricalValues,
    "_operand": convert_operand,
}
