"""Every other layer has a sliding window, each head has a sink, and the experts have biases and bounds."""

from typing import ClassVar

import torch

from moonlet.kernels.interface import ClampedSwiglu, Routing
from moonlet.layers.mlp import GatedParts
from moonlet.layers.moe import MoE
from moonlet.layers.rotary import RopeConfig
from moonlet.models.decoders.config import merged_rope, required
from moonlet.models.decoders.gqa import SlidingTextConfig, gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import NonNegativeFloat, NonNegativeInt, PositiveFloat
from moonlet.weights.loader import Loader, Part

_DEFAULT_SCALING = RopeConfig(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(SlidingTextConfig, kw_only=True):
    attention_sinks: ClassVar[bool] = True

    attention_bias: bool = True
    rms_norm_eps: NonNegativeFloat = 1e-5
    rope_theta: PositiveFloat | None = 150000.0
    sliding_window: NonNegativeInt | None = 128
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def rope(self) -> RopeConfig:
        has_section = self.rope_parameters != RopeConfig() or self.rope_scaling != RopeConfig()
        return super().rope if has_section else merged_rope(_DEFAULT_SCALING, super().rope)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(GptOssConfig), load, _moe))


def _moe(block: Loader, config: GptOssConfig) -> MoE:
    load = block.at("mlp")
    hidden = config.hidden_size
    width = config.dense_width
    count = required(config.expert_count, "num_local_experts")

    def expert(index: int, share: slice) -> GatedParts:
        return (
            Part("experts.gate_proj", (count, width, hidden), outputs=share, index=index),
            Part("experts.up_proj", (count, width, hidden), outputs=share, index=index),
            Part("experts.down_proj", (count, hidden, width), inputs=share, index=index),
        )

    gate_up_bias = torch.cat([load.tensor(f"experts.{name}_proj.bias", count, width) for name in ("gate", "up")], dim=1)
    down_bias = load.tensor("experts.down_proj.bias", count, hidden)
    swiglu = ClampedSwiglu(gate_up_bias, down_bias, config.swiglu_alpha, config.swiglu_limit)
    router = Part("router", (count, hidden))
    return MoE(load, router, width, expert, Routing(config.top_k), router_bias=True, swiglu=swiglu)
