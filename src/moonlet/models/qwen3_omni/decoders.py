"""The Qwen3 decoder, which thinker, talker and code predictor all are."""

from typing import Any

from torch import Tensor

from moonlet.kernels.interface import Routing
from moonlet.layers.attention import GQA
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mlp import GatedMLP, MoE, gated_parts, named_experts
from moonlet.models.common import decoder_config, heads_of, require
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader, Part

# The talker's shared expert is weighted by a sigmoid of its own, which makes it a mixture of one.
_SHARED = Routing(top_k=1, sigmoid=True, normalize=False)


class Experts:
    def __init__(self, load: Loader, config: Config, count: int, shared: bool) -> None:
        hidden, width = config["hidden_size"], config["moe_intermediate_size"]
        routing = Routing(config["num_experts_per_tok"], normalize=config.get("norm_topk_prob", True))
        self.mixtures = [MoE(load, Part("gate", (count, hidden)), width, named_experts(hidden, width), routing)]
        if shared:
            gate, size = Part("shared_expert_gate", (1, hidden)), config["shared_expert_intermediate_size"]
            expert = gated_parts("shared_expert.", hidden, size)
            self.mixtures.append(MoE(load, gate, size, lambda index, share: expert, _SHARED))

    def __call__(self, x: Tensor, residual: Tensor) -> None:
        for mixture in self.mixtures:
            mixture(x, residual)


def qwen_decoder(config: Config, load: Loader, shared_expert: bool = False, **overrides: Any) -> Decoder:
    require(config, attention_bias=False, use_sliding_window=False, decoder_sparse_step=1, mlp_only_layers=[])
    hidden, experts = config["hidden_size"], config.get("num_experts") or config.get("num_local_experts")
    sizes = decoder_config(config, tied=False, **overrides)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        attention = GQA(block.at("self_attn"), hidden, heads_of(config), head_norm_eps=sizes.eps)
        if experts:
            return attention, Experts(block.at("mlp"), config, experts, shared_expert)
        return attention, GatedMLP(block.at("mlp"), hidden, config["intermediate_size"])

    return Decoder(load, sizes, layer)
