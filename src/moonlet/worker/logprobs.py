"""Log-probabilities, worked out on the device and read when they are needed."""

from collections.abc import Sequence

from torch import Tensor

from moonlet.common.sampling import Logprobs
from moonlet.kernels.transfer import Download, upload


class PendingLogprobs:
    def __init__(self, values: Tensor, tokens: Tensor | Sequence[int], alternatives: Sequence[int]) -> None:
        """Each row of log-probabilities has a token, and a number of alternatives to report."""
        tokens = tokens if isinstance(tokens, Tensor) else upload(tokens, values.device)
        own, top = values.gather(1, tokens.clamp(min=0)[:, None]), values.topk(min(max(alternatives), values.shape[1]))
        self._download = Download(own[:, 0], (values > own).sum(1), top.indices, top.values)
        self._alternatives = alternatives

    def read(self) -> list[Logprobs]:
        return [
            Logprobs(value, better + 1, tuple(zip(tokens[:count], values, strict=False)))
            for count, value, better, tokens, values in zip(self._alternatives, *self._download.lists(), strict=True)
        ]
