"""Known covariate distributions, built from frozen `scipy.stats` distributions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from pmmstan.errors import ModelError, format_names
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.nodes import LawConstant, Quadrature, Series
from pmmstan.symbolic.numpy_values import evaluate
from pmmstan.symbolic.parser import parse

# Log densities up to a constant, in s = (x - loc) / scale and SciPy's names for the shapes.
_CONTINUOUS_KERNELS = {
    **dict.fromkeys(("norm", "halfnorm", "truncnorm"), "-s**2/2"),
    **dict.fromkeys(("expon", "truncexpon"), "-s"),
    **dict.fromkeys(("loguniform", "reciprocal"), "-log(s)"),
    "uniform": "0",
    "gamma": "(a - 1)*log(s) - s",
    "invgamma": "-(a + 1)*log(s) - 1/s",
    "chi2": "(df/2 - 1)*log(s) - s/2",
    "lognorm": "-log(s) - log(s)**2/(2*sigma**2)",
    "weibull_min": "(c - 1)*log(s) - s**c",
    "rayleigh": "log(s) - s**2/2",
    "beta": "(a - 1)*log(s) + (b - 1)*log1p(-s)",
    "t": "-(df + 1)/2*log1p(s**2/df)",
    "logistic": "s - 2*log1p_exp(s)",
    "laplace": "-abs(s)",
    "gumbel_r": "-s - exp(-s)",
}
_DISCRETE_KERNELS = {
    "bernoulli": "s*logit(p)",
    "binom": "lchoose(n, s) + s*logit(p)",
    "poisson": "s*log(mu) - lgamma(s + 1)",
    "geom": "s*log1p(-p)",
    "nbinom": "lgamma(s + n) - lgamma(s + 1) + s*log1p(-p)",
    "randint": "0",
}
_LIGHT_TAILED_KINDS = ("norm", "halfnorm", "truncnorm", "rayleigh", "poisson")
_MAX_POINT_COUNT = 2**14


@dataclass(frozen=True)
class CovariateDistribution:
    """A covariate's distribution. `kind` determines the Stan program; `arguments` are passed as data."""

    kind: str
    arguments: Mapping[str, float]

    def __post_init__(self) -> None:
        if self.kind not in _CONTINUOUS_KERNELS | _DISCRETE_KERNELS:
            raise ModelError(
                f"{self.kind!r} is not one of the distributions "
                f"{format_names(_CONTINUOUS_KERNELS | _DISCRETE_KERNELS)}."
            )

    @classmethod
    def from_scipy(cls, name: str, frozen: Any) -> CovariateDistribution:
        """Convert the frozen SciPy distribution of the covariate `name`."""
        distribution: Any = getattr(frozen, "dist", None)
        if getattr(distribution, "name", None) not in _CONTINUOUS_KERNELS | _DISCRETE_KERNELS:
            raise ModelError(
                f"The distribution of {name!r} must be a Family or a frozen scipy.stats distribution, such as "
                f"stats.norm(1, 1), of one of these kinds: {format_names(_CONTINUOUS_KERNELS | _DISCRETE_KERNELS)}."
            )
        argument_names = [*(distribution.shapes or "").replace(",", " ").split(), "loc", "scale"]
        arguments = dict(zip(argument_names, frozen.args, strict=False)) | frozen.kwds
        if any(np.ndim(value) for value in arguments.values()) or np.isnan(frozen.support()[0]):
            raise ModelError(f"The distribution of {name!r} has invalid arguments: {arguments}.")
        return cls(distribution.name, {key: float(value) for key, value in arguments.items()})

    @cached_property
    def scipy_distribution(self) -> Any:
        from scipy import stats

        return getattr(stats, self.kind)(**self.arguments)

    @property
    def discrete(self) -> bool:
        return self.kind in _DISCRETE_KERNELS

    @cached_property
    def finite_bound_flags(self) -> list[bool]:
        return np.isfinite(self.scipy_distribution.support()).tolist()

    @property
    def structure(self) -> str:
        """This distribution's part of the derivation cache key."""
        return f"{self.kind} {self.finite_bound_flags} {sorted(self._get_complete_arguments())}"

    @property
    def has_all_exponential_moments(self) -> bool:
        return self.kind in _LIGHT_TAILED_KINDS or all(self.finite_bound_flags)

    def _get_complete_arguments(self) -> dict[str, float]:
        """Return `arguments` with defaults. The shape `s` becomes `sigma`, since `s` is the standardised variable."""
        arguments = {"loc": 0.0, "scale": 1.0} | dict(self.arguments)
        return {"sigma" if key == "s" else key: value for key, value in arguments.items()}

    def _build_log_kernel(self, x: sp.Symbol) -> sp.Expr:
        """Return the log density of `x`, up to a constant."""
        symbols = {key: _create_constant_symbol(key) for key in self._get_complete_arguments()}
        standardized = (x - symbols["loc"]) / (1 if self.discrete else symbols["scale"])
        return parse((_CONTINUOUS_KERNELS | _DISCRETE_KERNELS)[self.kind], symbols | {"s": standardized})

    def build_expectation(self, body: sp.Expr, x: sp.Symbol) -> sp.Expr:
        """Return the expectation of `body` over `x`, as a symbolic series or integral."""
        node_class = Series if self.discrete else Quadrature
        # Stan's ODE solver rejects infinite arguments, so an infinite bound is written into the program.
        lower = _create_constant_symbol("lower") if self.finite_bound_flags[0] else -sp.oo
        upper = _create_constant_symbol("upper") if self.finite_bound_flags[1] else sp.oo
        log_density = self._build_log_kernel(x) + _create_constant_symbol("log_constant")
        return node_class(
            body, x, log_density, lower, upper, _create_constant_symbol("origin"), _create_constant_symbol("spread")
        )

    @cached_property
    def constants(self) -> dict[sp.Basic, Any]:
        """The values of the constant symbols in `build_expectation`."""
        lower, upper = map(float, self.scipy_distribution.support())
        lower_quantile, median, upper_quantile = self.scipy_distribution.ppf([0.16, 0.5, 0.84])
        scale = (upper_quantile - lower_quantile) / 2 or 1.0
        # A steep slope concentrates the information near x = 0, so the integral is split there.
        is_split_at_zero = lower <= 0 <= upper and abs(median) < 6 * scale and self.kind != "laplace"
        origin = 0.0 if is_split_at_zero and not self.discrete else median
        if not self.discrete:
            lower, upper = (lower - origin) / scale, (upper - origin) / scale
        integration_constants = {"lower": lower, "upper": upper, "origin": origin, "spread": scale}
        values: dict[sp.Basic, Any] = {
            _create_constant_symbol(key): value
            for key, value in (self._get_complete_arguments() | integration_constants).items()
        }
        x = sp.Symbol("x", real=True)
        log_density = (
            self.scipy_distribution.logpmf(median) if self.discrete else self.scipy_distribution.logpdf(median)
        )
        offset = log_density - evaluate(self._build_log_kernel(x), values | {x: median})
        return values | {_create_constant_symbol("log_constant"): float(offset)}


