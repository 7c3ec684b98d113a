"""Writes the fits and Stan files in `format_2/`, one for each kind of model. It was run under release 0.2.0.

They stand for users' stored work, so never write them again.
"""

import contextlib
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import pmmstan as pmm

DIRECTORY = Path(__file__).resolve().with_name("format_2")
POSITIVE = (0, None)


def build_data():
    generator = np.random.default_rng(11)
    x = generator.uniform(0.2, 2, 48).round(2)
    life = (generator.weibull(2, 48) * np.exp(x / 2)).round(3)
    count = generator.negative_binomial(3, 3 / (3 + np.exp(1 + x / 2)))
    size = generator.gamma(8, x / (0.5 + x) / 2).round(3)
    return pd.DataFrame(
        {
            "x": x,
            "group": np.resize(["a", "b", "c"], 48),
            "event": generator.random(48) < special.expit(2 * x - 2),
            "separated": x > 1.1,
            "successes": generator.binomial(6, special.expit(x - 1)),
            "trials": 6,
            "grade": generator.binomial(2, special.expit(x - 1)),
            "count": count,
            "inflated": count * (generator.random(48) > 0.3),
            "size": size,
            "cost": size * (np.arange(48) % 4 > 0),
            "life": life,
            "time": life.clip(max=2.2),
            "died": life < 2.2,
            "entry": (life * 0.4 * (np.arange(48) % 3 == 0)).clip(max=0.5),
            "low": np.floor(size),
            "high": np.floor(size) + 1,
            "reading": [f"{value}" if value > 2 else "<2" for value in size],
            "copies": np.resize([1, 2], 48),
        }
    )


DATA = build_data()
ROWS = {"x": [0.5, 1.0, 1.8], "group": ["a", "b", "c"]}
RAYLEIGH = pmm.Family("log(y) - 2*log(s) - y**2/(2*s**2)", params={"s": POSITIVE}, support=POSITIVE)
SATURATION = pmm.Family(
    "-log(2*pi)/2 - log(sigma) - (y - top*x/(half + x))**2/(2*sigma**2)",
    params=dict.fromkeys(["top", "half", "sigma"], POSITIVE),
    support=(None, None),
    covariates=["x"],
)


@dataclass(frozen=True)
class Kind:
    """`edit` is inserted after the line `// Prior` for a second, edited fit."""

    model: pmm.Model
    data: Any = field(default_factory=DATA.copy)
    rows: Any = field(default_factory=ROWS.copy)
    weights: dict = field(default_factory=dict)
    options: dict = field(default_factory=lambda: {"iter_sampling": 150})
    edit: str | None = None


