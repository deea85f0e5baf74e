"""The states of the running sequences in all recurrent layers of a rank. A sequence's slot is its row's number.

`scheduler/states.py` says which rows are tentative, and when they are replayed.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moonlet.cache.layout import PROMPT_TAIL, CacheLayout
from moonlet.cache.spec import StateSpec
from moonlet.kernels.interface import Ops
from moonlet.kernels.state_batch import StateBatch
from moonlet.kernels.transfer import upload
from moonlet.layers.recurrent_cache import RecurrentCache
from moonlet.scheduler.states import MAX_TAILS
from moonlet.worker.cache import StateCache
from moonlet.worker.host_filled import HostFilledBuffer
from moonlet.worker.model_input import ModelInput

_NO_ROW = -1  # Gathering it gives zeros.


class _StackedStates(NamedTuple):
    """The tensors of the layers that have one spec, so that one operation reaches them all."""

    states: list[Tensor]  # [layers, slots, *shape]
    step_inputs: Tensor  # [layers, rows, input width]: those of the last step's tentative rows
    slot_inputs: Tensor  # [layers, slots * max tentative, input width]: those that wait to be replayed


class StateSlots:
    def __init__(
        self,
        ops: Ops,
        specs: Sequence[StateSpec],
        cache: StateCache,
        layout: CacheLayout,
        num_slots: int,
        decode_rows: int,
        replay: bool,
    ) -> None:
        """With `replay`, the work of replaying rows is captured, as decode steps are."""
        self._ops = ops
        self._cache = cache
        self._layout = layout
        self._spare_slot = num_slots
        self._max_rows = decode_rows + MAX_TAILS * PROMPT_TAIL + layout.max_tentative
        self._captures = replay

        self._stacks = {spec: self._new_stack(spec, count) for spec, count in Counter(specs).items()}
        self.caches = []
        self._slot_inputs = []
        for layer, spec in enumerate(specs):
            stack = self._stacks[spec]
            index = specs[:layer].count(spec)
            states = tuple(tensor[index] for tensor in stack.states)
            self.caches.append(RecurrentCache(ops, spec, states, stack.step_inputs[index]))
            self._slot_inputs.append(stack.slot_inputs[index])

        # A snapshot passes through here, as one run of bytes.
        snapshot_bytes = cache.reserve_snapshots(sum(spec.state_bytes for spec in specs), layout.state_pages)
        self._staging = ops.empty((snapshot_bytes // 4,), torch.float32).zero_()
        self.load(self._spare_slot, ())
        self.load(0, ())  # The warm-up reads it.

        # These hold query starts, slots, kept rows, and rows to gather. Each starts at a multiple of 16 bytes.
        shape = 4, (self._max_rows // 4 + 1) * 4
        self._step = HostFilledBuffer(shape, np.int32, ops)
        self._replayed = HostFilledBuffer(shape, np.int32, ops)
        self._replays: dict[int, Callable[[], object]] = {}
        self._replay_sizes = _every_fourth(ops.batch_sizes(self._max_rows)) if replay else []
        for size in reversed(self._replay_sizes):
            self._replay_of(size)

    def load(self, slot: int, pages: Sequence[int]) -> None:
        """Fills the slot from a snapshot, or with zeros if there are no pages."""
        if not pages:
            for tensor in self._tensors_of(slot):
                tensor.zero_()
            return
        self._cache.read_snapshot(pages, self._staging)
        for tensor, staged in self._with_staging(slot):
            tensor.copy_(staged)

    def save(self, slot: int, num_replayed: int, pages: Sequence[int]) -> None:
        if num_replayed:
            self._replay([slot], [num_replayed], None)
        for tensor, staged in self._with_staging(slot):
            staged.copy_(tensor)
        self._cache.write_snapshot(pages, self._staging)

    def before_step(self, step: ModelInput, rewind: Tensor | None) -> None:
        """Replays the rows that were accepted. `rewind` has for each row how many the device knows to be rejected."""
        chunks: list[int] = []
        num_rows = 0
        for chunk, count in enumerate(step.num_replayed):
            if num_rows + count > self._max_rows:
                self._replay_chunks(step, chunks, rewind)
                chunks = []
                num_rows = 0
            if count:
                chunks.append(chunk)
                num_rows += count
        if chunks:
            self._replay_chunks(step, chunks, rewind)

    def after_step(self, step: ModelInput) -> None:
        """Moves the inputs of the tentative rows to their slots, since other steps may come before their replay."""
        if step.num_tentative:
            places = upload(self._input_places(step.table_rows, step.num_tentative), self._ops.device)
            for stack in self._stacks.values():
                stack.slot_inputs.index_copy_(1, places, stack.step_inputs[:, : len(places)])

    def fill(self, step: ModelInput, rows: int, row_per_sequence: bool) -> None:
        """Writes a step into the fixed buffers, padded as `BatchShape` says. A draft stays with its sequence."""
        starts = step.query_starts
        num_tentative = step.num_tentative or [0] * len(step.stops)
        num_kept = [stop - start - count for (start, stop), count in zip(pairwise(starts), num_tentative, strict=True)]
        tentative_rows = [
            row for end, count in zip(starts[1:], num_tentative, strict=True) for row in range(end - count, end)
        ]
        if row_per_sequence:
            starts += range(step.num_rows + 1, rows + 1)
        elif step.num_rows < rows:  # These rows are too many to be tentative, and only they use the spare slot.
            num_kept.append(rows - step.num_rows)
        self._write(self._step, starts, step.table_rows, num_kept, tentative_rows, rows)

    def batch(self, rows: int, sequences: int, decoding: int) -> tuple[StateBatch, Tensor]:
        """Returns the views that a step of this shape reads: its `StateBatch`, and its tentative rows."""
        starts, slots, num_kept, tentative_rows = self._step.tensor.unbind()
        decoding_length = 1 + self._layout.draft_tokens if decoding == rows else 1
        batch = StateBatch(starts[: sequences + 1], slots[:sequences], num_kept[:sequences], decoding, decoding_length)
        return batch, tentative_rows[: min(rows, self._max_rows)]

    def _replay_chunks(self, step: ModelInput, chunks: Sequence[int], rewind: Tensor | None) -> None:
        if rewind is not None:
            first_rows = step.query_starts
            rewind = rewind[upload([first_rows[chunk] for chunk in chunks], self._ops.device)]
        self._replay([step.table_rows[i] for i in chunks], [step.num_replayed[i] for i in chunks], rewind)

    def _replay(self, slots: Sequence[int], counts: Sequence[int], num_rejected: Tensor | None) -> None:
        places = self._input_places(slots, counts)
        size = next((size for size in self._replay_sizes if size >= len(places)), len(places))
        replay = self._replay_of(size)
        starts = [0, *accumulate(counts), *range(len(places) + 1, size + 1)]
        self._write(self._replayed, starts, slots, counts, places, size)
        if num_rejected is not None:
            self._replayed.tensor[2, : len(slots)].sub_(num_rejected)
        replay()

    def _replay_of(self, size: int) -> Callable[[], object]:
        if size not in self._replays:
            self._write(self._replayed, range(size + 1), (), (), (), size)  # A capture may run, so it keeps nothing.
            work = partial(self._advance_saved_rows, size)
            self._replays[size] = self._ops.capture(work) if self._captures else work
        return self._replays[size]

    def _advance_saved_rows(self, size: int) -> None:
        starts, slots, num_kept, places = self._replayed.tensor.unbind()
        batch = StateBatch(starts[: size + 1], slots[:size], num_kept[:size], size, self._layout.max_tentative)
        for cache, slot_inputs in zip(self.caches, self._slot_inputs, strict=True):
            inputs = self._ops.empty((size, cache.spec.input_width))
            self._ops.embed(slot_inputs, places[:size], 1.0, inputs)
            cache.spec.advance(inputs, cache.states, batch)

    def _write(
        self,
        buffer: HostFilledBuffer,
        starts: Sequence[int],
        slots: Sequence[int],
        num_kept: Sequence[int],
        gathered: Sequence[int],
        num_rows: int,
    ) -> None:
        paddings = num_rows, self._spare_slot, 0, _NO_ROW
        for field, values, padding in zip(buffer.array, (starts, slots, num_kept, gathered), paddings, strict=True):
            field[: len(values)] = values
            field[len(values) :] = padding
        buffer.upload()

    def _input_places(self, slots: Sequence[int], counts: Sequence[int]) -> list[int]:
        room = self._layout.max_tentative
        return [slot * room + row for slot, count in zip(slots, counts, strict=True) for row in range(count)]

    def _tensors_of(self, slot: int) -> list[Tensor]:
        return [tensor[:, slot] for stack in self._stacks.values() for tensor in stack.states]

    def _with_staging(self, slot: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each of the slot's tensors with its part of the staging buffer."""
        tensors = self._tensors_of(slot)
        sizes = [tensor.numel() for tensor in tensors]
        parts = self._staging[: sum(sizes)].split(sizes)
        return [(tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)]

    def _new_stack(self, spec: StateSpec, num_layers: int) -> _StackedStates:
        """On a CPU, a slot takes memory only once it has been used."""

        def empty(*shape: int) -> Tensor:
            return self._ops.empty((num_layers, *shape), torch.float32)

        return _StackedStates(
            [empty(self._spare_slot + 1, *shape) for shape in spec.shapes],
            empty(self._max_rows, spec.input_width),
            empty(self._spare_slot * self._layout.max_tentative, spec.input_width),
        )


def _every_fourth(sizes: Sequence[int]) -> list[int]:
    """A replay is a small part of a step, so it has fewer graphs and more padding. The largest size is kept."""
    return sorted(sizes[::-4])
