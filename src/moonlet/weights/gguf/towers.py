"""From a decoder and an mmproj file to the maker's multimodal model.

Sizes come from the tensors where those tell them, since converters have written wrong ones. What the file lacks
altogether is as the maker published it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.decoders import Decoder
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.names import Names, numbered, renamed, under, views_of
from moonlet.weights.gguf.tensors import Frames, Joined, Weights
from moonlet.weights.gguf.vocabulary import Vocabulary
from moonlet.weights.part import Shape


@dataclass(frozen=True)
class Model:
    config: Config
    tensors: dict[str, Weights]
    processor: Config = field(default_factory=dict)  # processor_config.json


class _Mmproj:
    def __init__(self, header: Header) -> None:
        self.header, self.vision, self.views = header, header.under("clip.vision."), views_of(header)
        self.width, _, self.patch, _ = self.views["v.patch_embd.weight"].shape
        self.heads, self.layers = self.vision["attention.head_count"], self.count("v")
        self.mlp_width = math.prod(self.views["v.blk.0.ffn_up.weight"].shape) // self.width
        self.side = math.isqrt(math.prod(self.views["v.position_embd.weight"].shape) // self.width)  # in patches
        self.colours = {key: self.vision[key] for key in ("image_mean", "image_std")}

    def count(self, tower: str) -> int:
        return sum(name.startswith(f"{tower}.blk.") and name.endswith(".ln1.weight") for name in self.views)

    def reshape(self, name: str, shape: Shape) -> None:
        self.views[name] = replace(self.views[name], shape=shape)

    def sizes(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
        }


def _block(norms: tuple[str, str], output: str, mlp: tuple[str, str], **qkv: str) -> Names:
    return {"ln1": norms[0], "ln2": norms[1], "attn_out": output, "ffn_up": mlp[0], "ffn_down": mlp[1], **qkv}


_SEPARATE_QKV = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}


def _smolvlm(text: Decoder, file: _Mmproj) -> Model:
    mlp = "mlp.fc1", "mlp.fc2"
    if file.views["v.blk.0.ffn_up.weight"].shape[1] != file.width:  # early converters swapped the two
        mlp = mlp[::-1]
    block = _block(("layer_norm1", "layer_norm2"), "self_attn.out_proj", mlp, **_SEPARATE_QKV)
    tower = numbered("v.blk", "encoder.layers", file.layers, block) | {
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
    }
    names = under("model.vision_model", tower) | {"mm.model.fc": "model.connector.modality_projection.proj"}
    config = {
        **_around(text, "SmolVLMForConditionalGeneration"),
        "vision_config": {**file.sizes(), "patch_size": file.patch, "image_size": file.side * file.patch},
        "scale_factor": file.vision["projector.scale_factor"],
    }
    size = {"size": {"longest_edge": edge}} if (edge := file.vision.get("preproc_image_size")) else {}
    tensors = text.tensors("model.text_model") | renamed(file.views, names)
    return Model(config, tensors, {"image_processor": file.colours | size})


def _kimi_vl(text: Decoder, file: _Mmproj) -> Model:
    tensors = dict[str, Weights]()
    for name in [name for name in file.views if ".attn_q." in name]:
        parts = [file.views.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = Joined(parts)
    projector = under("multi_modal_projector", {"mm.input_norm": "pre_norm", "mm.1": "linear_1", "mm.2": "linear_2"})
    limit = 16384 if "2506" in file.header.metadata.get("general.name", "") else 4096  # that release raised it
    config = _around(text, "KimiVLForConditionalGeneration") | {"vision_config": file.sizes() | _moonvit_grid(file)}
    images = file.colours | {"in_token_limit": _patch_limit(file, limit)}
    return Model(config, _kimi_tensors(text, file, projector, tensors), {"image_processor": images})


def _kimi_k25(text: Decoder, file: _Mmproj) -> Model:
    # The converter sorted each query's and key's pairs: those that turn by the column, then those by the row.
    queries_keys, values = torch.arange(3 * file.width).split(2 * file.width)
    order = torch.cat((queries_keys.view(2 * file.heads, 2, -1, 2).transpose(1, 2).flatten(), values))
    tensors: dict[str, Weights] = {name: view.permuted(order) for name, view in file.views.items() if "qkv" in name}
    projector = under("mm_projector", {"mm.input_norm": "pre_norm", "mm.1": "proj.0", "mm.2": "proj.2"})
    vision = {f"vt_{key}": size for key, size in file.sizes().items()} | _moonvit_grid(file)
    images = file.colours | {
        "in_patch_limit": (limit := _patch_limit(file, 16384)),
        "patch_limit_on_one_side": 512,
        "in_patch_limit_each_frame": limit // 4,
        "sample_fps": 2.0,
        "temporal_merge_kernel_size": 4,
    }
    config = _around(text, "KimiK25ForConditionalGeneration") | {"vision_config": vision}
    return Model(config, _kimi_tensors(text, file, projector, tensors), {"image_processor": images})


def _moonvit_grid(file: _Mmproj) -> Config:
    table = dict.fromkeys(("init_pos_emb_height", "init_pos_emb_width"), file.side)
    return {**table, "patch_size": file.patch, "merge_kernel_size": [file.vision["projector.scale_factor"]] * 2}


def _patch_limit(file: _Mmproj, published: int) -> int:
    return file.vision.get("image_max_pixels", 0) // file.patch**2 or published


def _kimi_tensors(text: Decoder, file: _Mmproj, projector: Names, qkv: dict[str, Weights]) -> dict[str, Weights]:
    file.reshape("v.position_embd.weight", (file.side, file.side, file.width))
    block = _block(("norm0", "norm1"), "wo", ("mlp.fc0", "mlp.fc1"), attn_qkv="wqkv")
    tower = numbered("v.blk", "encoder.blocks", file.layers, block) | {
        "v.patch_embd": "patch_embed.proj",
        "v.position_embd": "patch_embed.pos_emb",
        "v.post_ln": "encoder.final_layernorm",
    }
    towers = renamed(file.views | qkv, under("vision_tower", tower) | projector)
    return text.tensors("language_model.model", "language_model.lm_head") | towers


def _qwen(text: Decoder, file: _Mmproj) -> Model:
    return _qwen_omni(text, file) if file.count("a") else _qwen_vl(text, file)


def _qwen_vl(text: Decoder, file: _Mmproj) -> Model:
    vision, tensors, names = _qwen_vision(text, file, "deepstack_merger_list", ("norm", "linear_fc1", "linear_fc2"))
    architecture = f"Qwen3VL{'Moe' * ('num_experts' in text.config)}ForConditionalGeneration"
    processor = {
        "image_processor": file.colours | {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
        "video_processor": file.colours,
    }
    tensors = text.tensors("model.language_model") | renamed(tensors, under("model.visual", names))
    return Model(_around(text, architecture) | {"vision_config": vision}, tensors, processor)


def _qwen_omni(text: Decoder, file: _Mmproj) -> Model:
    keys, channels = file.header.under("clip.audio."), file.views["a.conv2d.1.weight"].shape[0]
    mlp_width, width = file.views["a.blk.0.ffn_up.weight"].shape
    audio = {
        "d_model": width,
        "encoder_ffn_dim": mlp_width,
        "encoder_layers": file.count("a"),
        "encoder_attention_heads": keys["attention.head_count"],
        "downsample_hidden_size": channels,
        "num_mel_bins": keys["num_mel_bins"],
        "output_dim": text.config["hidden_size"],
        "n_window": 50,
        "n_window_infer": 800,
    }
    file.views.pop("a.position_embd.weight", None)  # sinusoids
    block = _block(("self_attn_layer_norm", "final_layer_norm"), "self_attn.out_proj", ("fc1", "fc2"), **_SEPARATE_QKV)
    hearing = numbered("a.blk", "layers", file.count("a"), block)
    hearing |= {"a.conv_out": "conv_out", "a.post_ln": "ln_post", "mm.a.mlp.1": "proj1", "mm.a.mlp.2": "proj2"}
    for n in (1, 2, 3):
        hearing[f"a.conv2d.{n}"] = f"conv2d{n}"
        file.reshape(f"a.conv2d.{n}.bias", (channels,))

    vision, tensors, sight = _qwen_vision(text, file, "merger_list", ("ln_q", "mlp.0", "mlp.2"))
    thinker = {
        "text_config": text.config,
        "vision_config": vision,
        "audio_config": audio,
        "position_id_per_seconds": 13,
    }
    config = {"architectures": ["Qwen3OmniMoeForConditionalGeneration"], "thinker_config": thinker}
    towers = renamed(tensors, under("thinker.visual", sight) | under("thinker.audio_tower", hearing))
    return Model(config, text.tensors("thinker.model", "thinker.lm_head") | towers, {"image_processor": file.colours})


def _qwen_vision(
    text: Decoder, file: _Mmproj, deepstack: str, merger: tuple[str, str, str]
) -> tuple[Config, dict[str, Weights], Names]:
    """Qwen3-VL and Omni name the mergers differently."""
    taps = [n for n in range(file.layers) if f"v.deepstack.{n}.fc1.weight" in file.views]
    config = {
        "hidden_size": file.width,
        "intermediate_size": file.mlp_width,
        "depth": file.layers,
        "num_heads": file.heads,
        "out_hidden_size": text.config["hidden_size"],
        "patch_size": file.patch,
        "temporal_patch_size": 2,
        "spatial_merge_size": file.vision["spatial_merge_size"],
        "num_position_embeddings": file.side**2,
        "deepstack_visual_indexes": taps,
    }
    block = _block(("norm1", "norm2"), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2"), attn_qkv="attn.qkv")
    names = numbered("v.blk", "blocks", file.layers, block)
    names |= {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
    names |= under("merger", dict(zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)))
    for n, tap in enumerate(taps):
        stored = (f"v.deepstack.{tap}.{name}" for name in ("norm", "fc1", "fc2"))
        names |= under(f"{deepstack}.{n}", dict(zip(stored, merger, strict=True)))
    kernel = Frames([file.views.pop(f"v.patch_embd.weight{frame}") for frame in ("", ".1")])
    return config, {**file.views, "v.patch_embd.weight": kernel}, names


def _around(text: Decoder, architecture: str) -> Config:
    tied = text.config["tie_word_embeddings"]
    return {"architectures": [architecture], "text_config": text.config, "tie_word_embeddings": tied}


class _Projector(NamedTuple):
    decoders: tuple[str, ...]
    token: str  # which the decoder's vocabulary has, if it was trained with this tower
    model: Callable[[Decoder, _Mmproj], Model]


_PROJECTORS = {
    "idefics3": _Projector(("llama",), "<image>", _smolvlm),
    "kimik25": _Projector(("deepseek2",), "<|media_begin|>", _kimi_k25),
    "kimivl": _Projector(("deepseek2",), "<|media_start|>", _kimi_vl),
    "qwen3vl_merger": _Projector(("qwen3vl", "qwen3vlmoe"), "<|image_pad|>", _qwen),
}


def misfit(text: Decoder, vocabulary: Vocabulary, mmproj: Header) -> str | None:
    """Why the towers are not this decoder's, if they are not."""
    kind, hidden = _kind(mmproj), text.config["hidden_size"]
    if kind not in _PROJECTORS:
        return f"its projector is {kind}, and moonlet reads {', '.join(_PROJECTORS)}"
    if text.architecture not in _PROJECTORS[kind].decoders or not vocabulary.has_added(_PROJECTORS[kind].token):
        return f"its projector, {kind}, is another family's"
    if (width := mmproj.metadata.get("clip.vision.projection_dim", hidden)) != hidden:
        return f"it is for a decoder of width {width}, not {hidden}"
    return None


def with_towers(text: Decoder, mmproj: Header) -> Model:
    return _PROJECTORS[_kind(mmproj)].model(text, _Mmproj(mmproj))


def _kind(mmproj: Header) -> str:
    return mmproj.metadata.get("clip.vision.projector_type") or mmproj.metadata.get("clip.projector_type", "missing")
