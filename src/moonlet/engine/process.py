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

from moonlet.engine.messages import Command, CoreInfo, Front, Outputs
from moonlet.errors import EngineError, LoadError
from moonlet.settings import Settings

_LEAVING_SECONDS = 30  # for the ranks to end in order


class EngineProcess:
    def __init__(self, settings: Settings, front: Front) -> None:
        """Returns once the model is loaded, or raises what loading raised."""
        self._front, (self._connection, theirs) = front, multiprocessing.Pipe()
        with theirs:
            program = [sys.executable, "-P", "-m", "moonlet.engine.process_main", str(theirs.fileno())]
            self._child = subprocess.Popen(program, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        # A string is the reason to abort, and None asks for an orderly end.
        self._outbox: queue.SimpleQueue[Command | str | None] = queue.SimpleQueue()
        self.send = self._outbox.put
        try:
            self._connection.send(settings)
            if not isinstance(answer := self._next_word(), CoreInfo):
                raise LoadError(str(answer))
        except BaseException:
            self._child.kill()
            self._child.wait()
            raise
        self.info = answer
        for job in self._read, self._write:
            threading.Thread(target=job, name="moonlet-engine-link", daemon=True).start()

    def abort(self, reason: str) -> None:
        self._front.stop(EngineError(reason))
        self.send(reason)

    def close(self) -> None:
        self.send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_LEAVING_SECONDS)
        self._child.kill()
        self._child.wait()

    def _receive(self) -> CoreInfo | Outputs | EngineError:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            return EngineError(f"The engine's process died ({cause}).")

    def _next_word(self) -> CoreInfo | EngineError:
        """Outputs are passed on meanwhile. The first may overtake the news that the model is loaded."""
        while isinstance(message := self._receive(), Outputs):
            self._front.deliver(message)
        return message

    def _read(self) -> None:
        self._front.stop(EngineError(str(self._next_word())))

    def _write(self) -> None:
        """On a thread, since a prompt's media may take a while to pass. What has gathered meanwhile goes together."""
        batch: list[Command | str | None] = []
        with contextlib.suppress(OSError):  # the reader tells of that
            while None not in batch:
                batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
                self._connection.send(batch)
