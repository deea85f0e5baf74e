"""Finds where the user's turns begin and end, and when the user has been idle. Times are the audio buffer's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import av
import numpy as np

from moonlet.entrypoints.api.realtime.session import TurnDetection
from moonlet.inputs.media import vad
from moonlet.inputs.media.sound_files import pcm_frame

_ONSET_MS = 2 * vad.FRAME_MS  # so much speech begins a turn, so that a click does not
_HYSTERESIS = 0.15  # a pause begins only this far under the threshold, as Silero advises


class TurnBoundary(NamedTuple):
    is_start: bool
    time_ms: int  # a start includes the prefix padding, and an end the silence


class TurnDetector:
    """What it finds does not depend on the pieces in which the audio comes."""

    def __init__(self, rate: int, start_ms: int) -> None:
        self._rate = rate
        self._resampler = av.AudioResampler("flt", "mono", vad.SAMPLE_RATE)
        self._detector = vad.VoiceDetector()
        self._time_ms = start_ms  # of the next frame
        self._speaking = False
        self._changed_at_ms: int | None = None  # since when the audio has contradicted `_speaking`

    def probabilities(self, pcm: bytes) -> list[float]:
        """Return the probability of speech in each new frame. This is the slow part, and may run on a thread."""
        frames = self._resampler.resample(pcm_frame(pcm, self._rate)) if pcm else []
        if not frames:
            return []
        return self._detector.probabilities(np.concatenate([frame.to_ndarray()[0] for frame in frames]))

    def boundaries(self, probabilities: Sequence[float], config: TurnDetection) -> Iterator[TurnBoundary]:
        pause_threshold = max(config.threshold - _HYSTERESIS, 0.01)
        for probability in probabilities:
            is_speech = probability >= config.threshold
            if is_speech == self._speaking:
                self._changed_at_ms = None
            elif self._changed_at_ms is None and (is_speech or probability <= pause_threshold):
                self._changed_at_ms = self._time_ms
            self._time_ms += vad.FRAME_MS

            changed_at_ms = self._changed_at_ms
            needed_ms = config.silence_ms if self._speaking else _ONSET_MS
            if changed_at_ms is None or self._time_ms - changed_at_ms < needed_ms:
                continue
            self._speaking = not self._speaking
            self._changed_at_ms = None
            if self._speaking:
                yield TurnBoundary(is_start=True, time_ms=changed_at_ms - config.prefix_padding_ms)
            else:
                yield TurnBoundary(is_start=False, time_ms=changed_at_ms + config.silence_ms)

    def skip(self, pcm: bytes) -> None:
        """Keep time with audio that is in the buffer but is not to begin or end a turn."""
        self._time_ms += vad.FRAME_MS * len(self.probabilities(pcm))

    def end_turn(self) -> None:
        """Speech that goes on after this begins another turn."""
        self._speaking = False
        self._changed_at_ms = None


class IdleTimer:
    """It runs from the end of a response's playback until the user's next turn or the next response."""

    def __init__(self) -> None:
        self.started_at_ms: int | None = None  # it lies ahead while the response is still playing

    def start(self, at_ms: int) -> None:
        self.started_at_ms = at_ms

    def stop(self) -> None:
        self.started_at_ms = None

    def restart(self, now_ms: int) -> None:
        """Give the user the whole timeout again, if the timer is running."""
        if self.started_at_ms is not None:
            self.started_at_ms = max(self.started_at_ms, now_ms)

    def has_expired(self, now_ms: int, timeout_ms: int | None) -> bool:
        if timeout_ms is None or self.started_at_ms is None:
            return False
        return now_ms >= self.started_at_ms + timeout_ms
