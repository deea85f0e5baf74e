"""Log-probabilities, which are worked out on the device and read when they are needed."""

from collections.abc import Sequence

from torch import Tensor

from moonlet.common.sampling import Logprobs
from moonlet.kernels.transfer import Download


class PendingLogprobs:
    def __init__(self, logprobs: Tensor, tokens: Tensor, num_alternatives: Sequence[int]) -> None:
        """Each row of `logprobs` has one of `tokens`, and a number of the likeliest tokens to report beside it."""
        own = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        num_better = (logprobs > own).sum(1)
        top = logprobs.topk(min(max(num_alternatives), logprobs.shape[1]))
        self._download = Download(own[:, 0], num_better, top.indices, top.values)
        self._num_alternatives = num_alternatives

    def read(self) -> list[Logprobs]:
        rows = zip(self._num_alternatives, *self._download.lists(), strict=True)
        return [
            Logprobs(value, num_better + 1, tuple(zip(top_tokens[:count], top_values, strict=False)))
            for count, value, num_better, top_tokens, top_values in rows
        ]
