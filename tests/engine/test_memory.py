import os

import pytest

from moonlet import LoadError
from moonlet.loading import machine
from moonlet.loading.hardware import Hardware
from moonlet.loading.memory_plan import plan_memory
from moonlet.loading.model_spec import MemoryNeeds
from moonlet.settings import Settings
from moonlet.weights.loader import Piece
from moonlet.weights.policy import ON_CPU, Placement

GIB = 2**30


def plan(available, gpu=False, encoder=0, **settings):
    """4 GiB of weights, and 8 GiB of cache for the full context."""
    home = Placement("gpu", "gpu") if gpu else ON_CPU
    needs = MemoryNeeds(home, [Piece(4 * GIB, 4 * GIB, 0, home)], 2**16, 2**17, encoder_bytes=encoder)
    return plan_memory(Settings(model="m", **settings), needs, available)


def test_the_whole_context_is_offered_when_it_fits():
    assert plan(64 * GIB).context_length == 2**17


def test_the_context_shrinks_to_half_the_spare_memory():
    assert plan(9 * GIB).context_length == 2**15


def test_a_context_that_was_asked_for_may_take_all_spare_memory_and_never_shrinks():
    assert plan(9 * GIB, max_model_len=2**16).context_length == 2**16
    with pytest.raises(LoadError, match="lower --max-model-len"):
        plan(9 * GIB, max_model_len=2**16 + 1)


def test_weights_that_do_not_fit_give_both_numbers():
    with pytest.raises(LoadError, match=r"needs 5\.4 GB .* 3\.2 GB is available"):
        plan(3 * GIB)


def test_a_gpus_cache_takes_its_share_less_the_weights_and_the_largest_encoder_input():
    card, settings = Hardware(1, 80 * GIB, 79 * GIB), Settings(model="m", gpu_memory_utilization=0.5)
    assert card.budget(settings) == 40 * GIB and Hardware(1, 80 * GIB, 30 * GIB).budget(settings) == 30 * GIB
    assert [plan(40 * GIB, True, encoder).cache_bytes for encoder in (0, 2 * GIB)] == [33 * GIB, 31 * GIB]


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (3, [[0, 1], [2, 3], [4, 5, 6, 7]]),
        (4, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (10, [[]] * 10),
    ],
)
def test_ranks_get_whole_cores_within_a_numa_node(ranks, shares, tmp_path, monkeypatch):
    for cpu in range(16):  # two nodes of four cores; cpu and cpu + 8 are one core
        (tmp_path / f"cpu{cpu}" / f"node{cpu % 8 // 4}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}" / "topology").mkdir()
        (tmp_path / f"cpu{cpu}" / "topology" / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    wanted = [{*cores, *(core + 8 for core in cores)} for cores in shares]
    assert [machine.cpus_of_rank(rank, ranks) for rank in range(ranks)] == wanted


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
