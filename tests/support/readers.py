"""Media readers, and ways to make their worker processes fail."""

import signal

import psutil
import pytest

from moonlet.config.requests import MediaConfig
from moonlet.inputs.media.pool import MediaJob
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.worker import MediaWorker


@pytest.fixture(scope="module")
def reader():
    made = MediaReader(MediaConfig())
    yield made
    made.close()


def stopping_workers(monkeypatch, number=signal.SIGSTOP, times=1):
    """Sends the signal to the next workers that have a file open. Returns a list that fills with their processes."""
    signalled = []
    call = MediaJob.call

    def call_after_signal(job, method, *arguments):
        if method in (MediaWorker.resize_image, MediaWorker.sample_video) and len(signalled) < times:
            worker = psutil.Process(job._worker.pid)
            worker.send_signal(number)
            signalled.append(worker)
        return call(job, method, *arguments)

    monkeypatch.setattr(MediaJob, "call", call_after_signal)
    return signalled
