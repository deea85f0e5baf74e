"""vLLM's `data:video/jpeg;base64,FRAME,FRAME,...`: frames that the client has taken from a video itself."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import scratch, take
from moonlet.inputs.media.fetch import decode_base64
from moonlet.inputs.media.image import decode_image
from moonlet.inputs.media.video import Clip, Sampling, T, Video

TIMING_KEYS = ("frames_indices", "total_num_frames", "duration", "do_sample_frames")  # of `media_io_kwargs.video`

_URL = re.compile(r"\s*data:video/jpeg;base64,(?=/9j/|[^,]*,)", re.IGNORECASE)  # a lone piece may be a mislabelled film
_MAGIC = b"video/jpeg "
_CRAWL = 1e-6  # frames a second: at this rate a model asks for every frame that it can afford


@dataclass(frozen=True)
class Frames:
    """Such a list once it is open. The Python API makes one from arrays."""

    count: int
    picture: Callable[[int], Image.Image]
    timing: Mapping[str, Any]  # `fps` and `TIMING_KEYS`
    sound: object = None  # the source of its sound track


def with_timing(source: object, options: Mapping[str, Any]) -> object:
    """A list's URL as the bytes of a file, which can be cached like any other. Other sources stay as they are."""
    if not isinstance(source, str) or not (head := _URL.match(source)):
        return source
    timing = json.dumps({key: options[key] for key in ("fps", *TIMING_KEYS) if options.get(key) is not None})
    take(len(source))
    return _MAGIC + f"{timing}\n{source[head.end() :]}".encode(errors="replace")


def is_frame_list(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def decode_frame_list(
    data: bytes, plan: Callable[[Clip], Sampling[T]], max_pixels: float = math.inf, max_frames: float = math.inf
) -> Video[T]:
    take(3 * len(data))
    header, _, body = data.partition(b"\n")
    if body.count(b",") >= max_frames:
        raise RequestError(f"the video has more than the limit of {max_frames:,} frames (--max-video-frames)")
    pieces = body.rstrip(b", \r\n").decode(errors="replace").split(",")
    try:
        timing = dict(json.loads(header[len(_MAGIC) :]))
    except (ValueError, TypeError):
        raise RequestError("the video cannot be decoded") from None
    return sample_frames(
        Frames(len(pieces), lambda n: decode_image(decode_base64(pieces[n]), max_pixels), timing), plan
    )


def sample_frames(given: Frames, plan: Callable[[Clip], Sampling[T]]) -> Video[T]:
    places, total, rate, sampled = _timing(given.timing, given.count)

    def frame(index: int, size: tuple[int, int] | None = None) -> Image.Image:
        with scratch():
            image = given.picture(index)
            return image.resize(size or image.size)

    size = frame(0).size
    take(4 * size[0] * size[1])  # the one that is being prepared
    sampling = plan(Clip(given.count, rate * given.count / total if sampled else _CRAWL, size))
    frames = [sampling.prepare(frame(index, size)) for index in sampling.indices]
    return Video(Clip(total, rate, size), [places[index] for index in sampling.indices], frames)


def _timing(given: Mapping[str, Any], count: int) -> tuple[list[int], int, float, bool]:
    """Of the video that the frames came from: their places in it, its frames and its rate; and whether to sample."""

    def need(holds: bool, key: str, what: str) -> None:
        if not holds:
            raise RequestError(f"must be {what}", f"media_io_kwargs.video.{key}")

    places = given.get("frames_indices", [*range(count)])
    whole = isinstance(places, list) and all(type(place) is int and 0 <= place < 1e8 for place in places)
    need(whole and len(places) == count, "frames_indices", f"a list of {count} frame numbers, one for each frame sent")
    total = given.get("total_num_frames", max(count, max(places) + 1))
    need(type(total) is int and count <= total <= 1e8, "total_num_frames", "at least the number of frames sent")
    for key in "fps", "duration":
        need(type(value := given.get(key, 1)) in (int, float) and 1e-3 <= value <= 1e6, key, "from 0.001 to 1,000,000")
    return places, total, given.get("fps", total / given.get("duration", total)), bool(given.get("do_sample_frames"))
