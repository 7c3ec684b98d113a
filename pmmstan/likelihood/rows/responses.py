"""The training responses of a model with linear predictors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.base.draws import Draws
from pmmstan.base.responses import PointwiseObservations, ResponseModel, ScoreTests
from pmmstan.data.design import Design
from pmmstan.derive import derive_regression
from pmmstan.families.distributions import Distribution, draw_truncated
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimands import build_family_estimand
from pmmstan.likelihood.rows.row_models import FamilyRows
from pmmstan.likelihood.rows.score_tests import RowScoreTests
from pmmstan.likelihood.rows.sums import build_model_and_layout
from pmmstan.likelihood.symbol_values import collect_known_values
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec
from pmmstan.symbolic.numpy_values import evaluate


@dataclass(frozen=True, eq=False)
class RowResponses(ResponseModel):
    """The distributions, pointwise densities and score tests of the training rows."""

    context: RowContext

    def get_distribution(self, parameters: Array) -> Distribution:
        design = self.context.likelihood.design
        estimand = build_family_estimand(self.context, design.build_rows(None))
        return estimand.get_distribution(np.arange(len(design.y)), Draws(parameters[None]))

    def select_observations(self, indices: Array) -> PointwiseObservations:
        likelihood = self.context.likelihood
        return select_design_rows(self.context.spec, likelihood.design, indices, likelihood.dispersion)

    def build_score_tests(self, parameters: Array) -> RowScoreTests | None:
        return RowScoreTests.from_likelihood(self.context.likelihood, parameters)

    def compute_tangents(self, fitted_values: Array, score_tests: ScoreTests | None) -> Array:
        likelihood, design = self.context.likelihood, self.context.likelihood.design
        if design.levels is not None:
            return np.column_stack([np.ones(len(design.X)), design.X])
        if not isinstance(score_tests, RowScoreTests):
            return design.X
        return np.sqrt(np.maximum(likelihood.weights * score_tests.information[:, 0, 0], 0))[:, None] * design.X


def select_design_rows(spec: Spec, design: Design, indices: Array, dispersion: float = 1.0) -> PointwiseObservations:
    """A discrete row of variance weight v is the average of v counts, and has the density of their total."""
    model, layout = build_model_and_layout(spec, derive_regression(spec).geometry, design, collect_known_values(spec))
    blocks, y = [block.take(indices) for block in layout.build_blocks(design)], design.y[indices]
    trials = np.ones(len(indices)) if design.trials is None else design.trials[indices]
    v, censoring = design.var_weights[indices] * trials, design.censoring and design.censoring[indices]

    def evaluate_at(draws: Draws, generator: np.random.Generator) -> tuple[Array, Array]:
        etas = [block.evaluate_at(layout.to_coefficients(draws.parameters)) + 0 * y for block in blocks]
        if isinstance(model, CategoricalRows):
            return model.compute_terms(etas, y, 1.0, (0,))[0], model.draw_codes(etas, generator)
        assert isinstance(model, FamilyRows)
        values = model.bind_predictors(etas)
        log_density = _compute_log_density(spec, model, values, y, v)
        distribution = model.build_distribution(values, v / dispersion * np.transpose(draws.get_precision_ratios()))
        if censoring is None:
            return log_density, trials * distribution.draw_values(generator)
        # The row model omits the constant terms of an exact value.
        constant = log_density - model.compute_terms(etas, y, v, (0,))[0]
        log_density = model.compute_terms(etas, censoring, v, (0,))[0] + np.where(
            censoring.kind_masks["exact"], constant, 0.0
        )
        uniforms = generator.random(log_density.shape)
        return log_density, draw_truncated(distribution, censoring.window_low, censoring.window_high, uniforms)

    is_count = spec.family.discrete and not spec.family.metadata.is_quasi_likelihood and bool((v == trials).all())
    return PointwiseObservations(design.formula.response[0], y * trials, is_count, evaluate_at)


def _compute_log_density(spec: Spec, model: FamilyRows, values: dict[sp.Basic, Any], y: Array, v: Array) -> Array:
    # Not SciPy's, which loses probabilities near 1 and gives a fractional total no mass.
    family, geometry, total = model.family, model.geometry, v * y
    values = values | {geometry.y: y, geometry.v: v}
    if family.discrete and family.support_bounds[1].is_finite and geometry.glm:
        log_binomial_coefficient = -special.betaln(total + 1, v - total + 1) - np.log1p(v)
        return v * evaluate(family.log_density_expression, values) + log_binomial_coefficient
    if family.discrete and geometry.glm:
        # Under the log link, a total of v counts has v times the mean, and v times any size.
        values |= {geometry.y: total, geometry.eta: values[geometry.eta] + np.log(v)}
        if name := spec.regression.dispersion:
            values[family.symbols[name]] = values[family.symbols[name]] * v
    return evaluate(family.log_density_expression, values)
