"""The log density and target of one row of a model with linear predictors, with one symbol per predictor."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement

import sympy as sp

from pmmstan.derivation.censoring import CensoringTerms, derive_censoring_terms
from pmmstan.derivation.conditional import ConditionalMoments
from pmmstan.derivation.functionals import derive_target_expressions
from pmmstan.derivation.space import SymbolicSpace
from pmmstan.derivation.symbolic_target import (
    Range,
    SymbolicTarget,
    build_symbolic_target,
    differentiate_target,
    has_pole,
)
from pmmstan.errors import ModelError
from pmmstan.families.family import Family, Parameter
from pmmstan.families.links import LINKS, build_regression_family, format_inverse_link
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec
from pmmstan.symbolic.algebra import (
    build_log_sum_exp,
    depends_on,
    drop_constants,
    expand_log_abs,
    simplify_expression,
    stabilize_expression,
)
from pmmstan.symbolic.functions import fmax, fmin
from pmmstan.symbolic.nodes import constrain_value, unconstrain_value
from pmmstan.symbolic.numpy_values import evaluate
from pmmstan.symbolic.parser import find_variable_names, parse
from pmmstan.targets import Target

LINK_SCALE = sp.Symbol("link_scale", real=True)


@dataclass(frozen=True)
class Predictor:
    """A parameter of the family. `symbol` is its linear predictor, or the parameter itself if it has no formula."""

    parameter: Parameter
    symbol: sp.Symbol
    has_units: bool  # whether the link scale has the parameter's units, unlike a log or logit
    clip_bounds: tuple[float, float] | None = None  # the bounds to which its `Link` clips eta

    @property
    def name(self) -> str:
        return self.parameter.symbol.name

    @property
    def is_constant(self) -> bool:
        return self.symbol == self.parameter.symbol

    @cached_property
    def from_link_scale(self) -> sp.Expr:
        """`symbol` as a function of `LINK_SCALE`."""
        if self.is_constant:
            return constrain_value(LINK_SCALE, self.parameter.lower, self.parameter.upper)[0]
        return fmax(fmin(LINK_SCALE, self.clip_bounds[1]), self.clip_bounds[0]) if self.clip_bounds else LINK_SCALE

    def evaluate_at(self, eta: Array) -> Array:
        """Return the values of `symbol` at the link-scale values `eta`."""
        return eta if self.from_link_scale == LINK_SCALE else evaluate(self.from_link_scale, {LINK_SCALE: eta})

    @cached_property
    def to_link_scale(self) -> sp.Expr:
        return (
            unconstrain_value(self.symbol, self.parameter.lower, self.parameter.upper)
            if self.is_constant
            else self.symbol
        )

    @cached_property
    def jacobian(self) -> sp.Expr:
        """The derivative of `symbol` with respect to its link scale, as a function of `symbol`."""
        lower, upper = self.parameter.lower, self.parameter.upper
        distances = [self.symbol - bound for bound in (lower, upper) if bound.is_finite and self.is_constant]
        return sp.Mul(*distances) / (lower - upper if len(distances) == 2 else 1)

    @cached_property
    def log_jacobian_derivative(self) -> sp.Expr:
        return self.jacobian.diff(self.symbol)

    @property
    def is_logit(self) -> bool:
        return bool(self.parameter.lower.is_finite and self.parameter.upper.is_finite)

    def differentiate(self, expr: sp.Expr) -> sp.Expr:
        """Return the derivative of `expr` with respect to this predictor's link scale."""
        return expr.diff(self.symbol) * self.jacobian


@dataclass(frozen=True)
class Moments:
    """Flattened closed forms of I_jr, of its derivatives d_j I_rs, and of the expected third derivatives E[l_jrs]."""

    information: tuple[sp.Expr, ...]
    information_derivatives: tuple[sp.Expr, ...]
    third_derivatives: tuple[sp.Expr, ...]
    predictor_count: int  # of the leading predictors covered; an orthogonal dispersion is often omitted


@dataclass(frozen=True)
class GlmTerms:
    """The closed forms of a generalised linear model: one predictor and an optional orthogonal dispersion."""

    dispersion: sp.Symbol | None
    moments: Moments
    log_density_in_eta: sp.Expr  # without the terms that depend only on the dispersion
    working_weight: sp.Expr  # the information, without a factor that depends only on the dispersion
    log_weight: sp.Expr  # the log of `working_weight`
    log_weight_derivatives: tuple[sp.Expr, ...]  # with respect to eta, eta twice, and log dispersion
    log_inverse_link_derivative: sp.Expr
    has_variable_weight: bool
    is_least_squares: bool  # whether the log density is quadratic in eta

    @property
    def information(self) -> sp.Expr:
        return self.moments.information[0]


@dataclass(frozen=True)
class CoefficientTarget:
    """A target expression. `symbols` are the coefficients of `columns`, followed by the constant parameters."""

    columns: tuple[str, ...]
    symbols: tuple[sp.Symbol, ...]
    symbolic_target: SymbolicTarget


