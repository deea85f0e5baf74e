"""The configs of Qwen3-Next and of Qwen3.5, whose architecture Qwen3.6 and Qwen3.8 share."""

from typing import ClassVar, Literal

from moonlet.common.errors import LoadError
from moonlet.layers.delta_net import DeltaNetConfig
from moonlet.models.decoders.gqa import GqaTextConfig
from moonlet.models.qwen.config import QwenVisionConfig
from moonlet.weights.config_schema import JsonConfig, PositiveFloat, PositiveInt


class HybridTextConfig(GqaTextConfig, kw_only=True):
    output_gate: ClassVar[bool] = True
    norm_offset: ClassVar[float] = 1.0  # Only the norm inside Gated DeltaNet stores its gain as it is.

    partial_rotary_factor: PositiveFloat = 0.25
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of the linear attention. They are two names for one function.

    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4  # It counts only if there are no `layer_types`.
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt = 4

    @property
    def recurrent_layers(self) -> set[int]:
        layers = range(self.num_hidden_layers)
        if self.layer_types is None:
            return {layer for layer in layers if (layer + 1) % self.full_attention_interval}
        if len(self.layer_types) != len(layers):
            raise LoadError(f"config.json has {len(self.layer_types)} layer_types for its {len(layers)} layers.")
        return {layer for layer in layers if self.layer_types[layer] == "linear_attention"}

    @property
    def delta_net(self) -> DeltaNetConfig:
        return DeltaNetConfig(
            hidden=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_width=self.linear_key_head_dim,
            value_width=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )


class HybridVlConfig(JsonConfig, kw_only=True):
    text_config: HybridTextConfig
    vision_config: QwenVisionConfig
    tie_word_embeddings: bool = False
