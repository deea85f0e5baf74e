"""Notices a rank that has died or hangs, which the collectives themselves would wait on for ever.

Every rank counts up a heartbeat in the shared store and reads the others'. The first to see a fault writes it there.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from moonlet.distributed.process_rank import ProcessRank

_BEAT_SECONDS = 0.25
_NAMING_SECONDS = 2
SILENT_SECONDS = 10  # without a heartbeat
STALLED_SECONDS = 15  # with work to do, and no rank's model thread using the processor


class Watch:
    def __init__(self, store: Any, process: ProcessRank, children: Sequence["subprocess.Popen[bytes]"]) -> None:
        self._store, self._seat, self._children = store, process, children
        self.failure: str | None = None
        self.busy: Callable[[], bool] = lambda: False
        self._clock: int | None = None
        self._lock, self._over = threading.Lock(), threading.Event()
        self._changed: dict[str, tuple[int, float]] = {}  # each counter's value, and when it took it
        self._parent = os.getppid() if process.local_rank and not process.torchrun else None

    def start(self, on_failure: Callable[[str], object]) -> None:
        """Call this on the thread that runs the model."""
        self._on_failure, self._clock = on_failure, time.pthread_getcpuclockid(threading.get_ident())
        # Two threads, since a call to a store whose host hangs never returns.
        for job in self._beat, self._judge:
            threading.Thread(target=job, name="moonlet-watch", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def fail(self, reason: str, symptom: bool = False) -> None:
        """A `symptom`, such as a broken collective, gives the rank that knows the cause a moment to name it."""
        self._over.wait(_NAMING_SECONDS * symptom)
        with self._lock:
            if self._over.is_set():
                return
            self.failure = reason
            self._over.set()
        telling = threading.Thread(target=self._tell, args=(reason,), daemon=True)
        telling.start()
        telling.join(1)
        for child in self._children:
            child.kill()
            child.wait()
        self._on_failure(self.failure)

    def _tell(self, reason: str) -> None:
        """If another rank was first, its reason is the cause and this one a consequence."""
        try:
            self.failure = self._store.compare_set("failure", "", reason).decode()
        except RuntimeError:
            return

    def _beat(self) -> None:
        used = 0.0
        try:
            while not self._over.is_set():
                before, used = used, time.clock_gettime(self._clock or 0)
                counts = {"work": self._store.add("work", int(used > before))}
                for rank in range(self._seat.size):
                    counts[f"Rank {rank}"] = self._store.add(f"beat/{rank}", int(rank == self._seat.rank))
                for name, count in counts.items():
                    if count != self._changed.get(name, (0, 0))[0]:  # a rank that has not joined yet is not missed
                        self._changed[name] = count, time.monotonic()
                if self._store.check(["failure"]):
                    self.fail(self._store.get("failure").decode())
                self._over.wait(_BEAT_SECONDS)
        except (RuntimeError, OSError):
            self.fail("Rank 0 is gone.")

    def _judge(self) -> None:
        idle = time.monotonic()
        while not self._over.wait(_BEAT_SECONDS):
            now, changed = time.monotonic(), dict(self._changed)
            for rank, child in enumerate(self._children, self._seat.rank + 1):
                if status := child.poll():
                    self.fail(f"Rank {rank} died ({signal.strsignal(-status) if status < 0 else f'status {status}'}).")
            idle = max(idle if self.busy() else now, changed.pop("work", (0, 0))[1])
            if now - idle > STALLED_SECONDS:
                self.fail(f"The ranks have made no progress for {STALLED_SECONDS} s.")
            if silent := [name for name, (_, when) in changed.items() if now - when > SILENT_SECONDS]:
                # This rank's own beat stops showing only when the store, and so rank 0, hangs.
                name = "Rank 0" if f"Rank {self._seat.rank}" in silent else silent[0]
                if name == f"Rank {self._seat.rank - self._seat.local_rank}" and self._parent == os.getppid():
                    os.kill(os.getppid(), signal.SIGKILL)  # nobody else is left to end the one that started us
                self.fail(f"{name} has not answered for {SILENT_SECONDS} s.")
