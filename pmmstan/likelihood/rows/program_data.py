"""The data that the Stan program of a model with linear predictors reads."""

from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.estimand import Estimand
from pmmstan.base.program import ProgramFlags
from pmmstan.codegen.program import StanProgram
from pmmstan.codegen.regression import build_predictor_suffixes
from pmmstan.codegen.regression_likelihood import DISTINCT_WEIGHT
from pmmstan.codegen.source import parse_declarations
from pmmstan.data.design import Design, NewRows
from pmmstan.derivation.averages import ROW_WEIGHT, to_column
from pmmstan.derivation.rows import RowGeometry
from pmmstan.likelihood.rows.aggregate import AverageEstimand, ExpressionEstimand
from pmmstan.likelihood.rows.censored_priors import PseudoEventFactor
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimands import FamilyEstimand
from pmmstan.likelihood.rows.estimate import RowEstimate
from pmmstan.likelihood.rows.level_estimand import LevelEstimand
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.likelihood.rows.prior import RowPrior
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.numerics.arrays import Array
from pmmstan.priors.regression import LEVERAGE_SUM
from pmmstan.symbolic.functions import log_gamma_tail, log_inc_beta
from pmmstan.symbolic.numpy_values import ColumnValues

_NO_ROWS = slice(0)
_SPARSE_COST = 10  # of an entry that is looked up, in entries of a dense product


def build_row_columns(
    likelihood: RowLikelihood, geometry: RowGeometry | None, program: StanProgram
) -> dict[sp.Basic, Any]:
    """Return the values of the symbols that have one entry for each training row."""
    values, y = {ROW_WEIGHT: likelihood.weights}, likelihood.design.y
    for symbol, entries in ((geometry.y, y), (geometry.v, likelihood.v + 0 * y)) if geometry else ():
        values[to_column(symbol)] = entries
        if to_column(symbol, "distinct_") in program.inputs.values():
            distinct, inverse = np.unique(entries, return_inverse=True)
            values |= {
                to_column(symbol, "distinct_"): distinct,
                DISTINCT_WEIGHT: np.bincount(inverse, likelihood.weights),
            }
    if geometry and (censoring_terms := geometry.censoring_terms) and (censoring := likelihood.censoring):
        values |= {to_column(censoring_terms.low): censoring.low, to_column(censoring_terms.high): censoring.high}
    return {symbol: ColumnValues(entries) for symbol, entries in values.items()}


def build_program_data(
    context: RowContext, prior: RowPrior, flags: ProgramFlags, aggregate_target: Estimand | None, rows: Estimand | None
) -> dict[str, Any]:
    """Return the data that no SymPy expression refers to. The posterior under `prior` centres the sampler."""
    likelihood, design, laplace = context.likelihood, context.likelihood.design, prior.laplace
    data = {"N": len(design.y), "D": len(laplace.center), "centre": laplace.center, "spread": laplace.scale_matrix}
    if prior.sech_prior is not None:
        data["anchors"] = prior.sech_prior.hyperparameters
    if context.derivation.geometry is None:
        return data | _build_categorical_data(likelihood, rows)
    for_intervals = flags.for_intervals or context.matching.prior.expr != context.derivation.prior.base
    inputs = parse_declarations(context.derivation.program.code).inputs
    data |= {"for_intervals": int(for_intervals), "report_weights": int(flags.report)}
    data |= {
        name: value for name, value in _build_row_set_data(context.estimate, not flags.report).items() if name in inputs
    }
    data |= _build_determinant_data(context, prior, flags) | _build_matrix_data(context, design, "", slice(None))
    if "P_sparse" in inputs:
        # With `flags.report` the data are for users, whose edits may change X or its product.
        data |= _build_sparse_data(design.X, is_enabled=not flags.report)
    if isinstance(aggregate_target, ExpressionEstimand):
        data["target_column"] = np.array(aggregate_target.column_indices, dtype=int) + 1
    elif isinstance(aggregate_target, AverageEstimand):
        selection = slice(None) if flags.report else _NO_ROWS
        data |= _build_matrix_data(context, aggregate_target.source.new_rows, "_points", selection) | {
            "point_weight": aggregate_target.row_weights[selection]
        }
    new_arguments = (
        (rows.new_rows, "_new", slice(None)) if isinstance(rows, FamilyEstimand) else (design, "_new", _NO_ROWS)
    )
    return data | _build_matrix_data(context, *new_arguments)


def _build_row_set_data(estimate: RowEstimate, should_merge: bool) -> dict[str, Any]:
    """Return each kind's row indices. `should_merge` lists identical censored rows once, which an edit may break."""
    likelihood = estimate.likelihood
    y, censoring = likelihood.y, likelihood.design.censoring
    is_exact = censoring.kind_masks["exact"] if censoring else True
    sets = {"positive": np.flatnonzero(is_exact & (y > 0)), "zero": np.flatnonzero(is_exact & (y <= 0))}
    data: dict[str, Any] = {}
    if censoring is not None:
        event_weights = next(
            (factor.event_weights for factor in estimate.factors if isinstance(factor, PseudoEventFactor)), 0 * y
        )
        sets["loose"] = np.flatnonzero(event_weights > 0)
        data = {
            "window_low": censoring.window_low,
            "window_high": censoring.window_high,
            "half_event_share": event_weights,
        }
        for prefix, bounds in (("", censoring), ("window_", censoring.truncation_intervals)):
            weights = data[f"{prefix}weight"] = likelihood.weights.astype(float)
            for kind, is_member in bounds.kind_masks.items():
                rows = np.flatnonzero(is_member)
                if should_merge and kind != "exact":
                    rows, frequency_weights = replace(likelihood, censoring=bounds).merge_rows(rows)
                    weights[is_member], weights[rows] = 0.0, frequency_weights / likelihood.dispersion
                sets[prefix + kind] = rows
    for name, rows in sets.items():
        data |= {f"{name}_rows": rows + 1, f"N_{name}": len(rows)}
    return data


