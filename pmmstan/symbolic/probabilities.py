"""The logs of a probability and of its complement, in forms that stay accurate far out in either tail."""

import sympy as sp

from pmmstan.symbolic.algebra import expand_log_abs, factor_if_cheap
from pmmstan.symbolic.functions import (
    Phi,
    expm1,
    fmax,
    fmin,
    gamma_q,
    inc_beta,
    inv_logit,
    log1m_exp,
    log1p_exp,
    log_gamma_tail,
    log_inc_beta,
    log_inv_cloglog,
    log_Phi,
    student_t_cdf,
    where_positive,
)

_SYMMETRIC_CDFS = (Phi, inv_logit, student_t_cdf)
_MAX_EXPONENT = 300  # exp(300) can still be squared without overflow
# Both give a log tail probability of -5e11. Beyond that, its derivative is dominated by rounding error.
_MAX_Z_SCORE, _MAX_LOG_GAMMA_ARGUMENT = 10**6, 27


def build_log_tails(survival: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """Return the log CDF and the log survival function that correspond to `survival`."""
    survival = survival.replace(sp.erfc, lambda x: 2 * Phi(-sp.sqrt(2) * x))
    survival = survival.replace(sp.erf, lambda x: 1 - 2 * Phi(-sp.sqrt(2) * x))
    return _build_log_complement(survival), _build_log_probability(survival)


def build_log_interval_probability(
    lower_tails: tuple[sp.Expr, sp.Expr], upper_tails: tuple[sp.Expr, sp.Expr]
) -> sp.Expr:
    """Return log(F(b) - F(a)) from the results of `build_log_tails` at a and b.

    It uses F(b) - F(a) = F(b) S(a) - F(a) S(b), which has no cancellation in either tail.
    """
    if lower_tails[1].has(log_gamma_tail, log_inc_beta):  # each is an integral that is accurate near 0 too
        return lower_tails[1] + log1m_exp(upper_tails[1] - lower_tails[1])
    log_leading_term = upper_tails[0] + lower_tails[1]
    return log_leading_term + log1m_exp(lower_tails[0] + upper_tails[1] - log_leading_term)


def clip_tail_arguments(log_probability: sp.Expr) -> sp.Expr:
    """Clip extreme arguments, so that a tail probability of 0 has a finite log and no derivative is 0 * inf."""
    if not log_probability.has(log1m_exp, log_inv_cloglog, log_gamma_tail):
        return log_probability

    def clip_argument(part: sp.Expr) -> sp.Expr:
        if isinstance(part, sp.exp | expm1 | log_inv_cloglog):
            return part.func(fmin(part.args[0], _MAX_EXPONENT))
        if isinstance(part, log_Phi):
            return log_Phi(fmax(part.args[0], -_MAX_Z_SCORE))
        if isinstance(part, log_gamma_tail):
            return log_gamma_tail(part.args[0], fmin(part.args[1], _MAX_LOG_GAMMA_ARGUMENT), part.args[2])
        if part.is_Pow and part.base.is_positive and not part.exp.is_number:
            return sp.exp(fmin(part.exp * sp.log(part.base), _MAX_EXPONENT))
        return part

    return log_probability.replace(lambda part: bool(part.args), clip_argument)


def _build_log_probability(probability: sp.Expr) -> sp.Expr:
    """Return log(probability) in a numerically stable form."""
    if probability == 0:
        return -sp.oo
    if isinstance(probability, where_positive):
        return where_positive(probability.args[0], *map(_build_log_probability, probability.args[1:]))
    if isinstance(probability, gamma_q):
        return log_gamma_tail(probability.args[0], _expand_log(probability.args[1]), 1)
    if isinstance(probability, inc_beta):
        a, b, x = probability.args
        return log_inc_beta(a, b, _expand_log(x) - _expand_log(factor_if_cheap(1 - x)))
    if isinstance(probability, student_t_cdf):
        df, x = probability.args
        return log_inc_beta(df / 2, df / 2, 2 * sp.asinh(x / sp.sqrt(df)))
    if isinstance(-probability, expm1):
        return _build_log_complement(sp.exp((-probability).args[0]))
    if probability.is_Mul and not probability.could_extract_minus_sign() and probability.has(gamma_q, inc_beta, Phi):
        return sp.Add(*map(_build_log_probability, probability.args))
    if probability.is_Add and len(probability.args) == 2:
        first, second = sorted(probability.args, key=lambda term: term.could_extract_minus_sign())
        if first == 1 and second.could_extract_minus_sign():
            return _build_log_complement(-second)
        if isinstance(first, _SYMMETRIC_CDFS) and isinstance(second * second.as_coeff_Mul()[0], sp.exp):
            combine = log1m_exp if second.could_extract_minus_sign() else log1p_exp
            return _build_log_probability(first) + combine(expand_log_abs(second) - _build_log_probability(first))
    return _expand_log(probability)


def _expand_log(value: sp.Expr) -> sp.Expr:
    return expand_log_abs(value, is_positive=True)


def _build_log_complement(probability: sp.Expr) -> sp.Expr:
    """Return log(1 - probability) in a numerically stable form."""
    if isinstance(probability, where_positive):
        return where_positive(probability.args[0], *map(_build_log_complement, probability.args[1:]))
    if isinstance(probability, gamma_q):
        return log_gamma_tail(probability.args[0], _expand_log(probability.args[1]), -1)
    if isinstance(probability, inc_beta):
        a, b, logit = _build_log_probability(probability).args
        return log_inc_beta(b, a, -logit)
    if isinstance(-probability, expm1):
        return (-probability).args[0]
    for term in sp.Add.make_args(probability):
        if isinstance(term, _SYMMETRIC_CDFS):
            return _build_log_probability(term.func(*term.args[:-1], -term.args[-1]) + term - probability)
    if probability.is_Number or probability.is_Symbol:
        return _expand_log(1 - probability) if probability != 1 else -sp.oo
    if probability.is_Add and 1 in probability.args:
        return _build_log_probability(1 - probability)
    log_probability = _build_log_probability(probability)
    if (-log_probability).is_positive and log_probability.has(sp.exp) and not log_probability.is_Add:
        return log_inv_cloglog(_expand_log(-log_probability))
    return log1m_exp(log_probability)
