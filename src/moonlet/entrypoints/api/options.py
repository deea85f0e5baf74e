"""How the HTTP server behaves. Each field is the flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.entrypoints.api.origins import check_allowed_origins, is_loopback

_CHOICES: dict[str, Sequence[object]] = {
    "ssl_cert_reqs": (0, 1, 2),
    "log_format": ("text", "json"),
    "uvicorn_log_level": (None, "trace", "debug", "info", "warning", "error", "critical"),
}


class ModelEntry(NamedTuple):
    """One of several models."""

    settings: EngineConfig
    names: Sequence[str]  # replies carry the first
    max_length: int | None = None  # the server's --max-model-len, which is only a bound for each model

    @property
    def offered_names(self) -> list[str]:
        """Its own names, and those of its adapters."""
        return [*self.names, *self.settings.lora.modules]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    dry_run: bool = False
    headless: bool = False

    host: str = "127.0.0.1"
    port: int = 8000
    api_server_count: int = 1
    served_model_name: Sequence[str] = ()
    api_key: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    root_path: str | None = None
    disable_fastapi_docs: bool = False
    allowed_origins: Sequence[str] | None = None  # `OriginPolicy` has the default, which depends on `api_key`
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    sse_keep_alive_interval: float = 15
    enable_force_include_usage: bool = False
    return_tokens_as_token_ids: bool = False
    shutdown_timeout: int = 30
    allow_runtime_lora_updating: bool = False
    server_dev_mode: bool = False

    memory_limit: int | None = None
    enable_model_management: bool = False

    log_format: str = "text"
    uvicorn_log_level: str | None = None
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: str = "/health,/ping,/metrics,/load"
    enable_log_requests: bool = False
    max_log_len: int = 0
    otlp_traces_endpoint: str | None = None

    request_memory_bytes: int | None = None
    client_timeout: float = 60
    max_body_bytes: int = 256 * 2**20
    max_json_depth: int = 64
    max_open_requests: int = 1024
    max_n: int = 128
    max_realtime_sessions: int = 128
    realtime_idle_timeout: float = 600
    response_store_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                listed = ", ".join(str(choice) for choice in choices if choice is not None)
                raise LoadError(f"{flag_name(name)} must be one of {listed}, not {value!r}.")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise LoadError("The other --ssl flags need --ssl-certfile; without it the server would speak plain HTTP.")
        check_allowed_origins(self.allowed_origins or ())
        if self.enable_model_management and not self.api_key and not is_loopback(self.host):
            raise LoadError("--enable-model-management needs an --api-key, unless the server listens on loopback.")

    @property
    def quiet_paths(self) -> list[str]:
        """The paths whose requests get no log line."""
        return self.disable_access_log_for_endpoints.replace(",", " ").split()
