"""Whether the posterior of a model with linear predictors is proper, and which of its moments exist."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.model import ExistenceChecks, LogDensity, build_no_prior_error
from pmmstan.errors import PosteriorError
from pmmstan.families.links import LINKS
from pmmstan.likelihood.rows.aggregate import AverageEstimand
from pmmstan.likelihood.rows.context import RowContext
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate

_TAIL_DISTANCE = 1000.0  # posterior standard deviations, where only the tails of a prior have curvature
_MIN_RELATIVE_VARIANCE = 1e-14  # of an average, relative to that of its rows. Less is rounding error


@dataclass(frozen=True, eq=False)
class RowExistence(ExistenceChecks):
    """The existence checks of a model with linear predictors."""

    context: RowContext
    aggregate_target: MatchedEstimand | None

    def validate_posterior(self) -> None:
        spec, geometry, matching = self.context.spec, self.context.derivation.geometry, self.context.matching
        if geometry and geometry.glm and spec.prior == "flat":
            cause = None
            if matching.estimate.parameters is None:
                cause = matching.estimate.reason.format_message()
            elif LINKS[str(spec.link)].is_exponential and matching.mean_existence.get_tail_rates(0).has_flat_side:
                cause = "the likelihood tends to a constant as the mean goes to 0 or to infinity"
            if cause:
                raise PosteriorError(
                    f"The posterior is improper under the 'flat' prior ({cause}). Use 'pmm', 'aup' or 'jeffreys'."
                )
        if (
            self.aggregate_target
            and isinstance(average := self.aggregate_target.estimand, AverageEstimand)
            and spec.has_matching_prior
        ):
            expansion = matching.central_point.expansion
            row_variance = average.row_weights @ expansion.compute_variance(average.parts.source.derivatives)
            if expansion.compute_variance(self.aggregate_target.derivatives)[0] < _MIN_RELATIVE_VARIANCE * row_variance:
                raise build_no_prior_error(spec, "the average mean does not depend on the coefficients")

    def find_infinite_moments(self, order: int) -> Array:
        spec, likelihood, family = self.context.spec, self.context.likelihood, self.context.family
        # With an unknown scale the posterior is like Student's t.
        has_scale = likelihood.model.predictor_count > 1 and not family.discrete
        is_heavy = (
            has_scale
            and likelihood.informative_count - likelihood.column_count <= order
            and not self.context.estimate.is_weakly_identified
        )
        is_infinite = np.full(likelihood.dimension, is_heavy)
        for index, constant in likelihood.space.linked_parameters.items():
            # Where the family tends to a simpler one, the parameter keeps its prior's tail.
            is_infinite[index] |= constant.name == family.metadata.boundary_parameter
        if spec.uses_declared_parameters and self.aggregate_target is not None:
            # A scale's log has tails like Student's t. Only a weight that falls as the mean rises can offset them.
            max_order = (
                max(1.0, self.aggregate_target.tilt_slopes[0])
                if spec.has_matching_prior and spec.target.kind == "mean"
                else 0.0
            )
            is_infinite[0] |= has_scale and LINKS[str(spec.link)].is_exponential and order > max_order
        return is_infinite

    def has_light_tails(self, log_density: LogDensity, data: Mapping[str, Any]) -> bool:
        """Return whether the edited prior decays faster than a mean that grows exponentially."""
        context, geometry, column_count = (
            self.context,
            self.context.derivation.geometry,
            self.context.likelihood.column_count,
        )
        if not (geometry and (glm := geometry.glm) and context.derivation.prior.is_unbounded):
            return False
        if (
            context.is_link_bounded
            or context.likelihood.model.has_variable_support
            or geometry.coefficient_target is not None
        ):
            return False
        # With every row the same, only the edit's own terms depend on the coefficients.
        zeros = {name: 0 * data[name] for name in ("X", "offsets", "log_det_slope", "leverage_sum") if name in data}
        data, scale_matrix = {**data, **zeros, "defer_determinant": 1}, data["spread"][:column_count, :column_count]
        axes = np.zeros(
            (column_count, context.likelihood.dimension)
        )  # each moves one coefficient by its standard deviation
        axes[:, :column_count] = np.linalg.inv(scale_matrix / np.linalg.norm(scale_matrix, axis=1, keepdims=True)).T
        distances = _TAIL_DISTANCE * np.array([1.0, -1, 2, -2])
        gradients = log_density(data, np.vstack([0 * axes[:1], *(distance * axes for distance in distances)]))[1]
        curvatures = (gradients[0] - gradients[1:]).reshape(4, column_count, -1) @ axes.T / distances[:, None, None]
        if not np.isfinite(curvatures).all():
            return False
        eigenvalues = np.linalg.eigvalsh(curvatures + curvatures.swapaxes(1, 2))
        # A normal prior keeps its curvature at any distance; Laplace's and Student's lose theirs.
        smallest = eigenvalues[:, 0]
        if not ((smallest > 1e-12 * eigenvalues.max()).all() and (smallest[2:] > 0.9 * smallest[:2]).all()):
            return False
        if glm.dispersion is None or not geometry.target.value.has(glm.dispersion):
            return True
        center, scale = data["centre"][-1], data["spread"][-1, -1]
        log_dispersions = max(center, 0) + np.array([4.0, 6.0])
        positions = np.column_stack([np.zeros((2, column_count)), (log_dispersions - center) / scale])
        values = {**context.constants, geometry.eta: 0.0, glm.dispersion: np.exp(log_dispersions)}
        near_value, far_value = log_density(data, positions)[0] + evaluate(geometry.target.log_magnitude, values)
        return bool(far_value < near_value - 1)
