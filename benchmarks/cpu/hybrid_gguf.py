"""Measures moonlet against llama.cpp through HTTP, on one Q4_K_M file of Qwen3.6-35B-A3B with random weights.

The file has some of the 40 layers, and the same share of the vocabulary, so that the head weighs as much as in the
whole model. Each layer takes 0.5 GB in each server, and twice that on disk.
"""

import argparse
import json
import math
import os
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
from gguf import GGML_QUANT_SIZES, TokenType
from gguf import GGMLQuantizationType as Type

from benchmarks.cpu.compare import show
from benchmarks.cpu.workloads import WORKLOADS
from benchmarks.machine import THREADS, describe, launched, limits, moonlet, processor
from fixtures.dimensions import QWEN3_6
from fixtures.gguf_files import Contents
from fixtures.hybrids import gguf_keys
from moonlet.entrypoints.cli.load import Client

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_SPECIAL = ["<|im_start|>", "<|im_end|>"]


class RandomBlocks:
    """Random matrices whose weights have a mean of 0 and a deviation of about 0.02. They share their memory."""

    def __init__(self, most_weights: int) -> None:
        self._pool_blocks = most_weights * 5 // 4 // 256
        self._random = np.random.default_rng(0)
        self._pools = {type: self._pool(type) for type in (Type.Q4_K, Type.Q6_K)}

    def matrix(self, type: Type, *shape: int) -> tuple[Type, np.ndarray]:
        count = math.prod(shape) // 256
        start = self._random.integers(len(self._pools[type]) - count)
        return type, self._pools[type][start : start + count].reshape(*shape[:-1], -1)

    def _pool(self, type: Type) -> np.ndarray:
        blocks = self._random.integers(256, size=(self._pool_blocks, GGML_QUANT_SIZES[type][1]), dtype=np.uint8)
        if type == Type.Q4_K:  # A scale and a minimum for the block, and then those of its groups, all at their most.
            blocks[:, :4] = np.array([2**-14, 7.5 * 2**-14], np.float16).view(np.uint8)
            blocks[:, 4:16] = 255
        else:
            blocks[:, -2:] = np.array([2**-16], np.float16).view(np.uint8)
        return blocks


def tensors(config: dict) -> dict:
    """The types are those that llama-quantize gives for Q4_K_M."""
    layers = config["num_hidden_layers"]
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    experts = config["num_experts"]
    width = config["moe_intermediate_size"]
    blocks = RandomBlocks(hidden * max(experts * width, config["vocab_size"], channels, 2 * queries))

    # llama.cpp fails on a reply that is not UTF-8, so the 256 tokens that are bytes get logits of 0.
    head = blocks.matrix(Type.Q6_K, config["vocab_size"], hidden)[1].copy()
    head[:256] = 0
    found = {
        "token_embd.weight": blocks.matrix(Type.Q4_K, config["vocab_size"], hidden),
        "output.weight": (Type.Q6_K, head),
        "output_norm.weight": torch.ones(hidden),
    }
    for layer in range(layers):
        is_finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        finer = Type.Q6_K if is_finer else Type.Q4_K
        block = {
            "attn_norm.weight": torch.ones(hidden),
            "post_attention_norm.weight": torch.ones(hidden),
            "ffn_gate_inp.weight": torch.randn(experts, hidden) * 0.02,
            "ffn_gate_inp_shexp.weight": torch.randn(hidden) * 0.02,
        }
        for kind, stack in ("exps", [experts]), ("shexp", []):
            block[f"ffn_gate_{kind}.weight"] = blocks.matrix(Type.Q4_K, *stack, width, hidden)
            block[f"ffn_up_{kind}.weight"] = blocks.matrix(Type.Q4_K, *stack, width, hidden)
            block[f"ffn_down_{kind}.weight"] = blocks.matrix(finer, *stack, hidden, width)
        if layer % 4 == 3:
            block |= {
                "attn_q.weight": blocks.matrix(Type.Q4_K, 2 * queries, hidden),
                "attn_k.weight": blocks.matrix(Type.Q4_K, keys, hidden),
                "attn_v.weight": blocks.matrix(finer, keys, hidden),
                "attn_output.weight": blocks.matrix(Type.Q4_K, hidden, queries),
                "attn_q_norm.weight": torch.ones(config["head_dim"]),
                "attn_k_norm.weight": torch.ones(config["head_dim"]),
            }
        else:
            block |= {
                "attn_qkv.weight": blocks.matrix(finer, channels, hidden),
                "attn_gate.weight": blocks.matrix(Type.Q4_K, values, hidden),
                "ssm_alpha.weight": blocks.matrix(Type.Q4_K, heads, hidden),
                "ssm_beta.weight": blocks.matrix(Type.Q4_K, heads, hidden),
                "ssm_conv1d.weight": torch.randn(channels, 4) * 0.3,
                "ssm_a": -torch.rand(heads) - 0.01,
                "ssm_dt.bias": torch.zeros(heads),
                "ssm_norm.weight": torch.ones(config["linear_value_head_dim"]),
                "ssm_out.weight": blocks.matrix(Type.Q4_K, hidden, values),
            }
        found |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    return found


def vocabulary(size: int) -> dict:
    """Each word of the load generator is one token, and made-up words fill the rest."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([Client("").words("user", 10_000)["content"]], show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    tokens += [f"Ġw{number}" for number in range(size - len(tokens) - len(_SPECIAL))]
    keys = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": tokens + _SPECIAL,
        "token_type": [int(TokenType.NORMAL)] * len(tokens) + [int(TokenType.CONTROL)] * len(_SPECIAL),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "eos_token_id": size - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": _TEMPLATE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server", metavar="LLAMA_SERVER")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, default=QWEN3_6["num_experts"], help="fewer take less memory")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    size = QWEN3_6["vocab_size"] * args.layers // QWEN3_6["num_hidden_layers"]
    config = QWEN3_6 | {"num_hidden_layers": args.layers, "vocab_size": size, "num_experts": args.experts}

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # so that the packed weights go when the file does
        path = Path(folder, "random-Q4_K_M.gguf")
        Contents("qwen35moe", gguf_keys(config, "qwen35moe") | vocabulary(size), tensors(config)).write(path)
        own = moonlet(str(path), "--max-model-len", "4096")
        peer = [args.llama_server, "-m", str(path), "-a", "m", "-t", str(THREADS)]
        peer += ["-fa", "on", "-np", "1", "-c", "4096"]
        print(f"{processor()}; {args.layers} layers, {path.stat().st_size / 1e9:.1f} GB\n")
        print(f"| | Workload | moonlet | llama.cpp | Times as fast | |\n{'|---' * 6}|")
        with launched(own) as ours, launched(peer) as theirs:
            os.sync()  # Otherwise the system would write both files to disk during the measurements.
            for name in "decode", "prefill":
                pairs = [[WORKLOADS[name](server.client) for server in (ours, theirs)] for _ in range(1 + args.rounds)]
                # The first round is left out, since it pays for the page faults of the weights and buffers.
                show("Q4_K_M", f"{name}, tok/s", pairs[1:], seconds=False)
    print(f"\nLimits: {describe(limits())}")


if __name__ == "__main__":
    main()
