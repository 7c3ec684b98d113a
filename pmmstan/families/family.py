"""A family of distributions, declared by its log density."""

import copy
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import sympy as sp

from pmmstan.errors import ModelError, format_names
from pmmstan.families.metadata import Bounds, FamilyMetadata
from pmmstan.symbolic.algebra import collapse_sums, expand_log_abs, pair_log_gammas, stabilize_expression
from pmmstan.symbolic.limits import extend_to_zero
from pmmstan.symbolic.nodes import Constant
from pmmstan.symbolic.parser import format_expression, parse

MAX_PARAMETER_COUNT = 8
PIVOT, PIVOT_COMPLEMENT = sp.Symbol("u", positive=True), sp.Symbol("ubar", positive=True)


@dataclass(frozen=True)
class Parameter:
    """An unknown parameter and its open bounds, which may be infinite."""

    symbol: sp.Symbol
    lower: sp.Expr
    upper: sp.Expr

    @property
    def is_bounded(self) -> bool:
        return bool(self.lower != -sp.oo or self.upper != sp.oo)


def _normalize_bounds(name: str, pair: Any) -> Bounds:
    """Validate `pair` and convert each bound to a float, an expression string, or None if it is infinite."""
    if isinstance(pair, str) or not isinstance(pair, Iterable) or len(pair := tuple(pair)) != 2:
        raise ModelError(f"The bounds of {name} must be a pair such as (0, None), not {pair!r}.")
    values = [
        float(bound) if isinstance(bound, Real) or getattr(bound, "is_number", False) else bound for bound in pair
    ]
    if all(isinstance(bound, float) for bound in values) and not values[0] < values[1]:
        raise ModelError(f"The bounds of {name} are {pair}; the lower bound must be less than the upper bound.")
    lower, upper = (
        None
        if bound in (None, math.inf, -math.inf)
        else bound
        if isinstance(bound, float)
        else format_expression(bound)
        for bound in values
    )
    return lower, upper


def _parse_bounds(bounds: Bounds, symbols: Mapping[str, sp.Expr]) -> tuple[sp.Expr, sp.Expr]:
    """Return `bounds` as SymPy expressions, with infinities for None."""
    lower, upper = (None if bound is None else parse(str(bound), symbols) for bound in bounds)
    return -sp.oo if lower is None else lower, sp.oo if upper is None else upper


