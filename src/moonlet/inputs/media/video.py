"""Samples frames from a video file. Only the sampled frames are kept, already resized."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from moonlet.common.errors import RequestError
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.container import (
    check_decoder,
    decode_packet,
    default_track,
    open_container,
    read_packets,
    to_seconds,
)
from moonlet.inputs.media.frame import as_played
from moonlet.inputs.media.image import check_pixels
from moonlet.inputs.media.resize import Pixels, Resize, Size, resized_pixels
from moonlet.inputs.media.timing import Interval, Timing

# Only damaged timestamps go past these.
_MAX_SECONDS = 10**6
_MAX_RATE = 10**5


class VideoFile:
    """Headers often lack the number of frames or overstate it, so this first counts the packets."""

    def __init__(self, data: bytes, max_pixels: float = math.inf, max_frames: float = math.inf) -> None:
        self._data = data
        self._max_pixels = max_pixels
        self._size, self._stated_rate = self._read_size_and_rate()
        self._sound_end = self._read_sound_end()
        self._set_intervals(self._read_intervals(max_frames))

    @property
    def clip(self) -> Clip:
        return Clip(self._timing.ticks, self._timing.rate, self._size)

    @property
    def coded_pixels(self) -> int:
        """The number of pixels that `sample` decodes."""
        return self._frame_count * math.prod(self._size)

    def sample(self, sampling: Sampling) -> list[Pixels] | None:
        """Returns None if fewer frames decode than were counted. `clip` has then changed, and needs a new sampling."""
        numbers = [self._timing.frame_at(index) for index in sampling.indices]
        wanted = set(numbers)
        resizes = [Resize(self._size), *sampling.resizes]  # A call or a screen recording may change size midway.
        frames: dict[int, Pixels] = {}
        intervals = []
        with self._open() as container:
            stream = _video_track(container)
            for number, frame in enumerate(self._decode(container, stream)):
                intervals.append(_interval(stream, frame))
                if number in wanted:
                    frames[number] = resized_pixels(as_played(frame), resizes)
        if len(intervals) != self._frame_count:
            self._set_intervals(intervals)
            return None
        return [frames[number] for number in numbers]

    def _open(self) -> AbstractContextManager[InputContainer]:
        return open_container(self._data, "video", self._max_pixels)

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Like a player, this passes over damaged packets."""
        for packet in read_packets(container, stream):
            for frame in decode_packet(packet) or ():
                assert isinstance(frame, av.VideoFrame)
                check_pixels(frame.width, frame.height, self._max_pixels)
                yield frame

    def _read_size_and_rate(self) -> tuple[Size, float]:
        with self._open() as container:
            stream = _video_track(container)
            codec = stream.codec_context
            check_pixels(codec.width, codec.height, self._max_pixels)
            failure = "no frame of the video can be decoded"
            if not codec.width and self._max_pixels < 2**31:
                # The probe found no size, perhaps because it is too large. The decoder must then stop at the header.
                codec.options = {"max_pixels": str(int(self._max_pixels))}
                failure += ": its frames are damaged, or larger than --max-image-pixels"
            first = next(self._decode(container, stream), None)
            if first is None:
                raise RequestError(failure)
            width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
            check_pixels(width, first.height, self._max_pixels)
            size = (first.height, width) if first.rotation % 180 else (width, first.height)
            return size, float(stream.average_rate or stream.guessed_rate or 1)

    def _read_intervals(self, max_frames: float) -> list[Interval | None]:
        """Returns when each frame is shown, going by the packets alone."""
        intervals = []
        with self._open() as container:
            stream = _video_track(container)
            for packet in read_packets(container, stream):
                if packet.size and not packet.is_discard:
                    intervals.append(_interval(stream, packet))
                if len(intervals) > max_frames:
                    limit = f"the limit of {max_frames:,.0f} frames (--max-video-frames)"
                    raise RequestError(f"the video has more than {limit}")
        return intervals

    def _read_sound_end(self) -> float:
        with self._open() as container:
            stream = default_track(container.streams.audio)
            if stream is None:
                return 0
            intervals = (_interval(stream, packet) for packet in read_packets(container, stream))
            return max((end for _, end in filter(None, intervals)), default=0)

    def _set_intervals(self, intervals: list[Interval | None]) -> None:
        self._frame_count = len(intervals)
        self._timing = Timing.of(intervals, self._stated_rate, self._sound_end)
        clip = self.clip
        if not 0 < clip.seconds <= _MAX_SECONDS:
            raise RequestError(f"the video claims to last {clip.seconds:,.0f} seconds; the limit is {_MAX_SECONDS:,}")
        rate = len(intervals) / clip.seconds
        if len(intervals) > 1 and rate > _MAX_RATE:
            raise RequestError(f"the video claims {rate:,.0f} frames a second; the limit is {_MAX_RATE:,}")


def _interval(stream: Stream, coded: "av.Packet[Any] | av.VideoFrame") -> Interval | None:
    if coded.pts is None:
        return None
    return to_seconds(stream, coded.pts), to_seconds(stream, coded.pts + (coded.duration or 0))


def _video_track(container: InputContainer) -> av.VideoStream:
    stream = default_track(container.streams.video)
    if stream is None:
        raise RequestError("the file has no video stream")
    check_decoder(stream)
    return stream
