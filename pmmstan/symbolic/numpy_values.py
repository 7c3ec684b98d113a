"""Evaluate expressions, nodes included, on NumPy arrays that broadcast against each other."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from math import isqrt
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.numerics import quadrature, tails
from pmmstan.numerics.arrays import Array, split_into_chunks
from pmmstan.numerics.ode import solve_ode_batch
from pmmstan.symbolic import nodes
from pmmstan.symbolic.functions import slope_of

type Values = Mapping[sp.Basic, Any]
_RELATIVE_STEP = 0.004  # rounding and truncation errors are then both about 1e-10


@dataclass(frozen=True)
class ColumnValues:
    """The value of a `Column`, wrapped so that it broadcasts only inside a `RowSum`."""

    values: Array


def _compute_log1p_exp(x: Array) -> Array:
    # Faster than logaddexp or log1p. The rounding error of 1 + exp(-|x|) is added back.
    result = np.exp(-np.abs(x))
    total = 1 + result
    result -= total - 1
    result += np.log(total)
    result += np.maximum(x, 0)
    return result


def _compute_polygamma(order: float, x: Array) -> Array:
    # scipy.special.polygamma also computes the digamma function, whatever the order.
    return special.psi(x) if order == 0 else (-1) ** (order + 1) * special.gamma(order + 1) * special.zeta(order + 1, x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "expm1", "floor", "sign", "fmin", "fmax")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh")},
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Pow": operator.pow,
    "Abs": np.abs,
    "cot": lambda x: 1 / np.tan(x),
    "erf": special.erf,
    "erfc": special.erfc,
    "gamma": special.gamma,
    "loggamma": special.gammaln,
    "lbeta": special.betaln,
    "polygamma": _compute_polygamma,
    "log1p_exp": _compute_log1p_exp,
    **{name: getattr(tails, name) for name in ("log1m_exp", "log_inv_cloglog", "log_gamma_tail", "log_inc_beta")},
    "inv_logit": lambda x: 1 / (1 + np.exp(-x)),
    "Phi": special.ndtr,
    "log_Phi": special.log_ndtr,
    "inv_Phi": special.ndtri,
    "gamma_q": special.gammaincc,
    "inv_gamma_q": special.gammainccinv,
    "inc_beta": lambda a, b, x: special.betainc(a, b, np.clip(x, 0, 1)),
    "inv_inc_beta": special.betaincinv,
    "student_t_cdf": special.stdtr,
    "inv_student_t_cdf": special.stdtrit,
    "where_positive": lambda test, value, otherwise: np.where(test > 0, value, otherwise),
}


def _compute_partial_derivative(
    function: Callable[..., Array], argument_indices: Sequence[int], *arguments: Any
) -> Array:
    """Differentiate in each of the 1-based `argument_indices` in turn, by fourth-order central differences."""
    if not argument_indices:
        return function(*arguments)
    index, x = argument_indices[0] - 1, arguments[argument_indices[0] - 1]
    # Steps stay inside (0, 1) and (0, inf), and within a standard deviation of a large shape parameter.
    magnitude = np.abs(x)
    min_distance = 0.01 * (x <= 0) + magnitude / 100
    distance = np.minimum(magnitude, 1 - magnitude)
    distance = np.maximum(distance, min_distance)
    step = _RELATIVE_STEP * np.where(magnitude < 1, distance, np.sqrt(magnitude))

    def evaluate_shifted(step_count: int) -> Array:
        return _compute_partial_derivative(
            function, argument_indices[1:], *arguments[:index], x + step_count * step, *arguments[index + 1 :]
        )

    return (8 * (evaluate_shifted(1) - evaluate_shifted(-1)) - evaluate_shifted(2) + evaluate_shifted(-2)) / (12 * step)


def evaluate(expr: sp.Expr, values: Values) -> Array:
    return evaluate_all([expr], values)[0]


def evaluate_all(exprs: Sequence[sp.Expr], values: Values) -> list[Array]:
    """Evaluate several expressions, computing common subexpressions once. Invalid points give NaN."""
    compiled, known_values = _compile_expressions(tuple(exprs)), dict(values)
    slots = list(compiled.initial_slots)
    with np.errstate(all="ignore"):
        for slot, leaf in compiled.leaves:
            if leaf not in known_values:
                _evaluate_node(leaf, compiled.node_groups, known_values)
            slots[slot] = np.float64(value) if isinstance(value := known_values[leaf], int | float) else value
        for slot, function, arguments, released_slots in compiled.instructions:
            slots[slot] = function(*[slots[k] for k in arguments])
            for k in released_slots:
                slots[k] = None  # frees memory that is still in the CPU cache for the next instruction
    return [np.asarray(slots[k]) for k in compiled.result_slots]


@dataclass(frozen=True)
class _CompiledExpressions:
    """Expressions as instructions on numbered slots, so that an evaluation need not traverse SymPy's trees."""

    initial_slots: list[Any]
    leaves: list[tuple[int, sp.Expr]]  # symbols and nodes
    instructions: list[tuple[int, Callable[..., Any], list[int], list[int]]]
    result_slots: list[int]
    node_groups: dict[Any, list[sp.Expr]]  # sums and integrals with the same domain, which are evaluated together


