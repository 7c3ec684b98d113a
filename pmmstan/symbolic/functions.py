"""Numerically stable functions that SymPy lacks. Each is named as Stan names it."""

import sympy as sp


class _RealFunction(sp.Function):
    """A real-valued function. The class name selects its NumPy and Stan implementations."""

    def _eval_is_real(self) -> bool:
        return True


class log1p_exp(_RealFunction):
    """log(1 + exp(x))."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return inv_logit(self.args[0])


class log1m_exp(_RealFunction):
    """log(1 - exp(x))."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return -sp.exp(self.args[0] - self)


class log_inv_cloglog(_RealFunction):
    """log(1 - exp(-exp(x)))."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.exp(self.args[0] - sp.exp(self.args[0]) - self)


class inv_logit(_RealFunction):
    """1 / (1 + exp(-x))."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self * inv_logit(-self.args[0])

    def _eval_is_positive(self) -> bool:
        return True


class log1p(_RealFunction):
    """log(1 + x)."""

    @classmethod
    def eval(cls, x: sp.Expr) -> sp.Expr | None:
        if isinstance(x, sp.exp):
            return log1p_exp(x.args[0])
        return sp.S.Zero if x.is_zero else None

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return 1 / (1 + self.args[0])


class expm1(_RealFunction):
    """exp(x) - 1."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.exp(self.args[0])


class Phi(_RealFunction):
    """The standard normal CDF."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.exp(-(self.args[0] ** 2) / 2) / sp.sqrt(2 * sp.pi)

    def _eval_is_positive(self) -> bool:
        return True


class log_Phi(_RealFunction):
    """The log of the standard normal CDF."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.exp(-(self.args[0] ** 2) / 2 - self) / sp.sqrt(2 * sp.pi)


class inv_Phi(_RealFunction):
    """The standard normal quantile function."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.sqrt(2 * sp.pi) * sp.exp(self**2 / 2)


class _Differenced(_RealFunction):
    """A function with derivatives that have no closed form. The NumPy evaluator uses finite differences for those."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return slope_of(self, argindex)


class slope_of(_RealFunction):
    """slope_of(f(a, b, ...), j, k, ...) is the derivative of f in its arguments j, k and so on, counted from 1."""

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        call, *argument_indices = self.args
        dummies = [sp.Dummy(real=True) for _ in call.args]

        def differentiate_argument(k: int) -> sp.Expr:
            if isinstance(derivative := call.func(*dummies).fdiff(k), slope_of):
                return slope_of(call, *sorted([*argument_indices, k]))
            return derivative.diff(*(dummies[j - 1] for j in argument_indices)).xreplace(
                dict(zip(dummies, call.args, strict=True))
            )

        inner_derivatives = (argument.diff(symbol) for argument in call.args)
        return sp.Add(
            *(inner * differentiate_argument(k) for k, inner in enumerate(inner_derivatives, 1) if inner != 0)
        )


class gamma_q(_Differenced):
    """The upper regularised incomplete gamma function."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        shape, x = self.args
        return super().fdiff(1) if argindex == 1 else -sp.exp((shape - 1) * sp.log(x) - x - sp.loggamma(shape))


class log_gamma_tail(_Differenced):
    """log_gamma_tail(shape, log x, side) is log P(X < x) for side -1 and log P(X > x) for 1, with X standard gamma."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        shape, u, side = self.args
        return (
            -side * sp.exp(shape * u - sp.exp(u) - sp.loggamma(shape) - self)
            if argindex == 2
            else super().fdiff(argindex)
        )


class log_inc_beta(_Differenced):
    """log_inc_beta(a, b, logit x) is the log of `inc_beta(a, b, x)`."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        a, b, u = self.args
        return (
            sp.exp(-a * log1p_exp(-u) - b * log1p_exp(u) - lbeta(a, b) - self)
            if argindex == 3
            else super().fdiff(argindex)
        )


class inv_gamma_q(_Differenced):
    """The inverse of `gamma_q` in its second argument."""


class inc_beta(_Differenced):
    """The regularised incomplete beta function of (a, b, x)."""


class inv_inc_beta(_Differenced):
    """The inverse of `inc_beta` in x."""


class student_t_cdf(_Differenced):
    """student_t_cdf(df, x) is the CDF of the standard Student t distribution."""


class inv_student_t_cdf(_Differenced):
    """The inverse of `student_t_cdf` in x."""


class lbeta(_RealFunction):
    """The log of the beta function, which keeps its precision when one argument is huge."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.polygamma(0, self.args[argindex - 1]) - sp.polygamma(0, sp.Add(*self.args))


class fmin(_RealFunction):
    """The smaller of two values, without the slow symbolic comparisons of SymPy's `Min`."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return where_positive(self.args[2 - argindex] - self.args[argindex - 1], 1, 0)


class fmax(_RealFunction):
    """The larger of two values."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return where_positive(self.args[argindex - 1] - self.args[2 - argindex], 1, 0)


class where_positive(_RealFunction):
    """where_positive(test, a, b) is a where test > 0, and b elsewhere."""

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        test, value, otherwise = self.args
        return where_positive(test, value.diff(symbol), otherwise.diff(symbol))
