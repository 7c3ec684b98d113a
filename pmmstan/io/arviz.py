"""Export of a fit to an xarray DataTree with ArviZ's groups."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.draws import Draws
from pmmstan.base.model import BoundModel
from pmmstan.base.responses import PointwiseObservations
from pmmstan.errors import DataError
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.posterior.inference import InferenceResult
from pmmstan.posterior.sample import Posterior
from pmmstan.posterior.sampler_config import CHAIN_COUNT
from pmmstan.prediction.summary import get_parameter_columns
from pmmstan.version import __version__

MAX_ELEMENT_COUNT = 100_000_000  # draws times observed values; two arrays of this size take 1.6 GB
MAX_TABULATED_ELEMENT_COUNT = 4_000_000  # applies if each element needs its own tabulated CDF

_SAMPLE_DIMENSIONS = ("chain", "draw")
# The dimensions used here, and those that ArviZ adds as it summarises and plots.
_RESERVED_NAMES = frozenset(
    {*_SAMPLE_DIMENSIONS, "observation", "component", "sample", "__sample__", "metric", "summary", "quantile"}
    | {"hdi", "ci_bound", "plot_axis", "kde_dim", "hist_dim", "ecdf_dim", "column", "row", "model"}
)


def build_data_tree(model: BoundModel, result: InferenceResult, posterior: Posterior, draws_prior: str) -> Any:
    import xarray as xr

    edit = result.edit
    resampled_indices = posterior.resampled_indices.reshape(posterior.chain_count or CHAIN_COUNT, -1)
    draws = posterior.draws.take(resampled_indices.ravel())
    has_known_likelihood = edit is None or (
        draws.parameters.shape[1] == len(model.names) and edit.invariants.likelihood
    )
    row_indices, powers = _expand_frequency_weights(model, resampled_indices.size if has_known_likelihood else 1)
    observations = model.responses.select_observations(row_indices)

    columns = get_parameter_columns(model, posterior, edit.added_names if edit else ())
    stats = posterior.stats or {"diverging": np.zeros(len(posterior.log_weight), dtype=bool)}
    (response,) = _sanitize_names([observations.name])
    axes = ("observation", "component")[: observations.observed.ndim]
    groups: dict[str, dict[str, Any]] = {
        "posterior": {
            name: (_SAMPLE_DIMENSIONS, values[resampled_indices])
            for name, values in zip(_sanitize_names(columns), columns.values(), strict=True)
        },
        "sample_stats": {
            name: (_SAMPLE_DIMENSIONS, values.ravel()[resampled_indices]) for name, values in stats.items()
        },
        "observed_data": {response: (axes, _cast_counts(observations.observed, observations.is_count))},
    }
    if (censoring := model.data.censoring and model.data.censoring[row_indices]) is not None:
        bound_names = ("low", "high", *("window_low", "window_high") * censoring.is_truncated)
        groups["observed_data"] |= {
            f"{response}_{bound_name}": (axes, getattr(censoring, bound_name)) for bound_name in bound_names
        }
    if has_known_likelihood:
        log_likelihood, predictive = _evaluate_pointwise(observations, draws, result.seed)
        log_likelihood *= powers
        predictive = _cast_counts(predictive, observations.is_count).reshape(
            *resampled_indices.shape, *observations.observed.shape
        )
        if not model.family.metadata.is_quasi_likelihood:
            groups["log_likelihood"] = {
                response: ((*_SAMPLE_DIMENSIONS, axes[0]), log_likelihood.reshape(*resampled_indices.shape, -1))
            }
        groups["posterior_predictive"] = {response: ((*_SAMPLE_DIMENSIONS, *axes), predictive)}

    labels: dict[str, Any] = {
        "chain": np.arange(resampled_indices.shape[0]),
        "draw": np.arange(resampled_indices.shape[1]),
        "observation": _build_observation_coordinate(model.data.index[row_indices]),
        "component": np.array(model.data.response_columns),
    }
    attrs = {
        "prior": draws_prior,
        "inference_library": "pmmstan",
        "inference_library_version": __version__,
    }
    datasets: dict[str, Any] = {}
    for name, variables in groups.items():
        dataset = xr.Dataset(variables, attrs=attrs)
        datasets[name] = dataset.assign_coords({axis: labels[str(axis)] for axis in dataset.dims})
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **datasets})


def _expand_frequency_weights(model: BoundModel, draw_count: int) -> tuple[Array, Array]:
    """Return each observation's training row index, and the exponent of its density (a fractional weight, or 1)."""
    data, family = model.data, model.family
    weights = data.freq_weights
    has_integer_weights = bool((weights == np.round(weights)).all())
    observation_count = weights.sum() if has_integer_weights else len(weights)
    is_tabulated = family.metadata.scipy_distribution is None and model.has_rows
    max_element_count = MAX_TABULATED_ELEMENT_COUNT if is_tabulated else MAX_ELEMENT_COUNT
    if (element_count := draw_count * observation_count * len(family.response_symbols)) > max_element_count:
        raise DataError(
            f"{draw_count:,} draws of {observation_count:,.0f} observations make {element_count:,.0f} values, and "
            f"the limit of to_arviz() for this model is {max_element_count:,}. Fit with a smaller iter_sampling, or "
            "take the parameters from fit.draws."
        )
    row_indices = np.arange(len(weights))
    return (np.repeat(row_indices, weights.astype(int)), np.ones(1)) if has_integer_weights else (row_indices, weights)


