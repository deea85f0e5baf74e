"""Fills in the later codes of a batch of codec frames."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.models.speech import Predictor
from moonlet.runner.draw import draw
from moonlet.runner.forward import Capacity, Forward
from moonlet.runner.sampler import Sampler
from moonlet.runner.step import Step


class PredictorRunner:
    """A frame's sequence is over within the call, so the nth frame simply owns the nth run of pages."""

    def __init__(self, predictor: Predictor, max_frames: int, replay: bool) -> None:
        self._predictor, length = predictor, len(predictor.heads) + 1
        size = -(-length // PAGE_SIZE)
        self._new_pages = [(n, column, n * size + column) for n in range(max_frames) for column in range(size)]
        self._forward = Forward(predictor.decoder, Capacity(max_frames * size, 2 * max_frames, length), replay)

    def __call__(self, states: Tensor, first: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor]:
        """From the talker's states and the first codes' embeddings: the later codes, and each frame's embedding."""
        codes, total, frames = [], first, len(samplers)
        # The first two positions go as two sequences on the same pages, which makes that a decode step too.
        inputs, places = torch.cat((states, first)), [0, 1]
        for head, table in zip(self._predictor.heads, self._predictor.tables, strict=True):
            rows, starts = [*range(frames)] * len(places), [place for place in places for _ in range(frames)]
            stops, positions = [start + 1 for start in starts], np.array(starts, np.float32)[:, None]
            step, self._new_pages = Step(rows, starts, stops, [1] * len(rows), self._new_pages, positions), []
            final = self._forward(step, inputs).logits[-frames:]
            codes.append(draw(head(final), [sampler.rule() for sampler in samplers], head.ops))
            inputs, places = table(codes[-1].int()), [places[-1] + 1]
            total = total + inputs
        return torch.stack(codes, dim=1), total
