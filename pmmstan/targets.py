"""Built-in targets: quantities that a prior can match or estimate without bias.

A function that takes one number also takes an iterable, and then returns a list for `Fit.predict`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeGuard

from pmmstan.errors import ModelError
from pmmstan.symbolic.parser import format_expression

TargetKind = Literal["mean", "quantile", "exceedance", "limited_mean", "layer", "expectation", "expression"]


@dataclass(frozen=True)
class Target:
    """A quantity to predict. The field names are keys of the saved format."""

    kind: TargetKind = "mean"
    argument: float | None = None
    expression: str | None = None  # in the parameters, or for an expectation in y
    upper: float | None = None  # the upper limit of a layer, if finite

    def __str__(self) -> str:
        if self.expression is not None:
            return self.expression if self.kind == "expression" else f"{self.kind}({self.expression})"
        numbers = [self.argument, *[math.inf if self.upper is None else self.upper] * (self.kind == "layer")]
        return self.kind if self.argument is None else f"{self.kind}({', '.join(f'{x:.12g}' for x in numbers)})"


def mean() -> Target:
    """Return the default target, for use in a list of targets.

    Returns
    -------
    Target
        The mean of a new observation.
    """
    return Target()


def quantile(q: float | Iterable[float]) -> Any:
    """Return the target for the `q` quantile of a new observation, such as a return level.

    Parameters
    ----------
    q
        A probability, or an iterable of probabilities.

    Returns
    -------
    Target or list of Target
        A list if `q` is an iterable.

    Raises
    ------
    ModelError
        If `q` is not strictly between 0 and 1.

    Examples
    --------
    >>> print(quantile(0.99))
    quantile(0.99)
    """
    if _is_non_string_iterable(q):
        return list(map(quantile, q))
    if not (isinstance(q, Real) and 0 < float(q) < 1):
        raise ModelError(f"quantile({q!r}) needs a probability strictly between 0 and 1.")
    return Target("quantile", float(q))


def exceedance(t: float | Iterable[float]) -> Any:
    """Return the target for the probability that a new observation is greater than `t`.

    Parameters
    ----------
    t
        A threshold, or an iterable of thresholds.

    Returns
    -------
    Target or list of Target
        A list if `t` is an iterable.

    Raises
    ------
    ModelError
        If `t` is not a finite number.
    """
    return _build_threshold_target("exceedance", t)


def limited_mean(t: float | Iterable[float]) -> Any:
    """Return the target E[min(y, `t`)]: the restricted mean survival time, or the limited expected loss.

    Parameters
    ----------
    t
        A limit, or an iterable of limits.

    Returns
    -------
    Target or list of Target
        A list if `t` is an iterable.

    Raises
    ------
    ModelError
        If `t` is not a finite number.
    """
    return _build_threshold_target("limited_mean", t)


def layer(low: float, high: float = math.inf) -> Target:
    """Return the target E[min(y, `high`) - min(y, `low`)]: a reinsurer's expected loss in a layer.

    Parameters
    ----------
    low, high
        The lower and upper limits of the layer. `high` may be infinite.

    Returns
    -------
    Target

    Raises
    ------
    ModelError
        Unless `low` is finite and `high` is greater than `low`.

    Examples
    --------
    >>> print(layer(100, 500))
    layer(100, 500)
    """
    if not (isinstance(low, Real) and isinstance(high, Real) and -math.inf < low < high):
        raise ModelError(f"layer({low!r}, {high!r}) needs numbers with low finite and high greater than low.")
    return Target("layer", float(low), upper=float(high) if math.isfinite(high) else None)


def expectation(expression: Any) -> Target:
    """Return the target for the mean of a function of a new observation.

    Parameters
    ----------
    expression
        Text or a SymPy expression in `y`, such as "log1p(y)" or "fmax(y - 10, 0)".

    Returns
    -------
    Target
    """
    text = format_expression(expression)
    return Target() if text.strip() == "y" else Target("expectation", expression=text)


def _build_threshold_target(kind: TargetKind, t: Any) -> Any:
    if _is_non_string_iterable(t):
        return [_build_threshold_target(kind, threshold) for threshold in t]
    if not (isinstance(t, Real) and math.isfinite(t)):
        raise ModelError(f"{kind}({t!r}) needs a finite number.")
    return Target(kind, float(t))


def _is_non_string_iterable(value: Any) -> TypeGuard[Iterable[float]]:
    return isinstance(value, Iterable) and not isinstance(value, str)
