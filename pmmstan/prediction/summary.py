"""The parameter table of `Fit.summary`."""

import numpy as np
import pandas as pd

from pmmstan.base.model import BoundModel
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.convergence import compute_rhat_and_ess
from pmmstan.numerics.weighted import SortedDraws
from pmmstan.posterior.intervals import compute_interval
from pmmstan.posterior.sample import Posterior


def get_parameter_columns(model: BoundModel, posterior: Posterior, added_names: tuple[str, ...]) -> dict[str, Array]:
    """Return each parameter's draws by its public name, followed by those of an edit's `added_names`."""
    parameters = posterior.draws.parameters
    columns = dict(zip(model.names, parameters.T, strict=True)) if parameters.shape[1] == len(model.names) else {}
    for name in added_names:
        array = posterior.variables[name]
        for index in np.ndindex(array.shape[2:]):
            label = f"{name}[{','.join(str(k + 1) for k in index)}]" if index else name
            columns[label + " (added)" * (label in columns)] = array[(..., *index)].ravel()
    return columns


def summarize_parameters(
    model: BoundModel,
    posterior: Posterior,
    interval_posterior: Posterior,
    added_names: tuple[str, ...] | None,
    level: float,
) -> pd.DataFrame:
    """Return the table of `Fit.summary`. `added_names` is None if the program is not edited."""
    columns = get_parameter_columns(model, posterior, added_names or ())
    values = np.array(list(columns.values()))
    means = posterior.compute_means(values)
    table = pd.DataFrame({"mean": means.value, "mcse": means.mcse}, index=list(columns))
    table["sd"] = np.sqrt((values - means.value[:, None]) ** 2 @ posterior.weights)
    table["median"] = SortedDraws(values, posterior.weights).compute_quantiles(np.array([0.5]))[:, 0]
    interval_values = np.array(list(get_parameter_columns(model, interval_posterior, added_names or ()).values()))
    probabilities, weights = np.array([1 - level, 1 + level]) / 2, interval_posterior.weights
    table[["lower", "upper"]] = compute_interval(
        interval_posterior, interval_values, weights, probabilities, None, include_mcse=False
    ).bounds
    if added_names is None:
        lacks_mean, lacks_variance = (
            np.broadcast_to(model.existence.find_infinite_moments(k), len(table)) for k in (1, 2)
        )
        table.loc[lacks_mean, ["mean", "mcse"]] = np.inf, np.nan
        table.loc[lacks_variance, "sd"] = np.inf
    names = list(model.names)
    table["mle"] = pd.Series(model.matching.estimate.compute_limits(), index=names)
    table["jeffreys_mode"] = pd.Series(model.interval_density.prior.mode_parameters, index=names)
    table["r_hat"] = table["ess"] = np.nan
    if posterior.chain_count:
        table["r_hat"], table["ess"] = compute_rhat_and_ess(values.T.reshape(posterior.chain_count, -1, len(values)))
    for name, value in model.fixed_estimates.items():
        table.loc[name, "mle"] = value
    return table
