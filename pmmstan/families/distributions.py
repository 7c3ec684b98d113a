"""A family at given parameter values: probabilities, quantiles and random draws."""

import warnings
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.families.family import Family
from pmmstan.families.metadata import ScipyDistributionSpec
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.quadrature import locate_mode
from pmmstan.numerics.threads import ReferenceCountedContext
from pmmstan.symbolic.algebra import stabilize_expression
from pmmstan.symbolic.nodes import constrain_value, unconstrain_value
from pmmstan.symbolic.numpy_values import Values, evaluate, evaluate_all

UNCONSTRAINED_RESPONSE = sp.Symbol("y_free", real=True)


# Boost's search for an inverse Gaussian quantile can report a failure after it has converged to 12 digits.
_ignore_search_warnings = ReferenceCountedContext(
    lambda: warnings.catch_warnings(action="ignore", category=RuntimeWarning)
)


class Distribution(Protocol):
    """An array of univariate distributions. Method arguments broadcast against the parameter values."""

    def cdf(self, y: Any) -> Array: ...

    def ppf(self, probability: Any) -> Array: ...

    def mean(self) -> Array: ...

    def draw_values(self, generator: np.random.Generator) -> Array: ...


def build_distribution(family: Family, values: Values, component_indices: Any = None) -> Distribution:
    """Return the distribution of `family` at `values`.

    For a vector observation, row k of `values` gives the marginal distribution of `component_indices[k]`.
    """

    def evaluate_arguments(scipy_spec: ScipyDistributionSpec) -> dict[str, Array]:
        exprs = [_parse_cached(family, text) for text in scipy_spec.arguments.values()]
        return dict(zip(scipy_spec.arguments, evaluate_all(exprs, values), strict=True))

    if components := family.metadata.components:
        component_arguments = [evaluate_arguments(component.scipy_distribution) for component in components]
        masks = [np.asarray(component_indices)[:, None] == k for k in range(len(components))]
        return ScipyDistribution(
            components[0].scipy_distribution.name,
            {
                key: np.select(masks, [arguments[key] for arguments in component_arguments])
                for key in component_arguments[0]
            },
        )
    scipy_spec = family.metadata.scipy_distribution
    if scipy_spec is None:
        return TabulatedDistribution(family, values)
    distribution = ScipyDistribution(scipy_spec.name, evaluate_arguments(scipy_spec))
    return (
        distribution
        if scipy_spec.zero_probability is None
        else ZeroInflatedDistribution(
            distribution, evaluate(_parse_cached(family, scipy_spec.zero_probability), values)
        )
    )


def draw_truncated(distribution: Distribution, lower: Array, upper: Array, uniforms: Array) -> Array:
    """Transform `uniforms` into draws from `distribution` truncated to (`lower`, `upper`]."""
    lower_cdf, upper_cdf = distribution.cdf(lower), distribution.cdf(upper)
    return np.clip(
        distribution.ppf(lower_cdf + (upper_cdf - lower_cdf) * np.maximum(uniforms, np.finfo(float).tiny)), lower, upper
    )


def compute_response_quantiles(distribution: Distribution, probability: Any, is_unconstrained: bool) -> Array:
    """Return the quantiles of y, or of `UNCONSTRAINED_RESPONSE` if `is_unconstrained`.

    The unconstrained scale distinguishes values that would round to the upper bound of the support.
    """
    if not is_unconstrained:
        return distribution.ppf(probability)
    if isinstance(distribution, TabulatedDistribution):
        return distribution.compute_unconstrained_quantiles(probability)
    assert isinstance(distribution, ScipyDistribution) and distribution.distribution.name == "beta"
    a, b = distribution.arguments["a"], distribution.arguments["b"]
    is_lower_half = probability < distribution.cdf(0.5)
    near_shape, far_shape = np.where(is_lower_half, a, b), np.where(is_lower_half, b, a)
    boundary_distance = special.betaincinv(near_shape, far_shape, np.where(is_lower_half, probability, 1 - probability))
    return np.where(is_lower_half, 1, -1) * special.logit(boundary_distance)


