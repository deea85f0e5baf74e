"""Each API key is a tenant. Tenants share no cache and no stored state, and none can use up a limit against another."""

import hashlib
import hmac
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from moonlet.entrypoints.api.errors import ApiError

NO_KEY = ""  # the one tenant of a server without keys

_current = ContextVar("tenant", default=NO_KEY)


def current_tenant() -> str:
    """Return the tenant of the request or WebSocket being served. Its tasks and `asyncio.to_thread` inherit that."""
    return _current.get()


@contextmanager
def acting_for(tenant: str) -> Iterator[None]:
    token = _current.set(tenant)
    try:
        yield
    finally:
        _current.reset(token)


class Tenants:
    """A tenant's name is a digest of its key.

    The name goes into the keys of cache pages on disk. So it must not be the key itself, and it must stay the same when
    the server restarts with other keys beside it.
    """

    def __init__(self, api_keys: Sequence[str]) -> None:
        self.need_key = bool(api_keys)
        self.names = sorted({_tenant_name(key.encode()) for key in api_keys}) or [NO_KEY]
        self.operator = _tenant_name(api_keys[0].encode()) if api_keys else NO_KEY

    def __len__(self) -> int:
        return len(self.names)

    def authenticate(self, offered_keys: Iterable[bytes]) -> str | None:
        """Return the tenant of the first key that is right, or None if there is none."""
        if not self.need_key:
            return NO_KEY
        for key in offered_keys:
            # Digests all have one length, so the time that comparing them takes tells nothing about a key's.
            offered = _tenant_name(key)
            for name in self.names:
                if hmac.compare_digest(offered, name):
                    return name
        return None


def _tenant_name(key: bytes) -> str:
    return hashlib.sha256(b"moonlet tenant\0" + key).hexdigest()


class FairLimit:
    """Bounds how many of something are open at once. Any thread may use it.

    Half of the capacity is reserved for the tenants in equal parts, of at least one slot each. The rest goes to
    whoever asks first. A server with one tenant gives it the whole capacity.
    """

    def __init__(self, capacity: int, tenants: Tenants, full_message: str) -> None:
        self._capacity = capacity
        self._names = tenants.names
        self._reserved = max(1, capacity // (2 * len(tenants)))
        self._full_message = full_message
        self._held = Counter[str]()
        self._lock = threading.Lock()

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Hold a slot for the current tenant, or raise a 503 if there is none for it."""
        tenant = current_tenant()
        if not self.try_take(tenant):
            raise ApiError(503, self._full_message)
        try:
            yield
        finally:
            self.give_back(tenant)

    def try_take(self, tenant: str) -> bool:
        with self._lock:
            has_room = self._has_room(tenant)
            if has_room:
                self._held[tenant] += 1
            return has_room

    def give_back(self, tenant: str) -> None:
        with self._lock:
            self._held[tenant] -= 1

    def _has_room(self, tenant: str) -> bool:
        free = self._capacity - self._held.total()
        if self._held[tenant] < self._reserved:
            return free > 0
        reserved_for_others = sum(max(0, self._reserved - self._held[name]) for name in self._names)
        return free > reserved_for_others
