"""The decoder of Llama and its relatives: grouped-query attention, with dense MLPs or experts."""

from collections.abc import Callable
from typing import Any

from moonlet.kernels.interface import Routing
from moonlet.layers.attention import GQA
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import TextConfig, decoder_config, required, supports_only
from moonlet.weights.config_schema import NonNegativeInt, PositiveFloat, PositiveInt
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role

# A shared expert that is weighted by a sigmoid of its own is a mixture of one expert.
_SHARED_EXPERT_ROUTING = Routing(top_k=1, sigmoid=True, normalize=False)


class GqaTextConfig(TextConfig, kw_only=True):
    use_sliding_window: bool = False
    attention_multiplier: PositiveFloat | None = None  # replaces 1 / sqrt(head_dim)
    residual_multiplier: PositiveFloat = 1.0

    num_experts: NonNegativeInt = 0
    num_local_experts: NonNegativeInt = 0  # another spelling of num_experts
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] = []

    @property
    def expert_count(self) -> int:
        return self.num_experts or self.num_local_experts

    @property
    def top_k(self) -> int:
        return required(self.num_experts_per_tok, "num_experts_per_tok")


def dense_or_moe(block: Loader, config: GqaTextConfig) -> MLP:
    """Builds a layer's MLP from tensors that have the names that Llama and Qwen use."""
    load = block.at("mlp")
    hidden = config.hidden_size
    if not config.expert_count:
        return GatedMLP(load, hidden, config.dense_width)

    supports_only(config, decoder_sparse_step=1, mlp_only_layers=[])
    width = required(config.moe_intermediate_size, "moe_intermediate_size")
    router = Part("gate", (config.expert_count, hidden))
    routing = Routing(config.top_k, normalize=config.norm_topk_prob)
    routed = MoE(load, router, width, named_experts(hidden, width), routing)

    shared_width = config.shared_expert_intermediate_size
    if not shared_width:
        return routed
    shared_gate = Part("shared_expert_gate", (1, hidden))
    shared_expert = named_experts(hidden, shared_width, "shared_expert.")
    return routed.beside(MoE(load, shared_gate, shared_width, shared_expert, _SHARED_EXPERT_ROUTING))


def gqa_decoder(
    config: GqaTextConfig,
    load: Loader,
    mlp: Callable[[Loader, GqaTextConfig], MLP] = dense_or_moe,
    qk_norm: bool = False,
    **overrides: Any,
) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""
    supports_only(config, use_sliding_window=False)
    rotary = Rotary.from_config(config.rope, config.heads.width)
    attention_role = Role.ATTENTION if config.expert_count else Role.LINEAR

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        attention = GQA(
            block.at("self_attn").with_role(attention_role),
            config.hidden_size,
            config.heads,
            bias=config.attention_bias,
            scale=config.attention_multiplier,
            residual_scale=config.residual_multiplier,
            head_norm_eps=config.rms_norm_eps if qk_norm else None,
        )
        return attention, mlp(block, config)

    return Decoder(load, decoder_config(config, rotary, **overrides), layer)
