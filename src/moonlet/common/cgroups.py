"""The limits that Linux's control groups put on this process.

A limit may be set on the process's own group or on any group above it. In a container the own group is usually the
root of what is mounted, while Slurm and systemd put a job several levels down. Versions 1 and 2 are both read,
since a machine may mount both.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_USUAL_MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """Returns how many CPUs' worth of time the process may use, or None if there is no limit."""
    quotas = []
    for group in _groups("cpu"):
        version_2 = _read(group / "cpu.max").split()
        version_1 = _read(group / "cpu.cfs_quota_us").split() + _read(group / "cpu.cfs_period_us").split()
        match version_2 or version_1:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean no limit
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_left(own_usage: int) -> int | None:
    """Returns the bytes that the tightest group can still take, or None if there is no limit.

    Above `memory.high` the kernel throttles a group until it is useless, so that counts as a limit too.
    """
    amounts_left = []
    for group in _groups("memory"):
        stat = _memory_stat(group)
        limits = [_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits.append(stat.get("hierarchical_memory_limit"))  # version 1 also reports ancestors that are not mounted
        usage = max(own_usage, _unreclaimable_usage(group, stat))
        amounts_left += [max(0, limit - usage) for limit in limits if limit is not None]
    return min(amounts_left, default=None)


def _unreclaimable_usage(group: Path, stat: dict[str, int]) -> int:
    """A group's usage includes its page cache, which the kernel gives up when the memory is needed."""
    usage = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
    # In version 1 only the figures that start with "total_" include the groups below.
    page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return usage - page_cache


def _groups(controller: str) -> set[Path]:
    """Returns the folders of this process's group and of all its ancestors that are visible."""
    folders = {_USUAL_MOUNT}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_2 = not controllers
        if not is_version_2 and controller not in controllers.split(","):
            continue
        own_group = PurePosixPath(path)
        for mounted_group, mount_point in _mounts(None if is_version_2 else controller):
            folders.add(mount_point)
            # A process that was moved out of its cgroup namespace has a path that starts with "/..".
            if own_group.is_relative_to(mounted_group) and ".." not in own_group.relative_to(mounted_group).parts:
                relative = own_group.relative_to(mounted_group)
                folders.update(mount_point / level for level in (relative, *relative.parents))
    return folders


def _mounts(controller: str | None) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yields which group is mounted where, for a controller of version 1, or with None for version 2."""
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        matches = kind == "cgroup" and controller in options.split(",") if controller else kind == "cgroup2"
        if matches:
            mounted_group, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield PurePosixPath(mounted_group), Path(mount_point)


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _memory_stat(group: Path) -> dict[str, int]:
    pairs = re.findall(r"(?m)^(\w+) (\d+)$", _read(group / "memory.stat"))
    return {name: int(value) for name, value in pairs}


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
