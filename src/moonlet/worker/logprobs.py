"""Log-probabilities, which are worked out on the device and read when they are needed."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from moonlet.common.sampling import Logprobs
from moonlet.kernels.transfer import Download


class Masks:
    """The tokens that each row could have given, for the rows that a filter applies to."""

    def __init__(self, processed_logits: Tensor, filtered: Sequence[bool]) -> None:
        self._download = Download(processed_logits.isfinite())
        self._filtered = filtered

    def read(self) -> list[tuple[int, ...] | None]:
        rows = zip(self._download.tensors()[0].numpy(), self._filtered, strict=True)
        return [tuple(np.flatnonzero(kept).tolist()) if is_filtered else None for kept, is_filtered in rows]


class PendingLogprobs:
    def __init__(
        self, logprobs: Tensor, tokens: Tensor, num_alternatives: Sequence[int], masks: Masks | None = None
    ) -> None:
        """Each row of `logprobs` has one of `tokens`, and a number of the likeliest tokens to report beside it."""
        own = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        num_better = (logprobs > own).sum(1)
        top = logprobs.topk(min(max(num_alternatives), logprobs.shape[1]))
        self._download = Download(own[:, 0], num_better, top.indices, top.values)
        self._num_alternatives = num_alternatives
        self._masks = masks

    def read(self) -> list[Logprobs]:
        masks = self._masks.read() if self._masks else [None] * len(self._num_alternatives)
        rows = zip(self._num_alternatives, masks, *self._download.lists(), strict=True)
        return [
            Logprobs(value, num_better + 1, tuple(zip(top_tokens[:count], top_values, strict=False)), mask)
            for count, mask, value, num_better, top_tokens, top_values in rows
        ]
