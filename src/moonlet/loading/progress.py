"""The line that shows how far loading has come."""

import sys
import time

from moonlet.loading.memory_plan import size


class ProgressLine:
    """A terminal gets one line that changes, and a log a new one every ten seconds. A quick load prints nothing."""

    def __init__(self) -> None:
        self._terminal, self._started, self._shown = sys.stderr.isatty(), time.monotonic(), False
        self._interval = 0.2 if self._terminal else 10
        self._due = self._started + self._interval

    def show(self, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due and done:
            self._due, self._shown = now + self._interval, True
            left = (now - self._started) * (total - done) / done
            line = f"Loading weights: {size(done)} of {size(total)}, about {left:.0f} s left"
            print(f"\r{line}\033[K" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._terminal and self._shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
