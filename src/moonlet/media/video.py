"""Samples frames from a video. Only the sampled frames are kept, already resized."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar

from PIL import Image

from moonlet.errors import RequestError
from moonlet.media.image import check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoStream

T = TypeVar("T")


@dataclass(frozen=True)
class Clip:
    frames: int
    rate: float  # frames per second, on average
    size: tuple[int, int]  # width and height as shown

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


@dataclass(frozen=True)
class Sampling(Generic[T]):
    indices: Sequence[int]  # ascending
    prepare: Callable[[Image.Image], T]


@dataclass(frozen=True)
class Video(Generic[T]):
    clip: Clip
    indices: Sequence[int]
    frames: list[T]


def decode_video(
    data: bytes, plan: Callable[[Clip], Sampling[T]], max_pixels: float = math.inf, max_frames: float = math.inf
) -> Video[T]:
    """Headers often lack the number of frames or overstate it, so packets are counted. If even fewer
    frames decode, the video is sampled again from those that exist.
    """
    clip = _survey(data, max_pixels, max_frames)
    while True:
        sampling = plan(clip)
        kept, count = _collect(data, sampling, clip.size, max_pixels)
        if count == clip.frames:
            return Video(clip, sampling.indices, [kept[index] for index in sampling.indices])
        clip = replace(clip, frames=count)


def _survey(data: bytes, max_pixels: float, max_frames: float) -> Clip:
    import av

    from moonlet.media.container import frames_of, opened

    with opened(data, "video") as container:
        stream = _picture_stream(container)
        check_pixels(stream.width, stream.height, max_pixels)
        if not isinstance(first := next(frames_of(container, stream), None), av.VideoFrame):
            raise RequestError("no frame of the video can be decoded")
        size = (first.height, first.width) if first.rotation % 180 else (first.width, first.height)

    with opened(data, "video") as container:
        stream, times = _picture_stream(container), []
        with contextlib.suppress(av.InvalidDataError, av.EOFError):
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:
                    times.append(packet.pts)
                if len(times) > max_frames:
                    raise RequestError(
                        f"the video has more than the limit of {max_frames:,} frames (--max-video-frames)"
                    )
        rate = float(stream.average_rate or stream.guessed_rate or 1)
        stamps = [float(time * stream.time_base) for time in times if time is not None and stream.time_base]

    # Timestamps are rounded, so the stated rate is the more exact one. But recordings from a browser
    # or a screen state one that has nothing to do with their frames.
    if len(stamps) == len(times) and (span := max(stamps, default=0) - min(stamps, default=0)) > 0:
        measured = (len(stamps) - 1) / span
        rate = rate if abs(measured / rate - 1) < 0.1 else measured
    return Clip(max(1, len(times)), rate, size)


def _collect(data: bytes, sampling: Sampling[T], size: tuple[int, int], max_pixels: float) -> tuple[dict[int, T], int]:
    import av

    from moonlet.media.container import frames_of, opened

    wanted, kept, count = set(sampling.indices), {}, 0
    with opened(data, "video") as container:
        for count, frame in enumerate(frames_of(container, _picture_stream(container)), 1):
            assert isinstance(frame, av.VideoFrame)
            check_pixels(frame.width, frame.height, max_pixels)
            if count - 1 in wanted:
                image = frame.to_image().rotate(frame.rotation, expand=True)  # type: ignore[no-untyped-call]
                # A call or a screen recording may change size midway.
                kept[count - 1] = sampling.prepare(image if image.size == size else image.resize(size))
    return kept, count


def _picture_stream(container: "InputContainer") -> "VideoStream":
    if not container.streams.video:
        raise RequestError("the file has no video stream")
    return container.streams.video[0]
