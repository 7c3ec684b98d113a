"""The model specification, which is independent of any data."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from numbers import Integral
from pathlib import Path
from typing import Any

from pmmstan.arguments import build_spec, match_covariates
from pmmstan.base.model import BoundModel
from pmmstan.data.table import convert_to_frame, is_table
from pmmstan.derive import derive_model
from pmmstan.engines.selection import ENGINES
from pmmstan.errors import ModelError, StorageError, format_names
from pmmstan.fit import Fit
from pmmstan.formula.censoring import TruncationPrior
from pmmstan.formula.keywords import reject_offset_keywords, reject_unsupported_keywords
from pmmstan.inspection import Geometry, compute_log_prior, compute_matching_error
from pmmstan.io.migrations.programs import build_compatible_data
from pmmstan.io.programs import read_program
from pmmstan.likelihood.binding import bind_model, build_single_slope_error
from pmmstan.numerics.arrays import Array
from pmmstan.numerics.threads import configure_numerics
from pmmstan.posterior.inference import SamplingRequest, infer_by_quadrature, infer_by_sampling
from pmmstan.spec import PRIOR_PROPERTIES, Spec, format_model_call, validate_choice


class Model:
    """A family, a prior, and the target that the prior is derived for.

    Parameters
    ----------
    formula
        A regression formula. Omit it for independent, identically distributed observations.
    family
        A name such as "bernoulli", one of `pmmstan.families`, or a `Family`.
    prior
        "pmm" matches the plug-in mean and "aup" is unbiased; "mm", "jeffreys" and "flat" are for comparison.
    link
        The link function for `formula`; by default the family's first link.
    target
        "each" row, the "average" over covariates, an expression in the parameters, or one of `pmmstan.targets`.
    covariates
        Independent distributions, by covariate name, to average the target over.
    solver
        "auto"; "ode" for quadrature and an ODE even where a closed form exists; or "tilt".
    base_prior
        A log density in the parameters, which selects one of the many solutions of a multiparameter model.
    formulas
        Formulas for the family's other parameters, as in {"sigma": "~ site"}. Those without one are constant.

    Raises
    ------
    ModelError
        If an argument is invalid or unknown, or the arguments are incompatible.

    Examples
    --------
    >>> from pmmstan import families
    >>> fit = Model(family=families.LogNormal(sigma=1)).fit([0.5, 1.0, 2.0], method="quadrature")
    >>> print(fit.predict()[["mean", "plug_in"]].round(6))
           mean   plug_in
    0  1.648721  1.648721
    """

    __slots__ = ("_sampler_defaults", "_spec")

    def __init__(
        self,
        formula: str | None = None,
        *,
        family: Any,
        prior: str = "pmm",
        link: str | None = None,
        target: Any = None,
        covariates: Mapping[str, Any] | None = None,
        solver: str = "auto",
        base_prior: Any = None,
        formulas: Mapping[str, str] | None = None,
        **unknown_options: Any,
    ) -> None:
        self._spec = build_spec(formula, family, prior, link, target, covariates, solver, base_prior, formulas)
        self._sampler_defaults: Mapping[str, Any] = {}
        reject_offset_keywords(self._spec.formula, unknown_options)
        reject_unsupported_keywords(unknown_options)
        if unknown_options:
            raise ModelError(
                f"Model takes no argument {format_names(unknown_options)}. Weights and sampler options go to fit."
            )

    @property
    def spec(self) -> Spec:
        """The validated model specification."""
        return self._spec

    def with_prior(self, prior: str) -> Model:
        """Return a copy of this model with the prior named `prior`."""
        return Model.from_spec(self.spec.with_prior(prior))

    def with_sampler_defaults(self, options: Mapping[str, Any]) -> Model:
        """Return a copy of this model that uses `options` as default sampler options whenever it runs Stan."""
        model = Model.from_spec(self.spec)
        model._sampler_defaults = options
        return model

    @classmethod
    def from_spec(cls, spec: Spec) -> Model:
        """Return the model described by `spec`, such as `Fit.spec`."""
        model = object.__new__(cls)
        model._sampler_defaults = {}
        model._spec = replace(
            spec,
            legacy_reading=False,
            truncation_prior=TruncationPrior(),
            covariate_columns=match_covariates(spec.formula, spec.family),
        )
        return model

    @property
    def stan_code(self) -> str:
        """The Stan program, which contains no data and so applies to any data set."""
        return derive_model(self.spec).program.code

    @property
    def geometry(self) -> Geometry:
        """The Fisher information, third-order terms, target and log prior, as SymPy expressions."""
        return Geometry.from_spec(self.spec)

    def write_stan(self, path: Any, *, overwrite: bool = False) -> Path:
        """Write the Stan program to a file.

        Parameters
        ----------
        path
            The output file. Missing parent directories are created.
        overwrite
            Whether to replace an existing file whose content differs from `stan_code`.

        Returns
        -------
        Path
            The file written.

        Raises
        ------
        StorageError
            If the file cannot be written, or has different content and `overwrite` is False.
        """
        file, code = Path(path).expanduser(), self.stan_code
        try:
            if not overwrite and file.exists() and file.read_text("utf-8-sig", errors="replace") != code:
                raise StorageError(
                    f"{str(file)!r} contains an edited or different program. Pass overwrite=True to replace it."
                )
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code, encoding="utf-8")
        except OSError as error:
            raise StorageError(f"Cannot write {str(file)!r}: {error.strerror}.") from error
        return file

    @configure_numerics()
    def stan_data(
        self,
        data: Any,
        newdata: Any = None,
        tabulate: bool = True,
        *,
        freq_weights: str | None = None,
        var_weights: str | None = None,
    ) -> dict[str, Any]:
        """Build the input with which standalone CmdStan runs the program and reproduces `Fit.predict`.

        Parameters
        ----------
        data, tabulate, freq_weights, var_weights
            As for `fit`.
        newdata
            As for `Fit.predict`.

        Returns
        -------
        dict
            The values of the program's data variables, by name.

        Raises
        ------
        ModelError, DataError
            If `data` needs a program other than `stan_code`, or is invalid.
        """
        bound_model = bind_model(self.spec, data, freq_weights, var_weights)
        self._validate_program_unchanged(bound_model, "stan_data")
        should_predict_rows = bound_model.has_rows and (newdata is not None or bound_model.aggregate_target is None)
        return build_compatible_data(
            bound_model,
            bound_model.program.get_edit_flags(tabulate),
            bound_model.build_rows(newdata) if should_predict_rows else None,
        )

    @configure_numerics()
    def log_prior(self, params: Mapping[str, Any], data: Any = None, **weights: Any) -> Array:
        """Evaluate the log density, up to a constant, of the prior used for `Fit.draws`.

        Parameters
        ----------
        params
            The values of each parameter, by name. They are broadcast together.
        data, **weights
            The data and any `freq_weights` or `var_weights`, for a prior that depends on the design or the MLE.

        Returns
        -------
        ndarray
            The log densities, in the broadcast shape of `params`.

        Raises
        ------
        ModelError
            If `params` does not name exactly the model's parameters, or `data` is required and missing.
        """
        return compute_log_prior(self.spec, params, None if data is None else bind_model(self.spec, data, **weights))

    @configure_numerics()
    def matching_error(self, log_prior: Any, at: Mapping[str, Any], data: Any = None, newdata: Any = None) -> Any:
        """Compute the limit of n * (Bayesian mean - plug-in) under any prior: equation (2.2) of the paper.

        Parameters
        ----------
        log_prior
            An expression in the parameters, or a function of a mapping like `at`.
        at
            The value of each parameter, by name. Without `data`, arrays are accepted and broadcast.
        data
            The data, required if the Fisher information depends on observed covariates.
        newdata
            The rows to evaluate, as for `Fit.predict`.

        Returns
        -------
        float, ndarray or Series
            The matching error. With `data`, per-row targets give a Series with one value per row.

        Raises
        ------
        ModelError
            If `at` does not name exactly the model's parameters, or `data` is required and missing.
        """
        return compute_matching_error(
            self.spec, log_prior, at, None if data is None else bind_model(self.spec, data), newdata
        )

    @configure_numerics()
    def fit(
        self,
        data: Any,
        *,
        seed: int | None = None,
        stan_file: Any = None,
        extra_data: Mapping[str, Any] | None = None,
        freq_weights: str | None = None,
        var_weights: str | None = None,
        method: str = "nuts",
        engine: str = "auto",
        tabulate: bool = True,
        **sampler_options: Any,
    ) -> Fit:
        """Fit the model to `data`.

        Parameters
        ----------
        data
            A table, or a sequence of values for independent observations.
        seed
            An integer from 0 to 2**32 - 1. The same seed gives the same results.
        stan_file, extra_data
            The path of an edited copy of the program, and the variables that the edit added to its data block.
        freq_weights, var_weights
            The names of weight columns, with the same meaning as in statsmodels. Neither accepts survey weights.
        method
            "nuts" samples with Stan. "quadrature" integrates over one parameter, with no Monte Carlo error.
        engine
            "embedded" runs Stan in this process, and "cmdstan" compiles the program. "auto" uses "embedded" if that
            supports the program and the options.
        tabulate
            Whether to precompute a one-parameter prior's integrals, instead of solving them at every step.
        **sampler_options
            Options of cmdstanpy's `sample`, such as `iter_sampling`.

        Returns
        -------
        Fit
            The fitted model.

        Raises
        ------
        ModelError, DataError
            If an option is invalid, or `data` is incompatible with the model.
        PosteriorError
            If the posterior is improper.
        StanError
            If Stan cannot compile or run the program.
        """
        reject_offset_keywords(self.spec.formula, sampler_options)
        reject_unsupported_keywords(sampler_options)
        validate_choice("method", method, ("nuts", "quadrature"))
        validate_choice("engine", engine, ENGINES)
        if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**32):
            raise ModelError(f"seed={seed!r} must be an integer from 0 to 2**32 - 1.")
        if method == "quadrature" and (stan_file or extra_data or sampler_options or engine != "auto"):
            raise ModelError(
                "method='quadrature' runs no Stan program, so it takes no engine, stan_file, extra_data "
                "or sampler options."
            )
        seed = secrets.randbelow(2**31) if seed is None else int(seed)
        source = convert_to_frame(data).copy(deep=False) if is_table(data) else None
        bound_model = bind_model(self.spec, data if source is None else source, freq_weights, var_weights)
        if method == "quadrature":
            return Fit(bound_model, infer_by_quadrature(bound_model, seed), source)
        if stan_file is not None:
            self._validate_program_unchanged(bound_model, "a Stan file")
        request = SamplingRequest(
            seed, engine, tabulate, {**self._sampler_defaults, **sampler_options}, bool(sampler_options)
        )
        return Fit(
            bound_model,
            infer_by_sampling(bound_model, request, read_program(bound_model, stan_file, extra_data)),
            source,
            request,
        )

    def _validate_program_unchanged(self, bound_model: BoundModel, purpose: str) -> None:
        """Raise ModelError if the data make `bound_model` use a program other than `stan_code`."""
        if bound_model.program.source.code != self.stan_code:
            if (censoring := bound_model.spec.censoring) is not None:
                call = format_model_call(f"{censoring.text} ~ 1", self.spec.family.name)
                raise ModelError(
                    f"These values are censored, and the model's program is not. For {purpose}, write {call}."
                )
            raise build_single_slope_error(self.spec, purpose)

    def __repr__(self) -> str:
        return f"{self.spec.title}\nPrior {self.spec.prior!r}: {PRIOR_PROPERTIES[self.spec.prior]}."

    def _repr_html_(self) -> str:
        return "".join(f"<div>{escape(line)}</div>" for line in repr(self).split("\n"))
