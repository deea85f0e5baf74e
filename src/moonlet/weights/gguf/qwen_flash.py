"""Qwen3.8-Flash-Next in GGUF files. All that `qwen_hybrid` undoes applies here too."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import FLOAT32
from moonlet.kernels.matrix import Matrix
from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf import qwen_hybrid
from moonlet.weights.gguf.header import Metadata
from moonlet.weights.gguf.names import Names, Views
from moonlet.weights.gguf.tensors import GgufTensor, JoinedRows, OffsetGain, View
from moonlet.weights.part import ALL

ARCHITECTURE = "qwen4exp"

_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_CONNECTION = _MIXER | {"inject": "block_inject_weight"}
# The file has these in its metadata, since its tensors would round them.
_HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "head_offsets": "ngram_heads_offsets",
}
BLOCK: Names = {
    **{f"hc_attn_{stored}": f"attn_hyper_connection.{original}" for stored, original in _CONNECTION.items()},
    **{f"hc_ffn_{stored}": f"mlp_hyper_connection.{original}" for stored, original in _CONNECTION.items()},
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{name}_norm": f"self_attn.indexer.{name}_layernorm" for name in "qk"},
    **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


def config_of(keys: Metadata, views: Views, shared: Config) -> Config:
    ratios = set(keys["attention.compress_ratios"]) - {0}  # Recurrent layers have 0, and so has the MTP head.
    if len(ratios) != 1:
        raise LoadError(f"The file's indexers group {sorted(ratios)} tokens, and moonlet runs one size for all.")
    config = qwen_hybrid.config_of(ARCHITECTURE, keys, views, shared) | {
        "output_gate_type": "sigmoid",  # The file does not say. This is the published model's.
        "hc_count": keys["hyper_connection.count"],
        "hc_lowrank": keys["hyper_connection.low_rank"],
        "indexer_n_heads": keys["attention.indexer.head_count"],
        "indexer_head_dim": keys["attention.indexer.key_length"],
        "indexer_budget": keys["attention.indexer.top_k"],
        "indexer_compress_ratio": ratios.pop(),
    }
    layers = keys.get("ple.layers")
    if not layers:
        return config
    if len(layers) > 1:
        raise LoadError(f"The file has one n-gram table for the layers {layers}, whose rows moonlet cannot tell apart.")
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(keys["ple.head_offsets"]) * views["per_layer_token_embd.weight"].shape[1],
        "ple_conv_kernel_size": keys["ple.conv_kernel"],
        "ngram_size": keys["ple.ngram_size"],
        "heads_per_ngram": keys["ple.heads_per_ngram"],
        "ngram_vocab_size_base": keys["ple.head_vocab_sizes"][0],
        "eos_token_id": keys["ple.eos_token_id"],
    }


def outer_names(config: Config, body: str) -> Names:
    """Returns the names of what lies outside the blocks, besides those that Qwen3.5 has."""
    names = {f"output_hc_{stored}": f"{body}.hyper_connection_mixer.{original}" for stored, original in _MIXER.items()}
    head = f"blk.{config['num_hidden_layers']}.nextn"
    names |= {f"{head}.hc_head_{name}": f"mtp.hyper_connection_mixer.{original}" for name, original in _MIXER.items()}
    names |= {
        f"{head}.{half}_proj": f"mtp.{original}" for half, original in (("e", "fc_embedding"), ("h", "fc_hidden"))
    }
    for number in config.get("ple_layer_ids", ()):
        embedding = f"{body}.layers.{number - 1}.ple.ple_embedding"
        names["per_layer_token_embd"] = f"{embedding}.ngram_embedding"
        names |= {f"ple.{key}": f"{embedding}.{original}" for key, original in _HASH_CONSTANTS.items()}
    return names


def original_tensors(keys: Metadata, views: Views, config: Config) -> Mapping[str, GgufTensor]:
    """Returns the original checkpoint's tensors, under names that `BLOCK` and `outer_names` know."""
    tensors = qwen_hybrid.original_tensors(ARCHITECTURE, views, config)
    for name, view in views.items():
        if ".ple_norm_" in name:
            tensors[name] = OffsetGain(view)
        elif ".ple_conv1d." in name:
            tensors[name] = qwen_hybrid.Converted(view, (view.shape[0], 1, view.shape[-1]), lambda weight: weight)
        elif ".indexer.q_proj." in name:
            key_name = name.replace("q_proj", "k_proj")
            del tensors[name], tensors[key_name]
            tensors[name.replace("q_proj", "qk_proj")] = JoinedRows([view, views[key_name]])
        elif ".nextn.eh_proj." in name:  # The embedding's half comes first.
            del tensors[name]
            tensors |= {name.replace("eh_", f"{half}_"): _HalfOfInputs(view, n) for n, half in enumerate("eh")}
    if "ple_layer_ids" in config:
        tensors |= {f"ple.{key}": _Integers(keys[f"ple.{key}"]) for key in _HASH_CONSTANTS}
    return tensors


class _HalfOfInputs(GgufTensor):
    def __init__(self, view: View, half: int) -> None:
        width = view.shape[1] // 2
        self.shape = view.shape[0], width
        self.format = view.format.divisible(1, width) if view.format.quantized else view.format
        self._view = view
        self._inputs = slice(half * width, (half + 1) * width)

    def matrix(self, rows: slice) -> Matrix:
        return self._view.matrix(rows).widen(self.format).cut(ALL, self._inputs)


class _Integers(GgufTensor):
    """A list in the metadata."""

    format = FLOAT32

    def __init__(self, values: list[int]) -> None:
        self.shape = (len(values),)
        self._values = torch.tensor(values, dtype=torch.int64)

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    def read(self) -> Tensor:
        return self._values

    def matrix(self, rows: slice) -> Matrix:
        raise LoadError("The hash constants of the n-gram table are no matrix.")
