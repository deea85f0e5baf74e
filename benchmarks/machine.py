"""This machine's limits, and servers to measure on it."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from moonlet import MoonletError
from moonlet.common.machine import usable_cores
from moonlet.entrypoints.cli.load import Client
from moonlet.kernels.cpu.library import usable_instruction_sets

THREADS = usable_cores()


def limits() -> dict[str, float]:
    """Bytes read, and operations as the products of each precision do them, each per second."""
    program = Path(_built_limits().name, "limits")
    return json.loads(subprocess.check_output(program, env=os.environ | {"OMP_NUM_THREADS": str(THREADS)}))


@cache
def _built_limits() -> tempfile.TemporaryDirectory:
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_name("limits.cpp")
    flags = "-std=c++17", "-O3", "-march=native", "-fopenmp"
    subprocess.run(["c++", *flags, source, "-o", Path(folder.name, "limits")], check=True)
    return folder


def processor() -> str:
    info = dict(map(str.strip, line.split(":", 1)) for line in subprocess.getoutput("LC_ALL=C lscpu").splitlines())
    return f"{THREADS} threads of {info['Model name']}, {usable_instruction_sets()[0]} kernels"


def with_spread(values: Iterable[float], form: str = ".3g") -> str:
    """The median, and the least and the most."""
    low, *_ = ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({low:{form}} to {ordered[-1]:{form}})"


def describe(found: dict[str, float]) -> str:
    rates = (f"{found[key] / 1e9:.0f} Gop/s in {key}" for key in ("float32", "16-bit", "int8", "int4"))
    return f"{THREADS} threads: {found['bytes'] / 1e9:.1f} GB/s, {', '.join(rates)}"


def moonlet(model: str, *flags: str) -> list[str]:
    """Without drafts, unless the flags ask for them: a benchmark's text often repeats itself."""
    program, no_drafts = str(Path(sys.executable).with_name("moonlet")), ("--speculative-config", '{"method": "none"}')
    return [program, "serve", model, "--served-model-name", "m", *no_drafts, *flags]


@dataclass
class Server:
    client: Client
    pid: int
    first_answer: float  # seconds from launch

    @property
    def peak_gib(self) -> float:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) / 2**20


@contextlib.contextmanager
def launched(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client, start = Client(f"http://127.0.0.1:{port}", "m", seed=0), time.perf_counter()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                with contextlib.suppress(MoonletError):
                    client.chat(client.prompt(16), 2)
                    break
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode(errors="replace"))
                time.sleep(0.03)
            yield Server(client, process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
