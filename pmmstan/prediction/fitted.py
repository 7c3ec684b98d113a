"""A bound model with its posteriors, from which every prediction starts."""

from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import pandas as pd

from pmmstan.base.diagnostics import Diagnostic, StatusCode
from pmmstan.base.matching import MatchedEstimand
from pmmstan.base.model import BoundModel
from pmmstan.data.table import convert_to_frame, require_columns
from pmmstan.errors import DataError, ModelError, format_names
from pmmstan.formula.normalization import normalize_columns
from pmmstan.likelihood.binding import bind_model
from pmmstan.posterior.edited import apply_edit
from pmmstan.posterior.inference import InferenceResult, SamplingRequest, infer_by_quadrature, infer_by_sampling
from pmmstan.posterior.joint import JointPosterior, add_dispersions
from pmmstan.prediction.display import add_caption, describe_response
from pmmstan.prediction.table import Predictor
from pmmstan.spec import Spec, validate_choice


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A bound model and its `InferenceResult`."""

    model: BoundModel
    result: InferenceResult
    source_frame: pd.DataFrame | None = None  # the user's full table, whose other columns may group the rows. Not saved
    request: SamplingRequest | None = None  # not saved
    # The fits for other targets, by `Spec.structure`.
    _by_structure: dict[str, FittedModel] = field(default_factory=dict)

    def with_target(self, target: Any) -> FittedModel:
        """Return the fit of the same model for `target`. The draws are reused if the posterior is the same."""
        if target is None or (spec := self.model.spec.with_target(target)).describe() == self.model.spec.describe():
            return self
        if self.result.edit:
            raise ModelError("An edited program computes its own target. Build the model with this one, and edit that.")
        cached = self if spec.structure == self.model.spec.structure else self._by_structure.get(spec.structure)
        if cached is not None and cached.model.spec.target == spec.target:
            return cached
        if cached is not None and cached.model.rebind_target is not None:
            return FittedModel(cached.model.rebind_target(spec), cached.result, self.source_frame)
        model = bind_model(spec, self.model.data.frame, *self.model.data.weight_columns)
        self._by_structure[spec.structure] = FittedModel(model, self._get_or_compute_result(model), self.source_frame)
        return self._by_structure[spec.structure]

    def _get_or_compute_result(self, model: BoundModel) -> InferenceResult:
        for cached in (self, *self._by_structure.values()):
            if model.posterior_key is not None and model.posterior_key == cached.model.posterior_key:
                return cached.result
        if not self.result.posterior.chain_count:
            return infer_by_quadrature(model, self.result.seed)
        request = self.request or SamplingRequest(self.result.seed, "auto", self.result.flags.tabulate, {})
        return infer_by_sampling(model, request)

    @property
    def spec(self) -> Spec:
        return self.model.spec

    @cached_property
    def training_frame(self) -> pd.DataFrame:
        """The rows that the fit used, with their other columns from `source_frame` if it is available."""
        frame, source = self.model.data.frame, self.source_frame
        if source is None or not (len(source) == len(frame) or source.index.is_unique):
            return frame
        other_columns = source.loc[:, ~source.columns.isin(frame.columns)]
        other_columns = other_columns if len(source) == len(frame) else other_columns.loc[frame.index]
        return pd.concat([frame.reset_index(drop=True), other_columns.reset_index(drop=True)], axis=1).set_axis(
            frame.index
        )

    @cached_property
    def _joint_posteriors(self) -> dict[str, JointPosterior]:
        model, result = self.model, self.result
        sampled = JointPosterior(model, result.posterior, False, result.seed)
        if result.interval_posterior is None:
            return {"calibrated": sampled, "posterior": sampled}
        posterior = add_dispersions(model.interval_density, result.interval_posterior)
        calibrated = JointPosterior(model, posterior, True, result.seed)
        return {"calibrated": calibrated, "posterior": sampled}

    def get_joint_posterior(self, intervals: str) -> JointPosterior:
        """Return the posterior that `intervals` names. An edited program has only the sampled one."""
        validate_choice("intervals", intervals, ("calibrated", "posterior"))
        return self._joint_posteriors[intervals]

    def build_predictor(
        self, level: float, intervals: str, interval_mcse: bool = False, include_observations: bool = True
    ) -> Predictor:
        result, joint = self.result, self.get_joint_posterior(intervals)
        sampler_warnings = (Diagnostic(StatusCode.SAMPLER_WARNING, detail=text) for text in result.sampler_warnings)
        diagnostics = (*[Diagnostic(StatusCode.EDITED_PROGRAM)] * bool(result.edit), *sampler_warnings)
        options = (not result.edit, include_observations, bool(interval_mcse))
        calibrated = self.get_joint_posterior("calibrated").posterior
        return Predictor(result.posterior, joint, calibrated, validate_level(level), diagnostics, *options)

    def select_estimand(self, newdata: Any) -> MatchedEstimand:
        """Return the estimand of `Fit.predict`: the aggregate target if there is one, or the rows of `newdata`."""
        if self.model.aggregate_target is None:
            return self.build_rows(newdata)
        return self._apply_any_edit(self.model.select_estimand(newdata))

    def build_rows(self, newdata: Any) -> MatchedEstimand:
        """Return the estimand with one target for each row of `newdata`."""
        if not self.model.has_rows:
            raise ModelError("Totals, contrasts and effects combine rows, and this model's target has no covariates.")
        return self._apply_any_edit(self.model.build_rows(newdata))

    def _apply_any_edit(self, targets: MatchedEstimand) -> MatchedEstimand:
        result = self.result
        return apply_edit(targets, self.model, result.edit, result.posterior, result.flags) if result.edit else targets

    def read_group_labels(self, newdata: Any, by: Any) -> pd.DataFrame | None:
        """Return the columns `by` of `newdata` or of the training rows, or None if `by` is None."""
        if by is None:
            return None
        columns = list(by) if isinstance(by, list | tuple) else [by]
        if not all(isinstance(name, str) for name in columns):
            raise ModelError(
                "by= takes the names of columns. Add the groups to the rows as a column, and pass its name."
            )
        frame = self.training_frame if newdata is None else convert_to_frame(newdata)
        if frame is self.model.data.frame and (
            missing_names := [name for name in columns if name not in frame.columns]
        ):
            raise DataError(
                f"This fit has only the columns that it used, not {format_names(missing_names)}: it was saved, or it "
                "dropped rows whose labels are not unique. Pass the rows too."
            )
        require_columns(frame, columns)
        return normalize_columns(frame, columns)[columns]

    def caption_table(self, table: pd.DataFrame, target: str, observation: str | None, level: float) -> pd.DataFrame:
        """Return `table` with a caption that describes `target`, the prior and the intervals."""
        kind = self.spec.target.kind
        subject = target if kind == "expression" else describe_response(target, self.model.data, kind == "mean")
        prior = "the edited prior" if self.result.edit else repr(self.spec.prior)
        lines = [f"mean: {subject}, under {prior}"]
        lines.append(f"mean_lower, mean_upper: {100 * level:.6g}% interval for that")
        return add_caption(
            table, lines + [f"lower, upper: {100 * level:.6g}% interval for {observation}"] * bool(observation)
        )


def validate_level(level: float) -> float:
    """Return `level` as a float, or raise ModelError unless it is strictly between 0 and 1."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ModelError(f"level={level!r} must be strictly between 0 and 1, such as 0.95.")
    return float(level)
