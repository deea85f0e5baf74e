"""SmolVLM's configs. Its config.json leaves out whatever equals the defaults of transformers."""

from msgspec import field

from moonlet.models.decoders.gqa import GqaTextConfig
from moonlet.models.processor_files import ImageNormalization
from moonlet.models.siglip import SiglipConfig
from moonlet.weights.config_schema import JsonConfig, PositiveFloat, PositiveInt


class SmolVlmVisionConfig(SiglipConfig, kw_only=True):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class SmolVlmTextConfig(GqaTextConfig, kw_only=True):
    num_attention_heads: PositiveInt = 32
    num_hidden_layers: PositiveInt = 32
    max_position_embeddings: PositiveInt = 2048


class SmolVlmConfig(JsonConfig, kw_only=True):
    text_config: SmolVlmTextConfig
    vision_config: SmolVlmVisionConfig
    scale_factor: PositiveInt = 2  # a token is made from a square of patches with this side
    tie_word_embeddings: bool = False


class _LongestEdge(JsonConfig):
    longest_edge: PositiveInt


class SmolVlmImageProcessor(ImageNormalization, kw_only=True):
    size: _LongestEdge | None = None
    do_image_splitting: bool = True


class _VideoSampling(JsonConfig):
    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None


class SmolVlmVideoProcessor(JsonConfig, kw_only=True):
    fps: PositiveFloat = 1
    num_frames: PositiveInt = 64
    video_sampling: _VideoSampling = field(default_factory=_VideoSampling)  # the older spelling, which wins

    @property
    def frame_rate(self) -> float:
        return self.video_sampling.fps or self.fps

    @property
    def max_frames(self) -> int:
        return self.video_sampling.max_frames or self.num_frames
