"""The decoder of Llama and its relatives: grouped-query attention, with dense MLPs or experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Routing
from moonlet.layers.attention import GQA
from moonlet.layers.decoder import MLP, Attention, Decoder
from moonlet.layers.mlp import GatedMLP
from moonlet.layers.moe import MoE, named_experts
from moonlet.layers.rotary import Rotary
from moonlet.models.decoders.config import TextConfig, decoder_config, required, supports_only
from moonlet.weights.config_schema import NonNegativeInt, PositiveFloat, PositiveInt
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role

# A shared expert that is weighted by a sigmoid of its own is a mixture of one expert.
_SHARED_EXPERT_ROUTING = Routing(top_k=1, sigmoid=True, normalize=False)


class GqaTextConfig(TextConfig, kw_only=True):
    # A family's config sets these where its layers differ from Llama's.
    output_bias: ClassVar[bool | None] = None  # whether `o_proj` has a bias, if not as `attention_bias` says
    attention_sinks: ClassVar[bool] = False
    output_gate: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0.0
    interleaved_mrope: ClassVar[bool] = True

    use_sliding_window: bool = False
    attention_multiplier: PositiveFloat | None = None  # replaces 1 / sqrt(head_dim)
    residual_multiplier: PositiveFloat = 1.0

    num_experts: NonNegativeInt = 0
    num_local_experts: NonNegativeInt = 0  # another spelling of num_experts
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] = []

    @property
    def expert_count(self) -> int:
        return self.num_experts or self.num_local_experts

    @property
    def top_k(self) -> int:
        return required(self.num_experts_per_tok, "num_experts_per_tok")

    @property
    def expert_width(self) -> int:
        return required(self.moe_intermediate_size, "moe_intermediate_size")

    @property
    def attention_scale(self) -> float | None:
        return self.attention_multiplier

    def window(self, layer: int) -> int | None:
        """How many keys a token sees in this layer, or None if it sees all."""
        supports_only(self, use_sliding_window=False)
        return None


class SlidingTextConfig(GqaTextConfig, kw_only=True):
    """The config of a family whose layers may have a sliding window."""

    sliding_window: NonNegativeInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []

    def slides(self, layer: int) -> bool:
        """Whether the layer has the window, in a config that does not list `layer_types`."""
        return True

    def window(self, layer: int) -> int | None:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise LoadError(f"config.json has {len(self.layer_types)} layer_types for {self.num_hidden_layers} layers.")
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides(layer)
        return self.sliding_window if slides and self.sliding_window else None


ConfigT = TypeVar("ConfigT", bound=GqaTextConfig)


def dense_or_moe(block: Loader, config: GqaTextConfig) -> MLP:
    """Builds a layer's MLP from tensors that have the names that Llama and Qwen use."""
    load = block.at("mlp")
    hidden = config.hidden_size
    if not config.expert_count:
        return GatedMLP(load, hidden, config.dense_width)

    supports_only(config, decoder_sparse_step=1, mlp_only_layers=[])
    width = config.expert_width
    router = Part("gate", (config.expert_count, hidden))
    routing = Routing(config.top_k, normalize=config.norm_topk_prob)
    routed = MoE(load, router, width, named_experts(hidden, width), routing)

    shared_width = config.shared_expert_intermediate_size
    if not shared_width:
        return routed
    shared_gate = Part("shared_expert_gate", (1, hidden))
    shared_expert = named_experts(hidden, shared_width, "shared_expert.")
    return routed.beside(MoE(load, shared_gate, shared_width, shared_expert, _SHARED_EXPERT_ROUTING))


def gqa_attention(block: Loader, config: GqaTextConfig, layer: int, qk_norm: bool = False) -> GQA:
    return GQA(
        block.at("self_attn").with_role(Role.ATTENTION if config.expert_count else Role.LINEAR),
        config.hidden_size,
        config.heads,
        bias=config.attention_bias,
        output_bias=config.output_bias,
        scale=config.attention_scale,
        residual_scale=config.residual_multiplier,
        head_norm_eps=config.rms_norm_eps if qk_norm else None,
        norm_offset=config.norm_offset,
        window=config.window(layer),
        sinks=config.attention_sinks,
        output_gate=config.output_gate,
    )


def gqa_rotary(config: GqaTextConfig, load: Loader) -> Rotary:
    rotary = Rotary.from_config(config.rope, config.heads.width, config.interleaved_mrope)
    if not load.has("rope_freqs"):
        return rotary
    # A GGUF file has Llama 3's scaling only as its result, which is a divisor for each frequency.
    divisors = load.tensor("rope_freqs.weight", len(rotary.frequencies))
    return replace(rotary, frequencies=rotary.frequencies / divisors.cpu())


def gqa_decoder(
    config: ConfigT,
    load: Loader,
    mlp: Callable[[Loader, ConfigT], MLP] = dense_or_moe,
    qk_norm: bool = False,
    **overrides: Any,
) -> Decoder:
    """`overrides` are fields of `DecoderConfig`."""

    def layer(block: Loader, index: int) -> tuple[Attention, MLP]:
        return gqa_attention(block, config, index, qk_norm), mlp(block, config)

    sizes = decoder_config(config, gqa_rotary(config, load), norm_offset=config.norm_offset, **overrides)
    return Decoder(load, sizes, layer)
