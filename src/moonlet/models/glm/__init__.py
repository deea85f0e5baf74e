"""GLM-4.5 to 4.7 join grouped-query attention with DeepSeek's experts. GLM-4.7-Flash has DeepSeek's attention too."""

from typing import ClassVar, Literal

from msgspec import field

from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.models.decoders.config import decoder_config, with_nextn_layers
from moonlet.models.decoders.gqa import GqaTextConfig, gqa_attention, gqa_rotary
from moonlet.models.decoders.grouped_moe import GroupedMoeConfig, dense_or_grouped_moe
from moonlet.models.decoders.mla import MlaTextConfig, mla_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import NonNegativeInt, PositiveFloat
from moonlet.weights.loader import Loader


class GlmAttentionConfig(GqaTextConfig, kw_only=True):
    output_bias: ClassVar[bool | None] = False

    partial_rotary_factor: PositiveFloat | None = 0.5
    use_qk_norm: bool = False
    num_experts: NonNegativeInt = field(default=0, name="n_routed_experts")


class GlmFlashConfig(MlaTextConfig, kw_only=True):
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] = []

    def has_experts(self, layer: int) -> bool:
        if layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "sparse"
        return super().has_experts(layer)


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    config = checkpoint.parse(GlmAttentionConfig)
    moe = checkpoint.parse(GroupedMoeConfig)

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        return gqa_attention(block, config, index, config.use_qk_norm), dense_or_grouped_moe(block, moe, index)

    sizes = decoder_config(config, gqa_rotary(config, load))
    return Network(Decoder(load, with_nextn_layers(sizes, load, moe.num_nextn_predict_layers), layer))


def flash_network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(mla_decoder(checkpoint.parse(GlmFlashConfig), load))


class GlmPrompter(TemplatePrompter):
    end_tokens = ("<|endoftext|>", "<|user|>", "<|observation|>")
    typeable = ("/nothink",)  # A user turns thinking off with this word.
    splits_reasoning = True


FAMILY = Family(network, GlmPrompter)
FLASH = Family(flash_network, GlmPrompter)
