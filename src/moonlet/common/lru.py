"""A size-bounded LRU cache that threads can share."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class LruCache(Generic[T]):
    """Adds a lock and hit counters to cachetools' cache. A value larger than the whole `capacity` is not kept."""

    def __init__(self, capacity: float, size_of: Callable[[T], int] = lambda value: 1) -> None:
        self._values: LRUCache[Hashable, T] = LRUCache(capacity, size_of)
        self._lock = threading.Lock()
        self.queries = 0
        self.hits = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make` runs outside the lock, so that a slow value holds up nobody else."""
        value = self.find(key)
        if value is None:
            value = make()
            self.put(key, value)
        return value

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            value = self._values.get(key)
            self.queries += 1
            self.hits += value is not None
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values.setdefault(key, value)
