"""The files are laid out as the kernel's documentation of cgroups and of mountinfo describes them."""

import pytest

from moonlet.common import cgroups

UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(membership, mounts, files):
        """Each mount is the group that is mounted, the folder, the file system's type and its options."""
        lines = [
            f"30 20 0:26 {root} {tmp_path}/{at} rw shared:4 - {kind} none {opts}" for root, at, kind, opts in mounts
        ]
        files = files | {"proc/cgroup": membership, "proc/mountinfo": "\n".join(lines)}
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "proc")
    monkeypatch.setattr(cgroups, "_USUAL_MOUNT", tmp_path / "absent")
    return lay_out


V2 = [("/", "v2", "cgroup2", "rw")]


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
@pytest.mark.parametrize("level", ["", "slurm", "slurm/job", "slurm/job/step"])
def test_version_2_at_any_level(level, limit, system):
    own = {"v2/slurm/job/step/memory.max": "max", "v2/slurm/job/step/cpu.max": "800000 100000"}
    other_job = {"v2/slurm/other/memory.max": 10, "v2/slurm/other/cpu.max": "1000 100000"}
    folder = f"v2/{level}".rstrip("/")
    limits = {f"{folder}/{limit}": 5000, f"{folder}/cpu.max": "250000 100000"}
    system("0::/slurm/job/step", V2, own | other_job | limits)
    assert cgroups.memory_left(own_usage=100) == 4900
    assert cgroups.cpu_quota() == 2.5


def test_what_neighbours_use_counts_but_the_page_cache_does_not(system):
    job = {"memory.max": 9000, "memory.current": 8000, "memory.stat": "anon 4900\nactive_file 1000\ninactive_file 2000"}
    system(
        "0::/job/step", V2, {f"v2/job/{name}": value for name, value in job.items()} | {"v2/job/step/memory.max": 7000}
    )
    assert cgroups.memory_left(own_usage=100) == 4000


@pytest.mark.parametrize(
    ("own", "mounted", "folder"),
    [("/slurm/job/step", "/", "slurm/job/"), ("/docker/abc", "/docker/abc", ""), ("/", "/", ""), ("/../x", "/", "")],
)
def test_version_1_on_a_host_and_in_a_container(own, mounted, folder, system):
    mounts = [(mounted, r"my\040memory", "cgroup", "rw,memory"), (mounted, "cpu", "cgroup", "rw,cpu,cpuacct"), *V2]
    files = {
        "my memory/memory.limit_in_bytes": UNLIMITED_V1,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
    } | {
        f"my memory/{folder}memory.limit_in_bytes": 5000,
        f"my memory/{folder}memory.usage_in_bytes": 3000,
        f"my memory/{folder}memory.stat": "inactive_file 1\ntotal_inactive_file 2000",
        f"cpu/{folder}cpu.cfs_quota_us": 150000,
        f"cpu/{folder}cpu.cfs_period_us": 50000,
    }
    system(f"4:memory:{own}\n3:cpuset:/\n2:cpu,cpuacct:{own}\n0::/", mounts, files)
    assert cgroups.memory_left(own_usage=100) == 4000
    assert cgroups.cpu_quota() == 3


def test_no_limit(system):
    system("0::/user", V2, {"v2/user/memory.max": "max", "v2/user/cpu.max": "max 100000"})
    assert cgroups.memory_left(own_usage=100) is None
    assert cgroups.cpu_quota() is None
