"""Diagnostics for predictions from censored or truncated data that depend on an unobserved part of the distribution."""

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import ObservationModel
from pmmstan.data.censoring import Censoring
from pmmstan.data.design import Design, NewRows
from pmmstan.families.distributions import Distribution
from pmmstan.families.support_points import discretize_distribution
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.weighted import resample_indices
from pmmstan.spec import Spec

MAX_TRUNCATED_FRACTION = 0.4  # the bias is still removed with a third truncated, and not with half
_TAIL_PROBABILITY = 0.01  # small, because a sample that passes the check at random also has too high a mean
_DRAW_COUNT = 1000  # estimates that probability with a relative error of a third
_MIN_COVERING_FRACTION = 0.1  # of the rows, whose truncation intervals must cover a value for it to be observable
_MAX_LEVEL_COUNT = 6  # distinct values of a column that is treated as a factor
_MIN_GROUP_SIZE = 5  # training observations at a row's levels, for only those to be used


def find_unobserved(
    observations: ObservationModel, draws: Draws, log_weights: Array, observed_range: Array
) -> Diagnostic:
    """Flag the rows where the posterior allows more than MAX_TRUNCATED_FRACTION outside `observed_range`."""
    draws, probabilities = draws.take(resample_indices(log_weights, _DRAW_COUNT)), np.zeros(len(observed_range))
    for chunk in split_into_chunks(len(observed_range), _DRAW_COUNT):
        distribution = observations.get_distribution(np.arange(len(observed_range))[chunk], draws)
        assert distribution is not None
        cdf_low, cdf_high = (
            np.nan_to_num(distribution.cdf(observed_range[chunk, k, None]), nan=float(k)) for k in (0, 1)
        )
        probabilities[chunk] = np.mean(cdf_high - cdf_low < 1 - MAX_TRUNCATED_FRACTION, axis=1)
    detail = f"the data cannot rule out that over {MAX_TRUNCATED_FRACTION:.0%} of the distribution is truncated away"
    return Diagnostic(StatusCode.MOSTLY_UNSEEN, probabilities > _TAIL_PROBABILITY, detail)


def find_extrapolated(
    censoring: Censoring, observed_range: Array, distribution: Distribution, spec: Spec, values: Array
) -> list[Diagnostic]:
    """Flag the rows whose target, in `values`, is mostly determined beyond `observed_range`."""
    if not (censoring.kind_masks["above"].any() or censoring.kind_masks["between"].any()):
        return []
    location_text = (
        "beyond the last observation" if censoring.kind_masks["above"].any() else "in one wide interval or beyond it"
    )
    is_extrapolated = _is_mostly_beyond(observed_range[:, 2:], distribution, spec, values)
    detail = f"most of this is {location_text}, so try targets.limited_mean({{:g}})"
    return [
        Diagnostic(StatusCode.MOSTLY_TAIL, is_extrapolated & (observed_range[:, 2] == bound), detail.format(bound))
        for bound in np.unique(observed_range[is_extrapolated, 2])
    ]


def find_observed_range(design: Design, censoring: Censoring, new_rows: NewRows) -> Array:
    """Return each new row's truncation bounds and largest observed value, from the training rows at its levels."""
    weights = design.freq_weights

    def compute_range(rows: Array) -> list[float]:
        bounds = ((censoring.window_low, _MIN_COVERING_FRACTION), (censoring.window_high, 1 - _MIN_COVERING_FRACTION))
        truncation_bounds = (
            np.quantile(bound[rows], fraction, method="inverted_cdf", weights=weights[rows])
            for bound, fraction in bounds
        )
        return [*truncation_bounds, np.where(censoring.kind_masks["between"], censoring.low, censoring.y)[rows].max()]

    training_columns, new_columns = (
        np.hstack([rows.X, *(other.X for other in rows.other_matrices.values())]) for rows in (design, new_rows)
    )
    is_discrete = [len(np.unique(column)) <= _MAX_LEVEL_COUNT for column in training_columns.T]
    level_values = np.vstack([training_columns, new_columns])[:, is_discrete].astype(
        np.float32
    )  # a transform may round otherwise for new rows
    group_keys = pd.util.hash_pandas_object(pd.DataFrame(level_values).assign(all=0), index=False).to_numpy()
    observed_range = np.tile(compute_range(np.arange(len(training_columns))), (len(new_columns), 1))
    training_groups, new_groups = (
        pd.Series(keys).groupby(keys).indices for keys in np.split(group_keys, [len(training_columns)])
    )
    for key in training_groups.keys() & new_groups.keys():
        if weights[training_groups[key]].sum() >= _MIN_GROUP_SIZE:
            observed_range[new_groups[key]] = compute_range(training_groups[key])
    return observed_range


def _is_mostly_beyond(bounds: Array, distribution: Distribution, spec: Spec, values: Array) -> Array:
    """Return whether each row's target would fall by over half if the response were clipped at `bounds`."""
    target = spec.target
    if target.kind in ("exceedance", "expectation", "expression"):
        return np.zeros(len(bounds), dtype=bool)
    if not spec.family.support_bounds[0].is_nonnegative:  # with no origin for a ratio, compare probabilities
        return np.ravel(distribution.cdf(bounds) < 0.5) & (values > bounds[:, 0])
    if target.kind == "quantile":
        return bounds[:, 0] < values / 2
    y, probabilities = discretize_distribution(distribution, spec.family.discrete)
    lower = target.argument if target.kind == "layer" else 0.0
    upper = (target.upper if target.kind == "layer" else target.argument) or np.inf
    limits = np.minimum(bounds, upper)
    limited = np.minimum(y, limits) - lower
    limited_means = np.vecdot(limited.clip(min=0), probabilities)
    return limited_means < values / 2 * (bounds[:, 0] < upper)


def get_target_range(spec: Spec) -> tuple[float, float]:
    """Return the lower and upper bounds of the target."""
    lower, upper = (float(bound.subs(spec.family.constants)) for bound in spec.family.support_bounds)
    if spec.target.kind == "exceedance":
        return 0.0, 1.0
    if spec.target.kind == "layer":
        return 0.0, (spec.target.upper or upper) - (spec.target.argument or 0.0)
    if spec.target.kind == "expectation":
        return -np.inf, np.inf
    return lower, min(upper, spec.target.argument or 0.0) if spec.target.kind == "limited_mean" else upper
