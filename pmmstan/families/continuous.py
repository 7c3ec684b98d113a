"""The built-in continuous families."""

from pmmstan.families.family import Family
from pmmstan.families.metadata import (
    ClosedFormPrior,
    FamilyMetadata,
    Pivot,
    RegressionMetadata,
    ScipyDistributionSpec,
    StanDistributionSpec,
    build_glm_metadata,
)

REAL, POSITIVE = (None, None), (0.0, None)

NORMAL = Family(
    "-log(2*pi)/2 - log(sigma) - (y - mu)**2/(2*sigma**2)",
    name="normal",
    params={"mu": REAL, "sigma": POSITIVE},
    support=REAL,
    mean="mu",
    quantile="mu + sigma*inv_Phi(q)",
    survival="Phi((mu - t)/sigma)",
    metadata=FamilyMetadata(
        partial_mean="mu*Phi((t - mu)/sigma) - sigma*exp(-(t - mu)**2/(2*sigma**2))/sqrt(2*pi)",
        scipy_distribution=ScipyDistributionSpec("norm", {"loc": "mu", "scale": "sigma"}),
        stan_distribution=StanDistributionSpec("normal", ("mu", "sigma")),
        regression=build_glm_metadata("mu", ("identity", "log"), "sigma", weighted_dispersion="sigma/sqrt(v)"),
    ),
)

LOGNORMAL = Family(
    "-log(2*pi)/2 - log(sigma) - log(y) - (log(y) - mu)**2/(2*sigma**2)",
    name="lognormal",
    params={"mu": REAL, "sigma": POSITIVE},
    support=POSITIVE,
    mean="exp(mu + sigma**2/2)",
    quantile="exp(mu + sigma*inv_Phi(q))",
    survival="Phi((mu - log(t))/sigma)",
    metadata=FamilyMetadata(
        partial_mean="exp(mu + sigma**2/2 + log_Phi((log(t) - mu)/sigma - sigma))",
        scipy_distribution=ScipyDistributionSpec("lognorm", {"s": "sigma", "scale": "exp(mu)"}),
        stan_distribution=StanDistributionSpec("lognormal", ("mu", "sigma")),
        has_infinite_jeffreys_mean=True,
        closed_form_priors={
            "pmm": ClosedFormPrior("-4*log(sigma)", power="1/2", has_weight_bound=True),
            "aup": ClosedFormPrior("-3*log(sigma)", power="1"),
        },
        regression=build_glm_metadata(
            "mu",
            ("identity",),
            "sigma",
            weighted_dispersion="sigma/sqrt(v)",
            dispersion_priors={"pmm": "-(columns + 3)*log(sigma)", "aup": "-3*log(sigma)"},
        ),
    ),
)

EXPONENTIAL = Family(
    "log(rate) - rate*y",
    name="exponential",
    params={"rate": POSITIVE},
    support=POSITIVE,
    mean="1/rate",
    quantile="-log1p(-q)/rate",
    survival="exp(-rate*t)",
    metadata=FamilyMetadata(
        regression=build_glm_metadata(
            "mu",
            ("log",),
            params={"mu": POSITIVE},
            substitutions={"rate": "1/mu"},
            sample_solver="named",
            total_distribution=ScipyDistributionSpec("gamma", {"a": "v", "scale": "mu/v"}),
        ),
        partial_mean="-expm1(-rate*t)/rate - t*exp(-rate*t)",
        scipy_distribution=ScipyDistributionSpec("expon", {"scale": "1/rate"}),
        stan_distribution=StanDistributionSpec("exponential", ("rate",)),
    ),
)

GAMMA = Family(
    "shape*log(shape/mu) + (shape - 1)*log(y) - shape*y/mu - lgamma(shape)",
    name="gamma",
    params={"mu": POSITIVE, "shape": POSITIVE},
    support=POSITIVE,
    mean="mu",
    quantile="mu*inv_gamma_q(shape, 1 - q)/shape",
    survival="gamma_q(shape, shape*t/mu)",
    metadata=FamilyMetadata(
        partial_mean="mu*(1 - gamma_q(shape + 1, shape*t/mu))",
        scipy_distribution=ScipyDistributionSpec("gamma", {"a": "shape", "scale": "mu/shape"}),
        stan_distribution=StanDistributionSpec("gamma", ("shape", "shape/mu")),
        has_infinite_jeffreys_mean=True,
        regression=build_glm_metadata("mu", ("log", "inverse"), "shape", weighted_dispersion="shape*v"),
    ),
)

