"""MoonViT and its projector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.kimi.config import image_config, is_k2, most_patches, vision_config
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader

_EPS = 1e-5


class MoonVit:
    def __init__(self, checkpoint: Checkpoint, load: Loader) -> None:
        config, images = vision_config(checkpoint), image_config(checkpoint)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        self.patch, self.merge = config["patch_size"], config["merge_kernel_size"][0]
        self.mean, self.std = images["image_mean"], images["image_std"]
        self.blank = torch.zeros((1, *[2 * self.patch * self.merge] * 2, 3), dtype=torch.uint8)
        self.head_width = width // heads

        block = EncoderConfig(
            width=width,
            heads=heads,
            mlp_width=config["intermediate_size"],
            eps=_EPS,
            activation="gelu_tanh",
            adjacent_pairs=True,
            norms=("norm0", "norm1"),
            qkv=("wqkv",),
            output="wo",
            mlp=("mlp.fc0", "mlp.fc1"),
        )
        self.working_bytes = most_patches(images) * block.position_bytes
        tower, table = load.at("vision_tower"), (config["init_pos_emb_height"], config["init_pos_emb_width"], width)
        self.embed = Linear.load(tower, "patch_embed.proj", width, 3, self.patch, self.patch, bias=True)
        self.table = tower.tensor("patch_embed.pos_emb.weight", *table).permute(2, 0, 1)[None]
        self.blocks = [EncoderBlock(tower.at(f"encoder.blocks.{n}"), block) for n in range(config["num_hidden_layers"])]
        self.norm = Norm.layer(tower, "encoder.final_layernorm", width, _EPS)

        name, up, down = (
            ("mm_projector", "proj.0", "proj.2")
            if is_k2(checkpoint)
            else ("multi_modal_projector", "linear_1", "linear_2")
        )
        projector, joined = load.at(name), width * self.merge**2
        self.pre_norm = Norm.layer(projector, "pre_norm", width, config["projector_ln_eps"])
        self.up = Linear.load(projector, up, joined, joined, bias=True)
        self.down = Linear.load(projector, down, checkpoint.config["text_config"]["hidden_size"], joined, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        """`[frames, height, width, 3]`. All frames attend to each other, and are averaged at the end."""
        grid = patches(pixels, self.patch, self.mean, self.std)
        frames, rows, columns = grid.shape[:3]
        x = self.embed(grid.reshape(frames * rows * columns, -1))
        x.view(frames, rows * columns, -1).add_(self._positions(frames, rows, columns))
        cos_sin = self._cos_sin(rows, columns).to(x.device).repeat(frames, 1)
        for block in self.blocks:
            block(x, cos_sin)
        pooled = self.norm(x).view(frames, rows, columns, -1).mean(0)
        return self.down(self.up(self.pre_norm(merge_blocks(pooled, self.merge)).flatten(1), "gelu"))

    def _positions(self, frames: int, rows: int, columns: int) -> Tensor:
        space = F.interpolate(self.table, (rows, columns), mode="bicubic")[0].flatten(1).T
        if frames == 1:
            return space
        angles = torch.arange(frames)[:, None] * frequencies(space.shape[1], 10000)
        return space + torch.cat((angles.sin(), angles.cos()), dim=1).to(space.device)[:, None]

    def _cos_sin(self, rows: int, columns: int) -> Tensor:
        """Pairs turn by the column and by the row alternately, the column first."""
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        return cos_sin_of((places[:, None, :] * frequencies(self.head_width // 2, 10000)[:, None]).flatten(1))
