"""What this process may use of the machine. In a container that is less than the machine has."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota. A second thread on a core only slows the kernels.

    OMP_NUM_THREADS is not consulted: GPU recipes set it to 1, and would cripple a CPU.
    """
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, math.floor(quota[0] / quota[1]))) if quota else cores


def available_memory() -> int:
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
