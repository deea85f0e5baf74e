"""gpt-oss's harmony format, in which a reply is a row of messages.

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

What stands before `<|message|>` is the header. The prompt ends inside the first one, and each of the last two
messages ends the reply.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import product, takewhile
from typing import Any

from moonlet.inputs.chat.events import Reasoning, Text
from moonlet.inputs.chat.guide import Allowed, Guide
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.parser import Parser, ParserState, Piece
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.xml_calls import ParameterTypes

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ENDS_OF_REPLY = ("<|call|>", "<|return|>")
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *ENDS_OF_REPLY)

_ROLE = "assistant"
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*([a-z]*)")
# The model names the type of a call's arguments in any of these ways.
_CONTENT_TYPES = (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", " code", "")


class HarmonyParser(Parser):
    def __init__(
        self,
        markers: Markers,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        parameter_types: ParameterTypes | None = None,
        tool_names: Collection[str] = (),
        starts_turn: bool = False,
    ) -> None:
        super().__init__(Markers(), tokenizer, tool_names=tool_names)
        self.markers = markers
        self.header: list[int] = []  # the tokens of the latest one
        self.function = ""  # the one that the latest message calls
        self._names = {tokenizer.control[name]: name for name in TOKENS}
        self._has_text = False
        self.state = ParserState.NAME
        self._resume(prompt)
        self.previous_state = self.state

    def feed(self, token: int, hidden: bool = False) -> list[Piece]:
        self.previous_state = self.state
        name = self._names.get(token)
        if self.state is ParserState.NAME and name == MESSAGE:
            return self._open_body()
        if self.state is ParserState.NAME and name in (None, CHANNEL, CONSTRAIN):
            if name or not hidden:
                self.header.append(token)
            return self._answer_without_header()
        if name in (CONSTRAIN, MESSAGE):
            return []
        if name is None:
            return self._write(self._utf8.decode(b"" if hidden else self.tokenizer.bytes_of(token)))
        pieces = self.finish(complete=True)
        self.state = ParserState.NAME
        self.header = [token] if name in (START, CHANNEL) else []
        return pieces

    def prose_kind(self) -> type[Reasoning | Text] | None:
        """The answer's first text has to pass through `feed`, which notes it."""
        return None if self.state is ParserState.ANSWER and not self._has_text else super().prose_kind()

    def finish(self, complete: bool) -> list[Piece]:
        pieces = self._write(self._utf8.decode(b"", final=True))
        return [*pieces, *self.calls.end()] if complete else pieces

    def _resume(self, prompt: Sequence[int]) -> None:
        """The prompt ends in a header, or in the text of a message that is to be continued."""
        start = next((place for place in reversed(range(len(prompt))) if self._names.get(prompt[place]) == START), None)
        for token in () if start is None else prompt[start:]:
            if self._names.get(token) == MESSAGE:
                self.state = ParserState.REASONING if self._channel() == "analysis" else ParserState.ANSWER
            elif self._names.get(token) in (END, *ENDS_OF_REPLY):
                self.state = ParserState.NAME
                self.header = []
            elif self.state is ParserState.NAME:
                self.header.append(token)

    def _channel(self) -> str:
        found = _CHANNEL_NAME.search(self.tokenizer.decode(self.header))
        return found[1] if found else ""

    def _open_body(self) -> list[Piece]:
        found = _RECIPIENT.search(self.tokenizer.decode(self.header))
        recipient = found[1] if found else ""
        if recipient.startswith("functions.") and self.markers.calls:
            self.state = ParserState.ARGUMENTS
            self.function = recipient.removeprefix("functions.")
            return list(self.calls.start(self.function))
        # The model was trained with a browser and with Python. What it says to a tool that it lacks is no answer.
        if recipient or self._channel() == "analysis":
            self.state = ParserState.REASONING
            return []
        self.state = ParserState.ANSWER
        return [Text("\n")] if self._has_text else []

    def _answer_without_header(self) -> list[Piece]:
        """A model that leaves out the channel is answering, and its text must not wait for a header's end."""
        data = b"".join(map(self.tokenizer.bytes_of, self.header)).removeprefix(START.encode())
        if CHANNEL.encode() in data or _ROLE.encode().startswith(data):
            return []
        data = data.removeprefix(_ROLE.encode())
        if b" to=".startswith(data) or re.fullmatch(rb" ?to=\S*\s*", data):
            return []
        self.state = ParserState.ANSWER
        return self._write(self._utf8.decode(data))

    def _write(self, text: str) -> list[Piece]:
        if not text or self.state is ParserState.NAME:
            return []
        if self.state is ParserState.ARGUMENTS:
            return list(self.calls.arguments(text))
        if self.state is ParserState.REASONING:
            return [Reasoning(text)]
        self._has_text = True
        return [Text(text)]


