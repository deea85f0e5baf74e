"""The serving machine's side of the engines that run on others. A connection lasts for one life of one engine."""

import contextlib
import hashlib
import json
import logging
import queue
import socket
import threading
import time
from importlib.metadata import version

from moonlet.common.errors import EngineError, LoadError
from moonlet.distributed.mesh import listen
from moonlet.engine.data_parallel.wire import Wire
from moonlet.engine.messages import CoreInfo, Front, Outputs
from moonlet.engine.process import LEAVING_SECONDS, Link
from moonlet.loading.model_spec import ModelSpec

log = logging.getLogger(__name__)

ADDRESS_FLAG = "--data-parallel-address"
_GREETING_BYTES = 4096
_GREETING_SECONDS = 10


def terms(spec: ModelSpec) -> dict[str, object]:
    """What all machines must have alike."""
    settings, config = spec.settings, json.dumps(spec.checkpoint.config, sort_keys=True)
    return {
        "version of moonlet": version("moonlet"),
        "parallel sizes": [
            settings.parallel.data_parallel_size,
            settings.parallel.tensor_parallel_size,
            settings.parallel.pipeline_parallel_size,
        ],
        "config.json": hashlib.sha256(config.encode()).hexdigest(),
    }


def shift_clock(outputs: Outputs, seconds: float) -> None:
    """Machines do not share a clock, so a time crosses as its distance from now."""
    for id, prefilled in outputs.prefilled.items():
        outputs.prefilled[id] = prefilled._replace(scheduled_at=prefilled.scheduled_at + seconds)


class Listener:
    """Takes the calls of headless machines. A wrong one is turned away, and disturbs nothing."""

    def __init__(self, spec: ModelSpec, engines: list[int]) -> None:
        address, port = spec.settings.parallel.rpc_address, spec.settings.parallel.data_parallel_rpc_port
        self._socket, self._terms = listen(ADDRESS_FLAG, address, port), terms(spec)
        self._calls = {engine: queue.SimpleQueue[Wire | None]() for engine in engines}
        log.warning(f"Waiting at {address} port {port} for these data-parallel ranks: {', '.join(map(str, engines))}.")
        threading.Thread(target=self._accept, name="moonlet-listener", daemon=True).start()

    def call_of(self, engine: int) -> Wire:
        """Waits for it."""
        if not (wire := self._calls[engine].get()):
            raise LoadError("The server is shutting down.")
        return wire

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        for calls in self._calls.values():
            with contextlib.suppress(queue.Empty):
                while True:
                    if wire := calls.get_nowait():
                        wire.close()
            calls.put(None)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, (host, *_) = self._socket.accept()
                threading.Thread(target=self._greet, args=(Wire(connection), host), daemon=True).start()

    def _greet(self, wire: Wire, host: str) -> None:
        (patience := threading.Timer(_GREETING_SECONDS, wire.close)).start()
        with contextlib.suppress(OSError):
            match wire.recv(_GREETING_BYTES):
                case int(engine), dict(theirs):
                    if not (refusal := self._refusal(engine, theirs)):
                        patience.cancel()
                        return self._calls[engine].put(wire)
                    log.warning(f"{host} was turned away. {refusal}")
                    wire.send(EngineError(refusal))
        patience.cancel()
        return wire.close()

    def _refusal(self, engine: int, theirs: dict[str, object]) -> str | None:
        if differing := [name for name, ours in self._terms.items() if theirs.get(name) != ours]:
            return f"Data-parallel rank {engine} and the serving machine differ in their {differing[0]}."
        if engine not in self._calls:
            return f"Data-parallel rank {engine} runs on the serving machine; raise --data-parallel-start-rank."
        return None


class RemoteEngine(Link):
    def __init__(self, wire: Wire, front: Front, orders: object, engine: int) -> None:
        super().__init__(wire, front, orders)
        self._engine = engine

    def close(self) -> None:
        if self.serving:
            self.send(None)
            self.ended.wait(LEAVING_SECONDS)
        self._connection.close()

    def _receive(self) -> CoreInfo | Outputs | EngineError:
        if isinstance(message := super()._receive(), Outputs):
            shift_clock(message, time.monotonic())
        return message

    def _loss(self, error: Exception) -> str:
        return f"The connection to data-parallel rank {self._engine} is lost ({error})."
