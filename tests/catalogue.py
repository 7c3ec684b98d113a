"""A model of every kind that the package emits a program for, with data that suit it."""

from functools import cache

import numpy as np
import pandas as pd
from programs import MICHAELIS_MENTEN, POSITIVE, RAYLEIGH
from scipy import special, stats

import pmmstan as pmm

F = pmm.families
ROWS = 60
_SAMPLES = {
    "normal": stats.norm(3, 1),
    "lognormal": stats.lognorm(0.5),
    "exponential": stats.expon(scale=2),
    "gamma": stats.gamma(4),
    "inverse_gaussian": stats.invgauss(0.2, scale=10),
    "weibull": stats.weibull_min(2, scale=3),
    "gumbel": stats.gumbel_r(1, 2),
    "logistic": stats.logistic(1, 2),
    "student_t": stats.t(4, 1, 2),
    "beta": stats.beta(2, 3),
    "pareto": stats.pareto(4),
    "generalized_pareto": stats.genpareto(0.1, scale=2),
    "bernoulli": lambda x: stats.bernoulli(special.expit(x - 1)),
    "binomial": lambda x: stats.binom(3, special.expit(x - 1)),
    "poisson": lambda x: stats.poisson(np.exp(x)),
    "geometric": stats.geom(0.3, loc=-1),
    "negative_binomial": stats.nbinom(2, 0.3),
    "loglogistic": stats.fisk(5, scale=2),
    "gev": stats.genextreme(-0.1, 3, 2),
    "ordinal": lambda x: stats.binom(3, special.expit(x - 1)),
    "categorical": lambda x: stats.binom(2, special.expit(x - 1)),
    "quasipoisson": stats.nbinom(2, 0.3),
    "quasibinomial": stats.beta(2, 3),
    "tweedie": stats.nbinom(1, 0.3),
}
_WITH_ZEROS = {
    "zero_inflated_poisson": "poisson",
    "zero_inflated_negative_binomial": "negative_binomial",
    "hurdle_lognormal": "lognormal",
    "hurdle_gamma": "gamma",
}
FAMILIES = {name: make() for name, make in F.BUILT_IN_CONSTRUCTORS.items()}
FAMILIES |= {"pareto": F.Pareto(scale=1), "binomial": F.Binomial(trials=3), "tweedie": F.Tweedie(1.5)}


def draw_covariate(row_count):
    return np.random.default_rng(0).normal(1, 0.5, row_count)


def sample(name, row_count=ROWS):
    if name in _WITH_ZEROS:
        data = sample(_WITH_ZEROS[name], row_count)
        return data.assign(y=data["y"] * (np.arange(row_count) % 3 > 0))
    x, source = draw_covariate(row_count), _SAMPLES[name]
    return pd.DataFrame({"x": x, "y": (source if hasattr(source, "rvs") else source(x)).rvs(row_count, random_state=1)})


def _typed(density, *names):
    return pmm.Family(density, params=dict.fromkeys(names, POSITIVE), support=POSITIVE)


NEED_FORMULA = ("ordinal", "categorical", "quasipoisson", "quasibinomial", "tweedie")


def build_independent(row_count):
    return {
        name: ({"family": family}, sample(name, row_count)["y"])
        for name, family in FAMILIES.items()
        if name not in NEED_FORMULA
    }


def build_regressions(row_count):
    return {
        f"{name} {link}": ({"formula": "y ~ x", "family": family, "link": link}, sample(name, row_count))
        for name, family in FAMILIES.items()
        for link in (family.metadata.regression.links if family.metadata.regression else ())
    }


