"""The keys of config.json that all decoders share."""

from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from msgspec import field

from moonlet.common.errors import LoadError
from moonlet.layers.attention import HeadCounts
from moonlet.layers.decoder import DecoderConfig, MtpNames
from moonlet.layers.rotary import RopeConfig, Rotary
from moonlet.weights.config_schema import JsonConfig, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from moonlet.weights.loader import Loader

T = TypeVar("T")


class TransformerConfig(JsonConfig, kw_only=True):
    """The sizes of a stack of attention and MLP layers with rotary positions."""

    supported_act: ClassVar[str] = "silu"

    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: NonNegativeInt | None = None  # a model whose every layer has experts may leave it out
    rms_norm_eps: NonNegativeFloat = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None
    rope_scaling: RopeConfig = field(default_factory=RopeConfig)
    rope_parameters: RopeConfig = field(default_factory=RopeConfig)

    @property
    def heads(self) -> HeadCounts:
        queries = self.num_attention_heads
        return HeadCounts(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)

    @property
    def dense_width(self) -> int:
        return required(self.intermediate_size, "intermediate_size")

    @property
    def rope(self) -> RopeConfig:
        """As in transformers, the older `rope_scaling` wins. Model cards tell people to add it to a config."""
        top_level = RopeConfig(rope_theta=self.rope_theta, partial_rotary_factor=self.partial_rotary_factor)
        return merged_rope(top_level, self.rope_parameters, self.rope_scaling)


class TextConfig(TransformerConfig, kw_only=True):
    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = False
    is_causal: bool = True  # Some embedding models let each token of a decoder see the whole text.

    @property
    def context_length(self) -> int:
        """Model cards lengthen the context by adding a scaling, and leave `max_position_embeddings` as it was."""
        if self.rope.kind == "linear":
            return int(self.max_position_embeddings * self.rope.required("factor"))
        if self.rope.kind != "yarn":
            return self.max_position_embeddings
        factor, original_length = self.rope.yarn_stretch()
        return max(self.max_position_embeddings, int(factor * original_length))


def merged_rope(*sections: RopeConfig) -> RopeConfig:
    """A later section wins wherever it sets a key."""
    merged: dict[str, Any] = {}
    for section in sections:
        keys = {key: getattr(section, key) for key in RopeConfig.__struct_fields__}
        keys["rope_type"] = section.rope_type or section.type
        merged |= {key: value for key, value in keys.items() if value is not None}
    return RopeConfig(**merged)


def decoder_config(config: TextConfig, rotary: Rotary, **overrides: Any) -> DecoderConfig:
    """`overrides` are fields of `DecoderConfig`."""
    supports_only(config, hidden_act=config.supported_act, mlp_bias=False, is_causal=True)
    fields: dict[str, Any] = {
        "vocabulary": config.vocab_size,
        "hidden": config.hidden_size,
        "layers": config.num_hidden_layers,
        "eps": config.rms_norm_eps,
        "context_length": config.context_length,
        "rotary": rotary,
        "tied": config.tie_word_embeddings,
    }
    return DecoderConfig(**fields | overrides)


def with_nextn_layers(config: DecoderConfig, load: Loader, count: int) -> DecoderConfig:
    """Declares the layers for multi-token prediction that follow the decoder's. Drafts may use the first."""
    names = [f"{config.body}.layers.{config.layers + index}" for index in range(count)]
    load.ignore(*(f"{name}." for name in names))
    return replace(config, mtp=MtpNames.as_layer(names[0])) if names else config


def supports_only(config: JsonConfig, **supported: object) -> None:
    """Refuses a config in which one of these keys has another value, since that calls for arithmetic that we lack."""
    for key, value in supported.items():
        given = getattr(config, key)
        if given != value:
            raise LoadError(f"config.json sets {key} to {given!r}, and moonlet supports only {value!r} here.")


def required(value: T | None, key: str) -> T:
    """Returns the value of a key that only some models need, or that has several spellings."""
    if not value:
        raise LoadError(f"config.json lacks {key}.")
    return value
