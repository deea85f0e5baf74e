"""Translates the `pattern` of a JSON schema into a Lark terminal.

A pattern is in ECMAScript's syntax and may match anywhere in a string, while a terminal is in Rust's syntax and matches
the whole. Rust's has no look-ahead, which zod and pydantic both write, so that becomes an `&` with what follows.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from moonlet.inputs.chat.structured.lark import ANY_TEXT, TextMatcher, all_of, any_of

_MAX_TERMINAL_CHARACTERS = 2**18  # each branch with an assertion repeats all that follows it
_NOTHING_LEFT = '""'

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|[pPc][A-Za-z]|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2}|.)"
_CLASS_ITEM = rf"{_ESCAPE}|\[:\^?[a-z]+:\]|[^\]\\]"
_TOKEN = re.compile(
    rf"""(?P<open>\((?:\?(?:P?<\w+>|<?[=!]|[a-z-]*:))?)
    | (?P<quantifier>(?:[*+?]|\{{(?:\d+,?\d*|,\d+)\}})\??)
    | (?P<set>\[\^?\]?(?>{_CLASS_ITEM})*+\]|\[\^\])
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$"}
# Unlike Rust's, ECMAScript's digits and word characters are ASCII.
_SHORTHANDS = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"[\s]", "S": r"[\S]"}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}


@dataclass
class _RegexGroup:
    opener: str  # `(?:`, the same with flags, `(?=` or `(?!`
    branches: list[list["_Item"]]
    quantifier: str = ""


# A string is an anchor, `^` or `$`, or else a piece of a Rust regex that has no assertion in it.
_Item = str | _RegexGroup


class Pattern:
    """A compiled pattern. One that is faulty, or has a look-behind, a word boundary or a back-reference, raises
    `ValueError`.
    """

    def __init__(self, source: str) -> None:
        self.num_lookaheads = source.count("(?=") + source.count("(?!")
        self.terminal = _PatternTranslator(source).terminal()
        self._matcher = TextMatcher.of_terminal(self.terminal)

    def search(self, text: str) -> bool:
        return self._matcher.matches(text)


class _PatternTranslator:
    def __init__(self, source: str) -> None:
        flags = re.match(r"\(\?([ims]+)\)", source)
        self._flags = flags[1].replace("m", "") if flags else ""
        self._dot = "." if re.search(r"\(\?[im]*s", source) else r"[^\n\r]"
        tokens = _TOKEN.finditer(source, flags.end() if flags else 0)
        self._root = _RegexGroup("(?:", self._parse_branches(tokens, is_nested=False))

    def terminal(self) -> str:
        root = _flattened(self._root)
        if isinstance(root, str):
            return f"({ANY_TEXT} {self._regex(root)} {ANY_TEXT})"
        from_start = self._sequence([root], ANY_TEXT, at_start=True)
        from_later = self._sequence([root], ANY_TEXT, at_start=False)
        choices = [from_start, from_later and f"/(?s:.+)/ {from_later}"]
        if not any(choices):
            raise ValueError("nothing can match it")
        return any_of(filter(None, choices))

    def _parse_branches(self, tokens: Iterator[re.Match[str]], is_nested: bool) -> list[list[_Item]]:
        branches: list[list[_Item]] = [[]]
        for token in tokens:
            text, items = token[0], branches[-1]
            if text == ")" and is_nested:
                return branches
            if text in (")", "[", "\\"):
                raise ValueError(f"it has a stray {text}")
            if text == "|":
                branches.append([])
            elif token["open"]:
                if text in ("(?<=", "(?<!"):
                    raise ValueError("a look-behind is not supported")
                opener = text if text.endswith((":", "=", "!")) else "(?:"
                items.append(_flattened(_RegexGroup(opener, self._parse_branches(tokens, is_nested=True))))
            elif token["quantifier"]:
                items[-1:] = [_repeated(items, text)]
            elif token["set"]:
                items.append(_character_class(text))
            elif text in _ANCHORS:
                items.append(_ANCHORS[text])
            elif text in (r"\b", r"\B"):
                raise ValueError("a word boundary is not supported")
            else:
                items.append(self._dot if text == "." else _character(text))
        if is_nested:
            raise ValueError("a group is not closed")
        return branches

    def _sequence(self, items: list[_Item], following: str, at_start: bool) -> str | None:
        """The terminal for `items` and then `following`, to the end of the string. None if nothing can match."""
        plain = next((index for index, item in enumerate(items) if not _is_plain(item)), len(items))
        if plain:
            rest = self._sequence(items[plain:], following, at_start=False)
            return rest and f"{self._regex(''.join(map(str, items[:plain])))} {rest}"
        if not items:
            return following

        item, others = items[0], items[1:]
        if item == "^":
            return self._sequence(others, following, at_start) if at_start else None
        is_group = isinstance(item, _RegexGroup) and item.opener == "(?:"
        rest = self._sequence(others, following, at_start and not is_group)
        if rest is None:
            return None
        if isinstance(item, str):  # it is `$`
            return _NOTHING_LEFT if rest in (ANY_TEXT, _NOTHING_LEFT) else all_of([_NOTHING_LEFT, rest])

        if item.quantifier not in ("", "?") or item.opener not in ("(?:", "(?=", "(?!"):
            raise ValueError("an anchor or a look-ahead inside a repetition is not supported")
        branches = [self._sequence(branch, rest if is_group else ANY_TEXT, at_start) for branch in item.branches]
        choices = [branch for branch in branches if branch]
        if sum(map(len, choices)) > _MAX_TERMINAL_CHARACTERS:
            raise ValueError("it is too complex")
        if item.quantifier:
            return any_of([*choices, rest]) if is_group else rest
        if item.opener == "(?!":
            return all_of([rest, f"~{any_of(choices)}"]) if choices else rest
        if not choices:
            return None
        return any_of(choices) if is_group else all_of([rest, any_of(choices)])

    def _regex(self, regex: str) -> str:
        return f"/(?{self._flags}:{regex})/"


