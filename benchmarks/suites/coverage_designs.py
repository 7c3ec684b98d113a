"""The designs of the coverage suite: simulated data and true values, computed without pmmstan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

SLOPE, LEVEL_EFFECT_SD = 0.3, 0.3  # on the link scale; x is standard normal
TRIAL_COUNT = 4
THRESHOLDS = np.array([-1.1, 0, 1.1])  # four ordinal categories of about equal probability
SCORED_CATEGORIES = (2, 4)  # an interior and an extreme category
MAX_CENSORING_TIME = 3.5  # uniform censoring times, which censor about 30% of the Weibull rows


@dataclass(frozen=True)
class OrdinalDistribution:
    """The cumulative logit model, with categories numbered from 1."""

    eta: np.ndarray

    def pmf(self, category: int) -> np.ndarray:
        bounds = np.r_[-np.inf, THRESHOLDS, np.inf]
        return special.expit(bounds[category] - self.eta) - special.expit(bounds[category - 1] - self.eta)

    def rvs(self, random_state: np.random.Generator) -> np.ndarray:
        return np.digitize(random_state.logistic(self.eta), THRESHOLDS) + 1


@dataclass(frozen=True)
class Family:
    build_distribution: Callable[[np.ndarray], Any]  # from the linear predictor to a frozen SciPy distribution
    intercept: float
    dispersion: dict[str, float] = field(default_factory=dict)  # those that summary() gives an interval for
    is_discrete: bool = False
    response: str = "y"
    trial_count: int = 1


FAMILIES = {
    "normal": Family(lambda eta: stats.norm(eta, 1), 5, {"sigma": 1}),
    "lognormal": Family(lambda eta: stats.lognorm(0.9, scale=np.exp(eta)), 0, {"sigma": 0.9}),
    "gamma": Family(lambda eta: stats.gamma(2, scale=np.exp(eta) / 2), 0, {"shape": 2}),
    "poisson": Family(lambda eta: stats.poisson(np.exp(eta)), np.log(2), is_discrete=True),
    "binomial": Family(
        lambda eta: stats.binom(TRIAL_COUNT, special.expit(eta)),
        special.logit(0.2),
        is_discrete=True,
        response="y + I(trials - y)",
        trial_count=TRIAL_COUNT,
    ),
    "negative_binomial": Family(
        lambda eta: stats.nbinom(2, 2 / (2 + np.exp(eta))), np.log(4), {"size": 2}, is_discrete=True
    ),
    # A negative binomial with p = 1/2 has a variance of twice its mean.
    "quasipoisson": Family(lambda eta: stats.nbinom(np.exp(eta), 0.5), np.log(4), is_discrete=True),
    "weibull": Family(
        lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)), 0, {"shape": 1.5}, response="Surv(y, died)"
    ),
    "ordinal": Family(OrdinalDistribution, 0, is_discrete=True),
}


@dataclass(frozen=True)
class Design:
    """The model `y ~ C(g) + x`. Covariates and parameters are fixed, and only the responses vary between data sets.

    Where a method takes `category`, that is an ordinal category, or None for any other family.
    """

    family_name: str
    level_count: int
    rows_per_parameter: int

    @property
    def name(self) -> str:
        return f"{self.family_name}-{self.level_count}levels-{self.rows_per_parameter}rows"

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def formula(self) -> str:
        return f"{self.family.response} ~ C(g) + x"

    @property
    def categories(self) -> tuple[int | None, ...]:
        return SCORED_CATEGORIES if self.family_name == "ordinal" else (None,)

    @cached_property
    def level_effects(self) -> np.ndarray:
        quantiles = stats.norm.ppf((np.arange(self.level_count) + 0.5) / self.level_count, scale=LEVEL_EFFECT_SD)
        return np.random.default_rng(0).permutation(quantiles)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        # The coefficients of the other levels, and the parameters that get_true_parameters lists beside one of them.
        parameter_count = self.level_count - 2 + len(self.get_true_parameters(1))
        row_count = self.level_count * round(self.rows_per_parameter * parameter_count / self.level_count)
        x = np.random.default_rng(1).normal(size=row_count)
        rows = pd.DataFrame({"g": np.arange(row_count) % self.level_count, "x": (x - x.mean()) / x.std()})
        return rows.assign(trials=self.family.trial_count) if self.family.trial_count > 1 else rows

    def get_true_parameters(self, level: int) -> dict[str, float]:
        """Return the parameters by their names in summary(), with only `level` among the factor's coefficients."""
        intercept = self.family.intercept + self.level_effects[0]
        parameters = {f"C(g)[T.{level}]": self.level_effects[level] - self.level_effects[0], "x": SLOPE}
        if self.family_name == "ordinal":
            return parameters | {f"cut: {k}|{k + 1}": value - intercept for k, value in enumerate(THRESHOLDS, 1)}
        return parameters | {"Intercept": intercept} | self.family.dispersion

    def build_distribution(self, rows: pd.DataFrame) -> Any:
        eta = self.family.intercept + self.level_effects[rows["g"]] + SLOPE * rows["x"].to_numpy()
        return self.family.build_distribution(eta)

    def compute_means(self, rows: pd.DataFrame, category: int | None) -> np.ndarray:
        """Return each row's mean, which for a binomial is per trial."""
        distribution = self.build_distribution(rows)
        return distribution.pmf(category) if category else distribution.mean() / self.family.trial_count

    def draw_observations(self, rows: pd.DataFrame, category: int | None, generator: np.random.Generator) -> np.ndarray:
        """Draw an uncensored observation for each row, on the scale of `compute_means`."""
        y = np.atleast_1d(self.build_distribution(rows).rvs(random_state=generator))
        return (y == category).astype(float) if category else y / self.family.trial_count

    def draw_data_set(self, generator: np.random.Generator) -> pd.DataFrame:
        y = self.build_distribution(self.covariates).rvs(random_state=generator)
        if self.family_name == "weibull":
            censoring_times = generator.uniform(0, MAX_CENSORING_TIME, len(y))
            return self.covariates.assign(y=np.minimum(y, censoring_times), died=y < censoring_times)
        if self.family_name == "ordinal":
            y = pd.Categorical(y, categories=range(1, len(THRESHOLDS) + 2), ordered=True)
        return self.covariates.assign(y=y)


# The shift that accumulates over levels is largest with few rows in each, so 30 levels get only the smaller size.
SIZES = ((2, 5), (2, 20), (30, 5))  # levels, and rows for each parameter
DESIGNS = [Design(family_name, *size) for family_name in FAMILIES for size in SIZES]
