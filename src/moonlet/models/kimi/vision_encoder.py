"""MoonViT and its projector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.kimi.config import KimiConfig, KimiProcessorConfig
from moonlet.weights.loader import Loader

_EPS = 1e-5
_THETA = 10000


class MoonVit:
    def __init__(self, config: KimiConfig, processor: KimiProcessorConfig, load: Loader) -> None:
        vision = config.vision_config
        width = vision.width
        self.processor = processor
        self.patch = vision.patch_size
        self.merge = vision.merge_size
        self.head_width = width // vision.heads
        blank_side = 2 * self.patch * self.merge
        self.blank = torch.zeros((1, blank_side, blank_side, 3), dtype=torch.uint8)

        block = EncoderConfig(
            width=width,
            heads=vision.heads,
            mlp_width=vision.mlp_width,
            eps=_EPS,
            activation="gelu_tanh",
            adjacent_pairs=True,
            norms=("norm0", "norm1"),
            qkv=("wqkv",),
            output="wo",
            mlp=("mlp.fc0", "mlp.fc1"),
        )
        self.working_bytes = processor.max_item_patches * block.position_bytes

        body = load.at("vision_tower")
        self.embed = Linear.load(body, "patch_embed.proj", width, 3, self.patch, self.patch, bias=True)
        table = body.tensor("patch_embed.pos_emb.weight", *vision.position_grid, width)
        self.position_table = table.permute(2, 0, 1)[None]  # [1, width, rows, columns], as `interpolate` takes it
        self.blocks = [EncoderBlock(body.at(f"encoder.blocks.{n}"), block) for n in range(vision.layers)]
        self.norm = Norm.layer(body, "encoder.final_layernorm", width, _EPS)

        projector = load.at("multi_modal_projector" if config.is_kimi_vl else "mm_projector")
        up, down = ("linear_1", "linear_2") if config.is_kimi_vl else ("proj.0", "proj.2")
        merged_width = width * self.merge**2
        self.pre_norm = Norm.layer(projector, "pre_norm", width, config.projector_eps)
        self.up = Linear.load(projector, up, merged_width, merged_width, bias=True)
        self.down = Linear.load(projector, down, config.text_config.hidden_size, merged_width, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Takes `[frames, height, width, 3]`. All frames attend to each other, and are averaged at the end."""
        grid = patches(pixels, self.patch, self.processor.mean, self.processor.std)
        frames, rows, columns = grid.shape[:3]
        x = self.embed(grid.reshape(frames * rows * columns, -1))
        x.view(frames, rows * columns, -1).add_(self._position_embeddings(frames, rows, columns))
        cos_sin = self._cos_sin(rows, columns).to(x.device).repeat(frames, 1)
        for block in self.blocks:
            block(x, cos_sin)
        pooled = self.norm(x).view(frames, rows, columns, -1).mean(0)
        merged = self.pre_norm(merge_blocks(pooled, self.merge)).flatten(1)
        return self.down(self.up(merged, "gelu"))

    def _position_embeddings(self, frames: int, rows: int, columns: int) -> Tensor:
        """The learned table is resized to the image. Frames of a video also get a sinusoid for their time."""
        spatial = F.interpolate(self.position_table, (rows, columns), mode="bicubic")[0].flatten(1).T
        if frames == 1:
            return spatial
        angles = torch.arange(frames)[:, None] * frequencies(spatial.shape[1], _THETA)
        temporal = torch.cat((angles.sin(), angles.cos()), dim=1)
        return spatial + temporal.to(spatial.device)[:, None]

    def _cos_sin(self, rows: int, columns: int) -> Tensor:
        """Rotary pairs turn by the column and by the row alternately, the column first."""
        positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        angles = positions[:, None, :] * frequencies(self.head_width // 2, _THETA)[:, None]
        return cos_sin_of(angles.flatten(1))
