"""Videos that come as frames: arrays in the Python API, and vLLM's `data:video/jpeg;base64,FRAME,FRAME,...`."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from moonlet.common.errors import RequestError

TIMING_KEYS = ("frames_indices", "total_num_frames", "duration", "do_sample_frames")  # of `media_io_kwargs.video`

# A lone piece that is no JPEG may be a mislabelled film.
_URL_HEAD = re.compile(r"\s*data:video/jpeg;base64,(?=/9j/|[^,]*,)", re.IGNORECASE)
_FRAME = re.compile(r"[^,\s][^,]*")
_HASHED_AT_ONCE = 2**20
_MAX_TOTAL_FRAMES = 10**8


@dataclass(frozen=True)
class Frames:
    """The source of a video whose frames the client has already taken from it."""

    count: int
    picture: Callable[[int], object]  # returns the source of a frame's image
    timing: Mapping[str, Any]  # `fps` and `TIMING_KEYS`
    sound: object = None  # the source of the sound track
    digest: bytes | None = None  # of the frames, if they can be cached


@dataclass(frozen=True)
class FrameTiming:
    """Describes the video that the frames were taken from."""

    indices: list[int]  # of the frames in that video
    total_frames: int
    rate: float
    wants_sampling: bool  # the model may leave frames out to reach its own rate

    @classmethod
    def of(cls, frames: Frames) -> "FrameTiming":
        given = frames.timing
        indices = given.get("frames_indices", list(range(frames.count)))
        if not (isinstance(indices, list) and len(indices) == frames.count and all(map(_is_frame_number, indices))):
            raise _must_be(f"a list of {frames.count} frame numbers, one for each frame sent", "frames_indices")
        total_frames = given.get("total_num_frames", max(frames.count, max(indices) + 1))
        if type(total_frames) is not int or not frames.count <= total_frames <= _MAX_TOTAL_FRAMES:
            raise _must_be("at least the number of frames sent", "total_num_frames")
        for key in "fps", "duration":
            value = given.get(key, 1)
            if type(value) not in (int, float) or not 1e-3 <= value <= 1e6:
                raise _must_be("from 0.001 to 1,000,000", key)
        wants_sampling = given.get("do_sample_frames", False)
        if not isinstance(wants_sampling, bool):
            raise _must_be("true or false", "do_sample_frames")
        rate = given.get("fps", total_frames / given.get("duration", total_frames))
        return cls(indices, total_frames, rate, wants_sampling)


def timing_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("fps", *TIMING_KEYS) if options.get(key) is not None}


def parse_frame_list(source: object, max_frames: int) -> Frames | None:
    """Returns None if the source is no such URL. The frames stay in the URL until they are needed."""
    if not isinstance(source, str):
        return None
    head = _URL_HEAD.match(source)
    if not head:
        return None
    pieces = []
    for match in _FRAME.finditer(source, head.end()):
        pieces.append(slice(*match.span()))
        if len(pieces) > max_frames:
            raise RequestError(f"the video has more than the limit of {max_frames:,} frames (--max-video-frames)")
    if not pieces:
        raise RequestError("the list of frames is empty")
    digest = hashlib.sha256()
    for start in range(0, len(source), _HASHED_AT_ONCE):
        digest.update(source[start : start + _HASHED_AT_ONCE].encode(errors="replace"))
    return Frames(len(pieces), lambda index: "data:;base64," + source[pieces[index]], {}, digest=digest.digest())


def _is_frame_number(value: object) -> bool:
    return type(value) is int and 0 <= value < _MAX_TOTAL_FRAMES


def _must_be(what: str, key: str) -> RequestError:
    return RequestError(f"must be {what}", f"media_io_kwargs.video.{key}")
