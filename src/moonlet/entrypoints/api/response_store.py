"""Responses that were asked to be stored. They are in memory, and the least recently used make room."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from moonlet.common.lru import LruCache
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.gate import caller
from moonlet.entrypoints.api.transport import Json


class Stored(NamedTuple):
    response: Json
    input: Sequence[Json]  # of all its turns, so that it outlives the responses before it
    size: int


class Shelf:
    """What one API key has stored under one `cache_salt`. To it, all other responses do not exist."""

    def __init__(self, cache: LruCache[Stored], salt: str, largest: int) -> None:
        self._cache, self._salt, self.largest = cache, salt, largest

    def put(self, response: Json, input: Sequence[Json], input_size: int) -> None:
        if (size := input_size + size_of([response, self._salt])) <= 2 * self.largest:
            self._cache.put((self._salt, response["id"]), Stored(response, input, size))

    def get(self, id: str, field: str | None = None) -> Stored:
        if stored := self._cache.find((self._salt, id)):
            return stored
        raise _missing("Response", id, field)

    def item(self, id: str, field: str) -> Json:
        """An output item's id is its response's, between a prefix and a number."""
        stored = self._cache.find((self._salt, "resp_" + id.partition("_")[2].rpartition("_")[0]))
        for item in stored.response["output"] if stored else ():
            if item["id"] == id:
                return item
        raise _missing("Item", id, field)

    def delete(self, id: str) -> None:
        self.get(id)
        self._cache.discard((self._salt, id))


class ResponseStore:
    """Each API key has an equal share, so that none can push out another's responses."""

    def __init__(self, capacity: int, keys: int) -> None:
        self._share = capacity // max(1, keys)
        self._caches = defaultdict[bytes, LruCache[Stored]](lambda: LruCache(self._share, lambda stored: stored.size))

    def shelf(self, salt: str) -> Shelf:
        """That of the request in hand. One conversation may fill a quarter of the share, and its reply as much."""
        return Shelf(self._caches[caller.get()], salt, self._share // 4)


def size_of(value: object) -> int:
    """In memory. What several responses share is counted for each."""
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sys.getsizeof(value) + sum(map(size_of, inner))


def _missing(kind: str, id: str, field: str | None) -> ApiError:
    causes = "It was not stored, has made room for newer ones, or has another API key or cache_salt."
    return ApiError(404, f"{kind} with id {id[:200]!r} not found. {causes}", field, "not_found")
