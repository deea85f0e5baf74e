"""The vision tower of Qwen3-VL and Qwen3-Omni."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.qwen.pixels import MAX_PIXELS
from moonlet.weights.checkpoint import Config
from moonlet.weights.loader import Loader

_EPS = 1e-6


class MergerNames(NamedTuple):
    deepstack: str
    norm: str
    up: str
    down: str


VL_NAMES = MergerNames("deepstack_merger_list", "norm", "linear_fc1", "linear_fc2")
OMNI_NAMES = MergerNames("merger_list", "ln_q", "mlp.0", "mlp.2")


class Merger:
    """Makes a token of each block of patches. The norm is over one patch, or over the joined block."""

    def __init__(self, load: Loader, names: MergerNames, norm_width: int, joined: int, outputs: int) -> None:
        self.norm_width, self.joined = norm_width, joined
        self.norm = Norm.layer(load, names.norm, norm_width, _EPS)
        self.up = Linear.load(load, names.up, joined, joined, bias=True)
        self.down = Linear.load(load, names.down, outputs, joined, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(self.norm(x.view(-1, self.norm_width)).view(-1, self.joined), "gelu"))


class VisionTower:
    def __init__(self, config: Config, images: Config, load: Loader, names: MergerNames) -> None:
        width, outputs = config["hidden_size"], config["out_hidden_size"]
        self.patch, self.merge, self.frames = (
            config["patch_size"],
            config["spatial_merge_size"],
            config["temporal_patch_size"],
        )
        self.mean, self.std = images.get("image_mean", [0.5] * 3), images.get("image_std", [0.5] * 3)
        self.blank = torch.zeros((1, *[2 * self.patch * self.merge] * 2, 3), dtype=torch.uint8)
        self.head_width = width // config["num_heads"]

        block = EncoderConfig(
            width=width,
            heads=config["num_heads"],
            mlp_width=config["intermediate_size"],
            eps=_EPS,
            activation="gelu_tanh",
            norms=("norm1", "norm2"),
            qkv=("attn.qkv",),
            output="attn.proj",
            mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
        )
        pixels = max(images["max_pixels"], MAX_PIXELS)
        self.working_bytes = pixels // self.patch**2 * block.position_bytes + pixels * 3 * 4 * (1 + self.frames)
        self.embed = Linear.load(load, "patch_embed.proj", width, 3, self.frames, self.patch, self.patch, bias=True)
        side = (
            config["image_size"] // self.patch
            if "image_size" in config
            else int(config["num_position_embeddings"] ** 0.5)
        )
        self.table = load.tensor("pos_embed.weight", side * side, width).T.unflatten(1, (side, side))[None]
        self.blocks = [EncoderBlock(load.at(f"blocks.{n}"), block) for n in range(config["depth"])]
        joined = width * self.merge**2
        self.merger = Merger(load.at("merger"), names, width, joined, outputs)
        self.deep_mergers = {
            block: Merger(load.at(f"{names.deepstack}.{n}"), names, joined, joined, outputs)
            for n, block in enumerate(config["deepstack_visual_indexes"])
        }

    def __call__(self, pixels: Tensor) -> Tensor:
        """A pair of frames, or one image that stands for both. Each row ends with its deepstack features."""
        grid = patches(pixels, self.patch, self.mean, self.std).expand(self.frames, *[-1] * 5).permute(1, 2, 3, 0, 4, 5)
        rows, columns = grid.shape[:2]
        table = F.interpolate(self.table, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)

        def by_block(values: Tensor) -> Tensor:
            return merge_blocks(values, self.merge).reshape(rows * columns, -1)

        x = self.embed(by_block(grid)).add_(by_block(table))
        cos_sin = cos_sin_of((by_block(places)[:, :, None] * frequencies(self.head_width // 2, 10000)).flatten(1)).to(
            x.device
        )
        deep = []
        for index, block in enumerate(self.blocks):
            block(x, cos_sin)
            if index in self.deep_mergers:
                deep.append(self.deep_mergers[index](x))
        return torch.cat([self.merger(x), *deep], dim=1)
