"""Compiles tools and output formats into llguidance matchers."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moonlet.cache import LruCache
from moonlet.chat import schemas
from moonlet.chat.markers import JsonCalls, TaggedCalls
from moonlet.chat.markup import well_formed
from moonlet.chat.tokenizer import Tokenizer
from moonlet.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Tool = Mapping[str, Any]

# Whitespace is bounded everywhere, so that a hot model cannot loop on it.
_ESCAPES = {"json_allow_general_unicode_escapes": True, "coerce_one_of": True}
_ANSWER_OPTIONS = _ESCAPES | {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_CALL_OPTIONS = _ESCAPES | {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": True,
}


class Grammars:
    """Compiling happens on the caller's thread and without the GIL, so it never stalls the engine."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int], max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tokenizer, self._vocabulary, self._stop_tokens = tokenizer, vocabulary, sorted(stop_tokens)
        self._matchers: LruCache[LLMatcher] = LruCache(64)  # agents send the same tools every turn
        self._lock = threading.Lock()
        self._prepared: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """Index the vocabulary. This does hold the GIL, so a server calls it before it takes requests."""
        import llguidance

        with self._lock:
            if self._prepared is None:
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocabulary, self._stop_tokens))
                self._prepared = llguidance.LLTokenizer(wrapper, eos_token=self._stop_tokens)
            return self._prepared

    def answer(self, wanted: Mapping[str, Any], field: str) -> "LLMatcher":
        """`wanted` is vLLM's `structured_outputs`. A format that cannot be held to is refused."""
        return self._matcher(wanted, field, lambda: _answer_grammar(wanted, field))

    def calls(self, form: TaggedCalls | JsonCalls, tools: Sequence[Tool], single: bool, strict: bool) -> "LLMatcher":
        """For all that follows the marker that opens a reply's calls. Unless `strict`, any arguments will do."""

        def grammar() -> str:
            import llguidance

            functions = [tool["function"] for tool in tools]
            rules = _tagged_rules if isinstance(form, TaggedCalls) else _json_rules
            lines = rules(form, [function["name"] for function in functions], self._marker, single)  # type: ignore[arg-type]
            for index, function in enumerate(functions):
                schema = _arguments(function, isinstance(form, TaggedCalls)) if strict else {"type": "object"}
                lines.append(f"arguments_{index}: %json {json.dumps(schema | {'x-guidance': _CALL_OPTIONS})}")
            return llguidance.LLMatcher.grammar_from_lark("\n".join(lines))

        return self._matcher([repr(form), tools, single, strict], "tools", grammar)

    def _marker(self, marker: str) -> str:
        control = self._tokenizer.control
        return f"<[{control[marker]}]>" if marker in control else _literal(marker)

    def _matcher(self, source: object, field: str, grammar: Callable[[], str]) -> "LLMatcher":
        import llguidance

        def compile() -> "LLMatcher":
            matcher = llguidance.LLMatcher(self.prepare(), grammar(), log_level=0)
            matcher.compute_bitmask()  # the first mask is by far the slowest
            if matcher.is_error():
                raise RequestError(f"cannot be compiled: {_first_lines(matcher.get_error())}", field)
            return matcher

        if len(text := json.dumps(source)) > self._max_bytes:
            raise RequestError(f"is larger than the limit of {self._max_bytes:,} bytes (--max-schema-bytes)", field)
        return self._matchers.get(hashlib.sha256(text.encode()).digest(), compile).deep_copy()


class _Vocabulary:
    """A tokenizer as llguidance wants one. Ids without text count as special, which keeps them out of strings."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        texts = [tokenizer.bytes_of(token) for token in range(size)]
        self.tokens = [text or b"<unused %d>" % token for token, text in enumerate(texts)]
        unused = (token for token, text in enumerate(texts) if not text)
        self.special_token_ids = sorted({*unused, *(token for token in tokenizer.control.values() if token < size)})
        self.eos_token_id = stop_tokens[0]
        self._encode = tokenizer.encode_text

    def __call__(self, text: str | bytes) -> list[int]:
        return self._encode(text.decode() if isinstance(text, bytes) else text)


def _answer_grammar(wanted: Mapping[str, Any], field: str) -> str:
    import llguidance

    kinds = [
        kind for kind in ("json", "json_object", "regex", "choice", "grammar") if wanted.get(kind) not in (None, False)
    ]
    if wanted.get("structural_tag") or len(kinds) != 1:
        raise RequestError("needs exactly one of json, json_object, regex, choice and grammar", field)
    kind, value = kinds[0], wanted[kinds[0]]
    try:
        if kind in ("json", "json_object"):
            schema = (
                {"type": "object"} if kind == "json_object" else json.loads(value) if isinstance(value, str) else value
            )
            if not isinstance(schema, dict):
                raise ValueError("a schema must be a JSON object")
            return llguidance.LLMatcher.grammar_from_json_schema(
                schemas.closed(schema) | {"x-guidance": _ANSWER_OPTIONS}
            )
        if kind == "choice":
            if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
                raise ValueError("choice must be a list of strings")
            return llguidance.grammar_from("lark", "start: " + " | ".join(map(_literal, value)))
        return llguidance.grammar_from("regex" if kind == "regex" else "grammar", value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"cannot be compiled: {_first_lines(str(error))}", field) from None


def _arguments(function: Tool, by_name: bool) -> dict[str, Any]:
    """The tightest form of the function's schema that compiles. An agent cannot mend its tools, so none is refused."""
    schema = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "required", "title", "description"}:
        schema |= {"additionalProperties": bool(schema.get("required"))}
    schema = schemas.closed(schemas.in_writing_order(schema, by_name))
    return next(dict(looser) for looser in schemas.loosenings(schema, _compiles) if _compiles(looser))


def _compiles(schema: dict[str, Any]) -> bool:
    from llguidance import LLMatcher

    try:
        grammar = LLMatcher.grammar_from_json_schema(schema | {"x-guidance": _CALL_OPTIONS})
    except ValueError:
        return False
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


def _tagged_rules(form: TaggedCalls, names: Sequence[str], marker: Callable[[str], str], single: bool) -> list[str]:
    heads = (f"{_literal(f'functions.{name}:')} NUMBER" if form.numbered else _literal(name) for name in names)
    bodies = (f"{head} {marker(form.arguments)} arguments_{n}" for n, head in enumerate(heads))
    return [
        f"start: call{'' if single else '+'} {marker(form.end_section)}",
        f"call: {marker(form.call)} ({' | '.join(bodies)}) {marker(form.end_call)}",
        "NUMBER: /[0-9]{1,5}/",
    ]


def _json_rules(form: JsonCalls, names: Sequence[str], marker: Callable[[str], str], single: bool) -> list[str]:
    """The name comes first, whatever the model's habit: the arguments cannot be held to a schema before it is known."""
    heads = (_literal(f'{{"name": {_literal(name)}, "arguments": ') for name in names)
    call = "call: (" + " | ".join(f"{head} arguments_{n}" for n, head in enumerate(heads)) + ') "}"'
    if form.closer is None:
        return ['start: /[ \\n]/? "[" call' + ("" if single else ' ("," " "? call)*') + ' "]"', call]
    more = "" if single else f' ("\\n"? {marker(form.openers[0])} block)*'
    return [f"start: block{more}", f'block: "\\n"? call "\\n"? {marker(form.closer)}', call]


def _literal(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False)


def _first_lines(message: str) -> str:
    return " ".join(message.split())[:300]
