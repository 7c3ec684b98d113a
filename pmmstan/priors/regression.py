"""Priors for linear predictors: a base prior that is sampled once, and a weight for each predicted row."""

from dataclasses import dataclass, replace
from math import isqrt

import numpy as np
import sympy as sp

from pmmstan.derivation.averages import NODE, NODE_WEIGHT
from pmmstan.derivation.conditional import generate_test_values
from pmmstan.derivation.rows import GlmTerms, RowGeometry
from pmmstan.derivation.symbolic_target import Range, build_placeholder_target
from pmmstan.errors import ModelError
from pmmstan.families.links import LINKS
from pmmstan.priors.moment_matching import NO_SOLUTION_MESSAGE
from pmmstan.priors.one_parameter import integrate_skewness
from pmmstan.priors.selection import TILT_DESCRIPTION
from pmmstan.priors.weights import TARGET_POWER, Weight
from pmmstan.spec import Spec
from pmmstan.symbolic.algebra import (
    depends_on,
    drop_constants,
    expand_log_abs,
    find_antiderivative,
    simplify_expression,
)
from pmmstan.symbolic.functions import where_positive
from pmmstan.symbolic.nodes import Constant, Expectation, LogDeterminant, OuterIntegral, find_inputs, is_elementary
from pmmstan.symbolic.numpy_values import evaluate

HALF = sp.Rational(1, 2)
COEFFICIENT_COUNT = Constant("coefficient_count", positive=True)
LOG_DETERMINANT = sp.Symbol("log_det", real=True)
LEVERAGE_SUM = sp.Symbol("sum_of_leverage_times_eta", real=True)
FLAT_PRIOR_NAME = "the prior that is flat on the link scales"


@dataclass(frozen=True)
class RegressionPrior:
    """`base` and `interval_prior` are log densities on the link scales.

    They are functions of `LOG_DETERMINANT`, `LEVERAGE_SUM` and the constant parameters. Outside a generalised linear
    model, a regularising prior that depends on the data may be added to both.
    """

    base: sp.Expr
    interval_prior: sp.Expr
    base_name: str
    solution: str
    row_weight: Weight | None = None
    aggregate_weight: Weight | None = None
    is_unbounded: bool = False  # the target grows exponentially or has a pole
    glm: GlmTerms | None = None  # whose determinant and leverages appear in the base priors
    samples_aggregate_weight: bool = False  # in the sampled density; otherwise it reweights the draws
    is_exact: bool = False  # whether the uncensored model has a closed-form prior in terms of the information
    needs_regularization: bool = False  # even if the response is uncensored

    @property
    def has_interval_prior(self) -> bool:
        """Whether the program can switch to a different prior for the intervals."""
        return self.base != self.interval_prior or self.samples_aggregate_weight


def derive_regression_prior(
    spec: Spec, geometry: RowGeometry, uncensored: RegressionPrior | None = None
) -> RegressionPrior:
    """Return the prior. A censored model reuses the base priors of `uncensored`, so both agree on uncensored data."""
    if geometry.glm is not None:
        prior = _derive_glm_prior(spec, geometry, geometry.glm)
        is_tilt = not spec.each_row or (prior.row_weight and prior.row_weight.is_tilt)
        prior = replace(prior, glm=geometry.glm, is_exact=not is_tilt)
    else:
        prior = _add_row_tilt(
            spec,
            geometry,
            uncensored or RegressionPrior(sp.S.Zero, sp.S.Zero, FLAT_PRIOR_NAME, "", needs_regularization=True),
        )
    if not spec.has_matching_prior:
        return replace(prior, base_name=f"the {spec.prior!r} prior", solution="in closed form", row_weight=None)
    if spec.each_row:
        return prior
    is_truncated_sample = bool(spec.censoring and spec.censoring.truncation_kinds) and not spec.has_predictors
    # The aggregate target has the tilt, so the row weights only keep the row means finite.
    log_indicator = where_positive(geometry.eta, 0, -sp.oo) if LINKS[str(spec.link)].min_eta is not None else sp.S.Zero
    return replace(
        prior,
        solution=f"{prior.base_name}, with {TILT_DESCRIPTION}",
        row_weight=Weight(log_indicator, geometry.target.log_magnitude) if prior.is_unbounded else None,
        aggregate_weight=Weight.from_target(build_placeholder_target(geometry.aggregate_target.range)),
        # Under truncation the weight is large along a ridge that draws under the base prior rarely reach.
        samples_aggregate_weight=is_truncated_sample
        and spec.target.kind != "expression"
        and is_elementary(geometry.target.value),
    )


