"""Works out when a player shows each frame of a video."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SLACK = 0.2  # A track may be this many seconds late unnoticed. The delays of codecs are shorter.
_JITTER = 0.05  # A frame of a steady video may be this many seconds off its tick.
_MIN_RATE = 10  # ticks a second, so that a short slide among long ones gets some

Interval = tuple[float, float]  # a frame's start and end, in seconds


@dataclass(frozen=True)
class Timing:
    """A steady clock over a video. In most videos each tick is a frame. In the others it shows the latest frame."""

    ticks: int
    rate: float
    starts: Sequence[float] = ()  # of the frames, if they are not the ticks

    @classmethod
    def of(cls, intervals: Sequence[Interval | None], stated_rate: float, sound_end: float = 0) -> "Timing":
        """A frame without a timestamp has None for its interval."""
        known = [interval for interval in intervals if interval]
        starts = np.sort([start for start, _ in known])
        if len(known) < max(2, len(intervals)) or starts[0] == starts[-1]:
            return cls(max(1, len(intervals)), stated_rate)
        end = max(end for _, end in known)

        # Timestamps are rounded, so the stated rate is the more exact one. But recordings from a browser
        # or a screen state a rate that has nothing to do with their frames.
        measured_rate = float((len(starts) - 1) / (starts[-1] - starts[0]))
        for rate in stated_rate, measured_rate:
            ticks = starts[0] + np.arange(len(starts)) / rate
            ends_match = starts[0] <= SLACK and end <= ticks[-1] + 1 / rate + SLACK
            if ends_match and np.abs(starts - ticks).max() <= min(_JITTER, 0.5 / rate):
                return cls(len(starts), rate)

        usual_gap = float(np.median(np.diff(np.unique(starts))))
        rate = max(1 / usual_gap, _MIN_RATE)
        seconds = max(end, starts[-1] + usual_gap, sound_end)
        return cls(math.ceil(seconds * rate - 0.01), rate, starts.tolist())

    def frame_at(self, tick: int) -> int:
        """Before a video that starts late, this is its first frame."""
        if not self.starts:
            return tick
        return max(0, bisect_right(self.starts, (tick + 0.5) / self.rate) - 1)
