"""All that passes between the engine's front, which deals in text, and its core, which deals in tokens.

It is plain data, so that the core may be a thread or a process. `ipc/codec.py` reads it by these annotations. Each of a
request's completions is one sequence in the core, and is named by that sequence's id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from moonlet.common.errors import EngineError, MoonletError
from moonlet.common.sampling import Logprobs
from moonlet.engine.request import EngineCoreRequest
from moonlet.inputs.chat.events import Audio
from moonlet.inputs.chat.guide import Allowed
from moonlet.layers.experts.cache import Tier, Traffic
from moonlet.loading.memory_plan import MemoryPlan
from moonlet.scheduler.scheduler import Limits
from moonlet.scheduler.speculation import DraftStats


class _Command(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The tag tells the receiver which command it is."""


class Add(_Command, frozen=True):
    ids: range
    request: EngineCoreRequest
    allowed: Sequence[Allowed | None]  # for each reply's first token, if it has a guide


class Abort(_Command, frozen=True):
    ids: Sequence[int]  # those that have ended are passed over


class Steer(_Command, frozen=True):
    """The answer to each token of a guided reply. The core waits for it before its next draw."""

    id: int
    allowed: Allowed | None  # None: go on without this reply, until another `Steer` comes


class Say(_Command, frozen=True):
    """More of the answer that a spoken reply is to read out."""

    id: int
    tokens: Sequence[int]
    last: bool


class ResetPrefixCache(_Command, frozen=True):
    external: bool  # also what is offloaded


Command = Add | Abort | Steer | Say | ResetPrefixCache


class Prefilled(NamedTuple):
    cached_tokens: int
    prompt_logprobs: Sequence[Logprobs]
    scheduled_at: float  # by `time.monotonic`
    fetched: Mapping[str, int] = {}  # of the cached tokens, those from each slower tier


class Sound(NamedTuple):
    audio: Audio | None
    last: bool


class Stats(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0
    preemptions: int = 0
    drafts: DraftStats = DraftStats()
    experts: Mapping[Tier, Traffic] = {}
    offloaded: Mapping[str, Sequence[int]] = {}  # the bytes loaded from each tier of the prefix cache, and stored there


@dataclass
class Outputs:
    """What some work has yielded, by reply. There is no object for a plain token: a step may have hundreds."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    prefilled: dict[int, Prefilled] = field(default_factory=dict)  # with a reply's first token
    preferred: set[int] = field(default_factory=set)  # the token was taken as one of `Allowed.preferred`
    sounds: dict[int, Sound] = field(default_factory=dict)
    failures: dict[int, MoonletError] = field(default_factory=dict)
    stats: Stats | None = None


class CoreInfo(NamedTuple):
    """What loading has settled."""

    memory: MemoryPlan
    limits: Limits
    vocabulary: int
    voices: Sequence[str]  # the default first; none if the model does not speak
    sample_rate: int
    device: str
    kernels: str
    on_gpu: bool


class Front(Protocol):
    """It is called on a thread of the core's, so it must not block."""

    def deliver(self, outputs: Outputs) -> None: ...

    def stop(self, reason: EngineError) -> None:
        """No more outputs will come."""


class CoreClient(Protocol):
    info: CoreInfo

    def send(self, command: Command) -> None:
        """From any thread, without waiting."""

    def abort(self, reason: str) -> None:
        """End every request and every other rank at once, without waiting for the step to end."""

    def close(self) -> None: ...
