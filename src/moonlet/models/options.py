"""Reads the values of `mm_processor_kwargs`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moonlet.common.errors import RequestError

Options = Mapping[str, Any]

VIDEO_OPTIONS = ("fps", "num_frames", "max_frames")
_LARGEST = 10**9


def number(options: Options, key: str, default: float) -> float:
    value = options.get(key)
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _LARGEST:
        raise RequestError(f"must be a number above 0 and at most {_LARGEST:,}", f"mm_processor_kwargs.{key}")
    return value


def count(options: Options, key: str, default: int) -> int:
    return max(1, int(number(options, key, default)))


def switch(options: Options, key: str, default: bool = False) -> bool:
    value = options.get(key)
    if not isinstance(value, bool | None):
        raise RequestError("must be true or false", f"mm_processor_kwargs.{key}")
    return default if value is None else value


@dataclass(frozen=True)
class VideoOptions:
    """How densely a video is to be sampled, if the token budget allows it."""

    fps: float
    max_frames: int

    @classmethod
    def of(cls, options: Options, model_fps: float, model_max_frames: int = _LARGEST) -> "VideoOptions":
        """As in transformers, `num_frames` without `fps` asks for that many frames, however short the video is."""
        default_fps = model_fps if options.get("num_frames") is None else _LARGEST
        max_frames = min(count(options, "num_frames", _LARGEST), count(options, "max_frames", _LARGEST))
        return cls(number(options, "fps", default_fps), min(max_frames, model_max_frames))
