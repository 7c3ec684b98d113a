"""Families whose observation is a vector. In natural parameters a flat prior matches every component."""

from itertools import combinations_with_replacement
from numbers import Integral
from typing import Any

import numpy as np

from pmmstan.errors import ModelError
from pmmstan.families.family import MAX_PARAMETER_COUNT, Family
from pmmstan.families.metadata import ClosedFormPrior, Component, FamilyMetadata, ScipyDistributionSpec
from pmmstan.numerics.arrays import Array
from pmmstan.symbolic.numpy_values import evaluate_stacked

_FLAT_PRIORS = dict.fromkeys(("pmm", "aup"), ClosedFormPrior("0"))


def Multinomial(categories: int, trials: int = 1) -> Family:
    """Return the multinomial family, whose parameters are log odds against the last category.

    Parameters
    ----------
    categories
        The number of categories, from 3 to 9. The data has one column of counts for each.
    trials
        The sum of each row of counts.

    Returns
    -------
    Family
        A family in `log_odds1`, `log_odds2`, ...

    Raises
    ------
    ModelError
        If `categories` is not an integer from 3 to 9, or `trials` is not positive.
    """
    if not (isinstance(categories, Integral) and 3 <= categories <= MAX_PARAMETER_COUNT + 1):
        raise ModelError(f"categories={categories!r} must be from 3 to {MAX_PARAMETER_COUNT + 1}; for 2, use Binomial.")
    log_odds_names = [f"log_odds{k + 1}" for k in range(categories - 1)]
    log_total = f"log1p({' + '.join(f'exp({name})' for name in log_odds_names)})"
    probabilities = [f"exp({name} - {log_total})" for name in [*log_odds_names, "0"]]
    linear_term = " + ".join(f"y{k + 1}*{name}" for k, name in enumerate(log_odds_names))
    log_coefficient = "lgamma(trials + 1)" + "".join(f" - lgamma(y{k + 1} + 1)" for k in range(categories))
    components = tuple(
        Component(f"trials*{p}", ScipyDistributionSpec("binom", {"n": "trials", "p": p})) for p in probabilities
    )
    family = Family(
        f"{log_coefficient} + {linear_term} - trials*{log_total}",
        name="multinomial",
        params=dict.fromkeys(log_odds_names, (None, None)) | {"trials": (0, None)},
        support=(0, "trials"),
        discrete=True,
        metadata=FamilyMetadata(
            is_built_in=True,
            components=components,
            total_parameter="trials",
            required_fixed_parameters=("trials",),
            closed_form_priors=_FLAT_PRIORS,
        ),
    )
    step = {"builtin": "multinomial", "arguments": {"categories": int(categories), "trials": float(trials)}}
    return family.fix(trials=trials).replace_attributes(steps=(step,))


def MultivariateNormal(covariance: Any) -> Family:
    """Return the multivariate normal family with unknown means and a known covariance matrix.

    Parameters
    ----------
    covariance
        A symmetric positive definite matrix of dimension 2 to 8.

    Returns
    -------
    Family
        A family in `mu1`, `mu2`, ...

    Raises
    ------
    ModelError
        If `covariance` has an invalid shape, or is not symmetric and positive definite.
    """
    matrix = np.atleast_2d(np.asarray(covariance, dtype=float))
    dimension = len(matrix)
    if matrix.shape != (dimension, dimension) or not 2 <= dimension <= MAX_PARAMETER_COUNT:
        raise ModelError(f"covariance has shape {matrix.shape}; it must be square, of size 2 to {MAX_PARAMETER_COUNT}.")
    if not (np.allclose(matrix, matrix.T) and np.linalg.eigvalsh(matrix)[0] > 0):
        raise ModelError("covariance must be symmetric and positive definite.")
    precision = np.linalg.inv(matrix)
    pairs = list(combinations_with_replacement(range(1, dimension + 1), 2))
    fixed_values = {f"precision{j}{k}": precision[j - 1, k - 1] for j, k in pairs}
    fixed_values |= {f"sigma{k + 1}": np.sqrt(matrix[k, k]) for k in range(dimension)}
    fixed_values["log_constant"] = -np.linalg.slogdet(2 * np.pi * matrix)[1] / 2
    terms = (f"precision{j}{k}*(y{j} - mu{j})*(y{k} - mu{k})/{1 + (j == k)}" for j, k in pairs)
    means = [f"mu{k + 1}" for k in range(dimension)]
    components = (
        Component(mu, ScipyDistributionSpec("norm", {"loc": mu, "scale": f"sigma{k + 1}"}))
        for k, mu in enumerate(means)
    )
    family = Family(
        " - ".join(["log_constant", *terms]),
        name="multivariate_normal",
        params=dict.fromkeys([*means, *fixed_values], (None, None)),
        support=(None, None),
        metadata=FamilyMetadata(is_built_in=True, components=tuple(components), closed_form_priors=_FLAT_PRIORS),
    )
    step = {"builtin": "multivariate_normal", "arguments": {"covariance": matrix.tolist()}}
    return family.fix(**fixed_values).replace_attributes(steps=(step,))


def draw_vectors(family: Family, parameters: Array, generator: np.random.Generator) -> Array:
    """Draw one vector observation for each row of `parameters`."""
    values = family.constants | dict(zip(family.unknowns, parameters.T, strict=True))
    means = evaluate_stacked(
        [family.parse_expression(component.mean) for component in family.metadata.components], values
    )
    if family.discrete:
        return generator.multinomial(int(family.fixed_values["trials"]), means / means.sum(1, keepdims=True)).astype(
            float
        )
    covariance = family.steps[0]["arguments"]["covariance"]
    return means + generator.multivariate_normal(np.zeros(means.shape[1]), covariance, len(means))
