import os

import pytest

from moonlet import LoadError
from moonlet.engine import machine
from moonlet.engine.memory import plan_memory
from moonlet.settings import Settings

GIB = 2**30


def plan(available, **settings):
    """4 GiB of weights, and 8 GiB of cache for the full context."""
    return plan_memory(Settings(model="m", **settings), 4 * GIB, 2**16, 2**17, available)


def test_the_whole_context_is_offered_when_it_fits():
    assert plan(64 * GIB).context_length == 2**17


def test_the_context_shrinks_to_half_the_spare_memory_and_says_so(caplog):
    assert plan(9 * GIB).context_length == 2**15
    assert "32,768" in caplog.text


def test_a_context_that_was_asked_for_may_take_all_spare_memory_and_never_shrinks():
    assert plan(9 * GIB, max_model_len=2**16).context_length == 2**16
    with pytest.raises(LoadError, match="lower --max-model-len"):
        plan(9 * GIB, max_model_len=2**16 + 1)


def test_weights_that_do_not_fit_name_the_remedy():
    with pytest.raises(LoadError, match=r"needs 5\.0 GiB .* 3\.0 GiB is free; try --quantization"):
        plan(3 * GIB)


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("350000 100000", 3), ("20000 100000", 1)])
def test_threads_follow_physical_cores_and_the_quota(quota, cores, monkeypatch):
    def read(path):
        if path.name == "thread_siblings_list":
            return str(int(path.parts[-3].removeprefix("cpu")) % 8)
        return quota if path.name == "cpu.max" else ""

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(machine, "_read", read)
    assert machine.usable_cores() == cores
