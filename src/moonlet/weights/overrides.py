"""Applies --hf-overrides to the contents of config.json."""

from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
# These keys of the two sections describe the model's positions, and not a scaling of them.
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section")


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """An object is merged into the one that it meets, and any other value takes its key's place.

    Model cards give a multimodal model's text keys at the top or under `text_config`, whichever the checkpoint has.
    """
    overrides = dict(overrides)
    if isinstance(config.get("thinker_config"), dict) and "thinker_config" not in overrides:
        text_keys = _take_text_keys(overrides, config["thinker_config"].get("text_config") or {})
        overrides["thinker_config"] = {"text_config": text_keys | (overrides.pop("text_config", None) or {})}
    elif isinstance(config.get("text_config"), dict) and isinstance(overrides.get("text_config", {}), dict):
        text_keys = _take_text_keys(overrides, config["text_config"])
        overrides["text_config"] = text_keys | overrides.get("text_config", {})
    elif isinstance(overrides.get("text_config"), dict):
        overrides |= overrides.pop("text_config")

    if "rope_theta" in overrides and "rope_theta" in (config.get("rope_parameters") or ()):
        config = config | {"rope_parameters": config["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}}
    result = _without_scaling(config) if overrides.keys() & _ROPE_SECTIONS else dict(config)
    for key, value in overrides.items():
        old = result.get(key)
        if key in _ROPE_SECTIONS and value is None:
            continue
        if isinstance(value, Mapping) and isinstance(old, dict):
            value = with_overrides(old, value)
        result[key] = value
    return result


def _take_text_keys(overrides: Config, text_config: Config) -> Config:
    """The keys stay at the top as well, where a checkpoint may repeat them."""
    always = (*_ROPE_SECTIONS, "rope_theta", "max_position_embeddings", "sliding_window")
    return {key: value for key, value in overrides.items() if key in always or key in text_config}


def _without_scaling(config: Config) -> Config:
    """A new scaling replaces the old one whole, under whichever of its two names that was saved."""
    result = dict(config)
    for name in _ROPE_SECTIONS:
        section = config.get(name)
        if isinstance(section, dict):
            # Gemma 3 has a section within for each type of layer.
            result[name] = {
                key: value for key, value in section.items() if key in _NOT_SCALING or isinstance(value, dict)
            }
    return result
