"""Validation of the data against a family's support, and of a user-defined family against its declaration."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.data.censoring import Support
from pmmstan.data.table import format_row_labels
from pmmstan.derivation.conditional import RESPONSE_ORIGIN, RESPONSE_SCALE, ConditionalMoments
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.families.family import Family
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.algebra import depends_on
from pmmstan.symbolic.functions import log1p, where_positive
from pmmstan.symbolic.nodes import constrain_value
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_all

_SEARCH_OFFSETS = np.sinh(np.linspace(-12, 12, 97))  # offsets from the data's median, to find a boundary
_BISECTION_COUNT = 40
_MAX_LOG_DENSITY_JUMP = 100  # a larger jump in the log density across a boundary means a density of 0


def get_support(family: Family) -> Support:
    lower, upper = (float(bound) for bound in evaluate_all(family.support_bounds, family.constants))
    return Support(
        family.name,
        lower,
        upper,
        family.discrete,
        bool(family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability),
    )


def validate_support(
    family: Family,
    y: Array,
    index: pd.Index,
    response_name: str,
    get_advice: Callable[[Array], tuple[str, str] | None],
    counts: Array | None = None,
    covariates: Mapping[str, Array] | None = None,
) -> None:
    """Raise `DataError` if `y` is outside the family's support. For a discrete family, `counts` may be the integers.

    `get_advice` takes the mask of invalid rows, and may return the requirement and the remedy for the message.
    """
    y = y.reshape(len(y), -1)
    columns = {family.symbols[key]: entries[:, None] for key, entries in (covariates or {}).items()}
    lower, upper = (
        np.broadcast_to(bound, (len(y), 1)) for bound in evaluate_all(family.support_bounds, family.constants | columns)
    )
    # With a variance proportional to the mean, the estimate depends on the response only through totals.
    allows_negative = family.metadata.variance_power == 1
    is_invalid: Array = np.any(((y < lower) & (not allows_negative)) | (y > upper), axis=1)
    if family.discrete:
        candidates = [y] if counts is None else [y, counts[:, None]]
        is_invalid |= np.all([np.abs(values - np.round(values)).max(1) > 1e-6 for values in candidates], axis=0)
    elif (is_on_boundary := ((y == lower) | (y == upper)).any(1)).any() and not family.covariates:
        values = (
            SymbolicSpace(family.unknown_parameters).generate_test_values([family.log_density_expression], 1)
            | family.constants
        )
        is_invalid[is_on_boundary] |= ~np.isfinite(
            evaluate(family.log_density_expression, values | {family.response_symbols[0]: y[is_on_boundary, 0]})
        )
    if is_invalid.any():
        template = "integers from {} to {}" if family.discrete else "values between {} and {}"
        bounds = (
            f"{bound} = " * depends_on(bound, columns) + f"{bound_values[is_invalid][0, 0]:g}"
            for bound, bound_values in zip(family.support_bounds, (lower, upper), strict=True)
        )
        requirement, remedy = get_advice(is_invalid) or (
            f"The {family.name} family needs {template.format(*bounds)}",
            "Correct or drop those rows, or choose another family.",
        )
        raise DataError(
            f"{requirement}, but {response_name!r} is "
            f"{', '.join(f'{value:g}' for value in y[is_invalid][0])} in "
            f"{format_row_labels(index, is_invalid)}. {remedy}"
        )
    if (
        family.metadata.total_parameter
        and (has_wrong_total := y.sum(1) != family.fixed_values[family.metadata.total_parameter]).any()
    ):
        total_name = family.metadata.total_parameter
        raise DataError(
            f"Each row must sum to {total_name}={family.fixed_values[total_name]:g}, "
            f"unlike {format_row_labels(index, has_wrong_total)}."
        )


def format_point(symbols: tuple[sp.Symbol, ...], values: Values) -> str:
    return ", ".join(f"{symbol}={float(np.ravel(values[symbol])[0]):.6g}" for symbol in symbols)


def _find_domain_conditions(log_density: sp.Expr) -> list[sp.Expr]:
    """Return the subexpressions of `log_density` whose sign can decide whether it is defined."""
    conditions = {node.args[0] for node in log_density.atoms(sp.log, where_positive)}
    conditions |= {1 + node.args[0] for node in log_density.atoms(log1p)}
    conditions |= {node.base for node in log_density.atoms(sp.Pow) if not node.exp.is_integer}
    return sorted(conditions, key=sp.default_sort_key)


def validate_fixed_support(family: Family, values: Values) -> None:
    """Raise `ModelError` if the density has a boundary inside its support that varies along axis 0 of `values`."""
    y = family.response_symbols[0]
    offset = sp.Dummy(real=True)
    response = constrain_value(RESPONSE_ORIGIN + RESPONSE_SCALE * offset, *family.support_bounds)[0]

    def evaluate_at(expr: sp.Expr, offsets: Array) -> Array:
        return evaluate(expr, {**values, y: evaluate(response, {**values, offset: offsets})})

    for condition in _find_domain_conditions(family.log_density_expression):
        if not (depends_on(condition, [y]) and depends_on(condition, family.unknowns)):
            continue
        condition_values = evaluate_at(condition, _SEARCH_OFFSETS[:, None, None])
        has_sign_change = (condition_values > 0).any(0) & (condition_values < 0).any(0)
        if not has_sign_change.any():
            continue
        positive_offset, negative_offset = (
            _SEARCH_OFFSETS[np.where(mask, np.abs(_SEARCH_OFFSETS)[:, None, None], np.inf).argmin(0)]
            for mask in (condition_values > 0, condition_values < 0)
        )
        for _ in range(_BISECTION_COUNT):
            midpoint = (positive_offset + negative_offset) / 2
            is_positive = evaluate_at(condition, midpoint) > 0
            positive_offset, negative_offset = (
                np.where(is_positive, midpoint, positive_offset),
                np.where(is_positive, negative_offset, midpoint),
            )
        # Evaluate just off the boundary, since a density may be 0 there and positive on both sides.
        step = 1e-6 * np.sign(positive_offset - negative_offset) * (1 + np.abs(positive_offset))
        first, second = (
            evaluate_at(family.log_density_expression, positive_offset + step),
            evaluate_at(family.log_density_expression, negative_offset - step),
        )
        with np.errstate(invalid="ignore"):
            has_jump = np.abs(first - second) > _MAX_LOG_DENSITY_JUMP + np.abs(np.maximum(first, second))
        has_boundary = has_sign_change & (has_jump | (np.isnan(first) != np.isnan(second)))
        if (has_boundary.any(0) & (np.abs(positive_offset - positive_offset[:1]) > np.abs(step)).any(0)).any():
            parameter_names = [str(symbol) for symbol in family.unknowns if depends_on(condition, [symbol])]
            raise ModelError(
                f"The support moves with {format_names(parameter_names)}: the density ends where "
                f"{condition} reaches 0, "
                f"inside the declared support {family.support}. Such a model is not regular. Fix the parameters that "
                "set that boundary and declare it in the support, or bound them so that it is never reached."
            )


def validate_density(family: Family, values: Values) -> None:
    """Check by quadrature, at each batch element of `values`, that the density has mass 1 and the declared mean."""
    conditional = ConditionalMoments(family)
    y = family.response_symbols[0]
    mass, mean, absolute_mean = evaluate_all(
        [conditional.build_numerical_expectation(integrand) for integrand in (1, y, sp.Abs(y))], values
    )
    location = format_point(family.unknowns, values)
    if (is_invalid := np.abs(mass - 1) > 1e-5).any():
        total = float(np.ravel(mass)[np.argmax(is_invalid)])
        raise ModelError(
            f"The density is not normalised: it {'sums' if family.discrete else 'integrates'} to {total:.6g}, not 1, "
            f"over the support {family.support} at {location}. Include every constant term, and check the support; "
            "one that depends on an unknown parameter is not regular."
        )
    if family.mean is not None:
        declared = evaluate(family.parse_expression(family.mean), values)
        with np.errstate(invalid="ignore"):
            is_invalid = (np.abs(declared - mean) > 1e-3 * absolute_mean) & (
                absolute_mean < 1e3 * np.abs(declared) + 1e3 * np.abs(mean)
            )
        if is_invalid.any():
            declared_value, computed_value = (
                float(np.broadcast_to(array, is_invalid.shape).ravel()[np.argmax(is_invalid)])
                for array in (declared, mean)
            )
            raise ModelError(
                f"mean={family.mean!r} is {declared_value:.6g} at {location}, but the density's mean is "
                f"{computed_value:.6g}. Correct it, or leave it out to have it derived."
            )


def validate_survival(family: Family, values: Values, y: Array) -> None:
    """Check at the points `y` that a user-defined survival function agrees with the density, and starts at 1."""
    response, support = family.response_symbols[0], get_support(family)
    survival = family.parse_expression(str(family.survival), t=response)
    density = np.exp(evaluate(family.log_density_expression, {**values, response: y}))
    if family.discrete:
        previous_survival = np.where(y > support.lower, evaluate(survival, {**values, response: y - 1}), 1.0)
        implied_density, initial_survival = previous_survival - evaluate(survival, {**values, response: y}), np.ones(1)
    else:
        implied_density = -evaluate(survival.diff(response), {**values, response: y})
        initial_survival = evaluate(
            survival, {**values, response: np.nextafter(support.lower, np.inf) if support.lower else 1e-300}
        )
    if (
        np.abs(implied_density - density) > 1e-5 * density + 1e-12 * family.discrete + 1e-9 * np.nanmax(density)
    ).any() or (np.abs(initial_survival - 1) > 1e-2).any():
        raise ModelError(
            f"survival={family.survival!r} is not the probability of exceeding t under the log density "
            f"{family.log_density!r}. Correct it, and include every constant term in the density."
        )


def validate_identifiability(information_matrices: Array, symbols: tuple[sp.Symbol, ...]) -> None:
    """Raise `ModelError` if all the finite `information_matrices` are singular."""
    information_matrices = information_matrices[np.isfinite(information_matrices).all((1, 2))]
    if not len(information_matrices):
        return
    scales = np.sqrt(np.maximum(np.diagonal(information_matrices, axis1=1, axis2=2), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(information_matrices / scales[:, :, None] / scales[:, None, :])
    if (eigenvalues[:, 0] < 1e-11).all():
        parameter_names = [
            str(symbol) for symbol, loading in zip(symbols, eigenvectors[0, :, 0], strict=True) if abs(loading) > 1e-3
        ]
        raise ModelError(
            f"The model is not identified: the data cannot determine {format_names(parameter_names)} "
            "separately, since the "
            "Fisher information is singular. Fix or remove a parameter, or use covariates that vary more."
        )
