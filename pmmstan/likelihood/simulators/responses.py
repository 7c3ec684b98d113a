"""Responses drawn at the true parameters, and their score there."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.data.censored_columns import read_recorded_bounds
from pmmstan.data.censoring import build_censoring
from pmmstan.data.design import build_design
from pmmstan.data.table import format_row_labels, read_numeric_column
from pmmstan.derivation.conditional import ConditionalMoments
from pmmstan.derive import derive_regression
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.families.distributions import build_distribution
from pmmstan.families.family import Family
from pmmstan.families.multivariate import draw_vectors
from pmmstan.formula.parser import parse_formula
from pmmstan.formula.quoting import quote_column_name
from pmmstan.formula.terms import collect_columns
from pmmstan.likelihood.checks import get_support
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.sums import build_model_and_layout
from pmmstan.likelihood.simulators.censoring import CensoringSimulator
from pmmstan.likelihood.simulators.covariates import (
    TRIALS_COLUMN,
    draw_iid_sample,
    get_covariate_columns,
    get_response_columns,
)
from pmmstan.likelihood.symbol_values import collect_known_values
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec
from pmmstan.symbolic.numpy_values import Values, evaluate_stacked

type SimulatedResponses = tuple[dict[str, Array], Array]
"""The response's columns, and the whole sample's score in the declared parameters."""


class ScoreFunction:
    """Each observation's score in a family's unknown parameters."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.score_expressions = list(map(ConditionalMoments(family).differentiate, family.unknowns))

    def __call__(self, y: Array, values: Values) -> Array:
        observed = dict(zip(self.family.response_symbols, y.reshape(len(y), -1).T, strict=True))
        return evaluate_stacked(self.score_expressions, {**self.family.constants, **values, **observed}, (len(y),))


class ParametricSimulator:
    """Draws responses from a family with named parameters."""

    dispersion = None  # of a quasi-likelihood

    def __init__(self, spec: Spec, truth: Any, frame: pd.DataFrame) -> None:
        self.family = family = spec.family
        self.columns, self.covariates = get_response_columns(spec), get_covariate_columns(spec)
        bounds = {p.symbol.name: (float(p.lower), float(p.upper)) for p in family.unknown_parameters}
        self.true_parameters = _read_true_parameters(truth, bounds)
        self.unknowns = dict(zip(bounds, self.true_parameters, strict=True))
        self._scores = ScoreFunction(family)
        _require_complete_rows(frame.index, frame[list(self.covariates.values())].isna().any(axis=1).to_numpy())
        self._frame, self._values = frame, self._get_symbol_values(frame)
        self._distribution = build_distribution(family, self._values) if family.covariates else None

    def _get_symbol_values(self, frame: pd.DataFrame) -> dict[sp.Basic, Any]:
        family = self.family
        values = family.constants | dict(zip(family.unknowns, self.true_parameters, strict=True))
        return values | {
            family.symbols[name]: read_numeric_column(frame, column_name)
            for name, column_name in self.covariates.items()
        }

    def draw_responses(self, frame: pd.DataFrame, generator: np.random.Generator) -> SimulatedResponses:
        family, row_count = self.family, len(frame)
        values = self._values if frame is self._frame else self._get_symbol_values(frame)
        if family.metadata.components:
            y = draw_vectors(family, np.tile(self.true_parameters, (row_count, 1)), generator)
        elif self._distribution is None:
            y = draw_iid_sample(family, values, row_count, generator)
        else:
            y = (self._distribution if frame is self._frame else build_distribution(family, values)).draw_values(
                generator
            )
        columns = dict(zip(self.columns, y.reshape(row_count, -1).T, strict=True))
        return columns, self._scores(y, values).sum(0)


