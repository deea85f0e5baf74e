"""A request as the engine takes it: one prompt, and the `n` completions that are wanted for it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace

from moonlet.common.sampling import SamplingParams
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.prompt import Prompt
from moonlet.worker.rules import TokenRules

_MAX_INTEGER = 2**63 - 1  # messages between processes hold integers of 64 bits


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that the cores hold."""

    id: int  # from 1 on
    digest: str  # of its contents
    changes_embedding: bool
    changes_head: bool


@dataclass(frozen=True)
class EngineCoreRequest:
    """The part of a request that the core needs. It holds no text, and can be sent to another process."""

    prompt: Prompt
    params: SamplingParams  # its lists of tokens have become `rules`
    rules: TokenRules
    stop_tokens: frozenset[int]  # the model's end tokens, and `requested_stops`
    requested_stops: frozenset[int]
    cache_salt: str = ""
    voice: str | None = None
    _: KW_ONLY
    n: int = 1
    script: Sequence[int] = ()  # tokens that the talker reads out as the answer, with no help from the text model
    read_until: int | None = None  # only so many tokens are computed, for the prefix cache. `max_tokens` must be 0
    tenant: str = ""  # one for each API key. Tenants share no cache, and take turns in the queue
    adapter: Adapter | None = None

    def seed(self, index: int) -> int:
        """Returns the seed of one of the `n` completions."""
        return (self.params.seed or 0) + index


@dataclass(frozen=True)
class Request(EngineCoreRequest):
    """`Intake` makes it, so it has been checked against the model, and its defaults are filled in."""

    conversation: Conversation | None = None  # the front parses and guides the completions with it

    def for_core(self) -> EngineCoreRequest:
        values = {field.name: getattr(self, field.name) for field in fields(EngineCoreRequest)}
        values["params"] = _core_params(self.params)
        values["cache_salt"] = self.cache_salt and ascii(self.cache_salt)  # half a surrogate pair cannot be sent
        if self.adapter:
            # Every cache is divided by the salt. A client's own ends in a quote, so it cannot pass for an adapter's.
            values["cache_salt"] += self.adapter.digest
        return EngineCoreRequest(**values)


def _core_params(params: SamplingParams) -> SamplingParams:
    """Leaves out what only the front uses, and brings the numbers that have no upper bound into 64 bits."""
    seed = params.seed
    if seed is not None and not -_MAX_INTEGER <= seed < 2**64:
        seed %= 2**64
    return replace(
        params,
        stop=(),
        bad_words=(),
        structured_outputs=None,
        thinking_token_budget=None,
        truncate_prompt_tokens=None,
        seed=seed,
        top_k=params.top_k and min(params.top_k, _MAX_INTEGER),
        min_tokens=min(params.min_tokens, _MAX_INTEGER),
        priority=max(-_MAX_INTEGER, min(params.priority, _MAX_INTEGER)),
    )
