"""SmolVLM's tower and decoder."""

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.models.decoders.config import require
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.smolvlm.config import image_config, text_config, vision_config
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


class Tower:
    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        config, images = vision_config(checkpoint), image_config(checkpoint)
        require(config, hidden_act="gelu_pytorch_tanh")
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.patch, self.merge = config["patch_size"], config["scale_factor"]
        self.side = config["image_size"] // self.patch
        self.blank = torch.zeros((), dtype=torch.uint8).expand(*[self.side * self.patch] * 2, 3)
        self.mean, self.std = images.get("image_mean", [0.5] * 3), images.get("image_std", [0.5] * 3)

        block = EncoderConfig(
            width=width,
            heads=config["num_attention_heads"],
            mlp_width=config["intermediate_size"],
            eps=eps,
            activation="gelu_tanh",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            mlp=("mlp.fc1", "mlp.fc2"),
        )
        self.working_bytes = self.side**2 * block.position_bytes
        tower = load.at("vision_model")
        self.embed = Linear.load(tower, "embeddings.patch_embedding", width, 3, self.patch, self.patch, bias=True)
        self.positions = tower.tensor("embeddings.position_embedding.weight", self.side**2, width)
        self.blocks = [EncoderBlock(tower.at(f"encoder.layers.{n}"), block) for n in range(config["num_hidden_layers"])]
        self.norm = Norm.layer(tower, "post_layernorm", width, eps)
        hidden = text_config(checkpoint)["hidden_size"]
        self.project = Linear.load(load, "connector.modality_projection.proj", hidden, width * self.merge**2)

    def __call__(self, tile: Tensor) -> Tensor:
        x = self.embed(patches(tile[None], self.patch, self.mean, self.std).reshape(self.side**2, -1)) + self.positions
        for block in self.blocks:
            block(x)
        grid = self.norm(x).unflatten(0, (self.side, self.side))
        return self.project(merge_blocks(grid, self.merge).flatten(1))


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    decoder = gqa_decoder(text_config(checkpoint), load, body="model.text_model")
    if not (towers := wanted.towers(load.at("model"), "vision_model.", "connector.")):
        return Network(decoder)
    tower = Tower(checkpoint, towers)
    return Network(decoder, {"image": tower}, encoder_bytes=tower.working_bytes, blanks={"image": tower.blank})
