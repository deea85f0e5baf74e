"""Carries out a step in three moves: `start` queues the decoder, `sample` queues the draw, and `read` waits for it.

A GPU's next step can start before the last one's tokens are read, and a pipeline can start several before it samples.
With drafts, `verify` and `read` then take turns for as long as a draft comes true.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from moonlet.common.sampling import Logprobs
from moonlet.kernels.transfer import Download, upload
from moonlet.worker.draw import draw, draw_each
from moonlet.worker.encodings import Encodings
from moonlet.worker.executor import Executor
from moonlet.worker.logprobs import PendingLogprobs
from moonlet.worker.page_table import slot
from moonlet.worker.sampler import adjust
from moonlet.worker.spec_decode.speculator import Proposal, Speculator
from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextChunk, TextSequence

_SCORED_AT_ONCE = 64  # prompt positions whose logits are held together


@dataclass
class InFlightStep:
    """A step on its way through the three moves. Sequences may end between them."""

    chunks: Sequence[TextChunk]  # after the start, those that are still to be reported as complete
    failures: dict[TextSequence, Exception] = field(default_factory=dict)
    scored: list[tuple[TextSequence, int, range]] = field(default_factory=list)  # the first scored row, and positions
    drawn: Sequence[TextChunk] = ()  # in the order of the draw
    rows: Sequence[int] = ()  # their places among the step's logits
    tokens: Download | Sequence[int] = ()
    logprobs: tuple[list[int], PendingLogprobs] | None = None  # for the sequences with these ids
    unconcluded: tuple[Proposal, Step] | None = None  # for the speculator


class Runner:
    def __init__(self, executor: Executor, speculator: Speculator | None = None) -> None:
        self.executor, self.encodings = executor, Encodings(executor.encode, executor.decoder.config)
        self._unread: Tensor | None = None
        self._logits = torch.empty(0)
        self.speculator = speculator
        # A draw may be read after the next start. Not so with drafts, which need its values.
        self.overlaps = executor.decoder.ops.platform.gpu_kernels and not speculator

    def start(self, flight: InFlightStep) -> None:
        prefills = [chunk for chunk in flight.chunks if chunk.start < chunk.sequence.prompt_length]
        for chunk in prefills:
            chunk.sequence.scheduled_at = chunk.sequence.scheduled_at or time.monotonic()
        if with_media := [(chunk.sequence.attached, chunk) for chunk in prefills if chunk.sequence.media]:
            self.encodings.prepare(with_media)
        proposal = self.speculator.propose(flight.chunks) if self.speculator else None
        running, tokens, media_rows, media, scored_rows = [], list[int](), list[int](), list[Tensor](), list[int]()
        for chunk in flight.chunks:
            sequence = chunk.sequence
            if sequence.attached.held:
                try:
                    places, pieces = self.encodings.take(sequence.attached, chunk)
                except Exception as error:
                    flight.failures[sequence] = error
                    continue
                media_rows += (len(tokens) + place for place in places)
                media += pieces
            if sequence.unscored:  # after a preemption, some have been scored already
                count = max(0, chunk.stop - sequence.unscored.start)
                positions, sequence.unscored = sequence.unscored[:count], sequence.unscored[count:]
                flight.scored.append((sequence, len(scored_rows), positions))
                scored_rows += (len(tokens) + position - chunk.start for position in positions)
            running.append(chunk)
            tokens += sequence.tokens[chunk.start : chunk.stop]
            if chunk.samples > 1:
                tokens += sequence.drafts
        flight.chunks = running
        if running:
            step = Step.of(running, self._positions(running, len(prefills)), tokens, media_rows, scored_rows)
            self.executor.start(step, torch.cat(media) if media else None, self._unread)
            flight.unconcluded = proposal and (proposal._replace(chunks=running), step)

    def sample(self, flight: InFlightStep) -> None:
        """The flight before this one must have been read."""
        if not flight.chunks:
            return
        self._logits = self.executor.finish()
        for sequence, first_row, positions in flight.scored:
            if not sequence.ended:
                self._score(sequence, first_row, positions)
        rows = [0, *accumulate(chunk.samples for chunk in flight.chunks if chunk.samples)][:-1]
        flight.chunks = [c._replace(stop=c.start + 1) if c.samples > 1 else c for c in flight.chunks]
        self._draw(flight, [chunk for chunk in flight.chunks if chunk.samples], rows)

    def verify(self, flight: InFlightStep) -> None:
        """Draw one more token for each sequence whose last was its draft. If there is none, the step is over."""
        assert self.speculator and flight.unconcluded
        chunks, rows = [], []
        for row, chunk in zip(flight.rows, flight.drawn, strict=True):
            if (drafts := chunk.sequence.drafts) and drafts.pop(0) == chunk.sequence.tokens[-1]:
                chunks.append(chunk._replace(start=chunk.stop, stop=chunk.stop + 1))
                rows.append(row + 1)
            else:
                chunk.sequence.rewind()
        flight.chunks, flight.failures = chunks, {}
        self._draw(flight, chunks, rows)
        if not chunks:
            (proposal, step), flight.unconcluded = flight.unconcluded, None
            flight.chunks = proposal.chunks  # a failure is theirs
            self.speculator.conclude(proposal, step)
            flight.chunks = ()

    def read(self, flight: InFlightStep) -> tuple[Sequence[int], dict[int, Logprobs]]:
        """The tokens of `flight.drawn`, and the log-probabilities of those sequences that want them, by id."""
        self._unread = None
        tokens = flight.tokens.lists()[0] if isinstance(flight.tokens, Download) else flight.tokens
        return tokens, dict(zip(flight.logprobs[0], flight.logprobs[1].read(), strict=True)) if flight.logprobs else {}

    def _draw(self, flight: InFlightStep, chunks: Sequence[TextChunk], rows: Sequence[int]) -> None:
        if any(chunk.sequence.ended or chunk.sequence.held for chunk in chunks):
            for chunk in chunks:
                if chunk.sequence.held:
                    chunk.sequence.rewind()
            kept = {row: c for row, c in zip(rows, chunks, strict=True) if not (c.sequence.ended or c.sequence.held)}
            chunks, rows = [*kept.values()], [*kept]
        flight.drawn, flight.rows, flight.tokens, flight.logprobs = chunks, rows, (), None
        if not chunks:
            return
        sequences, logits = [chunk.sequence for chunk in chunks], self._logits
        if len(rows) < len(logits):
            logits = logits[rows[0] : rows[0] + 1] if len(rows) == 1 else logits[upload(rows, logits.device)]
        asking = {row: count for row, each in enumerate(sequences) if (count := each.params.logprobs) is not None}
        if asking:  # they are the model's own, so they come before the samplers change the logits
            askers = upload([*asking], logits.device)
            logprobs = logits[askers].log_softmax(1)
        samplers = [sequence.sampler for sequence in sequences]
        adjust(logits, samplers)
        rules = [sampler.rule() for sampler in samplers]
        drawn: Tensor | list[int]
        if self.overlaps or not logits.is_cpu:
            drawn = self._unread = draw(logits, rules, self.executor.decoder.ops)
            flight.tokens = Download(drawn)
        else:  # just after a step has flushed the processor's caches, each call to torch takes some 30 µs
            drawn = flight.tokens = draw_each(logits, rules)
        if asking:
            tokens = drawn[askers] if isinstance(drawn, Tensor) else [drawn[row] for row in asking]
            ids = [sequences[row].id for row in asking]
            flight.logprobs = ids, PendingLogprobs(logprobs, tokens, [*asking.values()])

        for place, (sequence, _, stop, _, pages, _) in enumerate(chunks):
            sequence.append(-1 - place)
            if sequence.voice and stop == sequence.prompt_length:
                # Of a prompt that is read only in part, the talker keeps no more than that part either.
                places = (min(index, stop - 1) for span in sequence.media for index in range(span.start, span.stop))
                sequence.aux_states = self.executor.aux_states([slot(pages, index) for index in places])

    def _positions(self, chunks: Sequence[TextChunk], prefills: int) -> np.ndarray:
        counted = [
            index + chunk.sequence.position_shift for chunk in chunks for index in range(chunk.start, chunk.stop)
        ]
        axes, row = self.executor.decoder.config.rotary.axis_count, 0
        positions = np.array(counted, np.float32)[:, None]
        positions = positions if axes == 1 else positions.repeat(axes, 1)
        for chunk in chunks if prefills else ():
            if (given := chunk.sequence.prompt.positions) is not None and chunk.start < len(given):
                piece = given[chunk.start : chunk.stop]
                positions[row : row + len(piece)] = piece
            row += chunk.stop - chunk.start
        return positions

    def _score(self, sequence: TextSequence, first_row: int, positions: range) -> None:
        """Position i scores token i + 1."""
        for done in range(0, len(positions), _SCORED_AT_ONCE):
            tokens = [sequence.tokens[position + 1] for position in positions[done : done + _SCORED_AT_ONCE]]
            values = self.executor.score(first_row + done, first_row + done + len(tokens)).log_softmax(1)
            alternatives = [sequence.params.prompt_logprobs or 0] * len(tokens)
            sequence.prompt_logprobs += PendingLogprobs(values, tokens, alternatives).read()
