"""Stored responses. They are kept in memory, and the least recently used make room for new ones."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moonlet.common.lru import LruCache
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.entrypoints.api.transport import Json


class StoredResponse(NamedTuple):
    response: Json
    input: Sequence[Json]  # the items of all its turns, so that it outlives the responses before it
    size: int

    def stored_bytes(self) -> int:
        return self.size


class ScopedStore:
    """The responses that one API key has stored under one `cache_salt`. No others can be reached through it."""

    def __init__(self, cache: LruCache[StoredResponse], salt: str, largest: int) -> None:
        self._cache = cache
        self._salt = salt
        self.largest = largest  # the most bytes that a stored conversation may take. Its reply may take as many again

    def put(self, response: Json, input: Sequence[Json], input_size: int) -> None:
        size = input_size + size_of([response, self._salt])
        if size <= 2 * self.largest:
            self._cache.put((self._salt, response["id"]), StoredResponse(response, input, size))

    def get(self, id: str, field: str | None = None) -> StoredResponse:
        stored = self._cache.find((self._salt, id))
        if stored is None:
            raise _not_found("Response", id, field)
        return stored

    def item(self, id: str, field: str) -> Json:
        """The output items of the response `resp_X` have ids like `msg_X_0`."""
        without_prefix = id.partition("_")[2]
        response_id = "resp_" + without_prefix.rpartition("_")[0]
        stored = self._cache.find((self._salt, response_id))
        for item in stored.response["output"] if stored else ():
            if item["id"] == id:
                return item
        raise _not_found("Item", id, field)

    def delete(self, id: str) -> None:
        self.get(id)  # raises a 404 if there is none
        self._cache.discard((self._salt, id))


class ResponseStore:
    """Each API key has an equal share of the capacity, so that none can push out another's responses."""

    def __init__(self, caches: Mapping[str, LruCache[StoredResponse]], share: int) -> None:
        """`caches` are by tenant, and each holds `share` bytes."""
        self._caches = caches
        self._share = share

    def scoped(self, salt: str) -> ScopedStore:
        """Return the current tenant's responses under this salt."""
        return ScopedStore(self._caches[current_tenant()], salt, largest=self._share // 4)


def size_of(value: object) -> int:
    """Return the bytes that parsed JSON takes in memory. What several responses share is counted for each."""
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        size += sum(map(size_of, value.keys())) + sum(map(size_of, value.values()))
    elif isinstance(value, list):
        size += sum(map(size_of, value))
    return size


def _not_found(kind: str, id: str, field: str | None) -> ApiError:
    causes = "It was not stored, has made room for newer ones, or has another API key or cache_salt."
    return ApiError(404, f"{kind} with id {id[:200]!r} not found. {causes}", field, "not_found")
