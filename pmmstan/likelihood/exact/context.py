"""The results of the stages that precede the estimands and the program of a model with exact priors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import sympy as sp

from pmmstan.base.estimand import RowMetadata
from pmmstan.base.matching import Matching
from pmmstan.data.design import NewRows
from pmmstan.data.model_frame import ModelFrame
from pmmstan.derivation.parametric import ParametricGeometry
from pmmstan.derive import ParametricDerivation
from pmmstan.families.family import Family
from pmmstan.likelihood.exact.integrability import SymbolicExistenceChecks
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.likelihood.symbol_values import build_covariate_quadrature
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec


@dataclass(frozen=True, eq=False)
class ExactContext:
    """The data, likelihood, existence checks and matching of one model with exact priors."""

    spec: Spec
    data: ModelFrame
    family: Family
    likelihood: SymbolicLikelihood
    existence: SymbolicExistenceChecks
    matching: Matching

    @property
    def derivation(self) -> ParametricDerivation:
        return self.likelihood.derivation

    @property
    def geometry(self) -> ParametricGeometry:
        return self.derivation.geometry

    def read_covariates(self, newdata: Any) -> tuple[RowMetadata, dict[sp.Basic, Array]]:
        """Return the rows of `newdata`, and the values of each covariate's symbol in them."""
        new_rows = self.data.build_rows(newdata)
        columns = (
            [new_rows.X[:, 0]]
            if isinstance(new_rows, NewRows)
            else [new_rows.covariates[name] for name in self.family.covariates]
        )
        rows = RowMetadata.from_index(
            new_rows.index, is_missing=new_rows.is_missing, frequency_weights=new_rows.freq_weights
        )
        return rows, dict(zip(self.family.covariate_symbols, columns, strict=True))

    @cached_property
    def averaged_rows(self) -> tuple[RowMetadata, dict[sp.Basic, Array], Array]:
        """The rows that an averaged target is a weighted mean of, their covariate values, and their weights."""
        if self.spec.covariate_distributions:
            estimates = dict(zip(map(str, self.family.unknowns), self.matching.central_parameters, strict=True))
            points, row_weights = build_covariate_quadrature(self.spec, estimates)
            return *self.read_covariates(points.rename(columns=self.data.covariate_columns)), row_weights
        table = self.likelihood.table
        rows = RowMetadata.from_index(pd.RangeIndex(len(table.weights)), frequency_weights=table.weights)
        covariates: dict[sp.Basic, Array] = dict(zip(self.family.covariate_symbols, table.columns.T[1:], strict=True))
        return rows, covariates, table.weights / self.likelihood.observation_count
