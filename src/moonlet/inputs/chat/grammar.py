"""Compiles tools and output formats into llguidance matchers."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from moonlet.common.errors import RequestError
from moonlet.common.lru import LruCache
from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat import schemas
from moonlet.inputs.chat.call_rules import call_rules
from moonlet.inputs.chat.json_rules import MAX_KEYS, check, literal, value_rules
from moonlet.inputs.chat.markers import Calls
from moonlet.inputs.chat.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Tool = Mapping[str, Any]

# Whitespace is bounded everywhere, so that a hot model cannot loop on it.
_SPACE = r" |\n[ \t]{0,24}"
_OPTIONS = {"whitespace_pattern": _SPACE, "item_separator": ",", "key_separator": ":"}
_ROOM_FOR_KEYS = {"max_items_in_row": 5 * MAX_KEYS, "step_max_items": 50 * MAX_KEYS}  # a few parser items for each
_REHEARSED_TOKENS = 16
_STACK_PER_BYTE = 512  # of a grammar's source; a chain of references takes about 160
_STACK_SIZE = threading.Lock()  # which is a setting of the whole process


class Grammars:
    """The caller waits for the compiling, most of which is done without the GIL and so does not stall the engine."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int], max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tokenizer, self._vocabulary, self._stop_tokens = tokenizer, vocabulary, sorted(stop_tokens)
        self._matchers: LruCache[LLMatcher] = LruCache(64)  # agents send the same tools every turn
        self._lock = threading.Lock()
        self._prepared: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """Index the vocabulary. This does hold the GIL, so a server calls it as soon as it is idle."""
        import llguidance

        with self._lock:
            if self._prepared is None:
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocabulary, self._stop_tokens))
                self._prepared = llguidance.LLTokenizer(wrapper, eos_token=self._stop_tokens)
            return self._prepared

    def answer(self, wanted: StructuredOutputsParams) -> "LLMatcher":
        """`wanted` is vLLM's `structured_outputs`. A format that cannot be held to is refused."""

        def compile() -> "LLMatcher":
            matcher = self._matcher(_answer_grammar(wanted), **_ROOM_FOR_KEYS if wanted.json else {})
            _rehearse(matcher.deep_copy())
            return matcher

        return self._cached(vars(wanted), wanted.param, compile)

    def calls(self, form: Calls, tools: Sequence[Tool], single: bool, strict: bool) -> "LLMatcher":
        """For all that follows the marker that opens a reply's calls. Unless `strict`, any arguments will do."""

        def compile() -> "LLMatcher":
            functions = [tool["function"] for tool in tools]
            return self._matcher(call_rules(form, functions, self._marker, single, strict), **_ROOM_FOR_KEYS)

        return self._cached([repr(form), tools, single, strict], "tools", compile)

    def _marker(self, marker: str) -> str:
        control = self._tokenizer.control
        return f"<[{control[marker]}]>" if marker in control else literal(marker)

    def _matcher(self, grammar: str, **room: Any) -> "LLMatcher":
        import llguidance

        limits = llguidance.LLParserLimits(**room, verbose_errors=False)
        matcher = llguidance.LLMatcher(self.prepare(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is by far the slowest
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _cached(self, source: object, field: str, compile: Callable[[], "LLMatcher"]) -> "LLMatcher":
        try:
            if len(text := json.dumps(source)) > self._max_bytes:
                raise RequestError(f"is larger than the limit of {self._max_bytes:,} bytes (--max-schema-bytes)", field)
            key = hashlib.sha256(text.encode()).digest()
            return self._matchers.get(key, lambda: _on_deep_stack(compile, len(text))).deep_copy()
        except RequestError:
            raise
        except RecursionError:
            raise RequestError("cannot be compiled: it is nested too deeply", field) from None
        except (TypeError, ValueError) as error:
            cause = " ".join(str(error).removesuffix("<non-verbose/>").split())[:300]
            raise RequestError(f"cannot be compiled: {cause}", field) from None


class _Vocabulary:
    """A tokenizer as llguidance wants one. Ids without text count as special, which keeps them out of strings."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        texts = [tokenizer.bytes_of(token) for token in range(size)]
        self.tokens = [text or b"<unused %d>" % token for token, text in enumerate(texts)]
        unused = (token for token, text in enumerate(texts) if not text)
        self.special_token_ids = sorted({*unused, *(token for token in tokenizer.control.values() if token < size)})
        self.eos_token_id = stop_tokens[0]
        self._encode = tokenizer.encode_verbatim

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


def _answer_grammar(wanted: StructuredOutputsParams) -> str:
    import llguidance

    kind = wanted.kind
    value = getattr(wanted, kind)
    if kind == "structural_tag":
        raise RequestError("structural_tag is not supported", wanted.param)
    if wanted.disable_any_whitespace or wanted.whitespace_pattern is not None:
        raise RequestError("disable_any_whitespace and whitespace_pattern are not supported", wanted.param)
    if kind in ("json", "json_object"):
        schema = {"type": "object"} if kind == "json_object" else json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        check(schema := schemas.closed(schema), _OPTIONS)
        # The order of required keys is the author's way to have, say, reasons written before a verdict.
        rules = value_rules("answer", schema, _OPTIONS, required_in_order=True)
        return f'%llguidance {{"ignore_once": true}}\n%ignore /{_SPACE}/\nstart: answer\n{rules}'
    if kind == "choice":
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))
    return llguidance.grammar_from("regex" if kind == "regex" else "grammar", value)


def _rehearse(matcher: "LLMatcher") -> None:
    """A pattern's states are built as they are met, so one with too many compiles, and fails in mid-reply.

    Most fail within a few random tokens, and can be refused before the reply has begun.
    """
    random = np.random.default_rng(0)
    for _ in range(_REHEARSED_TOKENS):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            raise ValueError(f"it is too complex to follow: {matcher.get_error()}")
        if matcher.is_stopped():
            return
        matcher.consume_token(int(random.choice(np.flatnonzero(mask))))


def _on_deep_stack(compile: Callable[[], "LLMatcher"], source_bytes: int) -> "LLMatcher":
    """llguidance follows references by recursion, and a few thousand in a row would overflow a usual thread's stack."""
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE:
            usual = threading.stack_size((8 + source_bytes * _STACK_PER_BYTE // 2**20) * 2**20)
            try:
                compiling = pool.submit(compile)
            finally:
                threading.stack_size(usual)
        return compiling.result()
