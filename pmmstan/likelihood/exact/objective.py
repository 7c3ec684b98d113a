"""The likelihood and posteriors of named parameters, as functions of unconstrained coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from pmmstan.derivation.space import SymbolicSpace
from pmmstan.likelihood.exact.rounding import (
    MAX_ROUNDING_FOR_CURVATURE,
    estimate_rounding_error,
    integrate_score,
    mask_rounding_noise,
)
from pmmstan.likelihood.symbol_values import ObservationTable
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.integrability_check import IntegrabilityCheck
from pmmstan.numerics.optimize import (
    Derivatives,
    FiniteDifferences,
    Optimum,
    maximize,
    refine_flat_maximum,
    search_coordinates,
)
from pmmstan.symbolic.nodes import Expectation
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_stacked

_MAX_STEP = 3.0  # on a log or logit scale


@dataclass(frozen=True)
class SymbolicObjective:
    """A symbolic log likelihood with the values of its data, for optimisation and integrability checks."""

    space: SymbolicSpace
    values: Values
    log_likelihood: sp.Expr
    table: ObservationTable
    difference_basis: Array | None = None  # directions of finite differences, if the axes cannot resolve a ridge

    def build_function(self, expr: sp.Expr) -> Callable[[Array], Array]:
        """Return `expr` as a function of rows of unconstrained coordinates."""

        def evaluate_at(unconstrained: Array) -> Array:
            point = self.space.bind_parameters(self.space.constrain(unconstrained)) | self.space.bind_unconstrained(
                unconstrained
            )
            return np.broadcast_to(evaluate(expr, {**self.values, **point}), len(unconstrained))

        return evaluate_at

    def estimate_rounding_error(self, point: Array) -> float:
        """Return the rounding error of the log likelihood at the unconstrained `point`."""
        return estimate_rounding_error(
            self.log_likelihood, {**self.values, **self.space.bind_parameters(self.space.constrain(point))}
        )

    def stabilize_at(self, optimum: Optimum) -> SymbolicObjective:
        """Return this objective, stabilised if rounding error would hide its curvature at `optimum`."""
        # On a plateau the score is also dominated by rounding error.
        if not optimum.is_attained or (np.abs(np.diag(optimum.covariance_factor))[self.space.is_bounded] > 1).any():
            return self
        condition_number = np.linalg.cond(
            optimum.covariance_factor / np.abs(np.diag(optimum.covariance_factor))[:, None]
        )
        if self.estimate_rounding_error(optimum.point) * condition_number**2 < MAX_ROUNDING_FOR_CURVATURE:
            return self
        if len(self.space) > 1:
            return replace(self, difference_basis=optimum.covariance_factor)
        values = {**self.values, **self.space.bind_parameters(self.space.constrain(optimum.point))}
        return replace(self, log_likelihood=integrate_score(self.log_likelihood, self.space.symbols[0], values))

    def find_initial_point(self, log_prior: sp.Expr, seed: int = 0) -> Array:
        """Return an initial point for Newton's method. Seed 0 searches from the origin, others from random points."""
        magnitudes = 10.0 ** np.arange(-9, 12.1, 0.5)
        medians = np.median(self.table.columns, axis=0)
        with np.errstate(all="ignore"):
            hints = np.concatenate([medians, np.log(medians), -np.log(medians)])
        hints = hints[np.isfinite(hints)]
        log_candidates = np.concatenate([np.arange(-28.0, 29), hints[np.abs(hints) < 60]])
        # Under a light tail, one extreme value determines the maximum of the likelihood.
        extremes = [self.table.columns[:, 0].min(), self.table.columns[:, 0].max()]
        candidates = [
            log_candidates if is_bounded else np.concatenate([-magnitudes, [0], magnitudes, extremes, hints])
            for is_bounded in self.space.is_bounded
        ]
        generator = np.random.default_rng(seed)
        options: list[list[float]] = [[*values[-len(hints) :], -1, 1] for values in candidates]
        initial_point = np.zeros(len(options))
        if seed:
            initial_point[:] = [generator.choice(values) for values in options]
        return search_coordinates(self.build_function(self.log_likelihood + log_prior), initial_point, candidates)

    def maximize_likelihood(self, terms: tuple[sp.Expr, ...], initial_point: Array) -> Optimum:
        """Maximise the log likelihood, whose value, gradient and flattened Hessian are `terms`."""
        parameter_count = len(self.space)

        def compute_derivatives(point: Array) -> Derivatives:
            values = evaluate_stacked(terms, {**self.values, **self.space.bind_unconstrained(point)})
            return (
                float(values[0]),
                values[1 : parameter_count + 1],
                values[parameter_count + 1 :].reshape(parameter_count, parameter_count),
            )

        optimum = maximize(compute_derivatives, initial_point, self._get_max_steps(_MAX_STEP))
        if not optimum.is_attained:
            return optimum
        # Rounding error can make a plateau look like a maximum. At a real one, the value decreases in every direction.
        steps = np.vstack([np.zeros(parameter_count), optimum.covariance_factor.T, -optimum.covariance_factor.T])
        maximum, *neighbor_values = self.build_function(self.stabilize_at(optimum).log_likelihood)(
            optimum.point + steps
        )
        return replace(optimum, is_attained=not any(value > maximum - 1e-3 for value in neighbor_values))

    def find_posterior_mode(
        self, log_prior: sp.Expr, initial_parameters: Array | None, include_jacobian: bool = True
    ) -> Optimum:
        """Return the posterior mode. The search starts at `initial_parameters`, or from scratch if that fails."""
        log_prior = log_prior + (self.space.log_jacobian if include_jacobian else 0)
        function = self.build_function(self.log_likelihood + log_prior)

        def maximize_from(initial_point: Array, rounding_error: float = 0.0) -> Optimum:
            objective = FiniteDifferences(
                function, 1e-5 * np.abs(initial_point) + 1e-7, self._get_max_steps(0.02), rounding_error
            )
            return maximize(objective, initial_point, self._get_max_steps(_MAX_STEP), 1e-9, rounding_error)

        def maximize_in_basis(basis: Array, initial_point: Array, rounding_error: float) -> Optimum:
            ones = np.ones(len(initial_point))
            objective = FiniteDifferences(
                lambda z: function(initial_point + z @ basis.T), ones / 100, ones / 50, rounding_error
            )
            optimum = maximize(objective, 0 * ones, _MAX_STEP, 1e-9, rounding_error)
            return replace(
                optimum,
                point=initial_point + basis @ optimum.point,
                covariance_factor=basis @ optimum.covariance_factor,
                step=basis @ optimum.step,
            )

        mode = None
        if initial_parameters is not None:
            initial_point = self.space.unconstrain(initial_parameters)
            rounding_error = self.estimate_rounding_error(initial_point)
            mode = (
                maximize_from(initial_point, rounding_error)
                if self.difference_basis is None
                else maximize_in_basis(self.difference_basis, initial_point, rounding_error)
            )
        if mode is None or not mode.is_attained:
            mode = maximize_from(self.find_initial_point(log_prior))
        return refine_flat_maximum(function, mode) if len(self.space) == 1 and np.isfinite(mode.value) else mode

    def build_integrability_check(self, log_prior: sp.Expr, mode: Optimum, log_growth: sp.Expr) -> IntegrabilityCheck:
        """Return the numerical integrability check of the posterior under `log_prior`, centred at `mode`."""
        check = IntegrabilityCheck(
            log_likelihood=self.build_function(self.log_likelihood),
            log_prior=self.build_function(log_prior + self.space.log_jacobian),
            center=mode.point,
            scale=np.linalg.norm(mode.covariance_factor, axis=1),
            is_bounded=self.space.is_bounded,
            row_count=float(self.table.weights.sum()),
            log_growth=self.build_function(log_growth),
        )
        if log_prior.has(Expectation) and len(self.space) > 1 and not check.is_proper:
            # In the tails, a determinant of numerical expectations can be rounding error, which does not decay.
            check = replace(check, log_prior=mask_rounding_noise(check.log_prior, check.scale))
        return check.extend_if_inconclusive()

    def _get_max_steps(self, step: float) -> Array:
        return np.where(self.space.is_bounded, step, np.inf)
