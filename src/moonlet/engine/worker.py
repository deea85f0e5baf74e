"""The thread that owns the model. Other threads reach it through a queue, and never wait on a step.

All torch work happens here, loading included. OpenMP keeps a pool for each thread that uses it, and
stops spinning between ops once the pools outnumber the cores.
"""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from moonlet.engine.core import Core
from moonlet.engine.stage import Job, Output, failure, is_last
from moonlet.errors import EngineError

log = logging.getLogger(__name__)

Deliver = Callable[[Output], object]  # called on the engine's thread, so it must not block


class Worker:
    def __init__(self) -> None:
        self.closing = threading.Event()
        self._inbox: queue.SimpleQueue[tuple[int, tuple[Job, Deliver] | None]] = queue.SimpleQueue()
        self._receivers: dict[int, Deliver] = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()  # so that nothing is submitted after the last look at the inbox
        self._stopped: EngineError | None = None
        self._thread: threading.Thread | None = None

    @property
    def alive(self) -> bool:
        return self._stopped is None

    def start(self, build: Callable[[], Core]) -> Core:
        """Returns once `build` has run on the new thread, or raises what it raised."""
        built: Future[Core] = Future()
        self._thread = threading.Thread(target=self._run, args=(build, built), name="moonlet-engine", daemon=True)
        self._thread.start()
        try:
            return built.result()
        except BaseException:
            self.close()
            raise

    def submit(self, job: Job, deliver: Deliver) -> int:
        with self._lock:
            if self._stopped:
                raise self._stopped
            id = next(self._ids)
            self._inbox.put((id, (job, deliver)))
        return id

    def cancel(self, id: int) -> None:
        """Harmless if the request has already ended."""
        self._inbox.put((id, None))

    def close(self) -> None:
        self.closing.set()
        self.cancel(-1)  # wakes an idle loop
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, build: Callable[[], Core], built: "Future[Core]") -> None:
        with torch.inference_mode():
            try:
                core = build()
            except BaseException as error:
                return built.set_exception(error)
            built.set_result(core)
            try:
                self._loop(core)
                self._stop(EngineError("The engine has been shut down."))
            except BaseException:
                log.exception("The engine has died.")
                self._stop(EngineError("The engine has died; the log has the cause."))

    def _loop(self, core: Core) -> None:
        while not self.closing.is_set():
            if core.busy and self._inbox.empty():
                for id, output in core.step():
                    (self._receivers.pop(id) if is_last(output) else self._receivers[id])(output)
                continue
            id, submitted = self._inbox.get()
            if submitted:
                job, self._receivers[id] = submitted
                try:
                    core.add(id, job)
                except Exception as error:
                    self._receivers.pop(id)(failure(error))
            else:
                self._receivers.pop(id, None)
                core.remove(id)

    def _stop(self, reason: EngineError) -> None:
        with self._lock:
            self._stopped = reason
        while not self._inbox.empty():
            id, submitted = self._inbox.get()
            if submitted:
                self._receivers[id] = submitted[1]
        for deliver in self._receivers.values():
            deliver(reason)
