"""Selects the number of draws and the adaptation options of NUTS."""

from collections.abc import Collection
from typing import Any

import numpy as np

from pmmstan.base.model import BoundModel
from pmmstan.engines.interface import StanRun
from pmmstan.numerics.control_variates import compute_min_draw_count

type SamplerConfig = dict[str, Any]

CHAIN_COUNT = 4
MIN_DRAW_COUNT, DEFAULT_DRAW_COUNT, MAX_DRAW_COUNT = 250, 400, 1000  # per chain
_DRAW_COUNT_IF_COSTLY = 180  # the minimum that leaves three draws beyond each bound of a 99% interval
LONG_TAIL_DRAW_COUNT = 4000  # few draws reach a long tail, and they determine its contribution to a mean
EDITED_PROGRAM_CONFIG: SamplerConfig = {
    "chains": CHAIN_COUNT,
    "iter_warmup": 500,
    "iter_sampling": MAX_DRAW_COUNT,
}
_COST_BUDGET = 6e5  # draws per chain, times `gradient_cost`
_LONG_TAIL_COST_BUDGET = 6 * _COST_BUDGET  # allows LONG_TAIL_DRAW_COUNT for up to about 400 rows
_MAX_BUDGET_FACTOR = 4  # for heavy censoring: censored rows add cost, but do not shorten the tail
_HIGH_GRADIENT_COST = 1e4  # above this, sampling takes most of a fit's time
_SHORT_TRAJECTORY_ROW_COUNT = 15  # rows per parameter from which three leapfrog steps cross the posterior
_UNSKEWED_ROW_COUNT = 30  # rows per parameter from which higher-degree control variates need no extra draws
_LOW_VARIANCE_ROW_COUNT = 80  # rows per parameter from which the intervals, not the means, set the draw count
_MAX_CUBIC_DIMENSION = 7  # up to this many parameters, cubic control variates are affordable despite skewness
_MODERATE_NONLINEARITY = 0.12  # above this, a short run or one with few draws underestimates its errors
_HIGH_NONLINEARITY = 0.3  # above this, a run with DEFAULT_DRAW_COUNT does too
_MAX_WHITENED_SD = 1.6  # of any coordinate, in a posterior that is near normal
_LONG_TRAJECTORY_STEP_COUNT = 20  # leapfrog steps
_STEP_OVERHEAD, _MAX_RUN_COST = 300, 2e8  # in the units of `gradient_cost`


def build_conservative_config(model: BoundModel, has_long_tails: bool = False) -> SamplerConfig:
    """Return a configuration with as many draws as the budget allows, and enough for linear control variates."""
    budget_factor = min(
        model.likelihood.observation_count / max(model.likelihood.informative_count, 1.0), _MAX_BUDGET_FACTOR
    )
    budget, max_draw_count = (
        (budget_factor * _LONG_TAIL_COST_BUDGET, LONG_TAIL_DRAW_COUNT)
        if has_long_tails
        else (_COST_BUDGET, MAX_DRAW_COUNT)
    )
    dimension = len(model.names)
    draw_count = int(np.clip(budget / max(model.program.traits.gradient_cost, 1.0), MIN_DRAW_COUNT, max_draw_count))
    # With the control variates for skewness, there are two or three times as many as the linear ones.
    skewness_draw_count = min(_count_required_draws(3 * dimension, 1), DEFAULT_DRAW_COUNT) * (
        _count_required_draws(2 * dimension, 1) <= DEFAULT_DRAW_COUNT
    )
    draw_count = max(draw_count, _count_required_draws(dimension, 1), skewness_draw_count)
    config = {"chains": CHAIN_COUNT, "iter_warmup": 200, "iter_sampling": draw_count, "adapt_delta": 0.85}
    return config | {"metric": "dense_e" if dimension < 6 else "diag_e"}


