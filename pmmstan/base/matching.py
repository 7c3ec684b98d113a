"""From an estimand and the estimate to the matching weight, the plug-in and the diagnostics."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy as sp

from pmmstan.base.diagnostics import Diagnostic, StatusCode, get_mask
from pmmstan.base.draws import Draws
from pmmstan.base.estimand import Estimand, PlugIns, RowMetadata
from pmmstan.base.estimate import BoundaryLimit, Estimate
from pmmstan.base.likelihood import ExpansionPoint
from pmmstan.base.prior import BoundPrior
from pmmstan.derivation.expansion import TargetDerivatives
from pmmstan.derivation.symbolic_target import Range
from pmmstan.numerics.arrays import Array
from pmmstan.priors import weights
from pmmstan.priors.weights import Weight
from pmmstan.symbolic.numpy_values import evaluate_all

_MAX_RANGE_RATIO = 0.1  # a value that keeps more of its range at the limit is not identified
_DIVERGENCE_FACTOR = 3.0  # a value that changes this much between the last two stages of a limit tends to 0 or infinity


@dataclass(frozen=True, eq=False, kw_only=True)
class Matching:
    """The points at which the estimands of one model are expanded. Each is computed when it is first needed."""

    prior_name: str
    estimate: Estimate
    prior: BoundPrior  # the base prior
    fallback_prior: BoundPrior  # whose posterior mode replaces the MLE where that does not exist
    is_bias_known: bool = True  # false if the third derivatives of the log likelihood have no mean

    @cached_property
    def mode(self) -> Draws:
        """The centre of the posterior under the base prior."""
        return self.prior.build_draws(self.prior.center_parameters[None])

    @cached_property
    def central_parameters(self) -> Array:
        point = self.estimate.point
        return self.fallback_prior.center_parameters if point is None else self.prior.likelihood.to_parameters(point)

    @cached_property
    def central_point(self) -> ExpansionPoint:
        """The expansion from expected derivatives, at the MLE if it exists."""
        return self.prior.likelihood.expand_at(self.central_parameters)

    @cached_property
    def tilt_point(self) -> ExpansionPoint:
        """The expansion that sets the tilts, with the gradient of the base prior."""
        return self.build_tilt_point()

    def build_tilt_point(self) -> ExpansionPoint:
        """'pmm' matches this sample's plug-in, so it uses observed derivatives. 'aup' uses expected ones."""
        is_observed = self.prior_name == "pmm"
        observed = self.prior.likelihood.expand_observed_at(self.central_parameters) if is_observed else None
        return self.prior.add_gradient(observed or self.central_point)

    @property
    def bias_point(self) -> ExpansionPoint | None:
        """The expansion that corrects the bias of a plug-in, if there is one."""
        return self.central_point if self.is_bias_known and self.estimate.parameters is not None else None


def compute_tilt_slopes(
    prior_name: str, point: ExpansionPoint, derivatives: TargetDerivatives, value_range: Range, power: float = 0.0
) -> Array:
    """Return each target's slope, or NaN if it has no variance. The base prior is divided by target**`power`."""
    with np.errstate(all="ignore"):
        residual = point.expansion.compute_residual(prior_name, derivatives, point.prior_gradient)
        slopes = (
            residual
            / (point.expansion.compute_variance(derivatives) * value_range.compute_scale_derivative(derivatives.value))
            - power
        )
    return np.where(residual == 0, -power, np.where(np.isfinite(slopes), slopes, np.nan))


@dataclass(frozen=True)
class WeightedValues:
    """Arrays of shape (rows, draws)."""

    value: Array
    log_weight: Array | None = None
    max_log_weight: Array | None = None

    def compute_log_weights(self, bound_increase: float = 0.0) -> Array | float:
        """Return the log weights under their bound, which is raised by `bound_increase`."""
        if self.log_weight is None or self.max_log_weight is None:
            return 0.0 if self.log_weight is None else self.log_weight
        return np.minimum(self.log_weight, self.max_log_weight + bound_increase)


