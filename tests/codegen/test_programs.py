"""Generated programs: stanc accepts them all, the committed ones are current, and Stan computes what NumPy does."""

import functools
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from catalogue import EVERY, build_catalogue
from oracles import assert_same

import pmmstan as pmm
from pmmstan.base.program import ProgramFlags
from pmmstan.codegen.node_code import create_function_registry
from pmmstan.codegen.printer import Scope, get_vector_symbols
from pmmstan.codegen.program import ProgramBlocks
from pmmstan.codegen.source import tokenize_code
from pmmstan.engines.cmdstan.compiler import check_syntax
from pmmstan.engines.selection import ENGINES, Runner
from pmmstan.likelihood.binding import bind_model
from pmmstan.symbolic.nodes import Column, Constant, RowSum
from pmmstan.symbolic.numpy_values import ColumnValues, evaluate_stacked
from pmmstan.symbolic.parser import FUNCTIONS, format_expression, parse

STAN_DIRECTORY = Path(__file__).parents[2] / "stan"
EXAMPLES = runpy.run_path(str(STAN_DIRECTORY / "generate.py"))["MODELS"]
# Predictions for the first three rows of each model under both matching priors, with seed 1.
REFERENCE_OUTPUTS = pd.read_csv(Path(__file__).parents[1] / "reference_outputs.csv", index_col=["model", "prior"])
POSSIBLE_ERRORS = "no solution|improper under the '(flat|mm)' prior"
SLOW_TO_EVALUATE = ["series", "nonlinear", "nonlinear over a law", "typed gompertz", "weibull by ode"]
SLOW, CMDSTAN = pytest.mark.slow, pytest.mark.cmdstan
HEAVY_TAILED_FAMILIES = {
    "lognormal",
    "gamma",
    "inverse_gaussian",
    "weibull",
    "pareto",
    "generalized_pareto",
    "loglogistic",
}
HEAVY_TAILED_FAMILIES |= {
    "gev",
    "negative_binomial",
    "zero_inflated_negative_binomial",
    "hurdle_lognormal",
    "hurdle_gamma",
}
INFINITE_MEANS = {"normal log average", "typed log-logistic"}
FINITE_TARGETS = {"fixed dispersion", "coefficient target", "weibull shape", "gamma shape", "late entry"}
FINITE_TARGETS |= {"layer of a sample", "limited mean by quadrature"}

BIASED = ["poisson log", "gamma log", "lognormal identity", "bernoulli cloglog", "negative_binomial log", "weibull log"]
BIASED += ["ordinal logit", "tweedie log", "zero_inflated_poisson log", "censored lognormal", "typed regression"]
# One model of each kind runs by default.
QUICK = {*BIASED, "gamma", "loglogistic", "quantile", "row exceedance", "poisson average", "typed rayleigh"}
QUICK |= {"lognormal with a formula for sigma", "coefficient target", "counts", "late entry"}
EXPENSIVE_ROW_PREFIXES = (
    "censored gamma",
    "censored inverse",
    "censored student",
    "censored beta",
    "censored negative",
)
EXPENSIVE_ROW_PREFIXES += (
    "censored zero_inflated",
    "censored hurdle_gamma",
    "censored poisson",
    "truncated",
    "typed gompertz",
)
# A weakly identified shape, or data from another family.
NOISY_DERIVATIVES = ("generalized_pareto", "gev", "zero_inflated_negative", "censored student_t", "limited mean")
# Their data do not follow the model, or have no MLE. The other tests compare the last two with quadrature.
NOT_ASYMPTOTIC = ["discrete law", "level without events", "censored student_t sample", "series", "weibull by ode"]

# Compiling takes almost a minute, so CmdStan runs only these, which together call every Stan function in use.
COMPILED = ["censored poisson", "typed gompertz", "ordinal probit", "student_t row quantile", "gamma inverse"]
COMPILED += ["categorical logit", "hurdle_lognormal row quantile", "weibull by ode", "censored student_t sample"]
COMPILED += ["loglogistic", "truncated", "series"]
SLOW_TO_DERIVE = ("censored student_t", "censored inverse_gaussian", "censored zero_inflated", "censored beta")


check_syntax_once = functools.cache(check_syntax)  # many priors and models differ only in the header


def iterate_models(name):
    """Yield (model, data, bound model) for the catalogue entry `name` under each available prior."""
    arguments, data = EVERY[name]
    for prior in pmm.Model(**arguments).spec.available_priors:
        model = pmm.Model(prior=prior, **arguments)
        try:
            bound = bind_model(model.spec, data)
            bound.existence.validate_posterior()
        except pmm.PmmError as error:
            assert prior in ("mm", "flat") and re.search(POSSIBLE_ERRORS, str(error))
        else:
            yield model, data, bound


