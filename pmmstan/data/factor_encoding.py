"""The levels of a factor, and its values in the form that formulaic encodes."""

from collections import UserString
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import C
from formulaic.utils.cast import as_columns

from pmmstan.data.column_reader import ColumnReader, compute_level_codes, find_observed_levels
from pmmstan.data.evaluation import describe_expression
from pmmstan.data.row_selection import issue_warning
from pmmstan.errors import format_names
from pmmstan.formula.expression import Expression
from pmmstan.formula.normalization import group_similar_levels
from pmmstan.formula.transforms import CategoricalValues


def find_factor_levels(factor_values: CategoricalValues) -> list[object]:
    """Return the observed levels, in the order that the formula gives, or else in their default order."""
    observed_values = find_observed_levels(factor_values.data)
    if factor_values.levels is None:
        return observed_values
    observed_set = set(observed_values)
    return [
        level for level in dict.fromkeys(np.array(factor_values.levels, dtype=object).flat) if level in observed_set
    ]


def encode_factor(factor: Expression, value: Any, levels: list[object], index: pd.Index, is_legacy: bool) -> Any:
    """Return `value` as a formulaic categorical factor with the given `levels`."""
    factor_values = value if isinstance(value, CategoricalValues) else CategoricalValues(pd.Series(value))
    codes = compute_level_codes(factor_values.data, levels, describe_expression(factor), index)
    data = pd.Series(pd.Categorical.from_codes(codes, categories=pd.Index(levels)))
    values = C(data, factor_values.contrasts, spans_intercept=factor_values.spans_intercept)
    if is_legacy or not any(isinstance(level, str) and level.startswith("__") for level in levels):
        return values
    return FactorValues(values, encoder=partial(_encode_all_columns, values.__formulaic_metadata__.encoder))


def _encode_all_columns(encoder: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call `encoder` and wrap its keys in UserString, since formulaic skips a str key that starts with "__"."""
    columns = as_columns(encoder(*args, **options))
    wrapped_columns = {UserString(key) if isinstance(key, str) else key: column for key, column in columns.items()}
    return FactorValues(wrapped_columns, metadata=columns.__formulaic_metadata__)


def warn_of_similar_levels(
    factors: Iterable[Expression], levels: dict[Expression, list[object]], reader: ColumnReader
) -> None:
    """Warn of distinct levels that may be different spellings of one level."""
    levels_by_source = {describe_expression(factor): source_levels for factor, source_levels in levels.items()}
    for name, use in (entry for factor in factors for entry in factor.inputs):
        if use == "text":
            source_levels = (
                reader.categorical_dtypes[name].categories
                if name in reader.categorical_dtypes
                else reader.text_values.get(name, [])
            )
            levels_by_source.setdefault(f"Column {name!r}", list(source_levels))
    for source, source_levels in levels_by_source.items():
        if groups := group_similar_levels(source_levels):
            issue_warning(
                f"{source} has levels that differ only in case or a trailing period: "
                f"{'; '.join(map(format_names, groups))}. They are treated as distinct. "
                "If they mean the same, give them one spelling."
            )