class RegressionSimulator:
    """Draws responses for a formula with a linear predictor. Knots, levels and scales are those of `frame`."""

    def __init__(self, spec: Spec, truth: Any, frame: pd.DataFrame, var_weights: str | None, censor: Any) -> None:
        self.spec, self.columns, self._frame = spec, get_response_columns(spec), frame
        formula = spec.formula or parse_formula(f"{self.columns[0]} ~ 1")
        self._censor = (
            CensoringSimulator(spec.censoring, censor or {}, spec.family.discrete) if spec.censoring else None
        )
        if spec.censoring:
            # A dot in the formula stands for neither the limits nor the bounds.
            unused_columns = set(collect_columns(tuple(spec.censoring.arguments.values()))) - set(spec.variables)
            frame = frame.drop(columns=list(unused_columns), errors="ignore")
            formula = parse_formula(f"{quote_column_name(self.columns[0])} ~{formula.text.partition('~')[2]}")
        has_two_columns = len(formula.response) > 1
        if has_two_columns and (missing_names := [name for name in self.columns if name not in frame]):
            raise DataError(
                f"The design lacks {format_names(missing_names)}, so the trials are unknown. Give it a column "
                f"{TRIALS_COLUMN!r}, or both columns of the response, whose sum is kept."
            )
        if spec.regression.level_kind and self.columns[0] not in frame:
            raise DataError(f"The design lacks {self.columns[0]!r}. Give it such a column that holds every level.")
        self._design = design = build_design(
            formula,
            frame if has_two_columns or spec.regression.level_kind else frame.assign(**{self.columns[0]: 0.0}),
            response=spec.response_kind,
            other_formulas=spec.formulas,
            var_weights=var_weights,
        )
        _require_complete_rows(frame.index, ~frame.index.isin(design.index))
        self._model, self._layout = build_model_and_layout(
            spec, derive_regression(spec).geometry, design, collect_known_values(spec)
        )
        names = self._layout.names
        lower_bounds, upper_bounds = (
            self._layout.to_parameters(np.full(len(names), limit)) for limit in (-np.inf, np.inf)
        )
        bounds = dict(zip(names, zip(lower_bounds, upper_bounds, strict=True), strict=True))
        point = _read_true_parameters(
            truth, bounds | ({"dispersion": (0.0, np.inf)} if spec.family.metadata.is_quasi_likelihood else {})
        )
        self.true_parameters, self.dispersion = point[: len(names)], float(point[len(names) :].prod())
        if (self._layout.threshold_differences @ self.true_parameters <= 0).any():
            raise ModelError("truth must give the cuts in increasing order.")
        self.unknowns = {
            "theta": self.true_parameters[0]
        }  # the name under which a covariate's distribution refers to the slope

    def draw_responses(self, frame: pd.DataFrame, generator: np.random.Generator) -> SimulatedResponses:
        spec, model, layout = self.spec, self._model, self._layout
        rows = self._design.build_rows(None if frame is self._frame else frame)
        trials = spec.family.fixed_values.get("trials", 1.0) if rows.trials is None else rows.trials
        blocks, sizes = layout.build_blocks(rows), rows.var_weights * trials / self.dispersion
        etas = [
            block.evaluate_at(layout.to_coefficients(self.true_parameters)) + np.zeros(len(frame)) for block in blocks
        ]
        if isinstance(model, CategoricalRows):
            y: Any = model.draw_codes(etas, generator)
            columns: dict[str, Any] = {self.columns[0]: pd.Categorical.from_codes(y, self._design.levels, ordered=True)}
        elif self._censor is not None:
            assert isinstance(model, FamilyRows)
            columns, censoring_spec = (
                self._censor.draw_columns(
                    model.build_distribution(model.bind_predictors(etas), sizes), frame, generator
                ),
                self._censor.censoring_spec,
            )
            y = build_censoring(
                read_recorded_bounds(censoring_spec, frame.assign(**columns)),
                get_support(spec.family),
                frame.index,
                censoring_spec.text,
            )
        else:
            assert isinstance(model, FamilyRows)
            y = model.build_distribution(model.bind_predictors(etas), sizes).draw_values(generator)
            recorded = (
                y * trials
                if spec.family.metadata.is_quasi_likelihood or (rows.var_weights != 1).any() or not spec.family.discrete
                else np.round(y * trials)
            )
            columns = dict(zip(self.columns, (recorded, trials - recorded), strict=False))
        frequency_weights, variance_weights = (1.0, sizes) if spec.regression.weighted_dispersion else (sizes, 1.0)
        score = np.zeros(len(self.true_parameters))
        for block, derivatives in zip(blocks, model.compute_terms(etas, y, variance_weights, (1,)), strict=True):
            score[block.indices] += np.sum((frequency_weights * derivatives)[:, None] * block.X, axis=0)
        return columns, score / layout.compute_jacobians(self.true_parameters)


def _read_true_parameters(truth: Any, bounds: Mapping[str, tuple[float, float]]) -> Array:
    """Return the values of `truth` in the order of `bounds`, after checking that each is inside its bounds."""
    if not isinstance(truth, Mapping | pd.Series):
        raise ModelError(f"truth must map each of {format_names(bounds)} to a number, unlike {truth!r:.80}.")
    true_values = {str(name): value for name, value in truth.items()}
    if true_values.keys() != bounds.keys():
        raise ModelError(
            f"truth gives {format_names(true_values) or 'nothing'}, but the unknown parameters are "
            f"{format_names(bounds)}. "
            "Give a value for each, and for no other."
        )
    for name, (lower, upper) in bounds.items():
        if not (isinstance(true_values[name], Real) and lower < float(true_values[name]) < upper):
            raise ModelError(
                f"truth gives {name!r} as {true_values[name]!r}; it must be a number in ({lower:g}, {upper:g})."
            )
    return np.array([true_values[name] for name in bounds], dtype=float)


def _require_complete_rows(index: pd.Index, is_unusable: Array) -> None:
    if is_unusable.any():
        raise DataError(
            f"The design has a missing value, no trials or no weight in {format_row_labels(index, is_unusable)} "
            "(counted from 0). Drop those rows."
        )


type Simulator = ParametricSimulator | RegressionSimulator


def build_simulator(spec: Spec, truth: Any, frame: pd.DataFrame, var_weights: str | None, censor: Any) -> Simulator:
    """Return the simulator of responses at the parameters `truth`, for the covariates in `frame`."""
    if spec.link is None:
        return ParametricSimulator(spec, truth, frame)
    return RegressionSimulator(spec, truth, frame, var_weights, censor)
