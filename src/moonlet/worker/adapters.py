"""One rank's share of the loaded adapters, and the slots in which steps find them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from moonlet.kernels.cpu.memory import Arena
from moonlet.kernels.low_rank import NO_ADAPTER, Segment
from moonlet.weights.lora.factors import FactorIndex, Factors
from moonlet.weights.lora.sites import AdapterSites
from moonlet.worker.model_input import ModelInput

_NO_ROWS = np.zeros(0, np.int32)


class AdapterSlots:
    """Every adapter is kept packed in the host's memory. Those in a slot are on the device too.

    The engine never runs more adapters at once than there are slots, so a step always finds room for its own.
    """

    def __init__(self, sites: AdapterSites | None) -> None:
        """Without `sites` no adapters are served, and steps run as they are."""
        self._sites = sites
        self._packed: dict[int, list[list[Segment]]] = {}  # for each site, by the adapter's id
        self._slots: dict[int, int] = {}  # by the adapter's id, with the one last used at the end

    def add(self, id: int, factors: Mapping[str, Factors]) -> None:
        """A free slot is filled now, so that a device which lacks the memory fails the loading and not a step."""
        assert self._sites
        index = FactorIndex(factors)
        arena = Arena()  # It is the adapter's own, so its memory goes back to the system with the adapter.
        self._packed[id] = [[_moved(each, arena) for each in site.pack(index)] for site in self._sites.sites]
        if len(self._slots) < self._sites.num_slots:
            self._use(id)

    def remove(self, id: int) -> None:
        self._packed.pop(id, None)
        slot = self._slots.pop(id, None)
        if self._sites and slot is not None:
            for site in self._sites.sites:
                site.table.set_slot(slot, ())

    def fit(self, sites: AdapterSites | None) -> bool:
        """Whether the adapters, as they are packed, also suit the sites of a network with other weights."""
        if not (self._packed and self._sites and sites):
            return True
        return [site.stack for site in sites.sites] == [site.stack for site in self._sites.sites]

    def move_to(self, sites: AdapterSites | None) -> None:
        self._sites = sites
        self._slots = {}

    def capturing(self) -> AbstractContextManager[None]:
        """Steps that are captured in this block will apply whichever adapters their rows have at each replay."""
        return self._sites.applying(_NO_ROWS, _NO_ROWS) if self._sites else nullcontext()

    def for_step(self, step: ModelInput) -> AbstractContextManager[None]:
        if self._sites is None:
            return nullcontext()
        slots = self._row_slots(step)
        return self._sites.applying(slots, slots[step.output_rows])

    def for_head(self, step: ModelInput, indices: Sequence[int] | slice) -> AbstractContextManager[None]:
        """The head is to compute some of the `output_rows` of a step that has run."""
        if self._sites is None:
            return nullcontext()
        return self._sites.applying(_NO_ROWS, self._row_slots(step)[step.output_rows][indices])

    def _row_slots(self, step: ModelInput) -> NDArray[np.int32]:
        # A sequence may have been cancelled since the step was made, and its adapter removed.
        ids = [id for id in dict.fromkeys(step.adapter_ids) if id in self._packed]
        # Those that have a slot go first, so that they are not evicted for the others.
        slots = {id: self._use(id) for id in sorted(ids, key=lambda id: id not in self._slots)}
        return np.array(step.for_each_row([slots.get(id, NO_ADAPTER) for id in step.adapter_ids]), np.int32)

    def _use(self, id: int) -> int:
        assert self._sites
        if id in self._slots:
            self._slots[id] = self._slots.pop(id)
            return self._slots[id]
        if len(self._slots) == self._sites.num_slots:
            del self._slots[next(iter(self._slots))]
        slot = self._slots[id] = min(set(range(self._sites.num_slots)) - set(self._slots.values()))
        for site, segments in zip(self._sites.sites, self._packed[id], strict=True):
            site.table.set_slot(slot, segments)
        return slot


def _moved(segment: Segment, arena: Arena) -> Segment:
    """A CPU reads adapters in short runs from all over, which is a third quicker on an arena's huge pages."""
    room = arena.take((segment.values.nbytes,)).view(segment.values.dtype).view(segment.values.shape)
    return segment._replace(values=room.copy_(segment.values))