def mark_slow_except(names, quick_names, *marks):
    return [pytest.param(name, marks=[*marks, *[SLOW] * (name not in quick_names)]) for name in names]


def has_infinite_mean(name, spec):
    """Return whether the mean diverges.

    Under a comparison prior it does if a large dispersion or shape flattens the likelihood while the mean grows.
    """
    if (name, spec.prior) == ("weibull by ode", "pmm"):
        return True  # as in the paper's Example 2.5, the tail is too heavy without the weight bound
    if spec.has_matching_prior or (spec.prior == "mm" and name in ("gamma", "gamma by ode", "inverse_gaussian")):
        return False
    return name in INFINITE_MEANS or (spec.family.name in HEAVY_TAILED_FAMILIES and name not in FINITE_TARGETS)


# A bound computed by quadrature has an mcse of 0, and a relative error of up to about this size.
BOUND_RELATIVE_TOLERANCE = 1e-4


def assert_reproduces(table, expected):
    np.testing.assert_allclose(table["plug_in"], expected["plug_in"], rtol=1e-6)
    for name, error in (("mean", "mcse"), ("mean_lower", "mean_lower_mcse"), ("mean_upper", "mean_upper_mcse")):
        tolerances = np.nan_to_num(4 * np.hypot(table[error].to_numpy(), expected[error].to_numpy()))
        rtol = 1e-6 if name == "mean" else BOUND_RELATIVE_TOLERANCE
        assert np.isclose(table[name], expected[name], rtol=rtol, atol=tolerances).all(), name


@pytest.mark.parametrize("name", mark_slow_except([name for name in EVERY if name != "series"], QUICK, CMDSTAN))
def test_every_model_runs_under_every_prior(name):
    for model, data, bound in iterate_models(name):
        assert check_syntax_once(bound.program.source.body) == ""
        if name == "typed gompertz" and model.spec.prior != "pmm":
            continue  # each of its fits takes 20 s
        fit = model.fit(data, seed=1)
        table = fit.predict(data[:3] if model.spec.each_row else None, interval_mcse=True)
        if model.spec.has_matching_prior:
            assert_reproduces(table, REFERENCE_OUTPUTS[REFERENCE_OUTPUTS.index.isin([(name, model.spec.prior)])])
        row = table.iloc[0]
        assert fit.engine == "embedded" or (
            fit.method == "importance" and (bound.program.traits.has_ridge or bound.program.traits.has_hard_boundary)
        )
        assert np.isinf(row["mean"]) == has_infinite_mean(name, model.spec), model
        assert np.isinf(row["mean"]) or row["mean_lower"] < row["mean"] < row["mean_upper"], model


def count_distinct_rows(name):
    return 300 if name.startswith(EXPENSIVE_ROW_PREFIXES) else 1500


def measure_matching_error(name, prior, criterion_prior):
    """Return each row's distance from the value that `criterion_prior` matches, minus 4 mcse, in units of sd / sqrt(n).

    The distance is of order 1 if `prior` differs from `criterion_prior`, and otherwise tends to 0 as n grows.
    """
    arguments, data = build_catalogue(count_distinct_rows(name))[name]
    model, repeat_count = pmm.Model(prior=prior, **arguments), 15_000 // len(data)
    if isinstance(data, np.ndarray):
        fit = model.fit(np.tile(data, (repeat_count, 1)), seed=1)
    else:
        fit = model.fit(pd.DataFrame(data).assign(copies=repeat_count), seed=1, freq_weights="copies")
    table = fit.predict({"x": [0.2, 1.0, 1.55]} if model.spec.each_row else None)
    unit = (table["mean_upper"] - table["mean_lower"]) / 4 / np.sqrt(15_000)
    assert (table["mcse"] < (0.3 if name == "pareto" else 0.01) * unit).all()
    expected = table["plug_in" if criterion_prior == "pmm" else "plug_in_corrected"]
    return (((table["mean"] - expected).abs() - 4 * table["mcse"]) / unit).to_numpy()


def get_matching_tolerance(name, prior):
    """'aup' cancels the expected derivatives, so the sampling error of the observed ones remains."""
    if prior == "pmm":
        return 0.05
    return 0.7 if any(part in name for part in NOISY_DERIVATIVES) else 0.12 * np.sqrt(1500 / count_distinct_rows(name))


@pytest.mark.parametrize("name", mark_slow_except([name for name in EVERY if name not in NOT_ASYMPTOTIC], QUICK))
def test_matching_priors_match_to_order_one_over_n(name):
    for prior in {"pmm", "aup"} & set(pmm.Model(**EVERY[name][0]).spec.available_priors):
        assert measure_matching_error(name, prior, prior).max() < get_matching_tolerance(name, prior), prior


