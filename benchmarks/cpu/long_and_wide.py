"""Granite in int4 through HTTP: a token after 10,000, and the decode steps of many streams, as shares of their limits.

The limits are measured before and after each round.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

from benchmarks.cpu.compare import TOKEN_BYTES
from benchmarks.cpu.perplexity import GRANITE
from benchmarks.machine import describe, launched, limits, moonlet, processor, with_spread
from moonlet import LLM, SamplingParams
from moonlet.entrypoints.cli.load import Client, Json
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.formats import INT4, for_rounded_activations

LAYERS, CACHED_HEADS, CHOSEN_EXPERTS = 24, 8, 8
EXPERT_BYTES = for_rounded_activations(INT4).nbytes(2 * 512, 1024) + for_rounded_activations(INT4).nbytes(1024, 512)
TOKEN_OPERATIONS = {"int4": 2 * 416e6, "int8": 2 * 13.6e6}  # by the weights that `TOKEN_BYTES` counts
KEY_OPERATIONS = LAYERS * 4 * 1024  # of a token, for each key that it sees
TOKENS = 40  # of each reply

Prompt = Sequence[Json]


def experts_touched(llm: LLM, prompts: Sequence[Prompt]) -> float:
    """By a layer in a decode step. The server will choose the same, since no result depends on the batch."""
    counts, route = [], Native.route

    def counting(*arguments: object) -> object:
        chosen, weights = route(*arguments)
        if len(chosen) == len(prompts):
            counts.append(len(chosen.unique()))
        return chosen, weights

    with mock.patch.object(Native, "route", counting):
        llm.chat(prompts, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    return statistics.mean(counts)


def step(client: Client, prompts: Sequence[Prompt]) -> tuple[float, float]:
    """The mean seconds of the steps in which all streams decode, and the keys that a token sees."""
    report = client.load(prompts, TOKENS, len(prompts))
    if report.failures:
        raise RuntimeError(report.failures[0])
    # The streams start and end a few steps apart. Some have fewer chunks than tokens, as half a character brings none.
    first, last = TOKENS // 5, TOKENS - TOKENS // 5
    whole = [timing.arrivals for timing in report.timings if len(timing.arrivals) == TOKENS]
    seconds = statistics.median(arrivals[last] - arrivals[first] for arrivals in whole) / (last - first)
    return seconds, statistics.mean(timing.prompt_tokens for timing in report.timings) + TOKENS / 2


def least_seconds(
    streams: int, experts: float, element_bytes: int, keys: float, found: dict[str, float]
) -> tuple[float, float]:
    """To read what a step needs, and to do its arithmetic."""
    weights = TOKEN_BYTES["int4"] + LAYERS * (experts - CHOSEN_EXPERTS) * EXPERT_BYTES
    cache = streams * keys * LAYERS * CACHED_HEADS * 2 * (64 * element_bytes + 4)
    operations = TOKEN_OPERATIONS | {"16-bit": keys * KEY_OPERATIONS}
    return (weights + cache) / found["bytes"], streams * sum(count / found[kind] for kind, count in operations.items())


def row(measure: Callable[[], tuple[float, float]], least: Callable[..., tuple[float, float]], rounds: int) -> str:
    measure()  # from now on the prompts are in the prefix cache
    found, results = limits(), []
    for _ in range(rounds):
        before, (seconds, keys), found = found, measure(), limits()
        reading, arithmetic = least(keys, {kind: (before[kind] + found[kind]) / 2 for kind in found})
        results.append((1e3 * seconds, 1e3 * reading, 1e3 * arithmetic, max(reading, arithmetic) / seconds))
    *times, shares = zip(*results, strict=True)
    return " | ".join([f"{keys:,.0f}", *map(with_spread, times), with_spread(shares, ".0%")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=10_000, help="of the long prompt; 0 leaves it out")
    parser.add_argument("--streams", type=int, nargs="*", default=[16, 64])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    writer = Client("localhost", seed=1)
    cases = [([writer.prompt(args.words)], float(CHOSEN_EXPERTS))] if args.words else []
    if batches := [[writer.prompt(9) for _ in range(streams)] for streams in args.streams]:
        settings = {"kv_cache_dtype": args.kv_cache_dtype, "speculative_config": {"method": "none"}}
        with LLM(GRANITE, quantization="int4", enforce_eager=True, **settings) as llm:
            cases += [(prompts, experts_touched(llm, prompts)) for prompts in batches]

    print(f"{processor()}\n{describe(limits())}\n")
    print("| Streams | Experts a layer | Keys | A step, ms | Memory time | Arithmetic time | Share of the limit |")
    print("|---" * 7 + "|", flush=True)
    with launched(moonlet(GRANITE, "--quantization", "int4", "--kv-cache-dtype", args.kv_cache_dtype)) as server:
        for prompts, experts in cases:
            least = partial(least_seconds, len(prompts), experts, 2 if args.kv_cache_dtype == "auto" else 1)
            figures = row(partial(step, server.client, prompts), least, args.rounds)
            print(f"| {len(prompts)} | {experts:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
