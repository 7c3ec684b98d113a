"""The run time of the other public calls. Each case is a group of calls, and maps their labels to seconds."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import pmmstan as pmm
from benchmarks.suite import ROOT, Case, Result, Suite
from benchmarks.suites import regressions
from benchmarks.suites.regressions import simulate_regression
from pmmstan.engines.selection import Runner


def record_time(result: Result, label: str, call: Callable[[], Any], repeat_count: int = 3) -> float:
    """Set `result[label]` to the minimum time of `repeat_count` calls, so that the first can warm the caches."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    result[label] = min(times)
    return min(times)


def run_in_new_process(code: str, **environment: str) -> None:
    subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment, check=True, capture_output=True
    )


def measure_stan_time(model: pmm.Model, y: np.ndarray) -> float:
    run, durations = Runner.sample, []

    def sample_with_timer(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = run(*arguments, **options)
        durations.append(time.perf_counter() - start)
        return result

    Runner.sample = sample_with_timer
    for _ in range(3):
        model.fit(y, seed=1)
    Runner.sample = run
    return min(durations)


def measure_families() -> Result:
    """Regressions beyond the generalised linear ones."""
    result: Result = {}
    for family, formulas in (
        ("weibull", {}),
        ("gev", {}),
        ("lognormal", {"sigma": "~ x1"}),
        ("zero_inflated_poisson", {"zero": "~ x1"}),
        ("ordinal", {}),
    ):
        for n, p in ((80, 4), (2000, 10)):
            regression = simulate_regression(
                "poisson" if family in ("ordinal", "zero_inflated_poisson") else "gamma", n, p
            )
            y = regression.train["y"]
            responses = {
                "gev": -np.log(y.where(y > 0)),
                "ordinal": y.clip(1, 4),
                "zero_inflated_poisson": y * (y.index % 3 > 0),
            }
            data, model = (
                regression.train.assign(y=responses.get(family, y)),
                pmm.Model(regression.formula, family=family, formulas=formulas),
            )
            label = f"{family}{f' with a formula for {next(iter(formulas))}' if formulas else ''}, {n:,} × {p}"
            record_time(
                result,
                f"{label}: `fit` and 20 rows",
                partial(lambda m, d, new: m.fit(d, seed=1).predict(new), model, data, regression.new),
                2,
            )
    return result


def measure_censoring() -> Result:
    result: Result = {}
    for n in (1000, 10_000, 100_000):
        regression = simulate_regression("gamma", n, 10)
        stop = np.random.default_rng(0).uniform(0, 3, n)
        data = regression.train.assign(time=np.minimum(regression.train["y"], stop), died=regression.train["y"] < stop)
        for left in ("y", "Surv(time, died)")[n > 1000 :]:
            model = pmm.Model(regression.formula.replace("y", left), family="weibull", prior="aup")
            label = f"weibull, `{left}`, {n:,} × 10: `fit` and 20 rows"
            record_time(result, label, lambda m=model, d=data, new=regression.new: m.fit(d, seed=1).predict(new))
    model = pmm.Model("censored(manganese) ~ well", family="gamma")
    record_time(result, "gamma with non-detects, 25 × 5: `fit`", lambda: model.fit(pmm.datasets.manganese(), seed=1), 2)
    return result


def measure_post_estimation() -> Result:
    from pmmstan.sklearn import PmmClassifier

    result: Result = {}
    targets = pmm.targets
    for family, n in (("weibull", 80), ("gamma", 80), ("weibull", 1000)):
        regression = simulate_regression("gamma", n, 4, new_row_count=1000)
        fit = pmm.Model(regression.formula, family=family).fit(regression.train, seed=1)
        for label, q in (("one quantile", 0.9), ("five", [0.1, 0.25, 0.5, 0.75, 0.9])):
            record_time(
                result,
                f"{family}, {n:,} × 4, 1,000 rows: {label}",
                partial(fit.predict, regression.new, target=targets.quantile(q)),
                2,
            )
    for target in (targets.limited_mean(1), targets.expectation("log1p(y)")):
        record_time(
            result, f"The last, 20 rows: `{target}`", partial(fit.predict, regression.new[:20], target=target), 2
        )
    for n, p in ((80, 4), (10_000, 20)):
        regression = simulate_regression("bernoulli", n, p)
        fit, size = (
            pmm.Model(regression.formula, family="bernoulli").fit(regression.train, seed=1),
            f"logistic, n = {n:,}, p = {p}",
        )
        record_time(result, f"{size}: `effect`, a slope", partial(fit.effect, "x1"), 2)
        record_time(result, f"{size}: `effect`, a ratio", partial(fit.effect, "x1", kind="ratio", values=(0, 1)), 2)
        record_time(result, f"{size}: `predict_draws` of a total", partial(fit.predict_draws, aggregate="sum"), 2)
        record_time(result, f"{size}: `check`", fit.check, 2)
        X, y = regression.train.drop(columns="y"), regression.train["y"]
        record_time(
            result,
            f"{size}: `PmmClassifier`, fitted and applied",
            lambda X=X, y=y: PmmClassifier().fit(X, y).predict_proba(X),
            2,
        )
    return result


def measure_warm() -> Result:
    result: Result = {}
    generator = np.random.default_rng(0)
    record_time(result, "`import pmmstan`, in a new process", lambda: run_in_new_process("import pmmstan"))
    x = generator.normal(1, 1, 40)
    data = {"x": x, "y": generator.random(40) < special.expit(x)}
    paper = pmm.Model("y ~ 0 + x", family="bernoulli", covariates={"x": stats.norm(1, 1)})
    fast = record_time(result, "The paper's logistic example, n = 40: `fit`", lambda: paper.fit(data, seed=1), 5)
    slow = record_time(result, "The same with `tabulate=False`", lambda: paper.fit(data, seed=1, tabulate=False), 1)
    result["(their ratio)"] = slow / fast
    record_time(result, "The same by quadrature", lambda: paper.fit(data, method="quadrature"))
    record_time(result, "Its `log_prior` at 1,000 points", lambda: paper.log_prior({"x": np.linspace(-3, 3, 1000)}))
    for family, solver, sizes in (
        ("lognormal", "auto", (30, 10**6)),
        ("weibull", "auto", (30, 10**4)),
        ("lognormal", "ode", (30,)),
    ):
        for n in sizes:
            model, y = pmm.Model(family=family, solver=solver), generator.weibull(2, n)
            record_time(
                result,
                f"{family}, solver {solver}, n = {n:,}: `fit` and `predict`",
                lambda m=model, y=y: m.fit(y, seed=1).predict(),
                2,
            )
    positive = (0, None)
    for label, density in (
        ("log-logistic", "log(a/b) + (a - 1)*log(y/b) - 2*log(1 + (y/b)**a)"),
        ("Gompertz, with integrals at every step", "log(a*b) + a*y - b*expm1(a*y)"),
    ):
        model = pmm.Model(family=pmm.Family(density, params=dict.fromkeys("ab", positive), support=positive))
        y = generator.weibull(4, 60)
        record_time(
            result,
            f"A user-defined {label}, n = 60: `fit` and `predict`",
            lambda m=model, y=y: m.fit(y, seed=1).predict(),
            2,
        )
    model = pmm.Model(family=pmm.families.NegativeBinomial(mu=3), target="size")
    counts = generator.negative_binomial(2, 0.4, 60)
    record_time(result, "A negative binomial's size, by a series, n = 60: `fit`", lambda: model.fit(counts, seed=1), 2)
    for n, p in ((40, 3), (400, 5)):
        regression = simulate_regression("bernoulli", n, p)
        model, frame = pmm.Model(regression.formula, family="bernoulli"), regression.train.eval("y = x1 + x2 > 0")
        with warnings.catch_warnings(action="ignore", category=pmm.PmmWarning):
            record_time(
                result, f"logistic, n = {n}, p = {p}, completely separated: `fit`", partial(model.fit, frame, seed=1), 2
            )
    for n in (30, 10**6):
        seconds = measure_stan_time(pmm.Model(family="lognormal"), generator.weibull(2, n))
        result[f"lognormal, n = {n:,}: time in Stan"] = seconds
    for n, p in ((80, 4), (10_000, 20)):
        regression = simulate_regression("bernoulli", n, p)
        fit, rows = pmm.Model(regression.formula, family="bernoulli").fit(regression.train, seed=1), regression.train
        size = f"logistic, n = {n:,}, p = {p}"
        record_time(result, f"{size}: `predict` of every row", fit.predict, 2)
        record_time(
            result,
            f"{size}: `contrast` of every row",
            lambda f=fit, r=rows: f.contrast(r.assign(x1=1), r.assign(x1=0)),
            2,
        )
        record_time(result, f"{size}: `summary`", fit.summary)
        record_time(result, f"{size}: `to_arviz`", fit.to_arviz, 2)
        with tempfile.TemporaryDirectory() as directory:
            record_time(result, f"{size}: `save`", partial(fit.save, f"{directory}/fit.nc"))
            record_time(result, f"{size}: `load`", partial(pmm.load, f"{directory}/fit.nc"))
    return result


def measure_cold() -> Result:
    result: Result = {}
    family = (
        "pmm.Family('log(p) - d*log(a) + (d - 1)*log(y) - (y/a)**p - lgamma(d/p)', "
        "params=dict.fromkeys('adp', (0, None)), support=(0, None))"
    )
    logistic = "'failed ~ temperature', family='bernoulli'"
    steps = {
        "A three-parameter density to Stan code": f"pmm.Model(family={family}).stan_code",
        "The first fit": f"pmm.Model({logistic}).fit(pmm.datasets.orings())",
        "The same with a compile": f"pmm.Model({logistic}).fit(pmm.datasets.orings(), engine='cmdstan')",
    }
    for label, code in steps.items():
        with tempfile.TemporaryDirectory() as cache:
            record_time(
                result,
                f"{label}, from a new process and an empty cache",
                lambda c=code: run_in_new_process(f"import pmmstan as pmm; {c}", PMMSTAN_CACHE=cache),
                1,
            )
    return result


def measure_study() -> Result:
    result: Result = {}
    design = pd.DataFrame(np.random.default_rng(3).normal(size=(50, 2)), columns=["a", "b"])
    model, generator = pmm.Model("y ~ a + b", family="bernoulli"), np.random.default_rng(0)
    probabilities = special.expit(-1.5 + design["a"] - 0.5 * design["b"])
    samples = [design.assign(y=generator.random(50) < probabilities) for _ in range(100)]
    model.fit(samples[0])
    single = record_time(
        result,
        "100 single logistic fits with `predict`, n = 50",
        lambda: [model.fit(each, seed=1).predict(design[:5]) for each in samples],
        1,
    )
    study_sampler = {"chains": 1, "iter_sampling": 800}
    one_chain = record_time(
        result,
        "The same with a study's one chain of 800 draws",
        lambda: [model.fit(each, seed=1, **study_sampler).predict(design[:5]) for each in samples],
        1,
    )
    options = {"design": design, "newdata": design[:5], "replicates": 1000, "priors": ["pmm"], "seed": 1, "n_jobs": -1}
    study_seconds = record_time(
        result,
        "A study of 1,000 of them",
        lambda: pmm.simulate(model, {"Intercept": -1.5, "a": 1, "b": -0.5}, **options),
        1,
    )
    for label, seconds in (("default", single), ("one chain", one_chain)):
        parallel_seconds = 10 * seconds / (os.process_cpu_count() or 1)
        result[f"(its ratio to 1,000 single fits divided by the cores: {label})"] = study_seconds / parallel_seconds
    return result


SUITE = Suite(
    "calls",
    {
        "warm": Case(measure_warm),
        "families": Case(measure_families),
        "censoring": Case(measure_censoring),
        "post-estimation": Case(measure_post_estimation),
        "cold": Case(measure_cold),
        "study": Case(measure_study),
    },
    (__file__, regressions.__file__),
)
