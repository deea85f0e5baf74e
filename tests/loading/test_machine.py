import os

import pytest

from moonlet.loading import machine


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


def test_a_mac_uses_its_performance_cores(monkeypatch):
    monkeypatch.setattr(machine.sys, "platform", "darwin")
    monkeypatch.setattr(machine.subprocess, "check_output", lambda *args, **options: "8\n12\n")
    assert machine.usable_cores() == 8
