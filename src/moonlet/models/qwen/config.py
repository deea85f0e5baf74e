"""The configs of Qwen3, Qwen3-VL and Qwen3-Omni's thinker, and of their processors."""

import math
from typing import ClassVar

from msgspec import field

from moonlet.models.decoders.config import required
from moonlet.models.decoders.gqa import GqaTextConfig
from moonlet.models.processor_files import ImageNormalization
from moonlet.models.qwen.pixels import MAX_PIXELS
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import JsonConfig, NonNegativeInt, PositiveFloat, PositiveInt


class Qwen3Config(GqaTextConfig, kw_only=True):
    norm_topk_prob: bool = False  # the text models differ from the multimodal ones in this default


class QwenVisionConfig(JsonConfig, kw_only=True):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    out_hidden_size: PositiveInt
    depth: PositiveInt
    num_heads: PositiveInt
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt
    spatial_merge_size: PositiveInt
    deepstack_visual_indexes: list[NonNegativeInt] = []
    image_size: PositiveInt | None = None
    num_position_embeddings: PositiveInt | None = None

    @property
    def position_grid_side(self) -> int:
        """Qwen3-Omni gives the side of the learned position table in pixels, and Qwen3-VL gives its area."""
        if self.image_size:
            return self.image_size // self.patch_size
        return math.isqrt(required(self.num_position_embeddings, "vision_config.num_position_embeddings"))


class QwenVlConfig(JsonConfig, kw_only=True):
    text_config: GqaTextConfig
    vision_config: QwenVisionConfig
    tie_word_embeddings: bool = False


class QwenAudioConfig(JsonConfig, kw_only=True):
    d_model: PositiveInt
    encoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    downsample_hidden_size: PositiveInt
    num_mel_bins: PositiveInt
    output_dim: PositiveInt
    n_window: PositiveInt
    n_window_infer: PositiveInt


class ThinkerConfig(JsonConfig, kw_only=True):
    text_config: GqaTextConfig
    vision_config: QwenVisionConfig
    audio_config: QwenAudioConfig
    position_id_per_seconds: PositiveFloat


class _OmniConfig(JsonConfig):
    thinker_config: ThinkerConfig


def thinker_config(checkpoint: Checkpoint) -> ThinkerConfig:
    """Fine-tuning tools may save Omni's thinker alone, and its config is then the whole file."""
    if checkpoint.config.get("thinker_config"):
        return checkpoint.parse(_OmniConfig).thinker_config
    return checkpoint.parse(ThinkerConfig)


class _PixelBounds(JsonConfig):
    """transformers saves bounds on the area under the names of edges."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class QwenImageProcessor(ImageNormalization, kw_only=True):
    default_bounds: ClassVar[tuple[int, int]] = (3136, MAX_PIXELS)

    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    size: _PixelBounds = field(default_factory=_PixelBounds)

    @property
    def min_area(self) -> int:
        return self.min_pixels or self.size.shortest_edge or self.size.min_pixels or self.default_bounds[0]

    @property
    def max_area(self) -> int:
        return self.max_pixels or self.size.longest_edge or self.size.max_pixels or self.default_bounds[1]


class QwenVideoProcessor(QwenImageProcessor, kw_only=True):
    """Qwen3-VL's. Its bounds are on the pixels of all frames together."""

    default_bounds: ClassVar[tuple[int, int]] = (4096, 25_165_824)

    fps: PositiveFloat = 2.0
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768


class QwenFeatureExtractor(JsonConfig, kw_only=True):
    sampling_rate: PositiveInt = 16000
    n_fft: PositiveInt = 400
    hop_length: PositiveInt = 160
