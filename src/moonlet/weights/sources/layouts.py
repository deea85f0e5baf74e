"""Presents the tensors of a safetensors checkpoint under the published names, however it was saved again.

transformers nests and renames modules in memory, and a trainer or a merge tool may save them that way.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from msgspec import field
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.weights.config_schema import JsonConfig, PositiveInt
from moonlet.weights.part import Part
from moonlet.weights.source import DerivedTensor, FileSource, FormatReader, StoredTensor
from moonlet.weights.sources.gpt_oss import split_gpt_oss_experts

# These modules only hold others. Which of them a name has differs between versions, and means nothing.
_WRAPPERS = frozenset(
    ("model", "thinker", "language_model", "text_model", "module", "base_model", "base_layer", "_orig_mod")
) | {"bert", "roberta"}
_UNNEEDED_SUFFIXES = (
    # Buffers that are computed anew
    "inv_freq",
    "position_ids",
    # A trainer's value head
    "v_head.summary.weight",
    "v_head.summary.bias",
    # The scales of quantized activations and KV caches
    ".input_global_scale",
    ".prob_output_scale",
    *(f".{of}_{kind}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
)
# From the names in transformers' memory to the published ones.
_RENAMES = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"(experts\.(?:gate_up|down)_proj)(_scale|_scale_inv)?$": r"\1.weight\2",
    r"block_sparse_moe\.experts\.gate_up_proj": "block_sparse_moe.input_linear",
    r"block_sparse_moe\.experts\.down_proj": "block_sparse_moe.output_linear",
    r"block_sparse_moe\.router\.weight": "block_sparse_moe.router.layer.weight",
    r"^vision_tower\.layers\.(\d+)\.(norm|mlp\.fc)1\.": r"vision_tower.encoder.blocks.\1.\g<2>0.",
    r"^vision_tower\.layers\.(\d+)\.(norm|mlp\.fc)2\.": r"vision_tower.encoder.blocks.\1.\g<2>1.",
    r"^vision_tower\.layers\.(\d+)\.attn\.proj\.": r"vision_tower.encoder.blocks.\1.wo.",
    r"^vision_tower\.final_layernorm\.": "vision_tower.encoder.final_layernorm.",
    r"pos_emb\.position_embeddings": "pos_emb.weight",
    r"^mm_projector\.in_proj\.": "mm_projector.proj.0.",
    r"^mm_projector\.out_proj\.": "mm_projector.proj.2.",
    r"^vision_tower\.(embeddings|encoder\.layers|post_layernorm)\.": r"vision_tower.vision_model.\1.",
    # Gemma's projection and Mixtral's router get the names that such matrices usually have.
    r"mm_input_projection_weight$": "mm_input_projection.weight",
    r"block_sparse_moe\.gate\.": "mlp.gate.",
    # So does the rest of Kimi-Linear's and K3's MLPs. transformers moves some tensors into a `forget_gate`.
    r"block_sparse_moe\.(shared_experts\.|routed_expert_|(?:gate|up|down)_proj\.)": r"mlp.\1",
    r"self_attn\.forget_gate\.": "self_attn.",
}
_NUMBERED_EXPERT = re.compile(r"experts\.\d")
_MIXTRAL_EXPERT = re.compile(r"block_sparse_moe\.(experts\.\d+)\.(w[123])\.")
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_EXPERT_MODULE = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj")
_MOONVIT_QUERY = re.compile(r"vision_tower\.layers\.(\d+)\.attn\.q_proj\.(weight|bias)")


class _Tying(JsonConfig):
    tie_word_embeddings: bool = False


class _VisionHeads(JsonConfig):
    vt_num_attention_heads: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None


class LayoutConfig(_Tying):
    """The keys of config.json that say how tensors were saved."""

    text_config: _Tying = field(default_factory=_Tying)
    vision_config: _VisionHeads = field(default_factory=_VisionHeads)


class AnyLayout(FileSource):
    def __init__(self, saved: Mapping[str, StoredTensor], config: LayoutConfig, *readers: FormatReader) -> None:
        entries = {entry_key(name): tensor for name, tensor in saved.items() if not name.endswith(_UNNEEDED_SUFFIXES)}
        split_gpt_oss_experts(entries)
        _transpose_fused_experts(entries)
        _join_moonvit_qkv(entries, config.vision_config)
        is_tied = config.tie_word_embeddings or config.text_config.tie_word_embeddings
        if is_tied and "lm_head.weight" in entries:  # of the two names for one tensor, either may have been saved
            entries.setdefault("embed_tokens.weight", entries["lm_head.weight"])
        super().__init__(entries, *readers)
        self._saved = saved

    def key(self, name: str) -> str:
        return _without_wrappers(name)

    def ignore(self, prefix: str) -> None:
        """A weight update names the tensors that it replaces as they were saved."""
        super().ignore(entry_key(prefix))

    def saved_name(self, key: str) -> str:
        return next((name for name, tensor in self._saved.items() if tensor is self.entries[key]), key)

    def locate(self, part: Part) -> Part:
        if expert := _EXPERT_MODULE.fullmatch(part.module):
            return self._in_fused_experts(part, experts=expert[1], index=int(expert[2]), projection=expert[3])
        if part.index is not None and not self.has(part.module):
            return _in_separate_experts(part)
        return part

    def _in_fused_experts(self, part: Part, experts: str, index: int, projection: str) -> Part:
        """Fused experts are stacked in `down_proj` and `gate_up_proj`, where each one's gate comes before its up."""
        fused_shape = self.shape(f"{experts}.down_proj.weight")
        if not fused_shape:
            return part
        outputs, inputs = part.shape
        count = max(fused_shape[0], index + 1)  # if the stack is too short, its shape is then reported as wrong
        if projection == "down":
            return replace(part, module=f"{experts}.down_proj", shape=(count, outputs, inputs), index=index)
        offset = outputs if projection == "up" else 0
        start, stop, _ = part.outputs.indices(outputs)
        rows = slice(offset + start, offset + stop)
        return Part(f"{experts}.gate_up_proj", (count, 2 * outputs, inputs), rows, part.inputs, index)