def _add_row_tilt(spec: Spec, geometry: RowGeometry, base_priors: RegressionPrior) -> RegressionPrior:
    target, solution = (
        geometry.target,
        f"{base_priors.base_name}, reweighted for each row by {TILT_DESCRIPTION}, and capped",
    )
    is_linear = not depends_on(sp.Tuple(*target.gradient), geometry.symbols) and target.range is Range.REAL
    is_unbounded, weight = not (target.is_bounded or is_linear), Weight.from_target(target)
    weight = weight if is_unbounded else replace(weight, log_magnitude=None)
    # Where the target is undefined its log is NaN, which Stan's fmin would ignore.
    for condition in dict.fromkeys([*target.conditions, *[geometry.eta] * (LINKS[str(spec.link)].min_eta is not None)]):
        weight = replace(weight, raw_log_weight=where_positive(condition, weight.raw_log_weight, -sp.oo))
    base_priors = replace(
        base_priors, needs_regularization=base_priors.needs_regularization or not spec.has_matching_prior
    )
    return replace(base_priors, solution=solution, row_weight=weight, aggregate_weight=None, is_unbounded=is_unbounded)


def convert_base_priors(
    spec: Spec, geometry: RowGeometry, base: sp.Expr, interval_base: sp.Expr
) -> RegressionPrior | None:
    """Convert log priors of named parameters to the link scales. Return None if they contain an integral."""

    def to_link_scale(expr: sp.Expr) -> sp.Expr:
        expr = expr.replace(
            LogDeterminant, lambda *entries: sp.log(sp.Matrix(*[isqrt(len(entries))] * 2, entries).det("berkowitz"))
        )
        expr += sum(expand_log_abs(predictor.jacobian, is_positive=True) for predictor in geometry.predictors)
        # An absolute value would have no second derivative.
        return expr.replace(sp.log, lambda x: sp.log(x.args[0] ** 2) / 2 if isinstance(x, sp.Abs) else sp.log(x))

    priors = sp.Tuple(base := base.xreplace({TARGET_POWER: 0}), interval_base)
    if not (find_inputs(priors) <= {*geometry.family.symbols.values(), NODE, NODE_WEIGHT}) or priors.has(
        Expectation, OuterIntegral
    ):
        return None
    link_scale_base = to_link_scale(base) if spec.has_matching_prior else sp.S.Zero
    return RegressionPrior(link_scale_base, to_link_scale(interval_base), "the sample's base prior", "")


def _find_constant_value(expr: sp.Expr) -> sp.Expr | None:
    """Return the value of `expr` if it is a constant multiple of 1/4, and otherwise None."""
    numbers = np.atleast_1d(evaluate(expr, generate_test_values([expr], 5)))
    return sp.Rational(round(4 * numbers[0]), 4) if np.allclose(numbers, np.round(4 * numbers[0]) / 4) else None


