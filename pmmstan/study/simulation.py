"""Run a simulation study through joblib."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import closing
from numbers import Integral
from typing import Any

import pandas as pd

from pmmstan.compare import get_spec, resolve_fit_options, validate_interval_options, validate_prior_names
from pmmstan.errors import ModelError
from pmmstan.likelihood.binding import prepare_derivation
from pmmstan.likelihood.simulators.censoring import add_censoring
from pmmstan.model import Model
from pmmstan.numerics.threads import configure_numerics
from pmmstan.progress import show_progress
from pmmstan.study.accumulator import ResultAccumulator
from pmmstan.study.dispatch import run_tasks_in_order
from pmmstan.study.population import Population
from pmmstan.study.worker import Task


def simulate(
    model: Model,
    truth: Mapping[str, float],
    n: int | Iterable[int] | None = None,
    design: Any = None,
    *,
    replicates: int = 1000,
    priors: Iterable[str] | None = None,
    newdata: Any = None,
    censor: Mapping[str, Any] | None = None,
    level: float = 0.95,
    intervals: str = "calibrated",
    seed: int | None = None,
    n_jobs: int | None = None,
    **fit_options: Any,
) -> pd.DataFrame:
    """Measure bias, error and coverage on data simulated from the model, using the same data sets for every prior.

    Parameters
    ----------
    model
        The model. Its `prior` is ignored.
    truth
        The value of each unknown parameter, under the names that `Fit.summary` uses.
    n
        One sample size or several. Without `design`, each replicate draws covariates from the model's distributions.
    design
        A table of covariates, offsets, trials and variance weights. With `n`, its rows are recycled.
    replicates
        The number of data sets of each size.
    priors
        The names of the priors. By default "pmm", "aup", and "jeffreys" or, where that has no closed form, "flat".
    newdata
        The rows to predict. By default, one row for an aggregate target, and otherwise the rows of `design`.
    censor
        The censoring mechanism. "left" and "right" are limits: a number, a list that is recycled, a column of
        `design`, or a `scipy.stats` distribution. "cuts" lists bin edges, and "visits" is the distribution of the time
        between visits. The formula's `limit`, `lower` and `upper` also apply.
    level, intervals
        As for `Fit.predict`.
    seed
        The same seed gives the same results for any `n_jobs`.
    n_jobs
        As in joblib: -1 uses every core, and None defers to `joblib.parallel_config`.
    **fit_options
        Options of `Model.fit`. A model with one unknown parameter is fitted by quadrature, unless `method`, `engine`
        or a sampler option is given. Otherwise each replicate runs one chain of 800 draws by default.

    Returns
    -------
    DataFrame
        A row for each `n`, `estimator` (the priors, "plug_in" and "plug_in_corrected") and predicted `row`.
        After `truth` come `bias`, `gap` (the mean difference from the plug-in), `rmse`, `coverage_mean` and
        `coverage_new`, each with its standard error in `*_se`. Then the counts of replicates that were `used`,
        `failed`, had `no_mle`, an `infinite` estimate or a `flagged` status, and the most frequent `failure`.
        `attrs["failures"]` lists every failure, and `attrs["seed"]` reproduces the study.

    Raises
    ------
    ModelError, DataError
        If an argument is invalid, a prior does not exist for the model, or the target is not finite at `truth`.
    PosteriorError
        If none of the pilot data sets of some sample size can be fitted.

    Examples
    --------
    >>> study = simulate(Model(family="exponential"), {"rate": 1.0}, n=5, replicates=10, seed=1)
    >>> study.loc[study["bias"].abs() > 1e-4, "estimator"].tolist()
    ['jeffreys']
    """
    from joblib import effective_n_jobs

    study_spec = add_censoring(get_spec(model), censor)
    priors = ("pmm", "aup", study_spec.target_independent_prior) if priors is None else priors
    specs = {name: study_spec.with_prior(name) for name in validate_prior_names(priors)}
    predict_options = validate_interval_options(level, intervals)
    replicates = _validate_integer("replicates", replicates, 2)
    seed = secrets.randbelow(2**31) if seed is None else _validate_integer("seed", seed, 0)
    if not (n_jobs is None or (isinstance(n_jobs, Integral) and n_jobs != 0)):
        raise ModelError(f"n_jobs={n_jobs!r} must be a number of processes, or -1 for one on every core.")
    if fit_options.get("freq_weights") is not None:
        raise ModelError("A study draws a response for every row, so it takes no freq_weights. Repeat the rows.")

    with configure_numerics():
        population_options = {
            "design": design,
            "newdata": newdata,
            "censor": censor,
            "var_weights": fit_options.get("var_weights"),
        }
        populations = [Population(model, truth, size, **population_options) for size in _parse_sample_sizes(n)]
        accumulators = [ResultAccumulator(population, list(specs), replicates) for population in populations]
        options = resolve_fit_options(fit_options, len(populations[0].names))
        # Deriving now rejects a prior that does not exist, and fills the cache for local workers.
        for spec in specs.values():
            prepare_derivation(spec, populations[0].pilot_data)
        # Monte Carlo error averages out over replicates, so each needs only one chain.
        defaults = {"show_progress": False, "chains": 1, "iter_sampling": 800}
        defaults |= {"parallel_chains": 1} if effective_n_jobs(n_jobs) > 1 else {}
        # Interleave the sample sizes, so that failures appear early and the remaining time is estimated well.
        schedule = [
            (accumulator, replicate_index) for replicate_index in range(replicates) for accumulator in accumulators
        ]

        def build_task(task_index: int) -> Task:
            accumulator, replicate_index = schedule[task_index]
            replicate = accumulator.population.draw(seed, replicate_index)
            accumulator.linear_terms[replicate_index] = replicate.linear_term
            seeded_options = options | {"seed": replicate.seed}
            return Task(
                specs, replicate.data, accumulator.population.newdata, seeded_options, defaults, predict_options
            )

        with (
            show_progress("Simulating", len(schedule)) as bar,
            closing(run_tasks_in_order(build_task, len(schedule), n_jobs)) as results,
        ):
            for (accumulator, replicate_index), result in zip(schedule, results, strict=True):
                accumulator.add_result(replicate_index, result)
                bar.update()

    study = pd.concat(
        [table for accumulator in accumulators for table in accumulator.build_tables()], ignore_index=True
    )
    study.attrs = {
        "seed": seed,
        "failures": [failure for accumulator in accumulators for failure in accumulator.iterate_failures()],
    }
    return study


def _validate_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(f"{name}={value!r:.80} must be an integer, {minimum} or more.")
    return int(value)


def _parse_sample_sizes(n: Any) -> list[int | None]:
    if n is None:
        return [None]
    if isinstance(n, pd.DataFrame | Mapping):
        raise ModelError("n is a table, but must be a sample size or a list of them. Pass a table as design=.")
    sizes = list(n) if pd.api.types.is_list_like(n) else [n]
    return list(dict.fromkeys(_validate_integer("n", size, 1) for size in sizes or [n]))
