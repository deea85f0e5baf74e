"""Decoding with experts on disk: memory, hit rate and speed for each size of the cache, beside the disk's own speed.

    python -m benchmarks.cpu.offloading MODEL --quantization int4 --caches 1GiB 4GiB [--dummy 100]

Each size runs in a process of its own. A cache of `all` keeps the model in memory. Linux only.

Random weights send nearly all tokens to the same experts, since attention drowns their embeddings. So --dummy takes
a factor for those: the larger it is, the more a token's experts depend on the token alone.
"""

import argparse
import mmap
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from moonlet import LLM, SamplingParams, Token
from moonlet.config.flags import space
from moonlet.weights.store_files import StoreFolder

QUESTIONS = [
    "Tell me about the history of the bicycle.",  # fills the cache
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists.",
    "Plan three days in Lisbon for a family.",
]
TIERS = "ram", "disk", "unused"
DEPTH, READS = 16, 384


def disk_speed(store: Path, size: int) -> float:
    """Bytes a second, for direct reads of an expert's size from anywhere in the store, with a full queue."""
    memory = mmap.mmap(-1, DEPTH * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))
    file, count = os.open(store, os.O_RDONLY | os.O_DIRECT), store.stat().st_size // size

    def read(thread: int) -> None:
        for _ in range(READS // DEPTH):
            os.preadv(file, [memoryview(memory)[thread * size :][:size]], random.randrange(count) * size)

    start = time.perf_counter()
    with ThreadPoolExecutor(DEPTH) as pool:
        list(pool.map(read, range(DEPTH)))
    os.close(file)
    return READS * size / (time.perf_counter() - start)


def measure(args: argparse.Namespace, cache: str) -> str:
    settings = {
        "quantization": args.quantization,
        "load_format": "dummy" if args.dummy else "auto",
        "expert_cache": None if cache == "all" else space(cache),
        "weight_cache_dir": args.weight_cache_dir,
        "speculative_config": {"method": "none"},
    }
    params = SamplingParams(max_tokens=args.tokens + 1, temperature=1, top_k=-1, top_p=1, seed=0, ignore_eos=True)
    rounds = []
    with LLM(args.model, max_model_len=2048, speech=False, **settings) as llm:
        loaded = llm._engine.client.core.loaded
        tiers = loaded.tiers
        loaded.network.decoder.embed.scale *= args.dummy or 1
        for question in QUESTIONS[: 1 + args.rounds]:
            marks = [(time.perf_counter(), tiers.traffic) for e in llm.stream(question, params) if isinstance(e, Token)]
            (start, before), (end, after) = marks[0], marks[-1]
            rounds.append([args.tokens / (end - start)])
            if cache != "all":
                hits, reads, unused = (after.get(tier, [0])[0] - before.get(tier, [0])[0] for tier in TIERS)
                store = max(StoreFolder(args.weight_cache_dir).stores(), key=lambda store: store.path.stat().st_mtime)
                speed = disk_speed(store.path, size := max(tiers.slots))
                rounds[-1] += [
                    hits / (hits + reads),
                    unused / (reads + unused),
                    speed / 1e9,
                    reads * size / speed / (end - start),
                ]
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    return " | ".join([cache, f"{peak:.2f}", *map(format, medians, (".1f", ".0%", ".0%", ".1f", ".0%"))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--caches", nargs="+", required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--dummy", type=float, help="random weights: only config and tokenizer are read")
    parser.add_argument("--weight-cache-dir")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, choices=range(1, len(QUESTIONS)), default=len(QUESTIONS) - 1)
    args = parser.parse_args()
    print("Cache | Peak GiB | Tokens a second | Hits | Reads in vain | Disk, GB/s | Of what the disk allows")
    for cache in args.caches:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, args, cache).result(), flush=True)


if __name__ == "__main__":
    main()
