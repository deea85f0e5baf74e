"""What the executor keeps for a sequence between steps."""

from collections.abc import Set

from moonlet.inputs.prompt import Prompt
from moonlet.worker.encoder_cache import SequenceMedia
from moonlet.worker.sampler import Sampler


class SequenceState:
    """It has what the scheduler's integers cannot hold: media, rotary positions and the sampler."""

    def __init__(
        self,
        prompt: Prompt,
        num_prompt_tokens: int,
        sampler: Sampler,
        namespace: bytes = b"",
        *,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        wants_media_states: bool = False,
        undraftable: Set[int] = frozenset(),
        adapter_id: int = 0,
    ) -> None:
        """`num_prompt_tokens` may be less than the prompt has, if only its start is to be computed."""
        self.num_prompt_tokens = num_prompt_tokens
        self.sampler = sampler
        self.media = SequenceMedia(prompt.spans, namespace)
        self.logprobs = logprobs
        self.prompt_logprobs = prompt_logprobs
        self.wants_media_states = wants_media_states
        self.undraftable = undraftable  # A draft token among these counts as rejected, even if it is then sampled.
        self.adapter_id = adapter_id
        self.num_routed_tokens = 0  # The tokens whose routed experts have been reported.

        self.prompt_positions = prompt.positions
        # After the prompt, a token's position is its index plus this.
        self.position_shift = 0.0
        if prompt.positions is not None:
            self.position_shift = float(prompt.positions.max()) + 1 - num_prompt_tokens

        # The positions whose logits have yet to score the prompt's next token. A preemption does not repeat any.
        self.unscored = range(0 if prompt_logprobs is None else num_prompt_tokens - 1)
        self.paused = False  # Its grammar has not said yet what the next token may be.
        self.failed = False
