"""Plot of several priors' log densities."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pmmstan.base.model import BoundModel
from pmmstan.compare import ALL_PRIORS, bind_baseline, bind_prior, get_spec, validate_prior_names
from pmmstan.data.table import convert_to_frame
from pmmstan.derive import derive_model
from pmmstan.errors import ModelError, PmmError
from pmmstan.model import Model
from pmmstan.numerics.arrays import Array
from pmmstan.plots.drawing import GRID_POINT_COUNT, STYLES, format_values, get_or_create_axes, label_axes
from pmmstan.spec import validate_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def priors(
    model: Model,
    over: str | None = None,
    grid: Any = None,
    *,
    data: Any = None,
    priors: Iterable[str] = ALL_PRIORS,
    at: Mapping[str, float] | None = None,
    row: Any = None,
    ax: Axes | None = None,
    **weights: Any,
) -> Axes:
    """Plot the log densities of priors against one parameter, each shifted to be 0 at the same point.

    Parameters
    ----------
    model
        The model. Its `prior` is ignored.
    over, grid
        The parameter's name, optional if it is the only one, and its values. With `data`, the values default to three
        standard errors on either side of the estimate.
    data, **weights
        As for `Model.log_prior`; required by a prior that depends on the design or the MLE.
    priors
        The names of the priors. One that has no posterior for this model and data appears only in the legend.
    at
        Values of the other parameters. With `data`, they default to their estimates.
    row
        One row of covariates. If each row has its own prior, plot this row's instead of the base prior.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    Axes
        The axes drawn on.

    Raises
    ------
    ModelError
        If an argument is invalid, or `data` or `grid` is required and missing.
    """
    spec, requested_priors = get_spec(model), validate_prior_names(priors)
    baseline = None if data is None else bind_baseline(spec, data, **weights)
    if baseline is None:
        names = spec.formula.terms if spec.link and spec.formula else tuple(map(str, spec.family.unknowns))
        if row is not None or spec.each_row or (spec.link and not spec.is_single_slope):
            raise ModelError("These priors depend on the covariates. Pass data too.")
        fixed_values = {}
    else:
        names, fixed_values = (
            baseline.names,
            dict(zip(baseline.names, baseline.matching.central_parameters, strict=True)),
        )
    over = names[0] if over is None and len(names) == 1 else over
    fixed_values |= at or {}
    for name in (over, *fixed_values):
        validate_choice("parameter", name, names)
    assert over is not None
    values = _build_parameter_grid(grid, baseline, over)
    params = fixed_values | {over: values}

    curves, unavailable_priors = {}, []
    for name in requested_priors:
        curve = _compute_prior_curve(model, name, params, baseline, row)
        if curve is None or not np.isfinite(curve).any():
            unavailable_priors.append(name)
        else:
            curves[name] = curve
    ax = get_or_create_axes(ax)
    is_finite_for_all = np.all([np.isfinite(values), *map(np.isfinite, curves.values())], axis=0)
    centre_index = np.argmin(
        np.where(is_finite_for_all, np.abs(values - fixed_values.get(over, np.median(values))), np.inf)
    )
    for name, curve in curves.items():
        is_base_prior = spec.each_row and row is None and spec.with_prior(name).has_matching_prior
        with np.errstate(invalid="ignore"):
            ax.plot(
                values, curve - curve[centre_index], label=name + " (base prior)" * is_base_prior, lw=2, **STYLES[name]
            )
    for name in unavailable_priors:
        ax.plot([], [], " ", label=f"{name}: not available here")
    other_values = {name: value for name, value in fixed_values.items() if name != over}
    notes = [
        format_values("At", other_values),
        "" if row is None else format_values("For", convert_to_frame(row).iloc[0].to_dict()),
    ]
    is_coefficient = spec.link and (baseline is None or over in baseline.data.columns)
    x_label = f"coefficient of {over}" if is_coefficient else over
    return label_axes(ax, x_label, f"log prior, relative to {values[centre_index]:.3g}", ". ".join(filter(None, notes)))


def _build_parameter_grid(grid: Any, baseline: BoundModel | None, over: str) -> Array:
    if grid is not None:
        values = np.asarray(grid)
        if values.dtype.kind not in "iuf" or values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
            raise ModelError(f"grid must hold two or more finite values of {over!r}, as np.linspace gives.")
        return np.sort(values).astype(float)
    if baseline is None:
        raise ModelError(f"Give the values of {over!r} as grid=, or pass data to centre them on the estimate.")
    index = baseline.names.index(over)
    gradient = baseline.matching.central_point.transform_gradient(np.eye(len(baseline.names))[index])
    centre, standard_error = (
        baseline.matching.central_point.parameters[index],
        np.sqrt(
            gradient
            @ baseline.matching.central_point.expansion.covariance
            @ gradient
            / baseline.likelihood.observation_count
        ),
    )
    steps = np.linspace(-3, 3, GRID_POINT_COUNT)
    if not standard_error > 0:  # a regression's dispersion, which the expansion may leave out
        return centre * 2 ** (steps / 2)
    bounds = {
        parameter.symbol.name: (float(parameter.lower), float(parameter.upper))
        for parameter in baseline.spec.family.unknown_parameters
    }
    is_unconstrained = baseline.spec.link and over in baseline.data.columns
    lower, upper = (-np.inf, np.inf) if is_unconstrained else bounds.get(over, (0.0, np.inf))
    distance_to_bound = np.where(steps < 0, centre - lower, upper - centre)
    return centre + steps * np.minimum(standard_error, 0.3 * distance_to_bound)


def _compute_prior_curve(
    model: Model, name: str, params: dict[str, Any], baseline: BoundModel | None, row: Any
) -> Array | None:
    """Return the log density of the prior `name` at `params`, or None if that prior is unavailable."""
    if baseline is None:
        try:
            derive_model(model.spec.with_prior(name))
        except ModelError:
            return None
        return model.with_prior(name).log_prior(params)
    if isinstance(bound_model := bind_prior(model.spec, name, baseline), PmmError):
        return None
    points = np.column_stack(np.broadcast_arrays(*(params[key] for key in bound_model.names))).astype(float)
    with np.errstate(all="ignore"):
        curve = bound_model.density.compute_log_prior(points)
        if row is None:
            return curve
        if not model.spec.each_row or len(targets := bound_model.build_rows(row)) != 1 or targets.rows.is_missing.any():
            raise ModelError("row= needs one complete row of covariates, and a model with target='each'.")
        weighted_target = targets.evaluate_weighted(
            np.zeros(1, dtype=int), bound_model.density.prior.build_draws(points)
        )
    if weighted_target.log_weight is None or weighted_target.max_log_weight is None:
        return curve
    return curve + np.fmin(weighted_target.log_weight, weighted_target.max_log_weight)[0]
