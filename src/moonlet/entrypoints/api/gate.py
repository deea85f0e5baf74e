"""The middleware that admits a request: first by the page that sent it, then by its key and the server's limits."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonlet.entrypoints.api import playground
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.origins import OriginPolicy
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.served_models import holding_models
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.tenants import NO_KEY, acting_for
from moonlet.entrypoints.api.transport import error_response, send_paced

_PUBLIC_PATHS = ("/health", "/ping", *playground.FILES)
# The requests that wait for a paused engine may fill the server, and must not keep out those that would let them run.
_RESUMING_PATHS = (
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/update_weights",
    "/update_weight_version",
    "/v1/unload_lora_adapter",
    "/v1/load_lora_adapter",
    "/load_lora_adapter",
)
# A browser can set no header on a WebSocket, so it offers its key as a subprotocol.
_KEY_SUBPROTOCOL = "openai-insecure-api-key."


class OriginGate:
    """Refuses foreign pages, and gives the others their CORS headers. It comes first, as a preflight carries no key."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._policy = OriginPolicy(options.allowed_origins, options.host, has_keys=bool(options.api_key))
        self._app = _Cors(
            app,
            allow_origins=["*"] if self._policy.allows_all else [],
            allow_origin_regex=".*",  # whatever gets that far has passed the policy
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] != "lifespan":
            local_address, _ = scope.get("server") or ("", None)
            refusal = self._policy.refusal(Headers(scope=scope), local_address)
        app = error_response(scope["path"], ApiError(403, refusal)) if refusal else self._app
        await app(scope, receive, send)


class _Cors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        """A browser does not show why a preflight failed, so the log must."""
        response = super().preflight_response(request_headers)
        if response.status_code >= 400:
            current_record().error = bytes(response.body).decode()
        return response


class Gate:
    """Checks the API key, and runs the request as that key's tenant, within the server's limits."""

    def __init__(self, app: ASGIApp, shared: SharedState) -> None:
        self._app = app
        self._shared = shared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        is_http = scope["type"] == "http"
        if is_http:
            send = self._http_sender(scope, send)
        with suppress(ClientDisconnect), ExitStack() as admission:
            app = self._app
            try:
                tenant = self._authenticate(scope)
                admission.enter_context(acting_for(tenant))
                admission.enter_context(holding_models(is_session=not is_http))
                if is_http:  # a WebSocket has a limit of its own, and takes memory for each event
                    if _counts_as_open(scope):
                        admission.enter_context(self._shared.open_requests.slot())
                    admission.enter_context(self._shared.budget.request(tenant, has_model=False))
            except ApiError as error:
                app = _refusal(scope["path"], error)
            await app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> str:
        tenant = self._shared.tenants.authenticate(key.encode("latin-1") for key in _offered_keys(scope) if key)
        if tenant is not None:
            return tenant
        if scope["path"] in _PUBLIC_PATHS:
            return NO_KEY
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _http_sender(self, scope: Scope, send: Send) -> Send:
        """Return a `send` that echoes the client's request id, and gives up on a client that does not read."""
        request_id = Headers(scope=scope).get("x-request-id")

        async def send_http(message: Message) -> None:
            if message["type"] == "http.response.body":
                await send_paced(send, message, self._shared.options.client_timeout)
                return
            if request_id and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        return send_http


def _offered_keys(scope: Scope) -> Iterator[str]:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield token.strip()
    yield headers.get("x-api-key", "")
    # Only the first is tried, so that one handshake cannot test a list of guesses.
    subprotocol = next((name for name in scope.get("subprotocols", ()) if name.startswith(_KEY_SUBPROTOCOL)), "")
    yield subprotocol.removeprefix(_KEY_SUBPROTOCOL)


def _counts_as_open(scope: Scope) -> bool:
    """Probes and the other small GETs are answered at once, also when the server is full."""
    if scope["path"] in _PUBLIC_PATHS or scope["path"] in _RESUMING_PATHS:
        return False
    return scope["method"] == "POST" or scope["path"].startswith("/v1/responses/")


def _refusal(path: str, error: ApiError) -> Response:
    response = error_response(path, error)
    if error.status == 503:
        response.headers["Retry-After"] = "1"
    return response
