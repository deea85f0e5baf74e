"""Carries out a plan: encode media, run the decoder, sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from moonlet.cache import LruCache
from moonlet.chat.guide import Guide
from moonlet.errors import EngineError
from moonlet.prompt import MediaItem, Prompt, Span
from moonlet.runner.forward import Forward, MediaRows
from moonlet.runner.sampler import Sampler, logprobs_of
from moonlet.sampling import Logprobs, SamplingParams
from moonlet.scheduler.scheduler import Chunk

_ENCODER_CACHE_BYTES = 256 * 2**20
_SCORED_AT_ONCE = 64  # prompt positions whose logits are held together


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    params: SamplingParams  # with the defaults filled in
    stop_tokens: frozenset[int]
    cache_salt: str = ""
    forbidden: Sequence[Sequence[int]] = ()  # runs of tokens
    guide: Guide | None = None


@dataclass(frozen=True)
class Sample:
    token: int
    logprobs: Logprobs | None
    prompt_logprobs: Sequence[Logprobs] = ()  # with the first sample; from the second prompt token on


# For a chunk that does not sample, None. A failure belongs to that one request.
Result = Sample | Exception | None


@dataclass
class _State:
    request: Request
    tokens: list[int]
    sampler: Sampler
    position_shift: float  # position minus index, for tokens past the prompt
    held_rows: dict[bytes, Tensor] = field(default_factory=dict)  # of items that a chunk ended inside
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class Runner:
    def __init__(self, forward: Forward, encode: Callable[[MediaItem], Tensor]) -> None:
        self._forward, self._decoder, self._encode = forward, forward.decoder, encode
        self.encodings: LruCache[Tensor] = LruCache(_ENCODER_CACHE_BYTES, lambda rows: rows.nbytes)
        self._states: dict[int, _State] = {}

    def add(self, id: int, request: Request) -> None:
        prompt = request.prompt
        shift = 0.0 if prompt.positions is None else float(prompt.positions.max()) + 1 - len(prompt.tokens)
        sampler = Sampler(request.params, prompt.tokens, request.stop_tokens, request.forbidden, request.guide)
        self._states[id] = _State(request, list(prompt.tokens), sampler, shift)

    def remove(self, id: int) -> None:
        del self._states[id]

    def step(self, plan: Sequence[Chunk]) -> dict[int, Result]:
        results: dict[int, Result] = {}
        chunks, media = [], []
        tokens = [self._states[chunk.request].tokens[chunk.start : chunk.stop] for chunk in plan]
        embedded = self._decoder.embed(torch.from_numpy(np.concatenate(tokens)))
        offset, failed_rows = 0, list[int]()
        for chunk in plan:
            size = chunk.stop - chunk.start
            try:
                media += self._place_media(chunk, embedded, offset, offset - len(failed_rows))
                chunks.append(chunk)
            except Exception as error:
                results[chunk.request] = error
                failed_rows += range(offset, offset + size)
            offset += size
        if not chunks:
            return results
        if failed_rows:
            embedded = embedded[np.delete(np.arange(offset), failed_rows)]

        hidden, logits = self._forward(chunks, embedded, self._positions(chunks), media)
        offset = sampled = 0
        for chunk in chunks:
            states, row = hidden[offset : offset + chunk.stop - chunk.start], logits[sampled] if chunk.samples else None
            offset, sampled = offset + len(states), sampled + chunk.samples
            try:
                results[chunk.request] = self._finish(chunk, states, row)
            except Exception as error:
                results[chunk.request] = error
        return results

    def tapped(self, chunk: Chunk) -> Tensor:
        """The decoder's tapped states at the media tokens of a prompt that has been computed."""
        spans = self._states[chunk.request].request.prompt.spans
        return self._forward.tapped(chunk.pages, [index for span in spans for index in range(span.start, span.stop)])

    def _place_media(self, chunk: Chunk, embedded: Tensor, row: int, offset: int) -> list[MediaRows]:
        """Replace the embeddings of the placeholders of the chunk at `row`. It will begin at `offset` in the step."""
        state, placed = self._states[chunk.request], []
        spans = state.request.prompt.spans
        if not spans or chunk.start >= spans[-1].stop:
            return []
        for span in spans:
            start, stop = max(span.start, chunk.start) - chunk.start, min(span.stop, chunk.stop) - chunk.start
            if start < stop:
                first = span.row + chunk.start + start - span.start
                encoded = self._rows(state, span)[first : first + stop - start].unflatten(1, (-1, embedded.shape[1]))
                embedded[row + start : row + stop] = encoded[:, 0]
                placed.append(MediaRows(slice(offset + start, offset + stop), encoded[:, 1:]))
        ahead = {span.item.digest for span in spans if span.stop > chunk.stop}
        state.held_rows = {digest: rows for digest, rows in state.held_rows.items() if digest in ahead}
        return placed

    def _rows(self, state: _State, span: Span) -> Tensor:
        digest = span.item.digest
        if digest not in state.held_rows:
            rows = self.encodings.get(digest, lambda: self._encode(span.item))
            spans = state.request.prompt.spans
            wanted = max(other.row + other.stop - other.start for other in spans if other.item.digest == digest)
            if len(rows) != wanted:
                raise EngineError(f"The encoder made {len(rows)} rows for {wanted} placeholders.")
            state.held_rows[digest] = rows
        return state.held_rows[digest]

    def _positions(self, chunks: Sequence[Chunk]) -> Tensor:
        """`[tokens, axes]`, with one axis unless some prompt in the step gives more."""
        pieces = []
        for chunk in chunks:
            state = self._states[chunk.request]
            given = state.request.prompt.positions
            split = chunk.start if given is None else min(max(chunk.start, len(given)), chunk.stop)
            if given is not None and split > chunk.start:
                pieces.append(given[chunk.start : split])
            pieces.append(np.arange(split, chunk.stop, dtype=np.float32)[:, None] + np.float32(state.position_shift))
        axes = max(piece.shape[1] for piece in pieces)
        return torch.from_numpy(np.concatenate([piece.repeat(axes // piece.shape[1], 1) for piece in pieces]))

    def _finish(self, chunk: Chunk, hidden: Tensor, logits: Tensor | None) -> Sample | None:
        state = self._states[chunk.request]
        params, prompt = state.request.params, state.request.prompt.tokens
        if params.prompt_logprobs is not None:
            # Position i scores token i + 1. After a preemption, some have been scored already.
            stop = min(chunk.stop, len(prompt) - 1)
            for start in range(len(state.prompt_logprobs), stop, _SCORED_AT_ONCE):
                rows = hidden[start - chunk.start : min(start + _SCORED_AT_ONCE, stop) - chunk.start]
                for position, row in enumerate(self._decoder.logits(rows), start):
                    state.prompt_logprobs.append(logprobs_of(row, prompt[position + 1], params.prompt_logprobs))
        if logits is None:
            return None

        token = state.sampler.sample(logits)
        state.tokens.append(token)
        logprobs = None if params.logprobs is None else logprobs_of(logits, token, params.logprobs)
        return Sample(token, logprobs, state.prompt_logprobs if chunk.stop == len(prompt) else ())
