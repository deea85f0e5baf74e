"""Turns media that a script holds as arrays or tensors into sources for the engine. Other sources stay as they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.inputs.media.frame_list import TIMING_KEYS, Frames
from moonlet.inputs.media.sound_files import float_wav_file

# These are assumed for arrays that come without a rate, because Qwen's tools hand over sound and frames so.
_SAMPLE_RATE = 16000
_FPS = 2

_FILES = str | bytes | Path


def image_source(image: object) -> object:
    """An array is [height, width], [height, width, channels] or [channels, height, width], from 0 to 255."""
    if not is_array(image):
        return image
    pixels = _numbers(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or pixels.ndim not in (2, 3) or pixels.shape[2:] not in [(), (1,), (3,), (4,)]:
        raise RequestError(f"an array of shape {pixels.shape} is not a picture")
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def audio_source(audio: Any) -> object:
    """Turns samples, or (samples, rate), into a WAV file. Channels lie along the shorter axis."""
    if isinstance(audio, _FILES):
        return audio
    given, rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, None)
    samples = _numbers(given)
    rate = _SAMPLE_RATE if rate is None else round(rate)
    if samples.ndim not in (1, 2) or not samples.size or not 0 < rate < 2**20:
        raise RequestError(f"an array of shape {samples.shape} at {rate} Hz is not a sound")
    if samples.dtype.kind in "iu":
        full_scale = 2.0 ** (8 * samples.itemsize - 1)
        silence = full_scale if samples.dtype.kind == "u" else 0.0
        samples = (samples - silence) / full_scale
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return float_wav_file(samples, rate)


def video_source(video: Any, fps: object = None, sound: object = None) -> object:
    """Takes frames, or (frames, metadata). All are used, unless the metadata or a short context calls for sampling."""
    if isinstance(video, _FILES):
        return video
    frames, about = video if isinstance(video, tuple) and video and isinstance(video[-1], Mapping) else (video, {})
    if not (getattr(frames, "ndim", 0) == 4 or isinstance(frames, list | tuple)) or not len(frames):
        raise RequestError("a video must be a file, a list of pictures, or an array of them with four axes")
    timing = {key: np.asarray(about[key]).tolist() for key in ("fps", *TIMING_KEYS) if about.get(key) is not None}
    if "total_num_frames" in timing:
        timing["total_num_frames"] = round(timing["total_num_frames"])
    if "duration" not in timing:
        timing.setdefault("fps", fps or _FPS)

    return Frames(len(frames), lambda index: image_source(frames[index]), timing, sound)


def is_array(value: object) -> bool:
    return hasattr(value, "ndim")


def _numbers(given: Any) -> np.ndarray[Any, Any]:
    try:
        if hasattr(given, "detach"):  # a tensor, maybe on a GPU and of a type that NumPy lacks
            given = given.detach().cpu()
            given = given.float() if given.is_floating_point() else given
        array = np.asarray(given)
    except ValueError as error:
        raise RequestError(f"cannot be read as an array: {error}") from None
    if array.dtype.kind not in "iuf":
        raise RequestError(f"must be a file or an array of numbers, not {type(given).__name__}")
    return array
