"""SmolVLM's vision encoder and decoder."""

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.models.decoders.config import supports_only
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.processor_files import ImageNormalization, read_processor
from moonlet.models.smolvlm.config import SmolVlmConfig
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


class SmolVlmVisionEncoder:
    def __init__(self, config: SmolVlmConfig, normalization: ImageNormalization, load: Loader) -> None:
        vision = config.vision_config
        supports_only(vision, hidden_act="gelu_pytorch_tanh")
        width = vision.hidden_size
        self.normalization = normalization
        self.patch = vision.patch_size
        self.merge = config.scale_factor
        self.side = vision.image_size // self.patch  # the patches along one side of a tile
        tile_pixels = self.side * self.patch
        self.blank = torch.zeros((), dtype=torch.uint8).expand(tile_pixels, tile_pixels, 3)

        block = EncoderConfig(
            width=width,
            heads=vision.num_attention_heads,
            mlp_width=vision.intermediate_size,
            eps=vision.layer_norm_eps,
            activation="gelu_tanh",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            mlp=("mlp.fc1", "mlp.fc2"),
        )
        self.working_bytes = self.side**2 * block.position_bytes

        body = load.at("vision_model")
        self.embed = Linear.load(body, "embeddings.patch_embedding", width, 3, self.patch, self.patch, bias=True)
        self.positions = body.tensor("embeddings.position_embedding.weight", self.side**2, width)
        self.blocks = [EncoderBlock(body.at(f"encoder.layers.{n}"), block) for n in range(vision.num_hidden_layers)]
        self.norm = Norm.layer(body, "post_layernorm", width, vision.layer_norm_eps)
        hidden = config.text_config.hidden_size
        self.project = Linear.load(load, "connector.modality_projection.proj", hidden, width * self.merge**2)

    def __call__(self, tile: Tensor) -> Tensor:
        """Takes `[height, width, 3]`."""
        grid = patches(tile[None], self.patch, self.normalization.mean, self.normalization.std)
        x = self.embed(grid.reshape(self.side**2, -1)) + self.positions
        for block in self.blocks:
            block(x)
        features = self.norm(x).unflatten(0, (self.side, self.side))
        return self.project(merge_blocks(features, self.merge).flatten(1))


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(SmolVlmConfig)
    decoder = gqa_decoder(config.text_config, load, body="model.text_model", tied=config.tie_word_embeddings)
    encoder_load = wanted.encoders(load.at("model"), "vision_model.", "connector.")
    if encoder_load is None:
        return Network(decoder)
    encoder = SmolVlmVisionEncoder(config, read_processor(checkpoint, ImageNormalization), encoder_load)
    return Network(decoder, {"image": encoder}, encoder_bytes=encoder.working_bytes, blanks={"image": encoder.blank})
