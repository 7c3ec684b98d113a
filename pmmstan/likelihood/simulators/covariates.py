"""The part of a simulated data set that is not the response: covariates, trials and weights."""

from typing import Any

import numpy as np
import pandas as pd

from pmmstan.data.table import convert_to_frame, require_columns
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.families.covariates import CovariateDistribution
from pmmstan.families.distributions import build_distribution
from pmmstan.families.family import Family
from pmmstan.formula.terms import parse_terms
from pmmstan.likelihood.simulators.censoring import get_simulated_columns
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec

TRIALS_COLUMN = "trials"


def get_response_columns(spec: Spec) -> list[str]:
    """Return the columns that a replicate fills: the response, then any column of failures."""
    if spec.censoring is not None:
        return list(get_simulated_columns(spec.censoring).values())
    if spec.formula is None or spec.family.metadata.components:
        return list(map(str, spec.family.response_symbols))
    response = parse_terms(spec.formula.text).response
    if response[0].code is not None:
        raise ModelError(
            f"The response {response[0].label!r} is computed, and a study draws it directly. "
            "Give it a plain name in the formula, as in 'y ~ x'."
        )
    return [expression.columns[0] for expression in response if expression.code is None]


def get_covariate_columns(spec: Spec) -> dict[str, str]:
    """Return the column of each covariate that the model names."""
    if spec.link is not None and spec.formula is not None:
        return {name: name for name in spec.variables}
    return dict(spec.covariate_columns)


def find_parameter_dependent_covariates(spec: Spec) -> dict[str, Family]:
    """Return the covariate distributions that have an unknown parameter, by covariate name."""
    return {
        name: distribution
        for name, distribution in spec.covariate_distributions.items()
        if isinstance(distribution, Family) and distribution.unknowns
    }


def add_binomial_response(spec: Spec, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a binomial response of no successes, if it gives the trials in some other way."""
    if spec.formula is None or len(spec.formula.response) < 2:
        return frame
    successes, *failures = get_response_columns(spec)
    if not failures:
        return frame if successes in frame else frame.assign(**{successes: 0.0})
    if TRIALS_COLUMN in frame and not (successes in frame and failures[0] in frame):
        return frame.assign(**{successes: 0.0, failures[0]: frame[TRIALS_COLUMN]}).drop(
            columns=[TRIALS_COLUMN] * (TRIALS_COLUMN not in (*spec.formula.variables, successes, *failures))
        )
    return frame


def build_fixed_covariates(spec: Spec, design: Any, row_count: int | None) -> pd.DataFrame | None:
    """Return `design` with its rows recycled to `row_count`, or None if each replicate draws its covariates."""
    if design is None:
        if spec.covariate_distributions:
            return None
        if required_columns := get_covariate_columns(spec).values():
            raise ModelError(
                f"The model needs values of {format_names(required_columns)}. Pass them as design=, or "
                "give Model their "
                "distributions as covariates=."
            )
        return pd.DataFrame(index=pd.RangeIndex(row_count or 0))
    if dependent_covariates := find_parameter_dependent_covariates(spec):
        raise ModelError(
            f"The distribution of {format_names(dependent_covariates)} has an unknown parameter, so its values are "
            "data, and must be drawn. Pass n, not design."
        )
    frame = add_binomial_response(spec, convert_to_frame(design))
    if len(frame) == 0:
        raise DataError("The design has no rows. Give at least one.")
    require_columns(frame, get_covariate_columns(spec).values())
    return frame.take(np.arange(row_count or len(frame)) % len(frame)).reset_index(drop=True)


def draw_covariates(
    spec: Spec, unknowns: dict[str, float], row_count: int, generator: np.random.Generator
) -> pd.DataFrame:
    """Return `row_count` rows from the model's covariate distributions."""

    def draw_column(distribution: CovariateDistribution | Family) -> Array:
        if isinstance(distribution, CovariateDistribution):
            return distribution.scipy_distribution.rvs(row_count, random_state=generator)
        return draw_iid_sample(
            distribution, {symbol: unknowns[symbol.name] for symbol in distribution.unknowns}, row_count, generator
        )

    columns = get_covariate_columns(spec)
    return pd.DataFrame(
        {columns[name]: draw_column(distribution) for name, distribution in spec.covariate_distributions.items()}
    )


def draw_iid_sample(family: Family, values: dict[Any, Any], draw_count: int, generator: np.random.Generator) -> Array:
    """Return `draw_count` draws at one parameter value, for which a tabulated distribution needs only one table."""
    uniforms = generator.uniform(np.finfo(float).tiny, 1, draw_count)
    return np.ravel(build_distribution(family, family.constants | values).ppf(uniforms))
