"""What every request passes first: its key is checked, it is counted, it gets its account, and its id is echoed."""

import hashlib
import hmac
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonlet.api import playground
from moonlet.api.errors import ApiError
from moonlet.api.options import ServerOptions
from moonlet.api.transport import error_response, send_paced
from moonlet.budget import MemoryBudget

_OPEN_PATHS = ("/health", "/ping", *playground.FILES)


class Gate:
    def __init__(self, app: ASGIApp, options: ServerOptions, budget: MemoryBudget) -> None:
        self._app, self._digests = app, [_digest(key.encode()) for key in options.api_key]
        self._room, self._patience, self._budget = options.max_open_requests, options.client_timeout, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start" and (id := headers.get("x-request-id")):
                MutableHeaders(scope=message)["x-request-id"] = id
            await (send_paced(send, message, self._patience) if "body" in message else send(message))

        path = scope["path"]
        if self._digests and path not in _OPEN_PATHS and not self._admits(headers):
            refusal = error_response(path, ApiError(401, "The API key is missing or wrong.", code="invalid_api_key"))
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

    def _admits(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered if key]
        return any(hmac.compare_digest(digest, known) for digest in digests for known in self._digests)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them tells nothing about a key's."""
    return hashlib.sha256(key).digest()
