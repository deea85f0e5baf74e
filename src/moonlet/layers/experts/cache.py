"""The state that a rank's MoE layers share when their experts are offloaded to RAM or to disk."""

from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moonlet.kernels.cpu.memory import Arena
from moonlet.weights.read_failures import ReadFailures
from moonlet.weights.store import WeightStore

READERS = 8  # an expert is megabytes, so a few reading threads fill a disk's queue

# Where an expert came from. "unused" ones were prefetched in vain, and "streamed" ones were sent from RAM to a GPU.
Tier = Literal["ram", "disk", "unused", "streamed"]


class Traffic(NamedTuple):
    experts: int = 0
    bytes: int = 0


class ExpertSlots:
    """Room in RAM for experts of one size, whichever their layers."""

    def __init__(self, count: int, stride: int) -> None:
        self.data = Arena().take((count, stride))  # on huge pages a direct read is a few pieces, and not hundreds
        self.arrays = self.data.numpy()
        self.worth = np.full(count, -1.0)  # the worth of keeping each slot's expert; infinite while it is in use
        self._holders: dict[int, tuple[NDArray[np.int32], int]] = {}

    def claim(self, places: NDArray[np.int32], expert: int) -> bool:
        """Gives an expert the slot that is worth least, in its layer's `places`. Returns False if all are in use."""
        slot = int(self.worth.argmin())
        if self.worth[slot] == np.inf:
            return False
        self.empty(slot)
        places[expert] = slot
        self._holders[slot] = places, expert
        self.worth[slot] = np.inf
        return True

    def empty(self, slot: int) -> None:
        if slot in self._holders:
            places, expert = self._holders.pop(slot)
            places[expert] = -1
            self.worth[slot] = -1


class ExpertCache:
    def __init__(self, store: WeightStore | None = None, cache_bytes: int = 0) -> None:
        """Each size of expert gets the same share of its number in the cache, and at least one slot."""
        counts = Counter[int]()
        if store:
            for entry in store.on_disk:
                counts[store.stride(entry)] += entry.records
        total = sum(stride * count for stride, count in counts.items())
        self.slots = {stride: ExpertSlots(max(1, n * cache_bytes // total), stride) for stride, n in counts.items()}
        self.readers = ThreadPoolExecutor(READERS, "moonlet-experts")
        self.layers: dict[int, Any] = {}  # the experts on disk that were last built with each layer's number
        self.failures = ReadFailures()
        self.break_even: dict[Hashable, float] = {}  # by kind of expert: with more tokens than this, it is streamed
        self.traffic: Mapping[Tier, Traffic] = {}  # replaced and never changed, so that it may be handed on

    def count(self, tier: Tier, experts: int, size: int) -> None:
        before = self.traffic.get(tier, Traffic())
        self.traffic = {**self.traffic, tier: Traffic(before.experts + experts, before.bytes + experts * size)}
