"""The right-hand side of a formula, with the knots, moments and levels that were fitted on the training rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term

from pmmstan.data.aliasing import Aliases, find_aliases
from pmmstan.data.column_reader import ColumnReader, Inputs, fit_column_reader
from pmmstan.data.evaluation import (
    TransformStates,
    build_nonfinite_error,
    convert_to_vector,
    create_states,
    evaluate_expression,
)
from pmmstan.data.factor_encoding import encode_factor, find_factor_levels, warn_of_similar_levels
from pmmstan.data.rank import validate_rank
from pmmstan.errors import DataError, ModelError, PmmError
from pmmstan.formula.expression import Expression
from pmmstan.formula.limits import MAX_CELLS, MAX_COLUMNS, validate_size
from pmmstan.formula.terms import ParsedFormula, format_term_name
from pmmstan.formula.transforms import CategoricalValues

# Up to this total frequency weight, rows are replicated to compute knots and moments.
MAX_REPLICATED_ROW_COUNT = 1_000_000


@dataclass(frozen=True)
class Basis:
    """The mapping from rows with no missing values to the design matrix and the offset."""

    parsed_formula: ParsedFormula
    reader: ColumnReader
    states: dict[Expression, TransformStates]
    levels: dict[Expression, list[object]]
    spec: formulaic.ModelSpec
    is_legacy: bool
    aliases: Aliases = field(default_factory=Aliases)

    @property
    def columns(self) -> tuple[str, ...]:
        return self._drop_aliased(self.spec.column_names)

    @property
    def column_terms(self) -> tuple[str, ...]:
        return self._drop_aliased(self._unreduced_column_terms)

    @property
    def aliased_columns(self) -> tuple[str, ...]:
        names = self.spec.column_names
        return tuple(names[j] for j in self.aliases.dropped_indices)

    @property
    def _unreduced_column_terms(self) -> list[str]:
        names = ["Intercept"] * self.parsed_formula.has_intercept + [
            format_term_name(term) for term in self.parsed_formula.terms
        ]
        structure = self.spec.structure or []
        return [name for name, row in zip(names, structure, strict=True) for _ in row.columns]

    def _drop_aliased(self, names: Sequence[str]) -> tuple[str, ...]:
        dropped_indices = set(self.aliases.dropped_indices)
        return tuple(name for j, name in enumerate(names) if j not in dropped_indices)

    def transform_rows(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the design matrix, the offset and a mask of the rows that the training data cannot estimate."""
        values = self._evaluate_expressions(frame)
        X, offset = self._build_arrays(self._encode_factors(values, frame.index), values, frame.index)
        return self.aliases.drop_columns(X), offset, self.aliases.find_inestimable_rows(X)

    def validate_row_independence(self, training_frame: pd.DataFrame) -> None:
        """Reject code such as x - x.mean(), whose value in one row depends on the other rows."""
        untrusted_expressions = [expression for expression in self.states if expression.untrusted_code]
        if not untrusted_expressions:
            return
        all_values = self._evaluate_expressions(training_frame)
        for row_index in {0, len(training_frame) // 2, len(training_frame) - 1}:
            row = training_frame.take([row_index])
            inputs = self.reader.read_inputs(row)
            for expression in untrusted_expressions:
                try:
                    row_value = evaluate_expression(expression, inputs, self.states[expression], row.index)
                except PmmError:
                    row_value = None
                if row_value is None or not _is_row_equal(all_values[expression], row_index, row_value):
                    raise ModelError(
                        f"The term {expression.label!r} depends on the other rows, so it would change its "
                        "meaning on new data. Use center(x) or scale(x), or compute it as a column first."
                    )

    def _evaluate_expressions(self, frame: pd.DataFrame) -> dict[Expression, Any]:
        inputs = self.reader.read_inputs(frame)
        return {
            expression: evaluate_expression(expression, inputs, states, frame.index)
            for expression, states in self.states.items()
        }

    def _encode_factors(self, values: dict[Expression, Any], index: pd.Index) -> formulaic.ModelMatrix:
        """Return formulaic's model matrix for the evaluated expressions `values`."""
        context = {}
        for factor in self.parsed_formula.factors:
            value = values[factor]
            if factor in self.levels:
                value = encode_factor(factor, value, self.levels[factor], index, self.is_legacy)
            elif isinstance(value, CategoricalValues):
                value = convert_to_vector(factor, value)
            context[factor.label] = value
        empty_frame = pd.DataFrame(index=pd.RangeIndex(len(index)))
        try:
            with np.errstate(all="ignore"):
                return PandasMaterializer(empty_frame, context=context).get_model_matrix(self.spec)
        except (formulaic.errors.FormulaicError, ValueError, TypeError, IndexError) as error:
            raise DataError(
                f"The formula's terms cannot be coded ({error}). Check its levels and contrasts."
            ) from error

    def _build_arrays(
        self, matrix: formulaic.ModelMatrix, values: dict[Expression, Any], index: pd.Index
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `matrix` as a float array, which must be finite, and the sum of the offsets."""
        X = np.ascontiguousarray(matrix.__wrapped__, dtype=float)
        is_finite = np.isfinite(X)
        if not is_finite.all():
            column_index = int(np.argmin(is_finite.all(axis=0)))
            raise build_nonfinite_error(self._unreduced_column_terms[column_index], index, ~is_finite[:, column_index])
        offset = np.zeros(len(index))
        for expression in self.parsed_formula.offsets:
            offset += convert_to_vector(expression, values[expression])
        return X, offset


def fit_basis(
    parsed_formula: ParsedFormula, frame: pd.DataFrame, frequency_weights: np.ndarray, is_legacy: bool
) -> tuple[Basis, np.ndarray, np.ndarray]:
    """Return the basis, the full-rank design matrix and the offset of the training rows `frame`."""
    validate_size(len(frame), parsed_formula.has_intercept + len(parsed_formula.terms))
    expressions = (*parsed_formula.factors, *parsed_formula.offsets)
    reader = fit_column_reader(expressions, frame)
    inputs = reader.read_inputs(frame)
    states, values = {}, {}
    for expression in expressions:
        states[expression], values[expression] = _fit_expression(expression, inputs, frame.index, frequency_weights)
    levels = {
        f: find_factor_levels(values[f]) for f in parsed_formula.factors if isinstance(values[f], CategoricalValues)
    }

    # Every factor is passed to formulaic already evaluated, and is looked up by its label.
    intercept_label = "1"
    while any(factor.label == intercept_label for factor in parsed_formula.factors):
        intercept_label += " "  # a column named 1 is not the intercept
    terms = [Term([Factor(intercept_label, eval_method="literal")])] * parsed_formula.has_intercept + [
        Term([Factor(factor.label, eval_method="lookup") for factor in term]) for term in parsed_formula.terms
    ]
    formula = formulaic.SimpleFormula(terms, _ordering="none")
    spec = formulaic.ModelSpec(formula=formula, output="numpy", na_action="ignore")
    basis = Basis(parsed_formula, reader, states, levels, spec, is_legacy)
    _validate_matrix_size(basis, values, frame)

    matrix = basis._encode_factors(values, frame.index)
    basis = replace(basis, spec=matrix.model_spec)
    _validate_columns(basis)
    X, offset = basis._build_arrays(matrix, values, frame.index)
    basis = _reduce_to_full_rank(basis, X, values, frame.index)
    if not is_legacy:
        warn_of_similar_levels(parsed_formula.factors, levels, reader)
    return basis, basis.aliases.drop_columns(X), offset


def _reduce_to_full_rank(basis: Basis, X: np.ndarray, values: dict[Expression, Any], index: pd.Index) -> Basis:
    """Return `basis` without the columns aliased by empty cells. Any other linear dependency raises a `DataError`."""
    try:
        validate_rank(X, basis.columns)
    except DataError:
        boolean_factors = [
            f for f in basis.parsed_formula.factors if f.code is None and basis.reader.kinds[f.label] == "bool"
        ]
        numeric_factors = [
            f for f in basis.parsed_formula.factors if f not in basis.levels and f not in boolean_factors
        ]
        if len(numeric_factors) == len(basis.parsed_formula.factors):
            raise
        # The second generator gives arbitrary constants whose products are all distinct.
        generators: list[Any] = [np.ones, partial(np.random.default_rng(0).uniform, 1, 2)]
        value_sets = (
            values | {f: _fill_with_constants(values[f], generator) for f in numeric_factors}
            for generator in generators
        )
        codes, scaled = (
            np.asarray(basis._encode_factors(value_set, index).__wrapped__, dtype=np.float64)
            for value_set in value_sets
        )
        aliases = find_aliases(codes, scaled)
    else:
        return basis
    # A fully aliased main effect is due to duplicate columns, not an empty cell. It is retained to fail the rank check.
    redundant_terms = {format_term_name(term) for term in basis.parsed_formula.terms if len(term) == 1}
    redundant_terms -= set(replace(basis, aliases=aliases).column_terms)
    column_terms = basis.column_terms
    basis = replace(
        basis,
        aliases=Aliases(tuple(r for r in aliases.dependencies if column_terms[r.dropped_index] not in redundant_terms)),
    )
    validate_rank(basis.aliases.drop_columns(X), basis.columns)
    return basis


def _fill_with_constants(value: Any, generate_constants: Callable[[tuple[int, ...]], np.ndarray]) -> Any:
    """Return a value with the structure of `value`, in which each column is constant."""
    if isinstance(value, dict):
        columns: Any = {key: _fill_with_constants(column, generate_constants) for key, column in value.items()}
    else:
        columns = np.broadcast_to(generate_constants(value.shape[1:]), value.shape).copy()
    return FactorValues(columns, metadata=value.__formulaic_metadata__) if isinstance(value, FactorValues) else columns


def _fit_expression(
    expression: Expression, inputs: Inputs, index: pd.Index, frequency_weights: np.ndarray
) -> tuple[TransformStates, Any]:
    """Return the fitted transform states of `expression` and its value. Integer weights count as replicated rows."""
    states = create_states(expression)
    value = evaluate_expression(expression, inputs, states, index)
    if (
        states
        and (frequency_weights > 1).any()
        and (frequency_weights % 1 == 0).all()
        and frequency_weights.sum() <= MAX_REPLICATED_ROW_COUNT
    ):
        row_indices = np.repeat(np.arange(len(index)), frequency_weights.astype(int))
        replicated_inputs = {
            entry: inputs[entry].take(row_indices).reset_index(drop=True) for entry in expression.inputs
        }
        states = create_states(expression)
        evaluate_expression(expression, replicated_inputs, states, index.take(row_indices))
        value = evaluate_expression(expression, inputs, states, index)
    return states, value


def _validate_matrix_size(basis: Basis, values: dict[Expression, Any], frame: pd.DataFrame) -> None:
    """Check the size of the design matrix before it is built."""
    column_counts = {
        f: len(basis.levels[f]) if f in basis.levels else _count_columns(values[f])
        for f in basis.parsed_formula.factors
    }
    min_column_count = max_column_count = int(basis.parsed_formula.has_intercept)
    for term in basis.parsed_formula.terms:
        # A term spans every combination of its levels, although other terms may supply some of the columns.
        spanned_count = math.prod(column_counts[factor] for factor in term)
        validate_size(len(frame), spanned_count, f"The term {format_term_name(term)!r}")
        min_column_count += math.prod(max(column_counts[factor] - 1, 1) for factor in term)
        max_column_count += spanned_count
    validate_size(len(frame), min_column_count)
    if max_column_count > MAX_COLUMNS or max_column_count * len(frame) > MAX_CELLS:
        first_row = frame.take([0])
        trial_basis = replace(basis, spec=basis.spec.update(encoder_state={}))
        validate_size(
            len(frame),
            trial_basis._encode_factors(trial_basis._evaluate_expressions(first_row), first_row.index).shape[1],
        )


def _count_columns(value: Any) -> int:
    return len(value) if isinstance(value, dict) else math.prod(value.shape[1:])


def _validate_columns(basis: Basis) -> None:
    """Reject a term that has no columns, and duplicate column names."""
    terms_with_columns = set(basis.column_terms)
    for term in basis.parsed_formula.terms:
        if format_term_name(term) not in terms_with_columns:
            single_level_notes = [
                f"{f.label!r} is always {basis.levels[f][0]!r}" for f in term if len(basis.levels.get(f, ())) == 1
            ]
            raise DataError(
                f"The term {format_term_name(term)!r} is constant "
                f"({', '.join(single_level_notes) or 'it makes no columns'}), "
                "so its effect cannot be estimated. Remove it from the formula."
            )
    columns = basis.columns
    if len(set(columns)) < len(columns):
        duplicate_name = next(name for name in columns if columns.count(name) > 1)
        raise DataError(f"Two coefficients would be named {duplicate_name!r}. Rename the column of that name.")


def _is_row_equal(all_values: Any, row_index: int, row_value: Any) -> bool:
    """Return whether row `row_index` of `all_values` equals `row_value`, which was computed from that row alone."""
    if isinstance(all_values, CategoricalValues):
        return isinstance(row_value, CategoricalValues) and bool(
            all_values.data.iloc[row_index] == row_value.data.iloc[0]
        )
    if isinstance(all_values, dict):
        return all(_is_row_equal(all_values[key], row_index, row_value[key]) for key in all_values)
    column = np.asarray(all_values)
    return np.allclose(column[row_index], np.asarray(row_value)[0], rtol=0, atol=1e-12 * np.abs(column).max())
