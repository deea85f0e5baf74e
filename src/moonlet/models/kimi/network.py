"""MoonViT in front of DeepSeek-V3's decoder."""

from moonlet.layers.decoder import Decoder
from moonlet.models.decoders.mla import mla_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.kimi.config import KimiConfig, processor_of
from moonlet.models.kimi.vision_encoder import MoonVit
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(KimiConfig)
    decoder = mla_decoder(config.text_config, load.at("language_model"))
    return with_vision_encoder(decoder, config, checkpoint, load, wanted)


def with_vision_encoder(
    decoder: Decoder, config: KimiConfig, checkpoint: Checkpoint, load: Loader, wanted: Wanted
) -> Network:
    encoder_load = wanted.encoders(load, "vision_tower.", "mm_projector.", "multi_modal_projector.")
    if encoder_load is None:
        return Network(decoder)
    encoder = MoonVit(config, processor_of(checkpoint), encoder_load)
    return Network(decoder, {"image": encoder}, encoder_bytes=encoder.working_bytes, blanks={"image": encoder.blank})
