"""Kimi-Linear and Kimi-K3 in GGUF files."""

from dataclasses import replace

import torch

from moonlet.weights.checkpoint import Config
from moonlet.weights.gguf.header import Metadata
from moonlet.weights.gguf.names import Names, Views
from moonlet.weights.gguf.qwen_hybrid import Converted
from moonlet.weights.gguf.tensors import GgufTensor

ARCHITECTURES = ("kimi-linear", "kimi-k3")
# These are a block's names beyond DeepSeek's. No file has those that end in "_ones"; see `original_tensors`.
BLOCK: Names = {
    **{f"ssm_conv1d_{name}": f"self_attn.{name}_conv1d" for name in "qkv"},
    **{f"ssm_{name}": f"self_attn.{name}_proj" for name in ("f_a", "f_b", "g", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
    "attn_gate": "self_attn.g_proj",
    "ffn_routed_down": "mlp.routed_expert_down_proj",
    "ffn_routed_norm": "mlp.routed_expert_norm",
    "ffn_routed_up": "mlp.routed_expert_up_proj",
    "attn_res_score": "self_attention_res_norm",
    "attn_res_ones": "self_attention_res_proj",
    "ffn_res_score": "mlp_res_norm",
    "ffn_res_ones": "mlp_res_proj",
}
BODY: Names = {"output_res_score": "output_attn_res_norm", "output_res_ones": "output_attn_res_proj"}


def config_of(architecture: str, keys: Metadata, deepseek: Config) -> Config:
    """`deepseek` has the keys that the file would have as one of DeepSeek-V3."""
    cached_heads = keys["attention.head_count_kv"]  # by layer, with 0 for a recurrent one
    config: Config = deepseek | {
        "architectures": ["KimiLinearForCausalLM"],
        "num_key_value_heads": None,
        "num_experts": deepseek["n_routed_experts"],
        "num_shared_experts": deepseek["n_shared_experts"],
        "num_experts_per_token": deepseek["num_experts_per_tok"],
        "num_expert_group": deepseek["n_group"],
        "moe_renormalize": keys.get("expert_weights_norm", True),  # Kimi-Linear's converter leaves it out.
        "layer_types": ["full_attention" if count else "linear_attention" for count in cached_heads],
        "linear_attn_config": {
            "num_heads": keys["attention.head_count"],
            "head_dim": keys["kda.head_dim"],
            "short_conv_kernel_size": keys["ssm.conv_kernel"],
        },
    }
    if architecture == "kimi-linear":
        return config
    config["linear_attn_config"] |= {"gate_lower_bound": keys["kda.gate_lower_bound"], "use_full_rank_gate": True}
    return config | {
        "hidden_act": "situ",
        "activation_situ_beta": keys["activation.situ_beta"],
        "activation_situ_linear_beta": keys["activation.situ_linear_beta"],
        "mla_use_output_gate": True,
        "attn_res_block_size": keys["attn_res.block_size"],
        "routed_expert_hidden_size": keys["expert_latent_length"],
        "latent_moe_use_norm": True,
    }


def original_tensors(views: Views) -> dict[str, GgufTensor]:
    """Returns tensors with the original checkpoint's shapes and effect, still under the file's names."""
    tensors: dict[str, GgufTensor] = dict(views)
    for name, view in views.items():
        size = torch.Size(view.shape).numel()
        if ".ssm_conv1d_" in name:
            taps = view.shape[-1]
            tensors[name] = replace(view, shape=(size // taps, 1, taps))
        elif name.endswith(".ssm_a"):  # The file has -exp(A_log).
            tensors[name] = Converted(view, (size,), lambda rates: rates.neg().log())
        elif name.endswith("_res_score.weight"):
            # The converter has multiplied a norm's gain and a projection. That product and ones are as good a pair.
            tensors[name.replace("_score", "_ones")] = Converted(view, (1, size), torch.ones_like)
    return tensors
