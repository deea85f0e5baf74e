"""Decides how many tokens to draft. In a mixture of experts each extra row reads more weights, so a draft can lose."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

_MIN_SPEEDUP = 1.05
_MAX_SLOWDOWN = 2  # The drafts of others may slow a sequence that has none by this factor.
_MAX_SAMPLES = 15
_PRIOR_SAMPLES = 2
_MAX_EXPONENT = 0.9  # It is under 1 so that a sure draft is still tried, and can correct a bad measurement.
_MIN_ROW_RATIO = 1.25  # Comparing steps whose rows differ by less tells nothing but noise.
# After this many drafting steps without a measurement, one step drafts nothing, so that there is one to compare with.
_MAX_UNMEASURED_AT_FIRST = 8
_MAX_UNMEASURED = 128


class Tuner:
    """A step's time grows as a power of its rows: near 0 where memory limits it, and 1 where arithmetic does.

    The exponent is measured for each class of batch size. It comes from neighbouring steps, because they have the same
    context lengths and meet the same load on the machine.
    """

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._last_step = 0, 0, 0.0
        self._num_unmeasured = 0

    def exponent(self, batch_size: int) -> float:
        prior = 0.5 if batch_size < 8 else 0.8
        median = statistics.median([*self._samples[batch_size.bit_length()], *[prior] * _PRIOR_SAMPLES])
        return min(max(median, 0), _MAX_EXPONENT)

    def widths(self, probabilities: Sequence[Sequence[float]], batch_size: int, max_rows: int) -> list[int]:
        """Returns the draft length for each candidate that gives the batch the most tokens a second.

        Each candidate has the probabilities of its draft tokens. All drafts together get at most `max_rows`.
        """
        widths = [0] * len(probabilities)
        well_measured = len(self._samples[batch_size.bit_length()]) >= _MAX_SAMPLES // 2
        if self._num_unmeasured >= (_MAX_UNMEASURED if well_measured else _MAX_UNMEASURED_AT_FIRST):
            return widths

        # A row's gain is the probability that it and all those before it are accepted.
        gains = [(gain, index) for index, own in enumerate(probabilities) for gain in accumulate(own, mul)]
        gains = sorted(gains, reverse=True)[:max_rows]
        exponent = self.exponent(batch_size)
        expected_tokens = float(batch_size)
        best_speedup = _MIN_SPEEDUP
        best_rows = 0
        for rows, (gain, _) in enumerate(gains, 1):
            expected_tokens += gain
            slowdown = (1 + rows / batch_size) ** exponent
            if slowdown > _MAX_SLOWDOWN and len(probabilities) < batch_size:
                break
            speedup = expected_tokens / batch_size / slowdown
            if speedup > best_speedup:
                best_speedup = speedup
                best_rows = rows
        for _, index in gains[:best_rows]:
            widths[index] += 1
        return widths

    def measure(self, batch_size: int, rows: int, seconds: float) -> None:
        """Records the time of a step that only decoded."""
        last_batch_size, last_rows, last_seconds = self._last_step
        self._last_step = batch_size, rows, seconds
        self._num_unmeasured = self._num_unmeasured + 1 if rows > batch_size else 0
        if batch_size == last_batch_size and max(rows, last_rows) >= _MIN_ROW_RATIO * min(rows, last_rows):
            exponent = math.log(seconds / last_seconds) / math.log(rows / last_rows)
            self._samples[batch_size.bit_length()].append(exponent)
            self._num_unmeasured = 0
