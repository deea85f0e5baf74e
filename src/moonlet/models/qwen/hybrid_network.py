"""Qwen3-Next and Qwen3.5. Three layers in four are Gated DeltaNet, and the fourth is attention with an output gate."""

from typing import Any

from moonlet.layers.decoder import MLP, Attention, Decoder, MtpNames
from moonlet.layers.delta_net import GatedDeltaNet
from moonlet.models.decoders.config import decoder_config, supports_only
from moonlet.models.decoders.gqa import dense_or_moe, gqa_attention, gqa_rotary
from moonlet.models.family import Network, Wanted
from moonlet.models.qwen.hybrid_config import HybridTextConfig, HybridVlConfig
from moonlet.models.qwen.network import with_vision_encoder
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Role

# Only the tensors tell whether a checkpoint has this head. Qwen3-Next's config does not mention it.
_MTP = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def hybrid_text_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(_decoder(checkpoint.parse(HybridTextConfig), load))


def hybrid_vl_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(HybridVlConfig)
    supports_only(config.vision_config, deepstack_visual_indexes=[])
    tied = config.tie_word_embeddings or config.text_config.tie_word_embeddings
    decoder = _decoder(config.text_config, load, body="model.language_model", tied=tied)
    return with_vision_encoder(decoder, config.vision_config, checkpoint, load, wanted)


def gated_delta_net(block: Loader, config: HybridTextConfig) -> GatedDeltaNet:
    load = block.at("linear_attn").with_role(Role.ATTENTION if config.expert_count else Role.LINEAR)
    return GatedDeltaNet(load, config.delta_net)


def _decoder(config: HybridTextConfig, load: Loader, **overrides: Any) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""
    supports_only(config, attn_output_gate=True)
    load.ignore("mtp.")
    recurrent_layers = config.recurrent_layers

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        if index not in recurrent_layers:
            return gqa_attention(block, config, index, qk_norm=True), dense_or_moe(block, config)
        return gated_delta_net(block, config), dense_or_moe(block, config)

    sizes = decoder_config(config, gqa_rotary(config, load), norm_offset=config.norm_offset, mtp=_MTP, **overrides)
    return Decoder(load, sizes, layer)
