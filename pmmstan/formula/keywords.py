"""Errors for keyword arguments of other packages, which here are formula terms or have another name."""

import re
from collections.abc import Mapping
from typing import Any

from pmmstan.errors import ModelError
from pmmstan.formula.parser import Formula
from pmmstan.formula.quoting import quote_column_name

_OFFSET_TEMPLATES = {"offset": "offset({})", "exposure": "offset(log({}))"}
_WEIGHT_KEYWORDS = ("weights", "weight", "sample_weight", "sample_weights")
_CLUSTER_KEYWORDS = ("cluster", "clusters", "groups", "cov_type", "cov_kwds")


def reject_unsupported_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise a `ModelError` if `keywords` has another package's argument for weights or clusters."""
    for name in keywords:
        if name in _WEIGHT_KEYWORDS:
            column = keywords[name] if isinstance(keywords[name], str) else "column"
            raise ModelError(
                f"There is no keyword {name}=. Pass fit(freq_weights={column!r}) if a row represents that many "
                f"identical rows, or fit(var_weights={column!r}) if its response is an average of that many "
                "observations. Neither takes survey weights: freq_weights would count them as observations, and "
                "the intervals and the bias correction would be wrong."
            )
        if name in _CLUSTER_KEYWORDS:
            raise ModelError(
                f"There is no keyword {name}=: rows are assumed independent, and there are no cluster-robust "
                "intervals or random effects. Give each cluster a coefficient with C(cluster) in the formula, or "
                "aggregate to one row for each cluster, with family='quasibinomial' or 'quasipoisson' for counts."
            )


def reject_offset_keywords(formula: Formula | None, keywords: Mapping[str, Any]) -> None:
    """Raise a `ModelError` that shows the corrected formula if `keywords` has "offset" or "exposure"."""
    offset_keywords = [name for name in _OFFSET_TEMPLATES if name in keywords]
    if not offset_keywords:
        return
    terms, assignments = [], []
    for name in offset_keywords:
        value = keywords[name]
        if not isinstance(value, str):
            # The name of a Series would mislead: np.log(data.years) is still called "years".
            assignments.append(f"{name}=...")
            value = name
        terms.append(
            _OFFSET_TEMPLATES[name].format(value if re.fullmatch(r"[\w.]+\(.*\)", value) else quote_column_name(value))
        )
    corrected = " + ".join([formula.text.strip() if formula else "y ~ 1", *terms])
    assign_advice = f", and pass data.assign({', '.join(assignments)}) with your values" if assignments else ""
    raise ModelError(
        f"There is no keyword {' or '.join(f'{name}=' for name in offset_keywords)}: an offset goes in the "
        f"formula, so that new rows can have their own. Write {corrected!r}{assign_advice}."
    )
