"""How the first release's fits and Stan files in `first_release/` were made: by running this under that release.

They stand for users' stored work, so never write them again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

import pmmstan as pmm

FOLDER = Path(__file__).resolve().with_name("first_release")
_generator = np.random.default_rng(7)
_x = _generator.uniform(0.2, 2, 40).round(2)
DATA = pd.DataFrame(
    {
        "x": _x,
        "event": _generator.random(40) < special.expit(2 * _x - 2),
        "count": _generator.negative_binomial(3, 3 / (3 + np.exp(1 + _x / 2))),
        "size": _generator.gamma(8, _x / (0.5 + _x) / 2).round(3),
    }
)
ROWS = {"x": [0.5, 1.0, 1.8]}
SATURATION = pmm.Family(
    "-log(2*pi)/2 - log(sigma) - (y - top*x/(half + x))**2/(2*sigma**2)",
    params=dict.fromkeys(["top", "half", "sigma"], (0, None)),
    support=(None, None),
    covariates=["x"],
)
# Name: the model, its data, and the rows to predict.
KINDS = {
    "logistic": (pmm.Model("event ~ x", family="bernoulli", prior="aup"), DATA, ROWS),
    "probit": (pmm.Model("event ~ x", family="bernoulli", link="probit"), DATA, ROWS),
    "gamma": (pmm.Model("size ~ x", family="gamma"), DATA, ROWS),
    "lognormal_regression": (pmm.Model("size ~ x", family="lognormal", prior="aup"), DATA, ROWS),
    "negative_binomial": (pmm.Model("count ~ x", family="negative_binomial", prior="aup"), DATA, ROWS),
    "average": (pmm.Model("event ~ x", family="bernoulli", target="average"), DATA, None),
    "paper": (pmm.Model("event ~ 0 + x", family="bernoulli", covariates={"x": stats.norm(1, 1)}), DATA, None),
    "poisson": (pmm.Model(family="poisson"), DATA["count"], None),
    "lognormal": (pmm.Model(family="lognormal"), DATA["size"], None),
    "weibull": (pmm.Model(family="weibull", prior="aup"), DATA["size"], None),
    "saturation": (pmm.Model("size ~ x", family=SATURATION), DATA, ROWS),
    "multinomial": (pmm.Model(family=pmm.families.Multinomial(3)), np.eye(3)[DATA["count"] % 3], None),
}
# What is added after the line `// Prior`.
EDITS = {"gamma": "  beta[2] ~ normal(0, 0.2);\n", "poisson": "  rate ~ gamma(20, 10);\n"}


def _record(name, fit, rows):
    fit.save(FOLDER / f"{name}.nc")
    table = fit.predict(rows).drop(columns="status").to_dict("list")
    expected = {"predictions": table, "parameters": fit.summary()["mean"].to_dict()}
    (FOLDER / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    FOLDER.mkdir()
    for name, (model, data, rows) in KINDS.items():
        path = model.write_stan(FOLDER / f"{name}.stan")
        _record(name, model.fit(data, seed=1, iter_sampling=250), rows)
        if name in EDITS:
            edited = Path(f"{name}_edited.stan")
            edited.write_text(path.read_text().replace("  // Prior\n", "  // Prior\n" + EDITS[name]))
            _record(edited.stem, model.fit(data, stan_file=edited, seed=1, iter_sampling=250), rows)
            edited.unlink()


if __name__ == "__main__":
    main()
