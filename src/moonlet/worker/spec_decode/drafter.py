"""What a way of guessing a reply's next tokens provides."""

from collections.abc import Sequence
from typing import Protocol

from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextChunk, TextSequence

_PRIOR_WEIGHT = 4  # in trials
_MEMORY = 0.97  # the weight that a trial keeps at each later one


class Drafter(Protocol):
    def chances(self, sequence: TextSequence) -> Sequence[float]:
        """For each token that it could draft now, how likely it is to be accepted if those before it are."""

    def propose(self, chunks: Sequence[TextChunk]) -> None:
        """Fill in the `drafts` of these chunks' sequences, whose lengths are settled and whose pages are claimed."""

    def observe(self, chunks: Sequence[TextChunk], step: Step, accepted: Sequence[tuple[int, int]]) -> None:
        """After each step of the model and all its draws. Of each draft, `accepted` has the hits and the length."""


class Acceptance:
    """The recent share of hits in each of several kinds of trial."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances, self._priors = [*priors], priors
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)

    def record(self, kind: int, hit: bool) -> None:
        self._hits[kind] = self._hits[kind] * _MEMORY + hit
        self._trials[kind] = self._trials[kind] * _MEMORY + 1
        self._update(kind)

    def fade(self, share: float) -> None:
        """Back toward the priors, so that what is no longer tried is tried again some day."""
        for kind in range(len(self._priors)):
            self._hits[kind] *= share
            self._trials[kind] *= share
            self._update(kind)

    def _update(self, kind: int) -> None:
        hits = self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]
        self.chances[kind] = hits / (self._trials[kind] + _PRIOR_WEIGHT)
