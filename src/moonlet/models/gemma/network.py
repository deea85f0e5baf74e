"""Five layers in six have a sliding window, with positions of their own. Norms stand on both sides of each branch."""

import math

import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.layers.basic import Linear, Norm
from moonlet.layers.decoder import Decoder
from moonlet.layers.encoder import merge_blocks
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import supports_only
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.gemma.config import GemmaConfig, GemmaTextConfig
from moonlet.models.processor_files import ImageNormalization, read_processor
from moonlet.models.siglip import Siglip
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader, Part


def text_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(_decoder(checkpoint.parse(GemmaTextConfig), load))


def vision_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(GemmaConfig)
    decoder = _decoder(config.text_config, load.at("language_model"))
    encoder_load = wanted.encoders(load, "vision_tower.", "multi_modal_projector.")
    if encoder_load is None:
        return Network(decoder)
    encoder = GemmaVisionEncoder(config, read_processor(checkpoint, ImageNormalization), encoder_load)
    tower = encoder.tower
    return Network(decoder, {"image": encoder}, encoder_bytes=tower.working_bytes, blanks={"image": tower.blank})


def _decoder(config: GemmaTextConfig, load: Loader) -> Decoder:
    supports_only(config, attn_logit_softcapping=None, final_logit_softcapping=None, use_bidirectional_attention=False)
    if load.ops.dtype == torch.float16:
        raise LoadError("Gemma 3's activations overflow in float16; give --dtype bfloat16 or --dtype float32.")
    return gqa_decoder(
        config,
        load,
        lambda block, _: GatedMLP(block.at("mlp"), config.hidden_size, config.dense_width, "gelu_tanh"),
        qk_norm=True,
        embedding_scale=config.hidden_size**0.5,
        post_norms=True,
        window_rotary=Rotary.from_config(config.window_rope, config.heads.width),
        bidirectional_media=True,
    )


class GemmaVisionEncoder:
    """Each token is the mean of a square of SigLIP's patches."""

    def __init__(self, config: GemmaConfig, normalization: ImageNormalization, load: Loader) -> None:
        vision = config.vision_config
        self.tower = Siglip(vision, normalization, load.at("vision_tower.vision_model"))
        self.pool = max(1, self.tower.side // math.isqrt(config.mm_tokens_per_image))
        if self.tower.side**2 != config.mm_tokens_per_image * self.pool**2:
            raise LoadError(f"mm_tokens_per_image in config.json does not fit a square of {self.tower.side} patches.")
        projector = load.at("multi_modal_projector")
        self.norm = Norm.rms(projector, "mm_soft_emb_norm", vision.hidden_size, vision.layer_norm_eps, offset=1.0)
        shape = vision.hidden_size, config.text_config.hidden_size
        self.project = Linear.fuse(projector, Part("mm_input_projection", shape, transposed=True))

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.project(self.norm(merge_blocks(self.tower(pixels), self.pool).float().mean(1)))
