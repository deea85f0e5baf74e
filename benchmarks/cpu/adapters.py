"""Granite in int4 with rank-16 adapters on every projection, against a server without adapters.

The figures are medians of rounds that the two servers take in turn.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from benchmarks.cpu.perplexity import GRANITE
from benchmarks.cpu.workloads import decode, prefill
from benchmarks.machine import launched, moonlet, processor, with_spread
from moonlet.entrypoints.cli.load import Client

RANK = 16
ADAPTERS = 8
STREAMS = 16
TOKENS = 48


def write_adapter(folder: Path, seed: int) -> None:
    """It is as PEFT saves one for attention's four projections and for the stacked experts."""
    config = json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_bytes())
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    cached = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    all_experts = RANK * config["num_local_experts"]
    shapes = {  # the outputs, the inputs and the rows of A
        "self_attn.q_proj": (hidden, hidden, RANK),
        "self_attn.k_proj": (cached, hidden, RANK),
        "self_attn.v_proj": (cached, hidden, RANK),
        "self_attn.o_proj": (hidden, hidden, RANK),
        "block_sparse_moe.experts.base_layer": (2 * width, hidden, all_experts),
        "block_sparse_moe.experts": (hidden, width, all_experts),
    }
    torch.manual_seed(seed)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs, rows) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{name}.lora_A.weight"] = (torch.randn(rows, inputs) / inputs**0.5).bfloat16()
            tensors[f"{name}.lora_B.weight"] = (torch.randn(outputs, rows) / 1000).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))


def streams(clients: Sequence[Client]) -> float:
    """The decode steps of all streams: tokens a second, by the stream that waited for no other's prompt."""

    def stream(number: int) -> tuple[float, float]:
        client = clients[number % len(clients)]
        start = time.perf_counter()
        timing = client.chat(client.prompt(9), TOKENS)
        return start + timing.arrivals[0], timing.ended - timing.arrivals[0]

    with ThreadPoolExecutor(STREAMS) as pool:
        _, seconds = max(pool.map(stream, range(STREAMS)))
    return STREAMS * (TOKENS - 1) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    workloads = {
        "one stream": lambda clients: decode(clients[0]),
        f"{STREAMS} streams over {ADAPTERS} adapters": streams,
        "a prompt": lambda clients: prefill(clients[0]),
    }
    flags = "--quantization", "int4", "--max-model-len", "2048"
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        names = [f"adapter-{number}" for number in range(ADAPTERS)]
        for seed, name in enumerate(names):
            write_adapter(Path(folder, name), seed)
        modules = [f"{name}={Path(folder, name)}" for name in names]
        with (
            launched(moonlet(GRANITE, *flags)) as plain,
            launched(moonlet(GRANITE, *flags, "--lora-modules", *modules)) as adapted,
        ):
            clients = [Client(adapted.client.url, name, seed=seed) for seed, name in enumerate(names)]
            for name, work in workloads.items():
                pairs = [(work([plain.client]), work(clients)) for _ in range(rounds)]
                base, with_adapters = map(statistics.median, zip(*pairs, strict=True))
                shares = with_spread((adapted_rate / base_rate for base_rate, adapted_rate in pairs), ".0%")
                print(f"{name}: {with_adapters:.1f} of {base:.1f} tokens a second, {shares}", flush=True)


if __name__ == "__main__":
    main()
