"""The serving machine's side of the engines that run on other machines. `headless.py` is the other side.

A headless machine opens a connection for each start of each of its engines.
"""

import contextlib
import hashlib
import json
import logging
import queue
import socket
import threading
from importlib.metadata import version
from typing import NamedTuple

from moonlet.common.errors import LoadError, MoonletError
from moonlet.distributed.rendezvous import listen
from moonlet.engine.core_client import RemoteCore
from moonlet.engine.messages import Front
from moonlet.ipc.channel import MAX_MESSAGE_BYTES, SocketChannel
from moonlet.ipc.rpc import Connection, remote
from moonlet.loading.model_spec import ModelSpec

log = logging.getLogger(__name__)

ADDRESS_FLAG = "--data-parallel-address"
_HANDSHAKE_BYTES = 4096
_HANDSHAKE_SECONDS = 10
_SILENT_SECONDS = 20  # after which the other machine counts as gone. Its kernel answers, however busy its programs are


def shared_facts(spec: ModelSpec) -> dict[str, str]:
    """Returns what all machines must have alike."""
    parallel = spec.settings.parallel
    sizes = parallel.data_parallel_size, parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    config = json.dumps(spec.checkpoint.config, sort_keys=True)
    return {
        "version of moonlet": version("moonlet"),
        "parallel sizes": str(sizes),
        "config.json": hashlib.sha256(config.encode()).hexdigest(),
    }


def tcp_channel(connection: socket.socket) -> SocketChannel:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_SECONDS)
    return SocketChannel(connection)


class Handshake:
    """Answers the first call on a connection."""

    def __init__(self, facts: dict[str, str], remote_engines: list[int], host: str) -> None:
        self._facts = facts
        self._remote_engines = remote_engines
        self._host = host
        self.engine: int | None = None  # set once the caller is accepted

    @remote
    def join(self, engine: int, facts: dict[str, str]) -> None:
        differing = [name for name, ours in self._facts.items() if facts.get(name) != ours]
        if differing:
            refusal = f"Data-parallel rank {engine} and the serving machine differ in their {differing[0]}."
        elif engine not in self._remote_engines:
            refusal = f"Data-parallel rank {engine} runs on the serving machine; raise --data-parallel-start-rank."
        else:
            self.engine = engine
            return
        log.warning(f"{self._host} was turned away. {refusal}")
        raise LoadError(refusal)


class _Joined(NamedTuple):
    channel: SocketChannel
    connection: Connection


class HeadlessListener:
    """Accepts the connections of headless machines. A wrong one is turned away, and disturbs nothing."""

    def __init__(self, spec: ModelSpec, engines: list[int]) -> None:
        address = spec.settings.parallel.rpc_address
        port = spec.settings.parallel.data_parallel_rpc_port
        self._socket = listen(ADDRESS_FLAG, address, port)
        self._facts = shared_facts(spec)
        self._joined = {engine: queue.SimpleQueue[_Joined | None]() for engine in engines}
        log.warning(f"Waiting at {address} port {port} for these data-parallel ranks: {', '.join(map(str, engines))}.")
        threading.Thread(target=self._accept, name="moonlet-listener", daemon=True).start()

    def wait_for(self, engine: int, front: Front) -> "HeadlessEngine":
        joined = self._joined[engine].get()
        if not joined:
            raise LoadError("The server is shutting down.")
        return HeadlessEngine(joined, front, engine)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        for waiting in self._joined.values():
            with contextlib.suppress(queue.Empty):
                while joined := waiting.get_nowait():
                    joined.channel.close()
            waiting.put(None)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, address = self._socket.accept()
                threading.Thread(target=self._shake_hands, args=(connection, address[0]), daemon=True).start()

    def _shake_hands(self, accepted: socket.socket, host: str) -> None:
        channel = tcp_channel(accepted)
        channel.max_bytes = _HANDSHAKE_BYTES
        handshake = Handshake(self._facts, list(self._joined), host)
        connection = Connection(channel, handshake)
        timeout = threading.Timer(_HANDSHAKE_SECONDS, channel.close)
        timeout.start()
        with contextlib.suppress(OSError, MoonletError):
            connection.receive()
        timeout.cancel()
        if handshake.engine is None:
            channel.close()
            return
        channel.max_bytes = MAX_MESSAGE_BYTES
        self._joined[handshake.engine].put(_Joined(channel, connection))


class HeadlessEngine(RemoteCore):
    """A core on another machine."""

    def __init__(self, joined: _Joined, front: Front, engine: int) -> None:
        super().__init__(joined.connection, front, f"Data-parallel rank {engine}")
        self._channel = joined.channel
        self._engine = engine

    def _disconnect(self, grace_seconds: float) -> None:
        self._stopped.wait(grace_seconds)
        self._channel.close()

    def _describe_loss(self, error: OSError) -> str:
        return f"The connection to data-parallel rank {self._engine} is lost ({error})."
