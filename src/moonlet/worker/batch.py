"""Turns a `ModelInput` into the `ForwardBatch` that the layers read.

Eager and replayed steps take the same path. To give the layers one more integer for each row or sequence, add a field
to `Indices`, give its values and its padding in `BatchInputs`, and hand it on in `build_batch`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import upload
from moonlet.layers.batch import Extent, ForwardBatch
from moonlet.layers.decoder import LayerStack
from moonlet.worker.host_filled import HostFilledBuffer
from moonlet.worker.layer_caches import LayerCaches
from moonlet.worker.model_input import DeviceInputs, ModelInput


class BatchShape(NamedTuple):
    """All that the host tells the kernels about a step. Steps of one shape can replay the same graph.

    A step with fewer rows is padded. If every row is `decoding`, each one is a sequence of its own, padding and draft
    tokens included. Otherwise the padding is one more sequence, and any sequences after it are empty.
    """

    rows: int
    sequences: int
    decoding: int = 0  # This many sequences at the start are known to have one row each.

    @property
    def row_per_sequence(self) -> bool:
        return self.decoding == self.rows


class Indices(NamedTuple):
    """A step's int32 inputs. They go to the device together, as the rows of one array that is wide enough for all."""

    # These have a value for each row.
    tokens: Any
    slots: Any
    lengths: Any
    # These have a value for each sequence.
    query_starts: Any  # It ends with the number of rows.


class RowBuffers:
    """The memory that the layers write to besides the hidden states, for up to `num_rows`."""

    def __init__(self, model: LayerStack, num_rows: int, captured_layers: Sequence[int] = ()) -> None:
        ops = model.ops
        shape = num_rows, model.branch_width
        self.captured_layers = captured_layers
        # In a pipeline, the layers of other ranks leave their zeros.
        self.aux_hidden_states = torch.zeros((num_rows, len(captured_layers), model.row_width), device=ops.device)
        self.partial_sums = None
        if model.rank.peers:
            fused_room = model.rank.peers.room(shape)
            self.partial_sums = (ops.empty(shape) if fused_room is None else fused_room).zero_()


