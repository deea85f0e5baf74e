import signal
import subprocess
import sys

import pytest

from moonlet.weights import new_file

KILLED_WRITER = """
import os, pathlib, signal, sys
from moonlet.weights import new_file
if sys.argv[2] == "named":
    new_file._open_nameless = lambda folder: None
file = new_file.NewFile(pathlib.Path(sys.argv[1]))
file.write_at(0, b"half")
os.kill(os.getpid(), signal.SIGKILL)
"""


def kill_a_writer(folder, kind):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, folder / "a", kind]).returncode == -signal.SIGKILL


def test_a_killed_writer_leaves_nothing(tmp_path):
    probe = new_file.NewFile(tmp_path / "a")
    probe.close()
    if probe.path.parent == tmp_path:
        pytest.skip("this file system has no nameless files")
    kill_a_writer(tmp_path, "nameless")
    assert not list(tmp_path.iterdir())


def test_without_nameless_files_the_next_start_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setattr(new_file, "_open_nameless", lambda folder: None)
    kill_a_writer(tmp_path, "named")
    assert list(tmp_path.iterdir())
    alive = new_file.NewFile(tmp_path / "b")
    alive.write_at(0, b"whole")
    new_file.remove_abandoned(tmp_path)
    alive.publish()
    alive.close()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"b": b"whole"}
