"""The program of each of several API processes. It serves the connections that the coordinator hands to it."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import socket
import threading
from typing import NamedTuple, Protocol

from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.api import logs
from moonlet.entrypoints.api.http_protocol import HttpProtocol
from moonlet.entrypoints.api.http_server import DrainingServer, start_collecting_garbage
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.processes.metric_totals import FamilyValues, read_metrics
from moonlet.entrypoints.api.processes.remote_engine import RemoteEngine
from moonlet.entrypoints.api.processes.remote_state import RemoteState
from moonlet.entrypoints.api.processes.sockets import FOR_CORE, CoordinatorCalls, open_channel, receive_socket
from moonlet.entrypoints.api.served_models import ServedModels, SingleModel
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.tls import tls_context
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.rpc import Connection, remote

log = logging.getLogger(__name__)

API_PROGRAM = "moonlet.entrypoints.api.processes.api_process:ApiProcess"


class ApiSetup(NamedTuple):
    settings: EngineConfig
    options: ServerOptions
    loaded_at: int


class RemoteCoordinator(Protocol):
    """The call that goes from an API process to the coordinator on their first connection."""

    def receive_heartbeat(self, closed_connections: int) -> None: ...


class ApiProcess:
    """The main thread answers the coordinator. uvicorn has another, and so leaves the signals to the coordinator."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @remote
    def start(self, setup: ApiSetup) -> None:
        """The socket that carries all further sockets follows this call."""
        assert isinstance(self._connection.channel, SocketChannel)
        carrier, _ = receive_socket(self._connection.channel.socket)
        options = setup.options
        logs.configure(options)
        gc.disable()  # loading makes many objects, and little garbage
        coordinator = CoordinatorCalls(carrier)
        to_core = open_channel(carrier, FOR_CORE)
        engine = RemoteEngine(setup.settings, to_core, coordinator, options.allow_runtime_lora_updating)
        self._shared = RemoteState(options, coordinator)
        service = Service(engine, options, self._shared)
        service.loaded_at = setup.loaded_at
        self._server = _HandedServer(SingleModel(service), carrier, self._connection)
        start_collecting_garbage(freeze=True)
        threading.Thread(target=self._serve_and_exit, name="moonlet-http", daemon=True).start()

    @remote
    def metrics(self) -> list[FamilyValues]:
        return read_metrics(self._shared.metrics.registry)

    @remote
    def load(self) -> int:
        return self._shared.load

    @remote
    def drain(self) -> None:
        """The process ends once its requests have. If they take too long, the coordinator stops the engine."""
        self._server.should_exit = True

    def _serve_and_exit(self) -> None:
        status = 1
        try:
            self._server.run(sockets=[])
            status = 1 if self._server.fault else 0
        except BaseException:
            log.exception("An API process has failed.")
        finally:
            os._exit(status)


class _HandedServer(DrainingServer):
    """It has no listening socket of its own."""

    def __init__(self, models: ServedModels, carrier: socket.socket, coordinator: Connection) -> None:
        super().__init__(models, tls_context(models.shared.options), shutdown_timeout=math.inf)
        self._carrier = carrier
        self._coordinator = coordinator
        self._opening: set[asyncio.Task[None]] = set()  # those connections may be in their TLS handshake
        self._num_received = 0
        self._reported_closed = 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive_clients, args=(loop,), name="moonlet-clients", daemon=True).start()

    async def on_tick(self, counter: int) -> bool:
        num_closed = self._num_received - len(self._opening) - len(self.server_state.connections)
        if num_closed != self._reported_closed or counter % 10 == 0:
            self._reported_closed = num_closed
            self._coordinator.notify(RemoteCoordinator.receive_heartbeat, num_closed)
        return await super().on_tick(counter)

    def _receive_clients(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the coordinator has gone, or the loop has closed
            while True:
                client, _ = receive_socket(self._carrier)
                loop.call_soon_threadsafe(self._take_client, client)

    def _take_client(self, client: socket.socket) -> None:
        self._num_received += 1
        if self.should_exit:
            client.close()
            return
        task = asyncio.create_task(self._open(client))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        def new_protocol() -> HttpProtocol:
            return HttpProtocol(self.config, self.server_state, self.lifespan.state)

        with contextlib.suppress(OSError):  # as when a TLS handshake fails. asyncio has closed the socket
            await asyncio.get_running_loop().connect_accepted_socket(new_protocol, client, ssl=self.config.ssl)
