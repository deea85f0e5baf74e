"""Rebuilds a text model's original config.json and tensor names from a GGUF file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from gguf import ExpertGatingFuncType

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Config, UnknownArchitecture
from moonlet.weights.gguf import qwen_hybrid
from moonlet.weights.gguf.header import Header, Metadata
from moonlet.weights.gguf.names import Views, numbered, renamed, views_of
from moonlet.weights.gguf.tensors import GgufTensor, View

_PROJECTIONS = ("gate", "up", "down")
_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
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
_GRANITE_BLOCK = _BLOCK | {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.input_linear.gate",
    "ffn_up_exps": "block_sparse_moe.input_linear.up",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


@dataclass(frozen=True)
class GgufDecoder:
    """A text model. With an mmproj file it becomes part of a multimodal model, and its names get other prefixes."""

    architecture: str  # the file's name for it
    config: Config
    views: Mapping[str, GgufTensor]

    def tensors(self, body: str = "model", head: str = "lm_head") -> dict[str, GgufTensor]:
        block = _GRANITE_BLOCK if self.architecture == "granitemoe" else _BLOCK
        ends = {"token_embd": f"{body}.embed_tokens", "output_norm": f"{body}.norm", "output": head}
        if self.architecture in qwen_hybrid.ARCHITECTURES:
            block = block | qwen_hybrid.BLOCK
            ends |= qwen_hybrid.mtp_names(self.config, block)
        return renamed(self.views, ends | numbered("blk", f"{body}.layers", self.config["num_hidden_layers"], block))


def decoder_of(header: Header, name: str) -> GgufDecoder:
    architecture = header.metadata.get("general.architecture")
    if architecture not in _CONFIGS and architecture not in qwen_hybrid.ARCHITECTURES:
        raise UnknownArchitecture(name, str(architecture), bool(header.metadata.get(f"{architecture}.expert_count")))
    keys = header.under(f"{architecture}.")
    views = views_of(header)
    if architecture in qwen_hybrid.ARCHITECTURES:
        config = qwen_hybrid.config_of(architecture, keys, views, _shared_config(keys, views))
        return GgufDecoder(architecture, config, qwen_hybrid.original_tensors(architecture, views, config))
    config = _shared_config(keys, views) | _CONFIGS[architecture](keys)
    if feature := _unsupported(architecture, keys, views, config.get("qk_rope_head_dim") or config["head_dim"]):
        raise LoadError(f"{name} {feature}, which moonlet does not support.")
    for layer in range(config["num_hidden_layers"], keys["block_count"]):  # these are for multi-token prediction
        views = {name: view for name, view in views.items() if not name.startswith(f"blk.{layer}.")}
    views = _unfused(views, config)
    if architecture in ("llama", "granitemoe"):
        views = _with_original_rotary_order(views, config)
    return GgufDecoder(architecture, config, views)


def _unsupported(architecture: str, keys: Metadata, views: Views, rotary_width: int) -> str | None:
    """Describes a feature that we lack, if no key of config.json would reveal it to the model family."""
    if "rope_freqs.weight" in views:
        return "scales its positions as Llama 3 does (rope_freqs)"
    turned = keys.get("rope.dimension_count", rotary_width)
    if turned != rotary_width:
        return f"turns {turned} of a head's {rotary_width} values by their position"
    if architecture == "llama" and keys.get("expert_count"):
        return "is llama with experts, as Mixtral is"
    return None


def _shared_config(keys: Metadata, views: Views) -> Config:
    hidden = keys["embedding_length"]
    heads = keys["attention.head_count"]
    head_dim = keys.get("attention.key_length") or hidden // heads
    return {
        "vocab_size": views["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "attention_bias": "blk.0.attn_output.bias" in views,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_theta": keys.get("rope.freq_base"),
        "rope_scaling": _rope_scaling(keys),
        "tie_word_embeddings": "output.weight" not in views,
    }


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


def _granite(keys: Metadata) -> Config:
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


def _qwen3(keys: Metadata) -> Config:
    if not keys.get("expert_count"):
        return {"architectures": ["Qwen3ForCausalLM"]}
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _deepseek(keys: Metadata) -> Config:
    # In newer files the keys without "_mla" give the lengths of the latent vector.
    key_width = keys.get("attention.key_length_mla") or keys["attention.key_length"]
    value_width = keys.get("attention.value_length_mla") or keys["attention.value_length"]
    sigmoid = keys.get("expert_gating_func") == ExpertGatingFuncType.SIGMOID
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "qk_nope_head_dim": key_width - keys["rope.dimension_count"],
        "v_head_dim": value_width,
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


_CONFIGS: dict[str, Callable[[Metadata], Config]] = {
    "deepseek2": _deepseek,
    "granitemoe": _granite,
    "llama": lambda keys: {"architectures": ["LlamaForCausalLM"]},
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
