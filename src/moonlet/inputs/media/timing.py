"""When a player shows each frame of a video."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SLACK = 0.2  # seconds by which a track may be late unnoticed; codecs' delays are shorter
_JITTER = 0.05  # seconds by which a steady video's frame may be off its beat
_LEAST_RATE = 10  # ticks a second, so that a short slide among long ones has some

Span = tuple[float, float]  # a frame's start and end, in seconds


@dataclass(frozen=True)
class Timing:
    """A steady clock over a video. In most videos each tick is a frame; in the others it shows the latest one."""

    ticks: int
    rate: float
    starts: Sequence[float] = ()  # of the frames, if they are not the ticks

    @classmethod
    def of(cls, spans: Sequence[Span | None], stated_rate: float, sound_end: float = 0) -> "Timing":
        starts = np.sort([span[0] for span in spans if span])
        if len(starts) < max(2, len(spans)) or starts[0] == starts[-1]:
            return cls(max(1, len(spans)), stated_rate)
        end = max(span[1] for span in spans if span)

        # Timestamps are rounded, so the stated rate is the more exact one. But recordings from a browser
        # or a screen state one that has nothing to do with their frames.
        for rate in stated_rate, float((len(starts) - 1) / (starts[-1] - starts[0])):
            beats = starts[0] + np.arange(len(starts)) / rate
            on_time = starts[0] <= SLACK and end <= beats[-1] + 1 / rate + SLACK
            if on_time and np.abs(starts - beats).max() <= min(_JITTER, 0.5 / rate):
                return cls(len(starts), rate)

        gap = float(np.median(np.diff(np.unique(starts))))
        rate = max(1 / gap, _LEAST_RATE)
        return cls(math.ceil(max(end, starts[-1] + gap, sound_end) * rate - 0.01), rate, starts.tolist())

    def frame_at(self, tick: int) -> int:
        """Before a video that starts late, this is its first frame."""
        return max(0, bisect_right(self.starts, (tick + 0.5) / self.rate) - 1) if self.starts else tick
