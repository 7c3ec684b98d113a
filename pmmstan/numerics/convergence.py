"""Rank-normalised, folded split R-hat and bulk effective sample size (Vehtari and others, 2021).

These are ArviZ's defaults, and are tested against it. Importing ArviZ takes many times as long as a typical fit.
"""

import numpy as np
from scipy import special

from pmmstan.numerics.arrays import Array

_MIN_HALF_LENGTH = 4  # draws in half a chain, for two pairs of autocorrelations


def compute_rhat_and_ess(draws: Array) -> tuple[Array, Array]:
    """Return R-hat and ESS for `draws` (chains, draws, quantities); NaN for constant or NaN values or too few draws."""
    half_length = draws.shape[1] // 2
    if half_length < _MIN_HALF_LENGTH:
        return np.full(draws.shape[2], np.nan), np.full(draws.shape[2], np.nan)
    split = np.concatenate([draws[:, :half_length], draws[:, -half_length:]]).transpose(2, 0, 1)
    flat = np.ascontiguousarray(split).reshape(len(split), -1)
    draw_count = flat.shape[1]
    # The average rank of tied values is an integer or a half-integer.
    scores = special.ndtri((np.arange(2 * draw_count - 1) / 2 + 0.625) / (draw_count + 0.25))
    row_offsets = draw_count * np.arange(len(flat))[:, None]
    order = np.argsort(flat, axis=1) + row_offsets
    sorted_values = flat.take(order)
    with np.errstate(all="ignore"):
        distances = np.abs(
            sorted_values - (sorted_values[:, [draw_count // 2 - 1]] + sorted_values[:, [draw_count // 2]]) / 2
        )
        # The distances decrease and then increase, so a stable sort only has to merge those two runs.
        distance_order = np.argsort(distances, axis=1, kind="stable") + row_offsets
        bulk = _compute_normal_scores(sorted_values, order, scores).reshape(split.shape)
        folded = _compute_normal_scores(distances.take(distance_order), order.take(distance_order), scores).reshape(
            split.shape
        )
        rhat, ess = np.fmax(_compute_rhat(bulk), _compute_rhat(folded)), _compute_ess(bulk)
    is_varying = sorted_values[:, 0] < sorted_values[:, -1]
    return np.where(is_varying, rhat, np.nan), np.where(is_varying, ess, np.nan)


def _compute_normal_scores(sorted_values: Array, flat_indices: Array, scores: Array) -> Array:
    """Return the normal score of each value's average rank in its sorted row, stored at its entry of `flat_indices`."""
    result, is_repeat = np.empty(sorted_values.size), np.zeros(sorted_values.shape, dtype=bool)
    result[flat_indices] = scores[::2]
    is_repeat[:, 1:] = sorted_values[:, 1:] == sorted_values[:, :-1]
    tied_indices = np.flatnonzero(is_repeat.ravel() | np.roll(is_repeat.ravel(), -1))
    runs = np.cumsum(~is_repeat.take(tied_indices)) - 1
    twice_ranks = 2 * np.bincount(runs, tied_indices % sorted_values.shape[1]) / np.bincount(runs)
    result[flat_indices.take(tied_indices)] = scores[twice_ranks.astype(int)[runs]]
    return result


def _compute_rhat(chains: Array) -> Array:
    length, means = chains.shape[2], chains.mean(2)
    centred = chains - means[..., None]
    within = np.vecdot(centred, centred).mean(1) / (length - 1)
    return np.sqrt(1 - 1 / length + means.var(1, ddof=1) / within)


def _compute_ess(chains: Array) -> Array:
    length, draw_count, means = chains.shape[2], chains.shape[1] * chains.shape[2], chains.mean(2, keepdims=True)
    spectrum = np.fft.rfft(chains - means, 2 * length)
    autocovariance = np.fft.irfft(np.mean(spectrum.real**2 + spectrum.imag**2, axis=1))[:, :length] / length
    within = autocovariance[:, :1] * length / (length - 1)
    pooled = autocovariance[:, :1] + means.var(1, ddof=1)
    correlation = 1 - (within - autocovariance) / pooled
    pairs = correlation[:, : length - length % 2].reshape(len(chains), -1, 2).sum(2)
    autocorrelation_time = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(1) - 1
    return draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
