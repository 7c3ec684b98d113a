"""The probability of each level of an ordinal or categorical response, in each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, ObservationModel, RowMetadata, WeightRule, expand_index
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.data.design import NewRows
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import Range
from pmmstan.families.distributions import Distribution, ScipyDistribution
from pmmstan.likelihood.rows.categorical_rows import CategoricalRows
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.likelihood.rows.estimands import apply_chain_rule, evaluate_predictors
from pmmstan.likelihood.rows.layout import Block
from pmmstan.likelihood.rows.likelihood import RowLikelihood
from pmmstan.numerics.arrays import Array


def build_level_estimand(context: RowContext, new_rows: NewRows) -> LevelEstimand:
    likelihood, levels, prior = context.likelihood, context.likelihood.design.levels, context.derivation.prior
    assert isinstance(likelihood.model, CategoricalRows) and levels is not None
    row_indices, level_codes = np.divmod(np.arange(len(new_rows.index) * len(levels)), len(levels))
    arrays = new_rows.is_missing[row_indices], new_rows.is_inestimable[row_indices], new_rows.freq_weights[row_indices]
    return LevelEstimand(
        rows=RowMetadata(expand_index(new_rows.index, levels), *arrays, np.ones(len(row_indices)), levels),
        range=Range.PROBABILITY,
        weight_rule=WeightRule(prior.row_weight, is_unbounded=prior.is_unbounded),
        likelihood=likelihood,
        model=likelihood.model,
        new_rows=new_rows,
        blocks=likelihood.space.build_blocks(new_rows),
        row_indices=row_indices,
        level_codes=level_codes,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelEstimand(Estimand, ObservationModel):
    """A new observation is 1 if it has the level, and otherwise 0."""

    likelihood: RowLikelihood
    model: CategoricalRows
    new_rows: NewRows
    blocks: Sequence[Block]
    row_indices: Array  # into `new_rows`, for each predicted row
    level_codes: Array

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        distinct, inverse = np.unique(self.row_indices[indices], return_inverse=True)
        probabilities = self.model.compute_probabilities(evaluate_predictors(self.blocks, distinct, draws.parameters))
        return probabilities[self.level_codes[indices], inverse]

    def compute_derivatives(self, point: ExpansionPoint) -> TargetDerivatives:
        etas = [eta[:, 0] for eta in evaluate_predictors(self.blocks, self.row_indices, point.parameters[None])]
        log_density, *terms = self.model.compute_terms(etas, self.level_codes, 1.0, (0, 1, 2))
        values, scores = np.exp(log_density), np.stack(terms[: self.model.predictor_count], axis=-1)
        hessians = (
            self.model.build_symmetric_matrix(terms[self.model.predictor_count :])
            + scores[:, :, None] * scores[:, None]
        )
        contrast_matrices = [
            block.take(self.row_indices).build_contrast_matrix(len(self.rows), len(point.parameters))
            for block in self.blocks
        ]
        return apply_chain_rule(
            point, values, values[:, None] * scores, values[:, None, None] * hessians, contrast_matrices
        )

    def find_infinite_means(self) -> Array:
        return np.zeros(len(self.rows), dtype=bool)

    def is_ratio_infinite(self, numerator: Array, denominator: Array, is_odds: bool) -> bool:
        """A probability decays at most exponentially, and the likelihood does so once for each row of its level."""
        design, (used_indices,) = self.likelihood.design, np.nonzero(denominator)
        has_level = design.y == self.level_codes[used_indices[0]]
        columns, weights = design.X[has_level], self.likelihood.frequency_weights[has_level]
        # The average row must be a sum of such rows with less than their own weights, or the mean may not exist.
        average_row, sqrt_weights = (
            denominator[used_indices] @ self.new_rows.X[self.row_indices[used_indices]],
            np.sqrt(weights),
        )
        fractions = np.linalg.lstsq((columns * sqrt_weights[:, None]).T, average_row)[0] / sqrt_weights
        return is_odds or not (np.allclose(fractions * weights @ columns, average_row) and np.abs(fractions).max() < 1)

    @property
    def is_indicator(self) -> bool:
        return True

    def get_distribution(self, indices: Array, draws: Draws, draw_indices: Array | None = None) -> Distribution:
        etas = evaluate_predictors(self.blocks, self.row_indices[indices], draws.parameters, draw_indices)
        probabilities = self.model.compute_probabilities(etas)[self.level_codes[indices], np.arange(len(indices))]
        return ScipyDistribution("bernoulli", {"p": probabilities})

    def draw_totals(
        self, indices: Array, frequency_weights: Array, draws: Draws, generator: np.random.Generator
    ) -> Array:
        """`indices` must contain every level of each row of data."""
        level_count, probabilities = self.rows.level_count, np.nan_to_num(self.evaluate_at(indices, draws))
        probabilities = probabilities.reshape(-1, level_count, len(draws.parameters)).swapaxes(1, 2)
        trials = np.nan_to_num(np.ceil(frequency_weights[::level_count])).astype(int)
        counts = generator.multinomial(trials, probabilities / probabilities.sum(2, keepdims=True)).swapaxes(1, 2)
        return counts.reshape(len(indices), -1) * frequency_weights / np.maximum(np.ceil(frequency_weights), 1)

    def draw_labels(self, parameters: Array, generator: np.random.Generator) -> pd.DataFrame:
        codes = self.model.draw_codes(
            evaluate_predictors(self.blocks, np.arange(len(self.new_rows.index)), parameters), generator
        )
        codes[self.new_rows.is_missing | self.new_rows.is_inestimable] = -1
        dtype = pd.CategoricalDtype(self.rows.levels, ordered=self.likelihood.spec.regression.level_kind == "ordered")
        frame = pd.DataFrame({k: pd.Categorical.from_codes(row, dtype=dtype) for k, row in enumerate(codes)})
        return frame.set_axis(self.new_rows.index, axis=1)
