"""The keys of config.json that all decoders share."""

from typing import Any

from moonlet.common.errors import LoadError
from moonlet.layers.attention import HeadCounts
from moonlet.layers.decoder import DecoderConfig
from moonlet.layers.rotary import Rotary, rope_parameters
from moonlet.weights.checkpoint import Config


def require(config: Config, **supported: object) -> None:
    """Refuse a config whose value for any of these keys calls for arithmetic that we lack."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise LoadError(f"config.json sets {key} to {config[key]!r}, and moonlet supports only {value!r} here.")


def heads_of(config: Config) -> HeadCounts:
    queries = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // queries
    return HeadCounts(queries, config.get("num_key_value_heads") or queries, width)


def decoder_config(config: Config, **overrides: Any) -> DecoderConfig:
    require(config, hidden_act="silu", mlp_bias=False)
    if "rotary" not in overrides:
        overrides["rotary"] = Rotary.from_config(config, heads_of(config).width)
    usual = {
        "vocabulary": config["vocab_size"],
        "hidden": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "eps": config.get("rms_norm_eps", 1e-6),
        "context_length": _context_length(config),
        "tied": config.get("tie_word_embeddings", False),
    }
    return DecoderConfig(**usual | overrides)


def _context_length(config: Config) -> int:
    """Qwen's cards lengthen the context by adding YaRN to the config, and leave the stated length as it was."""
    rope = rope_parameters(config)
    stretched = rope["factor"] * rope["original_max_position_embeddings"] if rope["rope_type"] == "yarn" else 0
    return int(max(config["max_position_embeddings"], stretched))
