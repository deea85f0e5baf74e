"""Runs a rank's share of a decoder on a step: the batch tensors, the cache, and replay of decode steps."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.transfer import upload
from moonlet.layers.attention import Batch, Extent
from moonlet.layers.decoder import Decoder
from moonlet.runner.page_table import PageTable
from moonlet.runner.rehearsal import rehearse_decoder
from moonlet.runner.step import Step


class Capacity(NamedTuple):
    pages: int
    sequences: int
    length: int


class Computed(NamedTuple):
    """Valid until the next step."""

    hidden: Tensor  # after this rank's last layer; after the model's last, only of the sampled and scored rows
    logits: Tensor  # of the sampled rows, if this rank has all layers


class _InputBuffer:
    """A fixed buffer on the device, which the host fills through an array. On a CPU the two are one."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: torch.device) -> None:
        self.array = np.zeros(shape, dtype)
        self.tensor = upload(self.array, device)
        self._apart = device.type != "cpu"

    def send(self) -> None:
        if self._apart:
            self.tensor.copy_(upload(self.array.copy(), self.tensor.device))


class Forward:
    def __init__(self, decoder: Decoder, capacity: Capacity, replay: bool, from_tokens: bool = False) -> None:
        """Steps bring their tokens if `from_tokens`, and otherwise their rows."""
        self.decoder, self._replay, self._from_tokens = decoder, replay, from_tokens
        ops, config, most = decoder.ops, decoder.config, capacity.sequences
        self._spare_page = capacity.pages  # where rows of padding write and read
        self._caches = [ops.new_cache(shape, capacity.pages + 1) for shape in decoder.cache_shapes]

        # A captured step reads and writes these, and nothing else that changes between steps.
        self._indices = _InputBuffer((3, most), np.int32, ops.device)  # tokens, slots and lengths
        self._positions = _InputBuffer((most, config.rotary.axis_count), np.float32, ops.device)
        self.page_table = PageTable(most, -(-capacity.length // PAGE_SIZE), self._spare_page, ops.device)
        self._starts = upload(np.arange(most + 1, dtype=np.int32), ops.device)
        self._hidden = ops.empty((most, config.hidden), torch.float32).zero_()
        self._partial = decoder.partial_sums(most)
        self._logits = ops.empty((most, config.vocabulary), torch.float32) if decoder.rank.pp_size == 1 else None

        rehearse_decoder(decoder, self._caches, from_tokens)
        self._sizes = ops.batch_sizes(most) if replay else ()
        self._captured: dict[int, tuple[Callable[[], object], Computed]] = {}
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            self._send(Step((), (), (), (), (), self._positions.array[:0]), size)
            self._capture(size)

    def __call__(
        self,
        step: Step,
        rows: Tensor | None = None,
        media: Tensor | None = None,
        complete: Callable[[Tensor], None] | None = None,
    ) -> Computed:
        """`media` is `[media rows, 1 + deepstack, hidden]`: embeddings, then deepstack features.
        The auxiliary states replace the embeddings there. `complete` fills in tokens that were still on the device.
        """
        count = len(step.stops)
        decoding = len(step.positions) == count and not step.media and all(step.samples)
        if not (self._replay and decoding):
            return self._run(step, rows, media, complete)

        size = next((size for size in self._sizes if size >= count), count)
        self._send(step, size)
        replay, computed = self._captured.get(size) or self._capture(size)
        if rows is not None:
            self._hidden[:count] = rows
            self._hidden[count:size] = 0
        if complete:
            complete(self._indices.tensor[0, :count])
        replay()
        if size == count:
            return computed
        return Computed(computed.hidden[:count], computed.logits[:count])

    def _run(
        self, step: Step, rows: Tensor | None, media: Tensor | None, complete: Callable[[Tensor], None] | None
    ) -> Computed:
        decoder, starts, count = self.decoder, step.query_starts, len(step.stops)
        send = partial(upload, device=decoder.ops.device)
        places = None if media is None else send(step.media)
        if rows is None:
            tokens = send(np.array(step.tokens, np.int32))
            if complete:
                complete(tokens)
            rows = decoder.embed(tokens)
            if media is not None:
                rows[places] = media[:, 0]
        hidden = rows

        def after(layer: int) -> None:
            if media is not None and layer + 1 == decoder.config.aux_layer:
                media[:, 0] = hidden[places]
            if media is not None and layer + 1 < media.shape[1]:
                hidden[places] += media[:, layer + 1]

        self.page_table.update(step, count)
        extents = [Extent(*pair, stop) for pair, stop in zip(pairwise(starts), step.stops, strict=True)]
        decoding = len(list(takewhile(lambda extent: extent.stop - extent.start == 1, extents)))
        lists = self.page_table.slots(step), step.lengths, starts
        slots, lengths, query_starts = (send(np.array(each, np.int32)) for each in lists)
        paging = Paging(slots, lengths, query_starts, self.page_table.of_step[:count], decoding)
        cos_sin = decoder.cos_sin(send(step.positions))
        batch = Batch(cos_sin, paging, decoder.partial_sums(len(hidden)), extents)
        wanted = send(np.array(sorted({*step.sampled, *step.scored}), np.int64))
        decoder.forward(hidden, batch, self._caches, None if media is None else after, wanted)
        if self._logits is None or not (sampled := step.sampled):
            return Computed(hidden, hidden[:0])
        return Computed(hidden, decoder.logits(hidden[send(sampled)], self._logits[: len(sampled)]))

    def _send(self, step: Step, size: int) -> None:
        count, indices = len(step.positions), self._indices.array
        self.page_table.update(step, size)
        indices[:, :count] = step.tokens or [0] * count, self.page_table.slots(step), step.lengths
        self._positions.array[:count] = step.positions
        if count < size:
            indices[:, count:size] = [[0], [self._spare_page * PAGE_SIZE], [1]]
        self._indices.send()
        self._positions.send()

    def _capture(self, size: int) -> tuple[Callable[[], object], Computed]:
        decoder, hidden, positions = self.decoder, self._hidden[:size], self._positions.tensor[:size]
        tokens, slots, lengths = self._indices.tensor[:, :size]
        paging = Paging(slots, lengths, self._starts[: size + 1], self.page_table.of_step[:size], size)
        sums, logits = (None if buffer is None else buffer[:size] for buffer in (self._partial, self._logits))

        def step() -> None:
            if self._from_tokens:
                decoder.embed(tokens, hidden)
            decoder.forward(hidden, Batch(decoder.cos_sin(positions), paging, sums), self._caches)
            if logits is not None:
                decoder.logits(hidden, logits)

        self._captured[size] = decoder.ops.capture(step), Computed(hidden, hidden[:0] if logits is None else logits)
        return self._captured[size]
