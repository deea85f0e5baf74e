"""Notices a rank that has died or hangs, which the collectives themselves would wait on for ever.

Every rank counts up a heartbeat in the shared store and reads the others'. The first to see a failure writes it there.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from moonlet.distributed.process_rank import ProcessRank
from moonlet.ipc.process import ChildProcess

_BEAT_SECONDS = 0.25
_CAUSE_SECONDS = 2  # for which a rank that has seen only a symptom waits to be told the cause
SILENT_SECONDS = 10  # without a heartbeat
# The limit until every rank is ready. torch holds the GIL, and so stops the heartbeat, while CUDA starts, and the
# driver starts a machine's processes one after another.
STARTING_SECONDS = 300
STALLED_SECONDS = 15  # with work to do, and no rank's model thread using the processor


class _Counter(NamedTuple):
    value: int = 0
    changed_at: float = 0

    def updated(self, value: int) -> "_Counter":
        return self if value == self.value else _Counter(value, time.monotonic())


class Watch:
    def __init__(self, store: Any, process: ProcessRank, children: Sequence[ChildProcess]) -> None:
        self._store = store
        self._process = process
        self._children = children
        self.failure: str | None = None
        self.busy: Callable[[], bool] = lambda: False  # whether this rank's engine has work to do
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._heartbeats = [_Counter()] * process.size
        self._ready_at: float | None = None
        self._progress = _Counter()  # any rank counts it up when its model thread has used the processor
        self._parent_pid = os.getppid() if process.local_rank and not process.torchrun else None

    def start(self, on_failure: Callable[[str], object]) -> None:
        """Call this on the thread that runs the model."""
        self._on_failure = on_failure
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        # There are two threads, since a call to a store whose host hangs never returns.
        for job in self._exchange_heartbeats, self._check_ranks:
            threading.Thread(target=job, name="moonlet-watch", daemon=True).start()

    def mark_ready(self) -> None:
        """Call this once every rank has loaded and warmed up its model."""
        self._ready_at = time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def fail(self, reason: str, symptom: bool = False) -> None:
        """A `symptom`, such as a broken collective, gives the rank that knows the cause a moment to name it."""
        if symptom:
            self._stopped.wait(_CAUSE_SECONDS)
        with self._lock:
            if self._stopped.is_set():
                return
            self.failure = reason
            self._stopped.set()
        publishing = threading.Thread(target=self._publish_failure, args=(reason,), daemon=True)
        publishing.start()
        publishing.join(1)
        for child in self._children:
            child.kill()
        self._on_failure(self.failure)

    def _publish_failure(self, reason: str) -> None:
        """If another rank was first, its reason is the cause and this one a consequence."""
        with contextlib.suppress(RuntimeError):
            self.failure = self._store.compare_set("failure", "", reason).decode()

    def _exchange_heartbeats(self) -> None:
        previous_cpu_seconds = 0.0
        try:
            while not self._stopped.is_set():
                cpu_seconds = time.clock_gettime(self._cpu_clock)
                has_worked = cpu_seconds > previous_cpu_seconds
                previous_cpu_seconds = cpu_seconds
                self._progress = self._progress.updated(self._store.add("progress", int(has_worked)))
                for rank, heartbeat in enumerate(self._heartbeats):
                    increment = int(rank == self._process.rank)
                    self._heartbeats[rank] = heartbeat.updated(self._store.add(f"beat/{rank}", increment))
                if self._store.check(["failure"]):
                    self.fail(self._store.get("failure").decode())
                self._stopped.wait(_BEAT_SECONDS)
        except (RuntimeError, OSError):
            self.fail("Rank 0 is gone.")

    def _check_ranks(self) -> None:
        idle_at = time.monotonic()
        while not self._stopped.wait(_BEAT_SECONDS):
            now = time.monotonic()
            for rank, child in enumerate(self._children, self._process.rank + 1):
                if child.poll():
                    self.fail(f"Rank {rank} died ({child.describe_exit()}).")
            if not self.busy():
                idle_at = now
            if now - max(idle_at, self._progress.changed_at) > STALLED_SECONDS:
                self.fail(f"The ranks have made no progress for {STALLED_SECONDS} s.")
            self._check_heartbeats(now)

    def _check_heartbeats(self, now: float) -> None:
        # The short limit does not apply to a silence from before the ranks were ready.
        is_serving = self._ready_at is not None and now - self._ready_at > SILENT_SECONDS
        limit = SILENT_SECONDS if is_serving else STARTING_SECONDS
        # A rank that has not joined yet has no beat to miss.
        silent = [rank for rank, beat in enumerate(self._heartbeats) if beat.value and now - beat.changed_at > limit]
        if not silent:
            return
        # This rank's own beat stops showing only when the store, and so rank 0, hangs.
        culprit = 0 if self._process.rank in silent else silent[0]
        if culprit == self._process.rank - self._process.local_rank and self._parent_pid == os.getppid():
            os.kill(os.getppid(), signal.SIGKILL)  # nobody else is left to end the process that started this one
        self.fail(f"Rank {culprit} has not answered for {limit} s.")
