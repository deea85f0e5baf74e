"""Runs a text encoder on one packed batch, and pools its final states."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.kernels.transfer import upload
from moonlet.models.pooling.heads import apply_head
from moonlet.models.pooling.spec import PoolingMode, PoolingSpec
from moonlet.models.pooling.text_encoder import PackedBatch, TextEncoder


class EncoderRunner:
    def __init__(self, encoder: TextEncoder, spec: PoolingSpec) -> None:
        self.encoder = encoder
        self._spec = spec
        if encoder.ops.compiles:
            with encoder.ops.warm_up():
                encoder(PackedBatch.of([[0], [0] * encoder.max_length], [None, None]))

    def run(self, prompts: Sequence[PoolingPrompt]) -> list[NDArray[Any]]:
        """Returns each prompt's result, before it is normalized or goes through its activation."""
        batch = PackedBatch.of([each.prompt.tokens for each in prompts], [each.second_start for each in prompts])
        hidden = self.encoder(batch)
        first_pooled = np.array([each.first_pooled for each in prompts])
        pooled = torch.cat([_pool(mode, hidden, batch, first_pooled) for mode in self._spec.modes], dim=1).cpu()

        head = self.encoder.head
        token_head = head if self._spec.task == "token_classify" else ()  # An embedder's head follows its pooling.
        results = []
        for index, each in enumerate(prompts):
            if each.per_token:
                results.append(apply_head(token_head, hidden[batch.starts[index] : batch.starts[index + 1]].cpu()))
            else:
                results.append(apply_head(head, pooled[index]))
        return results


def _pool(mode: PoolingMode, hidden: Tensor, batch: PackedBatch, first_pooled: NDArray[Any]) -> Tensor:
    """Returns `[sequences, hidden]`. Each sequence's tokens before its `first_pooled` are left out."""
    device = hidden.device
    if mode == "cls":
        return hidden[upload(batch.starts[:-1] + first_pooled, device)]
    if mode == "lasttoken":
        return hidden[upload(batch.starts[1:] - 1, device)]

    # Each sequence is two segments, the tokens that are left out and then the others. A segment is reduced in order.
    counts = batch.lengths - first_pooled
    segments = upload(np.stack((first_pooled, counts), axis=1).ravel(), device)

    def reduce(rows: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(rows, how, lengths=segments, unsafe=True)[1::2]

    if mode == "max":
        return reduce(hidden, "max")
    if mode == "weightedmean":
        weights = upload(batch.positions + 1, device).float()[:, None]
        return reduce(hidden * weights, "sum") / reduce(weights, "sum")
    divisors = counts if mode == "mean" else np.sqrt(counts)
    return reduce(hidden, "sum") / upload(divisors.astype(np.float32), device)[:, None]
