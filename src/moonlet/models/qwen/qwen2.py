"""Qwen2 and Qwen2.5 are Llama's decoder with biases on the queries, keys and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import field

from moonlet.inputs.chat.markers import CALLS, Markers
from moonlet.models.decoders.gqa import SlidingTextConfig, gqa_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.qwen.prompter import QwenPrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import NonNegativeInt
from moonlet.weights.loader import Loader


class Qwen2Config(SlidingTextConfig, kw_only=True):
    output_bias: ClassVar[bool | None] = False
    interleaved_mrope: ClassVar[bool] = False

    attention_bias: bool = field(default=True, name="qkv_bias")
    norm_topk_prob: bool = False
    max_window_layers: NonNegativeInt = 28

    def slides(self, layer: int) -> bool:
        if self.expert_count:  # transformers has another rule for Qwen2-MoE
            return layer % 2 == 0 and layer < self.max_window_layers
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(Qwen2Config), load))


class Qwen2Prompter(QwenPrompter):
    markers = Markers(calls=CALLS["hermes"])

    def makers_sampling(self, thinking: bool) -> Mapping[str, Any]:
        """The advice of Qwen3's model cards is not for these models."""
        return {}
