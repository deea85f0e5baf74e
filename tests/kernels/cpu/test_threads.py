"""How tasks reach the threads. The checks are in `threads.cpp`, since they must hold threads up inside their tasks."""

import shutil
import subprocess
from pathlib import Path

import pytest

CHECKS = [
    "tasks_run_once_and_in_order_of_their_jobs",
    "helpers_that_never_come_are_not_waited_for",
    "a_stuck_helper_keeps_only_its_task",
    "a_team_has_helpers",
    "a_thread_that_leaves_its_core_keeps_its_affinity",
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """It is built without OpenMP, so it uses the threads that the library has only on a busy machine."""
    if not shutil.which("c++"):
        pytest.skip("needs c++")
    path = tmp_path_factory.mktemp("threads") / "threads"
    subprocess.run(["c++", "-std=c++17", "-pthread", Path(__file__).with_name("threads.cpp"), "-o", path], check=True)
    return path


@pytest.mark.parametrize("check", CHECKS)
def test_threads(program, check):
    assert subprocess.run([program, check], timeout=120, check=False).returncode == 0
