"""The training responses of a model with exact priors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.draws import Draws
from pmmstan.base.responses import PointwiseObservations, ResponseModel, ScoreTests
from pmmstan.data.design import Design
from pmmstan.data.observations import Observations
from pmmstan.errors import ModelError
from pmmstan.families.distributions import Distribution, TabulatedDistribution, build_distribution
from pmmstan.families.multivariate import draw_vectors
from pmmstan.likelihood.exact.context import ExactContext
from pmmstan.likelihood.rows.responses import select_design_rows
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate


@dataclass(frozen=True, eq=False)
class SampleResponses(ResponseModel):
    """Independent observations, perhaps with the family's own covariates."""

    context: ExactContext
    data: Observations

    def _get_covariates(self, index: Any) -> dict[sp.Basic, Array]:
        return {self.context.family.symbols[name]: column[index] for name, column in self.data.covariates.items()}

    def get_distribution(self, parameters: Array) -> Distribution:
        values = self.context.likelihood.get_values(parameters[None, None]) | self._get_covariates(np.s_[:, None])
        return build_distribution(self.context.family, values)

    def select_observations(self, indices: Array) -> PointwiseObservations:
        family, likelihood = self.context.family, self.context.likelihood
        observed, covariates, row_count = self.data.y[indices], self._get_covariates(indices), len(indices)
        responses = dict(zip(family.response_symbols, observed.reshape(row_count, -1).T, strict=True))

        def evaluate_at(draws: Draws, generator: np.random.Generator) -> tuple[Array, Array]:
            parameters = draws.parameters
            values = likelihood.get_values(parameters[:, None]) | covariates
            log_density = evaluate(
                family.log_density_expression + self.context.geometry.covariate_log_density, values | responses
            )
            if family.metadata.components:
                vectors = draw_vectors(self.context.spec.family, np.repeat(parameters, row_count, axis=0), generator)
                return log_density, vectors.reshape(len(parameters), row_count, -1)
            if family.metadata.scipy_distribution is None:
                # Without covariates, one table for each draw serves all its observations.
                return log_density, TabulatedDistribution(family, values).ppf(
                    generator.random((len(parameters), row_count))
                )
            values = likelihood.get_values(np.repeat(parameters[:, None], row_count, axis=1)) | covariates
            return log_density, build_distribution(family, values).draw_values(generator)

        return PointwiseObservations(self.data.response_name, observed, family.discrete, evaluate_at)


@dataclass(frozen=True, eq=False)
class SlopeResponses(ResponseModel):
    """The rows of the paper's regression on one slope."""

    context: ExactContext
    design: Design

    def get_distribution(self, parameters: Array) -> Distribution:
        if (self.design.observation_counts != 1).any():
            raise ModelError("Residuals of the paper's single slope need one trial a row. Leave out target='average'.")
        covariates = {self.context.family.covariate_symbols[0]: self.design.X}
        return build_distribution(
            self.context.family, self.context.likelihood.get_values(parameters[None, None]) | covariates
        )

    def select_observations(self, indices: Array) -> PointwiseObservations:
        context, pointwise = self.context, select_design_rows(self.context.spec, self.design, indices)
        covariates = {context.family.covariate_symbols[0]: self.design.X[indices, 0]}

        def evaluate_at(draws: Draws, generator: np.random.Generator) -> tuple[Array, Array]:
            """A covariate whose distribution contains the slope is part of the observation."""
            log_density, predictive = pointwise.evaluate_at(draws, generator)
            values = context.likelihood.get_values(draws.parameters[:, None]) | covariates
            covariate_density = evaluate(context.geometry.covariate_log_density, values)
            return log_density + self.design.observation_counts[indices] * covariate_density, predictive

        return replace(pointwise, evaluate_at=evaluate_at)

    def compute_tangents(self, fitted_values: Array, score_tests: ScoreTests | None) -> Array:
        return self.design.X
