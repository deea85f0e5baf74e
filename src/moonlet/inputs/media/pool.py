"""Runs decoders in worker processes, so that one which crashes, hangs or overruns costs only its own request.

A job has a worker to itself. A watchdog thread measures the worker's memory, charges it to the request's account, and
kills the worker if it passes a limit or the client leaves.
"""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

import psutil

from moonlet.common.errors import EngineError, RequestError
from moonlet.common.machine import usable_cores
from moonlet.inputs.account import Account
from moonlet.inputs.media.worker import MediaWorker
from moonlet.ipc.process import ChildProcess

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_PROGRAM = "moonlet.inputs.media.worker:MediaWorker"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Jobs run side by side, and start sooner so.

_MAX_CORES = 16
_LONG_JOB_SECONDS = 1  # A job that has run this long lets another start beside it, so it holds up no short one.
_MAX_LONG_JOBS = 14
_RESERVED_WORKERS = 2  # The last workers go only to tenants that have none.
_IDLE_SECONDS = 10  # All but one worker end after this long without a job.
_WATCH_SECONDS = 0.02
_OWN_BYTES = 64 * 2**20  # A worker needs about this much for Python and its libraries, which no request is charged.


class _NoRoom(Exception):
    """The job needs memory that its account cannot get without waiting."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


class _MediaProcess(ChildProcess):
    def __init__(self) -> None:
        super().__init__(_PROGRAM, environment=os.environ | _ONE_THREAD)
        self._handle = psutil.Process(self.pid)
        self.is_new = True
        self.idle_since = 0.0

    def job_bytes(self) -> int:
        """Returns how much memory the worker holds beyond its own needs. Libraries' shared pages do not count."""
        try:
            memory = self._handle.memory_info()
        except psutil.Error:
            return 0
        return max(0, memory.rss - getattr(memory, "shared", 0) - _OWN_BYTES)


class MediaJob:
    """One file's use of a worker."""

    def __init__(
        self, worker: _MediaProcess, account: Account, prepaid: int, max_memory: int, max_seconds: float
    ) -> None:
        self.result_bytes = 0
        self._worker = worker
        self._account = account
        self._charged = prepaid
        self._charge_lock = threading.Lock()
        self._max_memory = max_memory
        self._max_seconds = max_seconds
        self._started = time.monotonic()
        self._in_call = False  # It stays set if a call is cut short, which leaves the worker unfit for another.
        self._ended = threading.Event()
        self._kill_reason: BaseException | None = None
        self._watchdog = threading.Thread(target=self._watch, name="moonlet-media-watchdog", daemon=True)
        self._watchdog.start()

    def call(self, method: Callable[[Any, *Arguments], Result], *arguments: *Arguments) -> Result:
        connection = self._worker.connection
        self._in_call = True
        reply = connection.call(method, *arguments)
        try:
            while not reply.done():
                connection.receive()
            self._in_call = isinstance(reply.exception(), OSError)
            return reply.result()
        except OSError:
            self._worker.kill()
            crash = RequestError(f"the file cannot be decoded: its decoder crashed ({self._worker.describe_exit()})")
            raise self._kill_reason or crash from None
        except EngineError:  # The decoder raised an error that we do not know, which the worker has logged.
            raise RequestError("the file cannot be decoded: its decoder failed") from None
        finally:
            # The future holds its error, whose traceback holds this frame. That cycle would keep the file in memory.
            del reply

    def allow_more_time(self, seconds: float) -> None:
        self._max_seconds += seconds

    def keep_result(self, size: int) -> None:
        """Charges for arrays that have come from the worker, and for the copy that the caller makes of them."""
        self.result_bytes = 2 * size
        self._charge(self.result_bytes)

    def end(self) -> bool:
        """Returns whether the worker is fit for another job."""
        try:
            if not self._in_call:
                with suppress(RequestError, _NoRoom):
                    self.call(MediaWorker.end_job)
        finally:
            self._ended.set()
            self._watchdog.join()
        return not self._in_call and not self._kill_reason and not self._worker.job_bytes()

    def _watch(self) -> None:
        try:
            while not self._ended.wait(_WATCH_SECONDS):
                self._account.stop_if_abandoned()
                self._charge(self._worker.job_bytes())
                if time.monotonic() - self._started > self._max_seconds:
                    limit = f"{self._max_seconds:,.1f} seconds (--media-decode-timeout)"
                    raise RequestError(f"decoding the file took longer than {limit}")
        except BaseException as reason:
            self._kill_reason = reason
            self._worker.kill()

    def _charge(self, size: int) -> None:
        """Makes the job's charge at least `size`."""
        if size > self._max_memory:
            limit = f"the limit of {self._max_memory:,} bytes (--max-media-memory-bytes)"
            raise RequestError(f"decoding the file needs more memory than {limit}")
        with self._charge_lock:
            if size > self._charged:
                if not self._account.try_take(size - self._charged):
                    raise _NoRoom(size)
                self._charged = size


