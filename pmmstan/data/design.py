"""The design matrix and response of a regression, for training rows and for new ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from pmmstan.data.basis import Basis, fit_basis
from pmmstan.data.censored_columns import find_missing_responses, read_recorded_bounds
from pmmstan.data.censoring import Censoring, Support, build_censoring
from pmmstan.data.response import Response, count_trials, read_levels, read_response
from pmmstan.data.row_selection import (
    drop_missing_rows,
    drop_rows,
    find_missing_rows,
    locate_text_errors,
    read_optional_weights,
    read_weights,
    select_model_data,
    validate_weight_names,
    warn_of_misspelled_columns,
)
from pmmstan.data.table import convert_to_floats, convert_to_frame, require_columns
from pmmstan.data.trials import infer_trials
from pmmstan.errors import ModelError
from pmmstan.formula.limits import validate_size
from pmmstan.formula.normalization import find_label_replacements, normalize_columns
from pmmstan.formula.parser import Formula
from pmmstan.formula.terms import ParsedFormula, collect_columns, parse_terms

ResponseKind = Literal["numeric", "binary", "binomial", "ordered", "unordered"]


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The design matrix and offset of one formula, such as that of an additional parameter."""

    X: np.ndarray
    offset: np.ndarray
    basis: Basis = field(repr=False)


@dataclass(frozen=True, eq=False)
class NewRows:
    """Rows to predict. `X` and `offset` are 0 where `is_missing`."""

    frame: pd.DataFrame
    index: pd.Index
    X: np.ndarray
    offset: np.ndarray
    is_missing: np.ndarray
    trials: np.ndarray | None  # 1 in a row that gives no count, and None if no row gives one
    var_weights: np.ndarray
    freq_weights: np.ndarray  # ones if the rows have no such column, and NaN where its value is missing
    is_inestimable: np.ndarray  # outside the span of the training rows, where X @ beta is not identified
    other_matrices: Mapping[str, DesignMatrix]


@dataclass(frozen=True, eq=False)
class Design:
    """The validated training data of a regression. Rebuilding from `frame` with the same arguments reproduces it."""

    formula: Formula
    frame: pd.DataFrame
    index: pd.Index
    columns: tuple[str, ...]
    column_terms: tuple[str, ...]
    X: np.ndarray
    offset: np.ndarray
    y: np.ndarray
    trials: np.ndarray | None
    freq_weights: np.ndarray
    var_weights: np.ndarray
    weight_columns: tuple[str | None, str | None]
    response_name: str
    event: str | None
    _basis: Basis = field(repr=False)
    other_matrices: Mapping[str, DesignMatrix]  # by parameter name
    levels: pd.Index | None  # of an ordinal or categorical response, whose codes are then in `y`
    censoring: Censoring | None

    # Empty defaults for the attributes that only `Observations` uses.
    response_columns: ClassVar[tuple[str, ...]] = ()
    covariate_columns: ClassVar[Mapping[str, str]] = {}

    @property
    def observation_counts(self) -> np.ndarray:
        """The number of observations that each row's response is the average of."""
        return self.var_weights * (1 if self.trials is None else self.trials)

    @property
    def aliased_columns(self) -> tuple[str, ...]:
        """The columns that were dropped, because the combinations of levels in the data cannot estimate them."""
        return self._basis.aliased_columns

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns that the right-hand side of any formula uses."""
        bases = (self._basis, *(other.basis for other in self.other_matrices.values()))
        return tuple(dict.fromkeys(name for basis in bases for name in basis.parsed_formula.variables))

    @property
    def categorical_columns(self) -> set[str]:
        """The columns that a formula encodes with C(...)."""
        bases = (self._basis, *(other.basis for other in self.other_matrices.values()))
        return {
            name
            for basis in bases
            for factor in basis.parsed_formula.factors
            for name, usage in factor.inputs
            if usage == "label"
        }

    def build_rows(self, newdata: Any = None) -> NewRows:
        """Return `newdata` encoded with the training basis, or the training rows if `newdata` is None."""
        if newdata is None:
            all_false = np.zeros(len(self.index), dtype=bool)
            weights = self.var_weights, self.freq_weights
            return NewRows(
                self.frame,
                self.index,
                self.X,
                self.offset,
                all_false,
                self.trials,
                *weights,
                all_false.copy(),
                self.other_matrices,
            )
        frame = convert_to_frame(newdata)
        validate_size(len(frame), len(self.columns))
        basis = self._basis
        variables = self.variables
        require_columns(frame, variables)
        # In legacy mode, a column that was not normalised in training may have levels that differ only in whitespace.
        frame = normalize_columns(
            frame, [v for v in variables if not (basis.is_legacy and find_label_replacements(self.frame[v]))]
        )
        is_missing = find_missing_rows(frame, variables)
        is_inestimable = np.zeros(len(frame), dtype=bool)
        complete_frame = frame.take(np.flatnonzero(~is_missing)) if is_missing.any() else frame

        def apply_basis(basis: Basis) -> DesignMatrix:
            basis.validate_row_independence(self.frame)
            X, offset = np.zeros((len(frame), len(basis.columns))), np.zeros(len(frame))
            if not is_missing.all():
                with locate_text_errors(frame):
                    X[~is_missing], offset[~is_missing], is_outside_span = basis.transform_rows(complete_frame)
                is_inestimable[~is_missing] |= is_outside_span
            return DesignMatrix(X, offset, basis)

        main_matrix, other_matrices = (
            apply_basis(basis),
            {name: apply_basis(other.basis) for name, other in self.other_matrices.items()},
        )
        trials = self._read_trials(frame)
        count_columns = (
            collect_columns(basis.parsed_formula.response) if self.trials is not None and trials is None else ()
        )
        warn_of_misspelled_columns(frame, self.frame, (*self.weight_columns, *count_columns))
        weights = self._read_var_weights(frame), read_optional_weights(frame, self.weight_columns[0])
        return NewRows(
            frame,
            frame.index,
            main_matrix.X,
            main_matrix.offset,
            is_missing,
            trials,
            *weights,
            is_inestimable,
            other_matrices,
        )

    def _read_trials(self, frame: pd.DataFrame) -> np.ndarray | None:
        """Return the trial count of each new row, or None if no row determines one."""
        if self.trials is None:
            return None
        response = self._basis.parsed_formula.response
        if len(response) == 1:  # the family fixes the trial count
            return np.full(len(frame), self.trials[0])
        trials = infer_trials(response, frame, self.frame)
        return np.where(trials > 0, trials, 1.0) if (trials > 0).any() else None

    def _read_var_weights(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the variance weights of new rows, with 1 where a weight is missing or not positive."""
        name = self.weight_columns[1]
        if name is None or name not in frame.columns:
            return np.ones(len(frame))
        require_columns(frame, [name])
        weights = convert_to_floats(frame[name], name)
        return np.where(weights > 0, weights, 1.0)


