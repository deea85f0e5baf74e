"""What a method of drafting provides to the scheduler, the proposer for a draft model, and the choice of two."""

from collections import abc
from itertools import accumulate
from operator import mul
from typing import Protocol

from moonlet.scheduler.output import PROPOSED
from moonlet.scheduler.sequence import Sequence

_PRIOR_TRIALS = 4  # A prior counts like this many trials.
_TRIAL_DECAY = 0.97  # A trial keeps this much of its weight at each later one.
_DRAFT_MODEL_PRIOR = 0.8  # Published draft models reach 0.7 to 0.85 at each position.
_STEP_DECAY = 0.998

Outcomes = abc.Mapping[int, tuple[int, int]]  # The accepted tokens and the length of each draft, by sequence id.


class Proposer(Protocol):
    def probabilities(self, sequence: Sequence) -> abc.Sequence[float]:
        """For each token that it could draft now, how likely it is to be accepted if those before it are."""

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        """Returns the first `count` of those tokens."""

    def observe(self, outcomes: Outcomes) -> None:
        """It is called after each step."""

    def forget(self, sequence_id: int) -> None: ...


class AcceptanceRates:
    """The recent share of accepted tokens in each of several kinds of trial."""

    def __init__(self, priors: abc.Sequence[float]) -> None:
        self.rates = list(priors)
        self._priors = priors
        self._accepted = [0.0] * len(priors)
        self._trials = [0.0] * len(priors)

    def record(self, kind: int, accepted: bool) -> None:
        self._accepted[kind] = self._accepted[kind] * _TRIAL_DECAY + accepted
        self._trials[kind] = self._trials[kind] * _TRIAL_DECAY + 1
        self._update(kind)

    def decay(self, factor: float) -> None:
        """Moves the rates back toward the priors, so that what is no longer tried is tried again some day."""
        for kind in range(len(self._priors)):
            self._accepted[kind] *= factor
            self._trials[kind] *= factor
            self._update(kind)

    def _update(self, kind: int) -> None:
        accepted = self._accepted[kind] + _PRIOR_TRIALS * self._priors[kind]
        self.rates[kind] = accepted / (self._trials[kind] + _PRIOR_TRIALS)


class DraftModelProposer:
    """It only reserves places. The draft model fills them on the device, at the start of the step."""

    def __init__(self, max_tokens: int) -> None:
        self._by_position = AcceptanceRates([_DRAFT_MODEL_PRIOR] * max_tokens)

    def probabilities(self, sequence: Sequence) -> abc.Sequence[float]:
        return self._by_position.rates

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        return [PROPOSED] * count

    def observe(self, outcomes: Outcomes) -> None:
        self._by_position.decay(_STEP_DECAY)
        for num_accepted, length in outcomes.values():
            for position in range(min(num_accepted + 1, length, len(self._by_position.rates))):
                self._by_position.record(position, position < num_accepted)

    def forget(self, sequence_id: int) -> None:
        pass


class BestProposer:
    """Gives each sequence the draft that promises the most tokens.

    A draft model does best on new text, and n-grams on text that is copied, where their drafts are much longer.
    """

    def __init__(self, *proposers: Proposer) -> None:
        self._proposers = proposers
        self._chosen: dict[int, Proposer] = {}

    def probabilities(self, sequence: Sequence) -> abc.Sequence[float]:
        offers = {proposer: proposer.probabilities(sequence) for proposer in self._proposers}
        best = max(offers, key=lambda proposer: sum(accumulate(offers[proposer], mul)))
        self._chosen[sequence.id] = best
        return offers[best]

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        return self._chosen[sequence.id].propose(sequence, count)

    def observe(self, outcomes: Outcomes) -> None:
        for proposer in self._proposers:
            proposer.observe({id: outcome for id, outcome in outcomes.items() if self._chosen.get(id) is proposer})

    def forget(self, sequence_id: int) -> None:
        self._chosen.pop(sequence_id, None)
        for proposer in self._proposers:
            proposer.forget(sequence_id)
