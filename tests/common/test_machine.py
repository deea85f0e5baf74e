import os

import pytest

from moonlet.common import machine


@pytest.fixture(autouse=True)
def topology(tmp_path, monkeypatch):
    for cpu in range(16):  # two nodes of four cores; cpu and cpu + 8 are one core
        (tmp_path / f"cpu{cpu}" / f"node{cpu % 8 // 4}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}" / "topology").mkdir()
        (tmp_path / f"cpu{cpu}" / "topology" / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (3, [[0, 1], [2, 3], [4, 5, 6, 7]]),
        (4, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (10, [[]] * 10),
    ],
)
def test_ranks_get_whole_cores_within_a_numa_node(ranks, shares):
    wanted = [{*cores, *(core + 8 for core in cores)} for cores in shares]
    assert [machine.cpus_of_rank(rank, ranks) for rank in range(ranks)] == wanted


@pytest.mark.parametrize(("quota", "cores"), [(None, 8), (3.5, 3), (0.2, 1)])
def test_threads_follow_physical_cores_and_the_quota(quota, cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(machine.cgroups, "cpu_quota", lambda: quota)
    assert machine.usable_cores() == cores


def test_memory_follows_the_cgroup(monkeypatch):
    monkeypatch.setattr(machine.cgroups, "memory_left", lambda own_usage: 1000)
    assert machine.available_memory() == 1000


def test_a_mac_uses_its_performance_cores(monkeypatch):
    monkeypatch.setattr(machine.sys, "platform", "darwin")
    monkeypatch.setattr(machine.subprocess, "check_output", lambda *args, **options: "8\n12\n")
    assert machine.usable_cores() == 8
