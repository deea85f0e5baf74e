"""What all of a server's models share: its keys, its limits, what it stores, and its metrics."""

from moonlet.common.lru import LruCache
from moonlet.entrypoints.api.memory import MemoryBudget
from moonlet.entrypoints.api.metrics import ServerMetrics
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.response_store import ResponseStore
from moonlet.entrypoints.api.tenants import FairLimit, Tenants
from moonlet.loading.machine import available_memory

Transcript = tuple[str, int]  # the text of a spoken reply, and the time at which it expires

# With this budget, the most that one request may take covers the largest body, image and sound.
_DEFAULT_REQUEST_MEMORY = 3 * 2**30
_TRANSCRIPT_BYTES = 32 * 2**20


class SharedState:
    def __init__(self, options: ServerOptions, on_gpu: bool = False) -> None:
        self.options = options
        self.budget = MemoryBudget(options.request_memory_bytes or default_request_memory(on_gpu))
        self.metrics = ServerMetrics()
        self.load = 0  # how many requests are open, for /load

        tenants = self.tenants = Tenants(options.api_key)
        self.open_requests = FairLimit(
            options.max_open_requests, tenants, "The server's queue is full (--max-open-requests); try again."
        )
        self.realtime_sessions = FairLimit(
            options.max_realtime_sessions, tenants, "No session is free (--max-realtime-sessions); try again."
        )
        self.responses = ResponseStore(options.response_store_bytes, tenants)
        transcript_share = _TRANSCRIPT_BYTES // len(tenants)
        self.transcripts = {name: LruCache(transcript_share, _transcript_bytes) for name in tenants.names}
        self.reset_salts: dict[str, str] = {}  # of the tenants that have reset their prefix cache


def default_request_memory(on_gpu: bool) -> int:
    # Beside a GPU far more requests run at once, and the model leaves the RAM to them.
    if on_gpu:
        return max(_DEFAULT_REQUEST_MEMORY, available_memory() // 4)
    return _DEFAULT_REQUEST_MEMORY


def _transcript_bytes(transcript: Transcript) -> int:
    text, _ = transcript
    return 512 + 4 * len(text)
