"""Serves an engine's core to a front that is in another process. `core_client.py` is the other side."""

import contextlib
import gc
import threading
import time
from abc import ABC, abstractmethod
from typing import Protocol

from moonlet.common.errors import EngineError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.distributed.watch import STALLED_SECONDS
from moonlet.engine.loop import EngineLoop
from moonlet.engine.messages import AddRequest, Command, CoreClient, CoreInfo, EngineCoreOutputs
from moonlet.ipc.rpc import Connection, remote
from moonlet.loading.model_spec import ModelSpec

HEARTBEAT_SECONDS = 1.0


class RemoteFront(Protocol):
    """The calls that go from the core's process to the front."""

    def receive_outputs(self, outputs: EngineCoreOutputs) -> None: ...

    def receive_stop(self, reason: EngineError) -> None: ...

    def receive_heartbeat(self) -> None: ...


class CoreServer(ABC):
    """Passes the front's calls to a core, and is that core's `Front`."""

    _core: CoreClient

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.shut_down = False  # whether the front has asked for an orderly end

    @abstractmethod
    def _start_core(self, settings: EngineConfig, process: ProcessRank) -> CoreClient:
        """Returns once the model is loaded."""

    @abstractmethod
    def _is_responsive(self) -> bool:
        """The heartbeat stops while this is false, and the front then gives the core up."""

    @abstractmethod
    def _on_front_lost(self) -> None: ...

    @remote
    def load(self, settings: EngineConfig, process: ProcessRank) -> CoreInfo:
        threading.Thread(target=self._send_heartbeats, name="moonlet-heartbeat", daemon=True).start()
        self._core = self._start_core(settings, process)
        return self._core.info

    @remote
    def add(self, command: AddRequest) -> None:
        """Unlike `send`, this is called for a reply, so that a request that cannot be decoded fails alone."""
        self._core.send(command)

    @remote
    def send(self, commands: list[Command]) -> None:
        for command in commands:
            self._core.send(command)

    @remote
    def abort(self, reason: str) -> None:
        self._core.abort(reason)
        self._connection.stop_serving()

    @remote
    def shutdown(self) -> None:
        self.shut_down = True
        self._core.close()
        self._connection.stop_serving()

    def deliver(self, outputs: EngineCoreOutputs) -> None:
        """This waits if the front is far behind, which keeps the core from running away from it."""
        shift_clock(outputs, -time.monotonic())
        with contextlib.suppress(OSError):  # the thread that serves the connection notices its loss
            self._connection.notify(RemoteFront.receive_outputs, outputs)

    def stop(self, reason: EngineError) -> None:
        with contextlib.suppress(OSError):
            self._connection.notify(RemoteFront.receive_stop, reason)

    def _send_heartbeats(self) -> None:
        try:
            while True:
                if self._is_responsive():
                    self._connection.notify(RemoteFront.receive_heartbeat)
                time.sleep(HEARTBEAT_SECONDS)
        except OSError:
            self._on_front_lost()


class EngineCoreProc(CoreServer):
    """Runs the core in this process, which `EngineProcess` has started."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._loop: EngineLoop | None = None
        self._cpu_seconds: float | None = None
        self._stalled_beats = 0

    def _start_core(self, settings: EngineConfig, process: ProcessRank) -> CoreClient:
        self._loop = EngineLoop(ModelSpec.of(settings), self, process)
        gc.freeze()  # so that collections, which pause every stream, skip all that was loaded
        return self._loop

    def _is_responsive(self) -> bool:
        """A core has stalled if it has had work for some time and has not used the processor."""
        previous = self._cpu_seconds
        self._cpu_seconds = self._loop.busy_cpu_seconds() if self._loop else None
        stalled = previous is not None and previous == self._cpu_seconds
        self._stalled_beats = self._stalled_beats + 1 if stalled else 0
        return self._stalled_beats * HEARTBEAT_SECONDS < STALLED_SECONDS

    def _on_front_lost(self) -> None:
        """There is nothing to do, since a child process ends with its parent."""


def shift_clock(outputs: EngineCoreOutputs, seconds: float) -> None:
    """Machines do not share a clock, so a time crosses a connection as its distance from now."""
    for id, prefilled in outputs.prefilled.items():
        outputs.prefilled[id] = prefilled._replace(scheduled_at=prefilled.scheduled_at + seconds)
