"""Fills in the later codes of a batch of codec frames."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.models.speech import Predictor
from moonlet.runner.forward import Forward
from moonlet.runner.sampler import Sampler
from moonlet.scheduler.scheduler import Chunk


class PredictorRunner:
    """A frame's sequence is over within the call, so the nth frame simply owns the nth run of pages."""

    def __init__(self, predictor: Predictor, max_frames: int, replay: bool) -> None:
        self._predictor, length = predictor, len(predictor.heads) + 1
        size = -(-length // PAGE_SIZE)
        self._pages = [list(range(n * size, (n + 1) * size)) for n in range(max_frames)]
        self._forward = Forward(predictor.decoder, max_frames * size, max_frames, length, replay)

    def __call__(self, states: Tensor, first: Tensor, samplers: Sequence[Sampler]) -> tuple[list[list[int]], Tensor]:
        """From the talker's states and the first codes' embeddings: the later codes, and each frame's embedding."""
        codes: list[list[int]] = [[] for _ in samplers]
        total, inputs, start = first, torch.stack((states, first), dim=1).flatten(0, 1), 0
        for stop, (head, table) in enumerate(zip(self._predictor.heads, self._predictor.tables, strict=True), 2):
            chunks = [Chunk(n, start, stop, self._pages[n], True) for n in range(len(samplers))]
            positions = torch.arange(start, stop, dtype=torch.float32).repeat(len(samplers))[:, None]
            logits = head(self._forward(chunks, inputs, positions)[1])
            for frame, sampler, row in zip(codes, samplers, logits, strict=True):
                frame.append(sampler.sample(row))
            inputs, start = table[[frame[-1] for frame in codes]].float(), stop
            total = total + inputs
        return codes, total
