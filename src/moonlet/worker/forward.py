"""Runs a rank's share of a decoder on a step: the batch tensors, the cache, and replay of decode steps."""

from collections.abc import Callable, Sequence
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
from moonlet.worker.page_table import PageTable
from moonlet.worker.rehearsal import rehearse_decoder
from moonlet.worker.step import Step


class Capacity(NamedTuple):
    pages: int
    sequences: int
    length: int
    drafted_rows: int = 0  # the most in a step with drafts

    @property
    def rows(self) -> int:
        """The most in a replayed step."""
        return max(self.sequences, self.drafted_rows)


class Computed(NamedTuple):
    """Valid until the next step."""

    hidden: Tensor  # after this rank's last layer; after the model's last, only of the sampled and scored rows
    logits: Tensor  # of the sampled rows, if this rank has all layers
    taps: Tensor  # [rows, taps, hidden], with zeros for other ranks' layers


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
    def __init__(
        self, decoder: Decoder, capacity: Capacity, replay: bool, from_tokens: bool = False, taps: Sequence[int] = ()
    ) -> None:
        """Steps bring their tokens if `from_tokens`, and otherwise their embeddings.

        What enters the layers in `taps` is kept for a draft.
        """
        self.decoder, self._replay, self._from_tokens = decoder, replay, from_tokens
        self._tapped_layers = taps
        ops, config, most = decoder.ops, decoder.config, capacity.rows
        self._spare_page = capacity.pages  # where rows of padding write and read
        self._caches = [ops.new_cache(shape, capacity.pages + 1) for shape in decoder.cache_shapes]

        # A captured step reads and writes these, and nothing else that changes between steps.
        self._indices = _InputBuffer((3, most), np.int32, ops.device)  # tokens, slots and lengths
        self._positions = _InputBuffer((most, config.rotary.axis_count), np.float32, ops.device)
        self.page_table = PageTable(most, -(-capacity.length // PAGE_SIZE), self._spare_page, ops.device)
        self._starts = upload(np.arange(most + 1, dtype=np.int32), ops.device)
        self._ragged = False  # whether those are not one apart
        self._taps = self._new_taps(most)
        self._hidden = ops.empty((most, config.hidden), torch.float32).zero_()
        self._partial = decoder.partial_sums(most)
        self._logits = ops.empty((most, config.vocabulary), torch.float32) if decoder.rank.pp_size == 1 else None

        rehearse_decoder(decoder, self._caches, from_tokens)
        self._sizes = ops.batch_sizes(most) if replay else ()
        self._captured: dict[int, tuple[Callable[[], object], Computed]] = {}
        self._empty = Step((), (), (), (), (), self._positions.array[:0])
        self._least: int | None = 0  # rows to which a replayed step is padded; None if it may not be replayed
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            self._send(self._empty, size)
            self._capture(size)

    def replays(self, step: Step) -> bool:
        return self._replay and len(step.positions) == sum(step.samples) and not step.media

    def align(self, rows: Sequence[int], replayable: bool) -> None:
        """With the next steps of the engines that share the MLPs. If this one has no rows, it does its part now.

        A graph fixes what is exchanged, so either all replay the same one or none does. A recording fixes nothing.
        """
        rank, graphed = self.decoder.rank, replayable and bool(self._sizes)
        assert rank.engines
        rank.engines.rows, self._least = (None, max(rows)) if graphed else (rows, None if self._sizes else 0)
        if not rows[rank.dp_rank]:
            if graphed:
                self(self._empty)
            for block in () if graphed else self.decoder.blocks:
                block.mlp(self.decoder.ops.empty(self._hidden[:0].shape), self._hidden[:0])

    @property
    def page_views(self) -> list[Tensor]:
        return [view for cache in self._caches for view in cache.page_views]

    def __call__(
        self,
        step: Step,
        embeds: Tensor | None = None,
        media: Tensor | None = None,
        complete: Callable[[Tensor], None] | None = None,
    ) -> Computed:
        """`media` is `[media rows, 1 + deepstack, hidden]`: embeddings, then deepstack features.
        The auxiliary states replace the embeddings there. `complete` fills in tokens that were still on the device.
        """
        count = len(step.positions)
        if self._least is None or not self.replays(step):
            return self._run(step, embeds, media, complete)

        size = next((size for size in self._sizes if size >= max(count, self._least)), count)
        self._send(step, size)
        replay, computed = self._captured.get(size) or self._capture(size)
        if embeds is not None:
            self._hidden[:count] = embeds
            self._hidden[count:size] = 0
        if complete:
            complete(self._indices.tensor[0, :count])
        replay()
        if size == count:
            return computed
        return Computed(*(each[:count] for each in computed))

    def _run(
        self, step: Step, hidden: Tensor | None, media: Tensor | None, complete: Callable[[Tensor], None] | None
    ) -> Computed:
        decoder, starts, count = self.decoder, step.query_starts, len(step.stops)
        send = partial(upload, device=decoder.ops.device)
        places = None if media is None else send(step.media)
        if hidden is None:
            tokens = send(np.array(step.tokens, np.int32))
            if complete:
                complete(tokens)
            hidden = decoder.embed(tokens)
            if media is not None:
                hidden[places] = media[:, 0]
        taps = self._new_taps(len(hidden))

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
        self._layers(hidden, batch, taps, None if media is None else after, wanted)
        if self._logits is None or not (sampled := step.sampled):
            return Computed(hidden, hidden[:0], taps)
        return Computed(hidden, decoder.logits(hidden[send(sampled)], self._logits[: len(sampled)]), taps)

    def _layers(
        self,
        hidden: Tensor,
        batch: Batch,
        taps: Tensor,
        after: Callable[[int], None] | None = None,
        wanted: Tensor | None = None,
    ) -> None:
        decoder, tapped = self.decoder, self._tapped_layers

        def tap(layer: int) -> None:
            if after and layer >= 0:
                after(layer)
            for index in (index for index, entered in enumerate(tapped) if entered == layer + 1):
                decoder.ops.host(partial(torch.Tensor.copy_, taps[:, index], hidden))

        if decoder.rank.pp_rank == 0:
            tap(-1)
        wanted = None if decoder.config.layers in tapped else wanted
        decoder.forward(hidden, batch, self._caches, tap if tapped else after, wanted)

    def _new_taps(self, rows: int) -> Tensor:
        shape = rows, len(self._tapped_layers), self.decoder.config.hidden
        return torch.zeros(shape, device=self.decoder.ops.device)

    def _send(self, step: Step, size: int) -> None:
        count, indices = len(step.positions), self._indices.array
        # A graph is made for one token to a sequence, so there a draft's tokens pass as sequences on the same pages.
        # A recording reads where each sequence starts, and so reads a cache once for all its tokens.
        self.page_table.update(step, size, by_token=bool(self._sizes))
        if not self._sizes and (self._ragged or count > len(step.stops)):
            starts, self._ragged = step.query_starts, count > len(step.stops)
            starts = (
                starts + [count] * (len(self._starts) - len(starts)) if self._ragged else [*range(len(self._starts))]
            )
            self._starts.copy_(upload(starts, self._starts.device))
        indices[:, :count] = step.tokens or [0] * count, self.page_table.slots(step), step.lengths
        self._positions.array[:count] = step.positions
        if count < size:
            indices[:, count:size] = [[0], [self._spare_page * PAGE_SIZE], [1]]
        self._indices.send()
        self._positions.send()

    def _capture(self, size: int) -> tuple[Callable[[], object], Computed]:
        decoder, hidden, positions = self.decoder, self._hidden[:size], self._positions.tensor[:size]
        (tokens, slots, lengths), taps = self._indices.tensor[:, :size], self._taps[:size]
        paging = Paging(
            slots, lengths, self._starts[: size + 1], self.page_table.of_step[:size], size * bool(self._sizes)
        )
        sums, logits = (None if buffer is None else buffer[:size] for buffer in (self._partial, self._logits))

        def step() -> None:
            if self._from_tokens:
                decoder.embed(tokens, hidden)
            self._layers(hidden, Batch(decoder.cos_sin(positions), paging, sums), taps)
            if logits is not None:
                decoder.logits(hidden, logits)

        computed = Computed(hidden, hidden[:0] if logits is None else logits, taps)
        self._captured[size] = decoder.ops.capture(step), computed
        return self._captured[size]
