"""A machine that runs some of the data-parallel engines, and passes messages between them and the serving machine."""

import contextlib
import queue
import socket
import threading
import time

from moonlet.common.errors import EngineError, LoadError, MoonletError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.mesh import reach
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.data_parallel.remote import shift_clock, terms
from moonlet.engine.data_parallel.router import free_memory
from moonlet.engine.data_parallel.wire import Wire
from moonlet.engine.messages import Outputs
from moonlet.engine.process import EngineProcess
from moonlet.loading.model_spec import ModelSpec


def serve_headless(settings: EngineConfig) -> None:
    """Returns once the serving machine has shut down in order."""
    memory, spec, outcomes = free_memory(), ModelSpec.of(settings), queue.SimpleQueue[Exception | None]()

    def keep(engine: int) -> None:
        try:
            _keep(spec, engine, memory)
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    for engine in settings.parallel.local_engines:
        threading.Thread(target=keep, args=(engine,), daemon=True).start()
    for _ in settings.parallel.local_engines:
        if error := outcomes.get():
            raise error


def _keep(spec: ModelSpec, engine: int, memory: int | None) -> None:
    """After each life of the engine it calls again. The serving machine answers if there is to be another."""
    own, place = spec.settings, (spec.settings.parallel.rpc_address, spec.settings.parallel.data_parallel_rpc_port)
    connection, fault = reach("the serving machine", *place), EngineError("The serving machine is gone.")
    with contextlib.suppress(OSError):
        while True:
            with contextlib.closing(wire := Wire(connection)):
                wire.send((engine, terms(spec)))
                if isinstance(orders := wire.recv(), EngineError):
                    raise LoadError(str(orders))
                settings = own.following(orders[0])
                process = ProcessRank.of_engine(settings, engine, place[0], orders[1], memory)
                if not (reason := _Relay(wire).run(settings, process)):
                    return
            fault = reason
            connection = socket.create_connection(place, 5)
    raise fault


class _Relay:
    """Stands for the front."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._reasons = wire, queue.SimpleQueue[EngineError]()
        self.stop = self._reasons.put
        self._farewells: list[str | None] = []  # a reason to abort, or None for an orderly end

    def run(self, settings: EngineConfig, process: ProcessRank) -> EngineError | None:
        """One life of an engine. Returns why it ended, unless the front asked for that in order."""
        with contextlib.closing(engine := EngineProcess(settings, self, process)):
            threading.Thread(target=self._listen, args=(engine,), daemon=True).start()
            try:
                self._tell(engine.loaded().info)
            except MoonletError as error:
                self.stop(EngineError(str(error)))
            reason = self._reasons.get()
            dismissed = self._farewells[:1] == [None]  # before the front hears, since it then says so in any case
            self._tell(reason)
        return None if dismissed else reason

    def deliver(self, outputs: Outputs) -> None:
        shift_clock(outputs, -time.monotonic())
        self._tell(outputs)

    def _tell(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the listener tells of that
            self._wire.send(message)

    def _listen(self, engine: EngineProcess) -> None:
        with contextlib.suppress(OSError):
            while True:
                for command in self._wire.recv():
                    if isinstance(command, str | None):
                        self._farewells.append(command)
                    engine.send(command)
        self.stop(EngineError("The serving machine is gone."))
        engine.close()
