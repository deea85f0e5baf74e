"""Qwen3-Next and Qwen3.5 in GGUF files, whose converter changes values and the order of heads as well as names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import FLOAT32
from moonlet.kernels.matrix import Matrix
from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.header import Metadata
from moonlet.weights.gguf.names import Names, Views
from moonlet.weights.gguf.tensors import GgufTensor, OffsetGain, View
from moonlet.weights.part import Shape
from moonlet.weights.source import StoredMatrix

ARCHITECTURES = {
    "qwen3next": "Qwen3NextForCausalLM",
    "qwen35": "Qwen3_5ForCausalLM",
    "qwen35moe": "Qwen3_5MoeForCausalLM",
    "qwen4exp": "Qwen4ExpForCausalLM",  # `qwen_flash` has what is new in it.
}
# These are a block's names where they differ from Llama's.
BLOCK: Names = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",  # Qwen3-Next's first files have this instead of those two.
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}
_NEXTN: Names = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
    "embed_tokens": "embed_tokens",  # A file may have copies of these two.
    "shared_head_head": "head",
}


def config_of(architecture: str, keys: Metadata, views: Views, shared: Config) -> Config:
    """Adds to the keys that all decoders have."""
    layers = range(shared["num_hidden_layers"])
    config = shared | {
        "architectures": [ARCHITECTURES[architecture]],
        "partial_rotary_factor": keys["rope.dimension_count"] / shared["head_dim"],
        "layer_types": ["linear_attention" if f"blk.{n}.ssm_a" in views else "full_attention" for n in layers],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "mtp_num_hidden_layers": keys.get("nextn_predict_layers", 0),
    }
    if not keys.get("expert_count"):
        return config
    return config | {
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"],
    }


def mtp_names(config: Config, block: Names) -> Names:
    """The file has the head for multi-token prediction as blocks after the last."""
    names: dict[str, str] = {}
    for index in range(config["mtp_num_hidden_layers"]):
        prefix = f"blk.{config['num_hidden_layers'] + index}"
        names |= {f"{prefix}.{stored}": f"mtp.layers.{index}.{original}" for stored, original in block.items()}
        names |= {f"{prefix}.nextn.{stored}": f"mtp.{original}" for stored, original in _NEXTN.items()}
    return names


def original_tensors(architecture: str, views: Views, config: Config) -> dict[str, GgufTensor]:
    """Returns the original checkpoint's values in its order, still under the file's names."""
    key_heads = config["linear_num_key_heads"]
    value_heads = config["linear_num_value_heads"]
    width = config["linear_value_head_dim"]
    key_channels = 2 * key_heads * config["linear_key_head_dim"]
    # These give the place in the file of each original head, row and channel. Qwen3.5's files have the first value
    # head of every key head, then the second of each, and so on.
    heads = torch.arange(value_heads)
    if architecture != "qwen3next" and value_heads % key_heads == 0:
        heads = heads.view(-1, key_heads).T.flatten()
    rows = torch.arange(value_heads * width).view(-1, width)[heads].flatten()
    channels = torch.cat((torch.arange(key_channels), key_channels + rows))
    row_orders = {"attn_qkv": channels, "attn_gate": rows, "ssm_alpha": heads, "ssm_beta": heads}

    def original(name: str, view: View) -> GgufTensor:
        module = name.split(".")[2] if name.startswith("blk.") else name
        if module in row_orders:
            _check_size(name, view.shape[0], len(row_orders[module]))
            return view.permuted(row_orders[module])
        if module == "ssm_conv1d":
            _check_size(name, view.shape[0], len(channels))
            return Converted(view, (len(channels), 1, view.shape[-1]), lambda weight: weight[channels])
        if module in ("ssm_a", "ssm_dt"):
            _check_size(name, view.shape[0], len(heads))
            return Converted(view, view.shape, partial(_a_log if module == "ssm_a" else torch.take, index=heads))
        if module == "ssm_out" and heads.tolist() != sorted(heads.tolist()):
            _check_size(name, view.shape[-1], len(rows))
            return _ReorderedInputs(view, heads)
        if module == "ffn_gate_inp_shexp":
            return replace(view, shape=(1, view.shape[-1]))
        if name.endswith("norm.weight") and module != "ssm_norm":
            return OffsetGain(view)
        return view

    tensors = {name: original(name, view) for name, view in views.items()}
    for name in [name for name in views if ".ffn_gate_up_exps." in name]:
        del tensors[name]
        halves = views[name].split(*[views[name].shape[1] // 2] * 2)
        tensors |= {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    return tensors


def _a_log(rates: Tensor, index: Tensor) -> Tensor:
    """The file has -exp(A_log)."""
    return rates[index].neg().log()


def _check_size(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise LoadError(f"{name} has a side of {found}, but the file's metadata call for {expected}.")


class Converted(GgufTensor):
    """A small tensor that is computed from a stored one."""

    format = FLOAT32

    def __init__(self, view: View, shape: Shape, convert: Callable[[Tensor], Tensor]) -> None:
        self.shape = shape
        self._view = view
        self._convert = convert

    def matrix(self, rows: slice) -> Matrix:
        return Matrix.of(self._convert(self._view.read().float()).reshape(self.shape[0], -1)[rows])


class _ReorderedInputs(GgufTensor):
    """A matrix whose nth head of inputs is head `heads[n]` of a stored one.

    A K-quant's block spans two heads, so each head gets its own copy of the block's scales. That loses nothing, and
    adds an eighth of a bit to a weight. In return, ranks and adapters meet the heads in their original order.
    """

    def __init__(self, view: View, heads: Tensor) -> None:
        self.shape = view.shape
        self.format = view.format.divisible(1, view.shape[1] // len(heads)) if view.format.quantized else view.format
        self._view = view
        self._heads = heads

    def stored(self) -> StoredMatrix:
        return self._view.stored()._replace(format=self.format, read=self.matrix)

    def matrix(self, rows: slice) -> Matrix:
        return self._view.matrix(rows).widen(self.format).map(self._reordered)

    def _reordered(self, tensor: Tensor) -> Tensor:
        if tensor.shape[1] == 1:  # It has one scale for a whole row.
            return tensor
        as_bytes = tensor.contiguous().view(torch.uint8)  # Torch cannot index every type of scale.
        return as_bytes.unflatten(1, (len(self._heads), -1))[:, self._heads].flatten(1).view(tensor.dtype)
