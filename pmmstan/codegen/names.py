"""Allocation of Stan identifiers that are valid, unreserved and unique."""

import re
import unicodedata
from collections.abc import Hashable

_STAN_KEYWORDS = """array auto break cholesky_factor_corr cholesky_factor_cov complex complex_matrix complex_row_vector
complex_vector continue corr_matrix cov_matrix data else export extern false for functions generated get_lp if
in int jacobian lower matrix model multiplier offset ordered parameters positive_ordered print profile quantities
real reject repeat return row_vector simplex static struct target then transformed true truncate tuple typedef
unit_vector until upper var vector void while fatal_error sum_to_zero_vector sum_to_zero_matrix
row_stochastic_matrix column_stochastic_matrix"""
# Names that the generated programs or the C++ headers define.
_PREDEFINED_NAMES = """N N_new N_points N_nodes P X Z i z free lprior centre spread tabulate table table_size
table_from table_to
for_intervals target_value target_new log_weight log_weight_new log_prior interval_log_prior row_target
row_log_weight position state direction moving known which complement log_density total magnitude term time
previous span path points values count log_prior_along polygamma log_Phi guarded log_anchor softplus inv_gamma_q
log_determinant_scaled log_inv_cloglog log_gamma_tail log_inc_beta log_count_tail tail_nodes tail_log_weights
free_centre free_spread fence table_value x_law middle half angles order
NULL EOF errno stdin stdout stderr linux unix"""
RESERVED_NAMES = frozenset((_STAN_KEYWORDS + " " + _PREDEFINED_NAMES).split())


class NameRegistry:
    """The identifiers in use in one program."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._used_names = set(RESERVED_NAMES)

    def get_or_allocate(self, key: Hashable, preferred_name: str) -> str:
        """Return the identifier of `key`, allocating one from `preferred_name` on first use."""
        if key not in self._names:
            self._names[key] = self.allocate_name(preferred_name)
        return self._names[key]

    def allocate_name(self, preferred_name: str) -> str:
        """Return an unused, valid identifier that is as close to `preferred_name` as Stan allows."""
        transliterated = "".join(map(_transliterate_character, unicodedata.normalize("NFKD", preferred_name)))
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", transliterated))
        stem = stem if stem[:1].isalpha() else f"value_{stem}".rstrip("_")
        name, suffix = stem, 1
        while name in self._used_names or re.search(r"_(lp|rng|lpdf|lpmf|lupdf|lupmf|cdf|lcdf|lccdf|jacobian)$", name):
            suffix += 1
            name = f"{stem}_{suffix}"
        self._used_names.add(name)
        return name


def _transliterate_character(character: str) -> str:
    """Return the name of a Greek letter, "" for a combining mark, and any other character unchanged."""
    words = unicodedata.name(character, "").lower().split()
    return words[-1] if words[:1] == ["greek"] else "" if unicodedata.combining(character) else character
