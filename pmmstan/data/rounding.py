"""Recovery of the integer counts behind rounded proportions and rates."""

import numpy as np

# A value and its weight may each have passed through float32.
_FLOAT32_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
# One decimal place is excluded: 0.5 of 3 trials is an input error, not a rounded 2/3. Float32 has seven digits.
_DECIMAL_PLACES = np.arange(2, 9)


def undo_rounding(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace each `y` with count / weight, where exactly one integer count rounds to that value."""
    counts = np.round(y * weights)
    error = np.abs(y - counts / weights)
    is_inexact = (y != np.round(y)) & (error > 0)
    if not is_inexact.any():
        return y
    float_error = _FLOAT32_TOLERANCE * np.abs(y)
    decimal_places = np.full(len(y), _DECIMAL_PLACES[-1])
    for digits in _DECIMAL_PLACES[::-1]:
        decimal_places[np.abs(y - np.round(y, digits)) <= float_error] = digits
    is_recovered = np.zeros(len(y), dtype=bool)
    # A column has either a fixed number of decimal places, or of significant digits, where the places vary by row.
    for precision in (decimal_places.max(), decimal_places):
        tolerance = 0.5 * 10.0**-precision + float_error
        is_recovered |= (error <= tolerance) & (1 / weights - error > tolerance)
    return np.where(is_inexact & is_recovered, counts / weights, y)
