"""How many tokens to draft. In a mixture of experts each extra token reads more weights, so a draft can lose."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

_MARGIN = 1.05  # the least gain that is worth a try
_MOST_SLOWED = 2  # by the drafts of others, for a stream that has none
_SAMPLES = 15
_PRIOR_SAMPLES = 2
_LARGEST_EXPONENT = 0.9  # so that a sure draft is still tried, and can correct a bad measurement
_DISTINCT = 1.25  # steps whose rows differ by less tell nothing but noise
_UNMEASURED_STEPS = 8, 128  # how many may draft in a row with no measurement: at first, and once there are enough


class Tuner:
    """A step's time grows as a power of its rows: near 0 where memory limits it, and 1 where arithmetic does.

    The exponent is measured for each size of batch. It comes from neighbouring steps, which share the length of
    their contexts and the mood of the machine.
    """

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._last = 0, 0, 0.0
        self._unmeasured = 0

    def exponent(self, streams: int) -> float:
        prior = 0.5 if streams < 8 else 0.8
        measured = statistics.median([*self._samples[streams.bit_length()], *[prior] * _PRIOR_SAMPLES])
        return min(max(measured, 0), _LARGEST_EXPONENT)

    def widths(self, chances: Sequence[Sequence[float]], streams: int, room: int) -> list[int]:
        """For each of these sequences, out of `streams`, the width that gives the most tokens a second over all."""
        widths, full = [0] * len(chances), len(self._samples[streams.bit_length()]) >= _SAMPLES // 2
        if self._unmeasured >= _UNMEASURED_STEPS[full]:
            return widths
        gains = [(gain, index) for index, own in enumerate(chances) for gain in accumulate(own, mul)]
        gains = sorted(gains, reverse=True)[:room]
        exponent, tokens, best, count = self.exponent(streams), float(streams), _MARGIN, 0
        for extra, (gain, _) in enumerate(gains, 1):
            tokens, slowed = tokens + gain, (1 + extra / streams) ** exponent
            if slowed > _MOST_SLOWED and len(chances) < streams:
                break
            if (speed := tokens / streams / slowed) > best:
                best, count = speed, extra
        for _, index in gains[:count]:
            widths[index] += 1
        return widths

    def measure(self, streams: int, rows: int, seconds: float) -> None:
        """Of a step that only decoded."""
        (last_streams, last_rows, last_seconds), self._last = self._last, (streams, rows, seconds)
        self._unmeasured = self._unmeasured + 1 if rows > streams else 0
        if streams == last_streams and max(rows, last_rows) >= _DISTINCT * min(rows, last_rows):
            self._samples[streams.bit_length()].append(math.log(seconds / last_seconds) / math.log(rows / last_rows))
            self._unmeasured = 0
