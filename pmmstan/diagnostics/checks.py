"""Goodness-of-fit tests, each with advice for when it fails."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from pmmstan.base.model import BoundModel
from pmmstan.base.responses import ScoreTests
from pmmstan.data.table import format_row_labels, infer_column_kind, read_numeric_column
from pmmstan.diagnostics.residuals import CdfIntervals, compute_cdf_intervals
from pmmstan.diagnostics.serial_correlation import compute_lag_one_test, is_sorted_by_response
from pmmstan.families.links import get_per_trial_family
from pmmstan.formula.quoting import quote_column_name
from pmmstan.numerics.arrays import Array
from pmmstan.prediction.display import add_caption
from pmmstan.prediction.fitted import FittedModel
from pmmstan.prediction.grids import is_factor, list_covariates

SIGNIFICANCE_LEVEL = 0.01  # per test, so that the family-wise false positive rate is about 5%
MAX_COOK_DISTANCE = 1.0  # omitting such a row moves the estimate to the boundary of its 50% confidence region
_MAX_REPLICATED_ROW_COUNT = 200_000  # rows are replicated by frequency weight, with one residual per replicate
_MIN_SHAPE_TEST_COUNT = 20  # residuals required by the skewness and kurtosis tests


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. The defaults describe a check that does not apply."""

    finding: str = "does not apply"
    p_value: float = np.nan
    advice: str = ""
    exceeds_threshold: bool = False  # flags a check that has no `p_value`

    @property
    def is_flagged(self) -> bool:
        return bool(self.exceeds_threshold or self.p_value < SIGNIFICANCE_LEVEL)


def run_checks(fitted: FittedModel) -> pd.DataFrame:
    """Return the table of `Fit.check`, with one row per check."""
    model, intervals = fitted.model, compute_cdf_intervals(fitted)
    frequency_weights = model.data.freq_weights
    has_integer_weights = (frequency_weights == np.round(frequency_weights)).all()
    row_indices = np.repeat(
        np.arange(len(frequency_weights)),
        np.round(frequency_weights * min(1, _MAX_REPLICATED_ROW_COUNT / frequency_weights.sum())).astype(int)
        if has_integer_weights
        else 1,
    )
    z, score_tests = (
        intervals.draw_residuals(np.random.default_rng(fitted.result.seed), row_indices),
        model.responses.build_score_tests(intervals.parameters),
    )
    # A binary response is determined by its mean, so it has no dispersion, zeros or tails to test.
    has_shape = intervals.distribution is not None and not (
        model.family.discrete
        and model.data.observation_counts.max() == 1
        and get_per_trial_family(model.family).support_bounds == (0, 1)
    )
    results = {
        "dispersion": _check_dispersion(model, z, intervals.fitted_values[row_indices]) if has_shape else CheckResult(),
        "zeros": _check_zeros(model, intervals)
        if has_shape and not model.family.metadata.is_quasi_likelihood
        else CheckResult(),
        "tails": _check_tails(model, z)
        if has_shape and not model.family.metadata.is_quasi_likelihood
        else CheckResult(),
        "terms": _check_terms(model, score_tests) if score_tests else CheckResult(),
        "serial correlation": _check_serial_correlation(model, intervals, score_tests, z),
        "influential rows": _check_influence(model, score_tests) if score_tests else CheckResult(),
        "sampler": _check_sampler(fitted),
    }
    columns = {
        "status": ["flagged" if result.is_flagged else "ok" for result in results.values()],
        "p_value": [result.p_value for result in results.values()],
        "finding": [result.finding for result in results.values()],
        "advice": [result.advice * result.is_flagged for result in results.values()],
    }
    heading = [f"Checks of {fitted.spec.title}", f"A test is flagged at p < {SIGNIFICANCE_LEVEL:g}."]
    return add_caption(pd.DataFrame(columns, index=pd.Index(list(results), name="check")), heading)


def _compute_two_sided_p_value(lower_tail: float, upper_tail: float) -> float:
    return float(min(1.0, 2 * min(lower_tail, upper_tail)))


