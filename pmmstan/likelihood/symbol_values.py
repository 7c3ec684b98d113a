"""The data of a model with named parameters, as values for its expressions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from pmmstan.data.design import Design
from pmmstan.data.model_frame import ModelFrame
from pmmstan.derivation.averages import NODE, NODE_WEIGHT, ROW_WEIGHT, to_column
from pmmstan.derivation.conditional import RESPONSE_ORIGIN, RESPONSE_SCALE
from pmmstan.derivation.functionals import get_target_arguments
from pmmstan.derivation.parametric import build_covariate_constant
from pmmstan.derive import ParametricDerivation
from pmmstan.families.covariates import CovariateDistribution, build_integration_points
from pmmstan.families.distributions import build_distribution
from pmmstan.families.family import Family
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.quadrature import build_exponential_rule
from pmmstan.priors.prior import INTEGRATION_ORIGIN
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import find_inputs, unconstrain_value
from pmmstan.symbolic.numpy_values import ColumnValues, Values, evaluate

QUADRATURE_VALUES = dict(zip((NODE, NODE_WEIGHT), map(ColumnValues, build_exponential_rule()), strict=True))


@dataclass(frozen=True)
class ObservationTable:
    """Columns of the response components and then the covariates, with each row's frequency weight."""

    columns: Array
    weights: Array

    @classmethod
    def from_data(cls, data: ModelFrame, family: Family) -> ObservationTable:
        """Return the table of `data`. Equal values of a univariate discrete sample share one row."""
        if isinstance(data, Design):
            weights = data.freq_weights * data.var_weights * (1 if data.trials is None else data.trials)
            return cls(np.column_stack([data.y, data.X]), weights)
        columns = np.column_stack([data.y, *(data.covariates[name] for name in family.covariates)])
        if not family.discrete or columns.shape[1] > 1:
            return cls(columns, data.freq_weights)
        unique_values, inverse_indices = np.unique(columns, return_inverse=True)
        return cls(unique_values[:, None], np.bincount(inverse_indices.ravel(), data.freq_weights))

    def thin_rows(self, max_row_count: int) -> ObservationTable:
        """Return at most `max_row_count` evenly spaced rows."""
        indices = np.unique(np.linspace(0, len(self.weights) - 1, max_row_count).astype(int))
        return ObservationTable(self.columns[indices], self.weights[indices])

    def subsample_by_response(self, max_row_count: int) -> ObservationTable:
        """Return rows evenly spaced in the order of the response, with both extremes, which can dominate a fit."""
        if len(self.weights) <= max_row_count:
            return self
        order = np.argsort(self.columns[:, 0])
        return ObservationTable(self.columns[order], self.weights[order]).thin_rows(max_row_count)


def collect_known_values(spec: Spec) -> dict[sp.Basic, Any]:
    """Return the constants that need no data, with neutral values for those that only guide numerical methods."""
    values = spec.family.constants | {INTEGRATION_ORIGIN: 0.0, RESPONSE_ORIGIN: 0.0, RESPONSE_SCALE: 1.0}
    if any(
        isinstance(distribution, Family) and distribution.metadata.information
        for distribution in (spec.family, *spec.covariate_distributions.values())
    ):
        values |= QUADRATURE_VALUES
    values |= get_target_arguments(spec.target)
    for name, distribution in spec.covariate_distributions.items():
        x = sp.Symbol("x" if spec.link else name)
        if isinstance(distribution, Family):
            constants = distribution.constants | {RESPONSE_ORIGIN: 0.0, RESPONSE_SCALE: 1.0}
            values |= {build_covariate_constant(x, symbol): value for symbol, value in constants.items()}
        elif len(spec.covariate_distributions) == 1:
            values |= distribution.constants
    return values


def collect_table_values(spec: Spec, family: Family, table: ObservationTable) -> dict[sp.Basic, Any]:
    """Return the values of the constants, of the columns of `table`, and of the response's origin and scale."""
    values = collect_known_values(spec) | {ROW_WEIGHT: ColumnValues(table.weights)}
    symbols = [*family.response_symbols, *family.covariate_symbols]
    values |= {
        to_column(symbol): ColumnValues(entries) for symbol, entries in zip(symbols, table.columns.T, strict=True)
    }
    covariates = dict(zip(family.covariate_symbols, table.columns.T[len(family.response_symbols) :], strict=True))
    return values | estimate_response_scale(family, table.columns[:, 0], values | covariates)


def estimate_response_scale(family: Family, y: Array, values: Values) -> dict[sp.Basic, Any]:
    """Return the origin and scale of `y`, which locate the mass for Stan's sums and integrals over the response."""
    if not family.discrete:
        y = evaluate(
            unconstrain_value(family.response_symbols[0], *family.support_bounds),
            {**values, family.response_symbols[0]: y},
        )
    low, median, high = np.quantile(y[np.isfinite(y)] if np.isfinite(y).any() else [0.0], [0.16, 0.5, 0.84])
    return {RESPONSE_ORIGIN: median, RESPONSE_SCALE: (high - low) / 2 or 1.0}


def add_statistics(derivation: ParametricDerivation, values: Values) -> dict[sp.Basic, Any]:
    """Return `values` with each statistic whose inputs are known."""
    values = dict(values)
    for statistic in derivation.statistics:
        if statistic not in values and find_inputs(statistic.body) <= values.keys():
            values[statistic] = float(evaluate(statistic, values))
    return values


def build_covariate_quadrature(spec: Spec, estimates: dict[str, float]) -> tuple[pd.DataFrame, Array]:
    """Return quadrature points and weights for the covariates' distributions, with their parameters at `estimates`."""

    def freeze_distribution(distribution: CovariateDistribution | Family) -> Any:
        if isinstance(distribution, CovariateDistribution):
            return distribution.scipy_distribution
        return build_distribution(
            distribution, distribution.constants | {symbol: estimates[symbol.name] for symbol in distribution.unknowns}
        )

    distributions = list(spec.covariate_distributions.values())
    points, weights = build_integration_points(
        list(map(freeze_distribution, distributions)), [distribution.discrete for distribution in distributions]
    )
    return pd.DataFrame(points, columns=list(spec.covariate_distributions)), weights
