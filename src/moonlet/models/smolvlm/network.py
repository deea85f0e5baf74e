"""SmolVLM's vision encoder and decoder."""

from torch import Tensor

from moonlet.layers.basic import Linear
from moonlet.layers.encoder import merge_blocks
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.processor_files import ImageNormalization, read_processor
from moonlet.models.siglip import Siglip
from moonlet.models.smolvlm.config import SmolVlmConfig
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


class SmolVlmVisionEncoder:
    def __init__(self, config: SmolVlmConfig, normalization: ImageNormalization, load: Loader) -> None:
        self.tower = Siglip(config.vision_config, normalization, load.at("vision_model"))
        self.merge = config.scale_factor
        merged_width = config.vision_config.hidden_size * self.merge**2
        self.project = Linear.load(
            load, "connector.modality_projection.proj", config.text_config.hidden_size, merged_width
        )

    def __call__(self, tile: Tensor) -> Tensor:
        """Takes `[height, width, 3]`."""
        return self.project(merge_blocks(self.tower(tile), self.merge).flatten(1))


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(SmolVlmConfig)
    decoder = gqa_decoder(config.text_config, load, body="model.text_model", tied=config.tie_word_embeddings)
    encoder_load = wanted.encoders(load.at("model"), "vision_model.", "connector.")
    if encoder_load is None:
        return Network(decoder)
    encoder = SmolVlmVisionEncoder(config, read_processor(checkpoint, ImageNormalization), encoder_load)
    tower = encoder.tower
    return Network(decoder, {"image": encoder}, encoder_bytes=tower.working_bytes, blanks={"image": tower.blank})
