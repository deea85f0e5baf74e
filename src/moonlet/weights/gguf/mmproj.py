"""Rebuilds an original multimodal model's configs and tensor names from a GGUF decoder and an mmproj file.

Sizes are taken from the tensors where possible, since converters have written wrong ones into the metadata.
Settings that the file does not have at all get the values of the published model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.decoders import GgufDecoder
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.names import Names, numbered, renamed, under, views_of
from moonlet.weights.gguf.tensors import GgufTensor, JoinedRows, OffsetGain, StackedFrames
from moonlet.weights.gguf.vocabulary import GgufVocabulary
from moonlet.weights.part import Shape


@dataclass(frozen=True)
class GgufModel:
    config: Config
    tensors: dict[str, GgufTensor]
    processor: Config = field(default_factory=dict)  # the contents of processor_config.json


class _Mmproj:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.vision = header.under("clip.vision.")
        self.views = views_of(header)
        self.width, _, self.patch, _ = self.views["v.patch_embd.weight"].shape
        self.heads = self.vision["attention.head_count"]
        self.layers = self.count_layers("v")
        self.mlp_width = math.prod(self.views["v.blk.0.ffn_up.weight"].shape) // self.width
        self.normalization = {key: self.vision[key] for key in ("image_mean", "image_std")}

    @cached_property
    def side(self) -> int:
        """The side of the table of learned positions, in patches."""
        return math.isqrt(math.prod(self.views["v.position_embd.weight"].shape) // self.width)

    def count_layers(self, encoder: str) -> int:
        """`encoder` is "v" for vision or "a" for audio."""
        return sum(name.startswith(f"{encoder}.blk.") and name.endswith(".ln1.weight") for name in self.views)

    def reshape(self, name: str, shape: Shape) -> None:
        self.views[name] = replace(self.views[name], shape=shape)

    def sizes(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
        }


def _block_names(norms: tuple[str, str], output: str, mlp: tuple[str, str], **qkv: str) -> Names:
    return {"ln1": norms[0], "ln2": norms[1], "attn_out": output, "ffn_up": mlp[0], "ffn_down": mlp[1], **qkv}


_SEPARATE_QKV = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}


def _siglip(file: _Mmproj) -> tuple[Config, Names]:
    mlp = "mlp.fc1", "mlp.fc2"
    if file.views["v.blk.0.ffn_up.weight"].shape[1] != file.width:  # early converters swapped the two
        mlp = mlp[::-1]
    block = _block_names(("layer_norm1", "layer_norm2"), "self_attn.out_proj", mlp, **_SEPARATE_QKV)
    names = numbered("v.blk", "encoder.layers", file.layers, block) | {
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
    }
    return {**file.sizes(), "patch_size": file.patch, "image_size": file.side * file.patch}, names


def _gemma3(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    vision, encoder = _siglip(file)
    projector = {"mm.input_projection": "mm_input_projection", "mm.soft_emb_norm": "mm_soft_emb_norm"}
    names = under("vision_tower.vision_model", encoder) | under("multi_modal_projector", projector)
    tokens = (file.side // file.vision.get("projector.scale_factor", 4)) ** 2
    config = _multimodal_config(text, "Gemma3ForConditionalGeneration")
    config |= {"vision_config": vision, "mm_tokens_per_image": tokens}
    gain = "mm.soft_emb_norm.weight"
    encoders = renamed({**file.views, gain: OffsetGain(file.views[gain])}, names)
    tensors = text.tensors("language_model.model", "language_model.lm_head") | encoders
    return GgufModel(config, tensors, {"image_processor": file.normalization})


def _smolvlm(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    vision, encoder = _siglip(file)
    names = under("model.vision_model", encoder) | {"mm.model.fc": "model.connector.modality_projection.proj"}
    config = {
        **_multimodal_config(text, "SmolVLMForConditionalGeneration"),
        "vision_config": vision,
        "scale_factor": file.vision["projector.scale_factor"],
    }
    longest_edge = file.vision.get("preproc_image_size")
    size = {"size": {"longest_edge": longest_edge}} if longest_edge else {}
    tensors = text.tensors("model.text_model") | renamed(file.views, names)
    return GgufModel(config, tensors, {"image_processor": file.normalization | size})


def _joined_qkv(file: _Mmproj) -> dict[str, GgufTensor]:
    """Takes the queries, keys and values out of the file's views, and returns them as the original's one matrix."""
    tensors = dict[str, GgufTensor]()
    for name in [name for name in file.views if ".attn_q." in name]:
        parts = [file.views.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = JoinedRows(parts)
    return tensors


def _kimi_vl(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    tensors = _joined_qkv(file)
    projector = under("multi_modal_projector", {"mm.input_norm": "pre_norm", "mm.1": "linear_1", "mm.2": "linear_2"})
    limit = 16384 if "2506" in file.header.metadata.get("general.name", "") else 4096  # that release raised it
    config = _multimodal_config(text, "KimiVLForConditionalGeneration") | {
        "vision_config": file.sizes() | _moonvit_grid(file)
    }
    images = file.normalization | {"in_token_limit": _patch_limit(file, limit)}
    return GgufModel(config, _kimi_tensors(text, file, projector, tensors), {"image_processor": images})


def _kimi_k25(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    # The converter sorted each query's and key's pairs: those that turn by the column, then those by the row.
    queries_keys, values = torch.arange(3 * file.width).split(2 * file.width)
    order = torch.cat((queries_keys.view(2 * file.heads, 2, -1, 2).transpose(1, 2).flatten(), values))
    tensors: dict[str, GgufTensor] = {name: view.permuted(order) for name, view in file.views.items() if "qkv" in name}
    projector = under("mm_projector", {"mm.input_norm": "pre_norm", "mm.1": "proj.0", "mm.2": "proj.2"})
    vision = {f"vt_{key}": size for key, size in file.sizes().items()} | _moonvit_grid(file)
    limit = _patch_limit(file, 16384)
    images = file.normalization | {
        "in_patch_limit": limit,
        "patch_limit_on_one_side": 512,
        "in_patch_limit_each_frame": limit // 4,
        "sample_fps": 2.0,
        "temporal_merge_kernel_size": 4,
    }
    config = _multimodal_config(text, "KimiK25ForConditionalGeneration") | {"vision_config": vision}
    return GgufModel(config, _kimi_tensors(text, file, projector, tensors), {"image_processor": images})


def _moonvit_grid(file: _Mmproj) -> Config:
    table = dict.fromkeys(("init_pos_emb_height", "init_pos_emb_width"), file.side)
    return {**table, "patch_size": file.patch, "merge_kernel_size": [file.vision["projector.scale_factor"]] * 2}


def _patch_limit(file: _Mmproj, published: int) -> int:
    return file.vision.get("image_max_pixels", 0) // file.patch**2 or published


def _kimi_tensors(
    text: GgufDecoder, file: _Mmproj, projector: Names, qkv: dict[str, GgufTensor]
) -> dict[str, GgufTensor]:
    file.reshape("v.position_embd.weight", (file.side, file.side, file.width))
    block = _block_names(("norm0", "norm1"), "wo", ("mlp.fc0", "mlp.fc1"), attn_qkv="wqkv")
    encoder = numbered("v.blk", "encoder.blocks", file.layers, block) | {
        "v.patch_embd": "patch_embed.proj",
        "v.position_embd": "patch_embed.pos_emb",
        "v.post_ln": "encoder.final_layernorm",
    }
    encoders = renamed(file.views | qkv, under("vision_tower", encoder) | projector)
    return text.tensors("language_model.model", "language_model.lm_head") | encoders


def _qwen2_5_vl(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    period = file.vision["n_wa_pattern"]  # One block in so many attends over the whole picture.
    vision = {
        "hidden_size": file.width,
        "intermediate_size": file.mlp_width,
        "depth": file.layers,
        "num_heads": file.heads,
        "out_hidden_size": text.config["hidden_size"],
        "patch_size": file.patch,
        "fullatt_block_indexes": list(range(period - 1, file.layers, period)),
        "window_size": file.vision.get("window_size", 112),
        "tokens_per_second": 2,
    }
    block = _block_names(
        ("norm1", "norm2"), "attn.proj", ("mlp.up_proj", "mlp.down_proj"), attn_qkv="attn.qkv", ffn_gate="mlp.gate_proj"
    )
    names = numbered("v.blk", "blocks", file.layers, block) | {"v.patch_embd": "patch_embed.proj"}
    names |= under("merger", {"v.post_ln": "ln_q", "mm.0": "mlp.0", "mm.2": "mlp.2"})
    rearranged = _joined_qkv(file) | {"v.patch_embd.weight": _kernel_of_frames(file)}
    tensors = text.tensors() | renamed({**file.views, **rearranged}, under("visual", names))
    config = _multimodal_config(text, "Qwen2_5_VLForConditionalGeneration") | {"vision_config": vision}
    return GgufModel(config, tensors, {"image_processor": file.normalization})


def _kernel_of_frames(file: _Mmproj) -> GgufTensor:
    return StackedFrames([file.views.pop(f"v.patch_embd.weight{frame}") for frame in ("", ".1")])


def _qwen(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    return _qwen_omni(text, file) if file.count_layers("a") else _qwen_vl(text, file)


def _qwen_vl(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    vision, tensors, names = _qwen_vision(text, file, "deepstack_merger_list", ("norm", "linear_fc1", "linear_fc2"))
    series = "Qwen3_5" if text.architecture.startswith("qwen35") else "Qwen3VL"
    architecture = f"{series}{'Moe' if 'num_experts' in text.config else ''}ForConditionalGeneration"
    if text.architecture == "qwen4exp":
        architecture = "Qwen4ExpForConditionalGeneration"
    processor = {
        "image_processor": file.normalization | {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
        "video_processor": file.normalization,
    }
    tensors = text.tensors("model.language_model") | renamed(tensors, under("model.visual", names))
    return GgufModel(_multimodal_config(text, architecture) | {"vision_config": vision}, tensors, processor)


def _qwen_omni(text: GgufDecoder, file: _Mmproj) -> GgufModel:
    keys = file.header.under("clip.audio.")
    channels = file.views["a.conv2d.1.weight"].shape[0]
    mlp_width, width = file.views["a.blk.0.ffn_up.weight"].shape
    audio = {
        "d_model": width,
        "encoder_ffn_dim": mlp_width,
        "encoder_layers": file.count_layers("a"),
        "encoder_attention_heads": keys["attention.head_count"],
        "downsample_hidden_size": channels,
        "num_mel_bins": keys["num_mel_bins"],
        "output_dim": text.config["hidden_size"],
        "n_window": 50,
        "n_window_infer": 800,
    }
    file.views.pop("a.position_embd.weight", None)  # these are sinusoids, which the encoder computes itself
    block = _block_names(
        ("self_attn_layer_norm", "final_layer_norm"), "self_attn.out_proj", ("fc1", "fc2"), **_SEPARATE_QKV
    )
    audio_names = numbered("a.blk", "layers", file.count_layers("a"), block)
    audio_names |= {"a.conv_out": "conv_out", "a.post_ln": "ln_post", "mm.a.mlp.1": "proj1", "mm.a.mlp.2": "proj2"}
    for n in (1, 2, 3):
        audio_names[f"a.conv2d.{n}"] = f"conv2d{n}"
        file.reshape(f"a.conv2d.{n}.bias", (channels,))

    vision, tensors, vision_names = _qwen_vision(text, file, "merger_list", ("ln_q", "mlp.0", "mlp.2"))
    thinker = {
        "text_config": text.config,
        "vision_config": vision,
        "audio_config": audio,
        "position_id_per_seconds": 13,
    }
    config = {"architectures": ["Qwen3OmniMoeForConditionalGeneration"], "thinker_config": thinker}
    encoders = renamed(tensors, under("thinker.visual", vision_names) | under("thinker.audio_tower", audio_names))
    return GgufModel(
        config, text.tensors("thinker.model", "thinker.lm_head") | encoders, {"image_processor": file.normalization}
    )


def _qwen_vision(
    text: GgufDecoder, file: _Mmproj, deepstack: str, merger: tuple[str, str, str]
) -> tuple[Config, dict[str, GgufTensor], Names]:
    """Qwen3-VL and Omni name the mergers differently."""
    deepstack_layers = [n for n in range(file.layers) if f"v.deepstack.{n}.fc1.weight" in file.views]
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
        "deepstack_visual_indexes": deepstack_layers,
    }
    block = _block_names(("norm1", "norm2"), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2"), attn_qkv="attn.qkv")
    names = numbered("v.blk", "blocks", file.layers, block)
    names |= {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
    names |= under("merger", dict(zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)))
    for n, layer in enumerate(deepstack_layers):
        stored = (f"v.deepstack.{layer}.{name}" for name in ("norm", "fc1", "fc2"))
        names |= under(f"{deepstack}.{n}", dict(zip(stored, merger, strict=True)))
    kernel = _kernel_of_frames(file)
    return config, {**file.views, "v.patch_embd.weight": kernel}, names


def _multimodal_config(text: GgufDecoder, architecture: str) -> Config:
    tied = text.config["tie_word_embeddings"]
    return {"architectures": [architecture], "text_config": text.config, "tie_word_embeddings": tied}


class _Projector(NamedTuple):
    decoders: tuple[str, ...]
    token: str  # the decoder's vocabulary has this token if it was trained with such an encoder
    model: Callable[[GgufDecoder, _Mmproj], GgufModel]


_PROJECTORS = {
    "gemma3": _Projector(("gemma3",), "<start_of_image>", _gemma3),
    "idefics3": _Projector(("llama",), "<image>", _smolvlm),
    "kimik25": _Projector(("deepseek2",), "<|media_begin|>", _kimi_k25),
    "kimivl": _Projector(("deepseek2",), "<|media_start|>", _kimi_vl),
    "qwen2.5vl_merger": _Projector(("qwen2vl",), "<|image_pad|>", _qwen2_5_vl),
    "qwen3vl_merger": _Projector(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), "<|image_pad|>", _qwen),
}


def why_not_compatible(text: GgufDecoder, vocabulary: GgufVocabulary, mmproj: Header) -> str | None:
    """Returns why the mmproj file is not for this decoder, or None if it is."""
    kind = _kind(mmproj)
    hidden = text.config["hidden_size"]
    if kind not in _PROJECTORS:
        return f"its projector is {kind}, and moonlet reads {', '.join(_PROJECTORS)}"
    if text.architecture not in _PROJECTORS[kind].decoders or not vocabulary.has_added(_PROJECTORS[kind].token):
        return f"its projector, {kind}, is another family's"
    width = mmproj.metadata.get("clip.vision.projection_dim", hidden)
    if width != hidden:
        return f"it is for a decoder of width {width}, not {hidden}"
    return None


def with_encoders(text: GgufDecoder, mmproj: Header) -> GgufModel:
    return _PROJECTORS[_kind(mmproj)].model(text, _Mmproj(mmproj))


def _kind(mmproj: Header) -> str:
    return mmproj.metadata.get("clip.vision.projector_type") or mmproj.metadata.get("clip.projector_type", "missing")
