"""The tensors of a safetensors checkpoint, under the names of the published one, however it was saved again.

transformers nests and renames modules in memory, and a trainer or a merge tool may save them so.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.weights.checkpoint import Config
from moonlet.weights.part import Part, Shape
from moonlet.weights.source import FileSource, FormatReader, StoredTensor

# Modules that only hold others. Which of them a name has differs between versions, and tells nothing.
_WRAPPERS = frozenset(
    ("model", "thinker", "language_model", "text_model", "module", "base_model", "base_layer", "_orig_mod")
)
# Buffers that are computed anew, a trainer's value head, and the scales of quantized activations and caches.
_UNNEEDED = (
    *("inv_freq", "position_ids", "v_head.summary.weight", "v_head.summary.bias", ".input_global_scale"),
    *(f".{of}_{kind}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    ".prob_output_scale",
)
_RENAMED = {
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
}
_NUMBERED = re.compile(r"experts\.\d")
_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj")


class Derived(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    read: Callable[[], Tensor]


class AnyLayout(FileSource):
    def __init__(self, entries: Mapping[str, StoredTensor], config: Config, *readers: FormatReader) -> None:
        # Most tensors are those of numbered experts, which have only one spelling.
        found = {
            self.key(name) if _NUMBERED.search(name) else _published(self.key(name)): entry
            for name, entry in entries.items()
            if not name.endswith(_UNNEEDED)
        }
        _turn_experts(found)
        _join_moonvit_qkv(found, config)
        if "lm_head.weight" in found and _ties_head(config):  # of two names for one tensor, either may be saved
            found.setdefault("embed_tokens.weight", found["lm_head.weight"])
        super().__init__(found, *readers)
        self._saved = entries

    def key(self, name: str) -> str:
        return ".".join([word for word in name.split(".") if word not in _WRAPPERS])

    def saved_name(self, key: str) -> str:
        return next((name for name, entry in self._saved.items() if entry is self.entries[key]), key)

    def locate(self, part: Part) -> Part:
        if expert := _EXPERT.fullmatch(part.module):
            return self._in_stack(part, expert[1], int(expert[2]), expert[3])
        if part.index is not None and not self.has(part.module):
            return _out_of_stack(part)
        return part

    def _in_stack(self, part: Part, experts: str, index: int, kind: str) -> Part:
        """Fused, all experts are in `gate_up_proj`, each with its gate first, and in `down_proj`."""
        if not (fused := self.shape(f"{experts}.down_proj.weight")):
            return part
        (outputs, inputs), count = part.shape, max(fused[0], index + 1)
        if kind == "down":
            return replace(part, module=f"{experts}.down_proj", shape=(count, outputs, inputs), index=index)
        first, (start, stop, _) = outputs * (kind == "up"), part.outputs.indices(outputs)
        rows = slice(first + start, first + stop)
        return Part(f"{experts}.gate_up_proj", (count, 2 * outputs, inputs), rows, part.inputs, index)


def _out_of_stack(part: Part) -> Part:
    """Quantizing tools give each of Granite's experts modules of its own."""
    (block, _, stack), (_, outputs, inputs) = part.module.rpartition("."), part.shape
    if stack == "output_linear":
        return Part(f"{block}.experts.{part.index}.down_proj", (outputs, inputs), part.outputs, part.inputs)
    width, (start, stop, _) = outputs // 2, part.outputs.indices(outputs)
    kind, first = ("up", width) if start >= width else ("gate", 0)
    return Part(f"{block}.experts.{part.index}.{kind}_proj", (width, inputs), slice(start - first, stop - first))


def _published(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _ties_head(config: Config) -> bool:
    return any(each.get("tie_word_embeddings") for each in (config, config.get("text_config") or {}))


def _turn_experts(entries: dict[str, StoredTensor]) -> None:
    """Qwen3-VL publishes its fused experts with the inputs first. One may be square, so it takes both to tell."""
    for name in [name for name in entries if name.endswith("experts.down_proj.weight")]:
        experts, down = name.removesuffix("down_proj.weight"), entries[name].shape
        gate_up = entries.get(f"{experts}gate_up_proj.weight")
        if gate_up and len(down) == 3 and gate_up.shape == (down[0], down[2], 2 * down[1]):
            names = (f"{experts}{kind}_proj.weight{end}" for kind in ("gate_up", "down") for end in ("", "_scale_inv"))
            entries |= {name: _transposed(entries[name]) for name in names if name in entries}


def _transposed(entry: StoredTensor) -> Derived:
    return Derived(entry.dtype, (*entry.shape[:-2], *entry.shape[:-3:-1]), lambda: entry.read().mT)


def _join_moonvit_qkv(entries: dict[str, StoredTensor], config: Config) -> None:
    """transformers parts MoonViT's `wqkv`, and moves the two numbers of each rotary pair to the halves of a head."""

    def joined(q: StoredTensor, k: StoredTensor, v: StoredTensor) -> Derived:
        vision = config["vision_config"]
        heads = vision.get("vt_num_attention_heads") or vision["num_attention_heads"]

        def paired(entry: StoredTensor) -> Tensor:
            return entry.read().unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)

        return Derived(q.dtype, (3 * q.shape[0], *q.shape[1:]), lambda: torch.cat((paired(q), paired(k), v.read())))

    pattern = re.compile(r"vision_tower\.layers\.(\d+)\.attn\.q_proj\.(weight|bias)")
    for match in list(filter(None, map(pattern.fullmatch, entries))):
        names = [match[0].replace("q_proj", f"{kind}_proj") for kind in "qkv"]
        if all(name in entries for name in names):
            entries[f"vision_tower.encoder.blocks.{match[1]}.wqkv.{match[2]}"] = joined(*map(entries.pop, names))
