"""What a rank's layers share when their experts do not live with the rest of the model."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moonlet.kernels.cpu.memory import Arena
from moonlet.weights.store import WeightStore

READERS = 8  # threads. An expert is megabytes, so a few reads at once fill a disk's queue

Tier = Literal["ram", "disk", "unused", "streamed"]  # also: read on a wrong guess, and sent from RAM to a GPU


class Traffic(NamedTuple):
    experts: int = 0
    bytes: int = 0


class Slots:
    """Room in RAM for experts of one size, whichever their layers."""

    def __init__(self, count: int, stride: int) -> None:
        self.data = Arena().take((count, stride))  # on huge pages a direct read is a few pieces, and not hundreds
        self.arrays = self.data.numpy()
        self.worth = np.full(count, -1.0)  # of keeping what each holds; infinite while it is in use
        self._holders: dict[int, tuple[NDArray[np.int32], int]] = {}

    def claim(self, places: NDArray[np.int32], expert: int) -> bool:
        """Empty the slot that is worth least, and note it in a layer's `places`. False if all are in use."""
        if self.worth[slot := int(self.worth.argmin())] == np.inf:
            return False
        self.empty(slot)
        places[expert], self._holders[slot], self.worth[slot] = slot, (places, expert), np.inf
        return True

    def empty(self, slot: int) -> None:
        if holder := self._holders.pop(slot, None):
            holder[0][holder[1]], self.worth[slot] = -1, -1


class Tiers:
    def __init__(self, store: WeightStore | None = None, cache_bytes: int = 0) -> None:
        """Each size of expert gets the same share of its number in the cache, and at least one slot."""
        counts = Counter[int]()
        if store:
            for entry in store.on_disk:
                counts[store.stride(entry)] += entry.records
        total = sum(stride * count for stride, count in counts.items())
        self.slots = {stride: Slots(max(1, n * cache_bytes // total), stride) for stride, n in counts.items()}
        self.readers = ThreadPoolExecutor(READERS, "moonlet-experts")
        self.layers: dict[int, Any] = {}  # the experts on disk that were last built with each layer's number
        self.failures: list[str] | None = None
        self.break_even: dict[Hashable, float] = {}  # by kind of expert: with more tokens than this, it is streamed
        self.traffic: Mapping[Tier, Traffic] = {}  # replaced and never changed, so that it may be handed on

    @contextmanager
    def noting_failures(self) -> Iterator[list[str]]:
        """In here a read that fails raises nothing: its layer is left unfinished, and the step goes on."""
        self.failures = []
        try:
            yield self.failures
        finally:
            self.failures = None

    def count(self, tier: Tier, experts: int, size: int) -> None:
        before = self.traffic.get(tier, Traffic())
        self.traffic = {**self.traffic, tier: Traffic(before.experts + experts, before.bytes + experts * size)}
