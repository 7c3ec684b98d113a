"""Time pmmstan or Bambi at default settings on a list of fits: worker.py TASK.json OUTPUT.json TOOL."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Predict = Callable[[pd.DataFrame], dict[str, Any]]


def fit_bambi(case: dict[str, Any], train: pd.DataFrame, seed: int) -> Predict:
    import bambi

    names = {"negative_binomial": "negativebinomial", "normal": "gaussian", "ordinal": "cumulative"}
    family, formula = names.get(case["family"], case["family"]), case["formula"]
    if "died" in train:
        train = train.assign(status=np.where(train["died"], "none", "right"))
        formula = formula.replace("y", "censored(y, status)", 1)
    if family == "cumulative":
        train = train.assign(y=pd.Categorical(train["y"], ordered=True))
    formula = bambi.Formula(formula, *(name + right for name, right in case["formulas"].items()))
    model = bambi.Model(formula, train, family=family, link="log" if family == "gamma" else case["link"])
    posterior = model.fit(inference_method="nutpie", random_seed=seed, progressbar=False)
    parent, kind = model.family.likelihood.parent, "response" if case["intervals"] else "response_params"

    def block_means(rows: pd.DataFrame) -> np.ndarray:
        result = model.predict(posterior, data=rows, kind=kind, inplace=False)
        group = next(name for name in ("predictions", "posterior") if name in result and parent in result[name])
        draws = result[group][parent]
        if family == "zero_inflated_poisson":
            draws = draws * result["posterior"]["psi"]
        draws = draws.to_numpy().reshape(draws.sizes["chain"] * draws.sizes["draw"], -1)
        if case["intervals"]:
            group = next(
                name for name in ("predictions", "posterior_predictive") if name in result and "y" in result[name]
            )
            for values in (draws, result[group]["y"].to_numpy().reshape(-1, len(rows))):
                np.quantile(values, [0.025, 0.975], axis=0)
        return draws.mean(0)

    # In blocks, since the draws of 100,000 rows do not fit in memory twice.
    return lambda new: {"means": np.concatenate([block_means(new[k : k + 10_000]) for k in range(0, len(new), 10_000)])}


def fit_pmmstan(case: dict[str, Any], train: pd.DataFrame, seed: int, prior: str) -> Predict:
    import pmmstan

    formula = case["formula"].replace("y", "Surv(y, died)", 1) if "died" in train else case["formula"]
    model = pmmstan.Model(formula, family=case["family"], link=case["link"], formulas=case["formulas"], prior=prior)
    fit = model.fit(train, seed=seed, engine=case["engine"], **case.get("sampler", {}))

    def predict(new: pd.DataFrame) -> dict[str, Any]:
        table = fit.predict(new)
        return {"means": table["mean"].to_numpy(), "mcse": table["mcse"].to_numpy(), "status": table["status"].array}

    return predict


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    tool, runs = sys.argv[3], []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        train, new, seed = pd.read_csv(case["train"]), pd.read_csv(case["new"]), case["seed"]
        start = time.perf_counter()
        predict = fit_bambi(case, train, seed) if tool == "bambi" else fit_pmmstan(case, train, seed, tool)
        fitted, after_fit = time.perf_counter(), peak_megabytes()
        result = {name: values[:20].tolist() for name, values in predict(new).items()}
        times = {"fit": fitted - start, "predict": time.perf_counter() - fitted}
        chain = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        runs.append(result | times | {"fit_mb": after_fit, "predict_mb": peak_megabytes(), "chain_mb": chain})
    Path(sys.argv[2]).write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
