"""Qwen3.8-Flash-Next's text model in int4 with random weights, and with its experts and its table on disk.

It gives the peak memory, and the time of a token at 4k and at 32k of context. It needs 5 GB of disk. Linux only.

To be quick, the layers all read one layer's experts from disk, though each caches them for itself. Their other weights
are copies, which take their full memory. The table's 128 shards are all the same 800 MB, which start out uncached.
A short prompt is answered in the usual way. The long contexts are not computed, but filled with random keys.
A disk that sets the pace hides what the context costs, so the ratio is also measured with the experts in memory.
"""

import argparse
import os
import random
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.cpu.hybrid import copy_weights
from benchmarks.machine import processor, with_spread
from fixtures.dimensions import FLASH_NEXT, written
from fixtures.qwen import write_tokenizer
from moonlet import LLM, SamplingParams
from moonlet.config.flags import space
from moonlet.kernels.index_cache import IndexCache
from moonlet.kernels.interface import PAGE_SIZE, Heads
from moonlet.layers.experts.cache import ExpertCache, Traffic
from moonlet.layers.sparse_attention import SparseAttention
from moonlet.loading import load as loading
from moonlet.weights.disk_table import ShardedTable
from moonlet.weights.loader import Loader
from moonlet.weights.sources.safetensors import FileTensor
from moonlet.worker.model_input import ModelInput
from moonlet.worker.worker import Worker

CONTEXTS = 4096, 32768
CAPACITY = CONTEXTS[-1] + 1024
WARM_UP_TOKENS = 4
SHARDS = 128
SHARD_SHAPE = 2_500_012, 160
EMBEDDING_SCALE = 200  # Otherwise random layers drown the embedding, and all tokens choose the same experts.


def share_experts_on_disk() -> None:
    """The store then holds only the first weight of each shape, which is also all that `copy_weights` packs.

    Only one expert is quantized, and it is written once for each expert of a layer.
    """
    open_store = loading.open_store
    records = []

    def open_small_store(spec, rank, needs, packer):
        firsts = {weight.entry[1:]: weight for weight in reversed(needs.weights) if weight.entry}
        return open_store(spec, rank, replace(needs, weights=list(firsts.values())), packer)

    def first_records(load, stacks, gated, count):
        if not records:
            entry, choices = load._plan_entry(stacks, gated, count)
            one_expert = next(load._read_records(entry, stacks, choices))
            records.append(load.store.records(entry, [one_expert] * count))
        return records[0]

    loading.open_store = open_small_store
    Loader.leave_on_disk = first_records


def table_on_disk(path: Path) -> ShardedTable:
    shard = FileTensor(path, 0, torch.bfloat16, SHARD_SHAPE)
    block = (torch.randn(2**22) * 0.02).bfloat16().view(torch.uint8).numpy()
    with path.open("wb") as file:
        while file.tell() < shard.size:
            file.write(block.data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return ShardedTable([shard] * SHARDS)


@torch.inference_mode()
def fill_cache(worker: Worker) -> None:
    """Random keys make the indexer choose groups from all over the context, which is its dearest case."""
    ops = worker.ops
    blocks = worker.network.decoder.blocks
    caches = worker.runner.caches.by_layer
    slots = torch.arange(CAPACITY, dtype=torch.int32)
    keys, values = torch.randn(2, CAPACITY, FLASH_NEXT["num_key_value_heads"], FLASH_NEXT["head_dim"])
    for block, cache in zip(blocks, caches, strict=False):
        if isinstance(block.attention, SparseAttention):
            config = block.attention.config
            keys_and_values, extras = cache
            ops.store(keys_and_values, Heads(keys, values), slots)
            index = IndexCache.within(extras, PAGE_SIZE, config.group_size, config.width, config.rotary_width)
            raw_keys, cos_sin = torch.randn(CAPACITY, config.width), torch.rand(CAPACITY, config.rotary_width)
            ops.store_index_keys(index, raw_keys, slots, cos_sin, block.attention.k_gain, config.eps)
    caches[len(blocks)].states.zero_()  # These are the token ids.
    worker.load_state(0, [])


@torch.inference_mode()
def token_seconds(worker: Worker, token: int, position: int, new_pages=()) -> float:
    positions = np.full((1, 3), position, np.float32)
    step = ModelInput([0], [position], [position + 1], [1], new_pages, positions, [token], adapter_ids=[0])
    start = time.perf_counter()
    worker.execute(step)
    logits = worker.finish().logits
    seconds = time.perf_counter() - start
    assert logits.isfinite().all()
    return seconds


def report(worker: Worker, experts: ExpertCache, title: str, draw_token, count: int) -> None:
    """The two contexts take turns, so that a change in the machine's speed meets both."""

    def run(offsets: range) -> list[list[float]]:
        return [[token_seconds(worker, draw_token(), context + offset) for context in CONTEXTS] for offset in offsets]

    run(range(WARM_UP_TOKENS))
    experts.traffic = {}
    rounds = run(range(WARM_UP_TOKENS, WARM_UP_TOKENS + count))
    from_disk, from_ram = (experts.traffic.get(tier, Traffic()).experts for tier in ("disk", "ram"))
    short, long = ([1000 * seconds for seconds in each] for each in zip(*rounds, strict=True))
    ratio = statistics.median(long) / statistics.median(short)
    at_4k, at_32k = (with_spread(each, ".0f") for each in (short, long))
    print(f"{title}: {at_4k} ms at 4k, {at_32k} ms at 32k, which is {ratio:.2f} times")
    print(f"  {from_disk / (from_disk + from_ram):.0%} of the experts came from disk")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--layers",
        type=int,
        default=FLASH_NEXT["num_hidden_layers"],
        help="the vocabulary and the expert cache shrink too",
    )
    parser.add_argument("--expert-cache", type=space, default="8GiB")
    parser.add_argument("--tokens", type=int, default=16, help="that are timed at each context")
    parser.add_argument("--folder", help="on the disk to be measured")
    args = parser.parse_args()
    share = args.layers / FLASH_NEXT["num_hidden_layers"]
    config = FLASH_NEXT | {"num_hidden_layers": args.layers, "vocab_size": round(FLASH_NEXT["vocab_size"] * share)}
    copy_weights()
    share_experts_on_disk()

    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        write_tokenizer(Path(written(config, folder / "model")))
        flags = {"load_format": "dummy", "quantization": "int4", "max_model_len": CAPACITY, "max_num_seqs": 1}
        flags |= {"expert_cache": round(args.expert_cache * share), "weight_cache_dir": str(folder / "weights")}
        with LLM(folder / "model", speculative_config={"method": "none"}, **flags) as llm:
            loaded = llm._engine.client.core.loaded
            worker = loaded.workers.worker
            decoder = worker.network.decoder
            decoder.embed.scale *= EMBEDDING_SCALE
            decoder.blocks[1].ngrams.lookup.table = table_on_disk(folder / "table")
            [output] = llm.generate([list(range(30, 62))], SamplingParams(max_tokens=8, ignore_eos=True))
            print(f"{processor()}; {args.layers} layers answered with {len(output.outputs[0].token_ids)} tokens")

            fill_cache(worker)
            token_seconds(worker, 30, 0, new_pages=[(0, page, page) for page in range(CAPACITY // PAGE_SIZE)])
            rng = random.Random(0)
            report(worker, loaded.tiers, "Random tokens", lambda: rng.randrange(config["vocab_size"]), args.tokens)
            report(worker, loaded.tiers, "One token over and over", lambda: 30, args.tokens)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