class BatchInputs:
    """The buffers of steps with up to `max_rows`. A captured step reads nothing else that changes between steps."""

    def __init__(self, model: LayerStack, max_rows: int, caches: LayerCaches) -> None:
        self._model = model
        self._caches = caches
        self._page_table = caches.page_table
        self._spare_page = caches.spare_page
        # Triton compiles a kernel anew for another alignment, so each field starts at a multiple of 16 bytes.
        width = (max_rows // 4 + 1) * 4
        self._indices = HostFilledBuffer((len(Indices._fields), width), np.int32, model.ops)
        self._positions = HostFilledBuffer((max_rows, model.rotary.axis_count), np.float32, model.ops)
        self.indices = Indices(*self._indices.tensor)
        self._bounds = 1, 1
        self._slots_by_table = None
        if self._page_table.num_tables > 1:
            self._slots_by_table = model.ops.empty((self._page_table.num_tables, width), torch.int32)

    def fill(self, step: ModelInput, inputs: DeviceInputs, shape: BatchShape) -> None:
        """Writes the step into the buffers, padded to the shape."""
        count = step.num_rows
        self._page_table.update(step, shape.sequences, shape.row_per_sequence)
        self._bounds = _bounds(step, shape)
        fields = zip(self._indices.array, self._values(step, shape), self._padding(shape), strict=True)
        for field, values, padding in fields:
            field[: len(values)] = values
            field[len(values) : shape.rows + 1] = padding
        self._positions.array[:count] = step.positions
        self._indices.upload()
        self._positions.upload()

        if inputs.tokens is not None:
            self.indices.tokens[:count] = inputs.tokens
        if inputs.rewind is not None:
            lengths = self.indices.lengths[:count].sub_(inputs.rewind)
            self.indices.slots[:count] = self._page_table.device_slots(step, lengths)[0]
            self._positions.tensor[:count].sub_(inputs.rewind[:, None])
        if self._slots_by_table is not None:
            lengths = self.indices.lengths[: shape.rows]
            self._slots_by_table[:, : shape.rows] = self._page_table.device_slots(step, lengths)
        if self._caches.slots:
            self._caches.slots.fill(step, shape.rows, shape.row_per_sequence)

    def batch(self, shape: BatchShape, buffers: RowBuffers, **fields: Any) -> ForwardBatch:
        positions = self._positions.tensor[: shape.rows]
        page_table = self._page_table.of_step
        if self._caches.slots:
            fields["states"], fields["tentative_rows"] = self._caches.slots.batch(*shape)
        batch = build_batch(
            self._model, shape, self.indices, page_table, positions, buffers, lambda: self._bounds, **fields
        )
        if self._slots_by_table is None:
            return batch
        pagings = [
            replace(batch.paging, slots=slots[: shape.rows], page_table=table[: shape.sequences])
            for slots, table in zip(self._slots_by_table.unbind(), self._page_table.all_of_step.unbind(), strict=True)
        ]
        return replace(batch, layer_pagings=[pagings[table] for table in self._caches.table_of_layer])

    def _values(self, step: ModelInput, shape: BatchShape) -> Indices:
        return Indices(
            tokens=step.tokens,
            slots=self._page_table.slots(step),
            lengths=step.lengths,
            query_starts=np.arange(shape.rows) if shape.row_per_sequence else step.query_starts,
        )

    def _padding(self, shape: BatchShape) -> Indices:
        """The rows that pad a step write to the spare page, and see one key there."""
        return Indices(tokens=0, slots=self._spare_page * PAGE_SIZE, lengths=1, query_starts=shape.rows)


def build_batch(
    model: LayerStack,
    shape: BatchShape,
    indices: Indices,
    page_table: Tensor,
    positions: Tensor,
    buffers: RowBuffers,
    bounds: Callable[[], tuple[int, int]] | None = None,
    **fields: Any,
) -> ForwardBatch:
    """Every `ForwardBatch` is made here. It uses only ops and views, so it may be part of a captured step."""
    rows, sequences, decoding = shape
    paging = Paging(
        slots=indices.slots[:rows],
        lengths=indices.lengths[:rows],
        query_starts=indices.query_starts[: sequences + 1],
        page_table=page_table[:sequences],
        decoding=decoding,
        bounds=bounds,
    )
    return ForwardBatch(
        tokens=indices.tokens[:rows],
        positions=positions,
        cos_sin=model.cos_sin(positions),
        paging=paging,
        partial_sums=None if buffers.partial_sums is None else buffers.partial_sums[:rows],
        captured_layers=buffers.captured_layers,
        aux_hidden_states=buffers.aux_hidden_states[:rows],
        **fields,
    )


def empty_step(model: LayerStack) -> ModelInput:
    """Returns a step without rows, which becomes all padding."""
    return ModelInput((), (), (), (), (), np.zeros((0, model.rotary.axis_count), np.float32))


def eager_batch(
    model: LayerStack, step: ModelInput, inputs: DeviceInputs, caches: LayerCaches
) -> tuple[Tensor, ForwardBatch]:
    """Returns the tokens and the batch in new tensors, for a step of any shape."""
    device = model.ops.device
    extents = _extents(step.query_starts, step.stops)
    shape = _exact_shape(extents)
    own_inputs = BatchInputs(model, shape.rows, caches)
    own_inputs.fill(step, inputs, shape)
    batch = own_inputs.batch(
        shape,
        RowBuffers(model, shape.rows, step.captured_layers),
        extents=extents,
        output_rows=upload(sorted(step.output_rows), device),
        media_rows=None if inputs.media is None else upload(step.media_rows, device),
        deepstack=None if inputs.media is None else inputs.media[:, 1:],
    )
    if batch.tentative_rows is not None:  # No graph fixes their number here.
        batch = replace(batch, tentative_rows=batch.tentative_rows[: sum(step.num_tentative)])
    return own_inputs.indices.tokens[: shape.rows], batch


def fixed_batch(model: LayerStack, pages: Sequence[Sequence[int]], spans: Sequence[range]) -> ForwardBatch:
    """Returns a batch of sequences that no scheduler knows. Each has its own `pages` and computes a span of them."""
    device = model.ops.device
    places = [place for span in spans for place in span]
    slots = [
        own[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE
        for own, span in zip(pages, spans, strict=True)
        for place in span
    ]
    query_starts = [0, *accumulate(map(len, spans))]
    extents = _extents(query_starts, [span.stop for span in spans])
    indices = Indices(
        tokens=_upload_int32([0] * len(places), device),
        slots=_upload_int32(slots, device),
        lengths=_upload_int32([place + 1 for place in places], device),
        query_starts=_upload_int32(query_starts, device),
    )
    positions = upload(np.array(places, np.float32)[:, None].repeat(model.rotary.axis_count, 1), device)
    page_table = _upload_int32(pages, device)
    buffers = RowBuffers(model, len(places))
    shape = _exact_shape(extents)
    zeros = _upload_int32([0] * len(spans), device)  # Recurrent layers read the first slot, and keep nothing.
    states = StateBatch(indices.query_starts, slots=zeros, num_kept=zeros, decoding=shape.decoding)
    fields: dict[str, Any] = {"extents": extents, "states": states, "tentative_rows": zeros[:1]}
    return build_batch(model, shape, indices, page_table, positions, buffers, **fields)


def _bounds(step: ModelInput, shape: BatchShape) -> tuple[int, int]:
    """Returns how many sequences may have rows, the padding included, and the length of the longest."""
    longest = max(step.stops, default=1)
    if shape.row_per_sequence:
        return shape.rows, longest
    # The floor has graphs for each bound. The empty step counts as one sequence, so that its graphs serve real steps.
    return min(shape.sequences, max(len(step.stops), 1) + 1), longest


def _extents(query_starts: Sequence[int], lengths: Sequence[int]) -> list[Extent]:
    return [Extent(start, stop, keys) for (start, stop), keys in zip(pairwise(query_starts), lengths, strict=True)]


def _exact_shape(extents: Sequence[Extent]) -> BatchShape:
    decoding = takewhile(lambda extent: extent.stop - extent.start == 1, extents)
    return BatchShape(extents[-1].stop, len(extents), len(list(decoding)))


def _upload_int32(values: Any, device: torch.device) -> Tensor:
    return upload(np.array(values, np.int32), device)
