"""Kimi-Linear and Kimi-K3. Three layers in four are Kimi Delta Attention, and the fourth is latent attention."""

from dataclasses import replace

import msgspec
import torch

from moonlet.common.errors import LoadError
from moonlet.layers.attention_residuals import AttentionResiduals
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.kda import KimiDeltaAttention
from moonlet.layers.latent_moe import LatentMoE
from moonlet.layers.mla import MLA
from moonlet.layers.mlp import SituMLP, Summed
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import decoder_config, required, supports_only
from moonlet.models.decoders.grouped_moe import dense_or_grouped_moe, routed_experts
from moonlet.models.decoders.mla import mla_config
from moonlet.models.family import Network, Wanted
from moonlet.models.kimi.hybrid_config import K3Config, KimiLinearConfig
from moonlet.models.kimi.network import with_vision_encoder
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role


def linear_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    """K3 without its vision encoder has this architecture too."""
    return Network(_decoder(checkpoint.parse(KimiLinearConfig), load))


def k3_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(K3Config)
    decoder = _decoder(config.text_config, load.at("language_model"))
    return with_vision_encoder(decoder, config, checkpoint, load, wanted)


def _decoder(config: KimiLinearConfig, load: Loader) -> Decoder:
    if config.dsa_config is not None:
        raise LoadError("config.json has a dsa_config, and moonlet does not support Kimi-K3.1's sparse attention.")
    supports_only(config, mla_use_nope=True, num_nextn_predict_layers=0)
    latent_attention, _ = mla_config(config)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    latent_attention = replace(latent_attention, scale=scale, output_gate=config.mla_use_output_gate)
    # Only the recurrent layers know the order of the tokens. What other models rotate is turned by an angle of zero.
    no_rotation = Rotary(torch.zeros(config.qk_rope_head_dim // 2))

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        mixer: Attention
        if config.is_recurrent(index):
            mixer = KimiDeltaAttention(block.at("self_attn").with_role(Role.ATTENTION), config.kda)
        else:
            mixer = MLA(block.at("self_attn"), latent_attention)
        if config.routed_expert_hidden_size:
            return mixer, _k3_mlp(block.at("mlp"), config, index)
        return mixer, dense_or_grouped_moe(block, config, index)

    supports_only(config, hidden_act="situ" if config.routed_expert_hidden_size else "silu")
    sizes = decoder_config(msgspec.structs.replace(config, hidden_act=config.supported_act), no_rotation)
    residual = None
    if config.attn_res_block_size:
        residual = AttentionResiduals(sizes.hidden, sizes.layers, config.attn_res_block_size, sizes.eps)
    return Decoder(load, sizes, layer, residual)


def _k3_mlp(load: Loader, config: KimiLinearConfig, layer: int) -> MLP:
    hidden = config.hidden_size
    if not config.has_experts(layer):
        return SituMLP(load, hidden, config.dense_width, config.situ)
    supports_only(config, latent_moe_use_norm=True)
    latent = required(config.routed_expert_hidden_size, "routed_expert_hidden_size")
    routed = LatentMoE(load, routed_experts(load, config, latent, config.situ), hidden, latent, config.rms_norm_eps)
    if not config.n_shared_experts:
        return routed
    shared_width = config.n_shared_experts * config.expert_width
    return Summed(SituMLP(load.at("shared_experts"), hidden, shared_width, config.situ), routed)
