"""Whether a posterior of named parameters is proper, and whether its target has a mean."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import sympy as sp

from pmmstan.base.model import ExistenceChecks, build_no_prior_error
from pmmstan.derivation.symbolic_target import SymbolicTarget
from pmmstan.derive import ParametricDerivation
from pmmstan.errors import PosteriorError
from pmmstan.likelihood.checks import format_point
from pmmstan.likelihood.exact.modes import is_mode_influential, select_distinct_optima
from pmmstan.likelihood.exact.objective import SymbolicObjective
from pmmstan.likelihood.exact.rounding import MAX_ROUNDING_FOR_SAMPLING, MAX_ROUNDING_FOR_WEIGHTS
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.integrability_check import LOG_NEGLIGIBLE_WEIGHT, BatchFunction, IntegrabilityCheck
from pmmstan.numerics.optimize import Optimum
from pmmstan.priors import weights
from pmmstan.spec import Spec
from pmmstan.symbolic.nodes import Expectation, Named, OuterIntegral, PathIntegral

_MIN_RELATIVE_RANGE = 1e-5  # (max - min) / max of the response; likelihood terms can grow as its inverse square


class SymbolicExistenceChecks(ExistenceChecks):
    """Numerical checks that the posteriors are proper and that their means are finite.

    `objective.values` is shared with the likelihood, and gains the prior's constants before `integrability_check` runs.
    """

    def __init__(
        self,
        spec: Spec,
        derivation: ParametricDerivation,
        objective: SymbolicObjective,
        mle: Array | None,
        maxima: Sequence[Optimum],
    ) -> None:
        """`maxima` are the results of maximising the likelihood, by decreasing log likelihood."""
        self.spec, self.derivation, self.mle, self.maxima = spec, derivation, mle, maxima
        self.full_objective = objective
        self.sampled_objective = replace(objective, space=derivation.sampled_space)
        aggregate_targets = derivation.geometry.aggregate_targets
        self.target = aggregate_targets[0] if aggregate_targets else None
        self.log_growth = self.target.log_magnitude if self.target else sp.S.Zero
        self.has_one_parameter = len(objective.space) == 1
        self.needs_weight_bound = False

    @cached_property
    def interval_mode(self) -> Optimum:
        return self.full_objective.find_posterior_mode(self.derivation.interval_prior, self.mle)

    @cached_property
    def other_modes(self) -> list[Optimum]:
        """The secondary modes of the interval posterior whose mass is not negligible."""
        if len(self.maxima) == 1:
            return []
        main_mode, objective = self.interval_mode, self.full_objective
        modes = (
            objective.find_posterior_mode(self.derivation.interval_prior, objective.space.constrain(maximum.point))
            for maximum in self.maxima
        )
        return [
            mode
            for mode in select_distinct_optima(main_mode, (mode for mode in modes if mode.is_attained))
            if is_mode_influential(main_mode, mode)
        ]

    @cached_property
    def rounding_error(self) -> float:
        """The rounding error of the log likelihood at its maximum, as Stan computes it."""
        unstabilized = replace(self.full_objective, log_likelihood=self.derivation.geometry.log_likelihood)
        optimum = self.maxima[0] if self.maxima[0].is_attained else self.interval_mode
        return unstabilized.estimate_rounding_error(optimum.point) if optimum.is_attained else 0.0

    @cached_property
    def interval_check(self) -> IntegrabilityCheck:
        return self.full_objective.build_integrability_check(
            self.derivation.interval_prior, self.interval_mode, sp.S.Zero
        )

    @cached_property
    def interval_grid(self) -> tuple[Array, Array]:
        return self._build_multimodal_grid(self.interval_check, self.full_objective, self.derivation.interval_prior)

    def build_grid(self) -> tuple[Array, Array]:
        """Return nodes and log weights for one parameter, which also cover the tail of a target with a finite mean."""
        log_magnitude = (
            self.sampled_objective.build_function(self.log_growth)
            if self.target and not self.infinite_means.any()
            else None
        )
        return self._build_multimodal_grid(
            self.integrability_check,
            self.sampled_objective,
            self.derivation.prior.log_density,
            self.monotone_interval,
            log_magnitude,
        )

    def _build_multimodal_grid(
        self,
        check: IntegrabilityCheck,
        objective: SymbolicObjective,
        log_prior: sp.Expr,
        limits: tuple[float, float] = (-np.inf, np.inf),
        log_magnitude: BatchFunction | None = None,
    ) -> tuple[Array, Array]:
        """Return the nodes and log weights of a grid that covers every mode, or raise if a weight is NaN."""
        other_checks = []
        for mode in self.other_modes:
            center = objective.space.unconstrain(self.full_objective.space.constrain(mode.point))
            if np.isfinite(center).all():
                other_checks.append(replace(check, center=center, scale=np.abs(mode.covariance_factor[0])))
        points, log_weight = check.build_grid(limits, log_magnitude, other_checks)
        if (is_failed := np.isnan(log_weight)).any():
            raise _build_prior_failure_error(points[is_failed.argmax()], objective, log_prior)
        return points, log_weight

    @cached_property
    def mode(self) -> Optimum:
        """The sampler's centre: the posterior mode, under a similar prior if this one is costly or has no mode."""
        prior = self.derivation.prior
        is_restricted = self.sampled_objective.space != self.full_objective.space
        if self.has_one_parameter:
            return (
                self.sampled_objective.find_posterior_mode(self.derivation.interval_prior, self.mle)
                if is_restricted
                else self.interval_mode
            )
        base = prior.log_density if prior.base is None else prior.base
        mode = self.sampled_objective.find_posterior_mode(base, self.mle)
        return mode if mode.is_attained else self.interval_mode

    @cached_property
    def integrability_check(self) -> IntegrabilityCheck:
        return self.sampled_objective.build_integrability_check(
            self.derivation.prior.log_density, self.mode, self.log_growth
        )

    @cached_property
    def tail_parameters(self) -> Array:
        """The parameters at the points where `integrability_check` evaluates the posterior."""
        return self.sampled_objective.space.constrain(self.integrability_check.points)

    def choose_power(self) -> float:
        """Return the first power of the target that, dividing the base prior, gives a proper posterior and finite mean.

        If there is none, return 0 and set `needs_weight_bound`: the weight bound then keeps the mean finite.
        """
        prior, target = self.derivation.prior, self.target
        assert prior.base is not None and target is not None

        def check_power(power: float) -> tuple[bool, bool]:
            """Return whether the posterior is proper, and whether the mean is finite."""
            base = sp.S(prior.base).xreplace({weights.TARGET_POWER: sp.S(power)})
            mode = self.sampled_objective.find_posterior_mode(base, self.mle)
            check = self.sampled_objective.build_integrability_check(base, mode, self.log_growth)
            is_divergent = target.has_pole or target.conditions or self._is_tail_divergent(check, target)
            return mode.is_attained and check.is_proper, power >= 1 or not is_divergent

        # A quantile that diverges in one direction can vanish as fast in the other, on a ridge that no check follows.
        if self.spec.target.kind == "mean" or check_power(0.0)[1]:
            for power in prior.candidate_powers:
                if all(check_power(power)):
                    return power
        self.needs_weight_bound = True
        return 0.0

    def _is_tail_divergent(self, check: IntegrabilityCheck, target: SymbolicTarget) -> bool:
        return bool(
            check.has_infinite_mean(self.sampled_objective.build_function(target.log_magnitude)(check.points))[0]
        )

    def is_mean_infinite(self, target: SymbolicTarget) -> bool:
        prior = self.derivation.prior
        if prior.has_finite_mean or prior.candidate_powers:
            return False
        # An exact one-parameter prior vanishes at a pole of its target, fast enough to cancel it.
        vanishes_at_poles = self.has_one_parameter and self.spec.has_matching_prior and prior.base is None
        if (target.has_pole or target.conditions) and not vanishes_at_poles:
            return True
        return self._is_tail_divergent(self.integrability_check, target)

    @cached_property
    def infinite_means(self) -> Array:
        """Which aggregate targets have no posterior mean."""
        return np.array([self.is_mean_infinite(target) for target in self.derivation.geometry.aggregate_targets])

    def find_infinite_moments(self, order: int) -> Array:
        with np.errstate(divide="ignore"):
            return self.integrability_check.has_infinite_mean(order * np.log(np.abs(self.tail_parameters.T)))

    def check_edited_density(self, log_density: BatchFunction) -> tuple[bool, Array]:
        def compute_log_posterior(unconstrained: Array) -> Array:
            return log_density(np.linalg.solve(self.mode.covariance_factor, (unconstrained - self.mode.point).T).T)

        original_check = self.integrability_check
        check = replace(
            original_check,
            log_prior=lambda unconstrained: (
                compute_log_posterior(unconstrained) - original_check.log_likelihood(unconstrained)
            ),
        )

        def has_mass_beyond_pole(target: SymbolicTarget) -> bool:
            """Return whether the edited posterior has mass where `target` is infinite."""
            excluded_points = (
                original_check.points[self.sampled_objective.build_function(condition)(original_check.points) < 0]
                for condition in target.conditions
            )
            return any(np.isfinite(compute_log_posterior(points)).any() for points in excluded_points)

        is_infinite = [
            self._is_tail_divergent(check, target)
            or (bool(target.has_pole or target.conditions) and self.is_mean_infinite(target))
            or has_mass_beyond_pole(target)
            for target in self.derivation.geometry.aggregate_targets
        ]
        return check.is_proper, np.array(is_infinite, dtype=bool)

    @cached_property
    def monotone_interval(self) -> tuple[float, float]:
        """The interval of a single parameter on which the target is monotone. Raises if it omits posterior mass."""
        if not (
            self.has_one_parameter
            and self.spec.has_matching_prior
            and self.target
            and self.derivation.prior.base is None
        ):
            return -np.inf, np.inf
        points, log_weight = self.interval_grid
        derivatives = self.full_objective.build_function(self.target.gradient[0])(points)
        is_inside = np.all(
            [self.full_objective.build_function(condition)(points) > 0 for condition in self.target.conditions], axis=0
        )
        # Next to where a target's integral diverges, it converges too slowly to compute, but is not negligible.
        is_unsolved = ~np.isfinite(derivatives) & is_inside & self.target.gradient[0].has(Expectation)
        if (is_unsolved & (log_weight > LOG_NEGLIGIBLE_WEIGHT)).any():
            failed_point = points[np.argmax(np.where(is_unsolved, log_weight, -np.inf))]
            raise _build_prior_failure_error(failed_point, self.full_objective, self.derivation.prior.log_density)
        magnitudes = np.pad(np.abs(derivatives), 25, mode="edge")
        is_near_zero = magnitudes[25:-25] < 0.05 * np.minimum(magnitudes[:-50], magnitudes[50:])
        is_stationary = (derivatives[1:] * derivatives[:-1] < 0) | is_near_zero[1:] | is_unsolved[1:] | is_unsolved[:-1]
        stationary_indices = np.flatnonzero(is_stationary & np.broadcast_to(is_inside, len(points))[1:])
        parameters = self.full_objective.space.constrain(points)
        if (indices_with_mass := stationary_indices[log_weight[stationary_indices] > LOG_NEGLIGIBLE_WEIGHT]).size:
            location = format_point(
                self.full_objective.space.symbols,
                self.full_objective.space.bind_parameters(parameters[indices_with_mass[:1]]),
            )
            raise build_no_prior_error(
                self.spec, f"the target's derivative reaches 0 near {location}, where the posterior has mass"
            )
        mode_index, coordinates = np.argmax(log_weight), self.sampled_objective.space.unconstrain(parameters)[:, 0]
        lower, upper = (
            coordinates[stationary_indices[stationary_indices < mode_index] + 2],
            coordinates[stationary_indices[stationary_indices >= mode_index] - 1],
        )
        return float(np.nanmax(lower, initial=-np.inf)), float(np.nanmin(upper, initial=np.inf))

    def validate_interval_posterior(self) -> None:
        """Raise `PosteriorError` if the interval posterior is improper or cannot be computed."""
        prior = self.derivation.interval_prior
        if self.mle is not None and prior.has(Expectation):
            point = self.full_objective.space.unconstrain(self.mle)
            if np.isfinite(point).all() and np.isnan(self.full_objective.build_function(prior)(point[None])[0]):
                raise _build_prior_failure_error(point, self.full_objective, prior)
        if not (self.interval_mode.is_attained and self.interval_check.is_proper):
            raise self._build_improper_error("Jeffreys' prior, from which the intervals come", "")

    def validate_posterior(self) -> None:
        if not self.has_one_parameter and self.rounding_error > MAX_ROUNDING_FOR_SAMPLING:
            raise _build_precision_error()
        self.monotone_interval  # noqa: B018 - raises if the target is not monotone
        if (
            point := self.integrability_check.find_prior_failure()
        ) is not None and self.derivation.prior.log_density.atoms(Named, PathIntegral, OuterIntegral):
            raise _build_prior_failure_error(point, self.sampled_objective, self.derivation.prior.log_density)
        if not self.integrability_check.is_proper or (
            self.spec.prior in ("flat", "mm") and self.integrability_check.has_increasing_line
        ):
            mle_note = " No MLE exists: the data are separated, or all at one end of the support." * (self.mle is None)
            remedy = "" if self.spec.prior == "jeffreys" else " Use prior='jeffreys'."
            raise self._build_improper_error(f"the {self.spec.prior!r} prior", mle_note + remedy)

    def _build_improper_error(self, prior_description: str, detail: str) -> PosteriorError:
        table, parameter_count = self.full_objective.table, len(self.full_objective.space)
        observation_count = table.weights.sum()
        if self._is_mode_lost_to_rounding():
            return _build_precision_error()
        if observation_count <= parameter_count + 1 and (parameter_count > 1 or self.mle is not None):
            detail += (
                f" There are {observation_count:g} observations; "
                f"at least {max(parameter_count, int(observation_count) + 1)} are needed."
            )
        elif parameter_count > 1 and np.ptp(table.columns[:, 0]) == 0:
            detail += " All the observations are equal, so their variance cannot be estimated."
        return PosteriorError(f"The posterior is improper under {prior_description}.{detail}")

    def _is_mode_lost_to_rounding(self) -> bool:
        """Return whether rounding error hides the mode. A divergent search counts only for nearly equal data."""
        optimum, y = self.maxima[0], self.full_objective.table.columns[:, 0]
        is_nearly_constant = 0 < np.ptp(y) < _MIN_RELATIVE_RANGE * np.abs(y).max()
        return (
            not self.has_one_parameter
            and (optimum.is_attained or bool(is_nearly_constant))
            and self.full_objective.estimate_rounding_error(optimum.point) > MAX_ROUNDING_FOR_WEIGHTS
        )


def _build_precision_error() -> PosteriorError:
    return PosteriorError(
        "The log likelihood is lost to rounding: its terms are huge, and nearly cancel. The observations are too "
        "large, or agree to too many digits, for this family. The normal and lognormal families keep their precision."
    )


def _build_prior_failure_error(point: Array, objective: SymbolicObjective, log_prior: sp.Expr) -> PosteriorError:
    """Return the error for a `log_prior` that cannot be computed at the unconstrained `point`."""
    space = objective.space
    location = format_point(space.symbols, space.bind_parameters(space.constrain(point)))
    if log_prior.has(PathIntegral):
        return PosteriorError(f"The prior's path from {location} leaves the parameter space. Use solver='tilt'.")
    failed_labels = (
        node.label
        for node in sorted(log_prior.atoms(Named), key=sp.count_ops)
        if node.free_symbols <= {*space.symbols, *objective.values}
        and not np.isfinite(objective.build_function(node)(point[None])[0])
    )
    return PosteriorError(
        f"The integral for {next(failed_labels, 'the log prior')} does not converge at {location}, "
        "where the posterior has mass. Give the family its mean in closed form, narrow the parameter's bounds to "
        "where the integral exists, or choose another target."
    )
