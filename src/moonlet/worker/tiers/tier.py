"""A place outside the cache that holds pages by name, within a size."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

TRIMMED = 0.9  # the share that a full tier keeps, since finding the oldest pages is too slow to do for each new one


class Label(NamedTuple):
    stamp: int  # when it was last of use, in nanoseconds since 1970. The lowest are evicted first
    name: str


class PageTier(ABC):
    """Any thread may call it. It never raises: a page that it cannot keep or give back is computed again."""

    name: str  # vLLM's, in the metrics
    overhead = 0  # bytes for each page
    writable = True  # as far as the last attempt showed

    def __init__(self, size: int) -> None:
        self.size = size
        self._used = 0
        self._lock = threading.Lock()

    @abstractmethod
    def read(self, label: Label, out: Bytes) -> bool:
        """Returns whether the page is here and undamaged. If so, the page takes the label's stamp."""

    @abstractmethod
    def touch(self, label: Label) -> bool:
        """Returns whether the page is here. If so, the page takes the label's stamp."""

    def write(self, pages: Iterable[tuple[Label, Bytes]]) -> int:
        """Returns the bytes that were new."""
        written: list[int] = []

        def add() -> None:
            for label, data in sorted(pages, key=lambda page: page[0], reverse=True):
                if self.read(label, np.empty_like(data)):
                    continue
                needed = len(data) + self.overhead
                if not self._make_room(needed, label.stamp):
                    break
                self._put(label, data)
                self._used += needed
                written.append(len(data))

        self._exclusively(add)
        return sum(written)

    def clear(self, pattern: str) -> None:
        """Remove the pages whose names start with a match of this regular expression."""

        def remove() -> None:
            for (_, name), size in self._contents():
                if re.match(pattern, name):
                    self._remove(name)
                    self._used -= size

        self._exclusively(remove)

    def _make_room(self, needed: int, stamp: int) -> bool:
        """Only older pages give way, so of a history that is larger than the tier, the start stays."""
        if needed <= self._free_bytes():
            return True
        contents = sorted(self._contents())
        self._used = sum(size for _, size in contents)
        capacity = self._used + self._free_bytes()
        if needed > capacity:  # evicting every page would not help, so they stay
            self._report_full()
            return False
        for label, size in contents:
            if self._used + needed <= TRIMMED * capacity or label.stamp > stamp:
                break
            self._remove(label.name)
            self._used -= size
        return self._used + needed <= capacity

    def _free_bytes(self) -> int:
        return self.size - self._used

    def _report_full(self) -> None:
        """Called when not even an empty tier would have room for a page."""
        return

    def _exclusively(self, change: Callable[[], None]) -> None:
        with self._lock:
            change()

    @abstractmethod
    def _contents(self) -> Sequence[tuple[Label, int]]:
        """Returns every page's label, with the bytes that the page takes."""

    @abstractmethod
    def _put(self, label: Label, data: Bytes) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...


@dataclass
class _HostPage:
    stamp: int
    data: Bytes


class HostTier(PageTier):
    """This process's RAM, for a cache that is on a GPU."""

    name = "host"

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._pages: dict[str, _HostPage] = {}

    def read(self, label: Label, out: Bytes) -> bool:
        page = self._pages.get(label.name)
        if page:
            page.stamp = label.stamp
            out[:] = page.data
        return page is not None

    def touch(self, label: Label) -> bool:
        page = self._pages.get(label.name)
        if page:
            page.stamp = label.stamp
        return page is not None

    def _contents(self) -> Sequence[tuple[Label, int]]:
        return [(Label(page.stamp, name), len(page.data)) for name, page in self._pages.items()]

    def _put(self, label: Label, data: Bytes) -> None:
        self._pages[label.name] = _HostPage(label.stamp, data.copy())  # a view would keep its whole batch alive

    def _remove(self, name: str) -> None:
        del self._pages[name]
