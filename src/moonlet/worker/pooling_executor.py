"""Runs a decoder that pools. It has no LM head, so what the other decoders sample from is its final states."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from moonlet.kernels.transfer import upload
from moonlet.models.pooling.heads import Dense, apply_head
from moonlet.worker.executor import Executor
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.step_builder import PendingStep

_END = 0  # The scheduler ends a sequence when it gets a token, whichever that is.


class PoolingExecutor(Executor):
    def __init__(self, workers: WorkerGroup, head: Sequence[Dense]) -> None:
        super().__init__(workers)
        self.overlaps = False  # Nothing follows a prompt, so no step waits for another's tokens.
        self.pooled: dict[int, NDArray[Any]] = {}  # The stage takes each sequence's result from here.
        self._head = head

    def sample(self, step: PendingStep) -> None:
        if step.model_input is None:
            return
        self._finish_forward(step)
        assert step.forward_output
        runs = step.unsampled
        step.unsampled = []
        if not runs:
            return
        states = step.forward_output.logits
        last_states = states[upload([run.first_row for run in runs], states.device)].cpu()
        for run, state in zip(runs, last_states, strict=True):
            self.pooled[run.sequence_id] = apply_head(self._head, state)
            step.output.tokens[run.sequence_id] = [_END]
