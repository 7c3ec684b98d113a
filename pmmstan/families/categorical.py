"""Ordinal and categorical families. Each level's indicator is Bernoulli, and its probability is the target."""

from dataclasses import replace

from pmmstan.families.discrete import BERNOULLI
from pmmstan.families.family import Family
from pmmstan.families.metadata import RegressionMetadata


def _build_categorical_family(name: str, regression: RegressionMetadata) -> Family:
    return BERNOULLI.replace_attributes(
        name=name, metadata=replace(BERNOULLI.metadata, overdispersed_alternative=None, regression=regression)
    )


ORDINAL = _build_categorical_family(
    "ordinal", RegressionMetadata("p", ("logit", "probit"), sample_solver="linear", level_kind="ordered")
)
CATEGORICAL = _build_categorical_family(
    "categorical", RegressionMetadata("p", ("logit",), sample_solver="linear", level_kind="unordered")
)