def build_initial_config(model: BoundModel, has_long_tails: bool) -> SamplerConfig:
    """Return the first configuration: a unit metric, short warm-up and short trajectories if near normal."""
    conservative, dimension = build_conservative_config(model), len(model.names)
    rows_per_parameter = model.likelihood.informative_count / dimension
    min_row_count = model.program.traits.short_run_row_counts[conservative["iter_sampling"] < MAX_DRAW_COUNT]
    if has_long_tails and model.matching.estimate.parameters is not None:
        return build_conservative_config(model, has_long_tails=True)
    if rows_per_parameter < min_row_count or model.matching.estimate.parameters is None:
        return conservative
    config = {"chains": CHAIN_COUNT, "iter_warmup": 30, "metric": "unit_e", "step_size": 0.7}
    # Longer trajectories mostly improve the linear part of a mean, which the control variates remove anyway.
    config["max_treedepth"] = 2 if dimension < 30 and rows_per_parameter >= _SHORT_TRAJECTORY_ROW_COUNT else 3
    if rows_per_parameter >= _LOW_VARIANCE_ROW_COUNT and model.program.traits.gradient_cost > _HIGH_GRADIENT_COST:
        draw_count = min(
            conservative["iter_sampling"], max(_DRAW_COUNT_IF_COSTLY, _count_required_draws(3 * dimension, 1))
        )
        return config | {"iter_warmup": 25, "iter_sampling": draw_count}
    draw_count = min(
        conservative["iter_sampling"],
        max(_select_draw_count(model, rows_per_parameter), _count_required_draws(dimension, 1)),
    )
    # Extra draws are worth their cost if they allow quadratic control variates.
    if (
        draw_count < (quadratic_draw_count := _count_required_draws(dimension, 2)) <= MAX_DRAW_COUNT
        and rows_per_parameter >= _UNSKEWED_ROW_COUNT
    ):
        draw_count = quadratic_draw_count
    return config | {"iter_sampling": draw_count}


def _select_draw_count(model: BoundModel, rows_per_parameter: float) -> int:
    """Return DEFAULT_DRAW_COUNT, or more if the posterior is skewed and has few parameters."""
    if rows_per_parameter >= _UNSKEWED_ROW_COUNT or len(model.names) > _MAX_CUBIC_DIMENSION:
        return DEFAULT_DRAW_COUNT
    if model.program.traits.has_uneven_weights:
        return MAX_DRAW_COUNT
    return max(DEFAULT_DRAW_COUNT, _count_required_draws(len(model.names), 3, is_skewed=True))


def _count_required_draws(dimension: int, degree: int, is_skewed: bool = False) -> int:
    """Return the number of draws per chain that control variates of `degree` need."""
    return int(min(compute_min_draw_count(dimension, degree, is_skewed) / CHAIN_COUNT, 1e9)) + 10


def is_short_run(config: SamplerConfig) -> bool:
    return config.get("metric") == "unit_e"


def build_next_config(
    model: BoundModel, config: SamplerConfig, run: StanRun, nonlinearity: float, failed_checks: Collection[str]
) -> SamplerConfig:
    """Return `config` if another run would gain nothing, and otherwise a configuration that is not a short run."""
    # One parameter has no ridge, and quadrature handles its tails.
    nonlinearity = nonlinearity if len(model.names) > 1 else 0.0
    # Short trajectories seldom explore a long tail, so its contribution to the error would be missed.
    if is_short_run(config) and (
        nonlinearity > _MODERATE_NONLINEARITY or run.position.std((0, 1)).max() > _MAX_WHITENED_SD
    ):
        return build_conservative_config(model, has_long_tails=nonlinearity > _MODERATE_NONLINEARITY)
    escalated = _escalate_config(config, failed_checks) if failed_checks else config
    is_nonlinear = nonlinearity > (
        _MODERATE_NONLINEARITY if config["iter_sampling"] < DEFAULT_DRAW_COUNT else _HIGH_NONLINEARITY
    )
    candidates, long_draw_count = (
        [escalated],
        build_conservative_config(model, has_long_tails=True)["iter_sampling"] if is_nonlinear else 0,
    )
    if long_draw_count > max(2 * config["iter_sampling"], escalated["iter_sampling"]):
        candidates.insert(0, escalated | {"iter_sampling": long_draw_count})
    return next((candidate for candidate in candidates if not _is_too_costly(model, run, candidate)), config)


def _escalate_config(config: SamplerConfig, failed_checks: Collection[str]) -> SamplerConfig:
    """Return `config` with a longer warm-up, and with the remedy for each of `failed_checks`."""
    metric = "diag_e" if is_short_run(config) else config.get("metric", "diag_e")
    result = config | {"iter_warmup": max(300, 2 * config["iter_warmup"]), "metric": metric, "max_treedepth": 10}
    if "divergences" in failed_checks:
        result["adapt_delta"] = 0.97 if config.get("adapt_delta", 0.8) < 0.97 else 0.997
    if "rhat" in failed_checks or "ess" in failed_checks:
        result["iter_sampling"] = 3 * config["iter_sampling"]
    return result


def _is_too_costly(model: BoundModel, run: StanRun, config: SamplerConfig) -> bool:
    """Return whether `config` exceeds _MAX_RUN_COST with long trajectories, which indicate ridges no tuning fixes."""
    step_count, iteration_count = (
        run.stats["n_steps"].mean(),
        config["chains"] * (config["iter_warmup"] + config["iter_sampling"]),
    )
    return bool(
        step_count > _LONG_TRAJECTORY_STEP_COUNT
        and step_count * iteration_count * (_STEP_OVERHEAD + model.program.traits.gradient_cost) > _MAX_RUN_COST
    )