class HarmonyGuide(Guide):
    """It lets the model choose among the headers that the request allows, and then holds the text to its grammar."""

    _parser: HarmonyParser

    def __init__(
        self,
        parser: HarmonyParser,
        stop_tokens: Sequence[int],
        mask_of: Callable[[Collection[int]], bytes],
        **options: Any,
    ) -> None:
        """`mask_of` gives the mask that allows some tokens. The `options` are those of a `Guide`."""
        super().__init__(parser, stop_tokens, **options)
        self._mask_of = mask_of
        control = parser.tokenizer.control
        self._banned += [control[name] for name in (START, CHANNEL, CONSTRAIN, MESSAGE)]
        self._call_headers = self._headers_of_calls()
        self._headers: list[list[int]] | None = None  # those that the current header may still become
        if parser.state is ParserState.ANSWER:
            self._matcher = self._answer_matcher

    def allowed(self) -> Allowed:
        parser = self._parser
        if parser.state is ParserState.NAME:
            return self._allowed_in_header()
        if self._matcher:
            return self._allowed_by(self._matcher)
        end = parser.tokenizer.control[END]
        # A message that the prompt has begun is ended, if the reply owes a call.
        owes_call = parser.state is ParserState.ANSWER and self._must_call
        if owes_call or (parser.state is ParserState.REASONING and not self._has_budget):
            return Allowed(only=end, forced=[end])
        return Allowed(banned=self._banned)

    def advance(self, token: int, preferred: bool = False) -> None:
        parser = self._parser
        if parser.state is ParserState.NAME:
            self._matcher = None
        elif parser.previous_state is ParserState.NAME:
            self._headers = None
            self._start_body()
        elif parser.state is ParserState.REASONING:
            self._reasoning_tokens += 1
        elif self._matcher and token not in self._stop_tokens:
            self._matcher.consume_token(token)

    @property
    def _has_budget(self) -> bool:
        return self._budget is None or self._reasoning_tokens < self._budget

    def _start_body(self) -> None:
        parser = self._parser
        if parser.state is ParserState.ANSWER:
            self._matcher = self._answer_matcher
        elif parser.state is ParserState.ARGUMENTS and self._calls:
            self._matcher = self._calls.new_matcher()
            self._matcher.consume_tokens(parser.tokenizer.encode_output(parser.function + MESSAGE))

    def _allowed_in_header(self) -> Allowed:
        written = self._parser.header
        candidates = self._allowed_headers() if self._headers is None else self._headers
        self._headers = [header for header in candidates if header[: len(written)] == written]
        if not self._headers:  # The prompt has begun a header of its own.
            return Allowed(banned=self._stop_tokens)
        choices = [set(tokens) for tokens in zip(*(header[len(written) :] for header in self._headers), strict=False)]
        if len(choices[0]) > 1:
            return Allowed(mask=self._mask_of(choices[0]))
        forced = [min(tokens) for tokens in takewhile(lambda tokens: len(tokens) == 1, choices)]
        return Allowed(only=forced[0], forced=forced)

    def _allowed_headers(self) -> list[list[int]]:
        channels = ["analysis"] if self._has_budget else []
        if not self._must_call:
            channels.append("final")
        if self._answer and not self._must_call:
            channels.append(f"final {CONSTRAIN}json")
        if self._call_headers and not (self._answer or self._must_call):
            channels.append("commentary")
        encode = self._parser.tokenizer.encode_output
        return [encode(f"{START}{_ROLE}{CHANNEL}{channel}{MESSAGE}") for channel in channels] + self._call_headers

    def _headers_of_calls(self) -> list[list[int]]:
        """The recipient may stand before the channel or after it. The pieces are encoded once, for all the tools."""
        tokenizer = self._parser.tokenizer
        start = tokenizer.encode_output(START + _ROLE)
        channels = [tokenizer.encode_output(CHANNEL + name) for name in ("commentary", "analysis")]
        endings = [tokenizer.encode_output(kind + MESSAGE) for kind in _CONTENT_TYPES]
        headers = []
        for name in self._parser.tool_names:
            recipient = tokenizer.encode_verbatim(f" to=functions.{name}")
            for channel, ending in product(channels, endings):
                headers += [start + channel + recipient + ending, start + recipient + channel + ending]
        return headers
