"""Keeps the engines that share experts in step. Each step starts with a round, in which their first ranks vote.

Rounds follow each other for as long as any engine has rows. After one without, all rest, until an engine that has work
rings the others' bells. Such a run of rounds is a wave, and every engine counts the same waves.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from moonlet.distributed.group import Group


class Vote(NamedTuple):
    rows: int = 0
    replayable: bool = True
    leaving: bool = False


class Lockstep:
    def __init__(self, votes: Group, bells: Group, others: Sequence[int]) -> None:
        self._votes, self._bells, self._others = votes, bells, others
        self._resting, self._wave, self._rung = True, 0, 0

    def listen(self, wake: Callable[[], object]) -> None:
        """`wake` is called on another thread, once this engine is `awaited`."""

        def run() -> None:
            with contextlib.suppress(RuntimeError):  # an engine is gone, which others report
                while True:
                    self._bells.receive(wave := torch.zeros(1, dtype=torch.int64), None)()
                    self._rung = max(self._rung, int(wave))
                    wake()

        threading.Thread(target=run, name="moonlet-bell", daemon=True).start()

    @property
    def awaited(self) -> bool:
        """Whether the others need this engine's vote, even if it has no rows."""
        return not self._resting or self._rung > self._wave

    def round(self, vote: Vote) -> list[Vote]:
        for other in () if self.awaited else self._others:
            self._bells.send(torch.tensor([self._wave + 1]), other)
        self._wave += self._resting
        votes = [Vote(*each) for each in self._votes.gather(torch.tensor(vote, dtype=torch.int64)).tolist()]
        self._resting = not any(each.rows for each in votes)
        return votes
