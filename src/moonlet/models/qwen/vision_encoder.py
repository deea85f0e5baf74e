"""The vision encoder of Qwen3-VL and Qwen3-Omni."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.qwen.config import QwenImageProcessor, QwenVisionConfig
from moonlet.models.qwen.pixels import MAX_PIXELS
from moonlet.weights.loader import Loader

_EPS = 1e-6
_THETA = 10000


class MergerNames(NamedTuple):
    """The names of the mergers' modules, which are all that differs between the two models' encoders."""

    deepstack: str
    norm: str
    up: str
    down: str


VL_NAMES = MergerNames("deepstack_merger_list", "norm", "linear_fc1", "linear_fc2")
OMNI_NAMES = MergerNames("merger_list", "ln_q", "mlp.0", "mlp.2")


class PatchMerger:
    """Makes one token from each square of patches. Its norm is over one patch, or over the merged square."""

    def __init__(self, load: Loader, names: MergerNames, norm_width: int, merged_width: int, outputs: int) -> None:
        self.norm_width = norm_width
        self.merged_width = merged_width
        self.norm = Norm.layer(load, names.norm, norm_width, _EPS)
        self.up = Linear.load(load, names.up, merged_width, merged_width, bias=True)
        self.down = Linear.load(load, names.down, outputs, merged_width, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        merged = self.norm(x.view(-1, self.norm_width)).view(-1, self.merged_width)
        return self.down(self.up(merged, "gelu"))


class QwenVisionEncoder:
    def __init__(
        self, config: QwenVisionConfig, processor: QwenImageProcessor, load: Loader, names: MergerNames
    ) -> None:
        width = config.hidden_size
        self.processor = processor
        self.patch = config.patch_size
        self.merge = config.spatial_merge_size
        self.frames = config.temporal_patch_size
        self.head_width = width // config.num_heads
        blank_side = 2 * self.patch * self.merge
        self.blank = torch.zeros((1, blank_side, blank_side, 3), dtype=torch.uint8)

        block = EncoderConfig(
            width=width,
            heads=config.num_heads,
            mlp_width=config.intermediate_size,
            eps=_EPS,
            activation="gelu_tanh",
            norms=("norm1", "norm2"),
            qkv=("attn.qkv",),
            output="attn.proj",
            mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
        )
        max_pixels = max(processor.max_area, MAX_PIXELS)
        pixel_bytes = 3 * torch.float32.itemsize * (1 + self.frames)  # the image, and its copy for each frame
        self.working_bytes = max_pixels // self.patch**2 * block.position_bytes + max_pixels * pixel_bytes

        self.embed = Linear.load(load, "patch_embed.proj", width, 3, self.frames, self.patch, self.patch, bias=True)
        side = config.position_grid_side
        table = load.tensor("pos_embed.weight", side * side, width)
        self.position_table = table.T.unflatten(1, (side, side))[None]  # [1, width, rows, columns]
        self.blocks = [EncoderBlock(load.at(f"blocks.{n}"), block) for n in range(config.depth)]

        merged_width = width * self.merge**2
        outputs = config.out_hidden_size
        self.merger = PatchMerger(load.at("merger"), names, width, merged_width, outputs)
        self.deepstack_mergers = {
            block_index: PatchMerger(load.at(f"{names.deepstack}.{n}"), names, merged_width, merged_width, outputs)
            for n, block_index in enumerate(config.deepstack_visual_indexes)
        }

    def __call__(self, pixels: Tensor) -> Tensor:
        """Takes a pair of frames, or one image that stands for both. Each row ends with its deepstack features."""
        grid = patches(pixels, self.patch, self.processor.mean, self.processor.std)
        # The result is [rows, columns, channels, frames, patch, patch], the order of the embedding's kernel.
        grid = grid.expand(self.frames, *grid.shape[1:]).permute(1, 2, 3, 0, 4, 5)
        rows, columns = grid.shape[:2]

        def in_merge_order(values: Tensor) -> Tensor:
            return merge_blocks(values, self.merge).reshape(rows * columns, -1)

        table = F.interpolate(self.position_table, (rows, columns), mode="bilinear", align_corners=True)
        x = self.embed(in_merge_order(grid)).add_(in_merge_order(table[0].permute(1, 2, 0)))

        positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)
        angles = in_merge_order(positions)[:, :, None] * frequencies(self.head_width // 2, _THETA)
        cos_sin = cos_sin_of(angles.flatten(1)).to(x.device)

        deepstack_features = []
        for index, block in enumerate(self.blocks):
            block(x, cos_sin)
            if index in self.deepstack_mergers:
                deepstack_features.append(self.deepstack_mergers[index](x))
        return torch.cat([self.merger(x), *deepstack_features], dim=1)
