"""Zero-inflated and hurdle families: 0 with probability `zero`, and otherwise a draw from a base family."""

from dataclasses import replace

from pmmstan.families.continuous import GAMMA, LOGNORMAL
from pmmstan.families.discrete import NEGATIVE_BINOMIAL, POISSON
from pmmstan.families.family import Family
from pmmstan.families.metadata import FamilyMetadata, RegressionMetadata
from pmmstan.symbolic.parser import format_expression


def _build_zero_inflated_family(base: Family, name: str, overdispersed_alternative: str | None = None) -> Family:
    """Return the mixture of `base` and a point mass at 0."""
    scipy_spec, regression = base.metadata.scipy_distribution, base.metadata.regression
    assert scipy_spec is not None and regression is not None
    log_mass_at_zero, quantile = "log(zero)", None
    if base.discrete:
        base_log_mass = format_expression(base.parse_expression(base.log_density).subs(base.response_symbols[0], 0))
        log_mass_at_zero += f" + log1p_exp(log(1 - zero) - log(zero) + {base_log_mass})"
    elif base.quantile:
        base_quantile = base.quantile.replace("q)", "(q - zero)/(1 - zero))")
        quantile = f"where_positive(q - zero, {base_quantile}, 0)"
    return Family(
        f"where_positive(y, log(1 - zero) + {base.log_density}, {log_mass_at_zero})",
        name=name,
        params=base.params | {"zero": (0, 1)},
        support=base.support,
        discrete=base.discrete,
        mean=f"(1 - zero)*({base.mean})",
        quantile=quantile,
        survival=f"(1 - zero)*({base.survival})",
        metadata=FamilyMetadata(
            scipy_distribution=replace(scipy_spec, zero_probability="zero"),
            stan_distribution=base.metadata.stan_distribution,
            overdispersed_alternative=overdispersed_alternative,
            partial_mean=f"(1 - zero)*({base.metadata.partial_mean})",
            boundary_parameter=base.metadata.boundary_parameter,
            regression=RegressionMetadata(regression.parameter, regression.links[:1], sample_solver="linear"),
        ),
    )


ZERO_INFLATED_POISSON = _build_zero_inflated_family(
    POISSON, "zero_inflated_poisson", overdispersed_alternative="'zero_inflated_negative_binomial'"
)
ZERO_INFLATED_NEGATIVE_BINOMIAL = _build_zero_inflated_family(NEGATIVE_BINOMIAL, "zero_inflated_negative_binomial")
HURDLE_LOGNORMAL = _build_zero_inflated_family(LOGNORMAL, "hurdle_lognormal")
HURDLE_GAMMA = _build_zero_inflated_family(GAMMA, "hurdle_gamma")
