"""Rewrites a Lark expression for some text into one for the same text inside a JSON string.

Each character gets one spelling, the one that `json.dumps` gives it. That keeps `&` and `~` right, and no escape can
spell a key that is already listed.
"""

import json
import re

from moonlet.inputs.chat.structured.lark import TextMatcher, literal

STRING_LITERAL = r'"(?:\\.|[^"\\\n])*"'
REGEX_LITERAL = r"/(?:\\.|[^/\\\n])+/[a-z]*"

_NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(0x20)))
_UNESCAPED = r'[^"\\\x00-\x1F]'

# A Rust class may hold others. This reads three levels of them.
_FLAT_CLASS = r"\[\^?\]?(?:\\.|[^\[\]\\])*+\]"
_CLASS = _FLAT_CLASS.replace("|", "|" + _FLAT_CLASS.replace("|", f"|{_FLAT_CLASS}|") + "|")
_REGEX_TOKEN = re.compile(
    rf"""(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])
    | (?P<syntax>\(\?P?<\w+>|[()|*+?^$]|\{{[\d,\ ]*\}}|\\[AzbB])
    | {_CLASS} | \\(?:[pPxuU]\{{[^}}]*\}}|[pP].|x..|u.{{4}}|U.{{8}}|.) | .""",
    re.VERBOSE | re.DOTALL,
)


def quoted(expression: str) -> str:
    """The JSON strings whose text matches `expression`, which is made of literals, regexes and operators."""
    escaper = JsonEscaper()
    body = re.sub(f"{STRING_LITERAL}|{REGEX_LITERAL}", lambda token: escaper.escape(token[0]), expression)
    return rf'"\"" ({body}) "\""'


class JsonEscaper:
    def __init__(self) -> None:
        self._escaped_atoms: dict[str, str] = {}

    def escape(self, token: str) -> str:
        """Rewrites one string literal, or one regex with its flags."""
        if token.startswith('"'):
            text = json.loads(token, strict=False)
            return literal(json.dumps(text, ensure_ascii=False)[1:-1])
        regex, _, flags = token[1:].rpartition("/")
        return f"/{self._escape_regex(regex, flags)}/{flags}"

    def _escape_regex(self, regex: str, flags: str) -> str:
        result = []
        dot_matches_all = ["s" in flags]  # one entry for each open group
        for token in _REGEX_TOKEN.finditer(regex):
            text = token[0]
            if "x" in flags or "x" in (token["on"] or ""):
                raise ValueError("the regex flag x is not supported")
            if token["flags"]:
                if text.endswith(":"):
                    dot_matches_all.append(dot_matches_all[-1])
                dot_matches_all[-1] = ("s" in token["on"] or dot_matches_all[-1]) and "s" not in (token["off"] or "")
            elif token["syntax"]:
                if text.startswith("("):
                    dot_matches_all.append(dot_matches_all[-1])
                elif text == ")" and len(dot_matches_all) > 1:
                    dot_matches_all.pop()
            elif text == ".":
                text = self._escape_atom(r"[\s\S]" if dot_matches_all[-1] else r"[^\n]")
            elif len(text) > 1 or text in _NEEDS_ESCAPE:
                text = self._escape_atom(text)
            result.append(text)
        return "".join(result)

    def _escape_atom(self, atom: str) -> str:
        """An atom matches one character: it is a literal, an escape or a class."""
        if atom not in self._escaped_atoms:
            matcher = TextMatcher(f"start: /{atom}/")
            spellings = [json.dumps(each)[2:-1] for each in _NEEDS_ESCAPE if matcher.can_start_with(ord(each))]
            matches_printable = any(matcher.can_start_with(byte) for byte in b" 0Aa.")
            if matches_printable:
                # A model that began `\u00e9` could only go on to a control character, so it may not begin.
                spellings = [spelling for spelling in spellings if len(spelling) == 1]
            escapes = "|".join(spellings).replace("\\", "\\\\")
            needs_escape = any(matcher.can_start_with(ord(each)) for each in _NEEDS_ESCAPE)
            choices = [f"[{atom}&&{_UNESCAPED}]", *([rf"\\(?-i:{escapes})"] if escapes else [])]
            self._escaped_atoms[atom] = f"(?:{'|'.join(choices)})" if needs_escape else atom
        return self._escaped_atoms[atom]
