"""The events that a reply is made of as it is written. `fold` collects them into a whole `Reply`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from moonlet.common.sampling import Logprobs
from moonlet.inputs.chat.conversation import ToolCall


@dataclass(frozen=True)
class Start:
    """The first event: the prompt has been read."""

    prompt_token_ids: Sequence[int]
    cached_tokens: int
    prompt_logprobs: Sequence[Logprobs]  # if asked for; from the second token on


# The next three are made for every token. They are not frozen, since that takes three times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class Token:
    """A generated token, markers and the end token included. Any text that it completes follows it."""

    id: int
    logprobs: Logprobs | None


@dataclass(slots=True, unsafe_hash=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(slots=True, unsafe_hash=True)
class Reasoning:
    """The next piece of the model's thinking."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The model has begun its `index`th tool call."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of the JSON arguments of the call last begun."""

    index: int
    text: str


@dataclass(frozen=True)
class Audio:
    """The next piece of the spoken answer: mono, 16-bit little-endian samples."""

    pcm: bytes
    sample_rate: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # among the prompt's
    reasoning_tokens: int  # among the completion's


@dataclass(frozen=True)
class WeightVersionSpan:
    """The generated tokens [start, end) were made by this version of the weights."""

    version: str
    start: int
    end: int


@dataclass(frozen=True)
class Finish:
    """The last event."""

    reason: Literal["stop", "length", "tool_calls", "abort"]  # the last is for a reply that a pause has ended
    stop_reason: str | int | None  # the stop string or requested stop token that matched
    usage: Usage
    weight_versions: Sequence[WeightVersionSpan] = field(default=(), compare=False, repr=False)
    # With --enable-return-routed-experts, an array of [all tokens but the last, layers, top_k].
    routed_experts: Any = field(default=None, compare=False, repr=False)


Event = Start | Token | Reasoning | Text | CallStart | CallArguments | Audio | Finish


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    audio: Audio | None  # if any was spoken
    finish_reason: str
    stop_reason: str | int | None
    usage: Usage
    token_ids: list[int]
    logprobs: list[Logprobs]  # one for each token, if asked for
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs]


def fold(events: Iterable[Event]) -> Reply:
    start, *body, finish = events
    assert isinstance(start, Start) and isinstance(finish, Finish)
    tokens = [event for event in body if isinstance(event, Token)]
    calls = [event for event in body if isinstance(event, CallStart)]
    arguments: list[list[str]] = [[] for _ in calls]
    for event in body:
        if isinstance(event, CallArguments):
            arguments[event.index].append(event.text)
    sounds = [event for event in body if isinstance(event, Audio)]
    return Reply(
        text="".join(event.text for event in body if isinstance(event, Text)),
        reasoning="".join(event.text for event in body if isinstance(event, Reasoning)),
        tool_calls=[ToolCall(call.id, call.name, "".join(arguments[call.index])) for call in calls],
        audio=Audio(b"".join(sound.pcm for sound in sounds), sounds[0].sample_rate) if sounds else None,
        finish_reason=finish.reason,
        stop_reason=finish.stop_reason,
        usage=finish.usage,
        token_ids=[token.id for token in tokens],
        logprobs=[token.logprobs for token in tokens if token.logprobs],
        prompt_token_ids=list(start.prompt_token_ids),
        prompt_logprobs=list(start.prompt_logprobs),
    )
