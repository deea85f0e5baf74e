import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from moonlet.common.errors import LoadError
from moonlet.worker.tiers.disk import DiskTier
from moonlet.worker.tiers.tier import Label
from tests.worker.tiers.test_tier import PAGE, held, write


def pages(folder):
    return sorted(folder.glob("*/*.page"))


def test_only_the_owner_can_read_or_list_pages(tmp_path, monkeypatch):
    write(tier := DiskTier(tmp_path / "new" / "folder", 10**6), "a", 1, 100)
    [own] = (tmp_path / "new" / "folder").iterdir()
    own.chmod(0o770)
    write(tier, "a", 2, 100)
    assert own.stat().st_mode & 0o777 == 0o700 and {path.stat().st_mode & 0o777 for path in own.iterdir()} == {0o600}

    own.rename(own.with_name(f"pages-{(other := os.geteuid() + 1)}"))
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(LoadError, match="belongs to another user"):
        DiskTier(own.parent, 10**6)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match=r"Cannot use --prefix-cache-dir .*file: Not a directory"):
        DiskTier(tmp_path / "file", 10**6)


def test_damaged_pages_are_missing_until_they_are_written_again(tmp_path, caplog):
    write(tier := DiskTier(tmp_path, 10**6), "a", 6, 100)
    files = pages(tmp_path)
    good = [file.read_bytes() for file in files]
    flipped = good[0][:500] + b"\x80" + good[0][501:]
    for file, data in zip(files, [flipped, good[1][:-1], b"", good[3] + b"\0", good[5]], strict=False):
        file.write_bytes(data)
    assert not tier.read(Label(1, "a4"), np.empty(PAGE, np.uint8))  # it is sound, but is another page
    assert write(tier, "a", 6, 200) == 5 * PAGE and held(tier, "a") == [*range(6)] and len(caplog.messages) == 5


def test_the_folder_may_be_deleted_at_any_time(tmp_path, caplog):
    tier = DiskTier(tmp_path / "cache", 20 * PAGE)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [(write(tier, f"{n}a", 9, 100 * n), held(tier, f"{n}a")) for n in range(1, 40)])
        while not writing.done():
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        writing.result()
    assert write(tier, "b", 3, 10**6) and held(tier, "b") == [0, 1, 2] and not caplog.messages


def test_replicas_share_pages_and_one_size_and_leave_other_files_alone(tmp_path):
    (tmp_path / "mine.page").write_bytes(bytes(10**5))
    tiers = [DiskTier(tmp_path, 30 * PAGE) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write(tiers[n % 4], f"{n}a", 5, 100 * n), range(1, 41)))
    assert 25 * PAGE < sum(path.stat().st_size for path in pages(tmp_path)) <= 30 * PAGE
    assert held(tiers[1], "40a") == [0, 1, 2, 3, 4] and (tmp_path / "mine.page").exists()


@pytest.mark.parametrize("limit", ["disk", "quota"])
def test_old_pages_make_room_on_a_disk_that_is_smaller_than_the_cache(limit, tmp_path, monkeypatch, caplog):
    def disk_usage(path):
        used = sum(page.stat().st_size for page in pages(tmp_path))
        return SimpleNamespace(total=20 * PAGE, free=20 * PAGE - used)

    def within_quota(old, new):
        if len(pages(tmp_path)) >= 19:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        old.rename(new)

    if limit == "disk":
        monkeypatch.setattr("shutil.disk_usage", disk_usage)
    else:
        monkeypatch.setattr("pathlib.Path.replace", within_quota)
    tier = DiskTier(tmp_path, 10**6)
    for number in range(1, 11):
        assert write(tier, f"{number}a", 5, 100 * number) == 5 * PAGE
    assert held(tier, "10a") == held(tier, "9a") == [0, 1, 2, 3, 4]
    assert held(tier, "1a") == [] and len(pages(tmp_path)) < 20 and not caplog.messages


def test_a_disk_that_others_have_filled_stops_the_writing_with_one_line(tmp_path, monkeypatch, caplog):
    write(tier := DiskTier(tmp_path, 10**6), "a", 2, 100)
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(tmp_path)._replace(free=10 * PAGE)
        patch.setattr("shutil.disk_usage", lambda path: full)
        assert write(tier, "b", 2, 200) == write(tier, "c", 2, 300) == 0 and not tier.writable
        assert held(tier, "a") == [0, 1] and len(caplog.messages) == 1
    assert write(tier, "b", 2, 200) == 2 * PAGE and tier.writable


KILLED = """
import os, pathlib, sys, numpy
from moonlet.worker.tiers.disk import DiskTier, Label
replace = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if new.stem == "a8" else replace(old, new)
DiskTier(sys.argv[1], 10_100).write((Label(100 - n, f"a{n}"), numpy.full(1000, n, "uint8")) for n in range(10))
"""


@pytest.mark.slow
def test_a_writer_that_is_killed_loses_only_the_pages_that_it_had_left(tmp_path, caplog):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    assert held(tier := DiskTier(tmp_path, 10_100), "a") == [*range(8)] and not caplog.messages
    assert write(tier, "b", 5, 200) == 5 * PAGE and len(pages(tmp_path)) <= 10
    assert {path.name for path in tmp_path.glob("*/*") if path.suffix != ".page"} == {"used"}
