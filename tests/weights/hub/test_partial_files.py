import os
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

from fixtures.waiting import eventually
from moonlet.weights.hub.cache import Repository
from moonlet.weights.hub.partial_files import partial_files, remove_abandoned
from moonlet.weights.on_disk import Disk

NAME = "someone/model"
DOWNLOAD = f"""
import os, signal
from moonlet.weights.hub.cache import Repository
from moonlet.weights.hub.files import HubFiles
signal.signal(signal.SIGINT, lambda *arguments: os._exit(130))  # as `moonlet serve` does
HubFiles(Repository({NAME!r})).fetch(["quick.bin", "stalled.bin"])
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_a_signal_keeps_finished_files_and_strands_nothing(number, status, hub, tmp_path):
    (tmp_path / "quick.bin").write_bytes(b"quick")
    (tmp_path / "stalled.bin").write_bytes(bytes(1000))
    commit = hub.publish(NAME, tmp_path)
    hub.stalls = {"stalled.bin"}
    folder = Repository(NAME).folder
    finished = folder / "snapshots" / commit / "quick.bin"

    def stranded():
        """The client's early versions resume a file that is named after its blob alone."""
        return [path for path in partial_files(folder) if len(path.suffixes) > 1]

    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "0"}
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], env=environment, start_new_session=True) as process:
        try:
            eventually(lambda: finished.exists() and "stalled.bin" in hub.downloads)
            assert partial_files(folder)
        finally:
            os.killpg(process.pid, number)
    if number == signal.SIGKILL:
        eventually(lambda: not stranded())
    assert process.returncode == status
    assert not stranded()
    assert finished.read_bytes() == b"quick"


def test_only_what_nobody_writes_or_resumes_is_removed(tmp_path):
    folder = Repository(NAME, download_dir=str(tmp_path)).folder
    (folder / "blobs").mkdir(parents=True)
    kept = {"writing.0a.incomplete", "resumable.incomplete", "done"}
    for name in kept | {"killed.1b.incomplete", "done.incomplete"}:
        (folder / "blobs" / name).touch()
    with FileLock(tmp_path / ".locks" / folder.name / "writing.lock"):
        remove_abandoned(folder)
    assert {path.name for path in folder.glob("blobs/*")} == kept


def test_what_is_left_over_is_listed_and_can_be_removed(tmp_path):
    folder = Repository(NAME, download_dir=str(tmp_path)).folder
    (folder / "blobs").mkdir(parents=True)
    (folder / "blobs" / "killed.1b.incomplete").write_bytes(bytes(1234))
    disk = Disk(str(tmp_path), str(tmp_path / "stores"))
    assert [(model.name, model.downloaded_bytes) for model in disk.models()] == [(NAME, 1234)]
    disk.named(NAME).remove()
    assert not folder.exists()
