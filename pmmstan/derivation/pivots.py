"""Expectations in closed form, by writing the observation in terms of a pivot: a normal, gamma or beta variable."""

from dataclasses import dataclass

import sympy as sp

from pmmstan.families.family import PIVOT, PIVOT_COMPLEMENT, Family
from pmmstan.symbolic.algebra import depends_on, factor_if_cheap, separate_terms, stabilize_expression
from pmmstan.symbolic.functions import inv_logit, log1p, log1p_exp

NORMAL_PIVOT = sp.Symbol("u", real=True)
_PIVOT_SYMBOLS = (PIVOT, PIVOT_COMPLEMENT, NORMAL_PIVOT)


@dataclass(frozen=True)
class PivotForm:
    """y equals each of `values` with equal probability, where the pivot follows `distribution` with `shapes`."""

    distribution: str
    shapes: tuple[sp.Expr, ...]
    values: tuple[sp.Expr, ...]

    def derive_expectation(self, expr: sp.Expr, y: sp.Symbol) -> sp.Expr | None:
        """Return E[expr], or None if one of its terms has no closed-form moment."""
        branches = (_rewrite_in_powers(expr.xreplace({y: value})) for value in self.values)
        total = sp.S.Zero
        for atom, coefficient in separate_terms(sp.Add(*branches), _PIVOT_SYMBOLS).items():
            moment = self._derive_moment(atom)
            if moment is None:
                return None
            total += factor_if_cheap(coefficient) * moment
        return total / len(self.values)

    def _derive_moment(self, atom: sp.Expr) -> sp.Expr | None:
        """Return E[atom] as a derivative of the moment generating function or Mellin transform, or None."""
        powers = dict.fromkeys([*_PIVOT_SYMBOLS, sp.log(PIVOT), sp.log(PIVOT_COMPLEMENT)], sp.S.Zero)
        exponent = sp.S.Zero
        for factor in sp.Mul.make_args(atom) if atom != 1 else ():
            base, power = factor.as_base_exp()
            if (
                base == sp.E
                and self.distribution == "normal"
                and not depends_on(power.diff(NORMAL_PIVOT), _PIVOT_SYMBOLS)
            ):
                exponent += power
            elif base in powers and not depends_on(power, _PIVOT_SYMBOLS):
                powers[base] += power
            else:
                return None
        a, b = sp.Dummy("a", positive=True), sp.Dummy("b", positive=True)
        orders = (powers[NORMAL_PIVOT] + powers[sp.log(PIVOT)], powers[sp.log(PIVOT_COMPLEMENT)])
        if not all(order.is_Integer and order >= 0 for order in orders):
            return None
        if self.distribution == "normal":
            log_transform, arguments = a**2 / 2, {a: exponent.diff(NORMAL_PIVOT)}
            transform = sp.exp(exponent.subs(NORMAL_PIVOT, 0) + arguments[a] ** 2 / 2)
        else:
            shifts = (powers[PIVOT], powers[PIVOT_COMPLEMENT])[: len(self.shapes)]
            arguments = {key: sp.expand(s + d) for key, s, d in zip((a, b), self.shapes, shifts, strict=False)}
            log_transform = sp.loggamma(a)
            transform = sp.gamma(arguments[a]) / sp.gamma(self.shapes[0])
            if self.distribution == "beta":
                log_transform += sp.loggamma(b) - sp.loggamma(a + b)
                transform *= sp.gamma(arguments[b]) / sp.gamma(self.shapes[1])
                transform *= sp.gamma(sum(self.shapes)) / sp.gamma(arguments[a] + arguments[b])
            transform = _reduce_gamma_arguments(transform)
        polynomial = sp.S.One
        for variable in [a] * int(orders[0]) + [b] * int(orders[1]):
            polynomial = polynomial.diff(variable) + polynomial * log_transform.diff(variable)
        moment = transform * _reduce_gamma_arguments(polynomial.xreplace(arguments))
        return None if moment.has(sp.zoo, sp.nan, sp.oo) else moment


def _reduce_gamma_arguments(expr: sp.Expr) -> sp.Expr:
    """Apply the recurrences of the gamma and polygamma functions, so that like terms cancel."""

    def reduce_call(call: sp.Expr) -> sp.Expr:
        *order, argument = call.args
        number, rest = argument.as_coeff_Add()
        # Do not reduce Gamma(1 + x): unlike Gamma(x), it is finite at x = 0.
        step_count = int(sp.ceiling(number)) - 1 if number > 0 else int(sp.floor(number))
        if rest == 0 or (number > 0 and step_count == 0):
            return call
        if number.is_Integer and rest.is_positive and not rest.is_Pow:
            step_count = int(number)
        start = argument - step_count
        if not order:
            return sp.gamma(start) * sp.rf(start, step_count)
        offsets = range(step_count) if step_count > 0 else range(step_count, 0)
        correction = sum(1 / (start + k) ** (order[0] + 1) for k in offsets) * sp.sign(step_count)
        return sp.polygamma(*order, start) + (-1) ** order[0] * sp.factorial(*order) * correction

    expr = expr.replace(lambda part: isinstance(part, sp.gamma | sp.polygamma), reduce_call)
    decremented = {call: call.args[0] - 1 for call in expr.atoms(sp.gamma)}
    arguments = {call.args[0] for call in decremented}
    return expr.xreplace({call: x * sp.gamma(x) for call, x in decremented.items() if x in arguments})


