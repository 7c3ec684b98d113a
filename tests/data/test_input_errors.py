"""Mistyped or rounded responses, families and expressions."""

import re
import time

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from programs import POSITIVE, REAL, logistic, poisson
from scipy import special

import pmmstan as pmm
from pmmstan.likelihood.binding import bind_model
from pmmstan.symbolic.parser import parse

COUNTS = pd.DataFrame({"k": [1, 10, 0, 250, 333, 7], "n": [3, 70, 9, 301, 777, 7], "x": range(6)})
PROPORTIONS = COUNTS["k"] / COUNTS["n"]


def bind_data(model, data, **weights):
    return bind_model(model.spec, data, **weights).data


@pytest.mark.parametrize(
    "rounded",
    [
        PROPORTIONS.astype("float32"),
        PROPORTIONS.round(3),
        PROPORTIONS.round(3).astype("float32"),
        PROPORTIONS.map("{:.4g}".format).map(float),
    ],
    ids=["float32", "3 decimals", "both", "4 digits"],
)
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_counts_are_recovered_from_rounded_averages(rounded, family):
    design = bind_data(pmm.Model("p ~ x", family=family), COUNTS.assign(p=rounded), var_weights="n")
    assert_array_equal(design.y, PROPORTIONS)


@pytest.mark.parametrize(("p", "n"), [(0.333, 4001), (0.5, 3), (0.35, 7), (1.5, 2)], ids=str)
def test_proportions_without_unique_count_are_rejected(p, n):
    data = pd.DataFrame({"p": [0.25, p], "n": [4, n], "x": [0, 1]})
    with pytest.raises(pmm.DataError, match=r"binomial.*in row 1.*I\(n - .*'p ~ x'.*var_weights='n'"):
        bind_data(pmm.Model("p ~ x", family="binomial"), data, var_weights="n")


def test_binomial_counts_without_trials_suggest_formula():
    with pytest.raises(pmm.DataError, match=re.escape("Model('k + I(trials - k) ~ x', family='binomial')")):
        bind_data(pmm.Model("k ~ x", family="binomial"), COUNTS)


def test_fixed_trials_apply_to_every_new_row():
    design = bind_data(pmm.Model("k ~ x", family=pmm.families.Binomial(trials=400)), COUNTS)
    assert design.build_rows(COUNTS).trials.tolist() == [400] * 6


@pytest.mark.parametrize(
    ("formula", "family", "call"),
    [
        ("y ~ x + g", "logistic", "Model('y ~ x + g', family='bernoulli')"),
        ("y ~ x", "probit", "Model('y ~ x', family='bernoulli', link='probit')"),
        ("s + f ~ x", "logit", "Model('s + f ~ x', family='binomial')"),
        ("y ~ 1", "logistic", "Model('y ~ 1', family='bernoulli')"),
        (None, "logistic", "Model(family='bernoulli')"),
    ],
)
def test_link_passed_as_family_suggests_correct_call(formula, family, call):
    with pytest.raises(pmm.PmmError, match=re.escape(call)):
        bind_data(pmm.Model(formula, family=family), {"y": [0, 1, 1, 0, 1], "x": [1, 2, 3, 5, 4], "g": list("aabbb")})


@pytest.mark.parametrize("family", ["gamma", "lognormal", "inverse_gaussian"])
def test_zero_in_positive_response_suggests_alternatives(family):
    call = re.escape("data[data['k'] > 0]") + ".*" + re.escape("Model('I(k > 0) ~ x', family='bernoulli')")
    with pytest.raises(pmm.DataError, match=f"above 0, but 'k' is 0 in row 2.*{call}"):
        bind_data(pmm.Model("k ~ x", family=family), COUNTS)


@pytest.mark.parametrize(
    ("target", "corrected"),
    [
        ("exp(sex[T.M])", "exp(`sex[T.M]`)"),
        ("x + x:sex[T.M] - `sex[T.M]`", "x + `x:sex[T.M]` - `sex[T.M]`"),
        ("2*C(sex, Treatment('M'))[T.F]", "2*`C(sex, Treatment('M'))[T.F]`"),
    ],
)
def test_unquoted_coefficient_suggests_backticks(target, corrected):
    with pytest.raises(pmm.ModelError, match=re.escape(repr(corrected))):
        pmm.Model("y ~ x*sex", family="bernoulli", target=target).stan_code  # noqa: B018


@pytest.mark.parametrize(
    "text",
    [
        "(((9*a)**400)**400)**400",
        "(((a/9)**400)**400)**400",
        "((a + 1)**400)**400",
        "(9*a)**400",
        "digamma(1e9)",
        "trigamma(1e9 + 1/2)",
        "polygamma(1e9, 2)",
        "exp(exp(exp(exp(9))))",
        "exp(1e9*log(9))",
        "exp(1)**(a + 1e9*log(9))",
        "cosh(sinh(cosh(99)))",
        "gamma(gamma(gamma(99)))",
        "1e300*1e300",
        "exp(1000)",
    ],
)
def test_overflowing_constants_are_rejected_quickly(text):
    start = time.process_time()
    with pytest.raises(pmm.ModelError, match="floating-point range"):
        pmm.Family(f"-(y - a)**2/2 + {text}", params={"a": POSITIVE}, support=REAL)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gamma(200)/gamma(199)", 199),
        ("digamma(1000)", special.digamma(1000)),
        ("lchoose(1000, 3)", np.log(special.comb(1000, 3))),
        ("lbeta(1e6, 2)", special.betaln(1e6, 2)),
        ("10**400/10**399", 10),
    ],
)
def test_large_intermediate_values_with_finite_result_are_accepted(text, expected):
    assert float(sp.N(parse(text, {}))) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("terms", ["a*b", "a/b", "a*b + x"])
@pytest.mark.parametrize(("model", "family"), [(poisson, sm.families.Poisson), (logistic, sm.families.Binomial)])
def test_a_fit_with_an_empty_cell_agrees_with_statsmodels(terms, model, family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.choice(list("pqr"), 400), "b": rng.choice(list("uv"), 400), "x": rng.random(400)})
    data = data.assign(y=rng.binomial(1, 0.3 + 0.3 * (data["a"] == "q"))).query("a != 'p' or b != 'u'")
    table = model(f"y ~ {terms}").fit(data, seed=1).predict(data[:20])
    # A single factor of the observed cells gives the same model with a full-rank design matrix.
    cells = data.assign(cell=data["a"] + data["b"])
    expected = sm.GLM.from_formula("y ~ cell" + terms[3:], cells, family=family()).fit(tol=1e-12).mu[:20]
    assert_allclose(table["plug_in"], expected, rtol=1e-6)
    assert_allclose(table["mean"], expected, rtol=0.02)


def test_prediction_interval_uses_trials_of_new_row():
    data = {"k": [22, 35, 61, 90, 121], "n": 200, "x": range(5)}
    table = pmm.Model("k + I(n - k) ~ x", family="binomial").fit(data, seed=1).predict({"x": 2, "n": 200})
    assert_allclose(table[["lower", "upper"]].iloc[0], [0.23, 0.37], atol=0.015)