@pytest.mark.parametrize("name", mark_slow_except(BIASED, ["poisson log"]))
@pytest.mark.parametrize(("prior", "criterion_prior"), [("aup", "pmm"), ("pmm", "aup")])
def test_the_matching_test_rejects_the_wrong_prior(name, prior, criterion_prior):
    assert measure_matching_error(name, prior, criterion_prior).max() > get_matching_tolerance(name, criterion_prior)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[SLOW] * name.startswith(SLOW_TO_DERIVE))
        for name in EVERY
        if name not in SLOW_TO_EVALUATE
    ],
)
def test_stan_and_numpy_have_the_same_log_density(name):
    for _, _, bound in iterate_models(name):
        z = np.random.default_rng(0).normal(0, 0.7, size=(4, len(bound.names)))
        data, runner = (
            bound.program.build_data(ProgramFlags(report=False)),
            Runner(bound.program.source.body, "embedded"),
        )
        values, gradients = runner.compute_log_density(data, z)
        parameters = bound.density.prior.laplace.to_parameters(z)
        numpy_values = bound.density.compute_log_density(bound.density.prior.build_draws(parameters))
        numpy_values -= bound.program.complete_draws(parameters, ProgramFlags())[1]
        assert np.ptp(values - numpy_values) < 3e-6
        if not bound.program.has_gradient:
            continue
        for flags in (
            ProgramFlags(),
            ProgramFlags(defer=bound.density.prior.determinant is not None),
            ProgramFlags(for_intervals=True),
        ):
            if flags.for_intervals and bound.density.prior is not bound.interval_density.prior:
                continue
            gradients = runner.compute_log_density(bound.program.build_data(flags), z)[1]
            np.testing.assert_allclose(bound.program.compute_gradient(parameters, flags), gradients, atol=1e-5)


def find_library_calls(code):
    """Return the names of the Stan functions that `code` calls and does not define."""
    code = re.sub(r'//.*|"[^"]*"', "", code)
    defined = re.findall(r"^  (?:real|vector|matrix|int|array\[.*?\] \w+) (\w+?)(_lp[dm]f)?\(", code, re.MULTILINE)
    return set(re.findall(r"\b(\w+)\(", code)) - {name + ending for name, suffix in defined for ending in ("", suffix)}


@SLOW
@CMDSTAN
def test_the_compiled_programs_call_every_stan_function_in_use():
    compiled = set().union(*(find_library_calls(pmm.Model(**EVERY[name][0]).stan_code) for name in COMPILED))
    for name in EVERY:
        for model, _, _ in iterate_models(name):
            assert find_library_calls(model.stan_code) <= compiled, model
            assert name != "series" or check_syntax(model.stan_code) == ""


@SLOW
@CMDSTAN
@pytest.mark.parametrize("name", COMPILED)
def test_the_engines_agree(name):
    model, data, bound = next(iterate_models(name))
    if name == "series":  # only CmdStan runs it
        assert_same(model.fit(data, seed=1).predict(), model.fit(data, method="quadrature").predict())
        return
    z = np.random.default_rng(0).normal(0, 0.7, size=(4, len(bound.names)))
    stan_data = bound.program.build_data(ProgramFlags(report=False))
    first, second = (
        Runner(bound.program.source.body, engine).compute_log_density(stan_data, z) for engine in ENGINES[1:]
    )
    for first_values, second_values in zip(first, second, strict=True):
        np.testing.assert_allclose(first_values, second_values, rtol=1e-9, atol=1e-9)
    if name == "typed gompertz":
        return  # each of its fits takes 20 s
    first, second = (model.fit(data, seed=k, engine=engine).predict()[:3] for k, engine in enumerate(ENGINES[1:]))
    assert list(np.isinf(first["mean"])) == list(np.isinf(second["mean"]))
    if np.isfinite(second["mean"]).all():
        assert_same(first, second)


@CMDSTAN
def test_committed_programs_are_current():
    assert {path.stem for path in STAN_DIRECTORY.glob("*.stan")} == set(EXAMPLES)
    for name, model in EXAMPLES.items():
        assert (STAN_DIRECTORY / f"{name}.stan").read_text() == model.stan_code, "run `make stan`"
        # stanc's pedantic mode does not detect a prior that depends on z through transformed parameters.
        warnings = check_syntax(model.stan_code, None, "--warn-pedantic").split("Warning")[1:]
        assert [text for text in warnings if not re.search(r"parameter\s+z\w*\s+has\s+no\s+priors", text)] == []


def test_paper_example_has_the_integral_and_ode_in_its_first_60_lines():
    lines = (STAN_DIRECTORY / "example_s4_2_logistic.stan").read_text().splitlines()
    assert len(lines) < 200
    assert {"integrate_1d", "ode_rk45_tol"} <= set(tokenize_code("\n".join(lines[:60])))


