"""Helpers for writing grammars in llguidance's dialect of Lark, and for trying them on plain text.

In that dialect an upper-case name is a terminal, which is one regular expression and may use `&` (and) and `~` (not).
The lexer is greedy and never backs up, so text that is hard to split into pieces is best made one terminal.
"""

import json
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from moonlet.inputs.chat.markup import well_formed

if TYPE_CHECKING:
    from llguidance import LLTokenizer

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False)


def regex_literal(regex: str) -> str:
    """A regular expression in Rust's syntax, between slashes."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, '')}/"


def any_of(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(expressions) + ")"


def all_of(expressions: Iterable[str]) -> str:
    return "(" + " & ".join(f"({expression})" for expression in expressions) + ")"


def repeated(expression: str, at_least: int, at_most: int | None) -> str:
    if at_most == 0:
        return ""
    return f"({expression}){{{max(at_least, 0)},{'' if at_most is None else at_most}}}"


class RuleSet:
    """The lines of a grammar that is being written. Rules with the same body share one name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def rule(self, body: str, attributes: str = "") -> str:
        return self._define("rule", body, attributes)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body, "")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def _define(self, prefix: str, body: str, attributes: str) -> str:
        key = (prefix + attributes, body)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]


class TextMatcher:
    """Runs a grammar over the bytes of a text, in time linear in its length. A faulty grammar raises `ValueError`."""

    def __init__(self, grammar: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        self._matcher: LLMatcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
        self._first_mask = self._matcher.compute_bitmask()
        self.is_empty = self._matcher.is_error() and self._matcher.get_error().startswith("NoExtensionBias")
        if self._matcher.is_error() and not self.is_empty:
            raise ValueError(self._matcher.get_error())

    @classmethod
    def of_terminal(cls, expression: str) -> "TextMatcher":
        return cls(f"start: TEXT\nTEXT: {expression}")

    def matches(self, text: str) -> bool:
        if self.is_empty:
            return False
        data = list(text.encode(errors="replace"))
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def can_start_with(self, byte: int) -> bool:
        return bool(self._first_mask[byte // 8] >> (byte % 8) & 1)


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