def build_others(row_count):
    x = draw_covariate(row_count)
    saturating = pd.DataFrame(
        {"x": np.exp(x - 2), "y": 5 * special.expit(x - 1) + stats.norm.rvs(0, 0.1, row_count, random_state=1)}
    )
    return {
        **{
            f"{name} average": (arguments | {"target": "average"}, data)
            for name, (arguments, data) in build_regressions(row_count).items()
            if name.split()[0] in ("normal", "lognormal", "poisson", "weibull", "hurdle_gamma")
            or name in ("gamma inverse", "bernoulli logit")
        },
        **{
            f"{name} with a formula for {other}": (
                {"formula": "y ~ x", "family": name, "formulas": {other: "~ x"}},
                sample(name, row_count),
            )
            for name, other in [
                ("lognormal", "sigma"),
                ("negative_binomial", "size"),
                ("hurdle_gamma", "zero"),
                ("gev", "shape"),
            ]
        },
        **{
            f"{name} row quantile": (
                {"formula": "y ~ x", "family": name, "target": pmm.targets.quantile(0.9)},
                sample(name, row_count),
            )
            for name in ("student_t", "gamma", "beta", "hurdle_lognormal")
        },
        "typed regression": ({"formula": "y ~ x", "family": RAYLEIGH}, sample("weibull", row_count)),
        **{
            f"{name} by ode": ({"family": name, "solver": "ode"}, sample(name, row_count)["y"])
            for name in ("gamma", "weibull")
        },
        "fixed dispersion": ({"formula": "y ~ x", "family": F.Gamma(shape=2)}, sample("gamma", row_count)),
        "coefficient target": (
            {"formula": "y ~ x", "family": "lognormal", "target": "sigma*x"},
            sample("lognormal", row_count),
        ),
        "quantile": ({"family": "gumbel", "target": pmm.targets.quantile(0.9)}, sample("gumbel", row_count)["y"]),
        "row exceedance": (
            {"formula": "y ~ x", "family": "normal", "target": pmm.targets.exceedance(4)},
            sample("normal", row_count),
        ),
        "nonlinear": ({"family": MICHAELIS_MENTEN}, saturating),
        "nonlinear over a law": ({"family": MICHAELIS_MENTEN, "covariates": {"x": stats.uniform()}}, saturating),
        "discrete law": (
            {"formula": "y ~ 0 + x", "family": "poisson", "covariates": {"x": stats.binom(4, 0.3)}},
            sample("poisson", row_count),
        ),
        "observed rows": (
            {"formula": "y ~ 0 + x", "family": "bernoulli", "link": "probit", "target": "average"},
            sample("bernoulli", row_count),
        ),
        "series": ({"family": F.NegativeBinomial(mu=4), "target": "size"}, sample("negative_binomial", row_count)["y"]),
        "vector": ({"family": F.MultivariateNormal(np.eye(3))}, stats.norm.rvs(size=(row_count, 3), random_state=1)),
        "counts": (
            {"family": F.Multinomial(3, 5)},
            stats.multinomial.rvs(5, [0.2, 0.3, 0.5], row_count, random_state=1),
        ),
        "weibull shape": ({"family": F.Weibull(scale=3), "target": "shape"}, sample("weibull", row_count)["y"]),
        "gamma shape": ({"family": F.Gamma(mu=4), "target": "shape"}, sample("gamma", row_count)["y"]),
        "beta shape": ({"family": F.Beta(beta=3)}, sample("beta", row_count)["y"]),
        "typed rayleigh": ({"family": RAYLEIGH}, sample("weibull", row_count)["y"]),
        "typed lindley": (
            {"family": _typed("2*log(a) - log1p(a) + log1p(y) - a*y", "a")},
            sample("exponential", row_count)["y"],
        ),
        "typed log-logistic": (
            {"family": _typed("log(a/b) + (a - 1)*log(y/b) - 2*log(1 + (y/b)**a)", "a", "b")},
            sample("gamma", row_count)["y"],
        ),
        "typed gompertz": (
            {"family": _typed("log(a*b) + a*y - b*expm1(a*y)", "a", "b")},
            sample("weibull", row_count)["y"][:25],
        ),
    }


def censored(name, row_count=ROWS):
    """Both tails are censored, and every eighth row of the rest is known only to an interval."""
    data = sample(name, row_count)
    y, low, high = data["y"], *data["y"].quantile([0.15, 0.95], interpolation="lower")
    wide = (np.arange(row_count) % 8 == 0) & (y > low) & (y < high)
    above = y.where(~wide, high).clip(lower=low).where(y <= high)
    below = y.where(~wide, low + FAMILIES[name].discrete).clip(upper=high + FAMILIES[name].discrete).where(y > low)
    return data.assign(low=below, high=above)


def build_censored(row_count):
    lives = sample("weibull", row_count).assign(
        time=lambda data: data["y"].clip(upper=3.5),
        died=lambda data: data["y"] < 3.5,
        entry=lambda data: data["y"].min() * (data["x"] > 1),
    )
    return {
        **{
            f"censored {name}": (
                {"formula": f"interval(low, high) ~ {'x' if family.metadata.regression else 1}", "family": family},
                censored(name, row_count),
            )
            for name, family in FAMILIES.items()
            if family.survival
        },
        **{
            f"censored {name} sample": ({"formula": "censored(time, right=died == 0) ~ 1", "family": name}, lives)
            for name in ("weibull", "exponential", "student_t")
        },
        "late entry": (
            {"formula": "Surv(entry, time, died) ~ x", "family": "weibull", "target": pmm.targets.limited_mean(3)},
            lives,
        ),
        "truncated": ({"formula": "truncated(y, lower=0.01, upper=9) ~ x", "family": "lognormal"}, lives),
        "truncated sample": ({"formula": "truncated(y, lower=0.01) ~ 1", "family": "weibull"}, lives),
        "level without events": (
            {"formula": "Surv(time, died & (x < 1.6)) ~ I(x > 1.6)", "family": "lognormal"},
            lives,
        ),
        "layer of a sample": ({"family": "gamma", "target": pmm.targets.layer(3, 6)}, sample("gamma", row_count)["y"]),
        "limited mean by quadrature": (
            {"formula": "y ~ x", "family": "loglogistic", "target": pmm.targets.limited_mean(3)},
            lives,
        ),
    }


@cache
def build_catalogue(row_count):
    """For each name, the arguments of `Model` and the data."""
    parts = (build(row_count) for build in (build_independent, build_regressions, build_others, build_censored))
    return {name: entry for part in parts for name, entry in part.items()}


INDEPENDENT, REGRESSIONS, EVERY = build_independent(ROWS), build_regressions(ROWS), build_catalogue(ROWS)