def _is_plain(item: _Item) -> bool:
    return isinstance(item, str) and item not in ("^", "$")


def _flattened(group: _RegexGroup) -> _Item:
    """A group without assertions is just a piece of a regex."""
    if group.opener in ("(?=", "(?!") or not all(_is_plain(item) for branch in group.branches for item in branch):
        return group
    return group.opener + "|".join("".join(map(str, branch)) for branch in group.branches) + ")"


def _repeated(items: list[_Item], quantifier: str) -> _Item:
    """The last of the items with a quantifier. Whether that is lazy makes no difference to what matches."""
    if not items or items[-1] in ("^", "$"):
        raise ValueError(f"{quantifier} has nothing to repeat")
    quantifier = (quantifier[0] + quantifier[1:].removesuffix("?")).replace("{,", "{0,")
    last = items[-1]
    return last + quantifier if isinstance(last, str) else _RegexGroup(last.opener, last.branches, quantifier)


def _character_class(text: str) -> str:
    if text == "[^]":
        return r"[\s\S]"
    opener = "[^" if text.startswith("[^") else "["
    items = re.findall(rf"{_CLASS_ITEM}|\]", text[len(opener) : -1], re.DOTALL)
    members = [item if len(item) > 1 and item[0] == "[" else _character(item) for item in items]
    result = []
    index = 0
    while index < len(members):
        ends = members[index : index + 3 : 2]
        # A dash next to a class such as `\w` is only a dash.
        if len(ends) == 2 and items[index + 1] == "-" and not any(end.startswith("[") for end in ends):
            result.append("-".join(ends))
            index += 3
        else:
            result.append(members[index])
            index += 1
    return opener + "".join(result) + "]"


def _character(text: str) -> str:
    """One character or escape, spelled so that it means the same inside and outside a Rust class."""
    if len(text) > 1:
        kind, argument = text[1], text[2:]
        if kind in _SHORTHANDS:
            return _SHORTHANDS[kind]
        if kind in "pP" and re.fullmatch(r"[\w{}= ]+", argument):
            return f"[{text}]"
        if kind in "ux" and argument:
            text = chr(int(argument.strip("{}"), 16))
        elif kind == "c" and argument:
            text = chr(ord(argument) % 32)
        elif kind in _CONTROL_ESCAPES or not kind.isalnum():
            text = _CONTROL_ESCAPES.get(kind, kind)
        else:
            raise ValueError(f"the escape {text} is not supported")
    return text if text.isascii() and text.isalnum() else f"\\x{{{ord(text):X}}}"