@lru_cache(maxsize=256)
def derive_link_derivatives(expr: sp.Expr, predictors: tuple[Predictor, ...]) -> tuple[tuple[sp.Expr, ...], ...]:
    """Return `expr`, its gradient on the link scales, and the upper triangle of its Hessian, each as a tuple."""
    scores = tuple(predictor.differentiate(expr) for predictor in predictors)
    pairs = combinations_with_replacement(range(len(predictors)), 2)
    return (expr,), scores, tuple(predictors[r].differentiate(scores[j]) for j, r in pairs)


@dataclass(frozen=True)
class RowGeometry:
    """Derivatives of the log density are on the link scales; those of the target are in the predictors' symbols."""

    family: Family
    predictors: tuple[Predictor, ...]
    log_density: sp.Expr  # without terms that contain no parameter
    scores: tuple[sp.Expr, ...]
    second_derivatives: tuple[sp.Expr, ...]  # the upper triangle of the Hessian
    target: SymbolicTarget
    coefficient_target: CoefficientTarget | None
    glm: GlmTerms | None
    censoring_terms: CensoringTerms | None
    declared_moments: Moments | None = None  # from the means of an exponential family's statistics

    @property
    def moments(self) -> Moments | None:
        """The expected derivatives, if they have a closed form."""
        return self.glm.moments if self.glm else self.declared_moments

    @property
    def y(self) -> sp.Symbol:
        return self.family.response_symbols[0]

    @property
    def v(self) -> sp.Symbol:
        return _get_variance_weight(self.family)

    @property
    def eta(self) -> sp.Symbol:
        return self.predictors[0].symbol

    @property
    def symbols(self) -> tuple[sp.Symbol, ...]:
        return tuple(predictor.symbol for predictor in self.predictors)

    @property
    def aggregate_target(self) -> SymbolicTarget:
        return self.coefficient_target.symbolic_target if self.coefficient_target else self.target

    @property
    def constants(self) -> tuple[Predictor, ...]:
        return tuple(predictor for predictor in self.predictors if predictor.is_constant)


def _get_variance_weight(family: Family) -> sp.Symbol:
    """Return the symbol of the variance weight v, or an unused symbol if `family` has none."""
    return (
        family.symbols["v"]
        if "v" in family.fixed_values and family.metadata.is_built_in
        else sp.Symbol("no_weight", positive=True)
    )


def derive_row_geometry(spec: Spec) -> RowGeometry:
    family, predictors = _substitute_predictors(spec)
    symbols, conditional = tuple(predictor.symbol for predictor in predictors), ConditionalMoments(family)
    full_log_density = conditional.differentiate() if spec.is_glm else family.log_density_expression
    log_density = sp.Add(*(term for term in sp.Add.make_args(full_log_density) if depends_on(term, symbols)))
    _, scores, second_derivatives = derive_link_derivatives(log_density, predictors)
    row_target = Target() if spec.target.kind == "expression" else spec.target
    (value,) = derive_target_expressions(conditional, row_target)
    space = SymbolicSpace(
        tuple(p.parameter if p.is_constant else Parameter(p.symbol, -sp.oo, sp.oo) for p in predictors)
    )
    target = build_symbolic_target(value.subs(_get_variance_weight(family), 1), conditional, row_target, space)
    if LINKS[str(spec.link)].min_eta is not None and row_target.kind != "exceedance":
        target = replace(target, conditions=symbols[:1])
    constants = tuple(predictor for predictor in predictors if predictor.is_constant)
    coefficient_target = (
        _parse_coefficient_target(str(spec.target.expression), constants) if spec.target.kind == "expression" else None
    )
    censoring_terms = (
        derive_censoring_terms(family, spec.censoring, len(predictors), spec.truncation_prior)
        if spec.censoring
        else None
    )
    geometry = RowGeometry(
        family, predictors, log_density, scores, second_derivatives, target, coefficient_target, None, censoring_terms
    )
    if spec.is_glm:
        return replace(geometry, glm=_derive_glm_terms(spec, geometry, conditional))
    is_declared = family.metadata.statistic_means and not spec.censoring
    return replace(geometry, declared_moments=_derive_declared_moments(geometry)) if is_declared else geometry


def _derive_declared_moments(geometry: RowGeometry) -> Moments:
    """Return the moments of an exponential family, whose derivatives are linear in its sufficient statistics."""
    family, predictors = geometry.family, geometry.predictors
    means = {
        family.parse_expression(statistic): family.parse_expression(mean)
        for statistic, mean in family.metadata.statistic_means.items()
    }
    second_derivatives = [predictor.differentiate(score) for score in geometry.scores for predictor in predictors]
    information = tuple(-entry.xreplace(means) for entry in second_derivatives)
    information_derivatives, third_derivatives = (
        tuple(predictor.differentiate(entry).xreplace(means) for predictor in predictors for entry in entries)
        for entries in (information, second_derivatives)
    )
    return Moments(information, information_derivatives, third_derivatives, len(predictors))