def entry_key(saved_name: str) -> str:
    """Returns the one key for all the names under which a tensor may be saved."""
    return _published_name(_without_wrappers(saved_name))


def _without_wrappers(name: str) -> str:
    return ".".join([word for word in name.split(".") if word not in _WRAPPERS])


def _in_separate_experts(part: Part) -> Part:
    """Granite publishes its experts stacked, but quantizing tools give each one modules of its own."""
    block, _, stack = part.module.rpartition(".")
    expert = f"{block}.experts.{part.index}"
    _, outputs, inputs = part.shape
    if stack == "output_linear":
        return Part(f"{expert}.down_proj", (outputs, inputs), part.outputs, part.inputs)
    width = outputs // 2
    start, stop, _ = part.outputs.indices(outputs)
    if start < width:
        return Part(f"{expert}.gate_proj", (width, inputs), slice(start, stop))
    return Part(f"{expert}.up_proj", (width, inputs), slice(start - width, stop - width))


def _published_name(name: str) -> str:
    if _NUMBERED_EXPERT.search(name):  # most tensors are these, and only Mixtral spells them otherwise
        return _MIXTRAL_EXPERT.sub(lambda match: f"mlp.{match[1]}.{_MIXTRAL_PROJECTIONS[match[2]]}.", name)
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _transpose_fused_experts(entries: dict[str, StoredTensor]) -> None:
    """Qwen3-VL publishes its fused experts with the inputs first. One matrix may be square, so both are compared."""
    for down_name in [name for name in entries if name.endswith("experts.down_proj.weight")]:
        gate_up_name = down_name.removesuffix("down_proj.weight") + "gate_up_proj.weight"
        if gate_up_name not in entries or len(entries[down_name].shape) != 3:
            continue
        count, width, hidden = entries[down_name].shape
        if entries[gate_up_name].shape == (count, hidden, 2 * width):
            for name in down_name, gate_up_name, f"{down_name}_scale_inv", f"{gate_up_name}_scale_inv":
                if name in entries:
                    entries[name] = _transposed(entries[name])


def _transposed(tensor: StoredTensor) -> DerivedTensor:
    shape = (*tensor.shape[:-2], *reversed(tensor.shape[-2:]))
    return DerivedTensor(tensor.dtype, shape, lambda: tensor.read().mT)


def _join_moonvit_qkv(entries: dict[str, StoredTensor], config: _VisionHeads) -> None:
    """transformers splits MoonViT's `wqkv` into three matrices."""
    for match in list(filter(None, map(_MOONVIT_QUERY.fullmatch, entries))):
        names = [match[0].replace("q_proj", f"{kind}_proj") for kind in "qkv"]
        if all(name in entries for name in names):
            heads = config.vt_num_attention_heads or config.num_attention_heads
            if heads is None:
                raise LoadError("config.json lacks vision_config.num_attention_heads.")
            q, k, v = map(entries.pop, names)
            entries[f"vision_tower.encoder.blocks.{match[1]}.wqkv.{match[2]}"] = _joined_qkv(q, k, v, heads)


def _joined_qkv(q: StoredTensor, k: StoredTensor, v: StoredTensor, heads: int) -> DerivedTensor:
    def with_adjacent_pairs(tensor: StoredTensor) -> Tensor:
        """transformers moves the two numbers of each rotary pair to the two halves of a head."""
        return tensor.read().unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)

    def read() -> Tensor:
        return torch.cat((with_adjacent_pairs(q), with_adjacent_pairs(k), v.read()))

    return DerivedTensor(q.dtype, (3 * q.shape[0], *q.shape[1:]), read)
