"""Rebuilds a text model's original config.json and tensor names from a GGUF file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from gguf import ExpertGatingFuncType

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Config, UnknownArchitecture
from moonlet.weights.gguf import kimi_hybrid, qwen_flash, qwen_hybrid
from moonlet.weights.gguf.header import Header, Metadata
from moonlet.weights.gguf.names import Names, Views, numbered, renamed, under, views_of
from moonlet.weights.gguf.tensors import GgufTensor, OffsetGain, View

_PROJECTIONS = ("gate", "up", "down")
_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
}
# By architecture, the names that differ from those.
_OWN_NAMES: dict[str, Names] = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    "gpt-oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_exps": "block_sparse_moe.input_linear.gate",
        "ffn_up_exps": "block_sparse_moe.input_linear.up",
        "ffn_down_exps": "block_sparse_moe.output_linear",
    },
    "qwen2moe": {
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    },
}
# DeepSeek's and GLM's head for multi-token prediction is one more block, with these tensors besides.
_NEXTN = {
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}


@dataclass(frozen=True)
class GgufDecoder:
    """A text model. With an mmproj file it becomes part of a multimodal model, and its names get other prefixes."""

    architecture: str  # the file's name for it
    config: Config
    views: Mapping[str, GgufTensor]

    def tensors(self, body: str = "model", head: str = "lm_head") -> dict[str, GgufTensor]:
        block = _BLOCK | _OWN_NAMES.get(self.architecture, {}) | _NEXTN
        layers = self.config["num_hidden_layers"] + self.config.get("num_nextn_predict_layers", 0)
        ends = {"token_embd": f"{body}.embed_tokens", "output_norm": f"{body}.norm", "output": head}
        ends["rope_freqs"] = "rope_freqs"
        if self.architecture == qwen_flash.ARCHITECTURE:
            block = block | qwen_flash.BLOCK
            ends |= qwen_flash.outer_names(self.config, body)
        if self.architecture in qwen_hybrid.ARCHITECTURES:
            block = block | qwen_hybrid.BLOCK
            ends |= qwen_hybrid.mtp_names(self.config, block)
        if self.architecture in kimi_hybrid.ARCHITECTURES:
            block = block | kimi_hybrid.BLOCK
            ends |= under(body, kimi_hybrid.BODY)
        return renamed(self.views, ends | numbered("blk", f"{body}.layers", layers, block))


def decoder_of(header: Header, name: str) -> GgufDecoder:
    architecture = header.metadata.get("general.architecture")
    if architecture not in _CONFIGS and architecture not in qwen_hybrid.ARCHITECTURES:
        raise UnknownArchitecture(name, str(architecture), bool(header.metadata.get(f"{architecture}.expert_count")))
    keys = header.under(f"{architecture}.")
    views = views_of(header)
    if architecture == qwen_flash.ARCHITECTURE:
        config = qwen_flash.config_of(keys, views, _shared_config(keys, views))
        return GgufDecoder(architecture, config, qwen_flash.original_tensors(keys, views, config))
    if architecture in qwen_hybrid.ARCHITECTURES:
        config = qwen_hybrid.config_of(architecture, keys, views, _shared_config(keys, views))
        return GgufDecoder(architecture, config, qwen_hybrid.original_tensors(architecture, views, config))
    config = _shared_config(keys, views) | _CONFIGS[architecture](keys, views)
    _check_rotary_width(name, keys, config)
    if architecture == "deepseek2" and header.metadata.get("tokenizer.ggml.pre") == "glm4":
        config["architectures"] = ["Glm4MoeLiteForCausalLM"]
    layers = config["num_hidden_layers"]
    if f"blk.{layers}.nextn.eh_proj.weight" in views:
        config["num_nextn_predict_layers"] = 1
        layers += 1
    for layer in range(layers, keys["block_count"]):  # Only a first and whole head for multi-token prediction is used.
        views = {name: view for name, view in views.items() if not name.startswith(f"blk.{layer}.")}
    views = _unfused(views, config)
    if architecture in ("llama", "granitemoe"):
        views = _with_original_rotary_order(views, config)
    if architecture in kimi_hybrid.ARCHITECTURES:
        config = kimi_hybrid.config_of(architecture, keys, config)
        return GgufDecoder(architecture, config, kimi_hybrid.original_tensors(views))
    if architecture == "gemma3":
        gains = {name: OffsetGain(view) for name, view in views.items() if name.endswith("norm.weight")}
        return GgufDecoder(architecture, config, {**views, **gains})
    return GgufDecoder(architecture, config, views)


def _check_rotary_width(name: str, keys: Metadata, config: Config) -> None:
    width = config.get("qk_rope_head_dim") or config["head_dim"]
    turned = keys.get("rope.dimension_count", width)
    if turned != width and "partial_rotary_factor" not in config:
        fault = f"turns {turned} of a head's {width} values by their position"
        raise LoadError(f"{name} {fault}, which moonlet does not support.")


def _shared_config(keys: Metadata, views: Views) -> Config:
    hidden = keys["embedding_length"]
    heads = keys["attention.head_count"]
    return {
        "vocab_size": views["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": _head_dim(keys),
        "attention_bias": "blk.0.attn_output.bias" in views,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_theta": keys.get("rope.freq_base"),
        "rope_scaling": _rope_scaling(keys),
        "tie_word_embeddings": "output.weight" not in views,
    }


def _head_dim(keys: Metadata) -> int:
    return keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"]


def _rope_scaling(keys: Metadata) -> Config:
    # The converter writes a tenth of `mscale_all_dim`. It leaves out `mscale`, which published configs set equal.
    mscale = round(10 * keys.get("rope.scaling.yarn_log_multiplier", 0), 6) or None
    found = {
        "rope_type": keys.get("rope.scaling.type"),
        "factor": keys.get("rope.scaling.factor"),
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", keys["context_length"]),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
        "mscale": mscale,
        "mscale_all_dim": mscale,
        "mrope_section": keys.get("rope.dimension_sections", [])[:3],
    }
    return {key: value for key, value in found.items() if value and value != "none"}


def _llama(keys: Metadata, views: Views) -> Config:
    """Mistral's and Mixtral's files have this architecture too."""
    if not keys.get("expert_count"):
        return {"architectures": ["LlamaForCausalLM"]}
    return {"architectures": ["MixtralForCausalLM"], **_experts(keys)}


def _experts(keys: Metadata) -> Config:
    return {
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }


def _gemma3(keys: Metadata, views: Views) -> Config:
    # The file lacks the scale of the scores. Only the 27B model, which has 62 layers, departs from the usual one.
    is_27b = keys["block_count"] == 62
    heads = keys["attention.head_count"]
    window = keys.get("attention.sliding_window")
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "query_pre_attn_scalar": keys["embedding_length"] // heads if is_27b else keys["attention.key_length"],
        "sliding_window": window,
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": keys.get("rope.freq_base_swa"),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gpt_oss(keys: Metadata, views: Views) -> Config:
    return {
        "architectures": ["GptOssForCausalLM"],
        **_experts(keys),
        "intermediate_size": keys["expert_feed_forward_length"],
        "sliding_window": keys["attention.sliding_window"],
        "rope_scaling": _rope_scaling(keys) | {"truncate": False},
    }


def _glm(keys: Metadata, views: Views) -> Config:
    return {
        "architectures": ["Glm4MoeForCausalLM"],
        **_grouped_experts(keys, views),
        "attention_bias": _has_qkv_bias(views),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in views,
        "partial_rotary_factor": keys["rope.dimension_count"] / _head_dim(keys),
    }


def _qwen2(keys: Metadata, views: Views) -> Config:
    config = {"architectures": ["Qwen2ForCausalLM"], "qkv_bias": _has_qkv_bias(views)}
    if not keys.get("expert_count"):
        return config
    return config | _experts(keys) | {"shared_expert_intermediate_size": views["blk.0.ffn_up_shexp.weight"].shape[0]}


def _has_qkv_bias(views: Views) -> bool:
    return "blk.0.attn_q.bias" in views or "blk.0.attn_qkv.bias" in views


def _granite(keys: Metadata, views: Views) -> Config:
    scales = {
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    return {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        **{key: keys.get(own, 1.0) for key, own in scales.items()},
    }


def _qwen3(keys: Metadata, views: Views) -> Config:
    if not keys.get("expert_count"):
        return {"architectures": ["Qwen3ForCausalLM"]}
    return {"architectures": ["Qwen3MoeForCausalLM"], **_experts(keys), "norm_topk_prob": True}


def _deepseek(keys: Metadata, views: Views) -> Config:
    # In newer files the keys without "_mla" give the lengths of the latent vector.
    key_width = keys.get("attention.key_length_mla") or keys["attention.key_length"]
    value_width = keys.get("attention.value_length_mla") or keys["attention.value_length"]
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        **_grouped_experts(keys, views),
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "qk_nope_head_dim": key_width - keys["rope.dimension_count"],
        "v_head_dim": value_width,
    }


def _grouped_experts(keys: Metadata, views: Views) -> Config:
    # Many files of GLM-4.7-Flash do not name the router's function. Only a sigmoid's scores have a bias.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in views)
    usual = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
    sigmoid = keys.get("expert_gating_func", usual) == ExpertGatingFuncType.SIGMOID
    return {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": keys.get("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count"),
        "num_experts_per_tok": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "n_group": keys.get("expert_group_count"),
        "topk_group": keys.get("expert_group_used_count"),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }


_CONFIGS: dict[str, Callable[[Metadata, Views], Config]] = {
    "deepseek2": _deepseek,
    "granitemoe": _granite,
    "gemma3": _gemma3,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(kimi_hybrid.ARCHITECTURES, _deepseek),
    "llama": _llama,
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen2vl"), _qwen2),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), _qwen3),
}


def _unfused(stored: Views, config: Config) -> Views:
    """Splits the matrices that the converter may have fused."""
    views = dict(stored)
    query_rows, key_rows = _attention_rows(config)
    for name, view in stored.items():
        if ".attn_qkv." in name:
            views |= _split(name, "qkv", views.pop(name), q=query_rows, k=key_rows, v=key_rows)
        elif ".ffn_gate_up_exps." in name:
            views |= _split(name, "gate_up", views.pop(name), gate=view.shape[1] // 2, up=view.shape[1] // 2)
        elif ".ffn_gate_inp_shexp." in name:
            views[name] = replace(view, shape=(1, view.shape[-1]))  # The converter may store this row as a vector.
        elif re.search(r"\.attn_[kv]_b\.", name) and re.sub("[kv]_b", "kv_b", name) in stored:
            del views[name]  # some files hold these weights twice, fused and split
    return views


def _with_original_rotary_order(stored: Views, config: Config) -> Views:
    """The converter interleaves the two halves of each of Llama's query and key heads."""
    views = dict(stored)
    query_rows, key_rows = _attention_rows(config)
    for name, view in stored.items():
        if ".attn_q." in name or ".attn_k." in name:
            rows = query_rows if ".attn_q." in name else key_rows
            _check_rows(name, view, rows)
            views[name] = view.permuted(torch.arange(rows).view(-1, config["head_dim"] // 2, 2).mT.flatten())
    return views


def _attention_rows(config: Config) -> tuple[int, int]:
    return config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]


def _split(name: str, fused: str, view: View, **sizes: int) -> Views:
    _check_rows(name, view, sum(sizes.values()))
    return {name.replace(fused, part): piece for part, piece in zip(sizes, view.split(*sizes.values()), strict=True)}


def _check_rows(name: str, view: View, expected: int) -> None:
    rows = view.shape[1] if len(view.shape) == 3 else view.shape[0]
    if rows != expected:
        raise LoadError(f"{name} has {rows} rows, but the file's metadata call for {expected}.")
