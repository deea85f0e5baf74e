"""Fills in the later codes of a batch of codec frames."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.transfer import upload
from moonlet.layers.attention import Batch
from moonlet.models.speech import Predictor
from moonlet.worker.draw import Rule
from moonlet.worker.rehearsal import rehearse_decoder
from moonlet.worker.sampler import Sampler


class PredictorRunner:
    """All of a frame's steps and draws are captured as one, since nothing but its numbers differs from the next.

    A frame's sequence is over within the call, so the nth frame simply owns the nth run of pages.
    """

    def __init__(self, predictor: Predictor, max_frames: int, replay: bool) -> None:
        self._predictor, self._replay, steps = predictor, replay, len(predictor.heads)
        decoder, pages = predictor.decoder, steps // PAGE_SIZE + 1
        self._pages = np.arange(max_frames * pages).reshape(max_frames, pages)
        self._caches = [decoder.ops.new_cache(shape, self._pages.size) for shape in decoder.cache_shapes]
        zeros = partial(torch.zeros, device=decoder.ops.device)
        room = max_frames + -max_frames % 4  # each step's part is then aligned alike, and a GPU's kernels compile once
        self._hidden = zeros((2 * room, decoder.config.hidden))
        self._rules = zeros((steps, room, len(Rule._fields)), dtype=torch.float64)
        self._codes = zeros((steps, room), dtype=torch.int32)
        self._embeds = zeros((steps, room, decoder.config.hidden))

        rehearse_decoder(decoder, self._caches, from_tokens=False)
        self._sizes = decoder.ops.batch_sizes(max_frames) if replay else ()
        self._batches: dict[int, list[Batch]] = {}  # what was captured points at them
        self._captured = {size: self._capture(size) for size in reversed(self._sizes)}

    def __call__(self, states: Tensor, first: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor]:
        """From the talker's states and the first codes' embeddings: the later codes, and each frame's embedding."""
        frames = len(samplers)
        size = next((size for size in self._sizes if size >= frames), frames)
        if size not in self._captured:
            self._captured[size] = self._capture(size)
        rules = [[sampler.rule() for sampler in samplers] for _ in self._predictor.heads]
        self._rules[:, :frames] = upload(np.array(rules, np.float64), states.device)
        self._hidden[: 2 * size].zero_()
        self._hidden[:frames], self._hidden[size : size + frames] = states, first
        self._captured[size]()
        return self._codes[:, :frames].T.long(), sum(self._embeds[:, :frames], first)

    def _capture(self, size: int) -> Callable[[], object]:
        predictor, decoder, ops = self._predictor, self._predictor.decoder, self._predictor.decoder.ops
        # The first two positions go as two sequences on the same pages, which makes that a decode step too.
        places = [0, 1], *([place] for place in range(2, len(predictor.heads) + 1))
        batches = self._batches[size] = [self._batch(size, each) for each in places]
        latest = self._hidden[size : 2 * size]

        def frame() -> None:
            for step, (head, table) in enumerate(zip(predictor.heads, predictor.tables, strict=True)):
                decoder.forward(latest if step else self._hidden[: 2 * size], batches[step], self._caches)
                drawn = ops.draw(head(decoder.logits(latest)), self._rules[step, :size])
                ops.host(partial(Tensor.copy_, codes := self._codes[step, :size], drawn))
                table(codes, self._embeds[step, :size])
                table(codes, latest)

        return ops.capture(frame) if self._replay else frame

    def _batch(self, size: int, places: Sequence[int]) -> Batch:
        """A sequence of one token for each place in each frame."""
        decoder, pages = self._predictor.decoder, np.tile(self._pages[:size], (len(places), 1))
        send, positions = partial(upload, device=decoder.ops.device), np.repeat(places, size)
        indices = pages[:, 0] * PAGE_SIZE + positions, positions + 1, np.arange(len(pages) + 1), pages
        slots, lengths, starts, table = (send(each.astype(np.int32)) for each in indices)
        cos_sin = decoder.cos_sin(send(positions[:, None].astype(np.float32)))
        return Batch(cos_sin, Paging(slots, lengths, starts, table, len(pages)))
