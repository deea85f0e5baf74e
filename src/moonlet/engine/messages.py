"""All that passes between the engine's front, which deals in text, and its core, which deals in tokens.

It is plain data, so that the core may be a thread or a process. `ipc/codec.py` reads it by these annotations. Each of a
request's completions is one sequence in the core, and is named by that sequence's id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
from numpy.typing import NDArray

from moonlet.common.errors import EngineError, MoonletError
from moonlet.common.sampling import Logprobs
from moonlet.engine.operations import Operation
from moonlet.engine.request import EngineCoreRequest
from moonlet.inputs.chat.events import Audio
from moonlet.inputs.chat.guide import Allowed
from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.kernels.interface import KernelReport
from moonlet.layers.experts.cache import Tier, Traffic
from moonlet.loading.memory_plan import MemoryPlan
from moonlet.scheduler.scheduler import Limits
from moonlet.scheduler.speculation import DraftStats


class _Command(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The tag tells the receiver which command it is."""


class AddRequest(_Command, frozen=True):
    ids: range
    request: EngineCoreRequest
    allowed: Sequence[Allowed | None]  # for each sequence's first token, if it has a guide


class AddPoolingRequest(_Command, frozen=True):
    ids: range  # one for each prompt
    prompts: Sequence[PoolingPrompt]
    tenant: str
    priority: int
    cache_salt: str


class Abort(_Command, frozen=True):
    ids: Sequence[int]  # the core skips those that have ended


class SetAllowedTokens(_Command, frozen=True):
    """The front sends this after each token of a sequence with a guide. The core waits for it before it samples."""

    id: int
    allowed: Allowed | None  # None pauses the sequence until the next such command


class AddSpeechText(_Command, frozen=True):
    """Gives the talker more of the answer that it is to speak."""

    id: int
    tokens: Sequence[int]
    last: bool


class ResetPrefixCache(_Command, frozen=True):
    external: bool  # whether the slower tiers are emptied too


NO_REPLY = -1


class Call(_Command, frozen=True):
    id: int  # for the reply, or `NO_REPLY`
    operation: Operation


Command = AddRequest | AddPoolingRequest | Abort | SetAllowedTokens | AddSpeechText | ResetPrefixCache | Call


class PrefillResult(NamedTuple):
    cached_tokens: int
    prompt_logprobs: Sequence[Logprobs]
    scheduled_at: float  # by `time.monotonic`
    fetched: Mapping[str, int] = {}  # how many of the cached tokens came from each slower tier


class SpeechOutput(NamedTuple):
    audio: Audio | None
    last: bool


class Stats(NamedTuple):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0
    preemptions: int = 0
    recomputed_tokens: int = 0  # they matched cached pages, but the cache had no state or window to resume from
    drafts: DraftStats = DraftStats()
    experts: Mapping[Tier, Traffic] = {}
    offloaded: Mapping[str, Sequence[int]] = {}  # the bytes loaded from each tier of the prefix cache, and stored there


@dataclass
class EngineCoreOutputs:
    """The results of a step, by sequence id. A token gets no object of its own, since a step may have hundreds."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    prefilled: dict[int, PrefillResult] = field(default_factory=dict)  # this comes with a sequence's first token
    preferred: set[int] = field(default_factory=set)  # these sequences' tokens are among `Allowed.preferred`
    sounds: dict[int, SpeechOutput] = field(default_factory=dict)
    pooled: dict[int, NDArray[Any]] = field(default_factory=dict)  # a pooling model has these in place of tokens
    failures: dict[int, MoonletError] = field(default_factory=dict)
    aborted: list[int] = field(default_factory=list)  # a pause has ended these sequences
    routed_experts: dict[int, NDArray[Any]] = field(default_factory=dict)  # [newly computed tokens, layers, top_k]
    replies: dict[int, MoonletError | None] = field(default_factory=dict)  # by the id of their `Call`
    stats: Stats | None = None

    # A `Relay` adds these, for a front that is in another process than the router and the `EngineControl`.
    engines: dict[int, int] = field(default_factory=dict)  # the data-parallel rank that a new sequence has gone to
    weight_version: str | None = None

    @property
    def ended(self) -> list[int]:
        """The sequences that end here. The front aborts every other sequence when that ends."""
        return [*self.failures, *self.pooled, *(id for id, sound in self.sounds.items() if sound.last)]


class CoreInfo(NamedTuple):
    """What the front needs to know about the loaded model."""

    memory: MemoryPlan
    limits: Limits
    vocabulary: int
    voices: Sequence[str]  # the default first; none if the model does not speak
    sample_rate: int
    device: str
    kernels: str
    on_gpu: bool
    kernel_report: KernelReport
    offloads: bool = False  # whether the prefix cache has a tier beyond the device's memory


class Front(Protocol):
    """The core calls these methods on its own thread, so they must not block."""

    def deliver(self, outputs: EngineCoreOutputs) -> None: ...

    def stop(self, reason: EngineError) -> None:
        """Reports that no more outputs will come."""


class CoreClient(Protocol):
    info: CoreInfo

    def send(self, command: Command) -> None:
        """Any thread may call this, and it does not wait."""

    def abort(self, reason: str) -> None:
        """Ends every request and every other rank at once, without waiting for the step to end."""

    def close(self) -> None: ...
