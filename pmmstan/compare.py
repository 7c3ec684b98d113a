"""Comparison of one model's predictions under several priors."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pmmstan.base.model import BoundModel
from pmmstan.data.table import convert_to_frame
from pmmstan.engines.options import validate_sampler_options
from pmmstan.engines.selection import ENGINES, compile_in_parallel
from pmmstan.errors import DataError, ModelError, PmmError, PosteriorError, format_names
from pmmstan.likelihood.binding import bind_model, detect_censoring
from pmmstan.model import Model
from pmmstan.prediction.fitted import validate_level
from pmmstan.prediction.table import COLUMNS
from pmmstan.spec import PRIOR_PROPERTIES, Spec, validate_choice

ALL_PRIORS = tuple(PRIOR_PROPERTIES)


def compare_priors(
    model: Model,
    data: Any,
    newdata: Any = None,
    *,
    priors: Iterable[str] = ALL_PRIORS,
    seed: int | None = None,
    level: float = 0.95,
    intervals: str = "calibrated",
    **fit_options: Any,
) -> pd.DataFrame:
    """Fit one data set under several priors, and concatenate their predictions.

    Parameters
    ----------
    model
        The model. Its `prior` is ignored.
    data, seed
        As for `Model.fit`.
    newdata, level, intervals
        As for `Fit.predict`. Calibrated intervals use the same interval prior for all of `priors`.
    priors
        The names of the priors.
    **fit_options
        Options of `Model.fit`, such as `engine`. A model with one unknown parameter is fitted by quadrature, unless
        `method`, `engine` or a sampler option is given.

    Returns
    -------
    DataFrame
        `prior`, `row` (the label of the predicted row), and the columns of `Fit.predict`. A prior that does
        not exist for the model, or whose posterior is improper, has NaN, with the reason in `status`.

    Raises
    ------
    ModelError, DataError
        If an option is invalid, or `data` or `newdata` is incompatible with the model.

    Examples
    --------
    >>> table = compare_priors(Model(family="exponential"), [1.0, 2.0, 6.0], priors=["pmm", "jeffreys"])
    >>> print(table[["prior", "mean", "plug_in"]].round(4))
          prior  mean  plug_in
    0       pmm   3.0      3.0
    1  jeffreys   4.5      3.0
    """
    names, predict_options = validate_prior_names(priors), validate_interval_options(level, intervals)
    weights = fit_options.get("freq_weights"), fit_options.get("var_weights")
    try:
        baseline = bind_baseline(get_spec(model), data, *weights)
    except PosteriorError as error:  # every prior's intervals need this posterior
        index = pd.RangeIndex(1) if newdata is None else convert_to_frame(newdata).index
        return _stack_predictions(dict.fromkeys(names, error), index)
    options = resolve_fit_options(fit_options, len(baseline.names))
    index = baseline.select_estimand(newdata).rows.index
    bound_models = {
        name: bind_prior(baseline.spec if baseline.spec.censoring else model.spec, name, baseline) for name in names
    }
    if options["method"] == "nuts":
        programs = (
            candidate.program.source.body for candidate in bound_models.values() if isinstance(candidate, BoundModel)
        )
        compile_in_parallel(programs, options.get("engine", "auto"), _select_sampler_options(options))

    def predict_under_prior(name: str) -> pd.DataFrame | PmmError:
        if isinstance(bound_model := bound_models[name], PmmError):
            return bound_model
        try:
            return (
                Model.from_spec(bound_model.spec)
                .fit(baseline.data.frame, seed=seed, **options)
                .predict(newdata, **predict_options)
            )
        except PosteriorError as error:
            return error

    return _stack_predictions({name: predict_under_prior(name) for name in names}, index)


def _stack_predictions(results: Mapping[str, pd.DataFrame | PmmError], index: pd.Index) -> pd.DataFrame:
    """Concatenate the tables in `results`; an error becomes rows of NaN with its message as `status`."""
    index = next((table.index for table in results.values() if isinstance(table, pd.DataFrame)), index)
    tables = []
    for name, table in results.items():
        if isinstance(table, PmmError):
            table = pd.DataFrame(float("nan"), index, COLUMNS).assign(status=str(table))
        table.insert(0, "row", index.to_flat_index())
        table.insert(0, "prior", name)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def get_spec(model: Model) -> Spec:
    if not isinstance(model, Model):
        raise ModelError(f"The model is of type {type(model).__name__}. Pass a Model, or Model.from_spec(fit.spec).")
    return model.spec


def validate_prior_names(priors: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct names in `priors`, which may also be a single name."""
    names = tuple(priors) if isinstance(priors, Iterable) and not isinstance(priors, str) else (priors,)
    if not names:
        raise ModelError(f"priors is empty. Give at least one of {format_names(ALL_PRIORS)}.")
    for name in names:
        validate_choice("prior", name, ALL_PRIORS)
    return tuple(dict.fromkeys(map(str, names)))


def validate_interval_options(level: float, intervals: str) -> dict[str, Any]:
    """Return `level` and `intervals` as keyword arguments of `Fit.predict`, validated before any fitting."""
    validate_choice("intervals", intervals, ("calibrated", "posterior"))
    return {"level": validate_level(level), "intervals": intervals}


def resolve_fit_options(options: Mapping[str, Any], parameter_count: int) -> dict[str, Any]:
    """Return `options` for `Model.fit` with `method` resolved, validated before any compilation."""
    if edit_options := [name for name in ("stan_file", "extra_data") if options.get(name) is not None]:
        raise ModelError(
            f"{format_names(edit_options)} belongs to an edited program, which defines one prior. Fit that "
            "with Model.fit."
        )
    sampler_options, engine = _select_sampler_options(options), options.get("engine", "auto")
    validate_sampler_options(sampler_options)
    validate_choice("engine", engine, ENGINES)
    method = options.get(
        "method", "quadrature" if parameter_count == 1 and not sampler_options and engine == "auto" else "nuts"
    )
    validate_choice("method", method, ("nuts", "quadrature"))
    return {**options, "method": method}


def _select_sampler_options(options: Mapping[str, Any]) -> dict[str, Any]:
    fit_parameters = inspect.signature(Model.fit).parameters
    return {name: value for name, value in options.items() if name not in fit_parameters}


def bind_baseline(
    spec: Spec, data: Any, freq_weights: Any = None, var_weights: Any = None, dispersion: float | None = None
) -> BoundModel:
    """Bind `data` under a prior that always exists, so that any error is due to the data or the model."""
    spec, data = detect_censoring(spec, data, freq_weights)
    return bind_model(spec.with_prior(spec.target_independent_prior), data, freq_weights, var_weights, dispersion)


def bind_prior(spec: Spec, prior: str, baseline: BoundModel) -> BoundModel | PmmError:
    """Bind the data of `baseline` under `prior`, or return the error that explains why it has no posterior."""
    try:
        bound_model = bind_model(spec.with_prior(prior), baseline.data.frame, *baseline.data.weight_columns)
        bound_model.existence.validate_posterior()
    except (ModelError, DataError, PosteriorError) as error:
        return error
    return bound_model
