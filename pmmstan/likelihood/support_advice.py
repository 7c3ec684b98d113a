"""Error messages for the common causes of a response outside the family's support."""

from pmmstan.data.design import Design
from pmmstan.data.model_frame import ModelFrame
from pmmstan.families.family import Family
from pmmstan.families.links import get_per_trial_family
from pmmstan.formula.quoting import quote_column_name
from pmmstan.numerics.arrays import Array
from pmmstan.spec import Spec, format_model_call


def format_support_advice(spec: Spec, data: ModelFrame, is_invalid: Array) -> tuple[str, str] | None:
    """Return the family's requirement and a remedy for the rows in `is_invalid`, or None if the cause is unknown."""
    family, name = spec.family, data.response_name
    response = quote_column_name(name) if name in data.frame else name
    terms = spec.formula.text.partition("~")[2].strip() if spec.formula and spec.link else "1"
    if family.discrete:
        is_binomial = (
            isinstance(data, Design) and get_per_trial_family(family).support_bounds == (0, 1) and data.trials is None
        )
        return _format_binomial_advice(data, is_invalid, response, terms) if is_binomial else None
    if (
        data.y.ndim > 1
        or family.support_bounds[0] != 0
        or family.support_bounds[1].is_finite
        or data.y[is_invalid].any()
    ):
        return None
    rows = f"data[data[{name!r}] > 0]" if name in data.frame else f"the rows where {name} is above 0"
    return (
        f"The {family.name} family needs values above 0",
        f"If the zeros are real, use 'hurdle_lognormal', 'hurdle_gamma' or families.Tweedie(1.5). "
        f"Or fit this model to {rows}, and the probability of a value above 0 with "
        f"{format_model_call(f'I({response} > 0) ~ {terms}', 'bernoulli')}; the overall mean is the "
        "product of the two. "
        "If they represent missing values, make them NaN.",
    )


def format_censored_advice(family: Family, y: Array, is_invalid: Array) -> tuple[str, str] | None:
    """Return the requirement and a remedy for zeros among the exact values `y` of a censored response, or None."""
    if family.discrete or family.support_bounds[0] != 0 or y[is_invalid].any():
        return None
    return (
        f"The {family.name} family needs exact values above 0",
        'If these only mean "less than the smallest that can be recorded", censor them there, as in "<0.5" or '
        "interval(0, 0.5). If they are real, use 'hurdle_lognormal' or 'hurdle_gamma'.",
    )


def _format_binomial_advice(data: ModelFrame, is_invalid: Array, response: str, terms: str) -> tuple[str, str]:
    weights = data.weight_columns[1]
    trials = weights or "trials"
    successes = response if (data.y[is_invalid] > 1).all() else "successes"
    count_call = format_model_call(f"{successes} + I({quote_column_name(trials)} - {successes}) ~ {terms}", "binomial")
    proportion_call = f"{format_model_call(f'{response} ~ {terms}', 'binomial')}.fit(data, var_weights={trials!r})"
    requirement = (
        f"proportions that each determine one integer count out of {weights!r}"
        if weights
        else "0 or 1, or else the trials"
    )
    return (
        f"A binomial response needs {requirement}",
        f"Give counts as {count_call}, or proportions from 0 to 1, with enough digits to determine the count, "
        f"as {proportion_call}.",
    )
