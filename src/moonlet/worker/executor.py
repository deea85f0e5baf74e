"""The network and its caches, as the runner sees them. It knows steps, and nothing of requests."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.distributed.messages import Message
from moonlet.inputs.prompt import MediaItem
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.models.family import Network
from moonlet.worker.forward import Capacity, Forward
from moonlet.worker.rehearsal import rehearse_rest
from moonlet.worker.step import Step
from moonlet.worker.tiers.mover import Mover


class Finished(NamedTuple):
    logits: Tensor  # of the sampled rows
    scored: Tensor | None  # the final states of the scored rows
    media: Tensor | None  # `[media rows, 1 + deepstack, hidden]`, with the auxiliary states first
    taps: Tensor


class Executor:
    """Up to `depth` steps may have been started and not finished. They finish in order."""

    depth = 1
    mover: Mover | None = None  # if the prefix cache has slower tiers

    def __init__(self, network: Network, capacity: Capacity, replay: bool) -> None:
        self.decoder, self.device, self._network = network.decoder, network.decoder.ops.device, network
        rehearse_rest(network)
        self._forward = Forward(self.decoder, capacity, replay, self.decoder.rank.pp_rank == 0, network.taps)
        self.tapped, self.taps = len(network.taps), torch.empty(0)  # the latter of the step last finished
        # Auxiliary states lie in the slots of their tokens, so that they come with a prefix hit.
        slots = capacity.pages * PAGE_SIZE if network.speech else 0
        self._aux_states = self.decoder.ops.empty((slots, self.decoder.config.hidden), torch.float32)
        self._started: deque[tuple[list[int], Callable[[], Finished]]] = deque()  # with the media's slots
        self._scored: Tensor | None = None

    @property
    def page_views(self) -> list[Tensor]:
        """All that a prefix hit brings."""
        states = self._aux_states.view(-1, PAGE_SIZE * self.decoder.config.hidden)
        return self._forward.page_views + [states] * (len(states) > 0 and self.decoder.rank.leads)

    def announce(self, message: Message) -> None:
        """To the other ranks, if this is the first of several."""

    def encode(self, items: Sequence[MediaItem]) -> list[Tensor | Exception]:
        results: list[Tensor | Exception] = []
        for item in items:
            try:
                results.append(self._network.encode(item))
            except Exception as error:
                results.append(error)
        return results

    def start(self, step: Step, media: Tensor | None, drawn: Tensor | None) -> None:
        """`drawn` is the last draw, if the step refers to it."""
        self._compute(step, media, None if drawn is None else partial(fill_in, drawn))

    def finish(self) -> Tensor:
        """The logits of the oldest step's sampled rows. They, and `score`, are valid until the next step starts."""
        slots, result = self._started.popleft()
        logits, self._scored, media, self.taps = result()
        if media is not None and self._network.speech:
            self._aux_states[upload(slots, self.device)] = media[:, 0]
        return logits

    def score(self, start: int, stop: int) -> Tensor:
        """The logits of some of the scored rows of the step last finished."""
        assert self._scored is not None
        return self.decoder.logits(self._scored[start:stop])

    def aux_states(self, slots: Sequence[int]) -> Tensor:
        return self._aux_states[upload(slots, self.device)]

    def _compute(self, step: Step, media: Tensor | None, complete: Callable[[Tensor], None] | None) -> None:
        hidden, logits, taps = self._forward(step, None, media, complete)
        finished = Finished(logits, hidden[upload(step.scored, self.device)] if step.scored else None, media, taps)
        self._expect(step, lambda: finished)

    def _expect(self, step: Step, result: Callable[[], Finished]) -> None:
        slots = self._forward.page_table.slots(step) if step.media else []
        self._started.append(([slots[row] for row in step.media], result))


def fill_in(drawn: Tensor, tokens: Tensor) -> None:
    tokens.copy_(torch.where(tokens < 0, drawn[(-1 - tokens).clamp(min=0)], tokens))
