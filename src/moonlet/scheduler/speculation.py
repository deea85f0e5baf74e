"""Speculative decoding: a step also computes draft tokens, and so may yield several tokens for a sequence.

Every token is still sampled from the model's own logits, with the random number of its position. A draft token only
decides whether the next row of logits is of any use. So drafts change no token, sampled or greedy.
"""

import time
from collections import Counter, abc
from typing import NamedTuple

from moonlet.scheduler.output import ModelOutput, SchedulerOutput
from moonlet.scheduler.proposer import Outcomes, Proposer
from moonlet.scheduler.sequence import Sequence
from moonlet.scheduler.tuner import Tuner

_FORCED_PROBABILITY = 0.98  # A grammar fixes the text, and nearly always its tokens.
_MIN_PROBABILITY = 0.25  # No measured cost makes a draft with a less likely first token worth the tuner's time.


class DraftStats(NamedTuple):
    """How many draft tokens were verified and how many accepted, by their position in the draft."""

    verified: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()


class DraftPlanner:
    """Chooses the draft tokens of each step, and learns from how they fare."""

    def __init__(self, proposer: Proposer, max_tokens: int, max_rows: int) -> None:
        """A draft has up to `max_tokens`, and a step with drafts up to `max_rows`."""
        self.proposer = proposer
        self.tuner = Tuner()
        self.stats = DraftStats((0,) * max_tokens, (0,) * max_tokens)
        self._max_tokens = max_tokens
        self._max_rows = max_rows
        self._num_sampled: Counter[int] = Counter()  # The tokens of each sequence so far in the oldest step.
        self._last_step_ended_at = 0.0

    def propose(self, decoding: abc.Sequence[Sequence], num_running: int, batch_size: int) -> dict[int, list[int]]:
        """Returns the drafts of the sequences that are about to decode, by id."""
        if num_running >= self._max_rows:
            return {}
        candidates = {}
        for sequence in decoding:
            probabilities = self._probabilities(sequence)
            if probabilities and probabilities[0] > _MIN_PROBABILITY:
                candidates[sequence] = probabilities
        if not candidates:
            return {}
        widths = self.tuner.widths(list(candidates.values()), batch_size, self._max_rows - num_running)
        return {
            sequence.id: list(_forced_tokens(sequence)[:width]) or self.proposer.propose(sequence, width)
            for sequence, width in zip(candidates, widths, strict=True)
            if width
        }

    def observe(self, output: SchedulerOutput, result: ModelOutput) -> None:
        if output.num_draft_tokens:
            self._num_sampled.update({id: len(tokens) for id, tokens in result.tokens.items()})
        if result.partial:
            return
        self.proposer.observe(self._count_outcomes(output) if output.num_draft_tokens else {})

        # Steps that overlap are timed from the end of one to the end of the next.
        now = time.perf_counter()
        seconds = now - max(output.created_at, self._last_step_ended_at)
        self._last_step_ended_at = now
        if all(chunk.num_logits == chunk.stop - chunk.start for chunk in output.chunks):
            batch_size = len(output.chunks)
            self.tuner.measure(batch_size, batch_size + output.num_draft_tokens, seconds)

    def forget(self, sequence_id: int) -> None:
        self.proposer.forget(sequence_id)

    def _count_outcomes(self, output: SchedulerOutput) -> Outcomes:
        outcomes = {}
        for chunk in output.chunks:
            length = chunk.num_logits - 1
            num_accepted = self._num_sampled[chunk.sequence_id] - 1
            if length > 0 and num_accepted >= 0:  # A sequence that was paused or cancelled verified nothing.
                outcomes[chunk.sequence_id] = num_accepted, length
                verified = _add_one(self.stats.verified, length)
                self.stats = DraftStats(verified, _add_one(self.stats.accepted, num_accepted))
        self._num_sampled.clear()
        return outcomes

    def _probabilities(self, sequence: Sequence) -> abc.Sequence[float]:
        probabilities = self.proposer.probabilities(sequence)  # It learns from each call, so it is always asked.
        if forced := _forced_tokens(sequence):
            probabilities = [_FORCED_PROBABILITY] * len(forced)
        return probabilities[: min(self._max_tokens, sequence.max_length - sequence.num_tokens - 1)]


def _forced_tokens(sequence: Sequence) -> abc.Sequence[int]:
    return sequence.forced_tokens[sequence.num_placeholders :]


def _add_one(counts: tuple[int, ...], num_positions: int) -> tuple[int, ...]:
    return tuple(count + 1 if position < num_positions else count for position, count in enumerate(counts))
