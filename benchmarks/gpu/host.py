"""What the host spends on a step of 256 streams, each 8,000 tokens in, with a model that costs nothing."""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks.machine import launched, moonlet
from fixtures import miniatures
from moonlet.cache.hashing import GivenPageKeys
from moonlet.engine.core_client import CORE_PROGRAM
from moonlet.ipc.codec import encode
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.scheduler.output import ModelOutput
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import Sequence
from moonlet.worker.model_input import ModelInput

STREAMS = 256
CONTEXT = 8000
WARM_UP_STEPS = 20
STEPS = 100

# Every process of the server runs this first. A decode step then only sleeps, which takes no CPU time: steps are
# counted by the client, so the engine must not run ahead of the API. Each stream's samples give way to those of a text.
FREE_MODEL = """
import itertools
import time
from moonlet.kernels.cpu.backend import Native
from moonlet.worker import batch_sampler

Native.capture = lambda self, step: (step(), lambda: time.sleep(0.04))[1]
sample = batch_sampler.sample_on_host
text = {tokens}
steps = itertools.count()

def recite(*arguments):
    start = next(steps) % (len(text) // 2)
    return text[start : start + len(sample(*arguments))]

batch_sampler.sample_on_host = recite
"""
TEXT = 'The café opens at nine.\n\nIt serves "tea", coffee and <b>cake</b> until the last guest has gone home. ' * 40
PROMPTS = {
    "/v1/completions": {"prompt": [50] * CONTEXT},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "~" * CONTEXT}]},
}


def step_message_bytes() -> int:
    """The largest that a rank is sent while all streams decode, with Qwen's three axes of positions."""
    scheduler = Scheduler(Limits(STREAMS * (CONTEXT // PAGE_SIZE + 4), PAGE_SIZE, STREAMS, 2**30, 0, False))
    for id in range(STREAMS):
        tokens = [50_000] * (CONTEXT + id % PAGE_SIZE)
        scheduler.add(Sequence(id, len(tokens), GivenPageKeys(), tokens))
    sizes = []
    for _ in range(1 + PAGE_SIZE):
        scheduled = scheduler.schedule()
        step = ModelInput.of(scheduled.chunks, np.zeros((STREAMS, 3), np.float32), tokens=[50_000] * STREAMS)
        sizes.append(len(encode(step)))
        scheduler.update(scheduled, ModelOutput({id: [50_000] for id in range(STREAMS)}))
    return max(sizes[1:])


async def _seconds(url: str, route: str, processes: list[psutil.Process]) -> list[float]:
    """Each process's CPU time for a step, once all streams are running."""
    body = PROMPTS[route] | {"max_tokens": 4000, "ignore_eos": True, "temperature": 0, "stream": True}
    text = json.dumps(body)
    tokens = [0] * STREAMS

    async def stream(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        writer.write((head + text).encode())
        try:
            while data := await reader.read(2**16):
                tokens[number] += data.count(b"data: ")
        finally:
            writer.close()

    async def reading(ready) -> np.ndarray:
        while not ready():
            await asyncio.sleep(0.02)
        return np.array([sum(tokens) / STREAMS, *(sum(process.cpu_times()[:2]) for process in processes)])

    tasks = [asyncio.create_task(stream(0))]  # the others find its prompt in the prefix cache
    await reading(lambda: tokens[0])
    tasks += [asyncio.create_task(stream(number)) for number in range(1, STREAMS)]
    first = await reading(lambda: min(tokens) > WARM_UP_STEPS)
    steps, *seconds = await reading(lambda: sum(tokens) / STREAMS > first[0] + STEPS) - first
    for task in tasks:
        task.cancel()
    return [each / steps for each in seconds]


def _processes_by_role(pid: int) -> dict[str, psutil.Process]:
    first = psutil.Process(pid)
    [engine] = [child for child in first.children() if CORE_PROGRAM in child.cmdline()]
    api_processes = [process for child in first.children() if child != engine for process in child.children()]
    if not api_processes:
        return {"engine": engine, "API": first}
    by_number = {f"API {number}": process for number, process in enumerate(api_processes)}
    return {"engine": engine, "coordinator": first, **by_number}


def step_milliseconds(
    route: str = "/v1/completions", program: str | None = None, rounds: int = 3, api_server_count: int = 1
) -> dict[str, float]:
    """Medians of the CPU time of each of the server's processes. `program` is another installation's."""
    with tempfile.TemporaryDirectory() as folder:
        model = miniatures.edited(miniatures.llama(Path(folder, "a")), Path(folder, "b"), max_position_embeddings=12288)
        tokens = Tokenizer.from_file(str(Path(model, "tokenizer.json"))).encode(TEXT, add_special_tokens=False).ids
        Path(folder, "sitecustomize.py").write_text(FREE_MODEL.format(tokens=tokens))
        flags = "--threads", "1", "--device", "cpu", "--engine-process", "--api-server-count", str(api_server_count)
        own, *words = moonlet(str(model), *flags)
        with mock.patch.dict(os.environ, PYTHONPATH=folder), launched([program or own, *words]) as server:
            processes = _processes_by_role(server.pid)
            found = [asyncio.run(_seconds(server.client.url, route, [*processes.values()])) for _ in range(rounds)]
    medians = (1000 * statistics.median(each) for each in zip(*found, strict=True))
    return dict(zip(processes, medians, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", choices=PROMPTS, default="/v1/completions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--api-server-count", type=int, nargs="+", default=[1, 2], help="each is measured in turn")
    parser.add_argument("--beside", metavar="PROGRAM", help="another installation's `moonlet`, to compare with")
    options = parser.parse_args()
    print(f"step message: {step_message_bytes() / 1000:.1f} kB")
    for program in None, *filter(None, [options.beside]):
        for count in options.api_server_count:
            times = step_milliseconds(options.route, program, options.rounds, count)
            figures = ", ".join(f"{name} {value:.2f} ms" for name, value in times.items())
            print(f"{program or 'this one'} with --api-server-count {count}: {figures}")


if __name__ == "__main__":
    main()
