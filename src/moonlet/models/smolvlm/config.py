"""SmolVLM's sizes. Its config.json leaves out whatever equals the defaults of `transformers`."""

from moonlet.models.processor_files import processor_config
from moonlet.weights.checkpoint import Checkpoint, Config

_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}
_TEXT_DEFAULTS = {"num_attention_heads": 32, "num_hidden_layers": 32, "max_position_embeddings": 2048}


def vision_config(checkpoint: Checkpoint) -> Config:
    """`scale_factor` squared is how many patches make a token."""
    config = checkpoint.config
    return {**_VISION_DEFAULTS, **config["vision_config"], "scale_factor": config.get("scale_factor", 2)}


def text_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config
    return {**_TEXT_DEFAULTS, **config["text_config"], "tie_word_embeddings": config.get("tie_word_embeddings", False)}


def image_config(checkpoint: Checkpoint) -> Config:
    return processor_config(checkpoint)
