"""Bias, RMSE and coverage of `aup` over simulated data sets, against the MLE and other estimators."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import pmmstan as pmm
from benchmarks.suite import Case, Result, Suite
from benchmarks.suites import estimators
from pmmstan.study.metrics import compute_accuracy
from pmmstan.study.population import Population

SEED = 1


def compute_rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def build_regression(family: str, n: int, coefficients: list[float]) -> tuple[pmm.Model, dict, dict]:
    """Return the model, the true parameters, and the `design` and `newdata` arguments of `simulate`."""
    design, rows = (
        pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, len(coefficients) - 1))).add_prefix("x")
        for seed, row_count in ((3, n), (4, 5))
    )
    truth = dict(zip(["Intercept", *design.columns], coefficients, strict=True))
    return pmm.Model("y ~ " + " + ".join(design.columns), family=family), truth, {"design": design, "newdata": rows}


def simulate_aup(model: pmm.Model, truth: dict, arguments: dict, data_set_count: int, job_count: int) -> pd.DataFrame:
    study = pmm.simulate(
        model, truth, replicates=data_set_count, priors=["aup"], seed=SEED, n_jobs=job_count, **arguments
    )
    return study[study["estimator"] == "aup"]


def summarize_coverage(study: pd.DataFrame) -> Result:
    return {name: {"mean": study[name].mean(), "min": study[name].min()} for name in ("coverage_mean", "coverage_new")}


def summarize_scores(scores: Any, means: Any, missing_fraction: float, out_of_range_fraction: float) -> Result:
    return {
        "bias": compute_rms(scores["bias"] / means),
        "bias_se": compute_rms(scores["bias_se"] / means),
        "rmse": compute_rms(scores["rmse"]),
        "missing_fraction": missing_fraction,
        "out_of_range_fraction": out_of_range_fraction,
    }


def score_rivals(model: pmm.Model, truth: dict, arguments: dict, data_set_count: int, job_count: int) -> Result:
    """Score each rival estimator on the same data sets that `simulate` draws."""
    population = Population(model, truth, None, arguments["design"], newdata=arguments["newdata"])
    samples = [population.draw(SEED, index) for index in range(data_set_count)]
    estimates = Parallel(job_count)(
        delayed(estimators.estimate_means)(model.spec, arguments["newdata"], sample.data) for sample in samples
    )
    linear_terms, means, result = np.array([sample.linear_term for sample in samples]), population.values, {}
    for name in estimates[0]:
        values = np.array([estimate[name] for estimate in estimates])
        out_of_range = (values < 0) | (values > float(model.spec.family.support_bounds[1]))
        scores = compute_accuracy(values, means, linear_terms, values)
        result[name] = summarize_scores(scores, means, np.isnan(values).any(1).mean(), out_of_range.any(1).mean())
    return result


def measure_rivals(family: str, n: int, coefficients: list[float], data_set_count: int, job_count: int) -> Result:
    arguments = (*build_regression(family, n, coefficients), data_set_count, job_count)
    study, scores = simulate_aup(*arguments), score_rivals(*arguments)
    scores["aup"] = summarize_scores(study, study["truth"], study["failed"].max() / data_set_count, 0.0)
    for score in scores.values():
        score["rmse_ratio"] = score["rmse"] / scores["MLE"]["rmse"]
    return {"label": f"{family}, n = {n}", "estimators": scores} | summarize_coverage(study)


def measure_lognormal_coverage(data_set_count: int, job_count: int) -> Result:
    study = simulate_aup(pmm.Model(family="lognormal"), {"mu": 0, "sigma": 1.25}, {"n": 15}, data_set_count, job_count)
    return {"label": "lognormal sample, n = 15, σ = 1.25", "estimators": {}} | summarize_coverage(study)


def measure_normal_coverage(data_set_count: int, job_count: int) -> Result:
    model, truth, arguments = build_regression("normal", 20, [0, 1, -1, 0.5, 0])
    study = simulate_aup(model, truth | {"sigma": 1}, arguments, data_set_count, job_count)
    return {"label": "normal, n = 20, p = 5", "estimators": {}} | summarize_coverage(study)


SUITE = Suite(
    "rivals",
    {
        f"{family}-{n}": Case(partial(measure_rivals, family, n, coefficients), 5000)
        for family, n, coefficients in (
            ("bernoulli", 50, [-1.5, 1, -0.5]),
            ("bernoulli", 100, [-1.5, 1, -0.5, 0.3]),
            ("bernoulli", 120, [-1.5, 1, -0.5, 0.3, 0.5]),
            ("poisson", 30, [0, 0.5, -0.3]),
        )
    }
    | {"lognormal-15": Case(measure_lognormal_coverage, 1000), "normal-20": Case(measure_normal_coverage, 1000)},
    (__file__, estimators.__file__),
)
