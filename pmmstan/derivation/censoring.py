"""Log probabilities of censored and truncated rows, and the weakly informative priors that such rows need."""

from collections.abc import Mapping
from dataclasses import dataclass

import sympy as sp

from pmmstan.families.family import Family
from pmmstan.formula.censoring import CensoringSpec, TruncationPrior
from pmmstan.symbolic.functions import log1p, where_positive
from pmmstan.symbolic.probabilities import build_log_interval_probability, build_log_tails, clip_tail_arguments

TRUNCATION_LOSS = sp.Symbol("hidden", positive=True)  # mean over rows of -log P(y is in the truncation interval)
# With two predictors, this keeps the prior within 15% of a truncated normal's exact factor up to 80% truncation.
_TRUNCATION_COEFFICIENT = sp.Rational(4, 5)


@dataclass(frozen=True)
class CensoringTerms:
    """The terms that censoring and truncation add to the log likelihood and the log prior."""

    low: sp.Symbol
    high: sp.Symbol
    log_probabilities: Mapping[
        str, sp.Expr
    ]  # log probability that y is "above" `low`, "below" `high`, or "between" them
    pseudo_event_prior: sp.Expr | None  # half an event at the bound y, for a factor level whose rows are all censored
    truncation_prior: sp.Expr | None  # log factor, as a function of `TRUNCATION_LOSS`
    two_sided_prior: sp.Expr | None  # additional log factor for two-sided truncation, to be averaged over rows


def derive_censoring_terms(
    family: Family, form: CensoringSpec, predictor_count: int, prior: TruncationPrior
) -> CensoringTerms:
    """Return the terms that `form` needs, for a family with `predictor_count` predictors."""
    y = family.response_symbols[0]
    low, high = (sp.Symbol(name + "_" * (name in family.symbols), **y.assumptions0) for name in ("low", "high"))
    at_low, at_high, at_y = (
        build_log_tails(family.parse_expression(str(family.survival), t=bound)) for bound in (low, high, y)
    )
    by_kind = {"above": at_low[1], "below": at_high[0], "between": build_log_interval_probability(at_low, at_high)}
    # Jeffreys' prior for P(Y > y). The density is its Jacobian, so the prior of a scale parameter is unaffected.
    density = (
        family.log_density_expression.args[1]
        if isinstance(family.log_density_expression, where_positive) and family.log_density_expression.args[0] == y
        else family.log_density_expression
    )
    pseudo_event_prior = sum(at_y) / 2 if family.discrete else density - sum(at_y) / 2
    # Both factors approximate sqrt(det I truncated / det I untruncated), which needs an integral per row and step.
    # The k-th predictor's score scales as the k-th power of the interval's width in standard deviations.
    power = predictor_count * (predictor_count + 1) // 2
    truncation_prior = -(prior.power or power) * log1p(
        _TRUNCATION_COEFFICIENT * sp.sqrt(TRUNCATION_LOSS + sp.Float(1e-30))
    )
    # With two bounds, that width is the interval's probability. The tail terms make this 0 if either bound is distant.
    two_sided_prior = (by_kind["between"] - by_kind["above"] - by_kind["below"]) * power
    two_sided_prior, truncation_kinds = clip_tail_arguments(two_sided_prior), form.truncation_kinds
    priors = (
        pseudo_event_prior if form.censoring_kinds else None,
        truncation_prior if truncation_kinds else None,
        two_sided_prior if "between" in truncation_kinds else None,
    )
    return CensoringTerms(low, high, {kind: clip_tail_arguments(expr) for kind, expr in by_kind.items()}, *priors)
