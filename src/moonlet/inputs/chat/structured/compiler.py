"""Compiles output formats and tools into llguidance matchers, and caches them."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError
from moonlet.common.lru import LruCache
from moonlet.common.sampling import StructuredOutputsParams
from moonlet.inputs.chat.conversation import Tool
from moonlet.inputs.chat.markers import Calls, XmlCalls
from moonlet.inputs.chat.structured.answer_rules import answer_grammar
from moonlet.inputs.chat.structured.call_rules import call_grammar
from moonlet.inputs.chat.structured.checks import Check
from moonlet.inputs.chat.structured.functions import FunctionSpec, InputGrammarError
from moonlet.inputs.chat.structured.lark import literal
from moonlet.inputs.chat.structured.schemas import SchemaError, WorkLimit
from moonlet.inputs.chat.structured.shapes import MAX_KEYS
from moonlet.inputs.chat.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 64  # agents send the same tools every turn
# Each key of an object takes a few parser items, and a password's pattern with four look-aheads takes this much fuel.
_SCHEMA_LIMITS = {
    "max_items_in_row": 5 * MAX_KEYS,
    "step_max_items": 50 * MAX_KEYS,
    "step_lexer_fuel": 2_000_000,
    "max_lexer_states": 1_000_000,
}
_BASE_WORK_STEPS = 200_000  # and one more for each byte of the schemas
_TRIAL_TOKENS = 16
_BASE_STACK_MIB = 128  # for the rules that `_BASE_WORK_STEPS` can add. Only the pages that are used take memory
_STACK_PER_BYTE = 512  # of a grammar's source; a chain of references takes about 160
_STACK_SIZE_LOCK = threading.Lock()  # the size of new threads' stacks is a setting of the whole process


@dataclass(frozen=True)
class CompiledGrammar:
    """It is shared by requests, so each reply works on its own `new_matcher()`."""

    matcher: "LLMatcher"
    param: str  # the request's field that it came from, for errors
    check: Check | None = None  # for a finished answer
    functions: Mapping[str, FunctionSpec] = field(default_factory=dict)  # by name, if it is a grammar of calls
    # The tokens that would complete a bare opener and run on into a name that no function has.
    bad_opener_endings: Sequence[int] = ()

    def new_matcher(self) -> "LLMatcher":
        return self.matcher.deep_copy()

    @property
    def is_exhausted(self) -> bool:
        """Copies of a matcher share its lexer, so after one reply has run that into a limit, later ones fail too."""
        matcher = self.new_matcher()
        matcher.consume_token(int(_allowed_tokens(matcher)[0]))  # the first mask is remembered, and shows nothing
        matcher.compute_bitmask()
        return matcher.is_error()

    def parameter_types(self, name: str, key: str) -> set[str]:
        return self.functions[name].parameter_types(key) if name in self.functions else set()


class GrammarCompiler:
    """The caller waits for the compiling. llguidance does its part without the GIL, so it does not stall the engine."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int], max_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_tokens = sorted(stop_tokens)
        self._max_bytes = max_bytes
        self._cache: LruCache[CompiledGrammar] = LruCache(_CACHED_GRAMMARS)
        self._lock = threading.Lock()
        self._ll_tokenizer: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """Indexes the vocabulary. This does hold the GIL, so a server calls it as soon as it is idle."""
        import llguidance

        with self._lock:
            if self._ll_tokenizer is None:
                vocabulary = _GrammarVocabulary(self._tokenizer, self._vocab_size, self._stop_tokens)
                wrapper = llguidance.TokenizerWrapper(vocabulary)
                self._ll_tokenizer = llguidance.LLTokenizer(wrapper, eos_token=self._stop_tokens)
            return self._ll_tokenizer

    def answer(self, params: StructuredOutputsParams, tenant: str = "") -> CompiledGrammar:
        """The grammar of an answer. A format that cannot be enforced is refused."""

        def compile(limit: WorkLimit) -> CompiledGrammar:
            grammar, check = answer_grammar(params, self._tokenizer, limit)
            matcher = self._matcher(grammar, _SCHEMA_LIMITS if check else {})
            _try_random_tokens(matcher.deep_copy())
            return CompiledGrammar(matcher, params.param, check)

        given = {name: value for name, value in vars(params).items() if value not in (None, False)}
        return self._cached(tenant, given, params.param, compile)

    def calls(
        self, call_format: Calls, tools: Sequence[Tool], single: bool, hold_arguments: bool, tenant: str = ""
    ) -> CompiledGrammar:
        """The grammar of all that follows the marker that opens a reply's calls."""

        def compile(limit: WorkLimit) -> CompiledGrammar:
            functions = [_function_spec(tool, limit) for tool in tools]
            try:
                grammar = call_grammar(call_format, functions, self._spell_marker, single, hold_arguments)
                matcher = self._matcher(grammar, _SCHEMA_LIMITS)
            except ValueError:
                # llguidance cannot take all the schemas, but tools that are not strict are never refused.
                grammar = call_grammar(call_format, functions, self._spell_marker, single, hold_arguments=False)
                matcher = self._matcher(grammar, _SCHEMA_LIMITS)
            return CompiledGrammar(
                matcher,
                "tools",
                functions={function.name: function for function in functions},
                bad_opener_endings=self._bad_opener_endings(matcher) if isinstance(call_format, XmlCalls) else (),
            )

        return self._cached(tenant, [repr(call_format), tools, single, hold_arguments], "tools", compile)

    def masker(self) -> Callable[[Collection[int]], bytes]:
        """Returns the function from some tokens to the mask that allows them, which is as long as a grammar's."""
        num_bits = 8 * self._mask_bytes

        def mask_of(tokens: Collection[int]) -> bytes:
            bits = np.zeros(num_bits, bool)
            bits[list(tokens)] = True
            return np.packbits(bits, bitorder="little").tobytes()

        return mask_of

    @cached_property
    def _mask_bytes(self) -> int:
        return len(self._matcher('start: "a"', {}).compute_bitmask())

    def _spell_marker(self, marker: str) -> str:
        control = self._tokenizer.control
        return f"<[{control[marker]}]>" if marker in control else literal(marker)

    def _bad_opener_endings(self, matcher: "LLMatcher") -> list[int]:
        """A token such as `=get` ends a bare opener and starts a name, before the grammar is in force."""
        matcher = matcher.deep_copy()
        matcher.try_consume_tokens(self._tokenizer.encode_verbatim(XmlCalls.bare_opener[:-1]))
        return [token for token in self._opener_endings if not matcher.validate_tokens([token])]

    @cached_property
    def _opener_endings(self) -> list[int]:
        last_character = XmlCalls.bare_opener[-1].encode()
        return [
            token for token in range(self._vocab_size) if self._tokenizer.bytes_of(token).startswith(last_character)
        ]

    def _matcher(self, grammar: str, limits: Mapping[str, Any]) -> "LLMatcher":
        import llguidance

        parser_limits = llguidance.LLParserLimits(**limits, verbose_errors=False)
        matcher = llguidance.LLMatcher(self.prepare(), grammar, log_level=0, limits=parser_limits)
        matcher.compute_bitmask()  # the first mask is by far the slowest
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _cached(
        self, tenant: str, source: object, param: str, compile: Callable[[WorkLimit], CompiledGrammar]
    ) -> CompiledGrammar:
        """The tenant is part of the key, or else the time taken would tell one API key what another has sent."""
        try:
            text = json.dumps(source)
            if len(text) > self._max_bytes:
                raise RequestError(f"is larger than the limit of {self._max_bytes:,} bytes (--max-schema-bytes)", param)
            limit = WorkLimit(_BASE_WORK_STEPS + len(text))
            key = (tenant, hashlib.sha256(text.encode()).digest())
            grammar = self._cache.find(key)
            if grammar is None or grammar.is_exhausted:
                grammar = _on_deep_stack(lambda: compile(limit), len(text))
                self._cache.discard(key)
                self._cache.put(key, grammar)
            return grammar
        except RequestError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise _refusal(error, param) from None