_parse_cached = lru_cache(maxsize=256)(Family.parse_expression)


class ScipyDistribution:
    """A `scipy.stats` distribution with array-valued arguments."""

    def __init__(self, name: str, arguments: dict[str, Array]) -> None:
        from scipy import stats

        self.distribution, self.arguments = getattr(stats, name), arguments

    def cdf(self, y: Any) -> Array:
        return self.distribution.cdf(y, **self.arguments)

    def ppf(self, probability: Any) -> Array:
        with _ignore_search_warnings:
            result = self.distribution.ppf(probability, **self.arguments)
        if hasattr(self.distribution, "pmf") and np.isnan(result).any():
            # SciPy's search returns NaN for very large counts, where the normal approximation is accurate.
            normal_approximation = self.mean() + special.ndtri(probability) * self.distribution.std(**self.arguments)
            result = np.where(np.isnan(result), np.round(normal_approximation), result)
        return result

    def mean(self) -> Array:
        return self.distribution.mean(**self.arguments)

    def compute_log_density(self, y: Any) -> Array:
        log_density_function = getattr(self.distribution, "logpmf", None) or self.distribution.logpdf
        return log_density_function(y, **self.arguments)

    def draw_values(self, generator: np.random.Generator) -> Array:
        """Return draws, with NaN where the arguments are invalid or too large for `generator`."""
        arrays = np.broadcast_arrays(*self.arguments.values())
        is_valid = ~np.isnan(self.distribution.support(**self.arguments)[0]) & np.isfinite(sum(arrays))
        if hasattr(self.distribution, "pmf"):
            is_valid &= self.distribution.mean(**self.arguments) < 1e15
        arguments = {key: array[is_valid] for key, array in zip(self.arguments, arrays, strict=True)}
        if self.distribution.name == "binom":
            arguments["n"] = arguments["n"].astype(int)
        draws = np.full(is_valid.shape, np.nan)
        draws[is_valid] = self.distribution.rvs(**arguments, size=int(is_valid.sum()), random_state=generator)
        return draws


class ZeroInflatedDistribution:
    """A mixture: 0 with probability `zero_probability`, and otherwise a draw from `base`."""

    def __init__(self, base: ScipyDistribution, zero_probability: Array) -> None:
        self.base, self.zero_probability = base, zero_probability

    def cdf(self, y: Any) -> Array:
        return self.zero_probability * (y >= 0) + (1 - self.zero_probability) * np.nan_to_num(self.base.cdf(y))

    def ppf(self, probability: Any) -> Array:
        base_probability = (probability - self.zero_probability) / (1 - self.zero_probability)
        return np.where(base_probability > 0, self.base.ppf(np.maximum(base_probability, 0)), 0.0)

    def mean(self) -> Array:
        return (1 - self.zero_probability) * self.base.mean()

    def draw_values(self, generator: np.random.Generator) -> Array:
        zero_probability, *arguments = np.broadcast_arrays(self.zero_probability, *self.base.arguments.values())
        base = ScipyDistribution(self.base.distribution.name, dict(zip(self.base.arguments, arguments, strict=True)))
        return np.where(generator.random(zero_probability.shape) < zero_probability, 0.0, base.draw_values(generator))


class ScaledCountDistribution:
    """The distribution of a count divided by its number of trials or its exposure."""

    def __init__(self, total: Distribution, trials: Array) -> None:
        self.count_distribution, self.trials = total, trials

    def cdf(self, y: Any) -> Array:
        return self.count_distribution.cdf(y * self.trials + 1e-9)

    def ppf(self, probability: Any) -> Array:
        return self.count_distribution.ppf(probability) / self.trials

    def mean(self) -> Array:
        return self.count_distribution.mean() / self.trials

    def draw_values(self, generator: np.random.Generator) -> Array:
        return self.count_distribution.draw_values(generator) / self.trials


