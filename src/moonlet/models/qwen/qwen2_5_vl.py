"""Qwen2.5-VL's network. Most blocks of its vision encoder attend within squares of the picture."""

import torch
from torch import Tensor

from moonlet.layers.basic import Linear, Norm
from moonlet.layers.encoder import EncoderBlock, EncoderConfig, Windows, merge_blocks, patches
from moonlet.layers.rotary import cos_sin_of, frequencies
from moonlet.models.decoders.config import supports_only
from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen.config import QwenImageProcessor, QwenVisionConfig
from moonlet.models.qwen.pixels import MAX_PIXELS
from moonlet.models.qwen.qwen2 import Qwen2Config
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import JsonConfig, NonNegativeInt, PositiveFloat, PositiveInt
from moonlet.weights.loader import Loader

_EPS = 1e-6
_THETA = 10000


class WindowedVisionConfig(QwenVisionConfig, kw_only=True):
    """transformers 4.49 leaves out whatever equals these defaults."""

    out_hidden_size: PositiveInt = 3584
    depth: PositiveInt = 32
    intermediate_size: PositiveInt = 3420
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    deepstack_visual_indexes: list[NonNegativeInt] = []
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)
    tokens_per_second: PositiveFloat = 4  # the positions that a second of video takes
    hidden_act: str = "silu"


class Qwen25VlConfig(JsonConfig, kw_only=True):
    text_config: Qwen2Config | None = None  # The published configs have its keys at the top.
    vision_config: WindowedVisionConfig
    tie_word_embeddings: bool = False


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(Qwen25VlConfig)
    text = config.text_config or checkpoint.parse(Qwen2Config)
    decoder = gqa_decoder(text, load, tied=config.tie_word_embeddings or text.tie_word_embeddings)
    encoder_load = wanted.encoders(load, "visual.")
    if encoder_load is None:
        return Network(decoder)
    processor = read_processor(checkpoint, QwenImageProcessor)
    encoder = WindowedVisionEncoder(config.vision_config, processor, encoder_load.at("visual"))
    return Network(decoder, {"image": encoder}, encoder_bytes=encoder.working_bytes, blanks={"image": encoder.blank})


class WindowedVisionEncoder:
    def __init__(self, config: WindowedVisionConfig, processor: QwenImageProcessor, load: Loader) -> None:
        supports_only(config, hidden_act="silu")
        self.config = config
        self.processor = processor
        width = config.hidden_size
        patch = config.patch_size
        unit = patch * config.spatial_merge_size  # the pixels on a token's side
        self.window = max(1, config.window_size // unit)  # the tokens on a window's side
        self.blank = torch.zeros((1, 2 * unit, 2 * unit, 3), dtype=torch.uint8)

        block = EncoderConfig(
            width=width,
            heads=config.num_heads,
            mlp_width=config.intermediate_size,
            eps=_EPS,
            activation="silu",
            rms_norms=True,
            norms=("norm1", "norm2"),
            qkv=("attn.qkv",),
            output="attn.proj",
            mlp=("mlp.up_proj", "mlp.down_proj"),
            gate="mlp.gate_proj",
        )
        max_pixels = max(processor.max_area, MAX_PIXELS)
        pixel_bytes = 3 * torch.float32.itemsize * (1 + config.temporal_patch_size)  # the image, and its copies
        self.working_bytes = max_pixels // patch**2 * block.position_bytes + max_pixels * pixel_bytes

        self.embed = Linear.load(load, "patch_embed.proj", width, 3, config.temporal_patch_size, patch, patch)
        self.blocks = [EncoderBlock(load.at(f"blocks.{n}"), block) for n in range(config.depth)]
        merged_width = width * config.spatial_merge_size**2
        self.norm = Norm.rms(load, "merger.ln_q", width, _EPS)
        self.up = Linear.load(load, "merger.mlp.0", merged_width, merged_width, bias=True)
        self.down = Linear.load(load, "merger.mlp.2", config.out_hidden_size, merged_width, bias=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Takes a pair of frames, or one image that stands for both."""
        config = self.config
        merge = config.spatial_merge_size
        grid = patches(pixels, config.patch_size, self.processor.mean, self.processor.std)
        # The result is [rows, columns, channels, frames, patch, patch], the order of the embedding's kernel.
        grid = grid.expand(config.temporal_patch_size, *grid.shape[1:]).permute(1, 2, 3, 0, 4, 5)
        rows, columns = grid.shape[:2]

        # The blocks take the tokens window by window. `places` has the row and the column of each token's patches.
        places = merge_blocks(torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, -1, 2), merge)
        window_row, window_column = (places[:, 0] // (merge * self.window)).T
        numbers, order = (window_row * columns + window_column).sort(stable=True)
        bounds = (torch.searchsorted(numbers, numbers, right=right) * merge**2 for right in (False, True))
        windows = Windows(*(bound.repeat_interleave(merge**2).int().to(pixels.device) for bound in bounds))

        angles = places[order].flatten(0, 1)[:, :, None] * frequencies(
            config.hidden_size // config.num_heads // 2, _THETA
        )
        cos_sin = cos_sin_of(angles.flatten(1)).to(pixels.device)
        order = order.to(pixels.device)
        x = self.embed(merge_blocks(grid, merge)[order].reshape(rows * columns, -1))
        for index, block in enumerate(self.blocks):
            block(x, cos_sin, None if index in config.fullatt_block_indexes else windows)
        return self.down(self.up(self.norm(x).view(len(order), -1), "gelu"))[order.argsort()]
