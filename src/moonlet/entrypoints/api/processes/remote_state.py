"""The `SharedState` of one of several API processes. It keeps no copies, so every process sees each change at once."""

import asyncio
import json
from collections.abc import Hashable

from moonlet.common.lru import LruCache
from moonlet.entrypoints.api.memory import ALLOWANCE, BudgetAccount, MemoryBudget
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.processes.sockets import CoordinatorCalls
from moonlet.entrypoints.api.processes.state_server import CacheName, EncodedValue, ResizeMode, StateServer
from moonlet.entrypoints.api.shared_state import LimitName, SharedState, Stored
from moonlet.entrypoints.api.tenants import FairLimit, Tenants
from moonlet.entrypoints.api.transport import to_json
from moonlet.inputs.account import Abandoned

# An account grows in units of this size, or a long reply that is not streamed would make a call for each token.
_UNIT_BYTES = 2**18


class RemoteState(SharedState):
    def __init__(self, options: ServerOptions, coordinator: CoordinatorCalls) -> None:
        self._coordinator = coordinator
        super().__init__(options)

    def reset_salt(self, tenant: str) -> str:
        if len(self.tenants) == 1:  # A tenant that is alone empties the cache instead.
            return ""
        return self._coordinator.call(StateServer.reset_salt, tenant)

    def renew_reset_salt(self, tenant: str) -> None:
        self._coordinator.call(StateServer.renew_reset_salt, tenant)

    async def metrics_text(self) -> bytes:
        return await asyncio.to_thread(lambda: self._coordinator.call(StateServer.metrics_text))

    async def server_load(self) -> int:
        return await asyncio.to_thread(lambda: self._coordinator.call(StateServer.server_load))

    def _new_budget(self, capacity: int) -> MemoryBudget:
        return RemoteBudget(capacity, self._coordinator)

    def _new_limit(self, name: LimitName, capacity: int, full_message: str) -> FairLimit:
        return _RemoteLimit(capacity, self.tenants, full_message, name, self._coordinator)

    def _new_caches(self, kind: type[Stored], share: int) -> dict[str, LruCache[Stored]]:
        return {
            tenant: _RemoteCache(kind, CacheName(kind.__name__, tenant, share), self._coordinator)
            for tenant in self.tenants.names
        }


class _RemoteLimit(FairLimit):
    def __init__(
        self, capacity: int, tenants: Tenants, full_message: str, name: LimitName, coordinator: CoordinatorCalls
    ) -> None:
        super().__init__(capacity, tenants, full_message)
        self._name = name
        self._coordinator = coordinator

    def try_take(self, tenant: str) -> bool:
        return self._coordinator.call(StateServer.take_slot, self._name, tenant)

    def give_back(self, tenant: str) -> None:
        self._coordinator.call(StateServer.give_back_slot, self._name, tenant)


class _RemoteCache(LruCache[Stored]):
    """Keys and values travel as JSON, which unlike the codec holds any integer and half a surrogate pair."""

    def __init__(self, kind: type[Stored], name: CacheName, coordinator: CoordinatorCalls) -> None:
        super().__init__(capacity=0)
        self._kind: type[Stored] = kind
        self._name = name
        self._coordinator = coordinator

    def find(self, key: Hashable) -> Stored | None:
        found = self._coordinator.call(StateServer.find_value, self._name, to_json(key))
        return self._kind(*json.loads(found.data)) if found else None

    def put(self, key: Hashable, value: Stored) -> None:
        encoded = EncodedValue(to_json(value).encode(), value.stored_bytes())
        self._coordinator.call(StateServer.put_value, self._name, to_json(key), encoded)

    def discard(self, key: Hashable) -> None:
        self._coordinator.call(StateServer.discard_value, self._name, to_json(key))


class RemoteBudget(MemoryBudget):
    """An account that outgrows its `ALLOWANCE` gets a twin in the coordinator's budget. Smaller ones cost no call."""

    def __init__(self, capacity: int, coordinator: CoordinatorCalls) -> None:
        super().__init__(capacity)
        self._coordinator = coordinator
        self._with_twin: set[BudgetAccount] = set()

    def hold(self, account: BudgetAccount, size: int) -> bool:
        return self._resize_twin(account, size, "hold")

    def resize(self, account: BudgetAccount, size: int, wait: bool = True) -> bool:
        self._check_size(size)
        account.stop_if_abandoned()
        is_granted = self._resize_twin(account, size, "wait" if wait else "try")
        if wait and not is_granted:
            raise Abandoned
        account.stop_if_abandoned()
        return is_granted

    def release(self, account: BudgetAccount) -> None:
        if account in self._with_twin:
            self._close_twin(account)

    def _resize_twin(self, account: BudgetAccount, size: int, mode: ResizeMode) -> bool:
        rounded = self._rounded(size)
        is_granted = True
        if rounded != self._rounded(account.held):
            self._with_twin.add(account)
            is_granted = self._coordinator.call(
                StateServer.resize_account, account.arrival, account.tenant, rounded, mode
            )
            if account.closed:  # The call that closed it may have overtaken this one, which then made a new twin.
                self._close_twin(account)
                return False
        if is_granted:
            self._set_held(account, size)
        return is_granted

    def _close_twin(self, account: BudgetAccount) -> None:
        in_use = account.open_scratches > 0
        if not in_use:
            self._with_twin.discard(account)
            self._set_held(account, 0)
        self._coordinator.call(StateServer.close_account, account.arrival, in_use)

    def _set_held(self, account: BudgetAccount, size: int) -> None:
        with self._lock:
            self._note_freed(account.held - max(size, ALLOWANCE))
            account.held = size

    def _rounded(self, size: int) -> int:
        """Rounding never makes a request too large."""
        rounded = max(ALLOWANCE, size + -size % _UNIT_BYTES)
        return min(rounded, max(size, self.largest))