def _function_spec(tool: Tool, limit: WorkLimit) -> FunctionSpec:
    # Going through text turns a Python caller's tuples into lists.
    function = json.loads(json.dumps(tool["function"]))
    try:
        return FunctionSpec(function, limit)
    except (ValueError, RecursionError) as error:
        raise _refusal(error, "tools", f"in {function['name'][:64]}") from None


def _refusal(error: Exception, param: str, where: str = "") -> RequestError:
    if isinstance(error, SchemaError):
        reason, cause = str(error), error.detail
    elif isinstance(error, InputGrammarError):
        reason, cause = "the grammar of a custom tool's format cannot be compiled", str(error)
    else:
        reason = "cannot be compiled"
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    cause = " ".join(cause.removesuffix("<non-verbose/>").split())[:300]
    return RequestError(reason, param, detail=": ".join(filter(None, [where, cause])))


class _GrammarVocabulary:
    """A tokenizer as llguidance wants one. Ids without text count as special, which keeps them out of strings."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        texts = [tokenizer.bytes_of(token) for token in range(size)]
        unused = {token for token, text in enumerate(texts) if not text}
        control = {token for token in tokenizer.control.values() if token < size}
        self.tokens = [text or b"<unused %d>" % token for token, text in enumerate(texts)]
        self.special_token_ids = sorted(unused | control)
        self.eos_token_id = stop_tokens[0]
        self._encode = tokenizer.encode_verbatim

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


def _allowed_tokens(matcher: "LLMatcher") -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))


def _try_random_tokens(matcher: "LLMatcher") -> None:
    """A pattern's states are built as they are met, so one with too many compiles, and fails in mid-reply.

    Most fail within a few random tokens, and can be refused before the reply has begun.
    """
    random = np.random.default_rng(0)
    for _ in range(_TRIAL_TOKENS):
        allowed = _allowed_tokens(matcher)
        if matcher.is_error():
            raise ValueError(f"it is too complex to follow: {matcher.get_error()}")
        if matcher.is_stopped():
            return
        matcher.consume_token(int(random.choice(allowed)))


def _on_deep_stack(compile: Callable[[], CompiledGrammar], source_bytes: int) -> CompiledGrammar:
    """llguidance follows references by recursion, and a few thousand in a row would overflow a usual thread's stack."""
    stack_mib = _BASE_STACK_MIB + source_bytes * _STACK_PER_BYTE // 2**20
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual_size = threading.stack_size(stack_mib * 2**20)
            try:
                compiling = pool.submit(compile)
            finally:
                threading.stack_size(usual_size)
        return compiling.result()
