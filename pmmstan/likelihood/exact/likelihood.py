"""A likelihood that is one SymPy expression, in sufficient statistics where the family has them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.base.likelihood import ExpansionPoint, Likelihood
from pmmstan.base.space import ParameterSpace
from pmmstan.derivation.expansion import Expansion, expand_by_differences
from pmmstan.derive import ParametricDerivation
from pmmstan.likelihood.symbol_values import ObservationTable
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.optimize import Derivatives
from pmmstan.symbolic.numpy_values import evaluate, evaluate_stacked


@dataclass(frozen=True, eq=False, kw_only=True)
class SymbolicLikelihood(Likelihood):
    """A likelihood whose points are the unconstrained coordinates, and whose expansions are in the parameters."""

    derivation: ParametricDerivation
    values: dict[sp.Basic, Any]  # of every symbol but the parameters
    table: ObservationTable

    @property
    def observation_count(self) -> float:
        return float(self.table.weights.sum())

    def get_values(self, parameters: Array) -> dict[sp.Basic, Any]:
        """Return the values of all symbols. The last axis of `parameters` indexes the parameters."""
        return self.values | self.derivation.geometry.space.bind_parameters(parameters)

    def evaluate_at(self, parameters: Array) -> Array:
        return evaluate(self.derivation.geometry.log_likelihood, self.get_values(parameters))

    def compute_log_likelihood(self, points: Array) -> Array:
        return self.evaluate_at(self.to_parameters(points))

    def compute_derivatives(self, point: Array) -> Derivatives:
        values, parameter_count = self.values | self.derivation.geometry.space.bind_unconstrained(point), len(point)
        terms = evaluate_stacked(self.derivation.likelihood_terms, values)
        return (
            float(terms[0]),
            terms[1 : parameter_count + 1],
            terms[parameter_count + 1 :].reshape(parameter_count, parameter_count),
        )

    def compute_expansion(self, point: Array) -> Expansion:
        return self.derivation.geometry.expand_at(self.get_values(self.to_parameters(point)))[0]

    def compute_observed_expansion(self, point: Array) -> Expansion | None:
        def compute_curvature(parameters: Array) -> Array:
            """Return minus the Hessian with respect to the parameters."""
            _, score, hessian = self.compute_derivatives(self.to_points(parameters))
            jacobians = self.space.compute_jacobians(parameters)
            return (np.diag(score * self.space.compute_log_jacobian_derivatives(parameters)) - hessian) / np.outer(
                jacobians, jacobians
            )

        return expand_by_differences(compute_curvature, self.to_parameters(point), self.observation_count)

    def build_expansion_point(self, parameters: Array, expansion: Expansion) -> ExpansionPoint:
        return ExpansionPoint(
            parameters, expansion, self.observation_count, ParameterSpace(self.space.names), self.basis
        )

    def differentiate_information(self, origin: ExpansionPoint, directions: Array) -> Array:
        tensor = self.derivation.geometry.information_derivatives
        derivatives = evaluate_stacked(list(tensor.flat), self.get_values(origin.parameters)).reshape(tensor.shape)
        return np.einsum("jrs,tj,tr,ts->t", derivatives, directions, directions, directions)