def build_design(
    formula: Formula,
    data: Any,
    *,
    response: ResponseKind,
    other_formulas: Mapping[str, Formula] | None = None,
    freq_weights: str | None = None,
    var_weights: str | None = None,
    is_legacy: bool = False,
    support: Support | None = None,
) -> Design:
    """Validate `data` against `formula` and convert it to arrays.

    This executes the formula's code: check `formula.untrusted_calls` first if it came from a file. A censored response
    needs the family's `support`.

    `is_legacy` reproduces the design of a fit saved in format version 1: text is not normalised, a level that starts
    with "__" has no column, time is measured in the column's resolution, and a number may be compared with text.
    """
    response_name = " + ".join(formula.response)
    if len(formula.response) == 2 and response != "binomial":
        raise ModelError(
            f"The response {response_name!r} has two parts, which only the binomial family reads, as successes and "
            f"failures. Use that family, or write I({response_name}) for the sum."
        )
    weight_columns = validate_weight_names(freq_weights, var_weights)
    frame = convert_to_frame(data)
    parsed_formula = _expand_dot(formula, frame, weight_columns, is_legacy)
    other_parsed_formulas = {
        key: _expand_dot(other, frame, weight_columns, is_legacy) for key, other in (other_formulas or {}).items()
    }
    variables = dict.fromkeys(
        name for parsed in (parsed_formula, *other_parsed_formulas.values()) for name in parsed.variables
    )
    with locate_text_errors(frame):
        frame = select_model_data(
            frame, (*collect_columns(parsed_formula.left_expressions), *variables), weight_columns, is_legacy
        )
        if len(parsed_formula.response) == 2:
            frame = drop_rows(frame, count_trials(parsed_formula.response, frame) == 0, "there are no trials")
        censoring_spec = parsed_formula.censoring
        is_missing = (
            find_missing_responses(censoring_spec, frame) | find_missing_rows(frame, [*variables, *weight_columns])
            if censoring_spec
            else None
        )
        frame = drop_missing_rows(frame, is_missing)

        if censoring_spec is not None:
            assert support is not None
            censoring, response_name = (
                build_censoring(read_recorded_bounds(censoring_spec, frame), support, frame.index, censoring_spec.text),
                censoring_spec.response_name,
            )
            response_data = Response(censoring.y, censoring=censoring)
        elif response in ("ordered", "unordered"):
            response_data = read_levels(parsed_formula.response[0], frame, is_ordered=response == "ordered")
        else:
            response_data = read_response(parsed_formula.response, frame, is_binary=response != "numeric")
        frequencies = read_weights(frame, freq_weights)
        total_weights = frequencies if response_data.trials is None else frequencies * response_data.trials
        basis, X, offset = fit_basis(parsed_formula, frame, total_weights, is_legacy)
        other_fits = {
            key: fit_basis(parsed, frame, total_weights, is_legacy) for key, parsed in other_parsed_formulas.items()
        }
    return Design(
        formula=formula,
        frame=frame,
        index=frame.index,
        columns=basis.columns,
        column_terms=basis.column_terms,
        X=X,
        offset=offset,
        y=response_data.y,
        trials=response_data.trials,
        freq_weights=frequencies,
        var_weights=read_weights(frame, var_weights),
        weight_columns=(freq_weights, var_weights),
        response_name=response_name,
        event=response_data.event,
        _basis=basis,
        other_matrices={
            key: DesignMatrix(basis_fit[1], basis_fit[2], basis_fit[0]) for key, basis_fit in other_fits.items()
        },
        levels=response_data.levels,
        censoring=response_data.censoring,
    )


def _expand_dot(formula: Formula, frame: pd.DataFrame, weight_columns: list[str], is_legacy: bool) -> ParsedFormula:
    """Parse `formula`, expanding a dot to the columns of `frame` that are neither response nor weights."""
    parsed_formula = parse_terms(formula.text, is_legacy=is_legacy)
    if not parsed_formula.has_dot:
        return parsed_formula
    excluded_columns = {*collect_columns(parsed_formula.left_expressions), *weight_columns}
    return parse_terms(
        formula.text, tuple(name for name in frame.columns if name not in excluded_columns), is_legacy=is_legacy
    )
