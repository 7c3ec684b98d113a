"""The likelihood of a model with linear predictors. A *point* holds the coefficients of orthonormal columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np
import pandas as pd
import sympy as sp
from scipy import linalg

from pmmstan.base.likelihood import MAX_LINK_STEP, Likelihood
from pmmstan.data.censoring import Censoring
from pmmstan.data.design import Design
from pmmstan.derivation.rows import RowGeometry
from pmmstan.families.links import LINKS
from pmmstan.likelihood.checks import get_support
from pmmstan.likelihood.rows.categorical_rows import NominalRows, OrdinalRows
from pmmstan.likelihood.rows.censored_rows import MIN_LOG_TRUNCATION_PROBABILITY, CensoredRows
from pmmstan.likelihood.rows.censoring_limits import add_censoring_limits
from pmmstan.likelihood.rows.layout import (
    Block,
    Layout,
    build_categorical_layout,
    build_family_layout,
    compute_orthonormal_span,
)
from pmmstan.likelihood.rows.row_models import FamilyRows, RowModel
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.optimize import Derivatives
from pmmstan.numerics.threads import map_in_threads
from pmmstan.spec import Spec
from pmmstan.symbolic.numpy_values import Values
from pmmstan.symbolic.parser import parse

_ROWS_PER_CHUNK = 2048


def build_model_and_layout(
    spec: Spec, geometry: RowGeometry | None, design: Design, constants: Values
) -> tuple[RowModel, Layout]:
    if geometry is not None:
        family = geometry.family.adopt_fixed_values(spec.family)
        model_class = FamilyRows if geometry.censoring_terms is None else CensoredRows
        return model_class(geometry, family, {**constants, geometry.v: 1.0}), build_family_layout(geometry, design)
    is_ordered, link, eta = spec.regression.level_kind == "ordered", LINKS[str(spec.link)], sp.Symbol("eta", real=True)
    layout = build_categorical_layout(design, is_ordered)
    predictor_count = len(layout.block_indices)
    model = (
        OrdinalRows(predictor_count, parse(link.inverse, {"eta": eta}), eta, link.forward)
        if is_ordered
        else NominalRows(predictor_count)
    )
    return model, layout


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSums(Likelihood):
    """The log likelihood and its derivatives. `RowLikelihood` adds the expansions."""

    spec: Spec
    model: RowModel
    space: Layout
    design: Design
    y: Array
    censoring: Censoring | None
    frequency_weights: Array  # the number of observations in each row
    v: Any  # variance weights, unless they are included in `frequency_weights`
    blocks: tuple[Block, ...]  # in a point's coordinates
    dispersion: float = 1.0  # Pearson's, which divides a quasi-likelihood

    @classmethod
    def from_design(cls, spec: Spec, model: RowModel, layout: Layout, design: Design) -> Self:
        frequency_weights = design.freq_weights * (1 if design.trials is None else design.trials)
        v: Any = design.var_weights if design.weight_columns[1] else 1.0
        if not spec.regression.weighted_dispersion:
            frequency_weights, v = frequency_weights * v, 1.0
        basis, inverse = layout.compute_orthonormal_basis(design, frequency_weights)
        blocks = (
            replace(block, X=block.X @ basis[np.ix_(block.indices, block.indices)])
            for block in layout.build_blocks(design)
        )
        if censoring := design.censoring:
            effective_censoring = censoring.remove_bounds(censoring.is_open_high, censoring.is_open_low)
            censoring = add_censoring_limits(design, effective_censoring, frequency_weights, get_support(spec.family))
        return cls(
            spec=spec,
            model=model,
            space=layout,
            design=design,
            y=design.y,
            censoring=censoring,
            frequency_weights=frequency_weights,
            v=v,
            basis=basis,
            inverse_basis=inverse,
            blocks=tuple(blocks),
        )

    def select_rows(self, rows: Array | slice) -> Self:
        """Return the likelihood of `rows`, in the same coordinates."""
        v, blocks = self.v[rows] if np.ndim(self.v) else self.v, tuple(block.take(rows) for block in self.blocks)
        censoring = self.censoring and self.censoring[rows]
        return replace(
            self,
            y=self.y[rows],
            censoring=censoring,
            frequency_weights=self.frequency_weights[rows],
            v=v,
            blocks=blocks,
        )

    def restrict_to_span(self) -> Self:
        """Return the likelihood in orthonormal coordinates for the subspace that its rows identify."""
        spans = [
            np.eye(1) if block.is_constant else compute_orthonormal_span(block.X, self.frequency_weights)
            for block in self.blocks
        ]
        transform, stops = linalg.block_diag(*spans), np.cumsum([span.shape[1] for span in spans])
        blocks = (
            replace(block, X=block.X @ span, indices=np.arange(stop - span.shape[1], stop))
            for block, span, stop in zip(self.blocks, spans, stops, strict=True)
        )
        inverse = np.linalg.pinv(transform) @ self.inverse_basis
        return replace(self, basis=self.basis @ transform, inverse_basis=inverse, blocks=tuple(blocks))

    @property
    def responses(self) -> Any:
        """The responses as the row model takes them."""
        return self.censoring or self.y

    @cached_property
    def weights(self) -> Array:
        return self.frequency_weights / self.dispersion

    @cached_property
    def observation_count(self) -> float:
        return float(self.frequency_weights.sum())

    @cached_property
    def informative_count(self) -> float:
        """The observation count, minus the rows censored on the more frequent side, which add little information."""
        censored_counts = (
            [self.frequency_weights[self.censoring.kind_masks[side]].sum() for side in ("above", "below")]
            if self.censoring
            else [0]
        )
        return self.observation_count - float(max(censored_counts))

    @property
    def columns(self) -> Array:
        """The orthonormal columns of the main predictor."""
        return self.blocks[0].X

    @property
    def column_count(self) -> int:
        return self.columns.shape[1]

    def compute_etas(self, points: Array) -> list[Array]:
        return [block.evaluate_at(points) for block in self.blocks]

    def compute_max_step(self, point: Array, changes: Array) -> float:
        """Return the multiple of `changes` by which each row's main predictor can fall, within the link's domain."""
        if (min_eta := LINKS[str(self.spec.link)].min_eta) is None:
            return np.inf
        return float(np.min((self.blocks[0].evaluate_at(point) - min_eta) / changes))

    def compute_terms(self, points: Array, *orders: int) -> list[Array]:
        """Return the result of `RowModel.compute_terms` for every row."""
        return self.model.compute_terms(self.compute_etas(points), self.responses, self.v, orders)

    def get_symbol_values(self, point: Array) -> dict[sp.Basic, Any]:
        """Return the values of the family's symbols in every row."""
        assert isinstance(self.model, FamilyRows)
        geometry = self.model.geometry
        return self.model.bind_predictors(self.compute_etas(point)) | {geometry.y: self.y, geometry.v: self.v}

    def assemble_gradient(self, derivatives: Sequence[Array], weights: Array) -> Array:
        """Return the gradient of a weighted sum over rows, from each row's `derivatives` in the first predictors."""
        total = np.zeros((*np.broadcast_shapes(*map(np.shape, derivatives))[:-1], self.dimension))
        for block, derivative in zip(self.blocks, derivatives, strict=False):
            weighted_columns = weights[:, None] * block.X
            total[..., block.indices] += (
                np.broadcast_to(derivative, (*total.shape[:-1], len(weights))) @ weighted_columns
            )
        return total

    def assemble_hessian(self, triangle: Sequence[Array], weights: Array) -> Array:
        """Return the Hessian of a weighted sum over rows, from the upper `triangle` of each row's Hessian."""
        batch_shape, predictor_count = (
            np.broadcast_shapes(*map(np.shape, triangle))[:-1],
            int(np.sqrt(2 * len(triangle))),
        )
        total = np.zeros((*batch_shape, self.dimension, self.dimension))
        for (j, r), derivative in zip(combinations_with_replacement(range(predictor_count), 2), triangle, strict=True):
            first, second = self.blocks[j], self.blocks[r]
            right = second.X * (weights * derivative)[..., None]
            part = right.sum(-2, keepdims=True) if first.is_constant else first.X.T @ right
            total[..., *np.ix_(first.indices, second.indices)] += part
            if j != r:
                total[..., *np.ix_(second.indices, first.indices)] += part.mT
        return total

    def map_points(self, function: Callable[[Array], Array], points: Array) -> Array:
        """Apply `function` to batches of `points` in threads, and concatenate the results."""
        batches = list(split_into_chunks(len(points), len(self.frequency_weights))) or [slice(0)]
        return np.concatenate(list(map_in_threads(lambda batch: function(points[batch]), batches, warm_up=False)))

    def merge_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return one index for each distinct censored row among `rows`, and its total frequency weight."""
        assert self.censoring is not None
        predictors = (part for block in self.blocks if not block.is_constant for part in (block.X, block.offset))
        columns = (self.censoring.low, self.censoring.high, self.v + np.zeros(len(self.y)), *predictors)
        keys = pd.util.hash_pandas_object(pd.DataFrame(np.column_stack(columns)[rows]), index=False)
        _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
        return rows[first_indices], np.bincount(groups, self.frequency_weights[rows], len(first_indices))

    @cached_property
    def truncation_likelihood(self) -> Self | None:
        """The probabilities of the rows' truncation intervals, as a likelihood. None without truncation."""
        censoring = self.censoring
        return (
            replace(self, censoring=censoring.truncation_intervals)
            if censoring is not None and censoring.is_truncated
            else None
        )

    @cached_property
    def untruncated(self) -> Self:
        assert self.censoring is not None
        infinities = np.full(len(self.y), np.inf)
        return replace(self, censoring=replace(self.censoring, window_low=-infinities, window_high=infinities))

    @cached_property
    def _row_chunks(self) -> list[Self]:
        """The untruncated rows, in chunks of one censoring kind that fit the CPU cache for a batch of points."""
        sets = [self]
        if self.censoring is not None:
            sets = []
            for kind, is_member in self.censoring.kind_masks.items():
                rows = np.flatnonzero(is_member)
                rows, frequency_weights = (
                    (rows, self.frequency_weights[rows]) if kind == "exact" else self.merge_rows(rows)
                )
                sets.append(replace(self.untruncated.select_rows(rows), frequency_weights=frequency_weights))
        return [rows.select_rows(part) for rows in sets for part in split_into_chunks(len(rows.y), 1, _ROWS_PER_CHUNK)]

    def _sum_over_chunks(
        self, function: Callable[[Self, Array], Array], points: Array, shape: tuple[int, ...] = ()
    ) -> Array:
        """Sum `function`, whose result for one point has this `shape`, over the untruncated rows."""
        batches = list(
            split_into_chunks(len(points), max((len(chunk.y) for chunk in self._row_chunks), default=1))
        ) or [slice(0)]

        def sum_chunks(batch: slice) -> Array:
            return sum(
                (function(chunk, points[batch]) for chunk in self._row_chunks), np.zeros((len(points[batch]), *shape))
            )

        return np.concatenate(list(map_in_threads(sum_chunks, batches, warm_up=False)))

    def compute_log_likelihood(self, points: Array) -> Array:
        """Return the log likelihood at each point."""
        totals = self._sum_over_chunks(lambda rows, batch: rows.compute_terms(batch, 0)[0] @ rows.weights, points)
        if self.truncation_likelihood is None:
            return totals
        log_probabilities = self.truncation_likelihood.compute_log_likelihood(points)
        return np.where(
            log_probabilities > MIN_LOG_TRUNCATION_PROBABILITY * self.observation_count,
            totals - log_probabilities,
            -np.inf,
        )

    def compute_scores(self, points: Array) -> Array:
        """Return the log likelihood's gradient at each point."""
        scores = self._sum_over_chunks(
            lambda rows, batch: rows.assemble_gradient(rows.compute_terms(batch, 1), rows.weights),
            points,
            (self.dimension,),
        )
        return (
            scores if self.truncation_likelihood is None else scores - self.truncation_likelihood.compute_scores(points)
        )

    def compute_hessians(self, points: Array) -> Array:
        """Return the log likelihood's Hessian at each point."""
        hessians = self._sum_over_chunks(
            lambda rows, batch: rows.assemble_hessian(rows.compute_terms(batch, 2), rows.weights),
            points,
            (self.dimension,) * 2,
        )
        return (
            hessians
            if self.truncation_likelihood is None
            else hessians - self.truncation_likelihood.compute_hessians(points)
        )

    def compute_derivatives(self, point: Array) -> Derivatives:
        log_density, *terms = self.compute_terms(point, 0, 1, 2)
        scores, second_derivatives = terms[: self.model.predictor_count], terms[self.model.predictor_count :]
        value = (
            float(self.weights @ log_density)
            if (self.space.threshold_differences @ self.basis @ point > 0).all()
            else np.nan
        )
        return (
            value,
            self.assemble_gradient(scores, self.weights),
            self.assemble_hessian(second_derivatives, self.weights),
        )

    @cached_property
    def max_steps(self) -> Array:
        steps = np.full(self.dimension, np.inf)
        for block in self.blocks[1:]:
            steps[block.indices] = MAX_LINK_STEP / np.sqrt(np.mean(block.X**2, axis=0))
        for block, has_units in zip(self.blocks, self.model.has_units, strict=True):
            steps[block.indices[: len(block.indices) * has_units]] = np.inf
        return steps
