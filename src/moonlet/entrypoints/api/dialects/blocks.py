"""Anthropic's Messages and OpenAI's Responses both give a reply as blocks that open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json, event
from moonlet.inputs.chat.events import CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Token

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class ReplyBlock:
    """A run of reasoning, a run of text, or one tool call with its arguments."""

    index: int
    kind: BlockKind
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    # A block is incomplete if the limit on tokens cut it off.
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockTranslator(ABC):
    """A subclass gives the stream's events for each moment of a reply. Without a stream, only `result` is sent."""

    def __init__(self, include_reasoning: bool) -> None:
        self.blocks: list[ReplyBlock] = []
        self._include_reasoning = include_reasoning

    @abstractmethod
    def on_start(self, start: Start) -> Iterator[Json]: ...

    def on_token(self, token: Token) -> None:  # noqa: B027 (only log-probabilities need it)
        """This is called before any text that the token completes."""

    def on_hidden_reasoning(self) -> None:  # noqa: B027 (only log-probabilities need it)
        """This is called in place of `on_delta` for reasoning that the reply leaves out."""

    @abstractmethod
    def on_open(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_delta(self, block: ReplyBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_finish(self, finish: Finish) -> Iterator[Json]: ...

    @abstractmethod
    def on_error(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def on_silence(self) -> Iterator[Json]:
        """Events that keep the stream alive and add nothing to the reply."""

    @abstractmethod
    def result(self, finish: Finish) -> Json: ...

    def frame(self, data: Json) -> str:
        return event(data, data["type"])

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        for data in self._translate(events):
            yield self.frame(data)
        if isinstance(finish := events[-1], Finish):
            yield from map(self.frame, self.on_finish(finish))

    def keep_alive(self) -> str:
        return "".join(map(self.frame, self.on_silence()))

    def end(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield from map(self.frame, self.on_error(error))

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json:
        [events] = replies
        for _ in self._translate(events):
            pass  # this builds the blocks
        finish = events[-1]
        assert isinstance(finish, Finish)
        return self.result(finish)

    def _translate(self, events: Sequence[Event]) -> Iterator[Json]:
        for each in events:
            match each:
                case Start():
                    yield from self.on_start(each)
                case Token():
                    self.on_token(each)
                case Reasoning() if self._include_reasoning:
                    yield from self._extend("reasoning", each.text)
                case Reasoning():
                    self.on_hidden_reasoning()
                case Text():
                    yield from self._extend("text", each.text)
                case CallStart():
                    yield from self._open("call", each)
                case CallArguments():
                    yield from self._extend("call", each.text)
                case Finish():
                    yield from self._close(cut_off=each.reason in ("length", "abort"))

    def _extend(self, kind: BlockKind, text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        self.blocks[-1].pieces.append(text)
        yield from self.on_delta(self.blocks[-1], text)

    def _open(self, kind: BlockKind, call: CallStart | None = None) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(ReplyBlock(len(self.blocks), kind, call))
        yield from self.on_open(self.blocks[-1])

    def _close(self, cut_off: bool = False) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].status = "incomplete" if cut_off else "completed"
            yield from self.on_close(self.blocks[-1])
