"""The decoder of Llama and its kin: grouped-query attention, and dense MLPs or experts."""

from collections.abc import Callable
from typing import Any

from moonlet.kernels.interface import Routing
from moonlet.layers.attention import GQA
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.models.decoders.config import decoder_config, heads_of, require
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role

# A shared expert that is weighted by a sigmoid of its own is a mixture of one.
_GATED = Routing(top_k=1, sigmoid=True, normalize=False)


def _experts(config: Config) -> int:
    return config.get("num_experts") or config.get("num_local_experts") or 0


def dense_or_moe(block: Loader, config: Config) -> MLP:
    """Under the names that Llama and Qwen use."""
    load, hidden = block.at("mlp"), config["hidden_size"]
    if not (count := _experts(config)):
        return GatedMLP(load, hidden, config["intermediate_size"])
    require(config, decoder_sparse_step=1, mlp_only_layers=[])
    width = config["moe_intermediate_size"]
    routing = Routing(config["num_experts_per_tok"], normalize=config.get("norm_topk_prob", True))
    routed = MoE(load, Part("gate", (count, hidden)), width, named_experts(hidden, width), routing)
    if not (width := config.get("shared_expert_intermediate_size")):
        return routed
    gate = Part("shared_expert_gate", (1, hidden))
    return routed.beside(MoE(load, gate, width, named_experts(hidden, width, "shared_expert."), _GATED))


def gqa_decoder(
    config: Config,
    load: Loader,
    mlp: Callable[[Loader, Config], MLP] = dense_or_moe,
    qk_norm: bool = False,
    **overrides: Any,
) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""
    require(config, use_sliding_window=False)
    sizes = decoder_config(config, **overrides)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        attention = GQA(
            block.at("self_attn").with_role(Role.ATTENTION if _experts(config) else Role.LINEAR),
            sizes.hidden,
            heads_of(config),
            bias=config.get("attention_bias", False),
            scale=config.get("attention_multiplier"),
            residual_scale=config.get("residual_multiplier", 1.0),
            head_norm_eps=sizes.eps if qk_norm else None,
        )
        return attention, mlp(block, config)

    return Decoder(load, sizes, layer)