@lru_cache(maxsize=64)
def build_unconstrained_density(family: Family) -> tuple[sp.Expr, sp.Expr]:
    """Return y as a function of `UNCONSTRAINED_RESPONSE`, and the log density of that variable."""
    y, log_jacobian = constrain_value(UNCONSTRAINED_RESPONSE, *family.support_bounds)
    return y, stabilize_expression(
        family.log_density_expression.xreplace({family.response_symbols[0]: y})
    ) + log_jacobian


def get_transform_sign(lower: Any, upper: Any) -> int:
    """Return the sign of d`UNCONSTRAINED_RESPONSE`/dy: -1 if the support has only an upper bound, otherwise 1."""
    return -1 if sp.S(lower) == -sp.oo and sp.S(upper) != sp.oo else 1


class TabulatedDistribution:
    """The distribution of a user-defined family, by interpolation in a table of its CDF for each batch element."""

    def __init__(self, family: Family, values: Values) -> None:
        used_symbols = family.log_density_expression.free_symbols.union(
            *(bound.free_symbols for bound in family.support_bounds)
        )
        inputs = {key: value for key, value in values.items() if key in used_symbols}
        self.shape = np.broadcast_shapes(*map(np.shape, inputs.values()))
        self.family = family
        self.inputs: dict[sp.Basic, Any] = {
            key: np.broadcast_to(value, self.shape).reshape(-1, 1) for key, value in inputs.items()
        }
        self.batch_indices = np.arange(int(np.prod(self.shape))).reshape(self.shape)
        self.support_bounds = [
            np.broadcast_to(bound, (self.batch_indices.size, 1))
            for bound in evaluate_all(family.support_bounds, self.inputs)
        ]
        self.transform_sign = get_transform_sign(*family.support_bounds)
        self.points, self.cumulative = self._tabulate_discrete() if family.discrete else self._tabulate_continuous()

    def _tabulate_continuous(self) -> tuple[Array, Array]:
        """Return a grid on the unconstrained scale, ordered by increasing y, and the CDF at each point."""
        log_density = build_unconstrained_density(self.family)[1]

        def compute_log_density(grid: Array) -> Array:
            return evaluate(log_density, self.inputs | {UNCONSTRAINED_RESPONSE: self.transform_sign * grid})

        center, width = locate_mode(compute_log_density, self.batch_indices.size)
        steps = np.linspace(-2.75, 2.75, 161)
        points = center[:, None] + width[:, None] * np.sinh(np.sinh(steps) * 2)
        mass = _compute_relative_densities(compute_log_density(points)) * np.cosh(np.sinh(steps) * 2) * np.cosh(steps)
        # The trapezoid rule with its first Euler-Maclaurin correction.
        cumulative = np.cumsum(mass, axis=1) - mass / 2 - np.gradient(mass, axis=1) / 12
        return points, np.maximum.accumulate(np.clip(cumulative / mass.sum(1, keepdims=True), 0, 1), axis=1)

    def _tabulate_discrete(self) -> tuple[Array, Array]:
        """Return a grid of counts around the mode, and the CDF at each count."""
        lower, upper = self.support_bounds

        def compute_log_density(y: Array) -> Array:
            log_density = evaluate(
                self.family.log_density_expression, self.inputs | {self.family.response_symbols[0]: y}
            )
            return np.where((y >= lower) & (y <= upper), log_density, -np.inf)

        with np.errstate(invalid="ignore"):  # a support of one value has no curvature
            center = np.clip(
                np.round(locate_mode(compute_log_density, self.batch_indices.size)[0])[:, None], lower, upper
            )
        radius = np.ones_like(center)
        for _ in range(40):
            is_too_narrow = (
                np.fmax(compute_log_density(center - radius), compute_log_density(center + radius))
                > compute_log_density(center) - 25
            )
            if not is_too_narrow.any():
                break
            radius = np.where(is_too_narrow, 2 * radius, radius)
        first, last = np.maximum(center - radius, lower), np.minimum(center + radius, upper)
        # Above 1024 counts, adjacent counts are binned.
        stride = np.ceil((last - first + 1) / 1024)
        points = first + stride * np.arange(int(np.nan_to_num((last - first) / stride).max()) + 2)
        mass = _compute_relative_densities(compute_log_density(points + (stride - 1) / 2))
        return points + stride - 1, np.cumsum(mass, axis=1) / mass.sum(1, keepdims=True)

    def _interpolate_table(self, keys: Array, results: Array, query: Any, side: int) -> Array:
        """Interpolate each batch element's `results` at `query`.

        A discrete family takes the entry at or below `query` if `side` is 0, and the next entry if it is 1.
        """
        batch, query = np.broadcast_arrays(self.batch_indices, query)
        low, high = np.zeros(batch.shape, dtype=int), np.full(batch.shape, keys.shape[1] - 1)
        for _ in range(keys.shape[1].bit_length()):
            middle = (low + high) // 2
            is_at_or_below = keys[batch, middle] <= query
            low, high = np.where(is_at_or_below, middle, low), np.where(is_at_or_below, high, middle)
        if self.family.discrete:
            return results[batch, high if side else np.where(keys[batch, high] <= query, high, low)]
        with np.errstate(all="ignore"):
            fraction = np.nan_to_num((query - keys[batch, low]) / (keys[batch, high] - keys[batch, low]))
        return results[batch, low] + np.clip(fraction, 0, 1) * (results[batch, high] - results[batch, low])

    def cdf(self, y: Any) -> Array:
        if self.family.discrete:
            is_below_table = y < self.points[self.batch_indices, 0]
            return np.where(is_below_table, 0.0, self._interpolate_table(self.points, self.cumulative, y, side=0))
        y = np.clip(y, *(bound.reshape(self.shape) for bound in self.support_bounds))
        unconstrained = self._evaluate_at(unconstrain_value(UNCONSTRAINED_RESPONSE, *self.family.support_bounds), y)
        return special.ndtr(
            self._interpolate_table(self.points, self._normal_scores, self.transform_sign * unconstrained, side=0)
        )

    def ppf(self, probability: Any) -> Array:
        if self.family.discrete:
            return self._interpolate_table(self.cumulative, self.points, probability, side=1)
        return self._evaluate_at(
            constrain_value(UNCONSTRAINED_RESPONSE, *self.family.support_bounds)[0],
            self.compute_unconstrained_quantiles(probability),
        )

    def _evaluate_at(self, expr: sp.Expr, argument: Array) -> Array:
        """Evaluate `expr` at `UNCONSTRAINED_RESPONSE` = `argument`, with each batch element's support bounds."""
        inputs = {key: value.reshape(self.shape) for key, value in self.inputs.items()}
        return evaluate(expr, inputs | {UNCONSTRAINED_RESPONSE: argument})

    def compute_unconstrained_quantiles(self, probability: Any) -> Array:
        """Return the quantiles of `UNCONSTRAINED_RESPONSE` that correspond to those of y."""
        return self.transform_sign * self._interpolate_table(
            self._normal_scores, self.points, special.ndtri(probability), side=1
        )

    def mean(self) -> Array:
        scores, weights = np.polynomial.hermite_e.hermegauss(15)
        return np.average([self.ppf(special.ndtr(score)) for score in scores], axis=0, weights=weights)

    @cached_property
    def _normal_scores(self) -> Array:
        """The CDF as normal scores, which unlike probabilities are nearly linear between table entries."""
        return special.ndtri(np.clip(self.cumulative, 1e-300, 1 - 1e-16))

    def draw_values(self, generator: np.random.Generator) -> Array:
        return self.ppf(generator.random(self.shape))


def _compute_relative_densities(log_densities: Array) -> Array:
    """Return exp(`log_densities`), scaled so that the maximum of each row is 1."""
    log_densities = np.where(np.isfinite(log_densities), log_densities, -np.inf)
    with np.errstate(invalid="ignore"):
        return np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
