"""Drafting with an EAGLE-3 network. It lives on rank 0, and its cache lies in the same pages as the model's."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.transfer import upload
from moonlet.models.eagle3 import Eagle3
from moonlet.worker.executor import Executor
from moonlet.worker.forward import Capacity, Forward
from moonlet.worker.spec_decode.drafter import Acceptance
from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextChunk, TextSequence

_PRIOR = 0.8  # published drafts reach 0.7 to 0.85 at each position
_FADING = 0.998  # in a step


class EagleDrafter:
    def __init__(self, draft: Eagle3, executor: Executor, capacity: Capacity, replay: bool, most: int) -> None:
        self._draft, self._executor, self._forward = draft, executor, Forward(draft, capacity, replay)
        if executor.mover:
            executor.mover.pages.add(self._forward.page_views)
        self._acceptance = Acceptance([_PRIOR] * most)  # by the position in a draft
        # The draft's output at a sequence's last token but one, from which its first guess follows.
        self._states: WeakKeyDictionary[TextSequence, Tensor] = WeakKeyDictionary()

    def chances(self, sequence: TextSequence) -> Sequence[float]:
        return self._acceptance.chances if sequence in self._states else ()

    def propose(self, chunks: Sequence[TextChunk]) -> None:
        """The longest drafts come first, so that those which go on are always the first rows."""
        chunks = sorted(chunks, key=lambda chunk: -chunk.samples)
        sequences, new_pages = [chunk.sequence for chunk in chunks], Step.of(chunks, np.empty(0)).new_pages
        states = torch.stack([self._states[sequence] for sequence in sequences])
        guesses = [self._draft.guess(states)]
        for depth in range(1, len(sequences[0].drafts)):
            count = sum(len(sequence.drafts) > depth for sequence in sequences)
            rows, stops = [each.row for each in sequences[:count]], [chunk.start + depth for chunk in chunks[:count]]
            starts = [stop - 1 for stop in stops]
            step = Step(rows, starts, stops, [1] * count, new_pages if depth == 1 else (), _positions(stops))
            states = self._run(step, guesses[-1][:count], self._draft.fed_back(states[:count]))
            guesses.append(self._draft.guess(states))
        by_depth = [each.tolist() for each in guesses]
        for row, sequence in enumerate(sequences):
            sequence.drafts = [tokens[row] for tokens in by_depth[: len(sequence.drafts)]]

    def observe(self, chunks: Sequence[TextChunk], step: Step, accepted: Sequence[tuple[int, int]]) -> None:
        """Take the model's step too, with its true states. What rejected rows leave in the cache is never read."""
        self._acceptance.fade(_FADING)
        for hits, length in accepted:
            for position in range(min(hits + 1, length)):
                self._acceptance.record(position, position < hits)

        following, last_rows = list[int](), {}
        for sequence, start, stop, samples, *_ in chunks:
            known = sequence.tokens[start + 1 : stop + 1]
            if samples and known and not sequence.ended:
                last_rows[sequence] = len(following) + len(known) - 1
            following += [*known, *[0] * (stop - start - len(known))]
        step = step._replace(positions=_positions(step.lengths), tokens=(), media=(), scored=())
        tokens = upload(following, self._executor.device).clamp(min=0)
        states = self._run(step, tokens, self._draft.fuse(self._executor.taps))
        self._states |= {sequence: states[row].clone() for sequence, row in last_rows.items()}

    def _run(self, step: Step, tokens: Tensor, states: Tensor) -> Tensor:
        return self._draft.states(self._forward(step, self._draft.inputs(tokens, states)).hidden)


def _positions(lengths: Sequence[int]) -> np.ndarray:
    return np.array(lengths, np.float32)[:, None] - 1