class _Slot:
    """A job's place in the queue, and then among the jobs that run."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.granted = threading.Event()
        self.long_from = float("inf")  # The clock starts once the worker is up, so a burst starts few of them.


class MediaWorkerPool:
    """Starts workers when they are first needed. Any thread may use it."""

    def __init__(self, max_memory: int, max_seconds: float) -> None:
        """The limits hold for each job."""
        self._max_memory = max_memory
        self._max_seconds = max_seconds
        self._max_short_jobs = min(max(2, usable_cores()), _MAX_CORES)
        self._max_jobs = self._max_short_jobs + _MAX_LONG_JOBS
        self._closed = False
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Slot] = []  # oldest first
        self._running: list[_Slot] = []
        self._idle: list[_MediaProcess] = []  # The last one was used last, and is used next.
        self._busy: set[_MediaProcess] = set()
        self._reaper: threading.Timer | None = None

    def run(self, work: Callable[[MediaJob], Result], account: Account) -> Result:
        """Runs `work` with a worker. It may be run again from its start.

        A job never waits for memory while it holds a worker, since the request that has the memory may be waiting for
        a worker. It is stopped, waits for twice what it had come to need, and starts again.
        """
        prepaid = 0
        room = account.room
        while True:
            with account.scratch(prepaid) as keep:
                try:
                    with self._slot(account) as slot, self._job(slot, account, prepaid) as job:
                        result = work(job)
                except _NoRoom as shortage:
                    prepaid = int(min(2 * shortage.needed, room))
                    continue
                keep(job.result_bytes)
                return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle = self._idle
            self._idle = []
            busy = list(self._busy)
        for worker in idle:
            worker.close()
        for worker in busy:
            worker.kill()

    @contextmanager
    def _slot(self, account: Account) -> Iterator[_Slot]:
        slot = _Slot(account.tenant)
        try:
            with self._lock:
                self._waiting.append(slot)
                self._grant_slots()
            while not slot.granted.wait(_LONG_JOB_SECONDS / 4):
                account.stop_if_abandoned()
                with self._lock:
                    self._grant_slots()
            account.stop_if_abandoned()
            yield slot
        finally:
            with self._lock:
                (self._running if slot.granted.is_set() else self._waiting).remove(slot)
                self._grant_slots()

    def _grant_slots(self) -> None:
        """The tenant with the fewest running jobs goes first, and within a tenant the oldest job."""
        now = time.monotonic()
        while self._waiting and sum(now < slot.long_from for slot in self._running) < self._max_short_jobs:
            jobs = Counter(slot.tenant for slot in self._running)
            chosen = min(self._waiting, key=lambda slot: jobs[slot.tenant])
            limit = self._max_jobs - _RESERVED_WORKERS if jobs[chosen.tenant] else self._max_jobs
            if len(self._running) >= limit:
                return
            self._waiting.remove(chosen)
            self._running.append(chosen)
            chosen.granted.set()

    @contextmanager
    def _job(self, slot: _Slot, account: Account, prepaid: int) -> Iterator[MediaJob]:
        worker = self._take_worker()
        reusable = False
        try:
            job = MediaJob(worker, account, prepaid, self._max_memory, self._max_seconds)
            try:
                if worker.is_new:
                    job.call(MediaWorker.set_limits, self._max_memory)
                    worker.is_new = False
                slot.long_from = time.monotonic() + _LONG_JOB_SECONDS
                yield job
            finally:
                reusable = job.end()
        finally:
            self._return_worker(worker, reusable)

    def _take_worker(self) -> _MediaProcess:
        with self._lock:
            if self._closed:
                raise EngineError("The engine has been closed.")
            while self._idle and self._idle[-1].poll() is not None:
                self._idle.pop().close()
            try:
                worker = self._idle.pop() if self._idle else _MediaProcess()
            except OSError as error:
                raise EngineError(f"A process to decode media cannot be started: {error}") from None
            self._busy.add(worker)
            return worker

    def _return_worker(self, worker: _MediaProcess, reusable: bool) -> None:
        with self._lock:
            self._busy.remove(worker)
            if reusable and not self._closed:
                worker.idle_since = time.monotonic()
                self._idle.append(worker)
                self._schedule_reaper()
                return
        worker.close()

    def _schedule_reaper(self) -> None:
        if len(self._idle) > 1 and not self._reaper:
            self._reaper = threading.Timer(_IDLE_SECONDS / 2, self._reap_idle_workers)
            self._reaper.daemon = True
            self._reaper.start()

    def _reap_idle_workers(self) -> None:
        expired = []
        with self._lock:
            while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS:
                expired.append(self._idle.pop(0))
            self._reaper = None
            self._schedule_reaper()
        for worker in expired:
            worker.close()


def _forget_workers() -> None:
    """After a fork the workers still belong to the parent. Our copies of their pipes would keep them alive after it."""
    for pool in _pools:
        pool._reset()


_pools: weakref.WeakSet[MediaWorkerPool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_workers)
