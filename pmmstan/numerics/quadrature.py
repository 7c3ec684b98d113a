"""Batches of independent one-dimensional integrals or sums."""

from collections.abc import Callable

import numpy as np

from pmmstan.numerics.arrays import Array

# (batch indices, points of shape (len(indices), k)) -> (log density, values of shape (terms, len(indices), k))
type Integrand = Callable[[Array, Array], tuple[Array, Array]]

LOG_UNDERFLOW = -700.0
LOG_NEGLIGIBLE = -36.0  # below this log density, a value that overflows to NaN counts as 0
MAX_SERIES_TERMS = 2**17
_LOOKAHEAD_BLOCK_SIZE = 256
_MAX_ABSCISSA = 4.25
_INITIAL_STEP = 1 / 8
_MAX_HALVING_COUNT = 6
_EXPONENTIAL_STEP = 0.25
# The error of a double-exponential rule is about the square of its last change.
_TOLERANCE = 1e-6


def _multiply_by_density(log_density: Array, values: Array) -> Array:
    """Return the density times `values`, with 0 where the density underflows."""
    has_mass = (log_density > LOG_UNDERFLOW) & (log_density < np.inf)
    has_mass = has_mass & ~(np.isnan(values) & (log_density < LOG_NEGLIGIBLE))
    return np.where(has_mass, values * np.exp(log_density), 0.0)


def _build_half_rule(abscissas: Array, length: Array) -> tuple[Array, Array]:
    """Return double-exponential nodes and weights on (0, length), dense at both endpoints."""
    unbounded_nodes = np.exp(np.pi / 2 * np.sinh(abscissas))
    shrinkage = 1 / (1 + unbounded_nodes / length[:, None])
    return unbounded_nodes * shrinkage, np.pi / 2 * np.cosh(abscissas) * unbounded_nodes * shrinkage**2


def build_rule(abscissas: Array, lower: Array, upper: Array, origin: Array, scale: Array) -> tuple[Array, Array]:
    """Return nodes and weights (per unit step) of shape (batch size, 2 * len(abscissas)), split at `origin`.

    `lower` and `upper` are measured from `origin`, in units of `scale`.
    """
    left, left_weight = _build_half_rule(abscissas, np.abs(lower))
    right, right_weight = _build_half_rule(abscissas, np.abs(upper))
    nodes = origin[:, None] + scale[:, None] * np.hstack([-left, right])
    return nodes, scale[:, None] * np.hstack([left_weight, right_weight])


def build_abscissas(step: float) -> Array:
    return np.arange(-_MAX_ABSCISSA, _MAX_ABSCISSA + step / 2, step)


def build_exponential_rule() -> tuple[Array, Array]:
    """Return fixed nodes and weights for the mean of a smooth function of a standard exponential variable.

    The nodes are evenly spaced in its log, except close to 0, so they resolve curvature on any scale.
    """
    abscissas = np.arange(-5.5, 3.6, _EXPONENTIAL_STEP)
    left_correction = np.exp(-abscissas - 2.5)
    nodes = np.exp(abscissas - left_correction)
    weights = nodes * (1 + left_correction) * np.exp(-nodes)
    return nodes, weights / weights.sum()


def integrate_batch(integrand: Integrand, lower: Array, upper: Array, origin: Array, scale: Array) -> Array:
    """Return expectations of shape (terms, batch size): inf if divergent, NaN if the rule does not converge."""

    def compute_terms(indices: Array, abscissas: Array) -> Array:
        nodes, weights = build_rule(abscissas, lower[indices], upper[indices], origin[indices], scale[indices])
        log_density, values = integrand(indices, nodes)
        return _multiply_by_density(log_density + np.log(weights), values)

    indices, step = np.arange(len(origin)), _INITIAL_STEP
    initial_terms = compute_terms(indices, build_abscissas(step))
    total, absolute_total = initial_terms.sum(-1) * step, np.abs(initial_terms).sum(-1) * step
    halves = initial_terms.reshape(*initial_terms.shape[:2], 2, -1)
    is_divergent = np.abs(halves[..., -1]).max(-1) > 1e-4 * absolute_total
    change = np.abs(total - 2 * step * halves[..., ::2].sum((-1, -2)))
    for _ in range(_MAX_HALVING_COUNT):
        indices = np.flatnonzero(((change > _TOLERANCE * absolute_total) & ~is_divergent).any(0))
        if not indices.size:
            break
        midpoint_terms = compute_terms(indices, build_abscissas(step)[:-1] + step / 2)
        step /= 2
        refined = total[:, indices] / 2 + midpoint_terms.sum(-1) * step
        change[:, indices] = np.abs(refined - total[:, indices])
        absolute_total[:, indices] = absolute_total[:, indices] / 2 + np.abs(midpoint_terms).sum(-1) * step
        total[:, indices] = refined
    return np.select([is_divergent, change > 10 * _TOLERANCE * absolute_total], [np.inf, np.nan], total)