def _evaluate_pointwise(observations: PointwiseObservations, draws: Draws, seed: int) -> tuple[Array, Array]:
    """Return each observation's log density and one predictive value, at each of `draws`."""
    generator, shape = np.random.default_rng(seed), (len(draws.parameters), *observations.observed.shape)
    log_density, predictive = np.empty(shape[:2]), np.empty(shape)
    with np.errstate(all="ignore"):
        for chunk in split_into_chunks(shape[0], len(observations.observed), 2**14):
            log_density[chunk], predictive[chunk] = observations.evaluate_at(draws.take(chunk), generator)
    return log_density, predictive


def _cast_counts(values: Array, is_count: bool) -> Array:
    """Return finite counts as int64, because ArviZ identifies discrete data by dtype."""
    return np.rint(values).astype(np.int64) if is_count and np.isfinite(values).all() else values


def _sanitize_names(names: Iterable[str]) -> list[str]:
    """Return `names` without slashes, which NetCDF and DataTree read as paths, or clashes with dimension names."""
    names = list(names)
    used_names, valid_names = {*names, *_RESERVED_NAMES}, []
    for name in names:
        if "/" in name or name in _RESERVED_NAMES:
            name = name.replace("/", "÷")
            while name in used_names:
                name += "_"
            used_names.add(name)
        valid_names.append(name)
    return valid_names


def _build_observation_coordinate(index: pd.Index) -> tuple[str, Array, dict[str, str]]:
    """Return the index, where ArviZ can select by it and NetCDF can hold it; otherwise positions."""
    labels: Array = np.arange(len(index))
    attrs: dict[str, str] = {}
    if index.nlevels == 1 and index.is_unique and not index.hasnans:
        index = pd.Index(index.to_numpy()).infer_objects()  # without a nullable, categorical or Arrow dtype
        if isinstance(index, pd.PeriodIndex):
            index = index.astype(str)
        elif index.inferred_type == "date":
            index = pd.DatetimeIndex(index)
        elif isinstance(index, pd.DatetimeIndex) and index.tz is not None:
            # xarray cannot write a time zone to NetCDF.
            index, attrs = index.tz_convert(None), {"time_zone": str(index.tz)}
        if index.dtype.kind in "iufmM":
            labels = index.to_numpy()
        elif index.inferred_type == "string":
            labels = index.to_numpy(dtype=str)
    return "observation", labels, attrs
