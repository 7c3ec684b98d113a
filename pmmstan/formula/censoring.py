"""Parsing of a formula's left-hand side that declares how the response is censored or truncated."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field

from pmmstan.errors import ModelError
from pmmstan.formula.expression import Expression, build_column_expression, parse_python_expression
from pmmstan.formula.quoting import Quoting
from pmmstan.formula.syntax import get_column_token, get_function_name

# For each function: its parameter names in order, the number that are required, and usage examples.
_SIGNATURES = {
    "Surv": (
        ("time", "event", "limit"),
        2,
        "Surv(time, died), Surv(entry, exit, died) or Surv(time, died, limit=stop)",
    ),
    "censored": (("y", "left", "right", "limit"), 1, "censored(y), censored(y, left=flag) or censored(y, right=flag)"),
    "interval": (("low", "high"), 2, "interval(low, high)"),
    "truncated": (("response", "lower", "upper"), 1, "truncated(y, lower=entry) or truncated(y, upper=100)"),
}


@dataclass(frozen=True)
class TruncationPrior:
    """The exponents of the prior's truncation factors. The field names are keys of the saved format."""

    power: int | None = None  # of the information factor; None derives it from the number of predictors
    anchor_power: float = 0.03  # of an intercept's or a constant's sech prior: an exponential tail with little bias
    is_calibrated: bool = True  # whether the sech exponents are increased where the exact factor decays faster


@dataclass(frozen=True)
class CensoringSpec:
    """A parsed censored or truncated response. `arguments` is keyed by parameter name, with "y" for Surv's time."""

    text: str
    function_name: str | None  # "Surv", "censored" or "interval"; None if the response is only truncated
    arguments: Mapping[str, Expression] = field(compare=False)

    @property
    def response(self) -> Expression:
        return self.arguments.get("y") or self.arguments["low"]

    @property
    def response_name(self) -> str:
        """The name of the uncensored response."""
        if self.function_name != "interval":
            return self.response.label
        return f"interval({self.response.label}, {self.arguments['high'].label})"

    @property
    def is_read_from_text(self) -> bool:
        """Whether censoring is read from text such as "<0.5" instead of from an indicator column."""
        return self.function_name == "censored" and not {"left", "right"} & self.arguments.keys()

    @property
    def truncation_kinds(self) -> tuple[str, ...]:
        """The possible kinds of truncation interval: "above" a bound, "below" one, or "between" two."""
        return _list_interval_kinds("lower" in self.arguments, "upper" in self.arguments)

    @property
    def censoring_kinds(self) -> tuple[str, ...]:
        """The possible kinds of censoring interval, after intersection with the truncation interval."""
        allows_both_sides = self.is_read_from_text or self.function_name == "interval"
        has_right_censoring, has_left_censoring = (
            allows_both_sides or bool(names & self.arguments.keys()) for names in ({"event", "right"}, {"left"})
        )
        has_interval_censoring = (
            self.function_name == "interval"
            or (has_right_censoring and "upper" in self.arguments)
            or (has_left_censoring and "lower" in self.arguments)
        )
        declared_kinds = (
            ("above",) * has_right_censoring + ("below",) * has_left_censoring + ("between",) * has_interval_censoring
        )
        return tuple(dict.fromkeys(declared_kinds + self.truncation_kinds * bool(declared_kinds)))


def _list_interval_kinds(has_lower_bound: bool, has_upper_bound: bool) -> tuple[str, ...]:
    return (
        ("above",) * has_lower_bound
        + ("below",) * has_upper_bound
        + ("between",) * (has_lower_bound and has_upper_bound)
    )


def parse_censoring(source: str, quoting: Quoting) -> CensoringSpec | None:
    """Parse `source`, or return None if it is neither censored nor truncated.

    The caller prefixes the message of a `ModelError` with the formula.
    """
    node = ast.parse(source.strip(), mode="eval").body
    if get_function_name(node) not in _SIGNATURES:
        return None
    text, truncation_arguments = quoting.restore_names(ast.unparse(node)), {}
    if get_function_name(node) == "truncated":
        truncation_arguments = _bind_arguments(node)
        node = truncation_arguments.pop("response")
        if not truncation_arguments or get_function_name(node) == "truncated":
            raise ModelError(f"needs truncated once, with a bound. Write it like {_SIGNATURES['truncated'][2]}.")
    function_name = get_function_name(node) if get_function_name(node) in _SIGNATURES else None
    censoring_arguments = _bind_arguments(node) if function_name else {"y": node}
    if censoring_arguments.keys() & truncation_arguments.keys():
        raise ModelError("gives the time of entry twice. Write truncated(Surv(exit, died), lower=entry).")
    return CensoringSpec(
        text,
        function_name,
        {
            name: _build_expression(argument, quoting)
            for name, argument in (censoring_arguments | truncation_arguments).items()
        },
    )


def _bind_arguments(call: ast.expr) -> dict[str, ast.expr]:
    """Return the arguments of `call` by parameter name."""
    assert isinstance(call, ast.Call)
    names, required_count, usage = _SIGNATURES[str(get_function_name(call))]
    if (
        get_function_name(call) == "Surv"
        and len(call.args) + any(keyword.arg == "event" for keyword in call.keywords) == 3
    ):
        names = ("lower", *names)  # as in R
    arguments = dict(zip(names, call.args, strict=False)) | {
        str(keyword.arg): keyword.value for keyword in call.keywords
    }
    if len(arguments) != len(call.args) + len(call.keywords) or not set(
        names[:required_count]
    ) <= arguments.keys() <= set(names):
        type_advice = ", and for other kinds of censoring use censored(y, left=flag) or interval(low, high)"
        raise ModelError(
            f"calls {get_function_name(call)} with arguments that it does not take. "
            f"Write it like {usage}{type_advice * ('type' in arguments)}."
        )
    return {"y" if name == "time" else name: argument for name, argument in arguments.items()}


def _build_expression(node: ast.expr, quoting: Quoting) -> Expression:
    if (token := get_column_token(node)) is not None:
        return build_column_expression(quoting.get_column_name(token))
    return parse_python_expression(ast.unparse(node), quoting, is_legacy=False)
