"""Normalisation of text, and detection of labels and names that are nearly equal."""

import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

# No-break spaces and the full-width forms of ASCII become ASCII. A zero-width space, a byte-order mark and the
# NULs that pad fixed-width text are removed. Unicode's NFKC is too aggressive: it maps 10² to 102.
_TRANSLATION_TABLE = str.maketrans("\u00a0\u202f\u3000", "   ", "\u200b\ufeff\0") | {
    ord("！") + k: ord("!") + k for k in range(ord("~") - ord("!") + 1)
}


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, without surrounding whitespace or invisible characters."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFC", text.translate(_TRANSLATION_TABLE))
    return text.strip()


def find_label_replacements(values: pd.Series) -> dict[str, str | None]:
    """Map each label that normalisation changes to its normal form, or to None if it is only whitespace."""
    if values.dtype.kind not in "OU":
        return {}
    try:
        distinct_values = (
            values.dtype.categories if isinstance(values.dtype, pd.CategoricalDtype) else values.array.unique()
        )
    except TypeError, NotImplementedError:  # containers, which are rejected later with a better message
        return {}
    return {
        text: normalized or None
        for text in distinct_values.tolist()
        if isinstance(text, str) and (normalized := normalize_text(text)) != text
    }


def normalize_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return `frame` with the labels in the columns `names` normalised. The argument is not modified."""
    for name in names:
        if replacements := find_label_replacements(frame[name]):
            frame = frame.copy(deep=False)
            frame[name] = _replace_labels(frame[name], replacements).set_axis(frame.index)
    return frame


def _replace_labels(values: pd.Series, replacements: dict[str, str | None]) -> pd.Series:
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, levels = pd.factorize(pd.Index([replacements.get(level, level) for level in values.cat.categories]))
        merged_codes = np.append(codes, -1)[values.cat.codes]  # a missing value has the code -1
        return pd.Series(pd.Categorical.from_codes(merged_codes, levels, values.cat.ordered))
    return pd.Series([replacements.get(value, value) for value in values.tolist()], dtype=values.dtype)


def group_similar_levels(levels: Iterable[object]) -> list[list[str]]:
    """Return the groups of `levels` that differ only in case or a trailing period."""
    groups: dict[str, list[str]] = {}
    for level in levels:
        if isinstance(level, str):
            groups.setdefault(level.casefold().removesuffix("."), []).append(level)
    return [group for group in groups.values() if len(group) > 1]


def find_similar_name(name: str, names: Iterable[str]) -> str | None:
    """Return one of `names` that differs from `name` only in case, whitespace, underscores or Unicode form."""

    def normalize_name(text: str) -> str:
        return "".join(normalize_text(text).casefold().replace("_", " ").split())

    expected_key = normalize_name(name)
    return next((other for other in names if normalize_name(other) == expected_key), None)
