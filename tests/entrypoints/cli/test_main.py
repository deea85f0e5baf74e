import subprocess
import sys

import pytest

from moonlet.entrypoints.cli.commands import COMMANDS


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_imports_nothing_slow(command):
    script = "import sys; sys.modules.update(torch=None, numpy=None, fastapi=None, httpx=None, PIL=None); "
    script += "from moonlet.entrypoints.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *command, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("usage: moonlet")
