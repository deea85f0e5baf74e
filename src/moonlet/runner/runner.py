"""Carries out a step in three moves: `start` queues the decoder, `sample` queues the draw, and `read` waits for it.

A GPU's next step can start before the last one's tokens are read, and a pipeline can start several before it samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from moonlet.chat.guide import Guide
from moonlet.kernels.transfer import Download
from moonlet.prompt import Prompt
from moonlet.runner.draw import draw, draw_each
from moonlet.runner.encodings import Attached, Encodings
from moonlet.runner.executor import Executor
from moonlet.runner.logprobs import PendingLogprobs
from moonlet.runner.sampler import Sampler
from moonlet.runner.step import Step, slot
from moonlet.sampling import Logprobs, SamplingParams
from moonlet.scheduler.scheduler import Chunk

_SCORED_AT_ONCE = 64  # prompt positions whose logits are held together


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    params: SamplingParams  # with the defaults filled in
    stop_tokens: frozenset[int]
    cache_salt: str = ""
    forbidden: Sequence[Sequence[int]] = ()  # runs of tokens
    guide: Guide | None = None
    spoken: bool = False


@dataclass(frozen=True)
class Sample:
    token: int
    logprobs: Logprobs | None
    prompt_logprobs: Sequence[Logprobs] = ()  # with the first sample; from the second prompt token on
    aux_states: Tensor | None = None  # with the first sample of a spoken reply: the states of the prompt's media


# For a chunk that does not sample, None. A failure belongs to that one request.
Result = Sample | Exception | None


@dataclass
class InFlightStep:
    """A step on its way through the three moves. Requests may be removed between them."""

    chunks: Sequence[Chunk]
    step: Step | None = None  # of the chunks that had not failed by the start
    failures: dict[int, Exception] = field(default_factory=dict)
    scored: dict[int, tuple[int, range]] = field(default_factory=dict)  # the first scored row, and the positions
    drawn: dict[int, int] = field(default_factory=dict)  # each request's place in the draw
    tokens: Download | Sequence[int] = ()


@dataclass
class _State:
    request: Request
    tokens: list[int]  # the last may still be on the device, and is then written as `Step.tokens` says
    sampler: Sampler
    media: Attached
    position_shift: float  # position minus index, for tokens past the prompt
    scored: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    logprobs: PendingLogprobs | None = None
    aux_states: Tensor | None = None


class Runner:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.encodings = executor, Encodings(executor.encode, executor.decoder.config)
        self._states: dict[int, _State] = {}
        self._unread: Tensor | None = None
        self.overlaps = executor.decoder.ops.asynchronous  # a draw may be read after the next start

    def add(self, id: int, request: Request) -> None:
        prompt = request.prompt
        shift = 0.0 if prompt.positions is None else float(prompt.positions.max()) + 1 - len(prompt.tokens)
        sampler = Sampler(request.params, prompt.tokens, request.stop_tokens, request.forbidden, request.guide)
        self._states[id] = _State(request, list(prompt.tokens), sampler, Attached(prompt.spans), shift)

    def remove(self, id: int) -> None:
        del self._states[id]

    def start(self, flight: InFlightStep) -> None:
        pairs = [(self._states[chunk.request], chunk) for chunk in flight.chunks]
        if with_media := [(state.media, chunk) for state, chunk in pairs if state.media.spans]:
            self.encodings.prepare(with_media)
        running, tokens, media_rows, media, scored_rows = [], list[int](), list[int](), list[Tensor](), list[int]()
        for state, chunk in pairs:
            try:
                places, pieces = self.encodings.take(state.media, chunk) if state.media.held else ([], [])
            except Exception as error:
                flight.failures[chunk.request] = error
                continue
            media_rows += (len(tokens) + place for place in places)
            media += pieces
            if state.request.params.prompt_logprobs is not None:
                # Position i scores token i + 1. After a preemption, some have been scored already.
                positions = range(state.scored, min(chunk.stop, len(state.request.prompt.tokens) - 1))
                flight.scored[chunk.request] = len(scored_rows), positions
                scored_rows += (len(tokens) + position - chunk.start for position in positions)
                state.scored += len(positions)
            running.append((state, chunk))
            tokens += state.tokens[chunk.start : chunk.stop]
        if running:
            step = Step([chunk for _, chunk in running], self._positions(running), tokens, media_rows, scored_rows)
            self.executor.start(step, torch.cat(media) if media else None, self._unread)
            flight.step = step

    def sample(self, flight: InFlightStep) -> None:
        """The flight before this one must have been read."""
        if flight.step is None:
            return
        logits, rows, scores = self.executor.finish(), [], []
        sampled = {chunk.request: row for row, chunk in enumerate(c for c in flight.step.chunks if c.samples)}
        for chunk in flight.step.chunks:
            if not (state := self._states.get(chunk.request)):
                continue
            try:
                if chunk.request in flight.scored:
                    self._score(state, *flight.scored[chunk.request])
                if chunk.samples:
                    scores.append(state.sampler.scores(row := logits[sampled[chunk.request]]))
                    rows.append((state, chunk, row))
            except Exception as error:
                flight.failures[chunk.request] = error
        if not rows:
            return

        rules = [state.sampler.rule() for state, _, _ in rows]
        drawn: Tensor | list[int]
        if self.overlaps:
            drawn = self._unread = draw(scores, rules)
            flight.tokens = Download(drawn)
        else:  # just after a step has flushed the processor's caches, each call to torch takes some 30 µs
            drawn = flight.tokens = draw_each(scores, rules)
        for place, (state, chunk, row) in enumerate(rows):
            request = state.request
            flight.drawn[chunk.request] = place
            state.tokens.append(-1 - place)
            if request.params.logprobs is not None:
                state.logprobs = PendingLogprobs(row[None], drawn[place : place + 1], request.params.logprobs)
            if request.spoken and chunk.stop == len(request.prompt.tokens):
                places = (index for span in request.prompt.spans for index in range(span.start, span.stop))
                state.aux_states = self.executor.aux_states([slot(chunk.pages, index) for index in places])

    def read(self, flight: InFlightStep) -> list[tuple[Chunk, Result]]:
        """The results of the requests that are still here."""
        tokens = flight.tokens.lists()[0] if isinstance(flight.tokens, Download) else flight.tokens
        self._unread, results = None, list[tuple[Chunk, Result]]()
        for chunk in flight.chunks:
            if state := self._states.get(chunk.request):
                try:
                    place = flight.drawn.get(chunk.request)
                    result = flight.failures.get(chunk.request) if place is None else _sample(state, tokens[place])
                except Exception as error:
                    result = error
                results.append((chunk, result))
        return results

    def _positions(self, pairs: Sequence[tuple[_State, Chunk]]) -> np.ndarray:
        counted = [index + state.position_shift for state, chunk in pairs for index in range(chunk.start, chunk.stop)]
        axes, row = self.executor.decoder.config.rotary.axis_count, 0
        positions = np.array(counted, np.float32)[:, None]
        positions = positions if axes == 1 else positions.repeat(axes, 1)
        for state, chunk in pairs:
            if (given := state.request.prompt.positions) is not None and chunk.start < len(given):
                piece = given[chunk.start : chunk.stop]
                positions[row : row + len(piece)] = piece
            row += chunk.stop - chunk.start
        return positions

    def _score(self, state: _State, first_row: int, positions: range) -> None:
        request = state.request
        for done in range(0, len(positions), _SCORED_AT_ONCE):
            tokens = [request.prompt.tokens[position + 1] for position in positions[done : done + _SCORED_AT_ONCE]]
            logits = self.executor.score(first_row + done, first_row + done + len(tokens))
            state.prompt_logprobs += PendingLogprobs(logits, tokens, request.params.prompt_logprobs or 0).read()


def _sample(state: _State, token: int) -> Sample:
    state.sampler.accept(token)
    state.tokens[-1] = token
    sample = Sample(
        token, state.logprobs.read()[0] if state.logprobs else None, state.prompt_logprobs, state.aux_states
    )
    state.prompt_logprobs, state.aux_states = [], None
    return sample
