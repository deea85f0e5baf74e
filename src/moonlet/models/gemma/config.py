"""Gemma 3's configs. Its config.json leaves out whatever equals the defaults of transformers."""

from typing import ClassVar

from msgspec import field
from msgspec.structs import replace

from moonlet.layers.rotary import RopeConfig
from moonlet.models.decoders.config import merged_rope
from moonlet.models.decoders.gqa import SlidingTextConfig
from moonlet.models.siglip import SiglipConfig
from moonlet.weights.config_schema import JsonConfig, PositiveFloat, PositiveInt


class RopeByLayerType(RopeConfig):
    full_attention: RopeConfig = field(default_factory=RopeConfig)
    sliding_attention: RopeConfig = field(default_factory=RopeConfig)


class GemmaTextConfig(SlidingTextConfig, kw_only=True):
    supported_act: ClassVar[str] = "gelu_pytorch_tanh"
    norm_offset: ClassVar[float] = 1.0

    vocab_size: PositiveInt = 262_208
    max_position_embeddings: PositiveInt = 131_072
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: str = field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6  # one layer in so many sees the whole context
    rope_theta: PositiveFloat | None = 1e6
    rope_local_base_freq: PositiveFloat = 1e4
    rope_parameters: RopeByLayerType = field(default_factory=RopeByLayerType)
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: bool = False

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @property
    def attention_scale(self) -> float:
        return self.query_pre_attn_scalar**-0.5

    @property
    def rope(self) -> RopeConfig:
        """transformers 5.2 may save a type of "default" beside the sections, which must not undo their scaling."""
        outer = self.rope_parameters
        if outer.kind == "default":
            outer = replace(outer, rope_type=None, type=None)
        return merged_rope(RopeConfig(rope_theta=self.rope_theta), outer.full_attention, outer, self.rope_scaling)

    @property
    def window_rope(self) -> RopeConfig:
        return merged_rope(RopeConfig(rope_theta=self.rope_local_base_freq), self.rope_parameters.sliding_attention)

    @property
    def context_length(self) -> int:
        """`max_position_embeddings` already counts the linear scaling of the published models."""
        return self.max_position_embeddings if self.rope.kind == "linear" else super().context_length


class GemmaConfig(JsonConfig, kw_only=True):
    text_config: GemmaTextConfig
    vision_config: SiglipConfig
    mm_tokens_per_image: PositiveInt = 256
