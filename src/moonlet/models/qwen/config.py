"""One spelling for the settings of Qwen's models and processors."""

from moonlet.models.processor_files import processor_config
from moonlet.models.qwen.pixels import MAX_PIXELS
from moonlet.weights.checkpoint import Checkpoint, Config


def thinker_config(checkpoint: Checkpoint) -> Config:
    """Fine-tuning tools save Omni's thinker alone."""
    return dict(checkpoint.config.get("thinker_config") or checkpoint.config)


def image_config(checkpoint: Checkpoint) -> Config:
    return _with_bounds(processor_config(checkpoint), 3136, MAX_PIXELS)


def video_config(checkpoint: Checkpoint) -> Config:
    """Qwen3-VL's, whose bounds are on the pixels of all frames together."""
    video = _with_bounds(processor_config(checkpoint, "video_processor"), 4096, 25_165_824)
    return {"fps": 2.0, "min_frames": 4, "max_frames": 768} | video


def _with_bounds(config: Config, least: int, most: int) -> Config:
    """`transformers` saves the bounds on an area as the edges of `size`, but prefers the older names."""
    size = config.get("size", {})
    least = size.get("shortest_edge") or size.get("min_pixels") or least
    most = size.get("longest_edge") or size.get("max_pixels") or most
    return {"min_pixels": least, "max_pixels": most} | config