def count_tail_integrals(likelihood: RowLikelihood) -> int:
    """Return how many tail probabilities the program computes by quadrature for one gradient."""
    censoring, model = likelihood.censoring, likelihood.model
    if censoring is None or not isinstance(model, FamilyRows) or model.geometry.censoring_terms is None:
        return 0
    return sum(
        integral_count
        * len(replace(likelihood, censoring=bounds).merge_rows(np.flatnonzero(bounds.kind_masks[kind]))[0])
        for kind, expr in model.geometry.censoring_terms.log_probabilities.items()
        if (integral_count := len(expr.atoms(log_gamma_tail, log_inc_beta)))
        for bounds in (censoring, censoring.truncation_intervals)
    )


def _build_matrix_data(
    context: RowContext, rows: Design | NewRows, row_suffix: str, selection: slice
) -> dict[str, Any]:
    """Return the matrices and offsets of the rows in `selection`, under names that end in `row_suffix`."""
    assert context.derivation.geometry is not None
    data: dict[str, Any] = {f"N{row_suffix}": len(rows.X[selection])}
    blocks = context.likelihood.space.build_blocks(rows)
    for k, suffix in build_predictor_suffixes(context.derivation.geometry).items():
        offset_name = f"offset{suffix}{row_suffix}" if row_suffix else f"offsets{suffix}"
        data |= {
            f"X{suffix}{row_suffix}": blocks[k].X[selection],
            offset_name: blocks[k].offset[selection],
            f"P{suffix}": len(blocks[k].indices),
        }
    return data


def _build_sparse_data(X: Array, is_enabled: bool) -> dict[str, Any]:
    """Return each row's nonzero entries, padded with zeros to a common width. That is 0 if dense is faster."""
    width = int(np.count_nonzero(X, axis=1).max()) if is_enabled and X.shape[1] >= _SPARSE_COST else 0
    width *= width * _SPARSE_COST <= X.shape[1]
    columns = np.argsort(X == 0, axis=1, kind="stable")[:, :width] if width else np.zeros((len(X), 0), dtype=int)
    entries = np.take_along_axis(X, columns, axis=1)
    return {"P_sparse": width, "X_sparse": entries.T.ravel(), "sparse_columns": columns.T.ravel() + 1}


def _build_determinant_data(context: RowContext, prior: RowPrior, flags: ProgramFlags) -> dict[str, Any]:
    if (determinant := prior.determinant) is None:
        return {}
    data: dict[str, Any] = {}
    if context.derivation.prior.base.has(LEVERAGE_SUM):
        data["leverage_sum"] = context.likelihood.design.X.T @ determinant.fixed_leverages
    if (glm := determinant.glm).has_variable_weight:
        column_count = context.likelihood.column_count
        approximation, surrogate = prior.normal_approximation, prior.get_surrogate(flags.defer and flags.bend)
        correction = (
            surrogate.evaluate_at(approximation.point[None])[0] - surrogate.linear_coefficients @ approximation.point
        )
        data["log_det_centre"] = (
            surrogate.log_determinant_at_mode
            + 2 * np.linalg.slogdet(approximation.covariance_factor[:column_count, :column_count])[1]
            - correction
        )
        gradient = surrogate.linear_coefficients @ approximation.covariance_factor
        data["log_det_slope"] = gradient[: column_count + (glm.dispersion in glm.working_weight.free_symbols)]
        if glm.log_weight_derivatives[1] != 0:
            data |= {"N_bend": len(surrogate.leverages), "log_det_bend": surrogate.leverages}
        data["defer_determinant"] = int(flags.defer)
    return data


def _build_categorical_data(likelihood: RowLikelihood, rows: Estimand | None) -> dict[str, Any]:
    design, level_count = likelihood.design, likelihood.model.predictor_count + 1
    first_column = int(likelihood.spec.regression.level_kind == "ordered")  # the thresholds replace the intercept
    new_rows, indices = (
        (rows.new_rows, np.arange(len(rows.rows))) if isinstance(rows, LevelEstimand) else (design, np.arange(0))
    )
    data = {
        "J": level_count,
        "P": design.X.shape[1] - first_column,
        "X": design.X[:, first_column:],
        "offsets": design.offset,
    }
    data |= {
        "N_new": len(indices),
        "X_new": new_rows.X[indices // level_count, first_column:],
        "offset_new": new_rows.offset[indices // level_count],
    }
    return data | {"y": design.y.astype(int) + 1, "level_new": indices % level_count + 1}
