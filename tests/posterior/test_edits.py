"""Edited programs, and programs run without the package."""

import cmdstanpy
import numpy as np
import pytest
from oracles import Grid, assert_within_mcse, logistic_log_prior, logistic_row_means
from programs import LOGISTIC_DATA, edited_logistic_code, logistic, lognormal, orings, paper_logistic, poisson
from scipy import special, stats

import pmmstan as pmm
from pmmstan.base.program import ProgramFlags
from pmmstan.derive import derive_model
from pmmstan.engines.cmdstan.compiler import compile_program
from pmmstan.engines.selection import Runner

ROWS = {"x": [53, 65, 75]}


def write_program(tmp_path, code):
    path = tmp_path / "my modèle.stan"
    path.write_text(code)
    return path


def sample_with_cmdstanpy(code, data, path=None):
    executable = compile_program(code, path)
    return cmdstanpy.CmdStanModel(exe_file=executable).sample(data, seed=1, show_progress=False).stan_variables()


@pytest.mark.cmdstan
@pytest.mark.slow
def test_edited_one_parameter_prior(tmp_path):
    model = paper_logistic()
    path = model.write_stan(tmp_path / "logistic.stan")
    path.write_text(path.read_text().replace("target += lprior;", "target += lprior;\n  theta ~ normal(0, 0.5);"))
    x, y = LOGISTIC_DATA["x"].to_numpy(), LOGISTIC_DATA["y"].to_numpy()
    thetas = np.linspace(-1.5, 3, 46)
    likelihood = special.log_expit(np.outer(thetas, x * (2 * y - 1))).sum(1)
    weights = np.exp(likelihood - 2 * thetas**2 + [logistic_log_prior(theta) for theta in thetas])
    scores = np.linspace(-8, 8, 201)
    means = special.expit(np.outer(thetas, 1 + scores)) @ stats.norm.pdf(scores) * 0.08
    expected = weights @ means / weights.sum()

    table = model.fit(LOGISTIC_DATA, stan_file=path, seed=1).predict()
    assert_within_mcse(table, expected, slack=1e-6)
    assert np.isnan(table["plug_in"][0]) and table["status"][0] == "edited program: no match is claimed"
    assert sample_with_cmdstanpy(path.read_text(), model.stan_data(LOGISTIC_DATA), str(path))[
        "target_value"
    ].mean() == pytest.approx(expected, abs=0.008)
    assert list(tmp_path.iterdir()) == [path]


def test_edited_regression_prior(tmp_path):
    data, path = orings(), write_program(tmp_path, edited_logistic_code())
    fit = logistic().fit(data, stan_file=path, extra_data={"prior_sd": 0.1}, seed=1)
    expected = logistic_row_means(data["x"].to_numpy(), data["y"].to_numpy(), ROWS["x"], "pmm", lambda a, b: -50 * b**2)
    assert_within_mcse(fit.predict(ROWS), expected, slack=1e-5)
    summary = fit.summary()
    assert list(summary.index) == ["Intercept", "x", "spare"] == list(fit.draws.columns)
    assert summary.loc["spare", ["mean", "sd"]].tolist() == pytest.approx([3, 1], abs=0.06)
    # The contrast has a separate prior, but shrinks with the slope: it is 0.85 without the edit.
    assert fit.contrast({"x": [53]}, {"x": [75]})["mean"].item() == pytest.approx(expected[0] - expected[2], abs=0.1)


@pytest.mark.slow
@pytest.mark.cmdstan
def test_standalone_program_and_data_give_the_row_means():
    model, data = logistic(prior="aup"), orings()
    draws = sample_with_cmdstanpy(derive_model(model.spec).program.body, model.stan_data(data, ROWS))
    weights = np.exp(draws["log_weight"][:, None] + draws["log_weight_new"])
    means = np.average(draws["target_new"], axis=0, weights=weights)
    np.testing.assert_allclose(means, [0.94887, 0.47181, 0.08665], atol=0.02)