def _create_constant_symbol(name: str) -> LawConstant:
    return LawConstant(f"x_{name}", real=True)


def _build_quadrature_rule(distribution: Any, is_discrete: bool, node_count: int) -> tuple[Array, Array]:
    """Return the quadrature nodes and unnormalised weights for one distribution."""
    if is_discrete:
        points = np.arange(
            float(np.squeeze(distribution.ppf(1e-12))), float(np.squeeze(distribution.ppf(1 - 1e-12))) + 1
        )
        return points, np.diff(distribution.cdf(points), prepend=0.0)
    # The trapezoid rule in normal scores converges geometrically for smooth densities.
    scores = np.linspace(-1, 1, node_count) * min(7.5, np.sqrt(np.pi * node_count / 2))
    return distribution.ppf(special.ndtr(scores)), np.exp(-(scores**2) / 2)


def build_integration_points(distributions: Sequence[Any], discrete_flags: Sequence[bool]) -> tuple[Array, Array]:
    """Return points (one column per distribution) and weights that average over independent `distributions`."""
    node_count = min(
        int(_MAX_POINT_COUNT ** (1 / max(1, discrete_flags.count(False)))), 201 if len(distributions) == 1 else 64
    )
    rules = [
        _build_quadrature_rule(distribution, is_discrete, node_count)
        for distribution, is_discrete in zip(distributions, discrete_flags, strict=True)
    ]
    if node_count < 10 or np.prod([float(len(points)) for points, _ in rules]) > 8 * _MAX_POINT_COUNT:
        from scipy.stats import qmc

        uniforms = qmc.Sobol(len(distributions), rng=0).random(2 * _MAX_POINT_COUNT)
        points = np.column_stack(
            [distribution.ppf(column) for distribution, column in zip(distributions, uniforms.T, strict=True)]
        )
        return points, np.full(len(points), 1 / len(points))
    grids = np.meshgrid(*(points for points, _ in rules), indexing="ij")
    weights = reduce(np.multiply.outer, (weights for _, weights in rules)).ravel()
    is_retained = weights > 1e-13 * weights.max()
    return np.column_stack([grid.ravel() for grid in grids])[is_retained], weights[is_retained] / weights[
        is_retained
    ].sum()
