"""Write the programs in this folder again: `python stan/generate.py`."""

from pathlib import Path

from scipy import stats

from pmmstan import Family, Model, families

REAL = (None, None)
LAW = {"x": stats.norm(1, 1)}
NATURAL = families.Poisson().reparameterize({"rate": "exp(theta)"}, params={"theta": REAL})
NONLINEAR = Family(
    "-log(2*pi)/2 - (y - x*exp(theta))**2/2",
    params={"theta": REAL},
    support=REAL,
    covariates=["x"],
    name="nonlinear_normal",
)

MODELS = {
    "example_2_1_natural": Model(family=NATURAL),
    "example_2_1_mean": Model(family="poisson"),
    "example_2_2_lognormal": Model(family=families.LogNormal(sigma=1)),
    "example_2_3_pareto": Model(family=families.Pareto(scale=1)),
    "example_2_4_multinomial": Model(family=families.Multinomial(3)),
    "example_2_5_characteristics": Model(family="lognormal", solver="ode"),
    "example_2_5_capped": Model(family="lognormal"),
    "example_3_1_natural_aup": Model(family=NATURAL, prior="aup"),
    "example_3_2_lognormal_aup": Model(family=families.LogNormal(sigma=1), prior="aup"),
    "example_s4_1_nonlinear": Model(family=NONLINEAR, covariates=LAW),
    "example_s4_2_logistic": Model("y ~ 0 + x", family="bernoulli", covariates=LAW),
    "example_s4_2_probit": Model("y ~ 0 + x", family="bernoulli", link="probit", covariates=LAW),
    "regression_logistic": Model("y ~ x", family="bernoulli"),
    "regression_gamma_aup": Model("y ~ x", family="gamma", prior="aup"),
    "regression_weibull_censored": Model("Surv(time, died) ~ x", family="weibull", prior="aup"),
}

if __name__ == "__main__":
    for name, model in MODELS.items():
        model.write_stan(Path(__file__).with_name(f"{name}.stan"), overwrite=True)
