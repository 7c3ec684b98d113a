import re

import numpy as np
import pandas as pd
import pytest

from pmmstan.data.design import build_design
from pmmstan.data.observations import build_observations
from pmmstan.errors import DataError, ModelError
from pmmstan.formula.parser import parse_formula

X = np.random.default_rng(0).uniform(1, 2, (2, 30))
DATA = pd.DataFrame({"y": 1, "k": 2, "n": 5, "x": X[0], "z": X[1], "g": list("abc") * 10, "a^2": X[0] ** 3})


def build_test_design(text, data=DATA):
    return build_design(parse_formula(text), data, response="binomial")


@pytest.mark.parametrize(
    ("text", "corrected"),
    [
        ("y ~ z + I(x^2)", "y ~ z + I(x**2)"),
        ("y ~ {x ^ 0.5} + log(z^(1/3) + `a^2`)", "y ~ {x ** 0.5} + log(z**(1/3) + `a^2`)"),
        ("y ~ x + x^2", "y ~ x + I(x**2)"),
        ("y ~ x + factor(g)", "y ~ x + C(g)"),
        ("y ~ relevel(as.factor(g), ref = 'b')", "y ~ C(g, Treatment('b'))"),
        ("y ~ ns(x, 3) + g", "y ~ cr(x, df=3, constraints='center') + g"),
        ("y ~ ns(ln(x), df=3)", "y ~ cr(log(x), df=3, constraints='center')"),
        ("y ~ ifelse(g == 'a,^2', 1, x)", "y ~ where(g == 'a,^2', 1, x)"),
        ("k | trials(n) ~ x", "k + I(n - k) ~ x"),
        ("cbind(k, n - k) ~ factor(g) + I(x^2)", "k + I(n - k) ~ C(g) + I(x**2)"),
        ("y | weights(n) ~ x", "y ~ x"),
        ("y ~ x | z", "y ~ x + z"),
        ("y ~ x + (1 | g)", "y ~ x + C(g)"),
        ("y ~ (1 + x | g)", "y ~ (x)*C(g)"),
    ],
)
def test_error_message_contains_corrected_formula(text, corrected):
    with pytest.raises(ModelError, match=re.escape(f"Write {corrected!r}.")) as exc_info:
        parse_formula(text)
    assert ("random effects" in str(exc_info.value)) == ("| g)" in text)
    build_test_design(corrected)


@pytest.mark.parametrize("rhs", ["(x + z + g)^2", "I((x > 1.5) ^ (z > 1.5))", "I((x > 1.5) | (g == 'ns(x)'))", "`a^2`"])
def test_valid_formula_resembling_a_syntax_error_is_accepted(rhs):
    assert build_test_design(f"y ~ {rhs}").X.shape[1] > 1


def test_caret_between_columns_suggests_power_operator():
    with pytest.raises(DataError, match=re.escape("as in I(x**z)")):
        build_test_design("y ~ I(x^z)")


@pytest.mark.parametrize("lhs", ["y | cens(c)", "y | trunc(lb=0)", "y | weights(n) + cens(c)"])
def test_brms_censoring_syntax_suggests_censored_function(lhs):
    with pytest.raises(ModelError, match=r"censored\(y, right=flag\)"):
        parse_formula(f"{lhs} ~ x")


@pytest.mark.parametrize(
    ("text", "keywords", "corrected"),
    [
        ("y ~ x", {"exposure": "n", "chains": 2}, "'y ~ x + offset(log(n))'."),
        ("y ~ x", {"offset": "log(n)"}, "'y ~ x + offset(log(n))'."),
        ("y ~ x", {"offset": "log years"}, "'y ~ x + offset(`log years`)'."),
        ("y ~ x", {"offset": np.log(DATA["n"])}, "'y ~ x + offset(offset)', and pass data.assign(offset=...)"),
        (None, {"offset": "z", "exposure": "n"}, "'y ~ 1 + offset(z) + offset(log(n))'."),
    ],
)
def test_offset_keywords_are_rejected_with_corrected_formula(text, keywords, corrected):
    from pmmstan.formula.keywords import reject_offset_keywords

    formula = text and parse_formula(text)
    reject_offset_keywords(formula, {"chains": 2})
    with pytest.raises(ModelError, match=re.escape(f"Write {corrected}")):
        reject_offset_keywords(formula, keywords)


@pytest.mark.parametrize("similar_name", ["Dose_mg", " dose_mg ", "Dose mg", "\ufeffdose_mg"])
def test_similar_column_name_is_suggested(similar_name):
    with pytest.raises(DataError, match=re.escape(f"Did you mean {similar_name!r}?")):
        build_test_design("y ~ dose_mg", {"y": [1], similar_name: [1]})


@pytest.mark.parametrize("separator", [";", "\t", "|", ","])
def test_unsplit_header_suggests_separator(separator):
    data, expected_message = {separator.join("abc"): [separator.join("123")]}, re.escape(f"sep={separator!r}")
    with pytest.raises(DataError, match=expected_message):
        build_test_design("a ~ b", data)
    with pytest.raises(DataError, match=expected_message):
        build_observations(data, response=None)
