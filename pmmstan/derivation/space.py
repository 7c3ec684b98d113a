"""The symbolic parameter space, and its transform from unconstrained coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from pmmstan.derivation.conditional import generate_test_values
from pmmstan.families.family import Parameter
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.nodes import Column, Statistic, constrain_value, unconstrain_value
from pmmstan.symbolic.numpy_values import ColumnValues, evaluate, evaluate_stacked


@dataclass(frozen=True)
class SymbolicSpace:
    """Named parameters with their bounds."""

    parameters: tuple[Parameter, ...]

    def __len__(self) -> int:
        return len(self.parameters)

    @cached_property
    def symbols(self) -> tuple[sp.Symbol, ...]:
        return tuple(parameter.symbol for parameter in self.parameters)

    @cached_property
    def unconstrained_symbols(self) -> tuple[sp.Symbol, ...]:
        return tuple(sp.Symbol(f"{symbol.name}_free", real=True) for symbol in self.symbols)

    @cached_property
    def transforms(self) -> tuple[tuple[sp.Expr, sp.Expr], ...]:
        """Each parameter and its log Jacobian, as functions of its unconstrained coordinate."""
        return tuple(
            constrain_value(u, p.lower, p.upper)
            for u, p in zip(self.unconstrained_symbols, self.parameters, strict=True)
        )

    @cached_property
    def transform_derivatives(self) -> tuple[sp.Expr, ...]:
        """The derivative of each transform, followed by the derivative of each log Jacobian."""
        pairs = list(zip(self.transforms, self.unconstrained_symbols, strict=True))
        return tuple(expressions[k].diff(symbol) for k in (0, 1) for expressions, symbol in pairs)

    @cached_property
    def unconstrained_substitutions(self) -> dict[sp.Symbol, sp.Expr]:
        return {symbol: value for symbol, (value, _) in zip(self.symbols, self.transforms, strict=True)}

    @cached_property
    def inverse_transforms(self) -> tuple[sp.Expr, ...]:
        return tuple(unconstrain_value(p.symbol, p.lower, p.upper) for p in self.parameters)

    @cached_property
    def log_jacobian(self) -> sp.Expr:
        return sp.Add(*(term for _, term in self.transforms))

    @property
    def is_bounded(self) -> Array:
        return np.array([parameter.is_bounded for parameter in self.parameters])

    def bind_parameters(self, points: Array) -> dict[sp.Basic, Any]:
        """Return symbol values for `evaluate`, from `points` with the parameters along the last axis."""
        return dict(zip(self.symbols, np.moveaxis(points, -1, 0), strict=True))

    def bind_unconstrained(self, unconstrained: Array) -> dict[sp.Basic, Any]:
        return dict(zip(self.unconstrained_symbols, np.moveaxis(unconstrained, -1, 0), strict=True))

    def constrain(self, unconstrained: Array) -> Array:
        return evaluate_stacked(list(self.unconstrained_substitutions.values()), self.bind_unconstrained(unconstrained))

    def unconstrain(self, points: Array) -> Array:
        return evaluate_stacked(self.inverse_transforms, self.bind_parameters(points))

    def generate_test_values(
        self, exprs: Sequence[sp.Expr], point_count: int, scale: float = 0.5
    ) -> dict[sp.Basic, Any]:
        """Return reproducible points in the space, and values of the other symbols in `exprs`, to test an identity."""
        inputs = [*exprs, *(part.body for expr in exprs for part in expr.atoms(Statistic))]
        values = {
            symbol: ColumnValues(draws) if isinstance(symbol, Column) else draws[0]
            for symbol, draws in generate_test_values(inputs, 12).items()
        }
        unconstrained = np.random.default_rng(1).normal(0, scale, (point_count, len(self)))
        return values | self.bind_parameters(self.constrain(unconstrained))

    def restrict_to(self, condition: sp.Expr) -> SymbolicSpace | None:
        """Return the interval of a one-parameter space on which `condition` is positive, or None if there is none."""
        from scipy.optimize import brentq

        if len(self) > 1 or condition.free_symbols != set(self.symbols):
            return None
        (parameter,) = self.parameters
        grid = self.constrain(np.linspace(-30, 30, 1200)[:, None])[:, 0]
        is_positive = evaluate(condition, {parameter.symbol: grid}) > 0
        sign_changes = np.flatnonzero(np.diff(is_positive))
        if len(sign_changes) != 1:
            return None if len(sign_changes) else self
        bracket = sorted(grid[sign_changes[0] : sign_changes[0] + 2])
        root = brentq(lambda x: float(evaluate(condition, {parameter.symbol: x})), *bracket, xtol=1e-15)
        boundary = sp.Rational(f"{round(root, 13)!r}")
        is_lower_bound = evaluate(condition, {parameter.symbol: bracket[1]}) > 0
        return SymbolicSpace(
            (replace(parameter, lower=boundary) if is_lower_bound else replace(parameter, upper=boundary),)
        )
