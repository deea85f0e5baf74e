"""Rank 0's way to make a call on the workers of its engine. With one rank, a call is a plain call."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

import torch
from torch import Tensor

from moonlet.cache.connector import PageRef
from moonlet.common.errors import EngineError, MoonletError, RankError
from moonlet.distributed.lockstep import Vote
from moonlet.distributed.mesh import Mesh
from moonlet.inputs.prompt import MediaItem
from moonlet.worker.model_runner import StepMode
from moonlet.worker.worker import Worker

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def in_step(mesh: Mesh) -> Iterator[None]:
    """After an error in here the ranks no longer agree on what comes next, so it ends them all."""
    try:
        yield
    except Exception as error:
        raise RankError(f"Rank {mesh.process.rank} lost step with the others ({error}).") from error


class WorkerGroup:
    """Ranks are numbered within the engine here. The first pipeline stage has the lowest numbers."""

    def __init__(self, worker: Worker, mesh: Mesh | None = None) -> None:
        self.worker = worker
        self._mesh = mesh
        self._peers = range(1, worker.rank.tp_size)
        self._others = range(1, worker.rank.tp_size * worker.rank.pp_size)
        self._has_voted = False

    def broadcast(self, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Calls the method on every rank, and returns this rank's result. It does not wait for the others."""
        return self._call(self._others, method, *arguments)

    def on_first_stage(self, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Does the same on the ranks that hold the embedding, the encoders and the head."""
        return self._call(self._peers, method, *arguments)

    def exact_logits(self, indices: list[int]) -> Tensor:
        return self.on_first_stage(Worker.exact_logits, indices)

    def attempt(
        self, method: Callable[[Worker, *Arguments], MoonletError | None], *arguments: *Arguments
    ) -> MoonletError | None:
        """Calls a method that returns its error on every rank, and returns the first error."""
        if not self._mesh:
            return method(self.worker, *arguments)
        return next(filter(None, self.gather_later(method, *arguments)()), None)

    def gather_later(
        self, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments
    ) -> Callable[[], list[Result]]:
        """Calls the method on every rank, and returns the way to wait for all their results."""
        mesh = self._mesh
        assert mesh
        with in_step(mesh):
            futures = {rank: mesh.connections[rank].call(method, *arguments) for rank in self._others}
            own = method(self.worker, *arguments)

        def wait() -> list[Result]:
            with in_step(mesh):
                return [own, *(mesh.connections[rank].wait(future) for rank, future in futures.items())]

        return wait

    def encode(self, items: Sequence[MediaItem]) -> list[Tensor | Exception]:
        """Each rank of the first stage has the encoders whole, so they share the items out."""
        if not self._mesh:
            return self.worker.encode(list(items))
        connections = self._mesh.connections
        shares = share_out([item.cost for item in items], self.worker.rank.tp_size)
        with in_step(self._mesh):
            replies = {}
            for rank in self._peers:
                if shares[rank]:
                    kinds = [items[index].kind for index in shares[rank]]
                    arrays = [items[index].data for index in shares[rank]]
                    replies[rank] = connections[rank].call(Worker.encode_for_first_rank, kinds, arrays)
                    connections[rank].notify(Worker.send_encoded)
            results = dict(zip(shares[0], self.worker.encode([items[index] for index in shares[0]]), strict=True))
            for rank, reply in replies.items():
                for index, shape in zip(shares[rank], connections[rank].wait(reply), strict=True):
                    if isinstance(shape, str):
                        results[index] = EngineError(f"The encoder failed on rank {rank} ({shape}).")
                    else:
                        rows = results[index] = self.worker.ops.empty(shape, torch.float32)
                        self._mesh.peers.receive(rows, rank)()
        return [results[index] for index in range(len(items))]

    def announce_step(self, num_rows: int, mode: StepMode) -> None:
        """Agrees on the next step with the engines that share experts, if there are any."""
        if self._mesh and self._mesh.lockstep:
            self._vote(Vote(num_rows, mode))

    def serve_other_engines(self) -> bool:
        """Joins the other engines' step, unless this one has just had its own. Returns whether more may follow."""
        if not self._has_voted and self._mesh and self._mesh.lockstep and self._mesh.lockstep.awaited:
            self._vote(Vote())
        has_voted = self._has_voted
        self._has_voted = False
        return has_voted

    def leave_other_engines(self) -> None:
        """The other engines need this one's experts until they are leaving too."""
        while self._mesh and self._mesh.lockstep:
            if all(vote.leaving for vote in self._vote(Vote(leaving=True))):
                break

    def _call(self, ranks: range, method: Callable[[Worker, *Arguments], Result], *arguments: *Arguments) -> Result:
        if not self._mesh:
            return method(self.worker, *arguments)
        with in_step(self._mesh):
            for rank in ranks:
                self._mesh.connections[rank].notify(method, *arguments)
            return method(self.worker, *arguments)

    def _vote(self, vote: Vote) -> list[Vote]:
        assert self._mesh and self._mesh.lockstep
        with in_step(self._mesh):
            votes = self._mesh.lockstep.round(vote)
        self._has_voted = True
        rows = [each.rows for each in votes]
        if any(rows):
            self.broadcast(Worker.align, rows, StepMode(max(each.mode for each in votes)))
        return votes


class GroupStateCopies:
    """The cache manager's `StateCopies`, made on every rank."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def load_state(self, slot: int, pages: list[int]) -> None:
        self._workers.broadcast(Worker.load_state, slot, pages)

    def save_state(self, slot: int, num_replayed: int, pages: list[int]) -> None:
        self._workers.broadcast(Worker.save_state, slot, num_replayed, pages)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self._workers.broadcast(Worker.copy_pages, sources, targets)


class GroupTransfers:
    """The KV connector's `PageTransfers`, made on every rank. Each rank moves its own share of a page."""

    def __init__(self, workers: WorkerGroup, batch_size: int) -> None:
        self._workers = workers
        self.batch_size = batch_size

    def find(self, refs: list[PageRef]) -> Future[list[bool]]:
        return self._workers.broadcast(Worker.find_pages, refs)

    def fetch(self, refs: list[PageRef]) -> Future[list[str]]:
        return self._workers.broadcast(Worker.fetch_pages, refs)

    def place(self, pages: list[int]) -> None:
        self._workers.broadcast(Worker.place_pages, pages)

    def store(self, refs: list[PageRef], pages: list[int]) -> Future[list[PageRef]]:
        return self._workers.broadcast(Worker.store_pages, refs, pages)

    def touch(self, refs: list[PageRef]) -> Future[list[PageRef]]:
        return self._workers.broadcast(Worker.touch_pages, refs)

    def clear(self) -> Future[list[PageRef]]:
        return self._workers.broadcast(Worker.clear_pages)


def share_out(costs: Sequence[int], num_ranks: int) -> list[list[int]]:
    """Returns the indices of each rank's items. The dearest item goes first, to the rank with the least so far."""
    shares: list[list[int]] = [[] for _ in range(num_ranks)]
    loads = [(0, rank) for rank in range(num_ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return shares
