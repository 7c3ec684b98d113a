"""A model at its true parameters, which generates a study's data sets and gives the true target values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pmmstan.base.draws import Draws
from pmmstan.base.model import BoundModel
from pmmstan.compare import bind_baseline, get_spec
from pmmstan.data.table import convert_to_frame, format_row_labels
from pmmstan.errors import DataError, ModelError, PosteriorError
from pmmstan.likelihood.simulators import covariates
from pmmstan.likelihood.simulators.censoring import add_censoring
from pmmstan.likelihood.simulators.responses import ScoreFunction, build_simulator
from pmmstan.likelihood.symbol_values import build_covariate_quadrature
from pmmstan.model import Model
from pmmstan.numerics.arrays import Array

_PILOT_ROW_COUNT = 1000  # rows that approximate the covariate distributions in the Fisher information
_MAX_PILOT_ATTEMPTS = 20
_MIXTURE_ROW_COUNT = 2048  # rows that approximate a new observation's covariates under an averaged target


@dataclass(frozen=True)
class Replicate:
    """One simulated data set."""

    data: pd.DataFrame
    linear_term: Array
    """For each predicted row, the first-order error of any efficient estimate. Its mean is exactly zero."""
    seed: int
    """The seed for fitting `data`."""


class Population:
    """A generator of data sets of one sample size, from `model` at the parameters `truth`.

    Parameters
    ----------
    model, truth, n, design, newdata, var_weights, censor
        As for `simulate`, with a single sample size `n`.

    Attributes
    ----------
    index, values
        The labels of the predicted rows, and the true value of the target in each.
    newdata
        The argument of `Fit.predict` that estimates `values`.

    Raises
    ------
    ModelError, DataError, PosteriorError
        If the arguments are invalid, the target is not finite at `truth`, or no pilot data set can be fitted.

    Examples
    --------
    >>> population = Population(Model(family="poisson"), {"rate": 3.0}, n=10)
    >>> replicate = population.draw(seed=1, number=0)
    >>> bool(np.isclose(replicate.data["y"].mean(), population.values + replicate.linear_term)[0])
    True
    """

    def __init__(
        self,
        model: Model,
        truth: Any,
        n: int | None = None,
        design: Any = None,
        *,
        newdata: Any = None,
        var_weights: str | None = None,
        censor: Any = None,
    ) -> None:
        self.spec = spec = add_censoring(get_spec(model), censor)
        self._censor = censor
        if n is None and design is None:
            raise ModelError("A study needs its size. Give n, a design, or both.")
        self._fixed_covariates = frame = covariates.build_fixed_covariates(spec, design, n)
        self.n = n or len(convert_to_frame(design))
        # The pilot data use a separate random stream, so they are independent of the replicates.
        generator = np.random.default_rng(np.random.SeedSequence(0, spawn_key=(self.n,)))
        if frame is None:
            frame = self._draw_pilot_covariates(truth, var_weights, generator)
        self._simulator = build_simulator(spec, truth, frame, var_weights, censor)
        self._covariate_score_functions = {
            name: ScoreFunction(distribution)
            for name, distribution in covariates.find_parameter_dependent_covariates(spec).items()
        }
        if newdata is None and spec.each_row:
            newdata = pd.DataFrame(index=pd.RangeIndex(1)) if design is None else design
        self.newdata = None if newdata is None else covariates.add_binomial_response(spec, convert_to_frame(newdata))
        pilot = self._bind_pilot_data(frame, var_weights, generator)
        self.names, self.pilot_data = pilot.names, pilot.data
        if not pilot.has_rows:
            self.newdata = None
        self._initialize_targets(pilot, observation_count=pilot.likelihood.observation_count * self.n / len(frame))

    def draw(self, seed: int, number: int) -> Replicate:
        """Return the replicate with index `number` in the study with `seed`, independently of other replicates."""
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.n, number)))
        frame = self._fixed_covariates
        if frame is None:
            frame = covariates.draw_covariates(self.spec, self._simulator.unknowns, self.n, generator)
        data, score = self._draw_responses(frame, generator)
        return Replicate(data, self._influence @ score, int(generator.integers(2**31)))

    def compute_coverage(self, lower: Array, upper: Array) -> Array:
        """Return, for each predicted row, the true probability that a new observation is in [`lower`, `upper`]."""
        if self._observation_distribution is None:
            return np.full(len(lower), np.nan)
        if self.spec.family.is_count_valued:
            lower = np.where(lower == 0, -1.0, lower - 1e-7 * np.abs(lower))
        with np.errstate(all="ignore"):
            probabilities = np.mean(
                self._observation_distribution.cdf(upper[:, None]) - self._observation_distribution.cdf(lower[:, None]),
                axis=1,
            )
        return np.where(np.isnan(lower) | np.isnan(upper), np.nan, probabilities)

    def _draw_pilot_covariates(
        self, truth: Any, var_weights: str | None, generator: np.random.Generator
    ) -> pd.DataFrame:
        spec = self.spec
        true_values: dict[str, float] = {}
        if covariates.find_parameter_dependent_covariates(spec):
            # These distributions depend on `truth`, which can be parsed with placeholder rows.
            rows = pd.DataFrame(dict.fromkeys(covariates.get_covariate_columns(spec).values(), (1.0, 2.0)))
            true_values = build_simulator(spec, truth, rows, var_weights, self._censor).unknowns
        return covariates.draw_covariates(spec, true_values, max(self.n, _PILOT_ROW_COUNT), generator)

    def _draw_responses(self, frame: pd.DataFrame, generator: np.random.Generator) -> tuple[pd.DataFrame, Array]:
        """Return `frame` with simulated responses, and the total score at the true parameters."""
        columns, score = self._simulator.draw_responses(frame, generator)
        return frame.assign(**columns), score + self._compute_covariate_scores(frame).sum(0)

    def _compute_covariate_scores(self, frame: pd.DataFrame) -> Array:
        """Return each row's score from its covariates, which is 0 unless their distribution depends on a parameter."""
        true_values, total = self._simulator.unknowns, np.zeros((len(frame), len(self._simulator.true_parameters)))
        for name, score_function in self._covariate_score_functions.items():
            shared_symbols = score_function.family.unknowns
            x = frame[covariates.get_covariate_columns(self.spec)[name]].to_numpy()
            indices = [list(true_values).index(symbol.name) for symbol in shared_symbols]
            total[:, indices] += score_function(x, {symbol: true_values[symbol.name] for symbol in shared_symbols})
        return total

    def _bind_pilot_data(
        self, frame: pd.DataFrame, var_weights: str | None, generator: np.random.Generator
    ) -> BoundModel:
        """Bind the first simulated data set that is valid. Only its covariates affect the geometry at the truth."""
        for _ in range(_MAX_PILOT_ATTEMPTS):
            data, _score = self._draw_responses(frame, generator)
            if (is_invalid := data[self._simulator.columns].isna().any(axis=1).to_numpy()).any():
                raise ModelError(
                    f"At this truth the response has no distribution in {format_row_labels(data.index, is_invalid)}: "
                    "its mean is outside the family's range, or too large to draw. Change the truth."
                )
            try:
                return bind_baseline(self.spec, data, None, var_weights, self._simulator.dispersion)
            except PosteriorError as error:
                last_error = error
        raise PosteriorError(f"None of {_MAX_PILOT_ATTEMPTS} data sets of size {self.n} could be fitted. {last_error}")

    def _initialize_targets(self, pilot: BoundModel, observation_count: float) -> None:
        """Set the true target values, the score weights of the linear term, and new observations' distribution."""
        expansion_point = pilot.likelihood.expand_at(self._simulator.true_parameters)
        targets, true_draws = pilot.select_estimand(self.newdata), Draws(expansion_point.parameters[None])
        if not len(targets):
            raise DataError("newdata has no rows. Give at least one.")
        if targets.rows.is_missing.any():
            raise DataError(
                f"newdata lacks a value in {format_row_labels(targets.rows.index, targets.rows.is_missing)}. "
                "Drop or fill it."
            )
        if targets.rows.is_inestimable.any():
            raise DataError(
                "The design cannot estimate "
                f"{format_row_labels(targets.rows.index, targets.rows.is_inestimable)} of newdata."
            )
        derivatives = targets.estimand.compute_derivatives(expansion_point)
        self.index, self.values, gradient = targets.rows.index, derivatives.value, derivatives.gradient
        if self._covariate_score_functions and targets.is_aggregate:
            # Add the average's derivative through the covariate distribution, which `gradient` omits.
            points, weights = build_covariate_quadrature(self.spec, self._simulator.unknowns)
            points = points.rename(columns=covariates.get_covariate_columns(self.spec))
            terms = weights[:, None] * pilot.build_rows(points).evaluate_at(np.arange(len(points)), true_draws)
            self.values, gradient = terms.sum(0), gradient + terms.T @ self._compute_covariate_scores(points)
        if (is_undefined := ~np.isfinite(self.values)).any():
            raise ModelError(
                f"At this truth the target is {self.values[is_undefined][0]} in "
                f"{format_row_labels(self.index, is_undefined)}, so no estimate has a bias. "
                "Change the truth, or choose a target that exists, such as a quantile."
            )
        to_expansion = expansion_point.transform_gradient(np.eye(len(pilot.names))).T
        influence = gradient @ expansion_point.expansion.covariance @ to_expansion / observation_count
        # Any fixed weights keep the mean at zero; suboptimal ones only increase the variance.
        self._influence = np.where(np.isfinite(influence), influence, 0.0)
        is_mixture = targets.is_aggregate and self.spec.is_averaged
        repeated_parameters = np.tile(true_draws.parameters, (_MIXTURE_ROW_COUNT if is_mixture else 1, 1))
        # An expression has no row of covariates to draw a new observation in.
        lacks_distribution = self.spec.family.covariates and not pilot.has_rows
        self._observation_distribution = (
            None
            if lacks_distribution
            else targets.estimand.observations.get_distribution(np.arange(len(targets)), Draws(repeated_parameters))
        )
