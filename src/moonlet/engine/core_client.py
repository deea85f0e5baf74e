"""The front's client for a core in another process. `core_server.py` is the other side.

A server on a GPU gives the core a process of its own, where HTTP and parsing cannot take its GIL. So does every
data-parallel engine.
"""

import contextlib
import queue
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Self

from moonlet.common.errors import EngineError, LoadError, MoonletError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.core_server import HEARTBEAT_SECONDS, CoreServer, shift_clock
from moonlet.engine.messages import AddRequest, Command, CoreInfo, EngineCoreOutputs, Front
from moonlet.ipc.fork_server import ForkedProcess
from moonlet.ipc.process import ChildProcess
from moonlet.ipc.rpc import Connection, remote

CORE_PROGRAM = "moonlet.engine.core_server:EngineCoreProc"
SHUTDOWN_SECONDS = 30  # for the ranks to end in order
# Beats are counted, and not timed, so that a machine that was suspended as a whole has missed none.
_SUSPECT_BEATS = 3
_HUNG_BEATS = 15


class _Shutdown(NamedTuple):
    abort_reason: str | None = None  # None asks for an orderly end


class RemoteCore(ABC):
    """A `CoreClient` whose core is at the other end of a connection."""

    info: CoreInfo

    def __init__(self, connection: Connection, front: Front, name: str) -> None:
        """`name` is what errors call the core."""
        connection.target = self
        self._connection = connection
        self._front = front
        self._name = name
        self._outbox = queue.SimpleQueue[Command | _Shutdown]()
        self._serving = False
        self._stopped = threading.Event()
        self._early_stop: EngineError | None = None
        self._missed_beats = 0

    def load(self, settings: EngineConfig, process: ProcessRank) -> Self:
        """Returns once the model is loaded, or raises what loading raised."""
        try:
            self.info = self._wait_for(self._connection.call(CoreServer.load, settings, process))
        except BaseException:
            self.close()
            raise
        self._serving = True
        for job in self._read, self._write, self._count_missed_beats:
            threading.Thread(target=job, name="moonlet-core-client", daemon=True).start()
        return self

    @property
    def responsive(self) -> bool:
        return self._missed_beats < _SUSPECT_BEATS

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def abort(self, reason: str) -> None:
        self._front.stop(EngineError(reason))
        self._outbox.put(_Shutdown(reason))

    def begin_shutdown(self) -> None:
        self._outbox.put(_Shutdown())

    def close(self) -> None:
        """Any thread may call this, also during loading."""
        self.begin_shutdown()
        self._disconnect(SHUTDOWN_SECONDS if self._serving else 0)

    @remote
    def receive_outputs(self, outputs: EngineCoreOutputs) -> None:
        self._missed_beats = 0
        shift_clock(outputs, time.monotonic())
        self._front.deliver(outputs)

    @remote
    def receive_stop(self, reason: EngineError) -> None:
        if self._serving:
            self._stop(reason)
        else:  # the reply to `load` is still to come, and usually brings the same reason
            self._early_stop = reason

    @remote
    def receive_heartbeat(self) -> None:
        self._missed_beats = 0

    @abstractmethod
    def _disconnect(self, grace_seconds: float) -> None:
        """Gives the core so long to end by itself."""

    @abstractmethod
    def _describe_loss(self, error: OSError) -> str: ...

    def _wait_for(self, loading: Future[CoreInfo]) -> CoreInfo:
        try:
            info = self._connection.wait(loading)
        except MoonletError as error:
            raise LoadError(str(error)) from None
        except OSError as error:
            raise LoadError(str(self._early_stop or self._describe_loss(error))) from None
        if self._early_stop:
            raise LoadError(str(self._early_stop))
        return info

    def _stop(self, reason: EngineError) -> None:
        if not self._stopped.is_set():
            self._front.stop(reason)
            self._stopped.set()

    def _read(self) -> None:
        try:
            error = self._connection.serve()
        except MoonletError as unreadable:
            self._stop(EngineError(str(unreadable)))
            self._disconnect(0)
        else:
            assert error
            self._stop(EngineError(self._describe_loss(error)))

    def _count_missed_beats(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            self._missed_beats += 1
            if self._missed_beats > _HUNG_BEATS:
                self._stop(EngineError(f"{self._name} has not answered for {_HUNG_BEATS * HEARTBEAT_SECONDS:g} s."))
                self._disconnect(0)

    def _write(self) -> None:
        """Runs on a thread, since a prompt's media may take a while to send. What gathers meanwhile goes together."""
        gathered: list[Command] = []
        with contextlib.suppress(OSError):  # the reader reports the lost connection
            while True:
                item = self._outbox.get()
                if not isinstance(item, AddRequest | _Shutdown):
                    gathered.append(item)
                    if not self._outbox.empty():
                        continue
                if gathered:
                    self._connection.notify(CoreServer.send, gathered)
                    gathered = []
                if isinstance(item, AddRequest):
                    added = self._connection.call(CoreServer.add, item)
                    added.add_done_callback(partial(self._check_added, item.ids))
                if isinstance(item, _Shutdown):
                    self._send_shutdown(item)
                    return
                del item  # or a prompt's media would stay in memory until the next command

    def _send_shutdown(self, shutdown: _Shutdown) -> None:
        if shutdown.abort_reason is None:
            self._connection.notify(CoreServer.shutdown)
        else:
            self._connection.notify(CoreServer.abort, shutdown.abort_reason)

    def _check_added(self, ids: range, added: Future[None]) -> None:
        error = added.exception()
        if isinstance(error, MoonletError):
            self._front.deliver(EngineCoreOutputs(failures=dict.fromkeys(ids, EngineError(str(error)))))


class EngineProcess(RemoteCore):
    """A core in a child process."""

    def __init__(self, front: Front, name: str = "The engine's process", child: ForkedProcess | None = None) -> None:
        """`child` is a process that already runs `CORE_PROGRAM`. Without one, a new one is started."""
        self.child = child or ChildProcess(CORE_PROGRAM)
        super().__init__(self.child.connection, front, name)

    def _disconnect(self, grace_seconds: float) -> None:
        self.child.close(grace_seconds)

    def _describe_loss(self, error: OSError) -> str:
        return f"{self._name} died ({self.child.describe_exit()})."
