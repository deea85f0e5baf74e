"""The core in a process of its own, where HTTP and parsing cannot take its GIL. A server does this on a GPU.

The two are joined by a private pair of sockets, which is the one place where moonlet pickles.
"""

import contextlib
import multiprocessing
import queue
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from typing import Any, Protocol, Self

from moonlet.common.errors import EngineError, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.messages import Command, CoreInfo, Front, Outputs

LEAVING_SECONDS = 30  # for the ranks to end in order


class _Connection(Protocol):
    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any: ...

    def close(self) -> None: ...


class Link(ABC):
    """The client of a core at the other end of a connection."""

    info: CoreInfo

    def __init__(self, connection: _Connection, front: Front, orders: object) -> None:
        self._connection, self._front, self._orders = connection, front, orders
        # A string is the reason to abort, and None asks for an orderly end.
        self._outbox: queue.SimpleQueue[Command | str | None] = queue.SimpleQueue()
        self.send = self._outbox.put
        self.serving, self.ended = False, threading.Event()

    def loaded(self) -> Self:
        """Returns once the model is loaded, or raises what loading raised."""
        try:
            with contextlib.suppress(OSError):  # reading tells of that
                self._connection.send(self._orders)
            if not isinstance(answer := self._next_word(), CoreInfo):
                raise LoadError(str(answer))
        except BaseException:
            self.close()
            raise
        self.info, self.serving = answer, True
        for job in self._read, self._write:
            threading.Thread(target=job, name="moonlet-engine-link", daemon=True).start()
        return self

    def abort(self, reason: str) -> None:
        self._front.stop(EngineError(reason))
        self.send(reason)

    @abstractmethod
    def close(self) -> None:
        """From any thread, also during loading."""

    @abstractmethod
    def _loss(self, error: Exception) -> str:
        """Why the connection has ended."""

    def _receive(self) -> CoreInfo | Outputs | EngineError:
        try:
            return self._connection.recv()
        except (EOFError, OSError) as error:
            return EngineError(self._loss(error))

    def _next_word(self) -> CoreInfo | EngineError:
        """Outputs are passed on meanwhile. The first may overtake the news that the model is loaded."""
        while isinstance(message := self._receive(), Outputs):
            self._front.deliver(message)
        return message

    def _read(self) -> None:
        self._front.stop(EngineError(str(self._next_word())))
        self.ended.set()

    def _write(self) -> None:
        """On a thread, since a prompt's media may take a while to pass. What has gathered meanwhile goes together."""
        batch: list[Command | str | None] = []
        with contextlib.suppress(OSError):  # the reader tells of that
            while None not in batch:
                batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
                self._connection.send(batch)


class EngineProcess(Link):
    def __init__(self, settings: EngineConfig, front: Front, process: ProcessRank) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            program = [sys.executable, "-P", "-m", "moonlet.engine.process_main", str(theirs.fileno())]
            self._child = subprocess.Popen(program, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._name = f"Rank {process.rank}" if settings.parallel.shares_experts else "The engine's process"
        super().__init__(ours, front, (settings, process))

    def close(self) -> None:
        self.send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(LEAVING_SECONDS * self.serving)
        self._child.kill()
        self._child.wait()

    def _loss(self, error: Exception) -> str:
        status = self._child.wait()
        return f"{self._name} died ({signal.strsignal(-status) if status < 0 else f'status {status}'})."