def sum_series(integrand: Integrand, lower: Array, upper: Array, origin: Array) -> Array:
    """Return expectations over the integers, summed outward from `origin`; NaN where a sum does not converge."""
    all_indices = np.arange(len(origin))
    start = np.clip(np.round(origin), lower, upper)
    total = _multiply_by_density(*integrand(all_indices, start[:, None]))[..., 0]
    absolute_total = np.abs(total)
    for direction in (1, -1):
        indices, term_count, block_size = all_indices, 0, 32
        while indices.size and term_count < MAX_SERIES_TERMS:
            points = start[indices, None] + direction * np.arange(term_count + 1, term_count + block_size + 1)
            is_in_support = (points >= lower[indices, None]) & (points <= upper[indices, None])
            log_density, values = integrand(indices, points)
            log_density = np.where(is_in_support, log_density, -np.inf)
            terms = _multiply_by_density(log_density, values)
            total[:, indices] += terms.sum(-1)
            absolute_total[:, indices] += np.abs(terms).sum(-1)
            is_active = (np.abs(terms[..., -1]) > 1e-17 * absolute_total[:, indices]).any(0)
            is_active |= log_density[:, -1] > np.minimum(LOG_NEGLIGIBLE, log_density[:, -2])
            if block_size == _LOOKAHEAD_BLOCK_SIZE and is_active.any():
                # Stop early if the term at MAX_SERIES_TERMS would still be significant.
                last_points = start[indices, None] + direction * MAX_SERIES_TERMS
                log_density, values = integrand(indices, last_points)
                max_total = absolute_total[:, indices] + MAX_SERIES_TERMS * np.abs(terms[..., -1])
                is_unconverged = (np.abs(_multiply_by_density(log_density, values)[..., 0]) > 1e-17 * max_total).any(0)
                is_unconverged &= (
                    is_active & (last_points[:, 0] >= lower[indices]) & (last_points[:, 0] <= upper[indices])
                )
                total[:, indices[is_unconverged]] = np.nan
                is_active &= ~is_unconverged
            indices, term_count, block_size = indices[is_active], term_count + block_size, min(2 * block_size, 4096)
        total[:, indices] = np.nan
    return total


def integrate_intervals(function: Callable[[Array], Array], starts: Array, ends: Array) -> Array:
    """Integrate a smooth `function`, bisecting each interval until the Gauss rules of 3 and 5 points agree."""
    (coarse_nodes, coarse_weights), (nodes, weights) = (
        np.polynomial.legendre.leggauss(node_count) for node_count in (3, 5)
    )
    totals, interval_indices = np.zeros(len(starts)), np.arange(len(starts))
    for _ in range(40):
        midpoints, radii = (starts + ends) / 2, (ends - starts) / 2
        points = midpoints[:, None] + radii[:, None] * np.append(coarse_nodes, nodes)
        values = np.broadcast_to(function(points), points.shape) * radii[:, None]
        coarse, fine = values[:, :3] @ coarse_weights, values[:, 3:] @ weights
        is_inaccurate = np.abs(fine - coarse) > _TOLERANCE * (1 + np.abs(fine))
        # Noise, unlike a singularity, makes the rules disagree in every subinterval.
        is_noisy = is_inaccurate & (np.bincount(interval_indices, is_inaccurate, len(totals))[interval_indices] > 16)
        np.add.at(totals, interval_indices, np.select([is_noisy, is_inaccurate], [np.nan, 0.0], fine))
        is_inaccurate &= ~is_noisy
        starts, ends = (
            np.append(starts[is_inaccurate], midpoints[is_inaccurate]),
            np.append(midpoints[is_inaccurate], ends[is_inaccurate]),
        )
        interval_indices = np.tile(interval_indices[is_inaccurate], 2)
        if not interval_indices.size:
            break
    totals[interval_indices] = np.nan
    return totals


def locate_mode(log_density: Callable[[Array], Array], batch_size: int) -> tuple[Array, Array]:
    """Return the mode and scale of each batch element's density on the real line, by successive grid refinement."""
    grid = np.broadcast_to(np.sinh(np.linspace(-40, 40, 41)) * 1e-1, (batch_size, 41))
    indices = np.arange(batch_size)
    mode, width, is_found = np.zeros(batch_size), np.ones(batch_size), np.zeros(batch_size, dtype=bool)
    for _ in range(30):
        log_densities = np.broadcast_to(log_density(grid), grid.shape)
        log_densities = np.where(np.isfinite(log_densities), log_densities, -np.inf)
        best = np.clip(log_densities.argmax(-1), 1, grid.shape[1] - 2)
        left, right = grid[indices, best - 1], grid[indices, best + 1]
        drop = 2 * log_densities[indices, best] - log_densities[indices, best - 1] - log_densities[indices, best + 1]
        mode = np.where(is_found, mode, grid[indices, best])
        width = np.where(is_found, width, (right - left) / 2 / np.sqrt(np.clip(drop, 1e-12, 4)))
        is_found |= ~(drop > 4)
        if is_found.all():
            break
        grid = left[:, None] + (right - left)[:, None] * np.linspace(0, 1, 13)
    return mode, np.where(np.isfinite(width) & (width > 0), width, 1.0)
