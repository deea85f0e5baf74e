"""Runs a decoder on a step's chunks: the batch tensors, the cache, and replay of decode steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.layers.attention import Batch, Extent
from moonlet.layers.decoder import Decoder
from moonlet.scheduler.scheduler import Chunk


@dataclass(frozen=True)
class MediaRows:
    """Consecutive media tokens of a step, and `[tokens, layers, hidden]` to add after the first layers."""

    tokens: slice
    deep: Tensor


@dataclass(frozen=True)
class _Captured:
    inputs: tuple[Tensor, ...]  # embeddings, turns, slots and lengths
    replay: Callable[[], object]
    logits: Tensor


class Forward:
    def __init__(self, decoder: Decoder, pages: int, max_sequences: int, max_length: int, replay: bool) -> None:
        self.decoder, self._replay = decoder, replay
        config = decoder.config
        self._caches = [decoder.ops.new_cache(shape, pages) for shape in decoder.cache_shapes]
        # Tapped states lie in the slots of their tokens, so that they come with a prefix hit.
        self._taps = torch.empty(pages * PAGE_SIZE if config.tap else 0, config.hidden)

        # A captured step reads and writes these, and nothing else that changes between steps.
        self._hidden = torch.empty(max_sequences, config.hidden)
        self._turns = torch.empty(max_sequences, 2 * len(config.rotary.frequencies))
        self._logits = torch.empty(max_sequences, config.vocabulary)
        self._slots, self._lengths = torch.empty(2, max_sequences, dtype=torch.int32)
        self._query_starts = torch.arange(max_sequences + 1, dtype=torch.int32)
        self._page_table = torch.zeros(max_sequences, -(-max_length // PAGE_SIZE), dtype=torch.int32)
        self._table_rows = self._page_table.numpy()
        self._captured: dict[int, _Captured] = {}

    def __call__(
        self, chunks: Sequence[Chunk], inputs: Tensor, positions: Tensor, media: Sequence[MediaRows] = ()
    ) -> tuple[Tensor, Tensor]:
        """The final states of all tokens, and the logits of the chunks that sample. Valid until the next call."""
        turns = self.decoder.config.rotary.turns(positions)
        for row, chunk in enumerate(chunks):
            self._table_rows[row, : len(chunk.pages)] = chunk.pages
        sizes = [chunk.stop - chunk.start for chunk in chunks]
        places = [(chunk.pages, place) for chunk in chunks for place in range(chunk.start, chunk.stop)]
        indices = [[_slot(*place) for place in places], [place + 1 for _, place in places]]
        slots, lengths = (torch.from_numpy(row) for row in np.array(indices, np.int32))

        if self._replay and not media and len(inputs) == len(chunks) and all(chunk.samples for chunk in chunks):
            return self._decode(inputs, turns, slots, lengths)

        starts = [0, *accumulate(sizes)]
        paging = Paging(slots, lengths, torch.tensor(starts, dtype=torch.int32), self._page_table[: len(chunks)])
        extents = [Extent(*pair, chunk.stop) for pair, chunk in zip(pairwise(starts), chunks, strict=True)]
        batch = Batch(turns, paging, extents)

        def after(layer: int) -> None:
            for rows in media:
                if layer + 1 == self.decoder.config.tap:
                    self._taps[slots[rows.tokens]] = inputs[rows.tokens]
                if layer < rows.deep.shape[1]:
                    inputs[rows.tokens] += rows.deep[:, layer]

        self.decoder.forward(inputs, batch, self._caches, after)
        last = [stop - 1 for chunk, stop in zip(chunks, starts[1:], strict=True) if chunk.samples]
        logits = self._logits[: len(last)]
        return inputs, self.decoder.logits(inputs[last], logits) if last else logits

    def tapped(self, pages: Sequence[int], positions: Sequence[int]) -> Tensor:
        return self._taps[[_slot(pages, position) for position in positions]]

    def _decode(self, inputs: Tensor, turns: Tensor, slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if (count := len(inputs)) not in self._captured:
            self._captured[count] = self._capture(count)
        captured = self._captured[count]
        for buffer, values in zip(captured.inputs, (inputs, turns, slots, lengths), strict=True):
            buffer.copy_(values)
        captured.replay()
        return captured.inputs[0], captured.logits

    def _capture(self, count: int) -> _Captured:
        hidden, turns, logits = self._hidden[:count], self._turns[:count], self._logits[:count]
        paging = Paging(
            self._slots[:count], self._lengths[:count], self._query_starts[: count + 1], self._page_table[:count]
        )

        def step() -> None:
            self.decoder.forward(hidden, Batch(turns, paging), self._caches)
            self.decoder.logits(hidden, logits)

        return _Captured((hidden, turns, paging.slots, paging.lengths), self.decoder.ops.capture(step), logits)


def _slot(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
