"""Encoder outputs, kept so that the same picture is not encoded twice."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor

from moonlet.prompt import MediaItem


class EncoderCache:
    """Drops the least recently used past `capacity` bytes. Requests hold on to rows they still need."""

    def __init__(self, encode: Callable[[MediaItem], Tensor], capacity: int) -> None:
        self._encode, self._capacity = encode, capacity
        self._rows: OrderedDict[bytes, Tensor] = OrderedDict()
        self._size = 0
        self.queries = self.hits = 0

    def rows(self, item: MediaItem) -> Tensor:
        self.queries += 1
        if item.digest in self._rows:
            self.hits += 1
            self._rows.move_to_end(item.digest)
            return self._rows[item.digest]

        rows = self._rows[item.digest] = self._encode(item)
        self._size += rows.nbytes
        while self._size > self._capacity:
            self._size -= self._rows.popitem(last=False)[1].nbytes
        return rows
