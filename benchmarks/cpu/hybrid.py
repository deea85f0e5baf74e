"""Qwen3.6-35B-A3B in int4, with random weights.

It holds decoding against the memory limit, and gives the recurrent ops' share of a prompt of 1,024 tokens.
It needs about 20 GiB, or 3 with --shared.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.cpu.real_size import decode, prefill
from benchmarks.cpu.shared_weights import share_weights
from benchmarks.machine import limits, processor, with_spread
from fixtures.dimensions import QWEN3_6, written
from fixtures.qwen import write_tokenizer
from moonlet import LLM
from moonlet.config.engine import EngineConfig
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.memory import Arena
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Policy

RECURRENT_OPS = "delta_rule", "causal_conv", "gate"


def copy_weights() -> None:
    """Only the first weight of each shape is quantized. The others are copies, which saves most of the loading."""
    pack = Loader.pack_together
    firsts = {}
    arena = Arena()

    def copied(load: Loader, stacks, gated, count: int):
        key = tuple(map(load.spec_of, stacks, gated)), count
        if load.surveying:
            return pack(load, stacks, gated, count)
        if key not in firsts:
            firsts[key] = pack(load, stacks, gated, count)
            return firsts[key]
        return [load.ops.packer.weight(each.spec, arena.take(each.data.shape).copy_(each.data)) for each in firsts[key]]

    Loader.pack_together = copied


def time_recurrent_ops() -> dict[str, float]:
    """Returns the seconds that each op has taken, which grow with every step that is not replayed."""
    seconds = defaultdict(float)

    def timed(op):
        def call(*arguments):
            start = time.perf_counter()
            result = op(*arguments)
            seconds[op.__name__] += time.perf_counter() - start
            return result

        return call

    for name in RECURRENT_OPS:
        setattr(Native, name, timed(getattr(Native, name)))
    return seconds


def state_bytes(config: dict) -> int:
    """Returns the size of one sequence's float32 states."""
    key_width = config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * key_width + values
    layers = config["num_hidden_layers"] - config["num_hidden_layers"] // 4
    return 4 * layers * (key_width * values + 3 * channels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=QWEN3_6["num_hidden_layers"], help="the vocabulary shrinks too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=["decode", "prefill"], default=["decode", "prefill"])
    parser.add_argument("--shared", action="store_true", help="let the layers share their weights")
    args = parser.parse_args()
    vocabulary = max(100_000, QWEN3_6["vocab_size"] * args.layers // QWEN3_6["num_hidden_layers"])
    config = QWEN3_6 | {"num_hidden_layers": args.layers, "vocab_size": vocabulary}

    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(written(config, Path(folder))))
        flags = {"load_format": "dummy", "quantization": "int4", "max_model_len": 2048, "max_num_seqs": 1}
        settings = EngineConfig.from_flags(model=folder, **flags)
        weight_bytes = ModelSpec.of(settings).estimate(Policy.of(settings, gpu=False)).read_bytes
        token_bytes = weight_bytes + 2 * state_bytes(config)  # A token reads the states, and writes them.
        (share_weights if args.shared else copy_weights)()
        seconds = time_recurrent_ops()

        found = defaultdict(list)
        with LLM(folder, speculative_config={"method": "none"}, **flags) as llm:
            for _ in range(args.rounds):
                if "decode" in args.workloads:
                    speed = decode(llm)
                    found["decode, tok/s"].append(speed)
                    found["% of the memory limit"].append(100 * speed * token_bytes / limits()["bytes"])
                if "prefill" in args.workloads:
                    seconds.clear()
                    speed = prefill(llm)
                    found["prefill, tok/s"].append(speed)
                    for name in RECURRENT_OPS:
                        found[f"% of it in {name}"].append(100 * seconds[name] * speed / 1024)

    print(f"{processor()}; a token moves {weight_bytes / 1e6:.0f} MB of weights and {token_bytes / 1e6:.0f} MB in all")
    for name, values in found.items():
        print(f"{name:24} {with_spread(values)}")


if __name__ == "__main__":
    main()