def _check_dispersion(model: BoundModel, z: Array, fitted_values: Array) -> CheckResult:
    """Test that the residuals `z` have variance 1 and that it has no trend in `fitted_values`."""
    family, degrees_of_freedom = model.family, len(z) - len(model.coefficient_names or [0])
    if degrees_of_freedom < 2:
        return CheckResult("too few rows to tell")
    variance = z @ z / degrees_of_freedom
    dispersion_names = [name for name in model.names if name not in model.coefficient_names][-1:] * bool(
        model.spec.has_predictors
    )
    alternative = (
        family.metadata.overdispersed_alternative or "'gamma', 'weibull' or another with a dispersion parameter"
    )
    variance_result = CheckResult(
        f"the residuals' variance is {variance:.2f}, where 1 is expected",
        np.nan
        if family.metadata.is_quasi_likelihood
        else _compute_two_sided_p_value(
            special.chdtr(degrees_of_freedom, z @ z), special.chdtrc(degrees_of_freedom, z @ z)
        ),
        f"Try family={alternative}."
        if variance > 1
        else "The response is underdispersed for this family: try a quasi-likelihood or another family.",
    )
    if not np.ptp(fitted_values) > 0 or not np.ptp(z**2) > 0:
        return variance_result
    # Koenker's test, on the ranks of the fitted values.
    correlation = np.corrcoef(z**2, pd.Series(fitted_values).rank())[0, 1]
    trend_result = CheckResult(
        f"the residuals' variance {'increases' if correlation > 0 else 'decreases'} with the fitted value",
        special.chdtrc(1, len(z) * correlation**2),
        f"Give the dispersion a formula, as in formulas={{{dispersion_names[0]!r}: '~ ...'}}, or try another family."
        if dispersion_names
        else "Try another family.",
    )
    reported_result = (
        trend_result
        if trend_result.p_value < np.fmin(variance_result.p_value, SIGNIFICANCE_LEVEL / 2)
        else variance_result
    )
    return CheckResult(
        reported_result.finding,
        min(1.0, 2 * np.fmin(variance_result.p_value, trend_result.p_value)),
        reported_result.advice,
    )


def _check_zeros(model: BoundModel, intervals: CdfIntervals) -> CheckResult:
    """Test the observed count of zeros against its fitted distribution."""
    data, family, distribution = model.data, model.family, intervals.distribution
    assert distribution is not None
    censoring, has_atom = (
        data.censoring,
        family.discrete or (family.metadata.scipy_distribution and family.metadata.scipy_distribution.zero_probability),
    )
    if (
        not has_atom
        or family.support_bounds[0] != 0
        or (censoring and (censoring.is_truncated or (censoring.low[~censoring.kind_masks["exact"]] < 0).any()))
    ):
        return CheckResult()
    zero_probabilities = np.broadcast_to(distribution.cdf(np.zeros((len(data.y), 1))), (len(data.y), 1))[:, 0]
    zero_count = data.freq_weights @ ((data.y == 0) & (censoring.kind_masks["exact"] if censoring else True))
    expected_count = max(data.freq_weights @ zero_probabilities, 1e-100)
    # Approximate the count of zeros by a binomial with the same mean and variance.
    probability = np.clip(data.freq_weights @ zero_probabilities**2 / expected_count, 1e-6, 1)
    trial_count = expected_count / probability
    upper_tail = (
        special.betainc(zero_count, max(trial_count - zero_count + 1, 1e-9), probability) if zero_count else 1.0
    )
    lower_tail = (
        special.betaincc(zero_count + 1, trial_count - zero_count, probability) if trial_count > zero_count else 1.0
    )
    inflated_family = (
        "zero_inflated_poisson" if family.metadata.overdispersed_alternative else "zero_inflated_negative_binomial"
    )
    excess_advice = (
        f"Try family={inflated_family!r}, with formulas={{'zero': '~ ...'}}."
        if family.support_bounds[1].is_infinite
        else "Try family='quasibinomial'."
    )
    advice = (
        excess_advice
        if zero_count > expected_count
        else "If zeros could not be recorded, write the response as truncated(y, lower=1)."
    )
    return CheckResult(
        f"{zero_count:g} zeros, where {expected_count:.3g} are expected",
        _compute_two_sided_p_value(lower_tail, upper_tail),
        advice,
    )


