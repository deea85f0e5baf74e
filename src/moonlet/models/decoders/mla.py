"""DeepSeek-V3's decoder: multi-head latent attention, a few dense layers, and then routed and shared experts."""

from typing import Any

from moonlet.kernels.interface import Routing
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mla import MLA, MLAConfig
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import TextConfig, decoder_config, required, supports_only, with_nextn_layers
from moonlet.weights.config_schema import NonNegativeInt, PositiveFloat, PositiveInt
from moonlet.weights.loader import Loader, Part


class MlaTextConfig(TextConfig, kw_only=True):
    q_lora_rank: NonNegativeInt | None = None  # without it, queries are projected in one step
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True

    n_routed_experts: NonNegativeInt = 0
    n_shared_experts: NonNegativeInt = 0
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: NonNegativeInt = 1
    n_group: NonNegativeInt = 1
    topk_group: NonNegativeInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    num_nextn_predict_layers: NonNegativeInt = 0

    def has_experts(self, layer: int) -> bool:
        if not self.n_routed_experts or layer < self.first_k_dense_replace:
            return False
        return layer % (self.moe_layer_freq or 1) == 0


def mla_config(config: MlaTextConfig) -> tuple[MLAConfig, Rotary]:
    supports_only(config, attention_bias=False, rope_interleave=True)
    rotary = Rotary.from_config(config.rope, config.qk_rope_head_dim)
    attention = MLAConfig(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_dim=config.qk_nope_head_dim,
        qk_rope_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * rotary.score_gain,
    )
    return attention, rotary


def mla_decoder(config: MlaTextConfig, load: Loader, **overrides: Any) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""
    supports_only(config, scoring_func="sigmoid", topk_method="noaux_tc")
    attention_config, rotary = mla_config(config)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        attention = MLA(block.at("self_attn"), attention_config)
        if config.has_experts(index):
            return attention, _moe(block.at("mlp"), config)
        return attention, GatedMLP(block.at("mlp"), config.hidden_size, config.dense_width)

    sizes = decoder_config(config, rotary, **overrides)
    return Decoder(load, with_nextn_layers(sizes, load, config.num_nextn_predict_layers), layer)


def _moe(load: Loader, config: MlaTextConfig) -> MLP:
    hidden = config.hidden_size
    width = required(config.moe_intermediate_size, "moe_intermediate_size")
    routing = Routing(
        required(config.num_experts_per_tok, "num_experts_per_tok"),
        sigmoid=True,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    router = Part("gate", (config.n_routed_experts, hidden))
    router_bias = load.tensor("gate.e_score_correction_bias", config.n_routed_experts)
    routed = MoE(load, router, width, named_experts(hidden, width), routing, router_bias)
    if not config.n_shared_experts:
        return routed
    return routed.beside(GatedMLP(load.at("shared_experts"), hidden, config.n_shared_experts * width))
