"""Decodes sound to mono samples at the rate that an encoder wants."""

import math
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError
from moonlet.inputs.media.container import (
    check_decoder,
    decode_packet,
    default_track,
    open_container,
    read_packets,
    to_seconds,
)
from moonlet.inputs.media.timing import SLACK

# No recorder goes past these, and resampling from an absurd rate takes gigabytes.
_MIN_RATE = 1000
_MAX_RATE = 768_000
_MAX_CHANNELS = 64


def decode_audio(data: bytes, rate: int, max_seconds: float = math.inf) -> NDArray[np.float32] | None:
    """Returns the sound as a player plays it, or None if the file has no sound track.

    It is silent until the track starts, in its gaps, and for as long as each damaged packet would have lasted.
    """
    with open_container(data, "audio") as container:
        stream = default_track(container.streams.audio)
        if stream is None:
            return None
        _check_header(stream, max_seconds)
        track = _MonoTrack(rate, max_seconds)
        has_frames = False
        has_damage = False
        for packet in read_packets(container, stream):
            frames = decode_packet(packet)
            if frames is None:
                has_damage = True
                if not packet.is_discard:  # Such a packet only primes the decoder, and is never played.
                    track.add_silence(to_seconds(stream, packet.duration or 0))
                continue
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                has_frames = True
                gap = 0 if frame.pts is None else to_seconds(stream, frame.pts) - track.seconds
                if gap > SLACK:
                    track.add_silence(gap)
                track.add_frame(frame)
        if has_damage and not has_frames:
            raise RequestError("the audio cannot be decoded: all of it is damaged")
        return track.finish()


class _MonoTrack:
    """Collects frames of any format, and silences, as mono samples at one rate."""

    def __init__(self, rate: int, max_seconds: float) -> None:
        self.seconds = 0.0
        self._rate = rate
        self._max_seconds = max_seconds
        self._pieces = [np.empty(0, np.float32)]
        self._resampler: av.AudioResampler | None = None
        self._frame_format: tuple[str, str, int] | None = None  # of the frames that the resampler takes

    def add_silence(self, seconds: float) -> None:
        if seconds > 0:
            self._advance(seconds)
            self._flush()
            self._pieces.append(np.zeros(round(seconds * self._rate), np.float32))

    def add_frame(self, frame: av.AudioFrame) -> None:
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != self._frame_format:  # Files that were joined change their format midway.
            _check_format(frame.sample_rate, frame.layout.nb_channels)
            self._flush()
            self._frame_format = frame_format
            layout = "stereo" if _is_surround(frame.layout) else None
            self._resampler = av.AudioResampler("flt", layout, self._rate, frame_size=self._rate)
        self._advance(frame.samples / frame.sample_rate)
        self._resample(frame)

    def finish(self) -> NDArray[np.float32]:
        self._flush()
        return np.concatenate(self._pieces)

    def _advance(self, seconds: float) -> None:
        self.seconds += seconds
        _check_length(round(self.seconds, 6), self._max_seconds)

    def _flush(self) -> None:
        self._resample(None)
        self._resampler = None
        self._frame_format = None

    def _resample(self, frame: av.AudioFrame | None) -> None:
        if self._resampler:
            for resampled in self._resampler.resample(frame):
                self._pieces.append(_to_mono(resampled.to_ndarray().reshape(resampled.samples, -1)))


def _check_header(stream: av.AudioStream, max_seconds: float) -> None:
    check_decoder(stream)
    codec = stream.codec_context
    if codec.sample_rate:  # Some formats state it only in their packets.
        _check_format(codec.sample_rate, codec.layout.nb_channels)
    # Raw samples are cheap to count, and a WAV that was written to a pipe states a length of hours.
    if stream.duration and not codec.name.startswith("pcm"):
        _check_length(to_seconds(stream, stream.duration), max_seconds)


def _check_format(rate: int, channels: int) -> None:
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise RequestError(f"the audio's sample rate is {rate:,}, and must be from {_MIN_RATE:,} to {_MAX_RATE:,}")
    if channels > _MAX_CHANNELS:
        raise RequestError(f"the audio has {channels:,} channels, and the limit is {_MAX_CHANNELS}")


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise RequestError(f"the audio is longer than the limit of {max_seconds:,.0f} seconds (--max-audio-seconds)")


def _is_surround(layout: av.AudioLayout) -> bool:
    return layout.nb_channels > 2 and any(channel.name == "FC" for channel in layout.channels)


def _to_mono(samples: NDArray[Any]) -> NDArray[np.float32]:
    """`samples` is `[count, channels]`, about a second of sound.

    FFmpeg's own mix would make stereo louder than the same sound in mono.
    """
    samples = np.nan_to_num(samples, posinf=1, neginf=-1)
    mean: NDArray[np.float32] = samples.mean(axis=1, dtype=np.float32)
    if samples.shape[1] == 2:
        difference = (samples[:, 0] - samples[:, 1]) / 2
        if difference.std() > 3 * mean.std():  # One channel is wired in reverse, so the mean would cancel the sound.
            return difference
    return mean
