"""DeepSeek-V3's decoder: latent attention, a few dense layers, then routed and shared experts."""

from typing import Any

from moonlet.kernels.interface import Routing
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mla import MLA, MLAConfig
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import decoder_config, require
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader, Part


def mla_config(config: Config) -> tuple[MLAConfig, Rotary]:
    require(config, attention_bias=False, rope_interleave=True)
    rotary = Rotary.from_config(config, config["qk_rope_head_dim"])
    attention = MLAConfig(
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        q_lora_rank=config.get("q_lora_rank"),
        kv_lora_rank=config["kv_lora_rank"],
        qk_nope_dim=config["qk_nope_head_dim"],
        qk_rope_dim=config["qk_rope_head_dim"],
        v_head_dim=config["v_head_dim"],
        scale=(config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5 * rotary.score_gain,
    )
    return attention, rotary


def mla_decoder(config: Config, load: Loader, **overrides: Any) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    attention, rotary = mla_config(config)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        return MLA(block.at("self_attn"), attention), _dense_or_moe(block.at("mlp"), config, index)

    sizes = decoder_config(config, rotary=rotary, **overrides)
    for extra in range(config.get("num_nextn_predict_layers") or 0):  # layers that were trained to draft tokens
        load.ignore(f"{sizes.body}.layers.{sizes.layers + extra}.")
    return Decoder(load, sizes, layer)


def _dense_or_moe(load: Loader, config: Config, index: int) -> MLP:
    hidden, count = config["hidden_size"], config.get("n_routed_experts")
    if not count or index < config.get("first_k_dense_replace", 0) or index % (config.get("moe_layer_freq") or 1):
        return GatedMLP(load, hidden, config["intermediate_size"])
    routing = Routing(
        config["num_experts_per_tok"],
        sigmoid=True,
        normalize=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor", 1.0),
        groups=config.get("n_group") or 1,
        top_groups=config.get("topk_group") or 1,
    )
    width, bias = config["moe_intermediate_size"], load.tensor("gate.e_score_correction_bias", count)
    routed = MoE(load, Part("gate", (count, hidden)), width, named_experts(hidden, width), routing, bias)
    shared = config.get("n_shared_experts")
    return routed.beside(GatedMLP(load.at("shared_experts"), hidden, shared * width)) if shared else routed
