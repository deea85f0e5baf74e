"""The first token after a long history and a restart, with --prefix-cache-dir and without.

The pages are dropped from the operating system's cache before each restart, so they come from the disk. Other flags
go to the server.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.cpu.workloads import decode, prefill
from benchmarks.machine import launched, moonlet, processor, with_spread
from moonlet.entrypoints.cli.load import Client

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def chill(folder: str) -> int:
    """Returns the bytes of all pages."""
    for path in (pages := list(Path(folder).glob("*/*.page"))):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in pages)


def beside_a_stream(client: Client, history: list[dict]) -> str:
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.chat, client.prompt(16), 120)
        time.sleep(0.5)
        first = client.chat(history, 1).arrivals[0]
        arrivals = stream.result().arrivals
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]
    return f"{first:.2f} s, and that stream's gaps: median {statistics.median(gaps):.0f} ms, longest {max(gaps):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="where to make the cache, which is removed afterwards")
    args, flags = parser.parse_known_args()

    print(processor())
    history = Client("", seed=1).prompt(args.tokens - 16)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        plain = moonlet(args.model, *flags)
        cached = [*plain, "--prefix-cache-dir", folder]
        with launched(plain) as without, launched(cached) as server:
            rates = [[(prefill(s.client), decode(s.client)) for s in (without, server)] for _ in range(args.rounds)]
            for name, rounds in zip(("without", "with"), zip(*rates, strict=True), strict=True):
                medians = map(with_spread, zip(*rounds, strict=True))
                print("{} the folder: prefill {} tok/s, decode {} tok/s".format(name, *medians), flush=True)
            wanted, before = without.client.chat(history, 16), chill(folder)
            print(f"{wanted.prompt_tokens:,} tokens without the folder: {wanted.arrivals[0]:.2f} s", flush=True)
            writing = server.client.chat(history, 16)
        print(f"while writing {(chill(folder) - before) / 1e6:.0f} MB: {writing.arrivals[0]:.2f} s", flush=True)

        replies = []
        for _ in range(args.rounds):
            with launched(cached) as server:
                replies.append(server.client.chat(history, 16))
            chill(folder)
        first = statistics.median(seconds := [reply.arrivals[0] for reply in replies])
        print(f"after a restart: {with_spread(seconds)} s, {wanted.arrivals[0] / first:.0f} times sooner")
        print(f"the same text: {all(reply.text == wanted.text for reply in replies)}")
        with launched(cached) as server:
            print(f"after a restart, beside a stream: {beside_a_stream(server.client, history)}")


if __name__ == "__main__":
    main()
