"""Log-probabilities, worked out on the device and read when they are needed."""

from collections.abc import Sequence

from torch import Tensor

from moonlet.kernels.transfer import Download, upload
from moonlet.sampling import Logprobs


class PendingLogprobs:
    def __init__(self, logits: Tensor, tokens: Tensor | Sequence[int], alternatives: int) -> None:
        """One token for each row of `logits`."""
        tokens = tokens if isinstance(tokens, Tensor) else upload(tokens, logits.device)
        values = logits.log_softmax(1)
        own, top = values.gather(1, tokens.clamp(min=0)[:, None]), values.topk(min(alternatives, values.shape[1]))
        self._download = Download(own[:, 0], (values > own).sum(1), top.indices, top.values)

    def read(self) -> list[Logprobs]:
        rows = zip(*self._download.lists(), strict=True)
        return [Logprobs(value, better + 1, tuple(zip(*top, strict=True))) for value, better, *top in rows]
