"""Samples frames from a video. Only the sampled frames are kept, already resized."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import scratch, take
from moonlet.inputs.media.image import check_pixels
from moonlet.inputs.media.timing import Span, Timing

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.frame import Frame
    from av.stream import Stream
    from av.video import VideoStream

T = TypeVar("T")

_PIXEL_BYTES = 40  # the decoder's reference frames, and the copies of the one that is shown


@dataclass(frozen=True)
class Clip:
    """A video as if it had a steady rate. One that has not repeats its frames for as long as they are shown."""

    frames: int
    rate: float  # frames per second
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
    size, rate = _shape(data, max_pixels)
    spans, sound_end = _survey(data, max_frames)
    while True:
        timing = Timing.of(spans, rate, sound_end)
        sampling = plan(clip := Clip(timing.ticks, timing.rate, size))
        shown = [timing.frame_at(index) for index in sampling.indices]
        kept, decoded = _collect(data, set(shown), sampling.prepare, size, max_pixels)
        if len(decoded) == len(spans):
            return Video(clip, sampling.indices, [kept[number] for number in shown])
        spans = decoded


def _shape(data: bytes, max_pixels: float) -> tuple[tuple[int, int], float]:
    """The size as shown, and the stated rate."""
    import av

    from moonlet.inputs.media.container import frames_of, opened

    with scratch(), opened(data, "video") as container:
        stream = _picture_stream(container)
        codec = stream.codec_context
        check_pixels(codec.width, codec.height, max_pixels)
        take(_PIXEL_BYTES * codec.width * codec.height)
        if not isinstance(first := next(frames_of(container, stream), None), av.VideoFrame):
            raise RequestError("no frame of the video can be decoded")
        width, height = max(1, round(first.width * (stream.sample_aspect_ratio or 1))), first.height
        check_pixels(width, height, max_pixels)
        size = (height, width) if first.rotation % 180 else (width, height)
        return size, float(stream.average_rate or stream.guessed_rate or 1)


def _survey(data: bytes, max_frames: float) -> tuple[list[Span | None], float]:
    """When each frame is shown, and when the sound ends, from the packets alone."""
    from moonlet.inputs.media.container import opened, packets_of, played

    with opened(data, "video") as container:
        stream, spans = _picture_stream(container), []
        for packet in packets_of(container, stream):
            if packet.size and not packet.is_discard:
                spans.append(_span(stream, packet))
            if len(spans) > max_frames:
                raise RequestError(f"the video has more than the limit of {max_frames:,} frames (--max-video-frames)")

    with opened(data, "video") as container:
        sound = played(container.streams.audio)
        heard = (_span(sound, packet) for packet in packets_of(container, sound)) if sound else ()
        return spans, max((span[1] for span in heard if span), default=0)


def _collect(
    data: bytes, wanted: Collection[int], prepare: Callable[[Image.Image], T], size: tuple[int, int], max_pixels: float
) -> tuple[dict[int, T], list[Span | None]]:
    """The wanted frames by their numbers, and when each frame that decodes is shown."""
    import av

    from moonlet.inputs.media.container import frames_of, opened
    from moonlet.inputs.media.frame import as_played

    kept, spans, paid = {}, [], size[0] * size[1]
    take(_PIXEL_BYTES * paid)
    with opened(data, "video") as container:
        for number, frame in enumerate(frames_of(container, stream := _picture_stream(container))):
            assert isinstance(frame, av.VideoFrame)
            check_pixels(frame.width, frame.height, max_pixels)
            if (pixels := frame.width * frame.height) > paid:
                take(_PIXEL_BYTES * (pixels - paid))
                paid = pixels
            spans.append(_span(stream, frame))
            if number in wanted:
                image = as_played(frame)  # a call or a screen recording may change size midway
                kept[number] = prepare(image if image.size == size else image.resize(size))
    return kept, spans


def _span(stream: "Stream", coded: "Packet[Any] | Frame") -> Span | None:
    from moonlet.inputs.media.container import seconds_at

    if coded.pts is None:
        return None
    return seconds_at(stream, coded.pts), seconds_at(stream, coded.pts + (coded.duration or 0))


def _picture_stream(container: "InputContainer") -> "VideoStream":
    from moonlet.inputs.media.container import played

    if (stream := played(container.streams.video)) is None:
        raise RequestError("the file has no video stream")
    return stream
