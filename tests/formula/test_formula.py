import pickle

import numpy as np
import pytest

from pmmstan.data.design import build_design
from pmmstan.errors import ModelError, PmmError
from pmmstan.formula.parser import Formula, parse_formula


def test_formula_is_parsed_into_components():
    text = "s + I(n - s) ~ a*scale(x) + log(Solar.R) + `dose (mg)` + offset(log(t))"
    formula = parse_formula(text)
    assert formula == Formula(
        text=text,
        response=("s", "I(n - s)"),
        has_intercept=True,
        terms=("a", "scale(x)", "log(Solar.R)", "dose (mg)", "a:scale(x)"),
        offsets=("log(t)",),
        variables=("a", "x", "Solar.R", "dose (mg)", "t"),
        single_term_expression=None,
        untrusted_calls=(),
    )
    assert {formula} == {pickle.loads(pickle.dumps(formula))}


@pytest.mark.parametrize(
    ("rhs", "expression"),
    [
        ("0 + x", "x"),
        ("x - 1", "x"),
        ("-1 + x:z", "x*z"),
        ("0 + np.log(x)", "log(x)"),
        ("0 + I(x**2)", "x**2"),
        ("0 + {x**2}", "x**2"),
        ("0 + I(x + 1):z", "(x + 1)*z"),
        ("0 + I(np.exp(-x) / 2)", "exp(-x)/2"),
        ("x", None),
        ("0 + x + z", None),
        ("0 + x + offset(z)", None),
        ("0 + .", None),
    ],
)
def test_single_term_expression(rhs, expression):
    assert parse_formula(f"y ~ {rhs}").single_term_expression == expression


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "exactly one '~'"),
        ("y + x", "exactly one '~'"),
        ("y ~ x ~ z", "exactly one '~'"),
        ("y ~", "nothing after"),
        ("~ x", "one response"),
        ("a + b + c ~ x", "one response"),
        ("n - s ~ x", "one response"),
        ("s / n ~ x", "one response"),
        ("cbind(s, f) ~ x", "successes \\+ failures"),
        ("y ~ x +", "cannot be read"),
        ("y ~ x z", "cannot be read"),
        ("y ~ log(x", "cannot be read"),
        ("y ~ log(x +)", "cannot be read"),
        ("y ~ (])", "cannot be read"),
        ("y ~ `x", "cannot be read"),
        ("y ~ ``", "empty backticks"),
        ("y ~ x + (1 | g)", "random effects"),
        ("y ~ 0", "no coefficient"),
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ x:offset(t)", "offset in an interaction"),
        ("y ~ x - offset(t)", "subtracts an offset"),
        ("y ~ offset(a, b)", "one argument"),
        ("y ~ (a + b + c)**99", "too many terms"),
        ("y ~ " + "*".join(f"x{i}" for i in range(30)), "too many terms"),
        (None, "Pass a string"),
    ],
)
def test_invalid_formula_is_rejected(text, message):
    with pytest.raises(ModelError, match=message):
        parse_formula(text)


@pytest.mark.parametrize(
    "rhs",
    [
        "bs(scale(x), df=4, extrapolation='clip') + cr(x, knots=[1, 2]) + poly(x, 2)",
        "C(g, Treatment('b')) + C(h, contr.sum) + C(k, contrasts=Helmert, levels=['a', 'b'])",
        "I((x > 1) & ~(g == 'a')) + np.sin(2 * np.pi * t) + sqrt(abs(x))",
        "Q('a b') + log(`it's`) + `print('a column')`",
    ],
)
def test_listed_transforms_are_trusted(rhs):
    assert parse_formula(f"y ~ {rhs}").untrusted_calls == ()


@pytest.mark.parametrize(
    "code",
    [
        "x.mean()",
        "x.__class__",
        "day.dt.month",
        "x[0]",
        "(lambda: x)()",
        "[v for v in x]",
        "f'{x}'",
        "(v := x)",
        "eval('x')",
        "np.load('x.npy')",
        "np.linalg",
        "np.log(x, out=z)",
        "scale(x, _state=z)",
        "scale(**x)",
        "Q('a' + 'b')",
        "x << 9",
    ],
)
@pytest.mark.parametrize("text", ["y ~ scale({})", "I({}) ~ x", "y ~ offset({})", "y ~ C(g, {})"])
def test_unlisted_code_is_untrusted_in_any_position(text, code):
    assert len(parse_formula(text.format(code)).untrusted_calls) == 1


@pytest.mark.parametrize("text", ["I({}) ~ x", "y ~ scale({})", "scale({}) ~ ."])
def test_parsing_runs_no_code(text, tmp_path):
    marker = tmp_path / "marker"
    assert parse_formula(text.format(f"open({str(marker)!r}, 'w').close()")).untrusted_calls
    assert not marker.exists()


def test_string_literal_in_trusted_formula_is_preserved():
    level = 'say "a" \\ `b`'
    formula = parse_formula(f"y ~ center(g == {level!r})")
    design = build_design(formula, {"y": [1, 2], "g": [level, "c"]}, response="numeric")
    assert formula.untrusted_calls == ()
    assert design.X[:, 1].tolist() == [0.5, -0.5]


@pytest.mark.parametrize(
    "rhs",
    [
        "I(x * 9**9**9**9)",
        "I(g * 9999999999)",
        "I([1] * 9999999999)",
        "poly(x, 999999999)",
        "bs(x, df=999999)",
    ],
)
def test_trusted_formula_cannot_exceed_resource_limits(rhs):
    data = {"y": np.arange(3), "x": np.arange(3), "g": list("abc")}
    with pytest.raises(PmmError):
        build_design(parse_formula(f"y ~ {rhs}"), data, response="numeric")
