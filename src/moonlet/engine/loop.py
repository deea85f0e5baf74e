"""The thread that owns the model. Other threads reach it through a queue, and never wait on a step.

All torch work happens here, loading included. OpenMP keeps a pool for each thread that uses it, and
stops spinning between ops once the pools outnumber the cores.
"""

import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

import torch

from moonlet.engine.core import Core
from moonlet.engine.stages.stage import Job, Output, failure, is_last
from moonlet.errors import EngineError, LoadError, MoonletError, RankError

log = logging.getLogger(__name__)

Deliver = Callable[[Output], object]  # called on the engine's thread, so it must not block


class EngineLoop:
    def __init__(self) -> None:
        self.closing = threading.Event()
        self._inbox: queue.SimpleQueue[tuple[int, Job | None]] = queue.SimpleQueue()
        self._receivers: dict[int, Deliver] = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()  # so that nothing is submitted after the last receivers are told
        self.stopped: EngineError | None = None
        self._thread: threading.Thread | None = None
        self._built: Future[Core] = Future()
        self._done = threading.Event()  # the thread has ended, or is given up on

    def start(self, build: Callable[[], Core], finish: Callable[[EngineError | None], object]) -> Core:
        """Returns once `build` has run on the new thread, or raises what it raised.

        `finish` is the thread's last act, and is told what ended it unless that was `close`.
        """
        self._thread = threading.Thread(target=self._run, args=(build, finish), name="moonlet-engine", daemon=True)
        self._thread.start()
        return self._built.result()

    def submit(self, job: Job, deliver: Deliver) -> int:
        with self._lock:
            if self.stopped:
                raise self.stopped
            id = next(self._ids)
            self._receivers[id] = deliver
            self._inbox.put((id, job))
        return id

    def cancel(self, id: int) -> None:
        """Harmless if the request has already ended."""
        self._receivers.pop(id, None)
        self._inbox.put((id, None))

    def close(self) -> None:
        self.closing.set()
        self.cancel(-1)  # wakes an idle loop
        if self._thread and self._thread is not threading.current_thread():
            self._done.wait()
            self._thread.join(1)

    def abandon(self, reason: EngineError) -> None:
        """Fail every request now, from any thread. The engine's own may be stuck in a step for good."""
        self._stop(reason)
        self.closing.set()
        self.cancel(-1)
        with contextlib.suppress(InvalidStateError):
            self._built.set_exception(LoadError(str(reason)))
        self._done.set()

    def _run(self, build: Callable[[], Core], finish: Callable[[EngineError | None], object]) -> None:
        try:
            with torch.inference_mode():
                self._built.set_result(core := build())
                self._loop(core)
            self._stop(EngineError("The engine has been shut down."))
        except BaseException as error:
            known = isinstance(error, MoonletError)
            fault = EngineError(str(error) if known else "The engine has died; the log has the cause.")
            if self._built.done() and not known and not self.stopped:
                log.exception("The engine has died.")
            if not isinstance(error, RankError):
                with contextlib.suppress(InvalidStateError):
                    self._built.set_exception(error)
            finish(fault)  # before the requests are told, since it may know the cause of a RankError
            self._stop(fault)
        else:
            finish(None)
        finally:
            self._done.set()

    def _loop(self, core: Core) -> None:
        while not self.closing.is_set():
            if core.busy and self._inbox.empty():
                for id, output in core.step():
                    self._deliver(id, output)
                continue
            id, job = self._inbox.get()
            if job:
                try:
                    core.add(id, job)
                except Exception as error:
                    self._deliver(id, failure(error))
            else:
                core.remove(id)

    def _deliver(self, id: int, output: Output) -> None:
        if deliver := self._receivers.pop(id, None) if is_last(output) else self._receivers.get(id):
            deliver(output)

    def _stop(self, reason: EngineError) -> None:
        with self._lock:
            reason = self.stopped = self.stopped or reason
        for id in list(self._receivers):
            self._deliver(id, reason)
