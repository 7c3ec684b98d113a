"""Summaries of weighted draws."""

import numpy as np

from pmmstan.numerics.arrays import Array

MIN_RELATIVE_ESS = 0.25  # at which the weights double the Monte Carlo error
MAX_PARETO_K = 0.25  # above this the weights have no fourth moment, so a mean's error cannot be estimated
# k-hat ignores scale, so it counts only where the largest weight over the median, to the power k-hat, exceeds this.
_MAX_WEIGHT_GROWTH = 10**MAX_PARETO_K
_MIN_TAIL_COUNT = 5  # weights, for a fit of two parameters
_PRIOR_K, _PRIOR_DRAW_COUNT = 0.5, 10  # PSIS shrinks k-hat towards this value, with the weight of so many draws


def normalize_log_weights(log_weights: Array) -> Array:
    """Return weights that sum to 1 along the last axis. A NaN in `log_weights` gives the weight 0."""
    with np.errstate(all="ignore"):
        weights = np.exp(log_weights - np.fmax.reduce(log_weights, axis=-1, keepdims=True))
        weights[np.isnan(weights)] = 0.0
        weights /= weights.sum(-1, keepdims=True)
    return weights


def compute_relative_ess(log_weights: Array) -> float:
    """Return Kish's effective sample size divided by the number of draws."""
    return float(1 / np.sum(normalize_log_weights(log_weights) ** 2) / len(log_weights))


def estimate_pareto_k(log_weights: Array) -> float:
    """Return the k-hat of PSIS (Vehtari and others, 2024), or inf if too few weights exceed the tail threshold.

    The weights have 1/k moments. The generalised Pareto distribution is fitted as in Zhang and Stephens (2009).
    """
    max_tail_count = int(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights))))
    largest = np.sort(normalize_log_weights(log_weights))[-max_tail_count - 1 :]
    exceedances = largest[largest > largest[0]] - largest[0]
    tail_count = len(exceedances)
    if tail_count < _MIN_TAIL_COUNT:
        return np.inf
    # Candidates for shape / scale are the quantiles of their prior, and are averaged by profile likelihood.
    grid_size = 30 + int(np.sqrt(tail_count))
    levels, quartile = (np.arange(grid_size) + 0.5) / grid_size, exceedances[int(tail_count / 4 + 0.5) - 1]
    with np.errstate(all="ignore"):
        rates = (levels**-0.5 - 1) / (3 * quartile) - 1 / exceedances[-1]
        shapes = np.log1p(np.outer(rates, exceedances)).mean(1)
        rate = rates @ normalize_log_weights(tail_count * (np.log(rates / shapes) - shapes))
        k = (np.log1p(rate * exceedances).sum() + _PRIOR_K * _PRIOR_DRAW_COUNT) / (tail_count + _PRIOR_DRAW_COUNT)
    return float(k) if np.isfinite(k) else np.inf


def has_heavy_tail(log_weights: Array) -> bool:
    """Return whether k-hat indicates that further draws would have much larger weights."""
    weights = normalize_log_weights(log_weights)
    ratio = weights.max() / np.median(weights)
    if ratio <= _MAX_WEIGHT_GROWTH:
        return False
    shape = estimate_pareto_k(log_weights)
    return shape > MAX_PARETO_K and not ratio**shape <= _MAX_WEIGHT_GROWTH


def are_weights_reliable(log_weights: Array) -> bool:
    """Return whether importance weights are usable. If not, their target posterior must be sampled directly."""
    return compute_relative_ess(log_weights) >= MIN_RELATIVE_ESS and not has_heavy_tail(log_weights)


class SortedDraws:
    """Rows of draws with their sort order. The weights are either shared by all rows or given for each row."""

    def __init__(self, values: Array, weights: Array) -> None:
        self.values = values
        self.order = np.argsort(values, axis=1)
        self._sorted_weights = sorted_weights = (
            weights[self.order] if weights.ndim == 1 else np.take_along_axis(weights, self.order, 1)
        )
        # A draw's CDF value is the midpoint of its weight. Row k is offset by 2k, so one search covers all rows.
        self.cdf_midpoints = np.cumsum(sorted_weights, axis=1)
        self.cdf_midpoints -= sorted_weights / 2
        self.cdf_midpoints += 2 * np.arange(len(values))[:, None]

    def _find_rank_below(self, probabilities: Array, rows: Array) -> Array:
        draw_count, search_keys = self.values.shape[1], probabilities + 2 * rows[:, None]
        return np.clip(
            np.searchsorted(self.cdf_midpoints.ravel(), search_keys) - 1 - draw_count * rows[:, None],
            0,
            max(draw_count - 2, 0),
        )

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the linearly interpolated weighted quantiles, of shape (rows, probabilities)."""
        rows = np.arange(len(self.values))
        lower_ranks = self._find_rank_below(probabilities, rows)
        ranks = (lower_ranks, np.minimum(lower_ranks + 1, self.values.shape[1] - 1))
        start, end = (self.cdf_midpoints[rows[:, None], rank] for rank in ranks)
        fraction = np.clip((probabilities + 2 * rows[:, None] - start) / np.maximum(end - start, 1e-300), 0, 1)
        low, high = (np.take_along_axis(self.values, np.take_along_axis(self.order, rank, 1), 1) for rank in ranks)
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(low) | (low == high) | (fraction == 0), low, low + fraction * (high - low))

    def compute_ranks(self) -> Array:
        ranks = np.empty(self.order.shape)
        np.put_along_axis(ranks, self.order, np.arange(self.order.shape[1]), axis=1)
        return ranks

    def count_tail_draws(self, probabilities: Array) -> Array:
        """Return the number of draws below the quantile at `probabilities[0]`, and above that at `probabilities[1]`."""
        lower_ranks = self._find_rank_below(probabilities, np.arange(len(self.values)))
        return np.column_stack([lower_ranks[:, 0] + 1, self.values.shape[1] - 1 - lower_ranks[:, 1]])

    def compute_robust_sd(self) -> Array:
        """Return a standard deviation estimated from quantiles, which exists even for heavy tails."""
        low, median, high = self.compute_quantiles(np.array([0.16, 0.5, 0.84])).T
        return np.where(high < np.inf, (high - low) / 2, median - low)

    def select_stratified_indices(self, stratum_count: int, rows: Array) -> Array:
        """Return, for each of `rows`, the index of the draw at the midpoint of each equally probable stratum."""
        probabilities, last_rank = (np.arange(stratum_count) + 0.5) / stratum_count, self.values.shape[1] - 1
        lower_ranks = self._find_rank_below(probabilities, rows)
        # The number of strata that select a draw must depend on its own weight, not on its neighbours'.
        upper_cdf = (
            self.cdf_midpoints[rows[:, None], lower_ranks]
            + self._sorted_weights[rows[:, None], lower_ranks] / 2
            - 2 * rows[:, None]
        )
        return self.order[rows[:, None], np.minimum(lower_ranks + (probabilities > upper_cdf), last_rank)]


def resample_indices(log_weights: Array, draw_count: int) -> Array:
    """Return the sorted indices of `draw_count` equally weighted draws, by systematic resampling."""
    cumulative = np.cumsum(normalize_log_weights(log_weights))
    return np.minimum(np.searchsorted(cumulative, (np.arange(draw_count) + 0.5) / draw_count), len(log_weights) - 1)
