"""The SigLIP vision encoder, which SmolVLM and Gemma 3 share."""

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, patches
from moonlet.models.decoders.config import supports_only
from moonlet.models.processor_files import ImageNormalization
from moonlet.weights.config_schema import JsonConfig, NonNegativeFloat, PositiveInt
from moonlet.weights.loader import Loader


class SiglipConfig(JsonConfig, kw_only=True):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224  # the side of the square that the encoder takes
    patch_size: PositiveInt = 16
    layer_norm_eps: NonNegativeFloat = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class Siglip:
    def __init__(self, config: SiglipConfig, normalization: ImageNormalization, load: Loader) -> None:
        supports_only(config, hidden_act="gelu_pytorch_tanh")
        width = config.hidden_size
        self.normalization = normalization
        self.patch = config.patch_size
        self.side = config.image_size // self.patch  # in patches
        self.blank = torch.zeros((), dtype=torch.uint8).expand(self.side * self.patch, self.side * self.patch, 3)

        block = EncoderConfig(
            width=width,
            heads=config.num_attention_heads,
            mlp_width=config.intermediate_size,
            eps=config.layer_norm_eps,
            activation="gelu_tanh",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            mlp=("mlp.fc1", "mlp.fc2"),
        )
        self.working_bytes = self.side**2 * block.position_bytes

        self.embed = Linear.load(load, "embeddings.patch_embedding", width, 3, self.patch, self.patch, bias=True)
        self.positions = load.tensor("embeddings.position_embedding.weight", self.side**2, width)
        self.blocks = [EncoderBlock(load.at(f"encoder.layers.{n}"), block) for n in range(config.num_hidden_layers)]
        self.norm = Norm.layer(load, "post_layernorm", width, config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From `[height, width, 3]` to `[rows, columns, features]`."""
        grid = patches(pixels[None], self.patch, self.normalization.mean, self.normalization.std)
        x = self.embed(grid.reshape(self.side**2, -1)) + self.positions
        for block in self.blocks:
            block(x)
        return self.norm(x).unflatten(0, (self.side, self.side))
