"""Decodes sound to mono samples at the rate that an encoder wants."""

import math

import numpy as np
from numpy.typing import NDArray

from moonlet.errors import RequestError


def decode_audio(data: bytes, rate: int, max_seconds: float = math.inf) -> NDArray[np.float32] | None:
    """The whole of the first sound track, its channels averaged. None if the file has no track."""
    import av

    from moonlet.media.container import frames_of, opened

    pieces, count = [np.empty(0, np.float32)], 0
    resampler, form = av.AudioResampler("flt", rate=rate), None

    def check(seconds: float) -> None:
        if seconds > max_seconds:
            raise RequestError(f"the audio is longer than the limit of {max_seconds:,} seconds (--max-audio-seconds)")

    def take(frame: av.AudioFrame | None) -> None:
        nonlocal count
        # FFmpeg's own mix to mono would make stereo louder than the same sound in mono.
        for converted in resampler.resample(frame):
            pieces.append(converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1, dtype=np.float32))
            count += converted.samples
        check(count / rate)

    with opened(data, "audio") as container:
        if not container.streams.audio:
            return None
        stream = container.streams.audio[0]
        # Raw samples are cheap to count, and a WAV that was written to a pipe states a length of hours.
        if stream.duration and stream.time_base and not stream.codec_context.name.startswith("pcm"):
            check(float(stream.duration * stream.time_base))
        for frame in frames_of(container, stream):
            assert isinstance(frame, av.AudioFrame)
            if form != (
                form := (frame.format.name, frame.layout.name, frame.sample_rate)
            ):  # joined files change midway
                take(None)
                resampler = av.AudioResampler("flt", rate=rate)
            take(frame)
        take(None)
    return np.nan_to_num(np.concatenate(pieces), copy=False, posinf=1, neginf=-1)
