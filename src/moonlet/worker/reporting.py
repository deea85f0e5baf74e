"""The executor of a split model with experts on disk, where a step may fail on any one rank."""

from collections import deque
from collections.abc import Iterable

from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.messages import Message
from moonlet.models.family import Network
from moonlet.weights.tiers import Tiers
from moonlet.worker.forward import Capacity
from moonlet.worker.split import SplitExecutor
from moonlet.worker.step import Step


class ReportingExecutor(SplitExecutor):
    """A rank that cannot read an expert goes on without it, so as to keep in step, and then tells the first."""

    def __init__(self, network: Network, capacity: Capacity, replay: bool, mesh: Mesh, tiers: Tiers) -> None:
        super().__init__(network, capacity, replay, mesh)
        self._tiers, self._failures = tiers, deque[list[str]]()  # this rank's, for each unfinished step

    def start(self, step: Step, media: Tensor | None, drawn: Tensor | None) -> None:
        with self._tiers.noting_failures() as failures:
            super().start(step, media, drawn)
        if self._rank.pp_rank:  # it hears no more of this step
            self._mesh.mail.post(Message("failures", failures), [0])
        else:
            self._failures.append(failures)

    def finish(self) -> Tensor:
        logits, failures = super().finish(), self._failures.popleft()
        if not self._rank.leads:
            self._mesh.mail.post(Message("failures", failures), [0])
        elif failures := failures + self._reported(self._others):
            raise EngineError(failures[0])
        return logits

    def leave(self) -> None:
        for _ in self._failures:
            self._reported(self._others[len(self._first_peers) :])
        super().leave()

    def _reported(self, ranks: Iterable[int]) -> list[str]:
        with self._in_step():
            return [failure for rank in ranks for failure in self._mesh.mail.take(rank).values]