def test_numpy_matches_stan_generated_quantities():
    generator = np.random.default_rng(0)
    data = {"x": generator.normal(size=1500), "y": generator.random(1500) < 0.3}
    fit = logistic(prior="aup").fit(data, seed=1)
    bound, posterior = fit._model, fit._result.posterior
    rows = bound.build_rows({"x": [-3.0, 0.5, 40.0]})
    stan_values = Runner(bound.program.source.body).generate_quantities(
        bound.program.build_data(ProgramFlags(defer=True), rows),
        {"z": posterior.position[None]},
    )
    numpy_values = rows.evaluate_weighted(np.arange(3), posterior.draws)
    np.testing.assert_allclose(stan_values["target_new"][0].T, numpy_values.value, rtol=1e-9)
    np.testing.assert_allclose(
        stan_values["log_weight_new"][0].T, np.minimum(numpy_values.log_weight, numpy_values.max_log_weight), atol=1e-9
    )
    assert np.ptp(stan_values["log_weight"][0] - posterior.log_weight) < 1e-5 < np.ptp(posterior.log_weight)


def test_comments_and_whitespace_do_not_count_as_an_edit(tmp_path):
    model = logistic()
    path = write_program(
        tmp_path, "\ufeff/* mine */\r\n" + model.stan_code.replace("\n", "  // seen\r\n").replace(" = ", "=")
    )
    from_file, generated = (
        model.fit(orings(), seed=1, **options).predict(ROWS) for options in ({"stan_file": path}, {})
    )
    assert from_file.equals(generated)


def test_write_stan_does_not_overwrite_an_edit_by_default(tmp_path):
    model, path = logistic(), write_program(tmp_path, "// my work")
    with pytest.raises(pmm.StorageError, match="overwrite=True"):
        model.write_stan(path)
    assert path.read_text() == "// my work"
    model.write_stan(path, overwrite=True)
    assert model.write_stan(path).read_text() == model.stan_code


def test_errors_in_an_edited_program_name_the_cause(tmp_path):
    model = logistic()
    invalid_code = model.stan_code.replace("// Prior\n", "oops\n")
    line_number = invalid_code.splitlines().index("  oops") + 1
    with pytest.raises(pmm.StanError, match=f"my modèle.stan.*line ({line_number}|{line_number + 1})"):
        model.fit(orings(), stan_file=write_program(tmp_path, invalid_code))
    with pytest.raises(pmm.StanError, match="declares no parameters"):
        model.fit(orings(), stan_file=write_program(tmp_path, ""))
    path = write_program(tmp_path, edited_logistic_code())
    with pytest.raises(pmm.StanError, match="'prior_sd'"):
        model.fit(orings(), stan_file=path)
    with pytest.raises(pmm.StanError, match="'prior_mean'"):
        model.fit(orings(), stan_file=path, extra_data={"prior_sd": 1, "prior_mean": 0})
    with pytest.raises(pmm.StanError, match=r"absent\.stan"):
        model.fit(orings(), stan_file=tmp_path / "absent.stan")


def test_mean_existence_depends_on_the_edited_prior(tmp_path):
    """The edited prior is 1/sigma, with a light tail if `tail_rate` > 0 and with mu truncated at `upper_bound`.

    The added parameter `spare` does not affect the numerical integrability check.
    """
    model, y = lognormal(), np.random.default_rng(0).lognormal(size=12)
    prior = "target += -log(sigma) - tail * square(sigma);\n  if (mu > edge) target += negative_infinity();"
    code = model.stan_code.replace("target += lprior;", prior).replace(
        "\ndata {\n", "\ndata {\n  real tail;\n  real edge;\n"
    )
    code = code.replace("\nparameters {\n", "\nparameters {\n  real spare;\n")
    code = code.replace("  // Prior\n", "  spare ~ std_normal();\n")

    def predict_with_prior(tail_rate, upper_bound):
        return model.fit(
            y, stan_file=write_program(tmp_path, code), extra_data={"tail": tail_rate, "edge": upper_bound}, seed=1
        ).predict()

    assert predict_with_prior(0, 1e300)["mean"][0] == np.inf
    grid = Grid(
        lambda mu, s: stats.norm.logpdf(np.log(y)[:, None], mu, np.exp(s)).sum(0) - 2 * np.exp(2 * s),
        [0, 0],
        points=801,
    )
    assert_within_mcse(
        predict_with_prior(2, 1e300), grid.mean(lambda mu, s: np.exp(mu + np.exp(2 * s) / 2)), slack=1e-6
    )
    with pytest.warns(pmm.PmmWarning, match="divergent"):
        truncated_table = predict_with_prior(2, 0.1)
    assert_within_mcse(
        truncated_table,
        grid.mean(lambda mu, s: np.exp(mu + np.exp(2 * s) / 2), lambda mu, s: np.log(mu < 0.1)),
        slack=1e-3,
    )


