"""What all of a server's models share: its keys, its limits, what it stores, and its metrics."""

import secrets
from typing import Literal, TypeVar

from moonlet.common.lru import LruCache
from moonlet.common.machine import available_memory
from moonlet.entrypoints.api.audio.spoken_turns import Transcript
from moonlet.entrypoints.api.memory import MemoryBudget
from moonlet.entrypoints.api.metrics import ServerMetrics
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.response_store import ResponseStore, StoredResponse
from moonlet.entrypoints.api.tenants import FairLimit, Tenants

LimitName = Literal["open_requests", "realtime_sessions"]
Stored = TypeVar("Stored", StoredResponse, Transcript)

# With this budget, the most that one request may take covers the largest body, image and sound.
_DEFAULT_REQUEST_MEMORY = 3 * 2**30
_TRANSCRIPT_BYTES = 32 * 2**20


class SharedState:
    """With several API processes, each has a `RemoteState`. So what changes here must have its counterpart there."""

    def __init__(self, options: ServerOptions, on_gpu: bool = False) -> None:
        self.options = options
        self.budget = self._new_budget(options.request_memory_bytes or default_request_memory(on_gpu))
        self.metrics = ServerMetrics()
        self.load = 0  # how many requests are open in this process

        self.tenants = Tenants(options.api_key)
        self.open_requests = self._new_limit(
            "open_requests", options.max_open_requests, "The server's queue is full (--max-open-requests); try again."
        )
        self.realtime_sessions = self._new_limit(
            "realtime_sessions",
            options.max_realtime_sessions,
            "No session is free (--max-realtime-sessions); try again.",
        )
        response_share = options.response_store_bytes // len(self.tenants)
        self.responses = ResponseStore(self._new_caches(StoredResponse, response_share), response_share)
        self.transcripts = self._new_caches(Transcript, _TRANSCRIPT_BYTES // len(self.tenants))
        self._reset_salts: dict[str, str] = {}

    def reset_salt(self, tenant: str) -> str:
        """Return what goes before the tenant's own `cache_salt`. It is empty until the tenant resets its cache."""
        return self._reset_salts.get(tenant, "")

    def renew_reset_salt(self, tenant: str) -> None:
        self._reset_salts[tenant] = secrets.token_hex(16)

    async def metrics_text(self) -> bytes:
        return self.metrics.text()

    async def server_load(self) -> int:
        return self.load

    def _new_budget(self, capacity: int) -> MemoryBudget:
        return MemoryBudget(capacity)

    def _new_limit(self, name: LimitName, capacity: int, full_message: str) -> FairLimit:
        return FairLimit(capacity, self.tenants, full_message)

    def _new_caches(self, kind: type[Stored], share: int) -> dict[str, LruCache[Stored]]:
        """Return a cache of `share` bytes for each tenant."""
        return {tenant: LruCache(share, kind.stored_bytes) for tenant in self.tenants.names}


def default_request_memory(on_gpu: bool) -> int:
    # Beside a GPU far more requests run at once, and the model leaves the RAM to them.
    if on_gpu:
        return max(_DEFAULT_REQUEST_MEMORY, available_memory() // 4)
    return _DEFAULT_REQUEST_MEMORY