def _derive_glm_prior(spec: Spec, geometry: RowGeometry, glm: GlmTerms) -> RegressionPrior:
    determinant = LOG_DETERMINANT * int(glm.has_variable_weight)
    dispersion_prior, jeffreys_dispersion_prior = (
        _derive_dispersion_prior(spec, geometry, glm, prior_name) for prior_name in (spec.prior, "jeffreys")
    )
    jeffreys = determinant / 2 + jeffreys_dispersion_prior
    # A gradient field solves (2.5) when a3 is a multiple of I', or when I is constant.
    skewness_ratio = _find_constant_value(
        glm.moments.third_derivatives[0]
        / (glm.moments.information_derivatives[0] if glm.has_variable_weight else glm.information)
    )
    mm_prior = (
        None if skewness_ratio is None else -skewness_ratio / 2 * (determinant or LEVERAGE_SUM) + dispersion_prior
    )
    target = geometry.target
    is_unbounded = not target.is_bounded and (target.is_positive or depends_on(target.gradient[0], [geometry.eta]))
    if not spec.has_matching_prior:
        if (base := {"jeffreys": jeffreys, "flat": dispersion_prior, "mm": mm_prior}[spec.prior]) is None:
            raise ModelError(NO_SOLUTION_MESSAGE)
        return RegressionPrior(base, jeffreys, "", "", is_unbounded=is_unbounded)
    # The derivative of the log-normal's mean does not follow from the link alone.
    log_derivative = (
        glm.log_inverse_link_derivative
        if glm.log_inverse_link_derivative != 0 or not is_unbounded
        else target.log_magnitude
    )
    weight = Weight(
        -(HALF if spec.prior == "pmm" else 1) * log_derivative, target.log_magnitude if is_unbounded else None
    )
    is_eta_bounded = LINKS[str(spec.link)].min_eta is not None
    base, name = determinant / 2 + dispersion_prior, "Jeffreys' prior"
    is_closed_form = spec.prior == "aup" or (
        mm_prior is not None and (skewness_ratio == -1 or not glm.has_variable_weight)
    )
    if spec.prior == "aup" and is_eta_bounded:
        weight = replace(
            weight, raw_log_weight=weight.raw_log_weight + LOG_DETERMINANT / 2
        )  # det I would make the sampled posterior improper
    elif spec.prior == "aup":
        base, name = determinant + dispersion_prior, "det I" if glm.has_variable_weight else name
    elif is_closed_form and mm_prior is not None:
        base, name = mm_prior, "the 'mm' prior of the coefficients" if mm_prior.has(LEVERAGE_SUM) else name
    if dispersion_prior != jeffreys_dispersion_prior:
        name = f"flat in the coefficients, times {sp.exp(dispersion_prior) / glm.dispersion}"
    method = "in closed form"
    if not is_closed_form or spec.solver == "tilt" or spec.target.kind != "mean":
        weight, method = (
            replace(Weight.from_target(target), log_magnitude=weight.log_magnitude),
            f"by {TILT_DESCRIPTION}",
        )
    if is_eta_bounded:
        weight = replace(weight, raw_log_weight=where_positive(geometry.eta, weight.raw_log_weight, -sp.oo))
    if not (is_unbounded or depends_on(weight.raw_log_weight, geometry.symbols)):
        return RegressionPrior(base, jeffreys, name, f"exact: {name}")
    return RegressionPrior(
        base, jeffreys, name, f"{name}, reweighted for each row {method}, and capped", weight, None, is_unbounded
    )


def _derive_dispersion_prior(spec: Spec, geometry: RowGeometry, glm: GlmTerms, prior_name: str) -> sp.Expr:
    """Return the log prior of the log dispersion, which is 0 for the prior 1 / dispersion."""
    phi, moments = glm.dispersion, glm.moments
    if phi is None:
        return sp.S.Zero
    if prior_name == "mm" and moments.predictor_count == 2:
        information, third = moments.information[-1], moments.third_derivatives[-1]
        in_phi = (information / phi**2, (third + 3 * information) / phi**3)
        information, third = (simplify_expression(part.subs(geometry.v, 1)) for part in in_phi)
        dispersion_term = integrate_skewness(information, third, phi)
        coefficient_term = find_antiderivative(moments.third_derivatives[1] / (phi * glm.information), phi)
        assert dispersion_term is not None and coefficient_term is not None
        return drop_constants(-(dispersion_term + COEFFICIENT_COUNT * coefficient_term) / 2, [phi]) + sp.log(phi)
    # The log-normal's declared dispersion priors solve the equation for its mean only.
    text = spec.regression.dispersion_priors.get(prior_name if spec.target.kind == "mean" else "jeffreys")
    return (
        sp.S.Zero if text is None else geometry.family.parse_expression(text, columns=COEFFICIENT_COUNT) + sp.log(phi)
    )


def build_categorical_prior(spec: Spec) -> RegressionPrior:
    """Return the prior for an ordinal or categorical response, with one tilt for each level's probability."""
    if not spec.has_matching_prior:
        return RegressionPrior(sp.S.Zero, sp.S.Zero, f"the {spec.prior!r} prior", "in closed form")
    solution = f"{FLAT_PRIOR_NAME}, reweighted for each row and level by {TILT_DESCRIPTION}, and capped"
    return RegressionPrior(
        sp.S.Zero, sp.S.Zero, FLAT_PRIOR_NAME, solution, Weight.from_target(build_placeholder_target(Range.PROBABILITY))
    )