@dataclass(frozen=True, eq=False)
class MatchedEstimand:
    """An estimand with the constants of its matching weight."""

    estimand: Estimand
    matching: Matching
    is_aggregate: bool = False  # whether it is the model's aggregate target, whose weight is part of the posterior
    mixture: tuple[MatchedEstimand, Array] | None = None  # rows and weights, if its mean is the average of theirs

    def __len__(self) -> int:
        return len(self.estimand.rows)

    @property
    def rows(self) -> RowMetadata:
        return self.estimand.rows

    @property
    def weight(self) -> Weight | None:
        return self.estimand.weight_rule.weight

    @cached_property
    def derivatives(self) -> TargetDerivatives:
        """The values and derivatives at the central point."""
        return self.estimand.compute_derivatives(self.matching.central_point)

    @cached_property
    def tilt_slopes(self) -> Array:
        """The slope of each row's tilt, or NaN where none exists."""
        estimand, point = self.estimand, self.matching.tilt_point
        slopes = compute_tilt_slopes(
            self.matching.prior_name, point, estimand.compute_derivatives(point), estimand.range
        )
        return np.where(np.isnan(estimand.fixed_bounds).all(1), slopes, 0.0)  # an infinite MLE cannot be matched

    @cached_property
    def constants(self) -> dict[sp.Basic, Array]:
        """Each row's values of the constants in `weight`."""
        if (weight := self.weight) is None:
            return {}
        estimand = self.estimand
        constants: dict[sp.Basic, Array] = (
            {weights.TILT_SLOPE: np.nan_to_num(self.tilt_slopes)} if weight.is_tilt else {}
        )
        at_mode = {**estimand.get_symbol_values(np.arange(len(self)), self.matching.mode)}
        at_mode |= {symbol: values[:, None] for symbol, values in constants.items()}
        is_limited = estimand.weight_rule.is_unbounded and weight.log_magnitude is not None
        variance = self.matching.central_point.expansion.compute_variance(self.derivatives)
        return constants | weights.compute_bound_constants(weight, at_mode, is_limited, estimand.range, variance)

    def evaluate_at(self, indices: Array, draws: Draws) -> Array:
        return self.estimand.evaluate_at(indices, draws)

    def evaluate_weighted(self, indices: Array, draws: Draws) -> WeightedValues:
        """Return the values of the rows at `indices`, with the log weights that match their means."""
        rule, constants = self.estimand.weight_rule, {}
        if rule.log_factor is not None:
            expressions = [rule.value, rule.log_factor]
        elif rule.weight is not None:
            expressions = [rule.value, rule.weight.unclipped_log_weight, rule.weight.max_log_weight]
            constants = {symbol: values[indices, None] for symbol, values in self.constants.items()}
        else:
            return WeightedValues(self.evaluate_at(indices, draws))
        arrays = evaluate_all(expressions, {**self.estimand.get_symbol_values(indices, draws), **constants})
        return WeightedValues(*(np.broadcast_to(array, (len(indices), len(draws.parameters))) for array in arrays))

    @cached_property
    def plug_ins(self) -> PlugIns:
        estimate, undefined = self.matching.estimate, np.full(len(self), np.nan)
        if (plug_ins := self.estimand.compute_plug_ins()) is not None:
            return plug_ins
        if estimate.limit is not None:
            return _evaluate_limit(self.estimand, estimate.limit)
        if estimate.parameters is None:
            return PlugIns(undefined, undefined, np.ones(len(self), dtype=bool))
        point = self.matching.bias_point
        corrected = undefined if point is None else point.correct_bias(self.derivatives)
        return PlugIns(self.derivatives.value, corrected, np.zeros(len(self), dtype=bool))

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics that do not depend on the posterior draws."""
        rule, diagnostics = self.estimand.weight_rule, self.estimand.find_diagnostics()
        if rule.weight is None:  # otherwise the weight bound makes every mean finite
            diagnostics.append(Diagnostic(StatusCode.MEAN_INFINITE, self.estimand.find_infinite_means()))
        elif rule.undefined_code is not None:
            diagnostics.append(
                Diagnostic(rule.undefined_code, ~np.isfinite(self.constants[weights.LOG_WEIGHT_AT_MODE]))
            )
        if rule.weight is not None and rule.weight.is_tilt:
            diagnostics.append(Diagnostic(StatusCode.NOT_MATCHED, np.isnan(self.tilt_slopes)))
        return [*find_input_diagnostics(self.rows), *diagnostics]

    def get_mask(self, *codes: StatusCode) -> Array:
        """Return which rows have one of `codes` among `diagnostics`."""
        return get_mask(self.diagnostics, len(self), *codes)


def find_input_diagnostics(rows: RowMetadata) -> list[Diagnostic]:
    return [
        Diagnostic(StatusCode.MISSING_INPUT, rows.is_missing),
        Diagnostic(StatusCode.NOT_ESTIMABLE, rows.is_inestimable),
    ]


def _evaluate_limit(estimand: Estimand, limit: BoundaryLimit) -> PlugIns:
    """Return the limits of the plug-in estimates along the path to the supremum of the likelihood."""
    indices = np.arange(len(estimand.rows))
    previous, final = estimand.evaluate_at(
        indices, Draws(np.array([limit.previous_parameters, limit.final_parameters]))
    ).T
    with np.errstate(all="ignore"):
        initial_range, final_range = (
            np.ptp(estimand.evaluate_at(indices, Draws(points)), axis=1)
            for points in (limit.mode_neighbors, limit.final_neighbors)
        )
        is_vanishing = (estimand.range is not Range.REAL) & (previous / final > _DIVERGENCE_FACTOR)
        is_divergent = np.abs(final / previous) > _DIVERGENCE_FACTOR
    is_unidentified = final_range > _MAX_RANGE_RATIO * initial_range
    value = np.select([is_vanishing, is_divergent, is_unidentified], [0.0, final * np.inf, np.nan], final)
    return PlugIns(value, np.full(len(value), np.nan), (value != final) | (not limit.is_on_boundary))
