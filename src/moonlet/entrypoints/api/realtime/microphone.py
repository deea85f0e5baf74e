"""The input audio buffer, and where the turns in it begin and end. Times are in ms from the line's first audio."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moonlet.entrypoints.api.realtime.session import AudioFormat, TurnDetection
from moonlet.inputs.media import vad
from moonlet.inputs.media.sound_files import from_g711, pcm_frame

_FRAME_MS = 1000 * vad.FRAME // vad.RATE
_ONSET_MS = 2 * _FRAME_MS  # of speech begin a turn, so that a click does not
_HYSTERESIS = 0.15  # how far under the threshold a pause begins, as Silero advises


class Microphone:
    """It holds 16-bit samples at the rate of its format."""

    def __init__(self, format: AudioFormat, start: int = 0) -> None:
        self.format, self.rate = format, format.sample_rate
        self._bytes_per_ms = 2 * self.rate // 1000
        self._pcm, self._dropped = bytearray(), start * self._bytes_per_ms
        self._half = b""  # of a sample that a piece ended in

    @property
    def start(self) -> int:
        return self._dropped // self._bytes_per_ms

    @property
    def now(self) -> int:
        return (self._dropped + len(self._pcm)) // self._bytes_per_ms

    @property
    def size(self) -> int:
        return len(self._pcm)

    @property
    def seconds(self) -> float:
        return len(self._pcm) / 2 / self.rate

    def decoded(self, data: bytes) -> bytes:
        return from_g711(data, self.format.law) if self.format.law else data

    def append(self, pcm: bytes) -> bytes:
        """Returns the whole samples that were added."""
        pcm = self._half + pcm
        pcm, self._half = pcm[: len(pcm) & ~1], pcm[len(pcm) & ~1 :]
        self._pcm += pcm
        return pcm

    def peek(self, ms: int) -> bytes:
        """The first so many."""
        return bytes(self._pcm[: ms * self._bytes_per_ms])

    def take(self, until: int | None = None) -> bytes:
        size = len(self._pcm) if until is None else max(0, until * self._bytes_per_ms - self._dropped)
        taken, self._pcm[:size] = bytes(self._pcm[:size]), b""
        self._dropped += len(taken)
        return taken


class Edge(NamedTuple):
    speaking: bool  # from now on
    at: int  # before the padding of a start, and after the silence of an end


class TurnFinder:
    """What it finds does not depend on the pieces in which the sound comes."""

    def __init__(self, rate: int, start: int) -> None:
        import av

        self._rate, self._clock = rate, start
        self._resampler, self._detector = av.AudioResampler("flt", "mono", vad.RATE), vad.VoiceDetector()
        self._speaking = False
        self._change: int | None = None  # when the sound began to suggest otherwise

    def probabilities(self, pcm: bytes) -> list[float]:
        frames = self._resampler.resample(pcm_frame(pcm, self._rate)) if pcm else []
        return self._detector(np.concatenate([frame.to_ndarray()[0] for frame in frames])) if frames else []

    def edges(self, probabilities: Sequence[float], rule: TurnDetection) -> Iterator[Edge]:
        for probability in probabilities:
            began, self._clock = self._clock, self._clock + _FRAME_MS
            if (probability >= rule.threshold) == self._speaking:
                self._change = None
            elif self._change is None and not (
                self._speaking and probability > max(rule.threshold - _HYSTERESIS, 0.01)
            ):
                self._change = began
            wait = rule.silence_ms if self._speaking else _ONSET_MS
            if self._change is not None and self._clock - self._change >= wait:
                edge = Edge(not self._speaking, self._change + (wait if self._speaking else -rule.prefix_padding_ms))
                self._speaking, self._change = edge.speaking, None
                yield edge

    def end_turn(self) -> None:
        """Speech that goes on begins another."""
        self._speaking, self._change = False, None
