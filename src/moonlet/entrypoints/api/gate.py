"""What every request passes first: its key is checked, it is counted, it gets its account, and its id is echoed."""

import hashlib
import hmac
from contextlib import suppress
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonlet.entrypoints.api import playground
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.transport import error_response, send_paced
from moonlet.inputs.budget import MemoryBudget

_OPEN_PATHS = ("/health", "/ping", *playground.FILES)
_KEY_PROTOCOL = "openai-insecure-api-key."  # a browser can set no header on a WebSocket, so it offers a subprotocol
_WRONG_KEY = ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

caller = ContextVar("caller", default=b"")  # the digest of the key that the request in hand was admitted with


class Gate:
    def __init__(self, app: ASGIApp, options: ServerOptions, budget: MemoryBudget) -> None:
        self._app, self._digests = app, [_digest(key.encode()) for key in options.api_key]
        self._room, self._patience, self._budget = options.max_open_requests, options.client_timeout, budget
        self._origins = options.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and (error := self._websocket_refusal(scope)):
            return await error_response(scope["path"], error)(scope, receive, send)
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start" and (id := headers.get("x-request-id")):
                MutableHeaders(scope=message)["x-request-id"] = id
            await (send_paced(send, message, self._patience) if "body" in message else send(message))

        path = scope["path"]
        caller.set(self._known_key(headers))
        if self._digests and path not in _OPEN_PATHS and not caller.get():
            refusal = error_response(path, _WRONG_KEY)
            return await refusal(scope, receive, send_with_id)
        counted = scope["method"] == "POST" and path not in _OPEN_PATHS
        if counted and not self._room:
            refusal = error_response(
                path, ApiError(503, "The server's queue is full (--max-open-requests); try again.")
            )
            refusal.headers["Retry-After"] = "1"
            return await refusal(scope, receive, send_with_id)
        self._room -= counted
        try:
            with self._budget.request(), suppress(ClientDisconnect):
                return await self._app(scope, receive, send_with_id)
        finally:
            self._room += counted

    def _websocket_refusal(self, scope: Scope) -> ApiError | None:
        """CORS does not cover WebSockets, so a page's origin is checked here. The server's own is always allowed."""
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] != headers.get("host") and not {"*", origin} & {*self._origins}:
            return ApiError(403, "Pages of this origin may not connect (--allowed-origins).")
        keys = [name.removeprefix(_KEY_PROTOCOL) for name in scope["subprotocols"] if name.startswith(_KEY_PROTOCOL)]
        return _WRONG_KEY if self._digests and not self._known_key(headers, *keys[:1]) else None

    def _known_key(self, headers: Headers, other_key: str = "") -> bytes:
        """Its digest, or nothing."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""), other_key]
        digests = [_digest(key.encode("latin-1")) for key in offered if key]
        return next((known for each in digests for known in self._digests if hmac.compare_digest(each, known)), b"")


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them tells nothing about a key's."""
    return hashlib.sha256(key).digest()
