"""DeepSeek-V3's decoder: multi-head latent attention, a few dense layers, and then routed and shared experts."""

from typing import Any

from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mla import MLA, MLAConfig
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import decoder_config, supports_only, with_nextn_layers
from moonlet.models.decoders.grouped_moe import GroupedMoeConfig, dense_or_grouped_moe
from moonlet.weights.config_schema import NonNegativeInt, PositiveInt
from moonlet.weights.loader import Loader


class MlaTextConfig(GroupedMoeConfig, kw_only=True):
    q_lora_rank: NonNegativeInt | None = None  # without it, queries are projected in one step
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True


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
    attention_config, rotary = mla_config(config)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        return MLA(block.at("self_attn"), attention_config), dense_or_grouped_moe(block, config, index)

    sizes = decoder_config(config, rotary, **overrides)
    return Decoder(load, with_nextn_layers(sizes, load, config.num_nextn_predict_layers), layer)
