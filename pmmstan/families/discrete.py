"""The built-in discrete families."""

from pmmstan.families.family import Family
from pmmstan.families.metadata import FamilyMetadata, ScipyDistributionSpec, StanDistributionSpec, build_glm_metadata

POSITIVE, PROBABILITY = (0, None), (0, 1)

_BINOMIAL_REGRESSION = build_glm_metadata(
    "p", ("logit", "probit", "cloglog"), total_distribution=ScipyDistributionSpec("binom", {"n": "v", "p": "p"})
)

BERNOULLI = Family(
    "y*log(p) + (1 - y)*log(1 - p)",
    name="bernoulli",
    params={"p": PROBABILITY},
    support=(0, 1),
    discrete=True,
    mean="p",
    metadata=FamilyMetadata(
        scipy_distribution=ScipyDistributionSpec("bernoulli", {"p": "p"}),
        stan_distribution=StanDistributionSpec("bernoulli", ("p",)),
        regression=_BINOMIAL_REGRESSION,
        overdispersed_alternative="'quasibinomial'",
    ),
)

BINOMIAL = Family(
    "lchoose(trials, y) + y*log(p) + (trials - y)*log(1 - p)",
    name="binomial",
    params={"p": PROBABILITY, "trials": POSITIVE},
    support=(0, "trials"),
    discrete=True,
    mean="trials*p",
    metadata=FamilyMetadata(
        scipy_distribution=ScipyDistributionSpec("binom", {"n": "trials", "p": "p"}),
        stan_distribution=StanDistributionSpec("binomial", ("trials", "p")),
        required_fixed_parameters=("trials",),
        regression=_BINOMIAL_REGRESSION,
        overdispersed_alternative="'quasibinomial'",
    ),
)

POISSON = Family(
    "y*log(rate) - rate - lgamma(y + 1)",
    name="poisson",
    params={"rate": POSITIVE},
    support=POSITIVE,
    discrete=True,
    mean="rate",
    survival="1 - gamma_q(floor(t) + 1, rate)",
    metadata=FamilyMetadata(
        partial_mean="rate*gamma_q(floor(t) + 1, rate) - exp((floor(t) + 1)*log(rate) - rate - lgamma(floor(t) + 1))",
        scipy_distribution=ScipyDistributionSpec("poisson", {"mu": "rate"}),
        stan_distribution=StanDistributionSpec("poisson", ("rate",)),
        overdispersed_alternative="'negative_binomial' or 'quasipoisson'",
        regression=build_glm_metadata(
            "rate", ("log",), total_distribution=ScipyDistributionSpec("poisson", {"mu": "v*rate"})
        ),
    ),
)

GEOMETRIC = Family(
    "log(p) + y*log(1 - p)",
    name="geometric",
    params={"p": PROBABILITY},
    support=POSITIVE,
    discrete=True,
    mean="(1 - p)/p",
    survival="exp((floor(t) + 1)*log(1 - p))",
    metadata=FamilyMetadata(
        partial_mean="(p - 1)/p*expm1(floor(t)*log(1 - p)) - floor(t)*exp((floor(t) + 1)*log(1 - p))",
        scipy_distribution=ScipyDistributionSpec("geom", {"p": "p", "loc": "-1"}),
        stan_distribution=StanDistributionSpec("neg_binomial", ("1", "p/(1-p)")),
    ),
)

# The information about size is an infinite sum over counts, which is slow for large means and
# suffers cancellation near the Poisson limit. Fisher's series for it equals this integral, which has neither problem.
_SERIES_NUMERATOR = "(-mu*expm1(-u/size))"
_SERIES_RATIO = f"({_SERIES_NUMERATOR}/(mu + size))"
_LOG_SERIES = f"log1p({_SERIES_NUMERATOR}/(size + mu*exp(-u/size)))"  # -log(1 - A), where A can round to 1
# (-log(1 - A) - A)/A. It tends to its limit A/2 where the difference would cancel; the error is at most 1e-8.
_LOG_SERIES_REMAINDER = f"({_LOG_SERIES} - {_SERIES_RATIO} + {_SERIES_RATIO}/200000000)/({_SERIES_RATIO} + 1/100000000)"

NEGATIVE_BINOMIAL = Family(
    "lgamma(y + size) - lgamma(size) - lgamma(y + 1) + y*log(mu/size) - (y + size)*log1p(mu/size)",
    name="negative_binomial",
    params={"mu": POSITIVE, "size": POSITIVE},
    support=POSITIVE,
    discrete=True,
    mean="mu",
    survival="inc_beta(floor(t) + 1, size, mu/(mu + size))",
    metadata=FamilyMetadata(
        partial_mean="mu*(1 - where_positive(floor(t), inc_beta(floor(t), size + 1, mu/(mu + size)), 1))",
        scipy_distribution=ScipyDistributionSpec("nbinom", {"n": "size", "p": "size/(size + mu)"}),
        stan_distribution=StanDistributionSpec("neg_binomial_2", ("mu", "size")),
        boundary_parameter="size",
        has_infinite_jeffreys_mean=True,
        information=(("size/(mu*(mu + size))", "0"), ("0", f"{_LOG_SERIES_REMAINDER}*mu/(size*(mu + size))")),
        regression=build_glm_metadata(
            "mu",
            ("log",),
            "size",
            total_distribution=ScipyDistributionSpec("nbinom", {"n": "v*size", "p": "size/(size + mu)"}),
            dispersion_priors=dict.fromkeys(("pmm", "aup", "jeffreys", "flat"), "-2*log1p(size)"),
            poisson_limit=1e12,
        ),
    ),
)
