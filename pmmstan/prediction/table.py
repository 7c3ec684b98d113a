"""The table of predictions: means, their errors, intervals and each row's status."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pmmstan.base.combinations import CombinedEstimand, LinearCombination, combine_rows
from pmmstan.base.diagnostics import UNUSABLE_CODES, Diagnostic, StatusCode, get_mask
from pmmstan.base.estimand import PlugIns
from pmmstan.base.matching import MatchedEstimand, WeightedValues
from pmmstan.derivation.symbolic_target import Range
from pmmstan.numerics.arrays import CHUNK_ELEMENT_COUNT, Array, split_into_chunks
from pmmstan.numerics.threads import map_in_threads
from pmmstan.numerics.weighted import SortedDraws, normalize_log_weights
from pmmstan.posterior.intervals import Interval, compute_interval
from pmmstan.posterior.joint import JointPosterior
from pmmstan.posterior.sample import MeanEstimates, Posterior
from pmmstan.prediction.observation import compute_observation_quantiles
from pmmstan.prediction.pooling import PooledTargets, PoolingTilt, build_pooling_tilt, build_zero_tilt
from pmmstan.prediction.status import CODES_COLUMN, diagnose_draws, diagnose_match, format_statuses
from pmmstan.prediction.total_draws import simulate_totals
from pmmstan.progress import show_progress

COLUMNS = ["mean", "mcse", "plug_in", "plug_in_corrected", "mean_lower", "mean_upper", "lower", "upper"]
INTERVAL_MCSE_COLUMNS = ["mean_lower_mcse", "mean_upper_mcse"]
# Inputs of the status. `interval_sd` is under the interval's posterior, and `matched_sd` under the row's weights.
_WORKING_COLUMNS = ["weight_bound_shift", "ess", "interval_sd", "matched_sd", "unresolved", "not_converged"]
_INTERVAL_COLUMNS = ["mean_lower", "mean_upper", *INTERVAL_MCSE_COLUMNS, "unresolved", "interval_sd", "not_converged"]
_SD_PER_DEVIATION = np.sqrt(np.pi / 2)  # of a normal distribution
_WEIGHT_BOUND_INCREASE = 1.0  # in log weight. With no bound, a few extreme draws would make the shift vary by seed
_LARGE_JOB_ELEMENT_COUNT, _LARGE_CHUNK_ELEMENT_COUNT = 2**22, 2**18  # larger chunks reduce contention between threads

type ColumnArrays = dict[str, Array]


@dataclass(frozen=True)
class Predictor:
    """Builds prediction tables, with means from `posterior` and intervals from `joint`."""

    posterior: Posterior
    joint: JointPosterior  # for the intervals. Unless it is `for_intervals`, each row's matching weights apply
    interval_posterior: Posterior  # the calibrated one, whichever `joint` is, so that the status does not vary
    level: float
    diagnostics: tuple[Diagnostic, ...]  # that apply to every row
    claims_match: bool = True
    include_observations: bool = True  # whether to give intervals for a new observation
    interval_mcse: bool = False

    @property
    def _tail_probabilities(self) -> Array:
        return np.array([1 - self.level, 1 + self.level]) / 2

    def _collect_diagnostics(self, matched: MatchedEstimand) -> list[Diagnostic]:
        source = self.interval_posterior
        return [*matched.diagnostics, *matched.estimand.find_extrapolation(source.draws, source.log_weight)]

    def predict_rows(self, matched: MatchedEstimand) -> pd.DataFrame:
        """Return the table with one row for each row of `matched`."""
        estimand, diagnostics, is_calibrated = (
            matched.estimand,
            self._collect_diagnostics(matched),
            self.joint.for_intervals,
        )
        is_usable = ~matched.get_mask(*UNUSABLE_CODES)
        exact = estimand.observations.compute_exact_intervals(self._tail_probabilities) if is_calibrated else {}
        columns = self._collect_columns(
            partial(self._compute_row_columns, matched, exact), is_usable, matched.rows.level_count
        )
        if is_calibrated and isinstance(estimand, CombinedEstimand):
            tilted = self._collect_columns(
                partial(self._compute_pooled_intervals, self._build_tilt(estimand), None), is_usable
            )
            columns |= {name: tilted[name] for name in _INTERVAL_COLUMNS}
        if matched.mixture is not None:
            rows, row_weights = matched.mixture
            means = self.compute_combined_means(combine_rows(rows, matched.rows.index, row_weights[None]))
            columns["mean"], columns["mcse"] = means["mean"], means["mcse"]
        plug_ins = matched.plug_ins if self.claims_match else None
        _set_special_values(columns, diagnostics, estimand.fixed_bounds, plug_ins)
        is_positive = estimand.range is not Range.REAL
        return self._build_table(matched.rows.index, columns, diagnostics, plug_ins, is_positive, matched.is_aggregate)

    def predict_totals(
        self, totals: LinearCombination, observation_totals: LinearCombination | None = None
    ) -> pd.DataFrame:
        """Return the table of `totals`. `observation_totals` forms the same totals from new observations."""
        diagnostics = totals.combine_diagnostics(self._collect_diagnostics(totals.source))
        is_usable = ~get_mask(diagnostics, len(totals.index), *UNUSABLE_CODES)
        columns = self._collect_columns(
            partial(self._compute_pooled_intervals, self._build_tilt(totals), observation_totals), is_usable
        )
        for name, values in self.compute_combined_means(totals).items():
            columns[name][is_usable] = values[is_usable]
        columns["matched_sd"] *= totals.compute_error_ratios(totals.source.matching.central_point)
        plug_ins = totals.plug_ins if self.claims_match else None
        _set_special_values(columns, diagnostics, totals.fixed_bounds, plug_ins)
        is_positive = totals.source.estimand.range is not Range.REAL and not (totals.matrix.data < 0).any()
        return self._build_table(totals.index, columns, diagnostics, plug_ins, is_positive, is_aggregate=False)

    def _collect_columns(
        self, compute_chunk: Callable[[Array], ColumnArrays], is_usable: Array, group_size: int = 1
    ) -> ColumnArrays:
        """Return every column, from `compute_chunk` for the rows where `is_usable`, and NaN elsewhere."""
        columns = {
            name: np.full(len(is_usable), np.nan) for name in [*COLUMNS, *INTERVAL_MCSE_COLUMNS, *_WORKING_COLUMNS]
        }
        for indices, result in self._map_chunks(compute_chunk, np.flatnonzero(is_usable), group_size):
            for name, values in result.items():
                columns[name][indices] = values
        return columns

    def _map_chunks(
        self, compute_chunk: Callable[[Array], ColumnArrays], indices: Array, group_size: int
    ) -> Iterator[tuple[Array, ColumnArrays]]:
        """Yield each chunk of `indices` with its result. Each `group_size` consecutive rows stay in one chunk."""
        draw_count = max(len(source.log_weight) for source in (self.posterior, self.joint.posterior))
        element_count = (
            CHUNK_ELEMENT_COUNT if len(indices) * draw_count < _LARGE_JOB_ELEMENT_COUNT else _LARGE_CHUNK_ELEMENT_COUNT
        )
        index_chunks = [
            indices.reshape(-1, group_size)[chunk].ravel()
            for chunk in split_into_chunks(len(indices) // group_size, draw_count * group_size, element_count)
        ]
        # An edited program generates its rows sequentially, one block at a time.
        results = (
            map_in_threads(compute_chunk, index_chunks, warm_up=True)
            if self.claims_match
            else map(compute_chunk, index_chunks)
        )
        with show_progress("Predicting", len(indices)) as bar:
            for chunk, result in zip(index_chunks, results, strict=True):
                yield chunk, result
                bar.update(len(chunk))

    def _build_table(
        self,
        index: pd.Index,
        columns: ColumnArrays,
        diagnostics: list[Diagnostic],
        plug_ins: PlugIns | None,
        is_positive: bool,
        is_aggregate: bool,
    ) -> pd.DataFrame:
        model, row_count = self.joint.model, len(index)
        is_unmatched = get_mask(diagnostics, row_count, StatusCode.NOT_MATCHED)
        has_mean = ~get_mask(diagnostics, row_count, StatusCode.MEAN_INFINITE, StatusCode.MEAN_UNDECIDED)
        diagnostics = [each for each in diagnostics if each.code is not StatusCode.NOT_MATCHED]
        diagnostics = [*self.diagnostics, *diagnostics, *diagnose_draws(columns, has_mean)]
        if plug_ins is not None:
            is_infinite = np.isinf(columns["plug_in"]) & ~plug_ins.has_no_mle
            diagnostics += [
                *model.diagnostics,
                replace(model.matching.estimate.reason, mask=plug_ins.has_no_mle),
                Diagnostic(StatusCode.PLUG_IN_INFINITE, is_infinite),
            ]
            if model.spec.has_matching_prior and model.aggregate_target is not None and not is_aggregate:
                code = StatusCode.MATCHED_ON_AVERAGE if model.spec.is_averaged else StatusCode.MATCHED_FOR_TARGET
                diagnostics.append(Diagnostic(code))
            elif model.spec.has_matching_prior:
                diagnostics.append(Diagnostic(StatusCode.NOT_MATCHED, is_unmatched & ~is_infinite))
                is_explained = get_mask(diagnostics, row_count, StatusCode.CAP_MATTERS) | plug_ins.has_no_mle
                is_matched = ~(is_explained | is_infinite | is_unmatched)
                diagnostics += diagnose_match(columns, model.spec.prior, is_matched, is_positive)
        table = pd.DataFrame(
            {name: columns[name] for name in COLUMNS + INTERVAL_MCSE_COLUMNS * self.interval_mcse}, index
        )
        table["status"], table[CODES_COLUMN] = format_statuses(diagnostics, row_count)
        return table

    def _get_weights(self, weighted: WeightedValues, bound_increase: float = 0.0) -> Array:
        if weighted.log_weight is None:
            return self.posterior.weights
        return normalize_log_weights(weighted.compute_log_weights(bound_increase) + self.posterior.log_weight)

    def _compute_means(self, matched: MatchedEstimand, indices: Array) -> tuple[Array, Array, ColumnArrays]:
        """Return the values and weights at the draws of the rows at `indices`, and their means and working columns."""
        posterior, estimand = self.posterior, matched.estimand
        if matched.is_aggregate:  # its weight is already part of the posterior
            weighted = WeightedValues(matched.evaluate_at(indices, posterior.draws))
        else:
            weighted = matched.evaluate_weighted(indices, posterior.draws)
        weights = self._get_weights(weighted)
        values = estimand.reduce_variance(weighted.value) if posterior.chain_count else weighted.value
        means = posterior.compute_means(values, weights, estimand.get_linear_forms(indices))
        means = means if matched.rows.levels is None else means.normalize_groups(matched.rows.level_count)
        columns = {
            "mean": means.value,
            "batch_errors": means.batch_errors,
            "ess": np.broadcast_to(1 / np.vecdot(weights, weights) if posterior.chain_count else np.inf, len(indices)),
            "matched_sd": _SD_PER_DEVIATION * means.deviation,
            "weight_bound_shift": self._compute_weight_bound_shift(weighted, weights),
        }
        return weighted.value, weights, columns

    def _compute_weight_bound_shift(self, weighted: WeightedValues, weights: Array) -> Array:
        """Return how far each mean would shift if the weight bound were raised by _WEIGHT_BOUND_INCREASE."""
        shift = np.zeros(len(weighted.value))
        if weighted.log_weight is not None and weighted.max_log_weight is not None:
            indices = np.flatnonzero((weighted.log_weight > weighted.max_log_weight).any(1))
            bounded = WeightedValues(*(array[indices] for array in vars(weighted).values()))
            values = np.nan_to_num(bounded.value, posinf=0, neginf=0)
            shift[indices] = np.vecdot(values, self._get_weights(bounded, _WEIGHT_BOUND_INCREASE) - weights[indices])
        return shift

    def _compute_row_columns(
        self, matched: MatchedEstimand, exact_intervals: dict[str, Array], indices: Array
    ) -> ColumnArrays:
        values, weights, columns = self._compute_means(matched, indices)
        columns["mcse"] = MeanEstimates(columns["mean"], columns.pop("batch_errors")).mcse
        source, observations = self.joint.posterior, matched.estimand.observations
        if self.joint.for_intervals:
            weights = source.weights
            values = values if source.draws is self.posterior.draws else matched.evaluate_at(indices, source.draws)
        target_interval = compute_interval(
            source,
            values,
            weights,
            self._tail_probabilities,
            matched.estimand.get_linear_forms(indices),
            self.interval_mcse,
        )
        if "target" in exact_intervals:
            target_interval = Interval(
                exact_intervals["target"][indices],
                np.zeros((len(indices), 2)),
                np.zeros(len(indices)),
                target_interval.sorted_draws,
            )
        columns |= _build_interval_columns(target_interval)
        if self.include_observations and "observation" in exact_intervals:
            columns["lower"], columns["upper"] = exact_intervals["observation"][indices].T
        elif self.include_observations and observations.is_indicator:
            columns["lower"], columns["upper"] = 1.0 * (
                1 - np.vecdot(values, weights) < self._tail_probabilities[:, None]
            )
        elif self.include_observations:
            columns["lower"], columns["upper"] = compute_observation_quantiles(
                lambda subset, draw_indices: observations.get_distribution(indices[subset], source.draws, draw_indices),
                target_interval.sorted_draws,
                self._tail_probabilities,
                self.joint.model.family.is_count_valued,
                is_precise=not source.chain_count,
            ).T
        return columns

    def compute_combined_means(self, totals: LinearCombination) -> ColumnArrays:
        """Return the means of `totals`. The rows share their draws, so their errors are combined batch by batch."""
        matrix, is_usable = totals.matrix.tocsc(), ~totals.source.get_mask(*UNUSABLE_CODES)
        members = np.flatnonzero((np.diff(matrix.indptr) > 0) & is_usable)
        zeros = np.zeros(len(totals.index))
        sums = {"mean": zeros, "batch_errors": zeros[:, None], "weight_bound_shift": zeros}
        ess, sds = np.full(len(totals.source), np.inf), np.zeros(len(totals.source))
        for indices, columns in self._map_chunks(
            lambda chunk: self._compute_means(totals.source, chunk)[2], members, totals.source.rows.level_count
        ):
            sums = {name: total + matrix[:, indices] @ columns[name] for name, total in sums.items()}
            ess[indices], sds[indices] = columns["ess"], columns["matched_sd"]
        # A total's ESS is the weighted harmonic mean of those of its members.
        sums["ess"] = abs(matrix).sum(1) / (abs(matrix) @ (1 / ess))
        sums["matched_sd"] = abs(matrix) @ sds
        sums["mcse"] = MeanEstimates(sums["mean"], sums.pop("batch_errors")).mcse
        return sums

    def _build_tilt(self, targets: PooledTargets) -> PoolingTilt:
        spec = self.joint.model.spec
        is_matched = self.joint.for_intervals or (self.claims_match and spec.has_matching_prior and spec.each_row)
        return build_pooling_tilt(self.joint, targets) if is_matched else build_zero_tilt(self.joint, targets)

    def _compute_pooled_intervals(
        self, tilt: PoolingTilt, observation_totals: LinearCombination | None, total_indices: Array
    ) -> ColumnArrays:
        """Return the intervals of the totals at `total_indices`, each from the joint posterior under its tilt."""
        columns = {name: np.full(len(total_indices), np.nan) for name in [*_INTERVAL_COLUMNS, "lower", "upper"]}
        for indices, source, values, log_tilts in tilt.apply_separately(total_indices):
            weights = normalize_log_weights(source.log_weight + log_tilts)
            result = self._compute_conservative_intervals(
                source, values, weights, tilt.targets.limits[total_indices[indices]]
            )
            if observation_totals is not None:
                simulated, draw_indices = simulate_totals(
                    observation_totals, total_indices[indices], source, np.random.default_rng(0)
                )
                result["lower"], result["upper"] = (
                    SortedDraws(simulated, normalize_log_weights(log_tilts[:, draw_indices]))
                    .compute_quantiles(self._tail_probabilities)
                    .T
                )
            for name, column in (result | {"not_converged": not source.has_converged}).items():
                columns[name][indices] = column
        return columns

    def _compute_conservative_intervals(
        self, source: Posterior, values: Array, weights: Array, limits: Array
    ) -> ColumnArrays:
        """Return the intervals. An undefined value, as where two means are infinite, counts as beyond both bounds."""
        is_undefined = np.isnan(values)
        results = [
            _build_interval_columns(
                compute_interval(
                    source,
                    np.where(is_undefined, limit, values),
                    weights,
                    self._tail_probabilities,
                    None,
                    self.interval_mcse,
                )
            )
            for limit in limits.T[: 1 + is_undefined.any(), :, None]
        ]
        return results[0] | {name: results[-1][name] for name in ("mean_upper", "mean_upper_mcse")}


def _set_special_values(
    columns: ColumnArrays, diagnostics: list[Diagnostic], fixed_bounds: Array, plug_ins: PlugIns | None
) -> None:
    """Set the entries of `columns` that do not come from the draws."""
    is_usable = ~get_mask(diagnostics, len(fixed_bounds), *UNUSABLE_CODES)
    for code, mean in ((StatusCode.MEAN_UNDECIDED, np.nan), (StatusCode.MEAN_INFINITE, np.inf)):
        mask = get_mask(diagnostics, len(is_usable), code)
        columns["mean"][mask & is_usable], columns["mcse"][mask] = mean, np.nan
    for name, bounds in zip(("mean_lower", "mean_upper"), fixed_bounds.T, strict=True):
        is_fixed = is_usable & ~np.isnan(bounds)
        columns[name][is_fixed], columns[f"{name}_mcse"][is_fixed] = bounds[is_fixed], 0.0
    if plug_ins is not None:
        columns["plug_in"] = np.where(is_usable, plug_ins.value, np.nan)
        columns["plug_in_corrected"] = np.where(is_usable, plug_ins.corrected, np.nan)


def _build_interval_columns(target_interval: Interval) -> ColumnArrays:
    columns = dict(
        zip(
            ["mean_lower", "mean_upper", *INTERVAL_MCSE_COLUMNS],
            [*target_interval.bounds.T, *target_interval.mcse.T],
            strict=True,
        )
    )
    return columns | {
        "unresolved": target_interval.is_unresolved,
        "interval_sd": target_interval.sorted_draws.compute_robust_sd(),
    }
