"""MoonViT and its projector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.decoders.config import supports_only
from moonlet.models.kimi.config import KimiConfig, KimiProcessorConfig
from moonlet.weights.loader import Loader

_LAYER_NORM_EPS = 1e-5
_RMS_NORM_EPS = torch.finfo(torch.float32).eps  # Moonshot names none, so torch's defaults apply.
_THETA = 10000


class MoonVit:
    def __init__(self, config: KimiConfig, processor: KimiProcessorConfig, load: Loader) -> None:
        vision = config.vision_config
        width = vision.width
        self.processor = processor
        self.patch = vision.patch_size
        self.merge = vision.merge_size
        self.head_width = (vision.qkv_hidden_size or width) // vision.heads
        self.interpolation = vision.pos_emb_interpolation_mode
        blank_side = 2 * self.patch * self.merge
        self.blank = torch.zeros((1, blank_side, blank_side, 3), dtype=torch.uint8)

        supports_only(vision, linear_bias=vision.attn_bias)
        rms_norms = vision.norm_type == "rmsnorm"
        block = EncoderConfig(
            width=width,
            heads=vision.heads,
            mlp_width=vision.mlp_width,
            eps=_RMS_NORM_EPS if rms_norms else _LAYER_NORM_EPS,
            rms_norms=rms_norms,
            biases=vision.attn_bias,
            qkv_width=vision.qkv_hidden_size,
            activation="gelu_tanh",
            adjacent_pairs=True,
            norms=("norm0", "norm1"),
            qkv=("wqkv",),
            output="wo",
            mlp=("mlp.fc0", "mlp.fc1"),
        )
        self.working_bytes = processor.max_item_patches * block.position_bytes

        body = load.at("vision_tower")
        kernel_shape = width, 3, self.patch, self.patch
        self.embed = Linear.load(body, "patch_embed.proj", *kernel_shape, bias=vision.patch_embed_proj_bias)
        table = body.tensor("patch_embed.pos_emb.weight", *vision.position_grid, width)
        self.position_table = table.permute(2, 0, 1)[None]  # [1, width, rows, columns], as `interpolate` takes it
        self.blocks = [EncoderBlock(body.at(f"encoder.blocks.{n}"), block) for n in range(vision.layers)]
        self.norm = (Norm.rms if rms_norms else Norm.layer)(body, "encoder.final_layernorm", width, block.eps)
        self.project = _PatchProjector(config, load)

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
        return self.project(merge_blocks(pooled, self.merge))

    def _position_embeddings(self, frames: int, rows: int, columns: int) -> Tensor:
        """The learned table is resized to the image. Frames of a video also get a sinusoid for their time."""
        spatial = F.interpolate(self.position_table, (rows, columns), mode=self.interpolation)[0].flatten(1).T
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


class _PatchProjector:
    """The earlier models norm what goes into it. K3's second version norms what comes out, and has no biases."""

    def __init__(self, config: KimiConfig, load: Loader) -> None:
        vision = config.vision_config
        hidden = config.text_config.hidden_size
        load = load.at("multi_modal_projector" if config.is_kimi_vl else "mm_projector")
        self.is_first_version = vision.mm_projector_type == "patchmerger"
        if self.is_first_version:
            self.norm = Norm.layer(load, "pre_norm", vision.width, config.projector_eps)
        else:
            self.norm = Norm.rms(load, "post_norm", hidden, config.projector_eps)
        up, down = ("linear_1", "linear_2") if config.is_kimi_vl else ("proj.0", "proj.2")
        merged_width = vision.width * vision.merge_size**2
        self.up = Linear.load(load, up, merged_width, merged_width, bias=self.is_first_version)
        self.down = Linear.load(load, down, hidden, merged_width, bias=self.is_first_version)

    def __call__(self, blocks: Tensor) -> Tensor:
        """Takes `[tokens, patches of a token, width]`."""
        if self.is_first_version:
            return self.down(self.up(self.norm(blocks).flatten(1), "gelu"))
        return self.norm(self.down(self.up(blocks.flatten(1), "gelu")))
