"""One completion as the scheduler sees it: a count of tokens known and a count computed."""

import sys
from collections import abc
from dataclasses import dataclass, field

from moonlet.cache.allocation import Allocation
from moonlet.cache.hashing import MediaSpan, PageKeys


@dataclass(eq=False, slots=True)
class Sequence:
    """Others may read a sequence that has been added to a scheduler, but only the scheduler changes it."""

    id: int
    num_tokens: int  # The positions whose inputs are known. This counts the placeholders too.
    page_keys: PageKeys
    # The prompt and then the output so far. It stays empty if the sequence's inputs are embeddings.
    tokens: abc.MutableSequence[int] = field(default_factory=list)
    media: abc.Sequence[MediaSpan] = ()
    tenant: str = ""
    priority: int = 0  # Within a tenant, the lowest goes first.
    max_length: int = sys.maxsize
    stop_tokens: abc.Set[int] = frozenset()
    reuses_prefix: bool = True  # Prompt logprobs need the logits of every token, and the cache holds none.
    branch_points: abc.Sequence[int] = ()  # Later prompts are likely to share exactly this many tokens with it.
    may_be_continued: bool = True  # A later prompt may go on from its end.
    has_grammar: bool = False

    # These three come from one counter of the scheduler's, so they tell what happened first.
    arrival: int = 0
    first_refusal: int = 0  # When it was first its turn and it did not fit.
    admission: int = 0
    prefill_stop: int = 0  # The tokens that it had when it was last admitted. After those it decodes.
    num_uncached_tokens: int = 0  # What the prefix cache lacked when the sequence last joined the queue.
    finished: bool = False
    preempted: bool = False  # It has been preempted at least once.
    paused: bool = False  # Its grammar has not said yet what the next token may be.
    forced_tokens: abc.Sequence[int] = ()  # The next tokens, where its grammar allows only one way on.

    # The tokens whose keys and values are cached, or will be once the scheduled steps have run.
    num_computed_tokens: int = 0
    # The tokens that a step is sampling on the device, if all its draft tokens are accepted.
    num_placeholders: int = 0
    num_steps_in_flight: int = 0
    num_tentative: int = 0  # The last computed tokens, which the states of recurrent layers have yet to take in.

    allocation: Allocation | None = None  # It is None unless the sequence is running.
    row: int = -1  # The sequence's row in the worker's page tables, and the slot of its states.

    # These describe the first admission only, since a hit after a preemption saves the caller nothing.
    num_cached_tokens: int = 0
    loaded_tokens: dict[str, int] = field(default_factory=dict)  # The cached tokens from each slower tier.
    scheduled_at: float = 0  # When it was first part of a step, by `time.monotonic`.

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed_tokens < self.prefill_stop and not self.paused

    @property
    def max_reused_tokens(self) -> int:
        """The last token is always computed, because its logits are needed. A placeholder cannot be hashed yet."""
        return self.num_tokens - self.num_placeholders - 1 if self.reuses_prefix else 0


def queue_order(sequence: Sequence) -> tuple[int, int]:
    """Within a tenant, sequences go by priority, and then first come, first served."""
    return sequence.priority, sequence.arrival
