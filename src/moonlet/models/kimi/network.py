"""MoonViT on DeepSeek-V3's decoder."""

from moonlet.models.decoders.mla import mla_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.kimi.tower import MoonVit
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    decoder = mla_decoder(checkpoint.config["text_config"], load.at("language_model"))
    if not (towers := wanted.towers(load, "vision_tower.", "mm_projector.", "multi_modal_projector.")):
        return Network(decoder)
    tower = MoonVit(checkpoint, towers)
    return Network(decoder, {"image": tower}, encoder_bytes=tower.working_bytes, blanks={"image": tower.blank})
