"""The fitted model, and loading one from a file."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.model import BoundModel
from pmmstan.diagnostics.checks import run_checks
from pmmstan.diagnostics.residuals import compute_cdf_intervals
from pmmstan.errors import ModelError, format_names
from pmmstan.likelihood.binding import bind_model
from pmmstan.numerics.threads import configure_numerics
from pmmstan.posterior.inference import InferenceResult, SamplingRequest
from pmmstan.posterior.joint import JointPosterior
from pmmstan.prediction.display import add_caption
from pmmstan.prediction.effects import Comparison
from pmmstan.prediction.fitted import FittedModel, validate_level
from pmmstan.prediction.grids import build_prediction_grid
from pmmstan.prediction.predictions import PredictionRequest, compute_predictions, validate_aggregate
from pmmstan.prediction.predictive_draws import draw_new_observations, draw_new_totals
from pmmstan.prediction.status import drop_codes
from pmmstan.prediction.summary import get_parameter_columns, summarize_parameters
from pmmstan.spec import PRIOR_PROPERTIES, Spec, validate_choice

INTERVAL_PRIOR_DESCRIPTION = (
    "the interval prior: Jeffreys', with any scale parameter treated separately, or flat on the link scales"
)


class Fit:
    """A fitted model, as returned by `Model.fit` and `load`."""

    def __init__(
        self,
        model: BoundModel,
        result: InferenceResult,
        source: pd.DataFrame | None = None,
        request: SamplingRequest | None = None,
    ) -> None:
        self._model, self._result, self._fitted = model, result, FittedModel(model, result, source, request)

    @property
    def spec(self) -> Spec:
        """The model specification, which `Model.from_spec` accepts."""
        return self._model.spec

    @property
    def seed(self) -> int:
        """The seed that reproduces this fit, generated at random if none was given."""
        return self._result.seed

    @property
    def method(self) -> str:
        """The inference method: "nuts", "quadrature", or "importance" for few parameters with a ridge or a pole."""
        if not self._result.posterior.chain_count:
            return "quadrature"
        return "nuts" if self.engine else "importance"

    @property
    def engine(self) -> str | None:
        """The engine that ran the sampler, "embedded" or "cmdstan", or None if `method` is not "nuts"."""
        return self._result.engine

    @property
    def data(self) -> pd.DataFrame:
        """A copy of the rows and columns that the fit used."""
        return self._model.data.frame.copy()

    @property
    def draws_prior(self) -> str:
        """A description of the prior used for `draws` and `summary`."""
        return "the edited program's prior" if self._result.edit else self._model.draws_prior

    @cached_property
    def draws(self) -> pd.DataFrame:
        """Equally weighted posterior draws under `draws_prior`, with one column per parameter."""
        posterior, edit = self._result.posterior, self._result.edit
        columns = get_parameter_columns(self._model, posterior, edit.added_names if edit else ())
        return pd.DataFrame({name: values[posterior.resampled_indices] for name, values in columns.items()})

    @configure_numerics()
    def predict(
        self,
        newdata: Any = None,
        *,
        target: Any = None,
        level: float = 0.95,
        intervals: str = "calibrated",
        aggregate: str | None = None,
        by: Any = None,
        interval_mcse: bool = False,
    ) -> pd.DataFrame:
        """Return predictive means with their intervals and the plug-in estimates.

        Parameters
        ----------
        newdata
            The rows to predict. By default, one row for an aggregate target, and otherwise the training rows.
        target
            One of `pmmstan.targets`, or a list of them, instead of the model's target. Each has its own prior. A list
            adds the index level `target`.
        level
            The nominal coverage of both intervals.
        intervals
            "calibrated" uses the interval prior, which has good coverage; "posterior" uses the matching prior.
        aggregate
            "sum" or "mean" of the rows' means, weighted by their frequency weights and trial counts.
        by
            The columns that group the rows for `aggregate`.
        interval_mcse
            Whether to add `mean_lower_mcse` and `mean_upper_mcse`, the Monte Carlo standard errors of those bounds.

        Returns
        -------
        DataFrame
            `mean` and its Monte Carlo standard error `mcse`; `plug_in` and `plug_in_corrected`; `mean_lower` and
            `mean_upper` for the target; `lower` and `upper` for a new observation; and `status`.

        Raises
        ------
        ModelError, DataError
            If an option is invalid, or `newdata` is incompatible with the model.
        """
        request = PredictionRequest(newdata, level, intervals, interval_mcse, aggregate, by)
        return drop_codes(compute_predictions(self._fitted, request, target))

    @configure_numerics()
    def contrast(
        self,
        rows_a: Any,
        rows_b: Any,
        kind: str = "difference",
        *,
        level: float = 0.95,
        intervals: str = "calibrated",
        interval_mcse: bool = False,
        target: Any = None,
    ) -> pd.DataFrame:
        """Compare the average target between two sets of rows.

        Parameters
        ----------
        rows_a, rows_b
            The two sets of rows, each in the format of `newdata` in `predict`.
        kind
            "difference" for a - b, or "ratio" or "odds_ratio" of a to b, which have their own matching priors.
        level, intervals, interval_mcse, target
            As for `predict`, with a single target.

        Returns
        -------
        DataFrame
            The columns of `predict`, without `lower` and `upper`.

        Raises
        ------
        ModelError, DataError
            If an option is invalid, or the rows are incompatible with the model.
        """
        comparison = Comparison(self._fitted.with_target(target), kind, level, intervals, interval_mcse)
        return drop_codes(comparison.compute_contrast(rows_a, rows_b))

    @configure_numerics()
    def effect(
        self,
        variable: str,
        *,
        by: Any = None,
        kind: str = "difference",
        values: Any = None,
        newdata: Any = None,
        target: Any = None,
        level: float = 0.95,
        intervals: str = "calibrated",
        interval_mcse: bool = False,
    ) -> pd.DataFrame:
        """Return the average effect on the target of changing one column, with all other columns held fixed.

        Parameters
        ----------
        variable
            The column name. Each level of a factor or a 0/1 column is compared with the reference level. For a numeric
            column, the effect is the average slope.
        by
            The columns that group the rows, for one effect per group.
        kind
            "difference", "ratio", "odds_ratio", or "slope", which is the default for a numeric column.
        values
            The values to compare instead of the levels or the slope, with the reference value first.
        newdata
            The rows to average over; by default the training rows.
        target, level, intervals, interval_mcse
            As for `predict`, with a single target.

        Returns
        -------
        DataFrame
            The columns of `contrast`, indexed by group and comparison.

        Raises
        ------
        ModelError, DataError
            If an option is invalid, or `values` or `newdata` is incompatible with the model.
        """
        comparison = Comparison(self._fitted.with_target(target), kind, level, intervals, interval_mcse)
        return drop_codes(comparison.compute_effect(variable, values, by, newdata))

    def grid(self, columns: Mapping[str, Any] | None = None, /, **keyword_columns: Any) -> pd.DataFrame:
        """Build prediction rows from every combination of the given values.

        Parameters
        ----------
        columns, **keyword_columns
            The values of each column to vary. Use `columns` for a name that is not a Python identifier.

        Returns
        -------
        DataFrame
            The rows, indexed by the given values. Other columns are at their medians or most frequent levels.
        """
        return build_prediction_grid(self._model, {**(columns or {}), **keyword_columns})

    @configure_numerics()
    def predict_draws(
        self,
        newdata: Any = None,
        *,
        posterior: str = "calibrated",
        seed: int | None = None,
        aggregate: str | None = None,
        by: Any = None,
    ) -> pd.DataFrame:
        """Draw new observations from a joint posterior predictive distribution.

        Parameters
        ----------
        newdata
            As for `predict`.
        posterior
            "calibrated" for the interval posterior, or "sampled" for the posterior of `draws`. All rows use this one
            posterior, because per-row matching priors define no joint posterior.
        seed
            The random seed; by default `Fit.seed`.
        aggregate, by
            As for `predict`. The posterior is then tilted so that the draws average to the means from `predict`.

        Returns
        -------
        DataFrame
            One row per draw, and one column per row of `newdata` or per aggregate. `attrs["prior"]` names the prior.

        Raises
        ------
        ModelError, DataError
            If an option is invalid, or `newdata` is incompatible with the model.
        """
        validate_aggregate(aggregate, by)
        fitted = (
            self._fitted if aggregate is None or self.spec.target.kind == "mean" else self._fitted.with_target("each")
        )
        joint, prior = self._select_posterior(fitted, posterior)
        generator = np.random.default_rng(self.seed if seed is None else seed)
        if aggregate is None:
            frame = draw_new_observations(fitted, joint.posterior, newdata, generator)
        else:
            frame = draw_new_totals(fitted, joint, newdata, aggregate, by, generator)
        frame.attrs["prior"] = prior + ", tilted to the reported means" * bool(aggregate)
        return frame

    @configure_numerics()
    def residuals(self, *, seed: int | None = None) -> pd.Series:
        """Return the randomised quantile residuals of the training rows at the MLE.

        Parameters
        ----------
        seed
            The seed that randomises discrete and censored responses within their CDF intervals; by default `Fit.seed`.

        Returns
        -------
        Series
            One residual per row. They are standard normal if the model is correct.

        Raises
        ------
        ModelError
            If the family is multivariate or the likelihood was edited.
        """
        scores = compute_cdf_intervals(self._fitted).draw_residuals(
            np.random.default_rng(self.seed if seed is None else seed)
        )
        return pd.Series(scores, index=self._model.data.index, name="residual")

    @configure_numerics()
    def check(self) -> pd.DataFrame:
        """Check the dispersion, zeros, tails, terms, serial correlation, influential rows and sampler.

        Returns
        -------
        DataFrame
            One row per check, with `status` ("ok" or "flagged"), `p_value`, `finding`, and `advice` if flagged.

        Raises
        ------
        ModelError
            If the family is multivariate or the likelihood was edited.
        """
        return run_checks(self._fitted)

    @configure_numerics()
    def summary(
        self, *, level: float = 0.95, exponentiate: bool = False, intervals: str = "calibrated"
    ) -> pd.DataFrame:
        """Summarise the parameters' posterior under `draws_prior`.

        Parameters
        ----------
        level
            The nominal coverage of `lower` and `upper`.
        exponentiate
            Whether to report regression coefficients as odds or rate ratios. This drops `mean`, `mcse` and `sd`, which
            are not invariant under exp.
        intervals
            "calibrated" uses the interval posterior, as `predict` does; "posterior" uses that of the other columns.

        Returns
        -------
        DataFrame
            One row per parameter, with its posterior summaries, the MLE, and the mode under Jeffreys' prior, which is
            Firth's estimate for a canonical link.

        Raises
        ------
        ModelError
            If an option is invalid, or `exponentiate` is set and the model has no regression coefficients.
        """
        posterior, edit = self._result.posterior, self._result.edit
        joint = self._fitted.get_joint_posterior(intervals)
        table = summarize_parameters(
            self._model, posterior, joint.posterior, edit.added_names if edit else None, validate_level(level)
        )
        if exponentiate:
            if not (coefficients := self._model.coefficient_names):
                raise ModelError("exponentiate=True applies to the coefficients of a regression formula.")
            table = table.drop(columns=["mean", "mcse", "sd"])
            selection = table.index.isin(coefficients), ["median", "lower", "upper", "mle", "jeffreys_mode"]
            table.loc[selection] = np.exp(table.loc[selection])
        interval_note = (
            f"lower, upper: {100 * level:.6g}% {'calibrated' if joint.for_intervals else 'posterior'} interval."
        )
        return add_caption(table, [*self._format_heading(), interval_note], prior=self.draws_prior)

    @configure_numerics()
    def to_arviz(self, *, posterior: str = "sampled") -> Any:
        """Export the fit to ArviZ.

        Parameters
        ----------
        posterior
            "sampled" for the draws under `draws_prior`, or "calibrated" for the interval posterior.

        Returns
        -------
        xarray.DataTree
            The draws, sampler statistics, pointwise log likelihood, predictive draws and observed data.

        Raises
        ------
        ModelError, DataError
            If `posterior` is invalid, or the pointwise arrays would exceed the size limit.
        """
        from pmmstan.io.arviz import build_data_tree

        joint, prior = self._select_posterior(self._fitted, posterior)
        return build_data_tree(self._model, self._result, joint.posterior, prior)

    def _select_posterior(self, fitted: FittedModel, posterior: str) -> tuple[JointPosterior, str]:
        """Return the joint posterior named by `posterior`, and a description of its prior."""
        validate_choice("posterior", posterior, ("calibrated", "sampled"))
        joint = fitted.get_joint_posterior("calibrated" if posterior == "calibrated" else "posterior")
        return joint, INTERVAL_PRIOR_DESCRIPTION if joint.for_intervals else self.draws_prior

    def save(self, path: Any) -> None:
        """Write this fit to one NetCDF file, which `pmmstan.load` reads.

        Parameters
        ----------
        path
            The output file, which is replaced atomically if it exists.

        Raises
        ------
        StorageError
            If the file cannot be written, or the fit contains a value that cannot be serialised.
        """
        from pmmstan.io.fits import save_fit

        save_fit(self._model, self._result, path)

    def _format_heading(self) -> list[str]:
        model, result, spec = self._model, self._result, self.spec
        response_note = f"; the event is {model.data.event!r}" if model.data.event else ""
        if (censoring := model.data.censoring) is not None:
            response_note = f", {model.data.freq_weights[~censoring.kind_masks['exact']].sum():g} of them censored"
        lines = [f"{spec.title}; {model.likelihood.observation_count:g} observations{response_note}"]
        if result.edit:
            lines.append(f"Prior: as edited in {result.edit.program.path}; no match is claimed.")
        else:
            lines += [f"Prior {spec.prior!r}: {PRIOR_PROPERTIES[spec.prior]}.", f"Solution: {model.solution}."]
        chains, draw_count = result.posterior.chain_count, len(result.posterior.log_weight)
        method_text = {
            "nuts": f"{draw_count} draws in {chains} chains",
            "importance": f"{draw_count} draws by importance sampling",
            "quadrature": "by quadrature",
        }[self.method]
        lines.append(f"Prior of the draws: {self.draws_prior}; {method_text}.")
        aliasing_notes = [f"no data for {format_names(aliased)}"] if (aliased := model.data.aliased_columns) else []
        estimate = model.matching.estimate
        diagnostics = [*[estimate.reason] * (estimate.parameters is None), *model.diagnostics]
        if notes := [
            *(diagnostic.format_message() for diagnostic in diagnostics),
            *aliasing_notes,
            *result.sampler_warnings,
        ]:
            lines.append(f"Note: {'; '.join(dict.fromkeys(notes))}.")
        return lines

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return str(self.summary()._repr_html_())

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._model.data
        return _rebuild_fit, (self.spec, data.frame, data.weight_columns, self._result)


@configure_numerics()
def load(path: Any, *, trusted: bool = False) -> Fit:
    """Read a fit that `Fit.save` wrote.

    Parameters
    ----------
    path
        The file to read.
    trusted
        Whether to accept a file that contains executable code, in an edited Stan program or in a formula.

    Returns
    -------
    Fit
        The restored fit.

    Raises
    ------
    StorageError
        If the file is unreadable, corrupt or incompatible, or contains code and `trusted` is False.
    """
    from pmmstan.io.fits import read_fit

    return Fit(*read_fit(path, trusted=trusted))


@configure_numerics()
def _rebuild_fit(spec: Spec, frame: pd.DataFrame, weight_columns: tuple[Any, Any], result: InferenceResult) -> Fit:
    return Fit(bind_model(spec, frame, *weight_columns), result)
