"""The built-in families. A keyword argument fixes a parameter: `LogNormal(sigma=1)`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pmmstan.errors import ModelError, format_names
from pmmstan.families import categorical, continuous, discrete, quasi, zero_inflated
from pmmstan.families.family import Family
from pmmstan.families.multivariate import Multinomial, MultivariateNormal
from pmmstan.families.quasi import Tweedie

BUILT_IN_CONSTRUCTORS: dict[str, Callable[..., Family]] = {}


def _register_family(family: Family) -> Callable[..., Family]:
    """Add a constructor for `family` to `BUILT_IN_CONSTRUCTORS` and return it."""
    step = {"builtin": family.name, "arguments": {}}
    built_in_family = family.replace_attributes(steps=(step,), metadata=replace(family.metadata, is_built_in=True))

    def construct_family(**fixed_values: float) -> Family:
        return built_in_family.fix(**fixed_values)

    construct_family.__doc__ = (
        f"Return the {family.name} family, with log density {family.log_density}.\n\n"
        f"Parameters\n----------\n{', '.join(family.params)} : float, optional\n"
        "    Fixed values, by keyword. The remaining parameters are estimated.\n\n"
        "Returns\n-------\nFamily\n\n"
        "Raises\n------\nModelError\n    If a keyword is not a parameter, or its value is out of bounds.\n"
    )
    BUILT_IN_CONSTRUCTORS[family.name] = construct_family
    return construct_family


Normal = _register_family(continuous.NORMAL)
LogNormal = _register_family(continuous.LOGNORMAL)
Exponential = _register_family(continuous.EXPONENTIAL)
Gamma = _register_family(continuous.GAMMA)
InverseGaussian = _register_family(continuous.INVERSE_GAUSSIAN)
Weibull = _register_family(continuous.WEIBULL)
Gumbel = _register_family(continuous.GUMBEL)
Logistic = _register_family(continuous.LOGISTIC)
StudentT = _register_family(continuous.STUDENT_T)
Beta = _register_family(continuous.BETA)
Pareto = _register_family(continuous.PARETO)
GeneralizedPareto = _register_family(continuous.GENERALIZED_PARETO)
Bernoulli = _register_family(discrete.BERNOULLI)
Binomial = _register_family(discrete.BINOMIAL)
Poisson = _register_family(discrete.POISSON)
Geometric = _register_family(discrete.GEOMETRIC)
NegativeBinomial = _register_family(discrete.NEGATIVE_BINOMIAL)
LogLogistic = _register_family(continuous.LOGLOGISTIC)
GEV = _register_family(continuous.GEV)
ZeroInflatedPoisson = _register_family(zero_inflated.ZERO_INFLATED_POISSON)
ZeroInflatedNegativeBinomial = _register_family(zero_inflated.ZERO_INFLATED_NEGATIVE_BINOMIAL)
HurdleLogNormal = _register_family(zero_inflated.HURDLE_LOGNORMAL)
HurdleGamma = _register_family(zero_inflated.HURDLE_GAMMA)
QuasiPoisson = _register_family(quasi.QUASIPOISSON)
QuasiBinomial = _register_family(quasi.QUASIBINOMIAL)
Ordinal = _register_family(categorical.ORDINAL)
Categorical = _register_family(categorical.CATEGORICAL)

_CONSTRUCTORS_WITH_ARGUMENTS: dict[str, Callable[..., Family]] = {
    "tweedie": Tweedie,
    "multinomial": Multinomial,
    "multivariate_normal": MultivariateNormal,
}


def resolve_family(family: Any) -> Family:
    """Return the `Family` for `family`, which is an instance, a built-in name or an uncalled constructor."""
    if isinstance(family, Family):
        return family
    if family in list(BUILT_IN_CONSTRUCTORS.values()):
        return family()
    if isinstance(family, str) and family in BUILT_IN_CONSTRUCTORS:
        return BUILT_IN_CONSTRUCTORS[family]()
    raise ModelError(
        f"Unknown family {family!r}. Use one of {format_names(BUILT_IN_CONSTRUCTORS)}, "
        "families.Tweedie(power), families.Multinomial(categories), "
        "families.MultivariateNormal(covariance), or a Family."
    )


def rebuild_family(steps: Sequence[dict[str, Any]]) -> Family:
    """Rebuild a family from its saved `Family.steps`."""
    first_step, *later_steps = steps
    if "builtin" in first_step:
        family = (BUILT_IN_CONSTRUCTORS | _CONSTRUCTORS_WITH_ARGUMENTS)[first_step["builtin"]](
            **first_step["arguments"]
        )
    else:
        family = Family(**first_step["declare"])
    for step in later_steps:
        family = family.fix(**step["fix"]) if "fix" in step else family.reparameterize(**step["reparameterize"])
    return family
