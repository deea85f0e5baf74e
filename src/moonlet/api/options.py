"""How the HTTP server behaves. Each field is the flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    dry_run: bool = False
    headless: bool = False

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] = ()
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ("*",)
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    sse_keep_alive_interval: float = 15
    shutdown_timeout: int = 30

    request_memory_bytes: int | None = None
    client_timeout: float = 60
    max_body_bytes: int = 256 * 2**20
    max_json_depth: int = 64
    max_open_requests: int = 1024
    max_n: int = 128
    max_realtime_sessions: int = 128
    realtime_idle_timeout: float = 600
