"""The coordinator's handle on one API process, with the threads that serve it."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from moonlet.engine.relay import Loans
from moonlet.entrypoints.api.processes.api_process import ApiProcess, ApiSetup
from moonlet.entrypoints.api.processes.engine_server import EngineServer, RelayServer
from moonlet.entrypoints.api.processes.metric_totals import FamilyValues
from moonlet.entrypoints.api.processes.sockets import (
    FOR_CORE,
    FOR_HTTP,
    FOR_SOCKETS,
    open_channel,
    receive_socket,
    send_socket,
)
from moonlet.entrypoints.api.processes.state_server import AllProcesses, StateServer
from moonlet.entrypoints.api.service import Service
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.fork_server import ForkedProcess
from moonlet.ipc.rpc import Connection, remote


class _CallServer(StateServer, EngineServer):
    """All that an API process may ask of the coordinator."""

    def __init__(self, service: Service, processes: AllProcesses, loans: Loans) -> None:
        StateServer.__init__(self, service.shared, processes)
        EngineServer.__init__(self, service.engine, loans)


class ApiProcessClient:
    def __init__(self, child: ForkedProcess, setup: ApiSetup, service: Service, processes: AllProcesses) -> None:
        """`child` runs `API_PROGRAM`. It is ready once `started` is done."""
        self.child = child
        self.has_ended = False
        self.starting_ticks = 0
        self.silent_ticks = 0  # the coordinator counts them up, and each heartbeat resets them
        self.last_metrics: list[FamilyValues] = []
        self.last_handed_at = 0.0  # by `time.monotonic`
        self._num_handed = 0
        self._num_closed = 0
        self._engine = service.engine
        self._loans = Loans()
        self._calls = _CallServer(service, processes, self._loans)

        child.connection.target = self
        self.started: Future[None] = child.connection.call(ApiProcess.start, setup)
        self._carrier = open_channel(child.channel.socket, FOR_SOCKETS)
        _start_thread(self._watch)
        _start_thread(self._serve_new_sockets)

    @property
    def is_serving(self) -> bool:
        return self.started.done() and not self.started.exception() and not self.has_ended

    @property
    def open_connections(self) -> int:
        """Those that have closed since the last heartbeat still count."""
        return self._num_handed - self._num_closed

    def hand_over(self, client: socket.socket) -> None:
        """Raises an `OSError` if the process has died, or has stopped taking connections."""
        send_socket(self._carrier.socket, client, FOR_HTTP, wait=False)
        self._num_handed += 1
        self.last_handed_at = time.monotonic()

    def drain(self) -> None:
        with contextlib.suppress(OSError):
            self.child.connection.notify(ApiProcess.drain)

    def close(self, grace_seconds: float = 0) -> None:
        """Kills the process unless it ends in time, and frees all that it held."""
        self.child.close(grace_seconds)
        self._carrier.close()
        self._calls.close()

    @remote
    def receive_heartbeat(self, closed_connections: int) -> None:
        self.silent_ticks = 0
        self._num_closed = closed_connections

    def _watch(self) -> None:
        try:
            self.child.connection.serve()
        finally:
            self.has_ended = True

    def _serve_new_sockets(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _start_thread(self._serve, *receive_socket(self._carrier.socket))

    def _serve(self, received: socket.socket, purpose: bytes) -> None:
        with contextlib.closing(SocketChannel(received)) as channel:
            if purpose == FOR_CORE:
                RelayServer(Connection(channel), self._engine, self._loans).serve()
            else:
                Connection(channel, self._calls).serve()


def _start_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="moonlet-api-process", daemon=True).start()
