"""Gauss quadrature rules that approximate a discrete distribution on many points by a few nodes."""

import numpy as np

from pmmstan.numerics.arrays import Array

_MIN_WEIGHT = 1e-12  # a node with less weight is redundant: the distribution has fewer support points


def compute_gauss_rules(points: Array, probabilities: Array, node_count: int) -> tuple[Array, Array]:
    """Return the indices of the sorted `points` nearest the Gauss nodes, and the weights, per row of `probabilities`.

    A rule matches 2 * `node_count` - 1 moments, so outlying points keep a node, whereas quantiles would miss them.
    """
    x = (points - points[0]) / (np.ptp(points) or 1.0)
    jacobi = np.zeros((len(probabilities), node_count + 1, node_count + 1))
    previous, current = np.zeros_like(probabilities), np.sqrt(probabilities / probabilities.sum(1, keepdims=True))
    for k in range(node_count):  # Lanczos's recurrence
        jacobi[:, k, k] = current**2 @ x
        residual = (x - jacobi[:, k, k, None]) * current - jacobi[:, k, k - 1, None] * previous
        jacobi[:, k + 1, k] = np.linalg.norm(residual, axis=1)
        previous, current = current, residual / np.maximum(jacobi[:, k + 1, k, None], _MIN_WEIGHT)
    nodes, eigenvectors = np.linalg.eigh(jacobi[:, :node_count, :node_count])
    weights = np.where(eigenvectors[:, 0] ** 2 > _MIN_WEIGHT, eigenvectors[:, 0] ** 2, 0)
    return np.searchsorted((x[1:] + x[:-1]) / 2, nodes), weights