INVERSE_GAUSSIAN = Family(
    "log(shape/(2*pi*y**3))/2 - shape*(y/mu**2 - 2/mu + 1/y)/2",
    name="inverse_gaussian",
    params={"mu": POSITIVE, "shape": POSITIVE},
    support=POSITIVE,
    mean="mu",
    survival="Phi(sqrt(shape/t)*(1 - t/mu)) - exp(2*shape/mu + log_Phi(-sqrt(shape/t)*(1 + t/mu)))",
    metadata=FamilyMetadata(
        partial_mean="mu*(Phi(sqrt(shape/t)*(t/mu - 1)) - exp(2*shape/mu + log_Phi(-sqrt(shape/t)*(1 + t/mu))))",
        scipy_distribution=ScipyDistributionSpec("invgauss", {"mu": "mu/shape", "scale": "shape"}),
        has_infinite_jeffreys_mean=True,
        regression=build_glm_metadata("mu", ("log",), "shape", weighted_dispersion="shape*v"),
    ),
)

WEIBULL = Family(
    "log(shape/scale) + (shape - 1)*log(y/scale) - exp(shape*log(y/scale))",
    name="weibull",
    params={"shape": POSITIVE, "scale": POSITIVE},
    support=POSITIVE,
    mean="scale*gamma(1 + 1/shape)",
    quantile="scale*exp(log(-log1p(-q))/shape)",
    survival="exp(-exp(shape*log(t/scale)))",
    metadata=FamilyMetadata(
        regression=RegressionMetadata("scale", ("log",)),
        partial_mean="scale*exp(lgamma(1 + 1/shape) + log_gamma_tail(1 + 1/shape, shape*log(t/scale), -1))",
        scipy_distribution=ScipyDistributionSpec("weibull_min", {"c": "shape", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("weibull", ("shape", "scale")),
        has_infinite_jeffreys_mean=True,
        pivot=Pivot("gamma", ("1",), ("scale*u**(1/shape)",)),
    ),
)

LOGLOGISTIC = Family(
    "log(shape) - log(y) + shape*log(y/scale) - 2*log1p_exp(shape*log(y/scale))",
    name="loglogistic",
    params={"shape": POSITIVE, "scale": POSITIVE},
    support=POSITIVE,
    mean="scale*pi/(shape*sin(pi/shape))",
    quantile="scale*exp(logit(q)/shape)",
    survival="inv_logit(-shape*log(t/scale))",
    metadata=FamilyMetadata(
        scipy_distribution=ScipyDistributionSpec("fisk", {"c": "shape", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("loglogistic", ("scale", "shape")),
        finite_mean_condition="shape - 1",
        regression=RegressionMetadata("scale", ("log",), sample_solver="linear"),
    ),
)

_GEV_REDUCED_VARIATE = "log1p(shape*({} - loc)/scale)/shape"  # has a standard Gumbel distribution

GEV = Family(
    f"-log(scale) - (1 + shape)*{_GEV_REDUCED_VARIATE.format('y')} - exp(-{_GEV_REDUCED_VARIATE.format('y')})",
    name="gev",
    # Below -1/2 the model is not regular, and from 1 it has no mean.
    params={"loc": REAL, "scale": POSITIVE, "shape": (-0.5, 1)},
    support=REAL,
    mean="loc + scale*(gamma(1 - shape) - 1)/shape",
    quantile="loc + scale*expm1(-shape*log(-log(q)))/shape",
    survival=f"where_positive(scale + shape*(t - loc), -expm1(-exp(-{_GEV_REDUCED_VARIATE.format('t')})), "
    "where_positive(shape, 1, 0))",
    metadata=FamilyMetadata(
        scipy_distribution=ScipyDistributionSpec("genextreme", {"c": "-shape", "loc": "loc", "scale": "scale"}),
        support_condition="scale + shape*(y - loc)",
        third_moment_condition="shape + 1/5",
        finite_mean_condition="1 - shape",
        regression=RegressionMetadata("loc", ("identity",), sample_solver="linear"),
    ),
)

GUMBEL = Family(
    "-log(scale) - (y - loc)/scale - exp(-(y - loc)/scale)",
    name="gumbel",
    params={"loc": REAL, "scale": POSITIVE},
    support=REAL,
    mean="loc + EulerGamma*scale",
    quantile="loc - scale*log(-log(q))",
    survival="-expm1(-exp(-(t - loc)/scale))",
    metadata=FamilyMetadata(
        regression=RegressionMetadata("loc", ("identity",)),
        scipy_distribution=ScipyDistributionSpec("gumbel_r", {"loc": "loc", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("gumbel", ("loc", "scale")),
        pivot=Pivot("gamma", ("1",), ("loc - scale*log(u)",)),
    ),
)

LOGISTIC = Family(
    "-log(scale) + (y - loc)/scale - 2*log1p_exp((y - loc)/scale)",
    name="logistic",
    params={"loc": REAL, "scale": POSITIVE},
    support=REAL,
    mean="loc",
    quantile="loc + scale*logit(q)",
    survival="inv_logit((loc - t)/scale)",
    metadata=FamilyMetadata(
        regression=RegressionMetadata("loc", ("identity",)),
        is_confusable_with_binary=True,
        partial_mean="t*inv_logit((t - loc)/scale) - scale*log1p_exp((t - loc)/scale)",
        scipy_distribution=ScipyDistributionSpec("logistic", {"loc": "loc", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("logistic", ("loc", "scale")),
        pivot=Pivot("beta", ("1", "1"), ("loc + scale*(log(u) - log(ubar))",)),
    ),
)

STUDENT_T = Family(
    "lgamma((df + 1)/2) - lgamma(df/2) - log(pi*df)/2 - log(scale) - (df + 1)/2*log1p((y - loc)**2/(df*scale**2))",
    name="student_t",
    params={"loc": REAL, "scale": POSITIVE, "df": POSITIVE},
    support=REAL,
    quantile="loc + scale*inv_student_t_cdf(df, q)",
    survival="student_t_cdf(df, (loc - t)/scale)",
    metadata=FamilyMetadata(
        regression=RegressionMetadata("loc", ("identity",), params={"df": (1.0, None)}),
        partial_mean="loc*student_t_cdf(df, (t - loc)/scale) - scale*df/(df - 1)*exp("
        "lgamma((df + 1)/2) - lgamma(df/2) - log(pi*df)/2 - (df - 1)/2*log1p((t - loc)**2/(df*scale**2)))",
        scipy_distribution=ScipyDistributionSpec("t", {"df": "df", "loc": "loc", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("student_t", ("df", "loc", "scale")),
        # Near 0 Jeffreys' posterior is improper; above 1000 rounding error dominates the information.
        regular_bounds={"df": (1.0, 1000.0)},
        boundary_parameter="df",
        location="loc",
        pivot=Pivot("beta", ("df/2", "1/2"), ("loc + scale*sqrt(df*ubar/u)", "loc - scale*sqrt(df*ubar/u)")),
    ),
)

BETA = Family(
    "(alpha - 1)*log(y) + (beta - 1)*log(1 - y) - lbeta(alpha, beta)",
    name="beta",
    params={"alpha": POSITIVE, "beta": POSITIVE},
    support=(0, 1),
    mean="alpha/(alpha + beta)",
    quantile="inv_inc_beta(alpha, beta, q)",
    survival="inc_beta(beta, alpha, 1 - t)",
    metadata=FamilyMetadata(
        regression=RegressionMetadata(
            "mu",
            ("logit", "probit", "cloglog"),
            params={"mu": (0.0, 1.0), "precision": POSITIVE},
            substitutions={"alpha": "mu*precision", "beta": "(1 - mu)*precision"},
        ),
        partial_mean="alpha/(alpha + beta)*inc_beta(alpha + 1, beta, t)",
        # These avoid a quadrature for each row, which would need slow beta quantiles.
        statistic_means={
            "log(y)": "digamma(alpha) - digamma(alpha + beta)",
            "log(1 - y)": "digamma(beta) - digamma(alpha + beta)",
        },
        scipy_distribution=ScipyDistributionSpec("beta", {"a": "alpha", "b": "beta"}),
        stan_distribution=StanDistributionSpec("beta", ("alpha", "beta")),
    ),
)

PARETO = Family(
    "log(shape) + shape*log(scale) - (shape + 1)*log(y)",
    name="pareto",
    params={"shape": POSITIVE, "scale": POSITIVE},
    support=("scale", None),
    mean="shape*scale/(shape - 1)",
    quantile="scale*exp(-log1p(-q)/shape)",
    survival="exp(shape*log(scale/t))",
    metadata=FamilyMetadata(
        scipy_distribution=ScipyDistributionSpec("pareto", {"b": "shape", "scale": "scale"}),
        stan_distribution=StanDistributionSpec("pareto", ("scale", "shape")),
        finite_mean_condition="shape - 1",
    ),
)

GENERALIZED_PARETO = Family(
    "-log(scale) - (1 + 1/shape)*log1p(shape*y/scale)",
    name="generalized_pareto",
    params={"shape": (-0.5, None), "scale": POSITIVE},
    support=POSITIVE,
    mean="scale/(1 - shape)",
    quantile="scale*expm1(-shape*log1p(-q))/shape",
    survival="where_positive(1 + shape*t/scale, exp(-log1p(shape*t/scale)/shape), 0)",
    metadata=FamilyMetadata(
        regression=RegressionMetadata("scale", ("log",)),
        scipy_distribution=ScipyDistributionSpec("genpareto", {"c": "shape", "scale": "scale"}),
        # At -1/2 itself, which rounding can reach, Jeffreys' prior is infinite and would trap a chain.
        regular_bounds={"shape": (-0.5 + 1e-12, None)},
        support_condition="scale + shape*y",
        third_moment_condition="shape + 1/5",
        finite_mean_condition="1 - shape",
        has_infinite_jeffreys_mean=True,
        pivot=Pivot("beta", ("1", "1"), ("scale*(u**(-shape) - 1)/shape",)),
    ),
)
