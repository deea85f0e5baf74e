"""Qwen3 is Llama's decoder with a norm on each head's query and key. Qwen3-VL puts a vision encoder in front of it."""

from moonlet.layers.decoder import Decoder
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen.config import Qwen3Config, QwenImageProcessor, QwenVisionConfig, QwenVlConfig
from moonlet.models.qwen.vision_encoder import VL_NAMES, QwenVisionEncoder
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def text_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(Qwen3Config), load, qk_norm=True, head=wanted.head))


def vl_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(QwenVlConfig)
    decoder = gqa_decoder(
        config.text_config,
        load,
        qk_norm=True,
        body="model.language_model",
        tied=config.tie_word_embeddings,
        head=wanted.head,
        deepstack=len(config.vision_config.deepstack_visual_indexes),
    )
    return with_vision_encoder(decoder, config.vision_config, checkpoint, load, wanted)


def with_vision_encoder(
    decoder: Decoder, config: QwenVisionConfig, checkpoint: Checkpoint, load: Loader, wanted: Wanted
) -> Network:
    encoder_load = wanted.encoders(load, "model.visual.")
    if encoder_load is None:
        return Network(decoder)
    processor = read_processor(checkpoint, QwenImageProcessor)
    encoder = QwenVisionEncoder(config, processor, encoder_load.at("model.visual"), VL_NAMES)
    return Network(decoder, {"image": encoder}, encoder_bytes=encoder.working_bytes, blanks={"image": encoder.blank})
