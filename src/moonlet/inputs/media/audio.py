"""Decodes sound to mono samples at the rate that an encoder wants."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import take
from moonlet.inputs.media.timing import SLACK

_SAMPLE_BYTES = 12  # with the copies on the way to a spectrogram


def decode_audio(data: bytes, rate: int, max_seconds: float = math.inf) -> NDArray[np.float32] | None:
    """The sound as a player plays it, silent until the track starts and in its gaps. None if the file has no track."""
    import av

    from moonlet.inputs.media.container import frames_of, opened, played, seconds_at

    pieces, clock = [np.empty(0, np.float32)], 0.0
    resampler, form = av.AudioResampler(), None

    def check(seconds: float) -> None:
        if seconds > max_seconds:
            raise RequestError(f"the audio is longer than the limit of {max_seconds:,} seconds (--max-audio-seconds)")

    def convert(frame: av.AudioFrame | None) -> None:
        for each in resampler.resample(frame):
            take(_SAMPLE_BYTES * each.samples)
            pieces.append(_mono(each.to_ndarray().reshape(each.samples, -1)))

    with opened(data, "audio") as container:
        if (stream := played(container.streams.audio)) is None:
            return None
        # Raw samples are cheap to count, and a WAV that was written to a pipe states a length of hours.
        if stream.duration and stream.time_base and not stream.codec_context.name.startswith("pcm"):
            check(float(stream.duration * stream.time_base))
        for frame in frames_of(container, stream):
            assert isinstance(frame, av.AudioFrame)
            late = 0 if frame.pts is None else seconds_at(stream, frame.pts) - clock
            pause = late if late > SLACK else 0
            clock += pause + frame.samples / frame.sample_rate
            check(round(clock, 6))
            # Joined files change their form midway.
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)) or pause:
                convert(None)
                take(_SAMPLE_BYTES * round(pause * rate))
                pieces.append(np.zeros(round(pause * rate), np.float32))
                surround = frame.layout.nb_channels > 2 and "FC" in [channel.name for channel in frame.layout.channels]
                resampler = av.AudioResampler("flt", "stereo" if surround else None, rate, frame_size=rate)
            convert(frame)
        convert(None)
    return np.concatenate(pieces)


def _mono(samples: NDArray[Any]) -> NDArray[np.float32]:
    """Of `[count, channels]`, about a second. FFmpeg's own mix would make stereo louder than the same sound in mono."""
    samples = np.nan_to_num(samples, posinf=1, neginf=-1)
    mean: NDArray[np.float32] = samples.mean(axis=1, dtype=np.float32)
    if samples.shape[1] == 2:
        difference = (samples[:, 0] - samples[:, 1]) / 2
        if difference.std() > 3 * mean.std():  # a channel is wired in reverse, and the mean would cancel the sound
            return difference
    return mean