class Family:
    """A distribution for one observation `y`.

    Parameters
    ----------
    log_density
        Text or a SymPy expression in `y`, the parameters and the covariates, with its constants.
    params
        Each parameter's open bounds, as (lower, upper); None means unbounded.
    support
        The bounds of `y`. They may depend on covariates, but not on unknown parameters.
    mean
        The mean of `y`; derived when not given.
    discrete
        Whether `y` takes integer values.
    covariates
        Names of the data columns that the density uses.
    quantile, survival
        The quantile at probability `q`, and the probability of exceeding `t`, for `pmmstan.targets`.
    name
        The family's name in summaries and messages.
    metadata
        For built-in families only. Passing it skips validation of the declaration.

    Raises
    ------
    ModelError
        If an expression or a bound is invalid, a name is repeated or unused, or there are more than 8 parameters.

    Examples
    --------
    >>> Family("log(rate) - rate*y", params={"rate": (0, None)}, support=(0, None))
    Family(custom; unknown: rate)
    """

    def __init__(
        self,
        log_density: Any,
        *,
        params: Mapping[Any, Bounds],
        support: Bounds,
        mean: Any = None,
        discrete: bool = False,
        covariates: Iterable[Any] = (),
        quantile: Any = None,
        survival: Any = None,
        name: str = "custom",
        metadata: FamilyMetadata | None = None,
    ) -> None:
        if not isinstance(params, Mapping) or not params:
            raise ModelError(f"params must map each name to its bounds, as in {{'s': (0, None)}}: {params!r}.")
        self.name = name
        self.log_density = format_expression(log_density)
        self.params = {str(key): _normalize_bounds(repr(str(key)), pair) for key, pair in params.items()}
        self.support = _normalize_bounds("the support", support)
        self.mean, self.quantile, self.survival = (
            None if text is None else format_expression(text) for text in (mean, quantile, survival)
        )
        self.discrete = bool(discrete)
        self.covariates = (covariates,) if isinstance(covariates, str) else tuple(map(str, covariates))
        self.metadata = metadata or FamilyMetadata()
        self.fixed_values: dict[str, float] = {}
        # The input of `rebuild_family`: a declaration or built-in name, then calls of `fix` and `reparameterize`.
        self.steps: tuple[dict[str, Any], ...] = ({"declare": self._get_declaration()},)
        if metadata is None:
            self._validate_declaration()

    def _get_declaration(self) -> dict[str, Any]:
        """Return the constructor arguments, whose keys are part of the saved format."""
        keys = ("log_density", "params", "support", "mean", "discrete", "covariates", "quantile", "survival")
        return {key: getattr(self, key) for key in (*keys, "name")}

    def _validate_declaration(self) -> None:
        names = ["y", *self.params, *self.covariates]
        if duplicate_names := {name for name in names if names.count(name) > 1}:
            raise ModelError(
                f"{format_names(duplicate_names)} is declared twice among y, the parameters and covariates."
            )
        if len(self.params) > MAX_PARAMETER_COUNT:
            raise ModelError(f"The family has {len(self.params)} parameters; the limit is {MAX_PARAMETER_COUNT}.")
        used_names = {
            symbol.name
            for symbol in self.log_density_expression.free_symbols.union(
                *(bound.free_symbols for bound in self.support_bounds)
            )
        }
        if unused_names := [name for name in names if name not in used_names and (name != "y" or not self.discrete)]:
            raise ModelError(
                f"The log density does not use {format_names(unused_names)}, so the model is not identified."
            )
        if self.mean is not None and self.response_symbols[0] in self.parse_expression(self.mean).free_symbols:
            raise ModelError(f"The mean {self.mean!r} may use parameters and covariates, but not y.")

    def replace_attributes(self, **attributes: Any) -> Family:
        """Return a copy with `attributes` replaced and all cached properties cleared."""
        result = copy.copy(self)
        for key, member in vars(Family).items():
            if isinstance(member, cached_property):
                vars(result).pop(key, None)
        vars(result).update(attributes)
        return result

    def fix(self, **values: float) -> Family:
        """Return a copy of this family in which some parameters are known.

        Parameters
        ----------
        **values
            The value of each parameter to fix, by name.

        Returns
        -------
        Family
            The family in the remaining unknown parameters.

        Raises
        ------
        ModelError
            If a name is not a parameter, or its value is not a number within its bounds.
        """
        for name, value in values.items():
            if name not in self.params:
                raise ModelError(f"{self.name} has no parameter {name!r}; it has {format_names(self.params)}.")
            lower, upper = _parse_bounds(self.params[name], {})
            if not (isinstance(value, Real) and float(lower) < float(value) < float(upper)):
                raise ModelError(f"{name}={value!r} must be a number between {lower} and {upper}.")
        fixed_values = {name: float(value) for name, value in values.items()}
        steps = (*self.steps, {"fix": fixed_values}) if fixed_values else self.steps
        return self.replace_attributes(fixed_values=self.fixed_values | fixed_values, steps=steps)

    def adopt_fixed_values(self, other: Family) -> Family:
        """Return a copy with the fixed values of `other`. A cached derivation's own values are arbitrary."""
        family = copy.copy(self)
        family.fixed_values = {name: other.fixed_values.get(name, value) for name, value in self.fixed_values.items()}
        return family

    def reparameterize(
        self, old: Mapping[str, Any] | None = None, *, params: Mapping[str, Bounds], **more_old: Any
    ) -> Family:
        """Return the same family of distributions in new parameters.

        Parameters
        ----------
        old
            Each replaced parameter, as an expression in the new parameters.
        params
            Each new parameter's bounds.
        **more_old
            Further entries of `old`, by keyword.

        Returns
        -------
        Family
            The reparameterized family.

        Raises
        ------
        ModelError
            If a replaced name is not an unknown parameter, or the number of unknown parameters would change.

        Examples
        --------
        >>> from pmmstan import families
        >>> families.Poisson().reparameterize({"rate": "exp(theta)"}, params={"theta": (None, None)})
        Family(poisson; unknown: theta)
        """
        substitutions = {str(name): format_expression(expr) for name, expr in {**(old or {}), **more_old}.items()}
        bounds = {str(name): _normalize_bounds(repr(name), pair) for name, pair in params.items()}
        parameter_names = [parameter.symbol.name for parameter in self.unknown_parameters]
        if invalid_names := [name for name in substitutions if name not in parameter_names]:
            raise ModelError(
                f"Cannot replace {format_names(invalid_names)}: the unknown parameters are "
                f"{format_names(parameter_names)}."
            )
        result = self.substitute_parameters(substitutions, bounds)
        if len(result.unknown_parameters) != len(parameter_names):
            raise ModelError(
                f"A reparameterization must be one to one: give {len(substitutions)} new parameter(s) "
                f"for {format_names(substitutions)}."
            )
        return result.replace_attributes(
            steps=(*self.steps, {"reparameterize": {"old": substitutions, "params": bounds}})
        )

    def substitute_parameters(
        self, substitutions: Mapping[str, str], bounds: Mapping[str, Bounds], covariates: tuple[str, ...] = ()
    ) -> Family:
        """Return a copy with `substitutions` applied: expressions in new parameters (`bounds`) and `covariates`."""
        retained_params = {name: pair for name, pair in self.params.items() if name not in substitutions}
        regular_bounds = {name: pair for name, pair in self.metadata.regular_bounds.items() if name in retained_params}
        template = self.replace_attributes(
            params=dict(bounds) | retained_params,
            covariates=self.covariates + covariates,
            metadata=replace(self.metadata, regular_bounds=regular_bounds),
        )
        auxiliary_symbols = {"u": PIVOT, "ubar": PIVOT_COMPLEMENT, "q": sp.Symbol("q"), "t": sp.Symbol("t")}
        old_parameters = {name: template.parse_expression(substitutions.get(name, f"`{name}`")) for name in self.params}

        def rewrite_expression(text: str) -> str:
            return format_expression(
                collapse_sums(
                    parse(
                        text,
                        template.symbols | old_parameters | _select_missing_symbols(auxiliary_symbols, self.symbols),
                    )
                )
            )

        jacobian = sp.Matrix([old_parameters[old.symbol.name] for old in self.unknown_parameters]).jacobian(
            template.unknowns
        )
        log_jacobian = (
            format_expression(expand_log_abs(jacobian.det()))
            if jacobian.is_square and self.metadata.closed_form_priors
            else None
        )
        metadata = template.metadata.rewrite_expressions(rewrite_expression, log_jacobian)
        if self.metadata.information and not covariates:
            entries = [
                [template.parse_expression(rewrite_expression(text), **auxiliary_symbols) for text in row]
                for row in self.metadata.information
            ]
            full_jacobian = sp.Matrix(list(old_parameters.values())).jacobian(
                [template.symbols[name] for name in template.params]
            )
            rows = (full_jacobian.T * sp.Matrix(entries) * full_jacobian).tolist()
            metadata = replace(metadata, information=tuple(tuple(map(format_expression, row)) for row in rows))
        formulas = {key: getattr(self, key) for key in ("log_density", "mean", "quantile", "survival")}
        return template.replace_attributes(
            metadata=metadata, **{key: text and rewrite_expression(text) for key, text in formulas.items()}
        )

    @cached_property
    def symbols(self) -> dict[str, sp.Symbol]:
        """The symbol for each name that the density may use, with sign assumptions that let SymPy simplify."""

        def create_symbol(name: str, lower: Any) -> sp.Symbol:
            symbol_class = Constant if name in self.fixed_values else sp.Symbol
            return (
                symbol_class(name, positive=True)
                if isinstance(lower, float) and lower >= 0
                else symbol_class(name, real=True)
            )

        component_count = len(self.metadata.components)
        support_lower = self.support[0]
        if isinstance(support_lower, str):
            support_lower = self.params.get(support_lower, (None,))[0]
        if self.discrete and support_lower == 0:
            support_lower = None
        responses = {
            name: create_symbol(name, support_lower) for name in [f"y{k + 1}" for k in range(component_count)] or ["y"]
        }
        parameters = {name: create_symbol(name, pair[0]) for name, pair in self.params.items()}
        covariates = {
            name: create_symbol(name, self.support[0] if name == self.support[1] else None) for name in self.covariates
        }
        return responses | parameters | covariates

    def parse_expression(self, text: str, /, **extra_symbols: sp.Expr) -> sp.Expr:
        """Parse `text` in the family's symbols, stabilise it, and extend it by its limit where a covariate is 0."""
        expr = stabilize_expression(parse(text, extra_symbols | self.symbols))
        for covariate in self.covariate_symbols:
            expr = extend_to_zero(expr, covariate, self.unknowns, self.response_symbols)
        return expr

    @cached_property
    def log_density_expression(self) -> sp.Expr:
        """The parsed log density, with differences of log-gamma terms paired for numerical accuracy."""

        def is_nonnegative_increment(term: sp.Expr) -> bool:
            y = self.response_symbols[0]
            return not term.diff(y).has(y) and all(
                term.subs(y, bound).is_extended_nonnegative for bound in self.support_bounds
            )

        return pair_log_gammas(self.parse_expression(self.log_density), self.unknowns, is_nonnegative_increment)

    @cached_property
    def response_symbols(self) -> tuple[sp.Symbol, ...]:
        return tuple(self.symbols.values())[: max(1, len(self.metadata.components))]

    @cached_property
    def support_bounds(self) -> tuple[sp.Expr, sp.Expr]:
        return _parse_bounds(self.support, self.symbols)

    @cached_property
    def unknown_parameters(self) -> tuple[Parameter, ...]:
        """The unknown parameters."""
        return tuple(
            Parameter(self.symbols[name], *_parse_bounds(self.metadata.regular_bounds.get(name, pair), {}))
            for name, pair in self.params.items()
            if name not in self.fixed_values
        )

    @property
    def is_count_valued(self) -> bool:
        """Whether a new observation is a count or an average of counts. A quasi-binomial one is any proportion."""
        return self.discrete and not (self.metadata.is_quasi_likelihood and self.support_bounds[1].is_finite)

    @property
    def unknowns(self) -> tuple[sp.Symbol, ...]:
        return tuple(parameter.symbol for parameter in self.unknown_parameters)

    @property
    def covariate_symbols(self) -> tuple[sp.Symbol, ...]:
        return tuple(self.symbols[name] for name in self.covariates)

    @property
    def constants(self) -> dict[sp.Basic, Any]:
        """The value of each fixed parameter, by symbol."""
        return {self.symbols[name]: value for name, value in self.fixed_values.items()}

    @cached_property
    def structure(self) -> str:
        """The cache key of a derivation. Fixed values are passed as data, so only their names are included."""
        return json.dumps([self._get_declaration(), sorted(self.fixed_values), repr(self.metadata)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and (self.structure, self.fixed_values) == (
            other.structure,
            other.fixed_values,
        )

    def __hash__(self) -> int:
        return hash(self.structure)

    def __repr__(self) -> str:
        fixed_text = "".join(f"; {name}={value:g}" for name, value in self.fixed_values.items())
        return f"Family({self.name}; unknown: {', '.join(map(str, self.unknowns))}{fixed_text})"


def _select_missing_symbols(candidates: Mapping[str, sp.Expr], defined: Mapping[str, sp.Expr]) -> dict[str, sp.Expr]:
    """Return the `candidates` whose names are not in `defined`."""
    return {name: symbol for name, symbol in candidates.items() if name not in defined}
