"""Algebra whose cost is bounded. SymPy's `simplify` and `integrate` can take hours, so neither is used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from math import comb

import sympy as sp

from pmmstan.symbolic.functions import (
    Phi,
    expm1,
    inv_logit,
    lbeta,
    log1m_exp,
    log1p,
    log1p_exp,
    log_Phi,
    where_positive,
)

_MAX_TERMS_TO_FACTOR = 400
_MAX_SEPARATED_TERMS = 200


def depends_on(expr: sp.Basic, symbols: Iterable[sp.Symbol]) -> bool:
    return not expr.free_symbols.isdisjoint(symbols)


def _bound_term_count(expr: sp.Expr) -> tuple[int, dict[sp.Expr, int]]:
    """Return a bound on the term count of the expanded numerator, and the power of each sum in the denominator."""
    if expr.is_Pow:
        term_count, denominator = _bound_term_count(expr.base)
        power = abs(int(expr.exp))
        if expr.exp < 0:
            return _bound_product_term_count(denominator), {expr.base: power} if term_count > 1 else {}
        return comb(term_count + power - 1, power), {
            base: base_power * power for base, base_power in denominator.items()
        }
    parts = [_bound_term_count(part) for part in expr.args]
    common_denominator: dict[sp.Expr, int] = defaultdict(int)
    for _, denominator in parts:
        for base, power in denominator.items():
            common_denominator[base] = (
                max(common_denominator[base], power) if expr.is_Add else common_denominator[base] + power
            )
    if not expr.is_Add:
        return int(sp.prod(term_count for term_count, _ in parts)), common_denominator
    missing_factors = (
        {base: power - denominator.get(base, 0) for base, power in common_denominator.items()}
        for _, denominator in parts
    )
    return sum(
        term_count * _bound_product_term_count(missing)
        for (term_count, _), missing in zip(parts, missing_factors, strict=True)
    ), common_denominator


def _bound_product_term_count(powers: dict[sp.Expr, int]) -> int:
    """Return a bound on the term count of the expanded product of base**power over `powers`."""
    term_counts = (comb(_bound_term_count(base)[0] + power - 1, power) for base, power in powers.items())
    return int(sp.prod(term_counts))


def factor_if_cheap(expr: sp.Expr) -> sp.Expr:
    """Factor `expr` as a rational function of its non-rational parts, unless the expansion has too many terms."""
    placeholders: dict[sp.Expr, sp.Symbol] = {}

    def get_placeholder(part: sp.Expr) -> sp.Expr:
        return placeholders.setdefault(part, sp.Symbol(f"_{len(placeholders):03}"))

    def mask_non_rational(part: sp.Expr) -> sp.Expr:
        if part.is_Rational or part.is_Symbol:
            return part
        if part.is_Add or part.is_Mul:
            return part.func(*map(mask_non_rational, part.args))
        if part.is_Pow and part.exp.is_Integer and abs(part.exp) < 20:
            return mask_non_rational(part.base) ** part.exp
        if isinstance(part, sp.exp):
            multiplier, rest = part.args[0].as_coeff_Mul()
            if multiplier.is_Integer and abs(multiplier) < 20:
                return get_placeholder(sp.exp(rest)) ** multiplier
        return get_placeholder(part)

    masked = mask_non_rational(sp.S(expr))
    if masked.is_Atom or _bound_term_count(masked)[0] > _MAX_TERMS_TO_FACTOR:
        return sp.S(expr)
    return sp.factor(masked).xreplace({symbol: part for part, symbol in placeholders.items()})


def simplify_expression(expr: sp.Expr) -> sp.Expr:
    """Return the shorter of `expr` and its factored form, with exponentials merged to avoid overflow."""
    shorter = min(factor_if_cheap(expr), sp.S(expr), key=sp.count_ops)
    return shorter.replace(lambda part: part.is_Mul, _merge_exponentials)


def collapse_sums(expr: sp.Expr) -> sp.Expr:
    """Replace each sum that is a single term once it is multiplied out, such as a*p + a*(1 - p)."""

    def collapse_sum(total: sp.Expr) -> sp.Expr:
        expanded = sp.Add(*(sp.expand_mul(term, deep=False) for term in total.args))
        return total if expanded.is_Add else expanded

    return expr.replace(lambda part: part.is_Add, collapse_sum)


def _merge_exponentials(product: sp.Expr) -> sp.Expr:
    exponentials, others = sp.sift(product.args, lambda part: isinstance(part, sp.exp), binary=True)
    if len(exponentials) < 2:
        return product
    return sp.Mul(*others) * sp.exp(sp.Add(*(part.args[0] for part in exponentials)))


def _build_log_inv_logit(x: sp.Expr) -> sp.Expr:
    """Return log(inv_logit(x)) in a form that shares one `log1p_exp` with the log of the complement."""
    return -log1p_exp(-x) if x.could_extract_minus_sign() else x - log1p_exp(x)


def expand_log_abs(expr: sp.Expr, is_positive: bool = False) -> sp.Expr:
    """Return log|expr| as a sum that does not overflow. With `is_positive`, assume that `expr` is positive."""
    log_builders = {sp.exp: lambda x: x, inv_logit: _build_log_inv_logit, Phi: log_Phi}
    if expr.func in log_builders:
        return log_builders[expr.func](*expr.args)
    if isinstance(-expr, expm1) and is_positive:
        return log1m_exp((-expr).args[0])
    if isinstance(expr, sp.gamma) and (is_positive or expr.args[0].is_positive):
        return sp.loggamma(*expr.args)
    if expr.is_Mul:
        signed_factors = [part for part in expr.args if not part.is_positive]
        return sp.Add(*(expand_log_abs(part, is_positive and len(signed_factors) == 1) for part in expr.args))
    if expr.is_Pow:
        return expr.exp * expand_log_abs(expr.base, not expr.exp.is_Integer or (is_positive and bool(expr.exp.is_odd)))
    if expr.is_negative:
        return expand_log_abs(-expr, True)
    if not (is_positive or expr.is_positive):
        return sp.log(sp.Abs(expr, evaluate=False))
    minus_one = expr - 1
    if expr.is_Add and isinstance(minus_one, sp.exp):
        return log1p_exp(minus_one.args[0])
    if expr.is_Add and isinstance(-minus_one, sp.exp):
        return log1m_exp((-minus_one).args[0])
    if expr.is_Add and isinstance(minus_one, expm1):
        return minus_one.args[0]
    if expr.is_Add and isinstance(-minus_one, inv_logit | Phi):
        return expand_log_abs((-minus_one).func(-(-minus_one).args[0]))
    return sp.log(expr)


def build_log_sum_exp(total: sp.Expr) -> sp.Expr:
    """Return log(total), in a form that does not underflow if `total` is a sum of two exponentials."""
    if not (total.is_Add and len(total.args) == 2 and all(isinstance(term, sp.exp) for term in total.args)):
        return sp.log(total)
    first, second = (term.args[0] for term in total.args)
    return first + log1p_exp(second - first)


def stabilize_expression(expr: sp.Expr) -> sp.Expr:
    """Rewrite a user-defined expression in forms that keep their precision in the tails."""

    def is_logistic(part: sp.Expr) -> bool:
        return bool(part.is_Pow and part.exp == -1 and isinstance(part.base - 1, sp.exp))

    def expand_log(argument: sp.Expr) -> sp.Expr:
        parts = expand_log_abs(argument, is_positive=True)
        return sp.log(argument) if parts.count(sp.Abs) > argument.count(sp.Abs) else parts

    expr = expr.replace(is_logistic, lambda part: inv_logit(-(part.base - 1).args[0]))
    return expr.replace(sp.log, expand_log).replace(
        log1p, lambda x: expand_log(1 + x) if x.has(inv_logit) else log1p(x)
    )


def pair_log_gammas(expr: sp.Expr, symbols: Sequence[sp.Symbol], is_nonnegative: Callable[[sp.Expr], bool]) -> sp.Expr:
    """Rewrite each loggamma(x + step) - loggamma(x) in a sum, which loses all precision for large x.

    Only pairs where x depends on `symbols`, the step does not, and `is_nonnegative(step)` is true are rewritten.
    """
    if isinstance(expr, where_positive):
        return where_positive(
            expr.args[0], *(pair_log_gammas(branch, symbols, is_nonnegative) for branch in expr.args[1:])
        )
    terms = expr.as_coefficients_dict()
    calls = sorted((part for part in terms if isinstance(part, sp.loggamma)), key=sp.default_sort_key)
    for high, low in permutations(calls, 2):
        multiplier, step = terms[high], sp.expand(high.args[0] - low.args[0])
        has_cancellation = (
            multiplier != 0 and multiplier == -terms[low] and depends_on(low, symbols) and not depends_on(step, symbols)
        )
        if has_cancellation and is_nonnegative(step):
            terms[high] = terms[low] = sp.S.Zero
            stable = sp.loggamma(step + 1) - lbeta(step + 1, low.args[0]) - sp.log(high.args[0])
            expr += sp.expand_mul(multiplier * (stable - high + low), deep=False)
    return expr


def separate_terms(expr: sp.Expr, symbols: Iterable[sp.Symbol], expand_powers: bool = True) -> dict[sp.Expr, sp.Expr]:
    """Return {atom: coefficient} for `expr` as a sum of coefficient * atom, where only the atoms contain `symbols`.

    Parts without `symbols` are never expanded. With `expand_powers`, small powers of sums are.
    """
    symbols = frozenset(symbols)

    def multiply_terms(first: dict[sp.Expr, sp.Expr], second: dict[sp.Expr, sp.Expr]) -> dict[sp.Expr, sp.Expr]:
        return _collect_terms((a * b, c * d) for a, c in first.items() for b, d in second.items())

    def split_terms(part: sp.Expr) -> dict[sp.Expr, sp.Expr]:
        if not depends_on(part, symbols):
            return {sp.S.One: part}
        if part.is_Add:
            return _collect_terms(pair for term in part.args for pair in split_terms(term).items())
        factors = list(part.args) if part.is_Mul else []
        if part.is_Pow and part.base.is_Add and expand_powers and part.exp.is_Integer and 1 < part.exp < 7:
            factors = [part.base] * int(part.exp)
        elif part.is_Pow and part.base.is_Mul and not depends_on(part.exp, symbols):
            constant_factor, varying_factor = part.base.as_independent(*symbols)
            if constant_factor.is_positive:
                return {varying_factor**part.exp: constant_factor**part.exp}
        terms = {sp.S.One: sp.S.One}
        for factor in factors:
            terms = multiply_terms(terms, split_terms(factor))
            if len(terms) > _MAX_SEPARATED_TERMS:
                return {part: sp.S.One}
        return terms if factors else {part: sp.S.One}

    return split_terms(sp.S(expr))


def _collect_terms(pairs: Iterable[tuple[sp.Expr, sp.Expr]]) -> dict[sp.Expr, sp.Expr]:
    """Return the sum of the coefficients of each atom in `pairs`, omitting zeros."""
    parts: dict[sp.Expr, list[sp.Expr]] = defaultdict(list)
    for atom, coefficient in pairs:
        parts[atom].append(coefficient)
    sums = {atom: sp.Add(*coefficients) for atom, coefficients in parts.items()}
    return {atom: total for atom, total in sums.items() if total != 0}


def drop_constants(expr: sp.Expr, symbols: Iterable[sp.Symbol]) -> sp.Expr:
    """Return `expr` without the terms that do not contain `symbols`."""
    terms = separate_terms(expr, symbols, expand_powers=False)
    return sp.Add(*(coefficient * atom for atom, coefficient in terms.items() if atom != 1))


def find_antiderivative(integrand: sp.Expr, variable: sp.Symbol) -> sp.Expr | None:
    """Return the antiderivative of a rational `integrand` whose poles are simple and linear, else None."""
    integrand = factor_if_cheap(integrand)
    if not depends_on(integrand, [variable]):
        return integrand * variable
    if not integrand.is_rational_function(variable) or sp.count_ops(integrand) > 40:
        return None
    total = sp.S.Zero
    for term in sp.Add.make_args(sp.apart(integrand, variable)):
        numerator, denominator = term.as_numer_denom()
        if not depends_on(denominator, [variable]):
            total += sp.Poly(term, variable).integrate().as_expr()
            continue
        residue = factor_if_cheap(numerator / denominator.diff(variable))
        if depends_on(residue, [variable]):
            return None
        total += residue * expand_log_abs(factor_if_cheap(denominator))
    return total
