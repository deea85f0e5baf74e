"""How much of the machine this process may use. In a container or a batch job that is less than the machine has."""

import math
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

from moonlet.common import cgroups

T = TypeVar("T")

Core = list[int]  # the logical CPUs of one physical core

_CPUS = Path("/sys/devices/system/cpu")


def available_memory() -> int:
    import psutil  # imported on first use, so that a bare GPU image does not need it

    available = psutil.virtual_memory().available
    left_in_cgroups = cgroups.memory_left(own_usage=psutil.Process().memory_info().rss)
    return available if left_in_cgroups is None else min(available, left_in_cgroups)


def usable_cores() -> int:
    """Counts physical cores within the affinity mask and the CPU quota. A second thread on a core slows the kernels.

    OMP_NUM_THREADS is not consulted, because GPU recipes set it to 1, which would cripple a CPU.
    """
    if sys.platform == "darwin":
        return _mac_performance_cores()
    cores = len(_allowed_cores())
    quota = cgroups.cpu_quota()
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def cpus_of_rank(rank: int, ranks: int) -> set[int]:
    """Returns the CPUs for one of a machine's ranks, or none if there are too few cores to go round.

    A rank gets whole cores. They lie within one NUMA node, unless there are more nodes than ranks.
    """
    nodes = _allowed_cores_by_node()
    if ranks <= len(nodes):
        cores = [core for node in _share(nodes, rank, ranks) for core in node]
    else:
        node_of_rank = [each * len(nodes) // ranks for each in range(ranks)]
        ranks_on_node = [each for each in range(ranks) if node_of_rank[each] == node_of_rank[rank]]
        node = nodes[node_of_rank[rank]]
        if len(node) < len(ranks_on_node):
            return set()
        cores = _share(node, ranks_on_node.index(rank), len(ranks_on_node))
    return {cpu for core in cores for cpu in core}


def _share(items: list[T], index: int, count: int) -> list[T]:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def _mac_performance_cores() -> int:
    """A step waits for its slowest thread, so the efficiency cores are left out."""
    # An older system has only the second name, and -i makes sysctl skip the first.
    command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    return int(subprocess.check_output(command, text=True).split()[0])


def _allowed_cores() -> list[Core]:
    cores: defaultdict[str, Core] = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            siblings = (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        except OSError:
            siblings = str(cpu)
        cores[siblings].append(cpu)
    return list(cores.values())


def _allowed_cores_by_node() -> list[list[Core]]:
    nodes: defaultdict[str, list[Core]] = defaultdict(list)
    for core in _allowed_cores():
        names = [path.name for path in (_CPUS / f"cpu{core[0]}").glob("node*")]
        nodes[min(names, default="")].append(core)
    return list(nodes.values())
