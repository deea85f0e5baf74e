"""One rank's watch, with the test in the place of the other rank."""

import queue
import time

import pytest

from moonlet.distributed import watch
from moonlet.distributed.process_rank import LOOPBACK, ProcessRank
from moonlet.distributed.rendezvous import open_store


@pytest.fixture
def watched(monkeypatch):
    """Rank 1 has joined, and has then gone silent as in a long call that holds the GIL."""
    monkeypatch.setattr(watch, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(watch, "SILENT_SECONDS", 0.5)
    store = open_store("--master-addr", LOOPBACK, 0).store
    store.add("beat/1", 1)
    failures = queue.SimpleQueue()
    own = watch.Watch(store.clone(), ProcessRank(rank=0, size=2), [])
    own.start(failures.put)
    yield own, failures
    own.stop()


def test_silence_is_borne_until_every_rank_is_ready(watched):
    own, failures = watched
    time.sleep(2 * watch.SILENT_SECONDS)
    assert failures.empty()
    own.mark_ready()
    assert failures.get(timeout=30) == "Rank 1 has not answered for 0.5 s."


def test_the_patience_has_an_end(watched, monkeypatch):
    monkeypatch.setattr(watch, "STARTING_SECONDS", 0.7)
    assert watched[1].get(timeout=30) == "Rank 1 has not answered for 0.7 s."