def _check_tails(model: BoundModel, z: Array) -> CheckResult:
    """Test the skewness, kurtosis and largest value of the residuals `z`, with a Bonferroni correction."""
    from scipy import stats

    if len(z) < _MIN_SHAPE_TEST_COUNT or not np.ptp(z) > 0:
        return CheckResult("too few rows to tell")
    skewness_test, kurtosis_test = stats.skewtest(z), stats.kurtosistest(z)
    outlier_p_value = 2 * len(z) * special.ndtr(-np.abs(z).max())
    is_right_skewed = skewness_test.statistic > 0
    if model.family.discrete:
        alternatives = ["negative_binomial", "zero_inflated_negative_binomial"]
    elif model.family.support_bounds[0] == 0:
        alternatives = ["lognormal", "loglogistic"] if is_right_skewed else ["weibull", "gamma"]
    else:
        alternatives = (
            ["student_t"]
            if kurtosis_test.pvalue < skewness_test.pvalue or abs(stats.skew(z)) < 0.5
            else ["gev", "gumbel"]
        )
    alternatives = [
        repr(name)
        for name in alternatives
        if name != model.family.name and not model.family.support_bounds[1].is_finite
    ]
    finding = (
        f"the residuals' skewness is {stats.skew(z):.2f}, their excess kurtosis {stats.kurtosis(z):.2f}, "
        f"and the largest {z[np.abs(z).argmax()]:.1f}"
    )
    p_value = min(1.0, 3 * min(skewness_test.pvalue, kurtosis_test.pvalue, outlier_p_value))
    return CheckResult(
        finding,
        p_value,
        "Check the most extreme rows, and try another family"
        f"{', such as ' * bool(alternatives)}{' or '.join(alternatives)}.",
    )


def _check_terms(model: BoundModel, score_tests: ScoreTests) -> CheckResult:
    """Run score tests for omitted polynomial terms and for the link, with a Bonferroni correction."""
    frame, p_values = model.data.frame, {}
    for name in list_covariates(model):
        if (
            infer_column_kind(frame[name]) == "number"
            and not is_factor(model, name)
            and (x := read_numeric_column(frame, name)).std()
        ):
            # If the model already has the quadratic term, test the cubic term.
            tests = ((power, score_tests.compute_p_value(((x - x.mean()) / x.std()) ** power)) for power in (2, 3))
            power, p_value = next((pair for pair in tests if not np.isnan(pair[1])), (2, np.nan))
            p_values[f"I({quote_column_name(name)}**{power})"] = p_value
    if len(list_covariates(model)) > 1:
        p_values["an interaction, or another link"] = score_tests.compute_p_value(score_tests.predictor**2)
    if not (p_values := {term: p_value for term, p_value in p_values.items() if not np.isnan(p_value)}):
        return CheckResult()
    term = min(p_values, key=p_values.__getitem__)
    p_value = min(1.0, len(p_values) * p_values[term])
    finding = (
        f"the residuals show curvature, as if the model lacked {term}"
        if p_value < SIGNIFICANCE_LEVEL
        else f"no sign of curvature in {len(p_values)} test{'s' * (len(p_values) > 1)}"
    )
    return CheckResult(
        finding, p_value, f"Try {term}" + ", or a spline." * term.startswith("I(") + "." * (not term.startswith("I("))
    )


def _check_serial_correlation(
    model: BoundModel, intervals: CdfIntervals, score_tests: ScoreTests | None, z: Array
) -> CheckResult:
    data = model.data
    if (data.freq_weights != 1).any():
        return CheckResult("does not apply: rows with frequency weights are not a sequence")
    tangents = model.responses.compute_tangents(intervals.fitted_values, score_tests)
    if (test := compute_lag_one_test(z, tangents)) is None:
        return CheckResult("too few rows to tell")
    if is_sorted_by_response(model):
        return CheckResult("does not apply: the rows are sorted by the response")
    correlation, p_value = test
    return CheckResult(
        f"the residuals' lag-1 correlation, in the order of the rows, is {correlation:.2f}",
        p_value,
        "If the rows are in order of time, position or cluster, they are not independent, and the intervals are too "
        f"{'narrow' if correlation > 0 else 'wide'}: aggregate the rows, or add a term such as the previous response. "
        "If they are sorted by a covariate, the formula may lack a term in it.",
    )


def _check_influence(model: BoundModel, score_tests: ScoreTests) -> CheckResult:
    distances, index = score_tests.compute_cook_distances(), model.data.index
    is_reported = (
        distances > MAX_COOK_DISTANCE
        if distances.max() > MAX_COOK_DISTANCE
        else np.arange(len(index)) == distances.argmax()
    )
    advice = "Check those rows, and see whether the results change without them."
    return CheckResult(
        f"Cook's distance reaches {distances.max():.2g}, in {format_row_labels(index, is_reported)}",
        np.nan,
        advice,
        distances.max() > MAX_COOK_DISTANCE,
    )


def _check_sampler(fitted: FittedModel) -> CheckResult:
    if sampler_warnings := fitted.result.sampler_warnings:
        return CheckResult(
            "; ".join(sampler_warnings), np.nan, "Raise iter_sampling or adapt_delta, or use fewer terms.", True
        )
    return CheckResult(
        "R-hat, effective sample sizes and divergences pass"
        if fitted.result.posterior.chain_count
        else "by quadrature, with no sampler"
    )