@lru_cache(maxsize=4096)
def _compile_expressions(exprs: tuple[sp.Expr, ...]) -> _CompiledExpressions:
    """Compile `exprs` into instructions: (output slot, function, argument slots, slots to release afterwards)."""
    compiled = _CompiledExpressions([], [], [], [], {})
    slots: dict[sp.Expr, int] = {}

    def assign_slot(expr: sp.Expr) -> int:
        if isinstance(expr, nodes.Named) and not isinstance(expr, nodes.Statistic):
            return assign_slot(expr.body)
        if expr in slots:
            return slots[expr]
        function: Any = None
        number, parts = None, expr.args
        if isinstance(expr, slope_of):
            parts = expr.args[0].args
            function = partial(
                _compute_partial_derivative, _FUNCTIONS[type(expr.args[0]).__name__], tuple(map(int, expr.args[1:]))
            )
        elif isinstance(expr, nodes.LogDeterminant):
            function = _compute_log_determinant
        elif not (expr.is_Symbol or isinstance(expr, nodes.Node)):
            # A Python float leaves single-precision arrays as they are.
            is_number = not parts or isinstance(expr, sp.zeta)
            number, function = (float(expr), None) if is_number else (None, _FUNCTIONS[type(expr).__name__])
        arguments = list(map(assign_slot, parts)) if function else []
        slots[expr] = len(compiled.initial_slots)
        compiled.initial_slots.append(number)
        if function:
            compiled.instructions.append((slots[expr], function, arguments, []))
        elif number is None:
            compiled.leaves.append((slots[expr], expr))
        if isinstance(expr, nodes.RowSum | nodes.Expectation):
            compiled.node_groups.setdefault((expr.func, expr.args[1:]), []).append(expr)
        return slots[expr]

    compiled.result_slots.extend(map(assign_slot, exprs))
    last_uses = {k: released_slots for _, _, arguments, released_slots in compiled.instructions for k in arguments}
    for k in last_uses.keys() - compiled.result_slots:
        last_uses[k].append(k)
    return compiled


def _evaluate_node(node: sp.Expr, node_groups: Mapping[Any, list[sp.Expr]], known_values: dict[sp.Basic, Any]) -> None:
    """Add the value of `node`, and of the other nodes in its group, to `known_values`."""
    if node.is_Symbol:
        raise KeyError(node)
    if isinstance(node, nodes.Statistic):
        known_values[node] = evaluate(node.body, known_values)
    elif isinstance(node, nodes.RowSum | nodes.Expectation):
        group = node_groups[node.func, node.args[1:]]
        evaluate_group = _evaluate_row_sums if isinstance(node, nodes.RowSum) else _evaluate_expectations
        known_values.update(zip(group, evaluate_group(group, known_values), strict=True))
    else:
        known_values[node] = _NODE_EVALUATORS[type(node)](node, known_values)


