"""What goes down to the workers for a step, and what comes back up. Sequences are named by their ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from moonlet.common.sampling import Logprobs

# These stand in `Chunk.tokens` for tokens that only the device knows.
LAST_SAMPLED = -1  # The last token that the previous step has sampled for this sequence.
PROPOSED = -2  # A draft token that the draft model is to propose.


# A step may have hundreds of these, and a struct is several times as quick to make and to read as a named tuple.
class Chunk(msgspec.Struct, frozen=True, gc=False):
    """The positions [start, stop) of one sequence, to be computed in one step.

    If it starts with `LAST_SAMPLED`, its positions assume that the previous step accepted all its draft tokens. The
    worker moves it back by the number that were rejected.
    """

    sequence_id: int
    start: int
    stop: int
    num_logits: int  # One if the chunk reaches the last known token, and one more for each draft token after that.
    tokens: Sequence[int]  # It is empty if the sequence's inputs are embeddings.
    next_token: int | None  # The token at `stop`, if the chunk ends inside the prompt.
    row: int  # The sequence's row in the page table.
    first_new_page: int  # The column of that row at which `new_pages` go.
    new_pages: Sequence[int]
    new_window_pages: Sequence[tuple[int, int, int]] = ()  # Each is a page table after the first, a column and a page.
    # For recurrent layers, as `scheduler/states.py` explains. The rejected draft tokens are not replayed.
    num_replayed: int = 0
    num_tentative: int = 0


class SchedulerOutput(NamedTuple):
    chunks: list[Chunk]  # Those that decode come first.
    num_draft_tokens: int
    created_at: float  # By `time.perf_counter`.


@dataclass(slots=True)
class ModelOutput:
    """The result of a step."""

    # The accepted draft tokens of each sequence, and then one more token.
    tokens: dict[int, list[int]] = field(default_factory=dict)
    # The rows with logits that gave no token: those after a rejected draft token, or all of a paused sequence's.
    num_rejected: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # One for each of `tokens`.
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # For this step's part of the prompt.
    preferred: set[int] = field(default_factory=set)  # Their token is one that their grammar lets the model prefer.
    media_states: dict[int, Any] = field(default_factory=dict)  # A prompt's hidden states for the talker, as a tensor.
    routed_experts: dict[int, Any] = field(default_factory=dict)  # An array for the tokens that are newly computed.
    errors: dict[int, Exception] = field(default_factory=dict)  # An error comes after any tokens of its sequence.
    # A grammar's mask depends on the token before, so a sequence with a grammar has its draft tokens verified one at a
    # time. While this is set, another output follows for the same step.
    partial: bool = False
