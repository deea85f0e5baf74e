"""The executor of a model that is split over ranks. Rank 0 announces each call, and the others make it too.

Steps travel the pipeline in a ring. Its end hands the few states that are wanted back to its start, which has the head.
Ranks are counted within an engine here. Engines that share experts agree on their rows before each step.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from moonlet.common.errors import EngineError, RankError
from moonlet.distributed.lockstep import Vote
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.messages import Message
from moonlet.inputs.prompt import MediaItem
from moonlet.kernels.transfer import upload
from moonlet.models.family import Network
from moonlet.worker.executor import Executor, Finished, fill_in
from moonlet.worker.forward import Capacity, Computed
from moonlet.worker.step import Step


class SplitExecutor(Executor):
    def __init__(self, network: Network, capacity: Capacity, replay: bool, mesh: Mesh) -> None:
        super().__init__(network, capacity, replay)
        self._mesh, self._rank = mesh, self.decoder.rank
        self.depth = self._rank.pp_size
        self._width = (1 + self.tapped) * self.decoder.config.hidden  # of a row between stages: its state, and its taps
        self._first_peers, self._others = range(1, self._rank.tp_size), range(1, self._rank.tp_size * self.depth)
        self._voted = False  # since the last call of `keep_step`

    def announce(self, message: Message) -> None:
        with self._in_step(message, self._others):
            pass

    def encode(self, items: Sequence[MediaItem]) -> list[Tensor | Exception]:
        shares, results = share_out([item.cost for item in items], self._rank.tp_size), dict[int, Tensor | Exception]()
        helpers = [rank for rank in self._first_peers if shares[rank]]
        with self._in_step():
            for rank in helpers:
                arrays = {str(index): items[index].data for index in shares[rank]}
                self._mesh.mail.post(Message("encode", [items[index].kind for index in shares[rank]], arrays), [rank])
            results |= zip(shares[0], super().encode([items[index] for index in shares[0]]), strict=True)
            for rank in helpers:
                for index, shape in zip(shares[rank], self._mesh.mail.take(rank).values, strict=True):
                    if isinstance(shape, str):
                        results[index] = EngineError(f"The encoder failed on rank {rank} ({shape}).")
                    else:
                        self._mesh.peers.receive(rows := self._rows(*shape), rank)()
                        results[index] = rows
        return [results[index] for index in range(len(items))]

    def start(self, step: Step, media: Tensor | None, drawn: Tensor | None) -> None:
        if self._mesh.lockstep:
            self._vote(Vote(len(step.positions), self._forward.replays(step)))
        with self._in_step(Message("start", arrays=step.arrays()), self._others):
            if self._rank.pp_rank:
                states = self._handed(self._rows(len(step.positions), self._width)).unflatten(1, (1 + self.tapped, -1))
                media = self._handed(self._media_rows(step)) if step.media else None
                return self._hand_on(step, self._forward(step, states[:, 0].contiguous(), media), media, states[:, 1:])

            if step.media:
                self._mesh.peers.broadcast(media := self._media_rows(step) if media is None else media)
            complete = partial(self._complete, drawn) if min(step.tokens) < 0 else None
            if self.depth == 1:
                return self._compute(step, media, complete)
            self._hand_on(step, self._forward(step, None, media, complete), media)
            return self._expect(step, self._await_return(step))

    def finish(self) -> Tensor:
        with self._in_step(Message("finish"), self._first_peers):
            return super().finish()

    def score(self, start: int, stop: int) -> Tensor:
        with self._in_step(Message("score", [start, stop]), self._first_peers):
            return super().score(start, stop)

    def keep_step(self) -> bool:
        """Join the other engines' step, unless this one has just had its own. Returns whether more may follow."""
        if not self._voted and self._mesh.lockstep and self._mesh.lockstep.awaited:
            self._vote(Vote())
        voted, self._voted = self._voted, False
        return voted

    def leave(self) -> None:
        """The other engines need this one's experts until they are leaving too."""
        while self._mesh.lockstep and not all(vote.leaving for vote in self._vote(Vote(leaving=True))):
            pass

    def follow(self) -> None:
        """Do as rank 0 says, until it says to stop."""
        while (message := self._mesh.mail.take(0)).kind != "stop":
            match message.kind:
                case "encode":
                    self._help_encode(message)
                case "align":
                    self._align(*message.values)
                case "start":
                    self.start(Step.from_arrays(message.arrays), None, None)
                case "pages" if self.mover:
                    self.mover.obey(message)
                case "finish":
                    self.finish()
                case "score":
                    self.score(*message.values)

    @contextlib.contextmanager
    def _in_step(self, announcement: Message | None = None, ranks: Sequence[int] = ()) -> Iterator[None]:
        """After an error in here the ranks no longer agree on what comes next, so it ends them all."""
        try:
            if announcement and self._rank.leads:
                self._mesh.mail.post(announcement, ranks)
            yield
        except Exception as error:
            raise RankError(f"Rank {self._mesh.process.rank} lost step with the others ({error}).") from error

    def _vote(self, vote: Vote) -> list[Vote]:
        assert self._mesh.lockstep
        with self._in_step():
            votes, self._voted = self._mesh.lockstep.round(vote), True
        if any(rows := [each.rows for each in votes]):
            self._align(rows, all(each.replayable for each in votes))
        return votes

    def _align(self, rows: list[int], replayable: bool) -> None:
        with self._in_step(Message("align", [rows, replayable]), self._others):
            self._forward.align(rows, replayable)

    def _help_encode(self, message: Message) -> None:
        inputs = zip(message.values, message.arrays.values(), strict=True)
        results = super().encode([MediaItem(kind, data, 0, b"") for kind, data in inputs])
        shapes = [list(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__ for rows in results]
        self._mesh.mail.post(Message("encoded", shapes), [0])
        for rows in results:
            if isinstance(rows, Tensor):
                self._mesh.peers.send(rows, 0)

    def _complete(self, drawn: Tensor | None, tokens: Tensor) -> None:
        if drawn is not None:
            fill_in(drawn, tokens)
        self._mesh.peers.broadcast(tokens)

    def _handed(self, tensor: Tensor) -> Tensor:
        """One of the peers receives, so that the link between machines carries a single copy."""
        if self._rank.tp_rank == 0:
            self._mesh.onward.receive(tensor, self._rank.pp_rank - 1)()
        self._mesh.peers.broadcast(tensor)
        return tensor

    def _hand_on(self, step: Step, computed: Computed, media: Tensor | None, earlier_taps: Tensor | int = 0) -> None:
        if self._rank.tp_rank:
            return
        hidden, taps = computed.hidden, computed.taps + earlier_taps
        if self._rank.pp_rank + 1 < self.depth:
            for tensor in torch.cat((hidden, taps.flatten(1)), 1), *([] if media is None else [media]):
                self._mesh.onward.send(tensor, self._rank.pp_rank + 1)
            return
        states = torch.cat((hidden[upload([*step.sampled, *step.scored], self.device)], taps.flatten(0, 1)))
        if media is not None and self.decoder.config.aux_layer:
            states = torch.cat((states, media[:, 0]))
        if len(states):
            self._mesh.back.send(states, 0)

    def _await_return(self, step: Step) -> Callable[[], Finished]:
        """The receive is posted at once, so that the pipeline's end never waits on its start."""
        counts = [len(step.sampled), len(step.scored), len(step.positions) * self.tapped]
        counts.append(len(step.media) if self.decoder.config.aux_layer else 0)
        states = self._rows(sum(counts))
        arrived = self._mesh.back.receive(states, self.depth - 1) if len(states) and self._rank.leads else None

        def finished() -> Finished:
            if arrived:
                arrived()
            sampled, scored, taps, aux_states = states.split(counts)
            if wanted := counts[0] + counts[1]:
                self._mesh.peers.broadcast(states[:wanted])
            logits = self.decoder.logits(sampled) if counts[0] else sampled
            taps = taps.view(len(step.positions), self.tapped, taps.shape[1])
            return Finished(logits, scored, aux_states[:, None] if counts[3] else None, taps)

        return finished

    def _rows(self, count: int, width: int | None = None) -> Tensor:
        return self.decoder.ops.empty((count, width or self.decoder.config.hidden), torch.float32)

    def _media_rows(self, step: Step) -> Tensor:
        return self._rows(len(step.media) * (1 + self.decoder.config.deepstack)).unflatten(0, (len(step.media), -1))


def share_out(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's items. The dearest goes first, to the rank with the least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return shares
