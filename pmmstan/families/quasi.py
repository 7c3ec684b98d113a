"""Quasi-likelihoods, which specify only a mean and a variance. `v` is a row's weight over Pearson's dispersion."""

from dataclasses import replace
from numbers import Real

from pmmstan.errors import ModelError
from pmmstan.families.discrete import BERNOULLI, POISSON
from pmmstan.families.family import Family
from pmmstan.families.metadata import FamilyMetadata, ScipyDistributionSpec, build_glm_metadata

_MAX_VARIANCE_POWER = 5  # above this, powers of typical data overflow or underflow a double


def _build_quasi_family(
    base: Family, name: str, distribution: ScipyDistributionSpec | None = None, variance_power: float | None = None
) -> Family:
    """Return the quasi-likelihood version of `base`. `distribution` overrides its distribution for new draws."""
    assert base.metadata.regression is not None
    regression = replace(
        base.metadata.regression,
        sample_solver="linear",
        total_distribution=distribution or base.metadata.regression.total_distribution,
    )
    metadata = replace(
        base.metadata,
        overdispersed_alternative=None,
        is_quasi_likelihood=True,
        variance_power=variance_power,
        regression=regression,
    )
    return base.replace_attributes(name=name, survival=None, metadata=metadata)


QUASIPOISSON = _build_quasi_family(POISSON, "quasipoisson", variance_power=1.0)
# A proportion's variance is at most the Bernoulli's, which a beta distribution with precision 0.01 approximates.
_BETA_PRECISION = "where_positive(v - 1.01, v - 1, 0.01)"
QUASIBINOMIAL = _build_quasi_family(
    BERNOULLI,
    "quasibinomial",
    ScipyDistributionSpec("beta", {"a": f"p*{_BETA_PRECISION}", "b": f"(1 - p)*{_BETA_PRECISION}"}),
)


def Tweedie(power: float) -> Family:
    """Return the quasi-likelihood of a non-negative response with variance dispersion * mean**`power`.

    Parameters
    ----------
    power
        The variance power, from 1 to 5.

    Returns
    -------
    Family
        A family for use with a regression formula.

    Raises
    ------
    ModelError
        If `power` is not a number from 1 to 5.
    """
    if not (isinstance(power, Real) and 1 <= float(power) <= _MAX_VARIANCE_POWER):
        raise ModelError(f"power={power!r} must be a number from 1 to {_MAX_VARIANCE_POWER}; insurers often take 1.5.")
    p = repr(float(power))
    step = {"builtin": "tweedie", "arguments": {"power": float(power)}}
    if power == 1:
        return QUASIPOISSON.replace_attributes(
            name="tweedie", steps=(step,), metadata=replace(QUASIPOISSON.metadata, is_built_in=True)
        )
    # A mixture of a gamma and the compound Poisson's point mass at 0, with the Tweedie mean and variance.
    nonzero_probability = f"(-expm1(-v*mu**(2 - {p})/(2 - {p})))" if power < 2 else "1"
    scale = f"(mu**({p} - 1)/v + mu - mu/{nonzero_probability})"
    distribution = ScipyDistributionSpec(
        "gamma",
        {"a": f"mu/({nonzero_probability}*{scale})", "scale": scale},
        f"1 - {nonzero_probability}" if power < 2 else None,
    )
    family = Family(
        f"y*mu**(1 - {p})/(1 - {p}) - " + ("log(mu)" if power == 2 else f"mu**(2 - {p})/(2 - {p})"),
        name="tweedie",
        params={"mu": (0, None)},
        support=(0, None),
        mean="mu",
        metadata=FamilyMetadata(
            is_built_in=True,
            is_quasi_likelihood=True,
            variance_power=float(power),
            regression=build_glm_metadata("mu", ("log",), total_distribution=distribution, sample_solver="linear"),
        ),
    )
    return family.replace_attributes(steps=(step,))
