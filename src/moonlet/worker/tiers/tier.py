"""A place outside the cache that holds pages by name, within a size."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

TRIMMED = 0.9  # of its size, what a full tier keeps. Finding the oldest pages is too slow to do for each new one


class Label(NamedTuple):
    stamp: int  # when it was last of use, in nanoseconds since 1970. The lowest are evicted first
    name: str


class PageTier(ABC):
    """Any thread may call it. It never raises: a page that it cannot keep or give back is computed again."""

    name: str  # vLLM's, in the metrics
    overhead = 0  # bytes for each page
    writable = True  # as far as the last attempt showed

    def __init__(self, size: int) -> None:
        self.size, self._used, self._lock = size, 0, threading.Lock()

    @abstractmethod
    def read(self, label: Label, out: Bytes) -> bool:
        """Whether the page is here and sound. It takes the new stamp."""

    @abstractmethod
    def touch(self, label: Label) -> bool:
        """Whether the page is here. It takes the new stamp."""

    def write(self, pages: Iterable[tuple[Label, Bytes]]) -> int:
        """Returns the bytes that were new."""
        written: list[int] = []

        def add() -> None:
            for label, data in sorted(pages, key=lambda page: page[0], reverse=True):
                if self.read(label, np.empty_like(data)):
                    continue
                if not self._make_room(len(data) + self.overhead, label.stamp):
                    break
                self._put(label, data)
                self._used += len(data) + self.overhead
                written.append(len(data))

        self._exclusively(add)
        return sum(written)

    def clear(self, prefix: str) -> None:
        """Remove the pages whose names start so."""

        def remove() -> None:
            for (_, name), size in self._contents():
                if name.startswith(prefix):
                    self._remove(name)
                    self._used -= size

        self._exclusively(remove)

    def _make_room(self, needed: int, stamp: int) -> bool:
        """Only older pages give way, so of a history that is larger than the tier, the start stays."""
        if self._used + needed > self.size:
            contents = sorted(self._contents())
            self._used = sum(size for _, size in contents)
            for label, size in contents:
                if self._used + needed <= TRIMMED * self.size or label.stamp > stamp:
                    break
                self._remove(label.name)
                self._used -= size
        return self._used + needed <= self.size

    def _exclusively(self, change: Callable[[], None]) -> None:
        with self._lock:
            change()

    @abstractmethod
    def _contents(self) -> Sequence[tuple[Label, int]]:
        """With the bytes that each takes."""

    @abstractmethod
    def _put(self, label: Label, data: Bytes) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...


@dataclass
class _Held:
    stamp: int
    data: Bytes


class HostTier(PageTier):
    """This process's RAM, for a cache that is on a GPU."""

    name = "host"

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._pages: dict[str, _Held] = {}

    def read(self, label: Label, out: Bytes) -> bool:
        if held := self._pages.get(label.name):
            held.stamp, out[:] = label.stamp, held.data
        return bool(held)

    def touch(self, label: Label) -> bool:
        if held := self._pages.get(label.name):
            held.stamp = label.stamp
        return bool(held)

    def _contents(self) -> Sequence[tuple[Label, int]]:
        return [(Label(held.stamp, name), len(held.data)) for name, held in self._pages.items()]

    def _put(self, label: Label, data: Bytes) -> None:
        self._pages[label.name] = _Held(label.stamp, data.copy())  # a view would keep its whole batch alive

    def _remove(self, name: str) -> None:
        del self._pages[name]