def evaluate_stacked(exprs: Sequence[sp.Expr], values: Values, shape: tuple[int, ...] = ()) -> Array:
    """Return the values of `exprs` along a new last axis, broadcast to at least `shape`."""
    return np.stack(np.broadcast_arrays(np.empty(shape), *evaluate_all(exprs, values))[1:], axis=-1)


@lru_cache(maxsize=1024)
def _find_all_inputs(exprs: tuple[sp.Expr, ...]) -> frozenset[sp.Basic]:
    return frozenset().union(*map(nodes.find_inputs, exprs))


class _Batch:
    """The inputs of a node, broadcast and flattened into independent batch elements."""

    def __init__(self, exprs: Sequence[sp.Expr], known_values: Values, *extra_arrays: Array) -> None:
        inputs = {key: known_values[key] for key in _find_all_inputs(tuple(exprs)) if key in known_values}
        arrays = {key: value for key, value in inputs.items() if np.ndim(value)}
        self.shape = np.broadcast_shapes(*(np.shape(value) for value in [*arrays.values(), *extra_arrays]))
        self.element_count = int(np.prod(self.shape))
        self.scalar_inputs = {key: value for key, value in inputs.items() if key not in arrays}
        self.array_inputs = {key: self.flatten_array(value) for key, value in arrays.items()}

    def flatten_array(self, array: Array) -> Array:
        return np.broadcast_to(array, self.shape).ravel()

    def select_inputs(self, indices: Any) -> dict[sp.Basic, Any]:
        """Return the inputs of the batch elements at `indices`, as columns."""
        return self.scalar_inputs | {key: value[indices, None] for key, value in self.array_inputs.items()}


def _evaluate_row_sums(group: list[sp.Expr], known_values: Values) -> Array:
    batch = _Batch(group, known_values)
    weights = known_values[group[0].args[1]].values
    columns = {key: value.values for key, value in batch.scalar_inputs.items() if isinstance(value, ColumnValues)}
    sums = np.empty((len(group), batch.element_count))
    for chunk in split_into_chunks(batch.element_count, len(weights)):
        for index, body in enumerate(
            evaluate_all([node.args[0] for node in group], batch.select_inputs(chunk) | columns)
        ):
            sums[index, chunk] = np.broadcast_to(body, (chunk.stop - chunk.start, len(weights))) @ weights
    return sums.reshape(len(group), *batch.shape)


def _evaluate_expectations(group: list[sp.Expr], known_values: Values) -> Array:
    node, batch = group[0], _Batch(group, known_values)
    variable, log_density = node.args[1:3]
    exprs = [log_density, *(member.args[0] for member in group)]
    results = np.empty((len(group), batch.element_count))
    for chunk in split_into_chunks(batch.element_count, 400):
        indices = np.arange(batch.element_count)[chunk]

        def evaluate_integrand(subset: Any, points: Array, indices: Array = indices) -> tuple[Array, Array]:
            terms = evaluate_all(exprs, batch.select_inputs(indices[subset]) | {variable: points})
            _, log_densities, *bodies = np.broadcast_arrays(points, *terms)
            return log_densities, np.array(bodies)

        def compute_log_density(points: Array, indices: Array = indices) -> Array:
            return evaluate(log_density, batch.select_inputs(indices) | {variable: points})

        if isinstance(node, nodes.ResponseQuadrature):
            upper = np.full(len(indices), np.inf)
            limits = [-upper, upper, *quadrature.locate_mode(compute_log_density, len(indices))]
        else:
            limits = list(evaluate_stacked(node.args[3:], batch.select_inputs(indices), (len(indices), 1))[:, 0].T)
        if isinstance(node, nodes.Series):
            results[:, chunk] = quadrature.sum_series(evaluate_integrand, *limits[:3])
        else:
            results[:, chunk] = quadrature.integrate_batch(evaluate_integrand, *limits)
    return results.reshape(len(group), *batch.shape)


