"""The grammar of a custom tool's input, rewritten so that it can stand inside the grammar of a call."""

import json
import re
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter

from moonlet.inputs.chat.structured.json_strings import REGEX_LITERAL, STRING_LITERAL, JsonEscaper
from moonlet.inputs.chat.structured.lark import RuleSet, TextMatcher, literal, regex_literal

_TOKEN = re.compile(
    rf"""(?P<skipped>//.*|\#.*|->\ *[\w-]+)
    | (?P<range>{STRING_LITERAL}\ *\.\.\ *{STRING_LITERAL})
    | (?P<text>{STRING_LITERAL}i?|{REGEX_LITERAL})
    | (?P<definition>^[ \t]*(?:[?!]?(?P<defined>[A-Za-z_][\w-]*)\ *:|%ignore\b))
    | (?P<imported>^[ \t]*%import\b.*)
    | (?P<name>[A-Za-z_][\w-]*)
    | (?P<operator>~[\d.\ ]*|[\s()\[\]|*+?&]|\{{[\d,\ ]*\}})
    | .""",
    re.VERBOSE | re.MULTILINE,
)
_IMPORT = re.compile(r"\s*%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))\s*(?:(?://|#).*)?")
_IGNORED = "%ignore"

# The terminals of Lark's `common` that can match a character which JSON escapes. llguidance supplies the others.
_COMMON = {
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[\t\n\f\r ]+/",
    "WS_INLINE": r"/[\t ]+/",
    "ESCAPED_STRING": r'/"(\\.|[^\\"])*"/',
    "SH_COMMENT": r"/#.*/",
    "CPP_COMMENT": r"/\/\/.*/",
    "SQL_COMMENT": r"/--.*/",
    "C_COMMENT": r"/\/\*([^*]|\*+[^*\/])*\*+\//",
}


class CustomToolGrammar:
    """A Lark grammar or a regex. One that is faulty, or uses llguidance's extensions to Lark, raises `ValueError`.

    A grammar without recursion, such as that of Codex's `apply_patch`, becomes one terminal. That matters because the
    lexer cannot back up: in a JSON string it could not tell the `\\"` inside a line from the `\\n` that ends it.
    """

    def __init__(self, given: Mapping[str, str]) -> None:
        self._definitions: dict[str, list[re.Match[str]]] = {}
        self._imports: dict[str, str] = {}  # the name in `common`, by the grammar's own
        source = given["definition"]
        self._read(f"start: {regex_literal(source)}" if given["syntax"] == "regex" else source)

        uses = {name: {token["name"] for token in body if token["name"]} for name, body in self._definitions.items()}
        undefined = {"start"}.union(*uses.values()) - self._definitions.keys() - self._imports.keys()
        if undefined:
            raise ValueError(f"{min(undefined)} is not defined")
        try:
            TopologicalSorter(uses).prepare()
            self.is_terminal = True
        except CycleError:
            self.is_terminal = False

        rules = RuleSet()
        self._matcher = TextMatcher(rules.grammar(self.write(rules, in_json=False)))
        if self._matcher.is_empty:
            raise ValueError("no text matches it")

    def matches(self, text: str) -> bool:
        return self._matcher.matches(text)

    @property
    def can_be_embedded(self) -> bool:
        """False for a recursive grammar with an open-ended regex that could run over an escape or the value's end."""
        if self.is_terminal:
            return True
        escaper = JsonEscaper()
        texts = (token["text"] or "" for body in self._definitions.values() for token in body)
        return not any(re.search(r"[*+]\)*/[a-z]*$", text) and escaper.escape(text) != text for text in texts)

    def write(self, rules: RuleSet, in_json: bool) -> str:
        """Adds the grammar to `rules` under new names, and returns an expression for the input."""
        names = {}
        for name in (*self._definitions, *self._imports):
            names[name] = rules.new_name("input" if _is_rule(name) and not self.is_terminal else "INPUT")
        escape: Callable[[str], str] = JsonEscaper().escape if in_json else str
        gap = f"{names[_IGNORED]}*" if _IGNORED in names else ""

        for name, common_name in self._imports.items():
            rules.lines.append(f"%import common.{common_name} -> {names[name]}")
        for name, tokens in self._definitions.items():
            pieces = []
            for token in tokens:
                if token["operator"]:
                    pieces.append(token[0].replace("\n", " ").replace("\r", " "))
                    continue
                piece = names[token["name"]] if token["name"] else escape(_as_plain_token(token))
                is_rule = token["name"] and _is_rule(token["name"])
                pieces.append(f" ({gap} {piece})" if gap and _is_rule(name) and not is_rule else f" {piece}")
            rules.lines.append(f"{names[name]}: {''.join(pieces)}")
        return f"({names['start']} {gap})"

    def _read(self, source: str) -> None:
        body: list[re.Match[str]] = []
        for token in _TOKEN.finditer(source):
            if token["definition"]:
                name = token["defined"] or _IGNORED
                if name in self._definitions and name != _IGNORED:
                    raise ValueError(f"{name} is defined twice")
                body = self._definitions.setdefault(name, [])
                if body:
                    body += _TOKEN.finditer("|")
            elif token["imported"]:
                self._import(token[0])
            elif token.lastgroup is None:
                raise ValueError(f"{source[token.start() :][:20]!r} is not supported")
            elif not token["skipped"]:
                body.append(token)

    def _import(self, line: str) -> None:
        match = _IMPORT.fullmatch(line)
        if match is None:
            raise ValueError("only terminals of `common` can be imported")
        single, alias, several = match.groups()
        imported = {alias or single: single} if single else {name: name for name in re.findall(r"\w+", several)}
        for name, common_name in imported.items():
            if common_name in _COMMON:
                self._definitions[name] = list(_TOKEN.finditer(_COMMON[common_name]))
            else:
                self._imports[name] = common_name


def _is_rule(name: str) -> bool:
    return name != _IGNORED and name.lstrip("_")[:1].islower()


def _as_plain_token(token: re.Match[str]) -> str:
    """A range of characters, or a literal that ignores case, is respelled as a regex."""
    literals = [_literal_text(each) for each in re.findall(STRING_LITERAL, token[0])] if token[0][0] == '"' else []
    spelled = ["".join(f"\\x{{{ord(character):X}}}" for character in text) for text in literals]
    if token["range"]:
        return f"/[{spelled[0]}-{spelled[1]}]/"
    if literals and token[0].endswith("i"):
        return f"/(?i:{spelled[0]})/"
    return literal(literals[0]) if literals else token[0]


def _literal_text(source: str) -> str:
    """A Lark literal is a JSON string that may also have escapes such as `\\x1b`."""
    as_json = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], source)
    return str(json.loads(as_json, strict=False))
