"""Runs the application under uvicorn, and ends it in order."""

import asyncio
import gc
import math
import signal
import socket
import ssl
import time
from types import FrameType

import uvicorn

from moonlet.common.errors import EngineError
from moonlet.entrypoints.api.app import build_app
from moonlet.entrypoints.api.http_protocol import HttpProtocol
from moonlet.entrypoints.api.served_models import ServedModels

BACKLOG = 2048  # connections that wait to be accepted
# How long /health reports a dead engine before the process exits, and how long clients get to read their errors.
FAILING_SECONDS = 3
# The collector runs after this many new objects. A step makes some for each stream, and should not set it off.
_YOUNG_OBJECTS = 5000


class DrainingServer(uvicorn.Server):
    """After SIGTERM, running requests get `shutdown_timeout` seconds. Then, or on Ctrl-C, they end with an error."""

    def __init__(self, models: ServedModels, tls: ssl.SSLContext | None, shutdown_timeout: float) -> None:
        config = uvicorn.Config(
            build_app(models),
            http=HttpProtocol,
            log_config=None,
            log_level=models.shared.options.uvicorn_log_level or "warning",
            access_log=False,
            timeout_graceful_shutdown=None,
            ws_per_message_deflate=False,  # sound hardly compresses, and trying would take the model's cores
            backlog=BACKLOG,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._models = models
        self._shutdown_timeout = shutdown_timeout
        self._interrupted = False
        self._exit_at = math.inf
        self.fault: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._interrupted = True
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and exits when it returns True."""
        if counter % 10 == 5 and not self.server_state.tasks:
            for service in self._models.loaded:
                if "generate" in service.engine.tasks:
                    service.engine.intake.grammars.prepare()  # an idle server gets ready for its first grammar
        if not self.fault and self._models.stopped:
            self.fault = self._models.stopped
            self._exit_at = time.monotonic() + FAILING_SECONDS
        return await super().on_tick(counter) or time.monotonic() > self._exit_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.ensure_future(super().shutdown(sockets))
        deadline = time.monotonic() + self._shutdown_timeout
        while not (draining.done() or self._interrupted or self._models.stopped) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        if not draining.done():
            await self._models.abort(shutdown_reason(self._interrupted))
            await asyncio.wait([draining], timeout=FAILING_SECONDS)
            # The clients that remain do not read their error, or are still sending.
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([draining], timeout=FAILING_SECONDS)
        # The engines are closed here, because uvicorn goes on to raise its signal again.
        await asyncio.to_thread(self._models.close)


def shutdown_reason(interrupted: bool) -> str:
    return "The server was interrupted." if interrupted else "The server is shutting down."


def start_collecting_garbage(freeze: bool) -> None:
    """With `freeze`, collections skip all that has been loaded so far. Each of them pauses every stream."""
    if freeze:
        gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()
