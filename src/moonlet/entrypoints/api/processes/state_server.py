"""The coordinator's side of `remote_state.py`: the limits and the stores that all API processes share."""

import threading
from collections import Counter
from typing import Literal, NamedTuple, Protocol

from moonlet.common.lru import LruCache
from moonlet.entrypoints.api.memory import BudgetAccount
from moonlet.entrypoints.api.shared_state import LimitName, SharedState
from moonlet.inputs.account import Abandoned
from moonlet.ipc.rpc import remote

# These stand for `MemoryBudget.resize` with and without a wait, and for `MemoryBudget.hold`.
ResizeMode = Literal["wait", "try", "hold"]


class EncodedValue(NamedTuple):
    """The coordinator does not parse what it stores, since that would hold up every stream."""

    data: bytes
    size: int  # what the value counts for, which is its size once it is parsed


class CacheName(NamedTuple):
    kind: str
    tenant: str
    capacity: int


class AllProcesses(Protocol):
    caches: dict[CacheName, LruCache[EncodedValue]]

    def metrics_text(self) -> bytes: ...

    def server_load(self) -> int: ...


class StateServer:
    """It serves one API process, from many threads, and notes what that process holds in case it dies."""

    def __init__(self, shared: SharedState, processes: AllProcesses) -> None:
        self._shared = shared
        self._processes = processes
        self._limits = {"open_requests": shared.open_requests, "realtime_sessions": shared.realtime_sessions}
        self._lock = threading.Lock()
        self._closed = False
        self._slots = Counter[tuple[LimitName, str]]()  # by the limit and the tenant
        self._accounts: dict[int, BudgetAccount] = {}

    def close(self) -> None:
        """Frees all that the process held. Its calls that are still under way then take nothing."""
        with self._lock:
            self._closed = True
            for name, tenant in self._slots.elements():
                self._limits[name].give_back(tenant)
            self._slots.clear()
            account_ids = list(self._accounts)
        for id in account_ids:
            self.close_account(id, in_use=False)

    @remote
    def take_slot(self, name: LimitName, tenant: str) -> bool:
        with self._lock:
            is_taken = not self._closed and self._limits[name].try_take(tenant)
            if is_taken:
                self._slots[name, tenant] += 1
            return is_taken

    @remote
    def give_back_slot(self, name: LimitName, tenant: str) -> None:
        with self._lock:
            if not self._closed:
                self._slots[name, tenant] -= 1
                self._limits[name].give_back(tenant)

    @remote
    def resize_account(self, id: int, tenant: str, size: int, mode: ResizeMode) -> bool:
        """Returns False if there is no room, or if the account is closed during the wait."""
        budget = self._shared.budget
        with self._lock:
            if self._closed:
                return False
            if id not in self._accounts:
                self._accounts[id] = budget.open_account(tenant)
            account = self._accounts[id]
            if mode == "hold":  # `hold` would also give memory to an account that has just been closed
                return budget.hold(account, size)
        try:
            return budget.resize(account, size, wait=mode == "wait")
        except Abandoned:
            return False

    @remote
    def close_account(self, id: int, in_use: bool) -> None:
        """An account that is `in_use` by a thread stops waiting, but keeps its memory until it is closed again."""
        with self._lock:
            account = self._accounts.get(id) if in_use else self._accounts.pop(id, None)
            if account:
                account.open_scratches = int(in_use)
                account.closed = True
                self._shared.budget.release(account)

    @remote
    def find_value(self, cache: CacheName, key: str) -> EncodedValue | None:
        return self._cache(cache).find(key)

    @remote
    def put_value(self, cache: CacheName, key: str, value: EncodedValue) -> None:
        self._cache(cache).put(key, value)

    @remote
    def discard_value(self, cache: CacheName, key: str) -> None:
        self._cache(cache).discard(key)

    @remote
    def reset_salt(self, tenant: str) -> str:
        return self._shared.reset_salt(tenant)

    @remote
    def renew_reset_salt(self, tenant: str) -> None:
        self._shared.renew_reset_salt(tenant)

    @remote
    def metrics_text(self) -> bytes:
        return self._processes.metrics_text()

    @remote
    def server_load(self) -> int:
        return self._processes.server_load()

    def _cache(self, name: CacheName) -> LruCache[EncodedValue]:
        return self._processes.caches.setdefault(name, LruCache(name.capacity, lambda value: value.size))
