"""Which frames of a video Qwen2.5-VL and Qwen3-Omni take, and at which size."""

from dataclasses import replace

from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.models.options import Options, VideoOptions
from moonlet.models.qwen.pixels import QwenSizing

_FPS = 2.0
_MIN_FRAMES = 4
_MAX_FRAMES = 768


def plan_frame_pairs(clip: Clip, options: Options, sizing: QwenSizing, frames_per_item: int, budget: int) -> Sampling:
    """Past the `budget` of tokens, frames first get smaller and then fewer."""
    asked = VideoOptions.of(options, _FPS, _MAX_FRAMES)
    wanted = min(max(clip.seconds * asked.fps, _MIN_FRAMES), asked.max_frames, clip.frames)
    items = max(1, int(wanted // frames_per_item))

    pixels_per_item = max(budget * sizing.unit**2 / items, 1.05 * sizing.min_pixels)
    sizing = replace(sizing, max_pixels=min(sizing.max_pixels, pixels_per_item))
    taken = frames_per_item * max(1, min(items, budget // sizing.tokens(clip.size)))
    return Sampling([index * clip.frames // taken for index in range(taken)], sizing.resizes(clip.size))
