"""Granite in int4 at ten times the usual context and streams, and the share of a token that goes to Python."""

import statistics
import time
from itertools import pairwise
from unittest import mock

from benchmarks.machine import launched, moonlet
from benchmarks.perplexity import GRANITE
from benchmarks.workloads import batch
from moonlet import LLM, SamplingParams
from moonlet.kernels.cpu.library import Library


def operations(tokens: int) -> float:
    """Two for each of the 378 M weights that a token meets, and 24 layers of attention over half the tokens."""
    return tokens * (2 * 378e6 + 24 * 4 * 1024 * tokens / 2)


def outside_the_kernels() -> tuple[float, float]:
    """The median seconds between two replays, and of a whole token."""
    spans, run = [], Library.run

    def timed(*arguments: object, **options: object) -> None:
        start = time.perf_counter()
        run(*arguments, **options)
        spans.append((start, time.perf_counter()))

    with mock.patch.object(Library, "run", timed), LLM(GRANITE, quantization="int4") as llm:
        llm.chat("Tell a story.", SamplingParams(temperature=0, max_tokens=257, ignore_eos=True))
    pairs = list(pairwise(spans[-256:]))
    return statistics.median(b[0] - a[1] for a, b in pairs), statistics.median(b[1] - a[1] for a, b in pairs)


def main() -> None:
    python, token = outside_the_kernels()
    print(f"Python: {python * 1e3:.2f} ms of a token's {token * 1e3:.1f}, {python / token:.1%}", flush=True)
    with launched(moonlet(GRANITE, "--quantization", "int4")) as server:
        for words in 1008, 10_200:
            timing = server.client.chat(server.client.prompt(words), 33)
            seconds, tokens = timing.arrivals[0], timing.prompt_tokens
            rate, step = operations(tokens) / seconds / 1e9, (timing.ended - seconds) / 32 * 1e3
            print(f"{tokens:,} tokens: {seconds:.1f} s, {rate:.0f} Gop/s; then {step:.1f} ms a token", flush=True)
        for streams in 16, 160:
            print(f"{streams} streams: {batch(server.client, streams):.1f} tok/s", flush=True)


if __name__ == "__main__":
    main()