def _compute_log_determinant(*entry_arrays: Array) -> Array:
    """Return the log determinant of the matrices with these row-major entries, or NaN unless it is positive."""
    entries, dimension = np.stack(np.broadcast_arrays(*entry_arrays), axis=-1), isqrt(len(entry_arrays))
    sign, log_determinant = np.linalg.slogdet(entries.reshape(*entries.shape[:-1], dimension, dimension))
    # A determinant below exp(-28) times the product of the diagonal is rounding error.
    return np.where(
        (sign > 0) & (log_determinant > np.log(entries[..., :: dimension + 1]).sum(-1) - 28), log_determinant, np.nan
    )


def _evaluate_root(node: nodes.Root, known_values: Values) -> Array:
    from scipy.optimize import elementwise

    (body, variable), batch = node.args, _Batch([node], known_values)

    def evaluate_body(asinh_x: Array, indices: Array) -> Array:
        values = batch.select_inputs(indices.ravel().astype(int)) | {variable: np.sinh(asinh_x).reshape(-1, 1)}
        return np.nan_to_num(evaluate(body, values), nan=np.nan).reshape(asinh_x.shape)

    all_indices = (np.arange(batch.element_count, dtype=float),)
    bracket = elementwise.bracket_root(evaluate_body, np.zeros(batch.element_count) - 1, 1.0, args=all_indices).bracket
    return np.sinh(elementwise.find_root(evaluate_body, bracket, args=all_indices).x).reshape(batch.shape)


def _evaluate_outer_integral(node: nodes.OuterIntegral, known_values: Values) -> Array:
    """Integrate between neighbouring endpoints and accumulate, so that each interval is integrated once."""
    integrand, variable = node.args[:2]
    start, end = evaluate_all(node.args[2:], known_values)
    inputs = _Batch([integrand], known_values).scalar_inputs
    knots, knot_indices = np.unique(np.append(np.where(np.isfinite(end), end, start), start), return_inverse=True)
    interval_integrals = quadrature.integrate_intervals(
        lambda points: evaluate(integrand, inputs | {variable: points}), knots[:-1], knots[1:]
    )
    below, above = interval_integrals[: knot_indices[-1]], interval_integrals[knot_indices[-1] :]
    totals = np.concatenate([-np.cumsum(below[::-1])[::-1], [0.0], np.cumsum(above)])
    return np.where(np.isfinite(end), totals[knot_indices[:-1]].reshape(end.shape), np.nan)


def _evaluate_path_integral(node: nodes.PathIntegral, known_values: Values) -> Array:
    variables, start, velocity, integrand, length, at_end = node.args
    length_and_start = evaluate_all([length, *start], known_values)
    batch = _Batch([*velocity, integrand, at_end], known_values, *length_and_start)
    lengths, *origin = map(batch.flatten_array, length_and_start)

    def evaluate_on_path(exprs: Sequence[sp.Expr], indices: Array, state: Array) -> Array:
        state_values = {variable: state[:, [index]] for index, variable in enumerate(variables)}
        return evaluate_stacked(exprs, batch.select_inputs(indices) | state_values, (len(indices), 1))[:, 0]

    def compute_derivative(indices: Array, time: Array, state: Array) -> Array:
        return lengths[indices, None] * evaluate_on_path([*velocity, integrand], indices, state)

    final_state = solve_ode_batch(compute_derivative, np.column_stack([*origin, np.zeros(batch.element_count)]))
    return (final_state[:, -1] + evaluate_on_path([at_end], np.arange(batch.element_count), final_state)[:, 0]).reshape(
        batch.shape
    )


_NODE_EVALUATORS: dict[type, Callable[..., Array]] = {
    nodes.Root: _evaluate_root,
    nodes.OuterIntegral: _evaluate_outer_integral,
    nodes.PathIntegral: _evaluate_path_integral,
}
