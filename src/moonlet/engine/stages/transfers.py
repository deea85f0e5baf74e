"""Between steps, moves pages between the stages' caches and the slower tiers of the prefix cache."""

import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from moonlet.engine.stages.text import TextStage
from moonlet.scheduler.offloading import PATIENCE_SECONDS, OffloadingScheduler
from moonlet.scheduler.scheduler import Scheduler

_POLL_SECONDS = 0.002  # the longest that a command waits for an engine that has only transfers to do


class Transfers:
    def __init__(self, text: TextStage, schedulers: Iterable[Scheduler[Any]]) -> None:
        self._text = text
        self._schedulers = [each for each in schedulers if isinstance(each, OffloadingScheduler)]

    def step(self, idle: bool) -> bool:
        """Whether there may be more work. If the stages were `idle`, this waits a moment for the tiers."""
        if not self._text.settled:
            return True
        moved = [scheduler.transfer() for scheduler in self._schedulers]
        return self._await(_POLL_SECONDS * idle) or any(moved)

    def close(self) -> None:
        """Store what is left, so that an orderly end loses nothing."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for scheduler in self._schedulers:
                scheduler.store_all()
                scheduler.transfer()
            if not self._await(_POLL_SECONDS):
                break

    def _await(self, seconds: float) -> bool:
        if (awaited := [future for scheduler in self._schedulers for future in scheduler.awaited]) and seconds:
            wait(awaited, seconds, FIRST_COMPLETED)
        return bool(awaited)
