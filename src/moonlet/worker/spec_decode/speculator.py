"""Speculative decoding: a step also computes guesses at the next tokens, and so may yield several.

Each token is still drawn from the model's own logits, with the reply's own random number. A draft only decides
whether the next row of logits is of any use. So drafts change no token, sampled or greedy.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from moonlet.scheduler.scheduler import Scheduler
from moonlet.worker.spec_decode.drafter import Drafter
from moonlet.worker.spec_decode.tuner import Tuner
from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextChunk, TextSequence

_FORCED_CHANCE = 0.98  # a grammar fixes the text, and nearly always its tokens
_HOPELESS = 0.25  # a first chance that no measured cost makes worth the tuner's time


class DraftStats(NamedTuple):
    """By the position in a draft: how many tokens were verified, and how many accepted."""

    verified: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()


class Proposal(NamedTuple):
    chunks: Sequence[TextChunk]  # all those of the step
    drafts: list[tuple[TextChunk, list[int]]]
    started_at: float


class Speculator:
    def __init__(self, drafter: Drafter, most: int, rows: int) -> None:
        """A draft has at `most` so many tokens, and a replayed step so many `rows`."""
        self.drafter, self._most, self._rows, self.tuner = drafter, most, rows, Tuner()
        self.stats = DraftStats((0,) * most, (0,) * most)

    def plan(self, scheduler: Scheduler[TextSequence]) -> None:
        """Before a step is scheduled, give each sequence room for its draft. While prompts are waiting, none."""
        running, hopeful = scheduler.running, {}
        loaded = scheduler.waiting or any(len(each.tokens) - each.computed > 1 for each in running)
        for sequence in running:
            if not (sequence.sampling or sequence.held):
                sequence.drafts = []
                chances = () if loaded or len(running) >= self._rows else self._chances(sequence)
                if chances and chances[0] > _HOPELESS:
                    hopeful[sequence] = chances
        if hopeful:
            streams = -(-len(running) // scheduler.limits.pp_size)
            widths = self.tuner.widths([*hopeful.values()], streams, self._rows - len(running))
            for sequence, width in zip(hopeful, widths, strict=True):
                sequence.drafts = [0] * width

    def propose(self, chunks: Sequence[TextChunk]) -> Proposal:
        started_at, drafting, guessing = time.perf_counter(), [chunk for chunk in chunks if chunk.samples > 1], []
        for chunk in drafting:
            if forced := _forced(chunk.sequence):
                chunk.sequence.drafts = [*forced[: chunk.samples - 1]]
            else:
                guessing.append(chunk)
        if guessing:
            self.drafter.propose(guessing)
        return Proposal(chunks, [(chunk, [*chunk.sequence.drafts]) for chunk in drafting], started_at)

    def conclude(self, proposal: Proposal, step: Step) -> None:
        """Once all of a step's tokens are drawn."""
        outcomes = []
        for (sequence, start, *_), draft in proposal.drafts:
            drawn = sequence.tokens[start + 1 :]
            hits = sum(guess == token for guess, token in zip(draft, drawn, strict=False))  # a miss is the last drawn
            self.stats = DraftStats(_counted(self.stats.verified, len(draft)), _counted(self.stats.accepted, hits))
            if len(drawn) > hits:  # else the reply ended or was held, which says nothing about the draft
                outcomes.append((hits, len(draft)))
        self.drafter.observe(proposal.chunks, step, outcomes)
        if (rows := len(step.positions)) == sum(step.samples):
            self.tuner.measure(len(step.samples), rows, time.perf_counter() - proposal.started_at)

    def _chances(self, sequence: TextSequence) -> Sequence[float]:
        own, forced = self.drafter.chances(sequence), _forced(sequence)
        chances = [_FORCED_CHANCE] * len(forced) if forced else own
        return chances[: min(self._most, sequence.max_length - len(sequence.tokens) - 1)]


def _forced(sequence: TextSequence) -> Sequence[int]:
    return sequence.sampler.allowed.forced if sequence.sampler.allowed else ()


def _counted(counts: tuple[int, ...], positions: int) -> tuple[int, ...]:
    return tuple(count + (position < positions) for position, count in enumerate(counts))
