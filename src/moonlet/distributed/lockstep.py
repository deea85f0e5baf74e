"""Keeps the engines that share experts in step. Each step starts with a round, in which their first ranks vote.

Rounds follow each other for as long as any engine has rows. After a round without rows all engines are idle, until one
that has work wakes the others. Such a run of rounds is a wave, and every engine counts the same waves.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from moonlet.distributed.group import Group


class Vote(NamedTuple):
    rows: int = 0
    mode: int = 0  # The `StepMode` that its step needs. All engines take the highest.
    leaving: bool = False


class Lockstep:
    def __init__(self, votes: Group, wake_ups: Group, other_engines: Sequence[int]) -> None:
        self._votes = votes
        self._wake_ups = wake_ups
        self._other_engines = other_engines
        self._idle = True
        self._wave = 0
        self._requested_wave = 0  # The latest that another engine has asked for.

    def listen(self, wake: Callable[[], object]) -> None:
        """`wake` is called on another thread whenever this engine becomes `awaited`."""

        def run() -> None:
            with contextlib.suppress(RuntimeError):  # An engine is gone, which the watch reports.
                while True:
                    wave = torch.zeros(1, dtype=torch.int64)
                    self._wake_ups.receive(wave, None)()
                    self._requested_wave = max(self._requested_wave, int(wave))
                    wake()

        threading.Thread(target=run, name="moonlet-wake-up", daemon=True).start()

    @property
    def awaited(self) -> bool:
        """Whether the others need this engine's vote, even if it has no rows."""
        return not self._idle or self._requested_wave > self._wave

    def round(self, vote: Vote) -> list[Vote]:
        """Returns the votes of all engines."""
        if not self.awaited:
            for engine in self._other_engines:
                self._wake_ups.send(torch.tensor([self._wave + 1]), engine)
        if self._idle:
            self._wave += 1
        gathered = self._votes.gather(torch.tensor(vote, dtype=torch.int64)).tolist()
        votes = [Vote(rows, mode, bool(leaving)) for rows, mode, leaving in gathered]
        self._idle = not any(each.rows for each in votes)
        return votes
