"""Joint draws of new observations, or of their totals."""

from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.diagnostics import UNUSABLE_CODES, StatusCode, get_mask
from pmmstan.data.row_selection import issue_warning
from pmmstan.data.table import convert_to_frame
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.families.multivariate import draw_vectors
from pmmstan.numerics.arrays import split_into_chunks
from pmmstan.numerics.weighted import compute_relative_ess
from pmmstan.posterior.joint import JointPosterior
from pmmstan.posterior.sample import Posterior
from pmmstan.prediction.aggregation import aggregate_rows
from pmmstan.prediction.fitted import FittedModel
from pmmstan.prediction.total_draws import center_posterior, simulate_totals

MAX_DRAWN_ELEMENT_COUNT = 200_000_000
_MAX_CENTERING_ERROR = 0.03  # in posterior standard deviations; thousands of draws would reveal a larger one
_MIN_CENTERING_RELATIVE_ESS = 0.02
_NO_DISTRIBUTION_MESSAGE = "This fit has no distribution for a new observation: its target or its edit defines none."


def draw_new_observations(
    fitted: FittedModel, source: Posterior, newdata: Any, generator: np.random.Generator
) -> pd.DataFrame:
    """Return one new observation for each resampled draw of `source` and each row of `newdata`."""
    targets = fitted.select_estimand(newdata)
    indices, index, observations = np.arange(len(targets)), targets.rows.index, targets.estimand.observations
    if newdata is not None and not fitted.model.has_rows and len(targets) == 1:
        index = convert_to_frame(newdata).index
        indices = np.zeros(len(index), dtype=int)
    draws = source.draws.take(source.resampled_indices)
    _validate_element_count(len(indices) * len(source.resampled_indices))
    if targets.rows.levels is not None and observations.get_distribution(indices[:0], draws) is not None:
        return observations.draw_labels(draws.parameters, generator)
    values = np.full((len(indices), len(source.resampled_indices)), np.nan)
    if fitted.model.family.metadata.components:
        values = draw_vectors(fitted.spec.family, draws.parameters, generator).T
    else:
        for chunk in split_into_chunks(len(indices), len(source.resampled_indices), 2**14):
            draw_indices = np.broadcast_to(np.arange(len(source.resampled_indices)), values[chunk].shape)
            if (distribution := observations.get_distribution(indices[chunk], draws, draw_indices)) is None:
                raise ModelError(_NO_DISTRIBUTION_MESSAGE)
            values[chunk] = distribution.draw_values(generator)
    values[(targets.rows.is_missing | targets.rows.is_inestimable)[indices]] = np.nan
    return pd.DataFrame(values.T, columns=index)


def draw_new_totals(
    fitted: FittedModel, joint: JointPosterior, newdata: Any, aggregate: str, by: Any, generator: np.random.Generator
) -> pd.DataFrame:
    """Return draws of the totals, centered on their reported means. The target of `fitted` must be the mean."""
    rows, source = fitted.build_rows(newdata), joint.posterior
    totals, observation_totals = aggregate_rows(rows, fitted.read_group_labels(newdata, by), aggregate)
    if (
        rows.estimand.observations.get_distribution(np.arange(rows.rows.level_count), source.draws.take(slice(1)))
        is None
    ):
        raise ModelError(_NO_DISTRIBUTION_MESSAGE)
    _validate_element_count(len(totals.index) * len(source.log_weight))
    diagnostics, total_count = totals.combine_diagnostics(rows.diagnostics), len(totals.index)
    indices = np.flatnonzero(~get_mask(diagnostics, total_count, *UNUSABLE_CODES))
    has_mean = ~get_mask(diagnostics, total_count, StatusCode.MEAN_INFINITE, StatusCode.MEAN_UNDECIDED)
    means = np.where(has_mean, fitted.build_predictor(0.5, "calibrated").compute_combined_means(totals)["mean"], np.nan)
    source, centering_errors = center_posterior(
        joint, totals, indices, means[indices], can_sample=not fitted.result.edit
    )
    log_weight = source.log_weight
    if (centering_errors > _MAX_CENTERING_ERROR).any() or compute_relative_ess(
        log_weight
    ) < _MIN_CENTERING_RELATIVE_ESS:
        worst_labels = totals.index[indices[centering_errors >= min(_MAX_CENTERING_ERROR, centering_errors.max())]]
        issue_warning(
            f"The draws of {format_names(worst_labels)} could not be centred well: their averages differ "
            "from the means by "
            f"up to {centering_errors.max():.2f} sd, and the effective sample size is "
            f"{compute_relative_ess(log_weight):.0%} of the posterior draws. Use fewer groups."
        )
    simulated = simulate_totals(observation_totals, indices, source, generator)[0]
    values = np.full((len(totals.index), simulated.shape[1]), np.nan)
    values[indices] = generator.permutation(simulated, axis=1)
    return pd.DataFrame(values.T, columns=totals.index)


def _validate_element_count(element_count: int) -> None:
    if element_count > MAX_DRAWN_ELEMENT_COUNT:
        raise DataError(
            f"That is {element_count:,} draws; the limit is {MAX_DRAWN_ELEMENT_COUNT:,}. Pass fewer rows at a time."
        )
