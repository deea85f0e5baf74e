"""Lets a stream write to its connection without a task.

Through ASGI, a token passes a task, several generators, each middleware and h11. With hundreds of streams that takes
longer than a GPU's step. So a stream in full flow writes its chunks straight to the connection. Its start and its end
go through ASGI, as does everything for a client that does not keep up.
"""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

_TRANSPORT = "moonlet.transport"


class HttpProtocol(H11Protocol):
    """uvicorn's own protocol, which also puts the connection's transport in the state of each request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, _TRANSPORT: transport}


def chunked_transport(scope: Scope) -> asyncio.WriteTransport | None:
    """Returns the request's transport if the body of a streamed response goes over it in HTTP/1.1's chunks.

    h11 keeps no count of such chunks, so it does not miss those that pass it by.
    """
    transport: asyncio.WriteTransport | None = scope.get("state", {}).get(_TRANSPORT)
    if transport is None or scope["http_version"] != "1.1" or scope["method"] == "HEAD":
        return None
    return transport