def test_sufficient_statistics_replace_the_observations_in_stan_data():
    y = np.random.default_rng(0).gamma(2, size=10_000)
    for family in ("normal", "lognormal", "gamma", "inverse_gaussian", "exponential"):
        assert max(map(np.size, pmm.Model(family=family).stan_data(y).values())) <= 4


ANY_REAL = ["inv_logit", "log1p_exp", "Phi", "log_Phi", "erf", "erfc", "sin", "cos", "atan", "tanh", "asinh"]
POSITIVE_ONLY = ["log", "log1p", "sqrt", "lgamma", "digamma", "trigamma"]


def build_random_expression(generator, leaves, depth):
    if depth == 0:
        return leaves[generator.integers(len(leaves))]
    left, right = (build_random_expression(generator, leaves, generator.integers(depth)) for _ in range(2))
    positive, number = (
        1 + right**2,
        sp.Rational(int(generator.integers(-7, 8)) or 1, int(generator.integers(1, 7))),
    )
    choices = [
        lambda: left + number * right,
        lambda: number - left,
        lambda: left * right,
        lambda: left + FUNCTIONS["where_positive"](right, number.p, number.q) / 7,
        lambda: left * sp.tan(sp.pi / 2 - 1 / (1 + positive)),
        lambda: number * left / positive,
        lambda: left / positive**2 - sp.pi,
        lambda: left * positive**number,
        lambda: positive ** sp.tanh(left),
        lambda: left * FUNCTIONS[generator.choice(ANY_REAL)](right),
        lambda: left - FUNCTIONS[generator.choice(POSITIVE_ONLY)](positive),
        lambda: sp.polygamma(int(generator.integers(2, 4)), positive) + sp.exp(-positive) * left,
        lambda: FUNCTIONS["where_positive"](left, FUNCTIONS["log1m_exp"](-positive), FUNCTIONS["expm1"](-positive)),
    ]
    return choices[generator.integers(len(choices))]()


@pytest.mark.parametrize("engine", ["embedded", pytest.param("cmdstan", marks=[SLOW, CMDSTAN])])
def test_random_expressions_have_the_same_values_in_stan_and_numpy(engine):
    generator = np.random.default_rng(0)
    a, b, x, weight = (
        Constant("a", real=True),
        Constant("b", real=True),
        Column("x", real=True),
        Column("w", real=True),
    )
    exprs = [build_random_expression(generator, [a, b], 5) for _ in range(40)]
    exprs += [RowSum(build_random_expression(generator, [a, x, x], 4), weight) for _ in range(20)]
    exprs += [FUNCTIONS["log_Phi"](-40 - a**2), RowSum(FUNCTIONS["log_Phi"](-37 + 3 * x), weight)]
    exprs += [FUNCTIONS["where_positive"](a, 1, 2) / 3, sp.tan(sp.pi / 2 - a)]
    functions, blocks = create_function_registry(), ProgramBlocks([])
    scope = Scope(functions, vectors=get_vector_symbols(*exprs))
    texts = scope.print_expressions(exprs)
    blocks.add_lines("functions", *functions.sort_definitions("\n".join([*scope.lines, *texts])))
    blocks.add_lines("data", "real a;", "real b;", "vector[3] x;", "vector[3] w;")
    blocks.add_lines("parameters", "real z;")
    blocks.add_lines(
        "generated quantities",
        f"vector[{len(exprs)}] values;",
        "{",
        *scope.lines,
        *(f"values[{k + 1}] = {text};" for k, text in enumerate(texts)),
        "}",
    )
    runner = Runner(blocks.render(), engine)
    for _ in range(5):
        data = {
            "a": generator.normal(),
            "b": generator.normal(),
            "x": generator.normal(size=3),
            "w": generator.random(3),
        }
        expected = evaluate_stacked(
            exprs, {a: data["a"], b: data["b"], x: ColumnValues(data["x"]), weight: ColumnValues(data["w"])}
        )
        np.testing.assert_allclose(
            runner.generate_quantities(data, {"z": np.zeros((1, 1))})["values"][0, 0],
            expected,
            rtol=1e-7,
            atol=1e-8,
        )


def test_random_expressions_round_trip_through_text():
    generator = np.random.default_rng(1)
    symbols = {name: sp.Symbol(name, real=True) for name in ("lambda", "odd name", "gamma")}
    values = dict(zip(symbols.values(), [0.3, -1.2, 0.8], strict=True))
    exprs = [build_random_expression(generator, list(symbols.values()), 4) for _ in range(60)]
    np.testing.assert_allclose(
        evaluate_stacked([parse(format_expression(expr), symbols) for expr in exprs], values),
        evaluate_stacked(exprs, values),
    )
