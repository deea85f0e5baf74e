"""A machine that runs some of the data-parallel engines, and passes messages between them and the serving machine."""

import contextlib
import queue
import socket
import threading

from moonlet.common.errors import EngineError, MoonletError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.distributed.rendezvous import connect
from moonlet.engine.core_client import EngineProcess
from moonlet.engine.core_server import CoreServer
from moonlet.engine.data_parallel.remote import Handshake, shared_facts, tcp_channel
from moonlet.engine.data_parallel.router import free_memory, process_name
from moonlet.engine.messages import CoreClient
from moonlet.ipc.rpc import Connection
from moonlet.loading.model_spec import ModelSpec


def serve_headless(settings: EngineConfig) -> None:
    """Returns once the serving machine has shut down in order."""
    memory = free_memory()
    spec = ModelSpec.of(settings)
    outcomes = queue.SimpleQueue[Exception | None]()

    def supervise(engine: int) -> None:
        try:
            _supervise(spec, engine, memory)
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    for engine in settings.parallel.local_engines:
        threading.Thread(target=supervise, args=(engine,), daemon=True).start()
    for _ in settings.parallel.local_engines:
        error = outcomes.get()
        if error:
            raise error


def _supervise(spec: ModelSpec, engine: int, memory: int | None) -> None:
    """Connects again each time that the engine stops. The serving machine answers if it wants the engine restarted."""
    parallel = spec.settings.parallel
    address = parallel.rpc_address, parallel.data_parallel_rpc_port
    connected = connect("the serving machine", *address)
    failure: MoonletError = EngineError("The serving machine is gone.")
    with contextlib.suppress(OSError):
        while True:
            with contextlib.closing(tcp_channel(connected)) as channel:
                connection = Connection(channel)
                relay = _Relay(connection, spec.settings, engine, memory)
                connection.target = relay
                connection.wait(connection.call(Handshake.join, engine, shared_facts(spec)))
                with contextlib.closing(relay):
                    connection.serve()
            if relay.shut_down and not relay.failure:
                return
            failure = relay.failure or failure
            connected = socket.create_connection(address, 5)
    raise failure


class _Relay(CoreServer):
    """Serves the core of a child process to the serving machine, until that core stops."""

    def __init__(self, connection: Connection, settings: EngineConfig, engine: int, memory: int | None) -> None:
        super().__init__(connection)
        self._local_settings = settings
        self._engine = engine
        self._memory = memory
        self._process: EngineProcess | None = None
        self.failure: MoonletError | None = None  # why the core stopped, if the serving machine had not asked for that

    def stop(self, reason: EngineError) -> None:
        if not self.shut_down:
            self.failure = self.failure or reason
        super().stop(reason)

    def close(self) -> None:
        if self._process:
            self._process.close()

    def _start_core(self, settings: EngineConfig, process: ProcessRank) -> CoreClient:
        """Of the serving machine's `process`, only the port of its store holds here."""
        settings = self._local_settings.following(settings)
        process = ProcessRank.of_engine(
            settings, self._engine, settings.parallel.rpc_address, process.port, self._memory
        )
        self._process = EngineProcess(self, process_name(settings, self._engine))
        try:
            return self._process.load(settings, process)
        except MoonletError as error:
            self.failure = self.failure or error
            raise

    def _is_responsive(self) -> bool:
        return self._process is None or self._process.responsive

    def _on_front_lost(self) -> None:
        """While the model loads, nothing else would notice."""
        self.stop(EngineError("The serving machine is gone."))
        self.close()
