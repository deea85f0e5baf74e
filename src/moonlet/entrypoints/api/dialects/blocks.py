"""Anthropic's messages and OpenAI's responses both give a reply as blocks that open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json, event
from moonlet.inputs.chat.events import CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Token


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(ABC):
    """A subclass gives the events for each moment of a reply. Unstreamed, only its `result` is sent."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    @abstractmethod
    def started(self, start: Start) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def finished(self, finish: Finish) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def result(self, finish: Finish) -> Json: ...

    def drew(self, token: Token) -> None:  # noqa: B027 (only log-probabilities need it)
        """Before any text that the token completes."""

    def frame(self, data: Json) -> str:
        return event(data, data["type"])

    def step(self, index: int, events: Sequence[Event]) -> Iterator[str]:
        return map(self.frame, self._follow(events))

    def end(self, error: ApiError | None) -> Iterator[str]:
        return map(self.frame, self.failed(error) if error else ())

    def whole(self, replies: Sequence[Sequence[Event]]) -> Json:
        [[*events, finish]] = replies
        assert isinstance(finish, Finish)
        for _ in self._follow(events):
            pass
        self._note_end(finish)
        return self.result(finish)

    def _follow(self, events: Sequence[Event]) -> Iterator[Json]:
        for each in events:
            if isinstance(each, Start):
                yield from self.started(each)
            elif isinstance(each, Token):
                self.drew(each)
            elif isinstance(each, CallStart):
                yield from self._open(Block(len(self.blocks), "call", each))
            elif isinstance(each, Reasoning | Text | CallArguments):
                kind: Literal["reasoning", "text"] = "text" if isinstance(each, Text) else "reasoning"
                if not isinstance(each, CallArguments) and (not self.blocks or self.blocks[-1].kind != kind):
                    yield from self._open(Block(len(self.blocks), kind))
                self.blocks[-1].pieces.append(each.text)
                yield from self.grew(self.blocks[-1], each.text)
            elif isinstance(each, Finish):
                self._note_end(each)
                yield from self.closed(self.blocks[-1]) if self.blocks else ()
                yield from self.finished(each)

    def _note_end(self, finish: Finish) -> None:
        for block in self.blocks[-1:]:
            block.cut = finish.reason == "length"

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self.closed(self.blocks[-1]) if self.blocks else ()
        self.blocks.append(block)
        yield from self.opened(block)
