"""Turns a `ModelInput` into the `ForwardBatch` that the layers read."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Ops, Paging
from moonlet.kernels.transfer import upload
from moonlet.layers.batch import Extent, ForwardBatch
from moonlet.layers.decoder import LayerStack
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.page_table import PageTable


class RowBuffers:
    """The memory that the layers write to besides the hidden states, for up to `num_rows`."""

    def __init__(self, model: LayerStack, num_rows: int, captured_layers: Sequence[int] = ()) -> None:
        ops = model.ops
        shape = num_rows, model.row_width
        self.captured_layers = captured_layers
        # In a pipeline, the layers of other ranks leave their zeros.
        self.aux_hidden_states = torch.zeros((num_rows, len(captured_layers), model.row_width), device=ops.device)
        self.partial_sums = None
        if model.rank.peers:
            fused_room = model.rank.peers.room(shape)
            self.partial_sums = (ops.empty(shape) if fused_room is None else fused_room).zero_()


def build_batch(
    model: LayerStack, paging: Paging, positions: Tensor, buffers: RowBuffers, **eager_fields: Any
) -> ForwardBatch:
    """Every `ForwardBatch` is made here. It uses only ops and views, so it may be part of a captured step."""
    num_rows = len(positions)
    return ForwardBatch(
        cos_sin=model.cos_sin(positions),
        paging=paging,
        partial_sums=None if buffers.partial_sums is None else buffers.partial_sums[:num_rows],
        captured_layers=buffers.captured_layers,
        aux_hidden_states=buffers.aux_hidden_states[:num_rows],
        **eager_fields,
    )


def eager_batch(model: LayerStack, step: ModelInput, inputs: DeviceInputs, page_table: PageTable) -> ForwardBatch:
    """Returns a batch in new tensors, for a step of any shape."""
    device = model.ops.device
    num_chunks = len(step.stops)
    page_table.update(step, num_chunks)
    lengths = _upload_int32(step.lengths, device)
    positions = upload(step.positions, device)
    if inputs.rewind is None:
        slots = _upload_int32(page_table.slots(step), device)
    else:
        lengths = lengths - inputs.rewind
        positions = positions - inputs.rewind[:, None]
        slots = page_table.device_slots(step, lengths)
    query_starts = step.query_starts
    extents = _extents(query_starts, step.stops)
    paging = Paging(
        slots, lengths, _upload_int32(query_starts, device), page_table.of_step[:num_chunks], _num_decoding(extents)
    )
    return build_batch(
        model,
        paging,
        positions,
        RowBuffers(model, step.num_rows, step.captured_layers),
        extents=extents,
        output_rows=upload(sorted(step.output_rows), device),
        media_rows=None if inputs.media is None else upload(step.media_rows, device),
        deepstack=None if inputs.media is None else inputs.media[:, 1:],
    )


def fixed_batch(model: LayerStack, pages: Sequence[Sequence[int]], spans: Sequence[range]) -> ForwardBatch:
    """Returns a batch of sequences that no scheduler knows. Each has its own `pages` and computes a span of them."""
    device = model.ops.device
    indices = [index for span in spans for index in span]
    slots = [
        own[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
        for own, span in zip(pages, spans, strict=True)
        for index in span
    ]
    query_starts = [0, *accumulate(map(len, spans))]
    extents = _extents(query_starts, [span.stop for span in spans])
    paging = Paging(
        _upload_int32(slots, device),
        _upload_int32([index + 1 for index in indices], device),
        _upload_int32(query_starts, device),
        _upload_int32(pages, device),
        _num_decoding(extents),
    )
    positions = np.array(indices, np.float32)[:, None].repeat(model.rotary.axis_count, 1)
    return build_batch(model, paging, upload(positions, device), RowBuffers(model, len(indices)), extents=extents)


class ReplayInputs:
    """The fixed buffers of decode steps. A captured step reads these, and nothing else that changes between steps."""

    def __init__(
        self, model: LayerStack, max_rows: int, page_table: PageTable, spare_page: int, row_per_token: bool
    ) -> None:
        """A CUDA graph is made for one token to a sequence, so it needs `row_per_token`: a draft's tokens then pass as
        sequences on the same pages. A CPU reads where each sequence starts, and so reads a cache once for all its rows.
        """
        self._model = model
        self._page_table = page_table
        self._padding = [[0], [spare_page * PAGE_SIZE], [1]]
        self._row_per_token = row_per_token
        self._indices = _HostFilledBuffer((3, max_rows), np.int32, model.ops)  # It holds tokens, slots and lengths.
        self._positions = _HostFilledBuffer((max_rows, model.rotary.axis_count), np.float32, model.ops)
        self._query_starts = _upload_int32(range(max_rows + 1), model.ops.device)
        self._starts_are_ragged = False

    def fill(self, step: ModelInput, inputs: DeviceInputs, size: int) -> None:
        """Writes the step into the buffers, padded to `size` rows."""
        count = step.num_rows
        self._page_table.update(step, size, self._row_per_token)
        if not self._row_per_token:
            self._fill_query_starts(step)
        indices = self._indices.array
        indices[:, :count] = step.tokens or [0] * count, self._page_table.slots(step), step.lengths
        if count < size:
            indices[:, count:size] = self._padding
        self._positions.array[:count] = step.positions
        self._indices.upload()
        self._positions.upload()

        if inputs.tokens is not None:
            self._indices.tensor[0, :count] = inputs.tokens
        if inputs.rewind is not None:
            _, slots, lengths = self._indices.tensor[:, :count]
            lengths.sub_(inputs.rewind)
            slots.copy_(self._page_table.device_slots(step, lengths))
            self._positions.tensor[:count].sub_(inputs.rewind[:, None])

    def views(self, size: int) -> tuple[Tensor, Paging, Tensor]:
        """Returns the tokens, the paging and the positions of a step with `size` rows."""
        tokens, slots, lengths = self._indices.tensor[:, :size]
        num_decoding = size if self._row_per_token else 0
        paging = Paging(slots, lengths, self._query_starts[: size + 1], self._page_table.of_step[:size], num_decoding)
        return tokens, paging, self._positions.tensor[:size]

    def _fill_query_starts(self, step: ModelInput) -> None:
        """The starts are one apart in a step without drafts, so most steps leave them as they are."""
        is_ragged = step.num_rows > len(step.stops)
        if not is_ragged and not self._starts_are_ragged:
            return
        length = len(self._query_starts)
        starts = step.query_starts if is_ragged else list(range(length))
        starts += [step.num_rows] * (length - len(starts))
        self._query_starts.copy_(upload(starts, self._model.ops.device))
        self._starts_are_ragged = is_ragged


class _HostFilledBuffer:
    """A fixed buffer on the device, which the host fills through an array. On a CPU the two are the same memory."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, ops: Ops) -> None:
        self.array = np.zeros(shape, dtype)
        self.tensor = upload(self.array, ops.device)
        self._is_separate = ops.platform.is_gpu

    def upload(self) -> None:
        if self._is_separate:
            self.tensor.copy_(upload(self.array.copy(), self.tensor.device))


def _extents(query_starts: Sequence[int], lengths: Sequence[int]) -> list[Extent]:
    return [Extent(start, stop, keys) for (start, stop), keys in zip(pairwise(query_starts), lengths, strict=True)]


def _num_decoding(extents: Sequence[Extent]) -> int:
    """Counts the sequences at the start of the batch that have one row each."""
    return len(list(takewhile(lambda extent: extent.stop - extent.start == 1, extents)))


def _upload_int32(values: Any, device: torch.device) -> Tensor:
    return upload(np.array(values, np.int32), device)
