"""Gradients by central differences."""

from collections.abc import Callable

import numpy as np

from pmmstan.numerics.arrays import Array


def differentiate(function: Callable[[Array], Array], points: Array, steps: Array | float) -> Array:
    """Return the gradient at each row of `points`. `function` takes points as rows, and is called once."""
    offsets = np.eye(points.shape[1]) * steps
    displaced = points + np.stack([offsets, -offsets])[:, :, None]
    forward, backward = function(displaced.reshape(-1, points.shape[1])).reshape(displaced.shape[:-1])
    return (forward - backward).T / (2 * steps)
