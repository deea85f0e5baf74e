"""What this process may use of the machine. In a container that is less than the machine has."""

import math
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota. A second thread on a core only slows the kernels.

    OMP_NUM_THREADS is not consulted: GPU recipes set it to 1, and would cripple a CPU.
    """
    if sys.platform == "darwin":
        return _performance_cores()
    cores = len(_cores())
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, math.floor(quota[0] / quota[1]))) if quota else cores


def _performance_cores() -> int:
    """Of a Mac. A step waits for its slowest thread, so the efficiency cores are left out."""
    names = [
        "hw.perflevel0.physicalcpu",
        "hw.physicalcpu",
    ]  # an older system has only the second, and -i skips the first
    return int(subprocess.check_output(["/usr/sbin/sysctl", "-in", *names], text=True).split()[0])


def cpus_of_rank(rank: int, ranks: int) -> set[int]:
    """The CPUs for one of a machine's ranks: whole cores, within one NUMA node if there are enough ranks for that.

    Empty if there are too few cores to go round.
    """
    by_node: defaultdict[str, list[list[int]]] = defaultdict(list)
    for core in _cores():
        by_node[min((node.name for node in (_CPUS / f"cpu{core[0]}").glob("node*")), default="")].append(core)
    nodes = list(by_node.values())
    if ranks <= len(nodes):
        cores = [core for node in nodes[len(nodes) * rank // ranks : len(nodes) * (rank + 1) // ranks] for core in node]
    else:
        home = rank * len(nodes) // ranks
        node, sharing = nodes[home], [other for other in range(ranks) if other * len(nodes) // ranks == home]
        place, count = sharing.index(rank), len(sharing)
        cores = node[len(node) * place // count : len(node) * (place + 1) // count] if len(node) >= count else []
    return {cpu for core in cores for cpu in core}


def _cores() -> list[list[int]]:
    """The allowed CPUs, grouped by physical core."""
    cores: defaultdict[object, list[int]] = defaultdict(list)
    for cpu in sorted(os.sched_getaffinity(0)):
        cores[_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu].append(cpu)
    return list(cores.values())


def available_memory() -> int:
    import psutil  # on first use, so that a bare GPU image needs none

    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    available = psutil.virtual_memory().available
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def _numbers(*names: str) -> list[int]:
    """The numbers in these cgroup files, or nothing if they are absent or say "no limit"."""
    words = " ".join(_read(_CGROUP / name) for name in names).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
