"""Keeps a client's text from turning into control tokens.

Before a template sees client text, the first character of each control token's name in it is
swapped for a lone surrogate, which no valid text holds. The rendered prompt is cut at the names
that are left, which the template wrote, and the characters are swapped back.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby, takewhile
from typing import Any

_FIRST_SURROGATE = 0xD800
_NUM_SURROGATES = 0x800
_SURROGATE = re.compile("[\ud800-\udfff]")
# No token of a prompt reaches across this. It would stand for the character 0, with which no name begins.
TOKEN_BORDER = chr(_FIRST_SURROGATE)
_MAX_NESTING = 8  # of the groups in a pattern


def alternatives(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `names` as its one group, so that `split` keeps them."""
    choices = _longest_of(set(names), _MAX_NESTING)
    never_matches = "(?!)"
    return re.compile(f"({choices or never_matches})")


def _longest_of(names: Collection[str], nesting: int) -> str:
    """Names that begin alike share a branch. Gemma has 6,000, and `re` would try each at every "<" of a text."""
    if len(names) < 2 or not nesting:
        return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    shared = _common_prefix(names)
    rests = sorted((name.removeprefix(shared) for name in names), reverse=True)  # An empty one comes last.
    branches = [_longest_of(list(group), nesting - 1) for _, group in groupby(rests, lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"


def _common_prefix(names: Collection[str]) -> str:
    columns = zip(*names, strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def well_formed(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON can spell but UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)


def unescape(text: str) -> str:
    return _SURROGATE.sub(lambda match: chr(ord(match[0]) - _FIRST_SURROGATE), text.replace(TOKEN_BORDER, ""))


class Markup(str):
    """Text that we wrote ourselves, and that is not escaped."""


class Escaper:
    def __init__(self, names: Collection[str]) -> None:
        self._names = alternatives(names)
        self._beginnings = {name[:length] for name in names for length in range(1, len(name))}
        self._longest = max(map(len, names), default=0)

    def __call__(self, value: Any) -> Any:
        """Returns `value` with every string in it escaped, keys included."""
        if isinstance(value, str):
            return value if isinstance(value, Markup) else self._escape(value)
        if isinstance(value, Mapping):
            return {self(key): self(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(inner) for inner in value]
        return value

    def _escape(self, text: str) -> str:
        text = well_formed(text)
        num_hidden = 1
        while num_hidden:  # one pass is not enough, since names can overlap
            text, num_hidden = self._names.subn(lambda match: _hide(match[0]), text)
        # A template may trim this string and join it to another that supplies the rest of a name.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._beginnings:
                text = text[:start] + _hide(text[start:])
        return text


def _hide(text: str) -> str:
    # A character that has no surrogate to stand for it is left alone, and a later one is swapped.
    index = next((i for i, character in enumerate(text) if ord(character) < _NUM_SURROGATES), None)
    if index is None:
        return "\ufffd" + text[1:]
    return text[:index] + chr(_FIRST_SURROGATE + ord(text[index])) + text[index + 1 :]