def test_edited_regression_without_weight_bound_needs_light_tails_for_a_finite_mean(tmp_path):
    """The edit removes the weight bound. `df` holds the priors' degrees of freedom; 0 selects a normal prior."""
    model = pmm.Model("y ~ x", family="lognormal")
    priors = """
      for (k in 1:P) target += df[k] > 0 ? student_t_lpdf(beta[k] | df[k], 0, 2) : normal_lpdf(beta[k] | 0, 2);
      sigma ~ normal(0, sigma_sd);
    """
    code = model.stan_code.replace("  // Prior\n", priors).replace("log_weight_new[i] = ", "log_weight_new[i] = 0 * ")
    path = write_program(tmp_path, code.replace("\ndata {\n", "\ndata {\n  vector[2] df;\n  real sigma_sd;\n"))
    x = np.linspace(-1, 1, 15)
    y = np.random.default_rng(0).lognormal(x)

    def fit_with_prior(df, sigma_sd):
        return model.fit({"x": x, "y": y}, stan_file=path, extra_data={"df": df, "sigma_sd": sigma_sd}, seed=1)

    assert fit_with_prior([0, 0], 5).predict({"x": [0.5]})["mean"].item() == np.inf
    undecided = fit_with_prior([0, 30], 0.5).predict({"x": [0.5]}).iloc[0]
    assert np.isnan(undecided["mean"]) and "mean undecided" in undecided["status"]

    def compute_log_posterior(a, b, s):
        likelihood = stats.norm.logpdf(np.log(y)[:, None], a + b * x[:, None], np.exp(s)).sum(0)
        return likelihood - (a**2 + b**2) / 8 - 2 * np.exp(2 * s) + compute_model_log_prior(s) + s

    def compute_model_log_prior(s):
        return model.log_prior({"Intercept": 0, "x": 0, "sigma": np.exp(s)}, {"x": x, "y": y})

    expected = Grid(compute_log_posterior, [0, 0, 0], points=61).mean(
        lambda a, b, s: np.exp(a + b / 2 + np.exp(2 * s) / 2)
    )
    fit_with_prior([0, 0], 0.5).save(tmp_path / "fit.nc")
    assert_within_mcse(pmm.load(tmp_path / "fit.nc", trusted=True).predict({"x": [0.5]}), [expected], slack=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "is_bound_preserved"),
    [
        ("  // Prior\n", "  beta ~ normal(0, 1);\n", True),
        ("generated quantities {\n", "generated quantities {\n  real twice = 2 * beta[1];\n", True),
        ("fmin(", "fmax(", False),
        ("log_weight_new[i] = ", "log_weight_new[i] = 0 * ", False),
        ("  if (N_new > 0) {\n", "  log_weight += beta[1];\n  if (N_new > 0) {\n", False),
    ],
)
def test_edit_of_the_weight_bound_is_detected(old, new, is_bound_preserved, tmp_path):
    code = poisson().stan_code
    assert old in code
    assert fit_counts(code.replace(old, new), tmp_path)._result.edit.invariants.cap == is_bound_preserved


@pytest.mark.parametrize(
    ("old", "new", "has_interval"),
    [
        ("y ~ weighted_poisson(eta, weight);", "target += dot_product(weight, y .* eta - exp(eta));", True),
        ("y ~ weighted_poisson(eta, weight);", "y ~ normal(exp(eta), 2);", False),
        ("eta = X * beta + offsets;", "eta = 0.9 * X * beta + offsets;", False),
    ],
)
def test_prediction_interval_requires_an_unchanged_likelihood(old, new, has_interval, tmp_path):
    code = poisson().stan_code
    assert old in code
    assert np.isfinite(fit_counts(code.replace(old, new), tmp_path).predict({"x": [1]})["upper"].item()) == has_interval


def fit_counts(code, directory):
    data = {"x": np.linspace(0, 2, 12), "y": [1, 0, 2, 3, 1, 4, 2, 6, 5, 4, 9, 7]}
    return poisson().fit(data, stan_file=write_program(directory, code), seed=1, iter_sampling=300)


def test_nonterminating_program_times_out(tmp_path):
    code = logistic().stan_code.replace("  // Prior\n", "  real k = 0;\n  while (k < exp(z[1])) k *= 2;\n")
    with pytest.raises(pmm.StanError, match="timeout=1 "):
        logistic().fit(orings(), stan_file=write_program(tmp_path, code), timeout=1, engine="embedded")
