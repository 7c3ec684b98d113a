"""A model's geometry, prior density and matching error, computed without sampling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.base.model import BoundModel
from pmmstan.derivation.parametric import invert_symbolic_matrix
from pmmstan.derive import ParametricDerivation, RegressionDerivation, derive_model
from pmmstan.errors import ModelError, format_names
from pmmstan.likelihood.exact.prior import evaluate_log_prior
from pmmstan.likelihood.symbol_values import add_statistics, collect_known_values
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec
from pmmstan.symbolic.algebra import simplify_expression, stabilize_expression
from pmmstan.symbolic.nodes import find_inputs, is_elementary
from pmmstan.symbolic.numpy_values import evaluate
from pmmstan.symbolic.parser import format_expression, parse


@dataclass(frozen=True)
class Geometry:
    """A model's per-observation quantities. A regression is described for one row, in its linear predictor `eta`."""

    parameters: tuple[sp.Symbol, ...]
    information: sp.Matrix
    third: sp.Array  # E[l_jrs]
    score_curvature: sp.Array  # E[l_j l_rs]
    mle_bias: sp.Matrix  # n times the bias of the MLE of each parameter
    target: sp.Expr
    log_prior: sp.Expr

    @classmethod
    def from_spec(cls, spec: Spec) -> Geometry:
        derivation = derive_model(spec)
        if isinstance(derivation, RegressionDerivation):
            row_geometry, prior = derivation.geometry, derivation.prior
            if row_geometry is None or row_geometry.glm is None:
                raise ModelError(
                    "This model's information is a sum over the response's support, and has no expression to show."
                )
            symbols: tuple[sp.Symbol, ...] = (row_geometry.eta,)
            moments, target = row_geometry.glm.moments, row_geometry.target.value
            information, third, information_derivatives = (
                np.array([[row_geometry.glm.information]]),
                np.array([[[moments.third_derivatives[0]]]]),
                np.array([[[moments.information_derivatives[0]]]]),
            )
            log_prior = prior.base - sum(sp.log(constant.jacobian) for constant in row_geometry.constants)
            log_prior += prior.row_weight.raw_log_weight if prior.row_weight else 0
        else:
            geometry = derivation.geometry
            symbols, information, third, information_derivatives = (
                geometry.space.symbols,
                geometry.information,
                geometry.third_derivatives,
                geometry.information_derivatives,
            )
            values = [
                symbolic_target.value
                for symbolic_target in geometry.aggregate_targets or filter(None, [geometry.row_target])
            ]
            target, log_prior = (
                values[0] if len(values) == 1 else sp.Matrix(values),
                derivation.prior.log_density,
            )
        covariance = invert_symbolic_matrix(information)
        bias = covariance @ np.einsum("jr,jrs->s", covariance, -information_derivatives - third / 2)
        simplify_elements = np.vectorize(
            lambda expression: simplify_expression(expression) if is_elementary(expression) else expression,
            otypes=[object],
        )
        arrays = (sp.Array(simplify_elements(tensor).tolist()) for tensor in (third, -information_derivatives - third))
        return cls(symbols, sp.Matrix(information), *arrays, sp.Matrix(simplify_elements(bias)), target, log_prior)  # type: ignore[call-arg]

    def _repr_latex_(self) -> str:
        parts = {
            r"\theta": sp.Tuple(*self.parameters),
            "I": self.information,
            r"\operatorname{E}\ell_{jrs}": self.third,
            r"\mu": self.target,
            r"\log\pi": self.log_prior,
        }
        lines = r" \\ ".join(f"{name} &= {sp.latex(value)}" for name, value in parts.items())
        return rf"$$\begin{{aligned}} {lines} \end{{aligned}}$$"


def _stack_parameter_values(params: Mapping[str, Any], names: tuple[str, ...]) -> Array:
    """Return `params` broadcast into one array, whose last axis follows `names`."""
    values_by_name = {str(name): params[name] for name in params.keys()}  # noqa: SIM118 - a Series iterates over values
    if set(values_by_name) != set(names):
        raise ModelError(
            f"Give a value for each of {format_names(names)}, and no other; these are {format_names(values_by_name)}."
        )
    return np.stack(np.broadcast_arrays(*(np.asarray(values_by_name[name], dtype=float) for name in names)), axis=-1)


