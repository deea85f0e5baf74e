"""The configs of Kimi-VL and Kimi-K2.5, and of K3's images. The models and transformers spell some keys differently."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, field

from moonlet.inputs.media.resize import Chessboard
from moonlet.models.decoders.config import required
from moonlet.models.decoders.mla import MlaTextConfig
from moonlet.models.processor_files import ImageNormalization, read_processor
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import (
    JsonConfig,
    NonNegativeFloat,
    OneOrMoreNames,
    PositiveFloat,
    PositiveInt,
    as_list,
)


class MoonVitConfig(JsonConfig, kw_only=True):
    """K2.5 puts "vt_" before some keys. transformers may save its own defaults beside them, so those keys win."""

    patch_size: PositiveInt
    merge_kernel_size: PositiveInt | Annotated[list[PositiveInt], Meta(min_length=2, max_length=2)]
    projector_ln_eps: NonNegativeFloat | None = None

    vt_hidden_size: PositiveInt | None = None
    vt_intermediate_size: PositiveInt | None = None
    vt_num_hidden_layers: PositiveInt | None = None
    vt_num_attention_heads: PositiveInt | None = None
    init_pos_emb_height: PositiveInt | None = None
    init_pos_emb_width: PositiveInt | None = None

    hidden_size: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    num_hidden_layers: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    pos_emb_height: PositiveInt | None = None
    pos_emb_width: PositiveInt | None = None

    # K3 sets these. The defaults are the earlier models'.
    qkv_hidden_size: PositiveInt | None = None
    norm_type: Literal["layernorm", "rmsnorm"] = "layernorm"
    attn_bias: bool = True
    linear_bias: bool = True
    patch_embed_proj_bias: bool = True
    pos_emb_interpolation_mode: Literal["bicubic", "bilinear"] = "bicubic"
    mm_projector_type: Literal["patchmerger", "patchmergerv2"] = "patchmerger"

    @property
    def merge_size(self) -> int:
        """A token is made from a square of patches with this side."""
        return as_list(self.merge_kernel_size)[0]

    @property
    def width(self) -> int:
        return required(self.vt_hidden_size or self.hidden_size, "vision_config.hidden_size")

    @property
    def mlp_width(self) -> int:
        return required(self.vt_intermediate_size or self.intermediate_size, "vision_config.intermediate_size")

    @property
    def layers(self) -> int:
        return required(self.vt_num_hidden_layers or self.num_hidden_layers, "vision_config.num_hidden_layers")

    @property
    def heads(self) -> int:
        return required(self.vt_num_attention_heads or self.num_attention_heads, "vision_config.num_attention_heads")

    @property
    def position_grid(self) -> tuple[int, int]:
        height = required(self.init_pos_emb_height or self.pos_emb_height, "vision_config.init_pos_emb_height")
        width = required(self.init_pos_emb_width or self.pos_emb_width, "vision_config.init_pos_emb_width")
        return height, width


class KimiConfig(JsonConfig, kw_only=True):
    architectures: OneOrMoreNames
    text_config: MlaTextConfig
    vision_config: MoonVitConfig
    projection_layer_norm_eps: NonNegativeFloat = 1e-5

    @property
    def is_kimi_vl(self) -> bool:
        return "KimiVLForConditionalGeneration" in as_list(self.architectures)

    @property
    def projector_eps(self) -> float:
        eps = self.vision_config.projector_ln_eps
        return self.projection_layer_norm_eps if eps is None else eps


_Level = Annotated[int, Meta(ge=0, le=255)]


class _Background(JsonConfig, kw_only=True):
    """What shows through the transparent parts of an image."""

    pattern: Literal["white", "black", "gray", "chessboard"] = "black"
    chessboard_square_size: PositiveInt = 16
    chessboard_square_on_top_left: bool = True  # The square there is a white one.
    chessboard_white_value: _Level = 255
    chessboard_gray_value: _Level = 200

    @property
    def chessboard(self) -> Chessboard:
        if self.pattern != "chessboard":
            level = {"white": 255, "black": 0, "gray": 128}[self.pattern]
            return Chessboard(1, level, level)
        if self.chessboard_square_on_top_left:
            return Chessboard(self.chessboard_square_size, self.chessboard_white_value, self.chessboard_gray_value)
        return Chessboard(self.chessboard_square_size, self.chessboard_gray_value, self.chessboard_white_value)


class _MoonshotProcessor(ImageNormalization, kw_only=True):
    """The keys of Moonshot's own processors."""

    in_patch_limit: PositiveInt | None = None
    in_token_limit: PositiveInt | None = None  # Kimi-VL's name for in_patch_limit
    patch_limit_on_one_side: PositiveInt | None = None
    in_patch_limit_each_frame: PositiveInt | None = None
    sample_fps: PositiveFloat | None = None
    temporal_merge_kernel_size: PositiveInt | None = None
    transparent_bg_config: _Background | None = None
    transparent_bg_fill_stage: Literal["before_resize", "after_resize"] = "before_resize"


class _MaxSize(JsonConfig):
    max_height: PositiveInt | None = None


class _KimiImageProcessor(_MoonshotProcessor, kw_only=True):
    media_proc_cfg: _MoonshotProcessor | None = None  # K2.5 nests its keys here
    # transformers has these names of its own, and saves Moonshot's beside them.
    max_patches: PositiveInt | None = None
    size: _MaxSize = field(default_factory=_MaxSize)


class _KimiVideoProcessor(JsonConfig):
    max_patches: PositiveInt | None = None
    fps: PositiveFloat | None = None
    temporal_patch_size: PositiveInt | None = None


@dataclass(frozen=True)
class KimiProcessorConfig:
    """The processor's settings in one spelling. Sizes are counted in patches."""

    mean: list[float]
    std: list[float]
    max_image_patches: int
    max_frame_patches: int
    max_side: int
    fps: float
    frames_per_item: int
    background: Chessboard | None  # behind transparent pixels, in place of white
    fills_after_resize: bool

    @property
    def max_item_patches(self) -> int:
        """The encoder takes one item at a time, which is an image or a chunk of frames."""
        return max(self.max_image_patches, self.max_frame_patches * self.frames_per_item)


def processor_of(checkpoint: Checkpoint) -> KimiProcessorConfig:
    images = read_processor(checkpoint, _KimiImageProcessor)
    video = read_processor(checkpoint, _KimiVideoProcessor, "video_processor")
    moonshot = images.media_proc_cfg or images
    max_image_patches = moonshot.in_patch_limit or images.max_patches or moonshot.in_token_limit or 4096
    return KimiProcessorConfig(
        mean=moonshot.mean,
        std=moonshot.std,
        max_image_patches=max_image_patches,
        max_frame_patches=moonshot.in_patch_limit_each_frame or video.max_patches or min(max_image_patches, 1024),
        # Kimi-VL's own processor refuses a side of 512 patches. Shrinking such an image lets it be served.
        max_side=moonshot.patch_limit_on_one_side or images.size.max_height or 510,
        fps=moonshot.sample_fps or video.fps or 1.0,
        frames_per_item=moonshot.temporal_merge_kernel_size or video.temporal_patch_size or 1,
        background=moonshot.transparent_bg_config.chessboard if moonshot.transparent_bg_config else None,
        fills_after_resize=moonshot.transparent_bg_fill_stage == "after_resize",
    )
