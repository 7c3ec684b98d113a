"""Bias, RMSE and coverage of `aup` for other families, censoring and truncation, each through `simulate`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import pmmstan as pmm
from benchmarks.suite import Case, Result, Suite
from benchmarks.suites import rivals
from benchmarks.suites.rivals import SEED, compute_rms

type Study = tuple[pmm.Model, dict, dict]  # a model, the true parameters, and further arguments of `simulate`

COVARIATES, NEW_ROWS = (
    pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 2)), columns=["a", "b"])
    for seed, row_count in ((3, 80), (4, 5))
)
SCORED_ORDINAL_LEVELS = (2, 4)


@dataclass(frozen=True)
class Design:
    description: str
    build_studies: Callable[[], list[Study]]  # the targets of these studies are pooled
    data_set_count: int = 2000
    complement: bool = False  # whether the bias is relative to 1 - truth, for a risk given as an exceedance


def build_lognormal(sigma: float, n: int, formula: str | None = None, **censor: Any) -> list[Study]:
    truth = {"Intercept" if formula else "mu": 0, "sigma": sigma}
    return [(pmm.Model(formula, family="lognormal"), truth, {"n": n, "censor": censor or None})]


def build_weibull(n: int, formula: str, targets: tuple = (None,), **censor: Any) -> list[Study]:
    models = (pmm.Model(formula, family="weibull", target=target) for target in targets)
    return [(model, {"scale": 1, "shape": 1.5}, {"n": n, "censor": censor or None}) for model in models]


def build_weibull_regression(target: Any) -> list[Study]:
    model = pmm.Model("Surv(time, died) ~ a + b", family="weibull", target=target)
    arguments = {"design": COVARIATES[:40], "newdata": NEW_ROWS, "censor": {"right": stats.uniform(0, 2.5)}}
    return [(model, {"Intercept": 0, "a": 0.5, "b": -0.3, "shape": 1.5}, arguments)]


def build_regression(n: int, family: str, truth: dict, **formulas: str) -> list[Study]:
    model = pmm.Model("y ~ a + b", family=family, formulas=formulas)
    return [(model, truth, {"design": COVARIATES[:n].assign(y=np.arange(n) % 4 + 1), "newdata": NEW_ROWS})]


def build_gev(shape: float) -> list[Study]:
    models = (pmm.Model(family="gev", target=pmm.targets.quantile(1 - 1 / years)) for years in (100, 20))
    return [(model, {"loc": 0, "scale": 1, "shape": shape}, {"n": 40}) for model in models]


def build_stress_test() -> list[Study]:
    levels = pd.DataFrame({"stress": [-1.0, 0, 1], "stop": [2.2, 0.8, 0.7]})
    model = pmm.Model("Surv(time, died) ~ stress", family="weibull")
    arguments = {"n": 36, "design": levels, "newdata": levels, "censor": {"right": "stop"}}
    return [(model, {"Intercept": 0, "stress": -0.7, "shape": 1.5}, arguments)]


LIFE_TEST_TARGETS = (None, pmm.targets.quantile(0.1), pmm.targets.quantile(0.5))
LOGNORMAL_TRUTH = {"Intercept": 0, "a": 0.5, "b": -0.3, "sigma: Intercept": -0.2, "sigma: a": 0.3}
ORDINAL_TRUTH = {"a": 1, "b": -0.5, "cut: 1|2": -1, "cut: 2|3": 0.5, "cut: 3|4": 2}
ZERO_INFLATED_TRUTH = {"Intercept": 1, "a": 0.4, "b": -0.3, "zero: Intercept": -0.7, "zero: a": 0.6}
DESIGNS = {
    "A": Design("log-normal, n = 20, one detection limit", partial(build_lognormal, 1.25, 20, left=np.exp(-0.25))),
    "B": Design(
        "log-normal, n = 30, three limits in turn", partial(build_lognormal, 1.5, 30, left=np.exp([-1, 0, 0.7]))
    ),
    "C": Design(
        "Weibull life test, n = 20: mean, B10 and median",
        partial(build_weibull, 20, "Surv(time, died) ~ 1", LIFE_TEST_TARGETS, right=0.85),
    ),
    "D1": Design("Weibull regression, n = 40, censored at random: means", partial(build_weibull_regression, None)),
    "D2": Design(
        "the same: risk by 0.4", partial(build_weibull_regression, pmm.targets.exceedance(0.4)), complement=True
    ),
    "E": Design(
        "log-normal with a formula for sigma, n = 40",
        partial(build_regression, 40, "lognormal", LOGNORMAL_TRUTH, sigma="~ a"),
    ),
    "F": Design(
        "ordinal, second and top of four levels, n = 40", partial(build_regression, 40, "ordinal", ORDINAL_TRUTH)
    ),
    "G": Design(
        "zero-inflated Poisson, n = 60",
        partial(build_regression, 60, "zero_inflated_poisson", ZERO_INFLATED_TRUTH, zero="~ a"),
    ),
    "H1": Design("GEV with shape 0.1, 100- and 20-year levels, n = 40", partial(build_gev, 0.1)),
    "H2": Design("the same with shape −0.2", partial(build_gev, -0.2)),
    "I": Design(
        "log-normal above 1/e, n = 40", partial(build_lognormal, 1, 40, "truncated(y, lower=np.exp(-1)) ~ 1"), 1000
    ),
    "J": Design("Weibull above 0.5, n = 40", partial(build_weibull, 40, "truncated(y, lower=0.5) ~ 1"), 1000),
    "K": Design(
        "log-normal above its median, n = 40", partial(build_lognormal, 1, 40, "truncated(y, lower=1) ~ 1"), 1000
    ),
    "L": Design("log-normal in six bins, n = 30", partial(build_lognormal, 1, 30, cuts=[0.25, 0.5, 1, 2, 4]), 1000),
    "M": Design(
        "Weibull seen at visits, n = 30",
        partial(build_weibull, 30, "interval(low, high) ~ 1", visits=stats.uniform(0.2, 0.6), right=1.6),
        1000,
    ),
    "N": Design("life test stopped by stress level, n = 36", build_stress_test, 1000),
}


def score_half_limit(truth: dict, arguments: dict, data_set_count: int, mle_rmse: float) -> Result:
    """Score the sample mean of a log-normal in which each non-detect is replaced by half its limit."""
    y = np.random.default_rng(0).lognormal(truth["mu"], truth["sigma"], (100 * data_set_count, arguments["n"]))
    limits = np.resize(arguments["censor"]["left"], arguments["n"])
    mean = np.exp(truth["mu"] + truth["sigma"] ** 2 / 2)
    errors = np.where(y < limits, limits / 2, y).mean(1) - mean
    return {"bias": abs(errors.mean() / mean), "rmse_ratio": compute_rms(errors) / mle_rmse}


def measure_design(name: str, data_set_count: int, job_count: int) -> Result:
    design = DESIGNS[name]
    studies = design.build_studies()
    options = {"replicates": data_set_count, "priors": ["aup"], "seed": SEED, "n_jobs": job_count}
    if not (censoring := studies[0][0].spec.censoring) or not censoring.truncation_kinds:
        options |= {"iter_warmup": 100, "iter_sampling": 300}  # for truncated data they would change the method
    table = pd.concat(pmm.simulate(model, truth, **arguments, **options) for model, truth, arguments in studies)
    table = table[[not isinstance(row, tuple) or row[1] in SCORED_ORDINAL_LEVELS for row in table["row"]]]
    mle, aup = (table[table["estimator"] == estimator].reset_index() for estimator in ("plug_in", "aup"))
    true_values = 1 - aup["truth"] if design.complement else aup["truth"]
    result = {
        "label": f"{name}. {design.description}",
        "mle_bias": compute_rms(mle["bias"] / true_values),
        "aup_bias": compute_rms(aup["bias"] / true_values),
        "aup_bias_se": compute_rms(aup["bias_se"] / true_values),
        "rmse_ratio": (aup["rmse"] / mle["rmse"]).mean(),
        "min_coverage": aup["coverage_mean"].min(),
        "failed_fit_count": int(aup["failed"].max()),
    }
    _, truth, arguments = studies[0]
    if "left" in (arguments.get("censor") or ()):
        result["half_limit"] = score_half_limit(truth, arguments, data_set_count, mle["rmse"][0])
    return result


SUITE = Suite(
    "designs",
    {name: Case(partial(measure_design, name), design.data_set_count) for name, design in DESIGNS.items()},
    (__file__, rivals.__file__),
)