def _substitute_predictors(spec: Spec) -> tuple[Family, tuple[Predictor, ...]]:
    """Return the family with an inverse link for each parameter that has a formula, and its predictors, main first."""
    base_family, main_name = build_regression_family(spec.family, spec.regression), spec.regression.parameter
    parameters = sorted(base_family.unknown_parameters, key=lambda parameter: parameter.symbol.name != main_name)
    etas, inverse_links, bounds = {}, {}, {}
    for parameter in parameters:
        name, link = parameter.symbol.name, spec.link if parameter.symbol.name == main_name else None
        if name in spec.formulas or (name == main_name and spec.has_predictors):
            eta = "eta" if name == main_name else f"eta_{name}"
            etas[name] = eta = eta + "_" * (eta in base_family.symbols)
            inverse_links[name], bounds[eta] = (
                format_inverse_link(parameter, link, eta),
                (link and LINKS[link].min_eta, None),
            )
    family = base_family.substitute_parameters(inverse_links, bounds) if inverse_links else base_family
    symbols = [family.symbols[etas.get(p.symbol.name, p.symbol.name)] for p in parameters]
    main_link = LINKS[str(spec.link)]
    has_units = [
        not p.is_bounded if k or not etas else main_link.is_identity or main_link.min_eta is not None
        for k, p in enumerate(parameters)
    ]
    return family, tuple(
        map(
            Predictor,
            parameters,
            symbols,
            has_units,
            [main_link.clip_bounds, *[None] * (len(has_units) - 1)],
            strict=True,
        )
    )


def _derive_glm_terms(spec: Spec, geometry: RowGeometry, conditional: ConditionalMoments) -> GlmTerms:
    metadata, (main, *others), eta = spec.regression, geometry.predictors, geometry.eta
    phi = others[0].symbol if others else None
    is_dispersion_in_target = phi is not None and geometry.aggregate_target.value.has(phi)
    needs_dispersion = phi is not None and (is_dispersion_in_target or spec.prior == "mm")
    if is_dispersion_in_target and metadata.poisson_limit:
        raise ModelError(f"A target that uses {phi} needs it fixed, since its estimate is often infinite.")
    information = conditional.derive_information(eta, eta)
    third = conditional.derive_third_derivative(eta, eta, eta)
    moments = Moments((information,), (main.differentiate(information),), (third,), 1)
    if phi is not None and needs_dispersion and not metadata.poisson_limit:
        zero, dispersion_information = sp.S.Zero, conditional.derive_information(phi, phi) * phi**2
        diagonal = (information, zero, zero, dispersion_information)
        information_derivatives = tuple(
            predictor.differentiate(entry) for predictor in geometry.predictors for entry in diagonal
        )
        mixed = conditional.derive_third_derivative(eta, eta, phi) * phi
        dispersion_third = conditional.derive_third_derivative(phi, phi, phi) * phi**3 - 3 * dispersion_information
        moments = Moments(
            diagonal, information_derivatives, (third, mixed, mixed, zero, mixed, zero, zero, dispersion_third), 2
        )
    working_weight = (
        information.as_independent(eta, geometry.v, as_Add=False)[1] if metadata.weighted_dispersion else information
    )
    log_weight = expand_log_abs(working_weight, is_positive=True).replace(sp.log, build_log_sum_exp)
    inverse_link_expr = stabilize_expression(parse(LINKS[str(spec.link)].inverse, {"eta": eta}))
    return GlmTerms(
        dispersion=phi,
        moments=moments,
        log_density_in_eta=drop_constants(geometry.log_density, [eta]),
        working_weight=working_weight,
        log_weight=log_weight,
        log_weight_derivatives=(
            log_weight.diff(eta),
            log_weight.diff(eta, 2),
            others[0].differentiate(log_weight) if others else sp.S.Zero,
        ),
        log_inverse_link_derivative=expand_log_abs(simplify_expression(inverse_link_expr.diff(eta))),
        has_variable_weight=depends_on(working_weight, geometry.symbols),
        is_least_squares=not depends_on(geometry.second_derivatives[0], [eta]),
    )


def _parse_coefficient_target(text: str, constants: tuple[Predictor, ...]) -> CoefficientTarget:
    constant_parameters = {constant.name: constant.parameter for constant in constants}
    columns = tuple(name for name in find_variable_names(text) if name not in constant_parameters)
    # Column names are arbitrary user input, so the Stan program uses numbered symbols.
    coefficients = (Parameter(sp.Symbol(f"coefficient_{k + 1}", real=True), -sp.oo, sp.oo) for k in range(len(columns)))
    parameters = dict(zip(columns, coefficients, strict=True)) | constant_parameters
    value = stabilize_expression(parse(text, {name: parameter.symbol for name, parameter in parameters.items()}))
    if not value.free_symbols:
        raise ModelError(f"The target {text!r} names no coefficient, so there is nothing to match.")
    space, value_range = SymbolicSpace(tuple(parameters.values())), Range.POSITIVE if value.is_positive else Range.REAL
    return CoefficientTarget(
        columns, space.symbols, differentiate_target(value, space.symbols, value_range, has_pole=has_pole(value, space))
    )