SLOPE_PRIOR = "  beta[2] ~ normal(0, 0.2);\n"
KINDS = {
    "logistic": Kind(pmm.Model("event ~ x", family="bernoulli", prior="aup"), edit=SLOPE_PRIOR),
    "probit_binomial": Kind(pmm.Model("successes + I(trials - successes) ~ x", family="binomial", link="probit")),
    "separated": Kind(pmm.Model("separated ~ x", family="bernoulli"), options={}),
    "weighted_poisson": Kind(pmm.Model("count ~ x + group", family="poisson"), weights={"freq_weights": "copies"}),
    "normal": Kind(pmm.Model("size ~ x", family="normal", prior="flat")),
    "lognormal_regression": Kind(pmm.Model("size ~ x", family="lognormal", prior="aup")),
    "gamma": Kind(pmm.Model("size ~ x", family="gamma"), edit=SLOPE_PRIOR),
    "inverse_link": Kind(pmm.Model("size ~ x", family="gamma", link="inverse", prior="aup"), edit=SLOPE_PRIOR),
    "negative_binomial": Kind(pmm.Model("count ~ x", family="negative_binomial", prior="aup")),
    "quasipoisson": Kind(pmm.Model("count ~ x", family="quasipoisson", prior="aup"), edit=SLOPE_PRIOR),
    "tweedie": Kind(pmm.Model("cost ~ x", family=pmm.families.Tweedie(1.5))),
    "zero_inflated": Kind(pmm.Model("inflated ~ x", family="zero_inflated_poisson")),
    "hurdle": Kind(pmm.Model("cost ~ x", family="hurdle_gamma", prior="aup")),
    "ordinal": Kind(pmm.Model("grade ~ x", family="ordinal", prior="aup")),
    "categorical": Kind(pmm.Model("grade ~ x", family="categorical")),
    "sigma_formula": Kind(pmm.Model("size ~ x", family="lognormal", formulas={"sigma": "~ x"})),
    "row_quantile": Kind(pmm.Model("life ~ x", family="weibull", target=pmm.targets.quantile(0.1))),
    "coefficient_target": Kind(pmm.Model("size ~ x", family="lognormal", target="sigma*x"), rows=None),
    "average": Kind(pmm.Model("event ~ x", family="bernoulli", target="average"), rows=None),
    "survival": Kind(pmm.Model("Surv(time, died) ~ x", family="weibull", prior="aup"), edit=SLOPE_PRIOR),
    "late_entry": Kind(pmm.Model("Surv(entry, time, died) ~ x", family="weibull")),
    "level_without_events": Kind(pmm.Model("Surv(time, died & (group != 'c')) ~ group", family="lognormal")),
    "interval_censored": Kind(pmm.Model("interval(low, high) ~ x", family="lognormal")),
    "non_detects": Kind(pmm.Model(family="lognormal", prior="aup"), DATA["reading"], None),
    "truncated": Kind(pmm.Model("truncated(size, lower=0.5, upper=9) ~ x", family="lognormal"), edit=SLOPE_PRIOR),
    "truncated_sample": Kind(pmm.Model("truncated(life, lower=0.1) ~ 1", family="weibull", prior="aup"), rows=None),
    "poisson": Kind(pmm.Model(family="poisson"), DATA["count"], None, edit="  rate ~ gamma(20, 10);\n"),
    "lognormal": Kind(pmm.Model(family="lognormal"), DATA["size"], None),
    "weibull": Kind(pmm.Model(family="weibull", prior="aup"), DATA["life"], None),
    "characteristics": Kind(pmm.Model(family="gamma", solver="ode"), DATA["size"], None),
    "multinomial": Kind(pmm.Model(family=pmm.families.Multinomial(3)), np.eye(3)[DATA["grade"]], None),
    "user_sample": Kind(pmm.Model(family=RAYLEIGH), DATA["life"], None),
    "user_regression": Kind(pmm.Model("life ~ x", family=RAYLEIGH)),
    "user_covariates": Kind(pmm.Model("size ~ x", family=SATURATION)),
    "covariate_distribution": Kind(
        pmm.Model("event ~ 0 + x", family="bernoulli", covariates={"x": stats.norm(1, 1)}),
        rows=None,
        options={"method": "quadrature"},
    ),
}


def record_fit(name, fit, rows):
    fit.save(DIRECTORY / f"{name}.nc")
    expected = {
        "predictions": fit.predict(rows).to_dict("list"),
        "draw_means": fit.draws.mean().to_dict(),
        "method": fit.method,
        "engine": fit.engine,
    }
    (DIRECTORY / f"{name}.json").write_text(json.dumps(expected) + "\n")


def main():
    DIRECTORY.mkdir()
    for name, kind in KINDS.items():
        code = kind.model.write_stan(DIRECTORY / f"{name}.stan").read_text()
        arguments = {"seed": 1, **kind.weights, **kind.options}
        record_fit(name, kind.model.fit(kind.data, **arguments), kind.rows)
        if kind.edit:
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                Path("edited.stan").write_text(code.replace("  // Prior\n", "  // Prior\n" + kind.edit))
                record_fit(f"{name}_edited", kind.model.fit(kind.data, stan_file="edited.stan", **arguments), kind.rows)


if __name__ == "__main__":
    main()
