"""A worker's failure costs its own job and nothing else."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from PIL import Image

from fixtures.budgets import MIB
from fixtures.readers import reader, stopping_workers  # noqa: F401
from fixtures.samples import encoded, picture
from fixtures.waiting import eventually
from moonlet import RequestError
from moonlet.config.requests import MediaConfig
from moonlet.entrypoints.api.memory import MemoryBudget
from moonlet.inputs.account import Abandoned, Account
from moonlet.inputs.media import pool
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Resize

# ruff: noqa: F811

SMALL = picture(16, 16)


def read(reader, data=None):
    return reader.image(data or encoded(SMALL), lambda size: [Resize((16, 16))])


def workers():
    return {child for child in psutil.Process().children() if "MediaWorker" in " ".join(child.cmdline())}


def has_ended(process):
    """A process is called a zombie as soon as its first thread has ended, which is before its parent can tell."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def huge():
    """A small file that takes 256 MB to decode."""
    return encoded(Image.new("1", (8000, 8000)))


def test_a_worker_starts_when_it_is_needed_serves_many_jobs_and_ends_with_its_reader():
    before = workers()
    with closing(MediaReader(MediaConfig())) as reader:
        assert workers() <= before
        read(reader)
        [worker] = workers() - before
        with pytest.raises(RequestError, match="not an image"):
            read(reader, b"text")
        assert np.array_equal(read(reader), SMALL)
        assert workers() - before == {worker}
        assert not any("libtorch" in library.path for library in worker.memory_maps())

        worker.kill()  # while it is idle, which must cost nobody anything
        eventually(lambda: has_ended(worker))
        assert np.array_equal(read(reader), SMALL)
    assert workers() <= before


def test_a_refused_file_is_freed_without_the_garbage_collector(reader):
    data = b"text" * 100
    references = sys.getrefcount(data)
    gc.disable()
    try:
        with suppress(RequestError):
            read(reader, data)
        assert sys.getrefcount(data) == references
    finally:
        gc.enable()


def test_a_crash(reader, monkeypatch):
    stopping_workers(monkeypatch, signal.SIGSEGV)
    with pytest.raises(RequestError, match=r"decoder crashed \(Segmentation fault"):
        read(reader)
    assert np.array_equal(read(reader), SMALL)


def test_a_hang(monkeypatch):
    with closing(MediaReader(MediaConfig())) as reader:
        read(reader)
        monkeypatch.setattr(reader._workers, "_max_seconds", 1)  # once it is up, which may take longer
        stopped = stopping_workers(monkeypatch)
        with pytest.raises(RequestError, match="--media-decode-timeout"):
            read(reader)
        assert has_ended(stopped[0])


def test_an_overrun(huge):
    with closing(MediaReader(MediaConfig(max_media_memory_bytes=100 * MIB))) as reader:
        with pytest.raises(RequestError, match="--max-media-memory-bytes"):
            read(reader, huge)
        assert np.array_equal(read(reader), SMALL)


def test_a_job_that_finds_no_room_gives_up_its_worker_waits_and_runs_again(reader, huge):
    budget = MemoryBudget(450 * MIB)
    budget.largest = 900 * MIB  # so that only the reserve can hold the job, and surely does
    with ThreadPoolExecutor(1) as threads, budget.request() as account:
        with budget.request() as other:
            other.take(200 * MIB)
            reading = threads.submit(read, reader.for_account(account), huge)
            eventually(lambda: budget.waiting or reading.done())
            assert not reading.done() and not reader._workers._busy
        assert not reading.result(60).any()
        assert account.held < MIB


def test_long_jobs_hold_up_no_short_one_and_stop_when_their_client_leaves(reader, monkeypatch):
    count = reader._workers._max_short_jobs
    stopped = stopping_workers(monkeypatch, times=count)
    account = Account()
    with ThreadPoolExecutor(count) as threads:
        hanging = [threads.submit(read, reader.for_account(account)) for _ in range(count)]
        try:
            eventually(lambda: len(stopped) == count)
            assert np.array_equal(read(reader), SMALL)
        finally:
            account.closed = True
        assert all(isinstance(job.exception(30), Abandoned) for job in hanging)
    assert all(map(has_ended, stopped))


def test_one_tenant_cannot_take_every_worker(monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(pool, "_LONG_JOB_SECONDS", 0.05)
    workers = pool.MediaWorkerPool(2**30, 120)
    workers._max_jobs = 3
    started = []
    release = threading.Event()

    def run(tenant):
        account = Account()
        account.tenant = tenant
        workers.run(lambda job: (started.append(tenant), release.wait(60)), account)

    with closing(workers):
        with ThreadPoolExecutor(4) as threads:
            try:
                threads.map(run, "aaa")
                eventually(lambda: started and len(workers._waiting) == 2)
                threads.submit(run, "b")
                eventually(lambda: len(started) == 2)
                assert started == ["a", "b"]
            finally:
                release.set()
        assert started == ["a", "b", "a", "a"]
        eventually(lambda: len(workers._idle) == 1)


SCRIPT = """
import os, sys, time
from moonlet.config.requests import MediaConfig
from moonlet.inputs.media.reader import MediaReader

reader = MediaReader(MediaConfig(), trusted=True)
shape = reader.image(sys.argv[1], lambda size: []).shape
if os.fork():
    print(shape, flush=True)
time.sleep(120)
"""


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it_though_a_fork_lives_on(tmp_path):
    SMALL.save(tmp_path / "small.png")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "ignore", tmp_path / "script.py", tmp_path / "small.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as script:
        try:
            assert script.stdout.readline() == "(16, 16, 3)\n"
            [worker] = [each for each in psutil.Process(script.pid).children() if "moonlet.ipc" in each.cmdline()]
            script.kill()
            eventually(lambda: has_ended(worker))
        finally:
            os.killpg(script.pid, signal.SIGKILL)