def _rewrite_in_powers(expr: sp.Expr) -> sp.Expr:
    """Rewrite `expr` in powers and logs of the pivot, where it has that form."""

    def factor_argument(argument: sp.Expr) -> sp.Expr:
        reduced = factor_if_cheap(argument.xreplace({PIVOT_COMPLEMENT: 1 - PIVOT}))
        return reduced.xreplace({PIVOT - 1: -PIVOT_COMPLEMENT, 1 - PIVOT: PIVOT_COMPLEMENT})

    def rewrite_exponential(argument: sp.Expr) -> sp.Expr:
        terms = separate_terms(argument, _PIVOT_SYMBOLS).items()
        return sp.Mul(
            *(
                atom.args[0] ** factor_if_cheap(coefficient)
                if isinstance(atom, sp.log)
                else sp.exp(factor_if_cheap(coefficient) * atom)
                for atom, coefficient in terms
            )
        )

    def rewrite(part: sp.Expr) -> sp.Expr:
        if not depends_on(part, _PIVOT_SYMBOLS) or part.is_Symbol:
            return part
        first, *others = map(rewrite, part.args)
        if isinstance(part, sp.exp):
            return rewrite_exponential(first)
        if isinstance(part, inv_logit):
            return factor_argument(1 / (1 + rewrite_exponential(-first)))
        if isinstance(part, sp.log | log1p | log1p_exp):
            log_argument = (
                first if part.func == sp.log else 1 + (first if part.func == log1p else rewrite_exponential(first))
            )
            return stabilize_expression(sp.log(factor_argument(log_argument)))
        if part.is_Pow and not (others[0].is_Integer and others[0] > 0):
            return sp.Mul(*(factor ** others[0] for factor in sp.Mul.make_args(factor_argument(first))))
        return part.func(first, *others)

    return sp.powsimp(rewrite(expr), combine="exp")


def detect_pivot_form(family: Family) -> PivotForm | None:
    """Return the declared pivot of `family`, one inferred from how its density depends on y, or None."""
    if pivot := family.metadata.pivot:
        names = {"u": NORMAL_PIVOT if pivot.distribution == "normal" else PIVOT, "ubar": PIVOT_COMPLEMENT}
        shapes, values = (
            [family.parse_expression(text, **names) for text in texts] for texts in (pivot.shapes, pivot.values)
        )
        return PivotForm(pivot.distribution, tuple(shapes), tuple(values))
    if family.discrete or len(family.response_symbols) > 1:
        return None
    y, (lower, upper) = family.response_symbols[0], family.support_bounds
    terms: dict[sp.Expr, sp.Expr] = {}
    for atom, coefficient in separate_terms(family.log_density_expression, [y]).items():
        constant_factor, dependent_factor = sp.expand_power_base(atom).as_independent(y, as_Add=False)
        dependent_factor = sp.log(1 - y) if dependent_factor == log1p(-y) else dependent_factor
        terms[dependent_factor] = terms.get(dependent_factor, 0) + coefficient * constant_factor
    terms.pop(sp.S.One, None)
    for statistic, support, inverse in ((y, (-sp.oo, sp.oo), sp.Id), (sp.log(y), (0, sp.oo), sp.exp)):
        if (lower, upper) == support and set(terms) - {statistic} == {statistic**2}:
            variance = -1 / (2 * terms[statistic**2])
            linear = terms.get(statistic, sp.S.Zero) + int(inverse == sp.exp)
            mean = sp.Add(*(term * variance for term in sp.Add.make_args(linear)))
            return PivotForm("normal", (), (inverse(mean + sp.sqrt(variance) * NORMAL_PIVOT),))
    power = factor_if_cheap(terms.pop(sp.log(y), sp.S.Zero) + 1)
    if (lower, upper) == (0, 1) and set(terms) <= {sp.log(1 - y)}:
        return PivotForm("beta", (power, terms.get(sp.log(1 - y), sp.S.Zero) + 1), (PIVOT,))
    if lower.is_positive and upper == sp.oo and not terms:
        return PivotForm("beta", (-power, sp.S.One), (lower / PIVOT,))
    if len(terms) != 1 or lower != 0:
        return None
    ((atom, coefficient),) = terms.items()
    if isinstance(atom, sp.log | log1p):
        return _detect_generalised_beta(atom.args[0] + int(atom.func == log1p), coefficient, power, y, upper)
    base, exponent = atom.as_base_exp()
    if upper == sp.oo and base == y and not depends_on(exponent, [y]):
        scale = _expand_power(-coefficient, -1 / exponent)
        return PivotForm("gamma", (factor_if_cheap(power / exponent),), (scale * PIVOT ** (1 / exponent),))
    return None


def _expand_power(positive_base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    return sp.powdenest(sp.expand_power_base(positive_base**exponent, force=True), force=True)


def _detect_generalised_beta(
    binomial: sp.Expr, exponent: sp.Expr, power: sp.Expr, y: sp.Symbol, upper: sp.Expr
) -> PivotForm | None:
    """Return the pivot for the density y**(power - 1) * (a + b*y**k)**exponent, such as Lomax, Burr or Kumaraswamy."""
    constant, rest = binomial.as_independent(y, as_Add=True)
    factor, monomial = sp.expand_power_base(rest).as_independent(y, as_Add=False)
    (base, k), ratio = monomial.as_base_exp(), factor / constant
    if base != y or depends_on(k, [y]) or constant == 0 or not (k.is_positive or k.is_negative):
        return None
    first_shape = factor_if_cheap(power / k)
    if upper == 1 and ratio == -1 and k.is_positive:
        return PivotForm("beta", (first_shape, exponent + 1), (PIVOT ** (1 / k),))
    if upper == sp.oo and ratio.is_positive:
        value = _expand_power(ratio, -1 / k) * PIVOT ** (1 / k) * PIVOT_COMPLEMENT ** (-1 / k)
        return PivotForm("beta", (first_shape, factor_if_cheap(-exponent - first_shape)), (value,))
    return None
