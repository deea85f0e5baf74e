"""One reply inside the engine: the scheduler's sequence, and what the runner needs to compute and sample it."""

import hashlib
from array import array
from collections.abc import Sequence as Items
from collections.abc import Set

from torch import Tensor

from moonlet.common.sampling import Logprobs, SamplingParams
from moonlet.inputs.prompt import Prompt, Span
from moonlet.scheduler.scheduler import Chunk
from moonlet.scheduler.sequence import MediaSpan, Sequence
from moonlet.worker.encodings import Attached
from moonlet.worker.sampler import Sampler


class TextSequence(Sequence):
    """Its last token may still be on the device, and is then written as `Step.tokens` says."""

    def __init__(
        self,
        id: int,
        prompt: Prompt,
        tokens: Items[int],
        params: SamplingParams,
        sampler: Sampler,
        stop_tokens: Set[int],
        salt: str,
    ) -> None:
        """`tokens` are the prompt's, or their start if no more is to be read."""
        media = [MediaSpan(s.start, s.stop, _digest(prompt, s), 0 if s.row else s.item.cost) for s in prompt.spans]
        super().__init__(id, array("i", tokens), media, salt, priority=params.priority)
        self.prompt, self.params, self.sampler, self.attached = prompt, params, sampler, Attached(prompt.spans)
        self.stop_tokens, self.prompt_length = stop_tokens, len(tokens)
        self.max_length = self.prompt_length + (params.max_tokens or 0)
        # Position minus index, for tokens past the prompt.
        self.position_shift = 0.0 if prompt.positions is None else float(prompt.positions.max()) + 1 - len(self.tokens)
        self.scheduled_at: float | None = None  # when it was first part of a step, by `time.monotonic`

        self.unscored = range(0)  # the positions whose logits are yet to score the next token of the prompt
        self.prompt_logprobs: list[Logprobs] = []
        self.voice: str | None = None
        self.aux_states: Tensor | None = None  # of the prompt's media, if there is a voice

    def score_prompt(self) -> None:
        """That needs the logits of all its tokens, and the prefix cache holds none."""
        self.unscored, self.reusable = range(self.prompt_length - 1), 0


TextChunk = Chunk[TextSequence]


def _digest(prompt: Prompt, span: Span) -> bytes:
    """The same frames at another pace have other positions, and so leave other keys in the cache."""
    if prompt.positions is None:
        return span.item.digest
    return hashlib.sha256(span.item.digest + prompt.positions[span.start : span.stop].tobytes()).digest()
