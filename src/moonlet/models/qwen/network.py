"""Qwen3 is Llama's decoder with a norm on each head's query and key. Qwen3-VL puts a tower before it."""

from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.qwen.config import image_config
from moonlet.models.qwen.vision_tower import VL_NAMES, VisionTower
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def text_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder({"norm_topk_prob": False} | checkpoint.config, load, qk_norm=True))


def vl_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config, vision = checkpoint.config, checkpoint.config["vision_config"]
    decoder = gqa_decoder(
        config["text_config"],
        load,
        qk_norm=True,
        body="model.language_model",
        tied=config.get("tie_word_embeddings", False),
        deepstack=len(vision["deepstack_visual_indexes"]),
    )
    if not (towers := wanted.towers(load, "model.visual.")):
        return Network(decoder)
    tower = VisionTower(vision, image_config(checkpoint), towers.at("model.visual"), VL_NAMES)
    return Network(decoder, {"image": tower}, encoder_bytes=tower.working_bytes, blanks={"image": tower.blank})
