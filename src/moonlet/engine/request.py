"""What goes down to the model, once for all the replies that are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from moonlet.common.sampling import SamplingParams
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.prompt import Prompt
from moonlet.worker.rules import TokenRules


@dataclass(frozen=True)
class Request:
    """`Intake` makes it, so it has been checked against the model, and its defaults are filled in."""

    prompt: Prompt
    params: SamplingParams  # its lists of tokens have become `rules`
    rules: TokenRules
    stop_tokens: frozenset[int]  # the model's end tokens, and `requested_stops`
    requested_stops: frozenset[int]
    cache_salt: str = ""
    voice: str | None = None
    conversation: Conversation | None = None  # for reading and steering the replies
    n: int = 1  # replies
    script: Sequence[int] = ()  # tokens that the talker reads out as the answer. The text stage then has no part
    read_until: int | None = None  # only so many tokens are read, for the prefix cache. `max_tokens` must be 0
    tenant: str = ""  # one for each API key. Tenants share no cache, and take turns in the queue

    def seed(self, reply: int) -> int:
        return (self.params.seed or 0) + reply
