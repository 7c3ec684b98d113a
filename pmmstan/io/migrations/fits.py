"""Migrations that make fits saved in earlier format versions give this release's results."""

from dataclasses import replace
from typing import Any

from pmmstan.base.model import BoundModel
from pmmstan.families.links import build_regression_family
from pmmstan.formula.censoring import TruncationPrior
from pmmstan.likelihood.exact.likelihood import SymbolicLikelihood
from pmmstan.likelihood.rows.dispersion_adjustment import DispersionAdjustment
from pmmstan.likelihood.rows.quasi_dispersion import UncertainDispersion
from pmmstan.likelihood.term_prior import TermPrior
from pmmstan.numerics.weighted import are_weights_reliable
from pmmstan.posterior.inference import InferenceResult
from pmmstan.posterior.joint import NOT_CONVERGED, JointPosterior
from pmmstan.posterior.sample import Posterior
from pmmstan.spec import Spec

# For each prior factor, the first format version whose saved draws include it.
_FIRST_FORMAT_VERSIONS: dict[type, int] = {UncertainDispersion: 3, DispersionAdjustment: 4}


def migrate_model(model: dict[str, Any], format_version: int) -> Spec:
    """Return the saved `Spec`, with the data parsing and truncation prior that `format_version` was sampled with."""
    spec = Spec.from_description({"legacy_reading": True} | model)  # format version 1 lacks this key
    if format_version >= 4 or not (spec.censoring and spec.censoring.truncation_kinds):
        return spec
    power = 1 + 7 * (len(build_regression_family(spec.family, spec.regression).unknown_parameters) - 1)
    return replace(spec, truncation_prior=TruncationPrior(power, anchor_power=0.25, is_calibrated=False))


def migrate_run(run: dict[str, Any], model: BoundModel) -> dict[str, Any]:
    """Add the keys that the header's entry "run" lacked in format version 1."""
    run = {"engine": "cmdstan" if run["posterior"]["chains"] else None} | run
    defaults: dict[str, dict[str, Any]] = {
        "calibrating": {"replicates": 0},
        "edit": {
            "probed": isinstance(model.likelihood, SymbolicLikelihood),
            "kept": {"likelihood": False, "cap": False, "light_tails": False},
        },
    }
    return run | {key: entries | run[key] for key, entries in defaults.items() if run[key]}


def migrate_result(model: BoundModel, result: InferenceResult, format_version: int) -> InferenceResult:
    """Recompute the interval posterior if its weights are unreliable, or its prior has since gained a factor."""
    if (saved_posterior := result.interval_posterior) is None:
        return result
    factors = prior.draw_terms if isinstance(prior := model.interval_density.prior, TermPrior) else ()
    lacks_factor = any(format_version < _FIRST_FORMAT_VERSIONS.get(type(factor), 0) for factor in factors)
    is_unreliable = (
        format_version < 3 and saved_posterior.batch_count and not are_weights_reliable(saved_posterior.log_weight)
    )
    if not (lacks_factor or is_unreliable):
        return result
    if len(model.names) == 1:
        return replace(result, interval_posterior=Posterior(*model.interval_density.build_grid()))
    new_posterior = JointPosterior(model, saved_posterior, True, result.seed).sample_chains()
    sampler_warnings = (*result.sampler_warnings, *[NOT_CONVERGED] * (not new_posterior.has_converged))
    return replace(result, interval_posterior=new_posterior, sampler_warnings=sampler_warnings)
