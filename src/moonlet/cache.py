"""A bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Drops the least recently used values once their sizes add up to more than `capacity`. Thread-safe."""

    def __init__(self, capacity: float, size_of: Callable[[T], int] = lambda value: 1) -> None:
        self._capacity, self._size_of = capacity, size_of
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()
        self._size = self.queries = self.hits = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make` runs outside the lock, so that a slow value holds up nobody else."""
        if (value := self.find(key)) is None:
            self.put(key, value := make())
        return value

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            self.queries += 1
            if key not in self._values:
                return None
            self.hits += 1
            self._values.move_to_end(key)
            return self._values[key]

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._values:
                self._size -= self._size_of(self._values.pop(key))

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._size += self._size_of(value)
            while self._size > self._capacity:
                self._size -= self._size_of(self._values.popitem(last=False)[1])
