"""Substitution of placeholder identifiers for column names that are not valid Python identifiers."""

import keyword
import re
import unicodedata

from pmmstan.errors import ModelError

_TOKEN_PATTERN = re.compile(r"""`(?P<quoted>[^`]*)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?P<bare>[\w.]+)""", re.S)
# Keywords that are common names of columns and have no use in a formula.
_KEYWORD_NAMES = frozenset({"yield", "class", "return", "from", "pass", "def", "del", "global", "import"})


def is_identifier(name: str) -> bool:
    """Return whether Python parses `name` as exactly that identifier."""
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)


def quote_column_name(name: str) -> str:
    """Return the column `name` as a formula must spell it, in backticks if necessary."""
    return name if is_identifier(name) else f"`{name}`"


class Quoting:
    """A formula's text with placeholders, and the mapping between placeholders and column names."""

    def __init__(self, text: str) -> None:
        self._prefix = "_q"
        while self._prefix in unicodedata.normalize("NFKC", text):
            self._prefix += "q"
        self._placeholder_by_name: dict[str, str] = {}
        self._name_by_placeholder: dict[str, str] = {}
        self.text = _TOKEN_PATTERN.sub(self._replace_token, text)

    def _replace_token(self, match: re.Match[str]) -> str:
        quoted, bare = match["quoted"], match["bare"]
        if quoted == "":
            raise ModelError("The formula has empty backticks. Put a column's name between them.")
        if quoted is not None:
            return f" {quoted if is_identifier(quoted) else self._register_placeholder(quoted)} "
        if bare is not None and (bare in _KEYWORD_NAMES or not unicodedata.is_normalized("NFKC", bare)):
            return self._register_placeholder(bare)
        return match[0]

    def _register_placeholder(self, name: str) -> str:
        placeholder = self._placeholder_by_name.setdefault(name, f"{self._prefix}{len(self._placeholder_by_name)}_")
        self._name_by_placeholder[placeholder] = name
        return placeholder

    def get_token(self, name: str) -> str:
        """Return the identifier that refers to the column `name` in `text`."""
        return self._placeholder_by_name.get(name, name)

    def get_column_name(self, token: str) -> str:
        """Return the column that the identifier `token` refers to."""
        return self._name_by_placeholder.get(token, token)

    def restore_names(self, code: str) -> str:
        """Return `code` with each placeholder replaced by its column name in backticks."""
        return re.sub(rf"{self._prefix}\d+_", lambda match: f"`{self.get_column_name(match[0])}`", code)