def _derive_without_data(
    spec: Spec, get_required_expressions: Callable[[ParametricDerivation], list[sp.Expr]]
) -> tuple[ParametricDerivation, dict[sp.Basic, Any], tuple[str, ...]]:
    """Return the derivation, known values and parameter names; raise if the required expressions depend on data."""
    derivation = derive_model(spec)
    if isinstance(derivation, ParametricDerivation):
        values, symbols = add_statistics(derivation, collect_known_values(spec)), derivation.geometry.space.symbols
        if find_inputs(sp.Tuple(*get_required_expressions(derivation))) <= {*values, *symbols}:
            return (
                derivation,
                values,
                spec.formula.terms if spec.link and spec.formula else tuple(map(str, symbols)),
            )
    raise ModelError("In this model that depends on the data, through the covariates or the MLE. Pass data too.")


def compute_log_prior(spec: Spec, params: Mapping[str, Any], model: BoundModel | None) -> Array:
    """Implement `Model.log_prior`. `model` is None if no data were given."""
    if model is not None:
        points = _stack_parameter_values(params, model.names)
        return model.density.compute_log_prior(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])[()]
    derivation, values, names = _derive_without_data(spec, lambda derived: [derived.prior.log_density])
    points = _stack_parameter_values(params, names)
    return evaluate_log_prior(
        derivation.prior.log_density, derivation.sampled_space, values, points.reshape(-1, len(names))
    ).reshape(points.shape[:-1])[()]


def _compute_prior_gradient(prior: Any, names: tuple[str, ...], point: Array, steps: Array) -> Array:
    """Return the log prior's gradient at `point`: by central differences for a callable, otherwise symbolically."""
    if callable(prior) and not isinstance(prior, sp.Basic):
        shifted_values = [
            [float(prior(dict(zip(names, point + sign * step, strict=True)))) for step in np.diag(steps)]
            for sign in (1, -1)
        ]
        return np.subtract(shifted_values[0], shifted_values[1]) / (2 * steps)
    symbols = {name: sp.Symbol(name, real=True) for name in names}
    expression, values = (
        stabilize_expression(parse(format_expression(prior), symbols)),
        dict(zip(symbols.values(), point, strict=True)),
    )
    return np.array([evaluate(expression.diff(symbol), values) for symbol in symbols.values()], dtype=float)


def compute_matching_error(
    spec: Spec, prior: Any, at: Mapping[str, Any], model: BoundModel | None, newdata: Any
) -> Any:
    """Implement `Model.matching_error`. `model` is None if no data were given."""
    if model is not None:
        point = _stack_parameter_values(at, model.names)
        if point.ndim > 1:
            raise ModelError("With data, give one value for each parameter in `at`.")
        expansion_point = model.likelihood.expand_at(point)
        targets = model.aggregate_target if model.aggregate_target and newdata is None else model.build_rows(newdata)
        gradient = _compute_prior_gradient(prior, model.names, point, 1e-5 * np.abs(point) + 1e-8)
        gradient = expansion_point.transform_prior_gradient(gradient)
        errors = expansion_point.expansion.compute_matching_error(
            targets.estimand.compute_derivatives(expansion_point), gradient
        )
        errors = np.where(targets.rows.is_missing | targets.rows.is_inestimable, np.nan, errors)
        return (
            float(errors[0])
            if targets.is_aggregate and len(errors) == 1
            else pd.Series(errors, targets.rows.index, name="matching_error")
        )
    derivation, values, names = _derive_without_data(
        spec,
        lambda derived: [*derived.geometry.information.flat, *(t.value for t in derived.geometry.aggregate_targets)],
    )
    geometry, points = derivation.geometry, _stack_parameter_values(at, names)
    if not geometry.aggregate_targets:
        raise ModelError("Each row has its own matching error. Pass data, and newdata for other rows.")

    def compute_error_at(point: Array) -> Array:
        point_values = values | geometry.space.bind_parameters(point)
        expansion = geometry.expand_at(point_values)[0]
        gradient = _compute_prior_gradient(prior, names, point, 1e-5 * np.sqrt(np.diag(expansion.covariance)))
        return np.squeeze(
            [
                expansion.compute_matching_error(
                    geometry.evaluate_target_derivatives(target, point_values, expansion), gradient
                )
                for target in geometry.aggregate_targets
            ]
        )

    return np.apply_along_axis(compute_error_at, -1, points)[()]
