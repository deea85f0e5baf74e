"""Decides what each step computes. It works on integers alone."""

from collections import deque
from dataclasses import dataclass

from moonlet.scheduler.pages import PagePool
from moonlet.scheduler.sequence import Sequence

_UNKNOWN = -1


@dataclass(frozen=True)
class Limits:
    pages: int
    page_size: int
    sequences: int  # running at once
    tokens: int  # in a step
    encoder_cost: int  # in a step, though one item always gets through
    prefix_caching: bool = True
    pp_size: int = 1  # a pipeline is kept full by decoding the sequences in this many groups


@dataclass(frozen=True)
class Chunk:
    """Compute tokens [start, stop) of a request.

    It names positions and never token ids, which the runner keeps for itself. It is plain data,
    and can be made before the last token of a sequence has been read back.
    """

    request: int
    start: int
    stop: int
    pages: list[int]
    samples: bool  # it reaches the last known token, and so yields the next


@dataclass
class _Budget:
    tokens: int
    encoder_cost: int
    encoding: bool = False


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own.

    A sequence must fit in the pool by itself. The oldest then always advances, so every request ends.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.sequences: dict[int, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting.append(sequence)

    def remove(self, request: int) -> None:
        """Forget a request that has finished, failed or been cancelled."""
        sequence = self.sequences.pop(request)
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)

    def schedule(self) -> list[Chunk]:
        """The next step. Earlier ones need not be complete, as long as steps run in order."""
        self._grow()
        budget = _Budget(self.limits.tokens, self.limits.encoder_cost)
        # Decoding goes first, so that a long prompt delays a stream by one step at most.
        decoding = [sequence for sequence in self.running if len(sequence.tokens) - sequence.computed == 1]
        prefilling = [sequence for sequence in self.running if len(sequence.tokens) - sequence.computed > 1]
        group = -(-len(self.running) // self.limits.pp_size)
        chunks = [self._cut(sequence, budget) for sequence in decoding[:group] + prefilling]
        while budget.tokens and self.waiting and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            chunks.append(self._cut(self.running[-1], budget))
        return [chunk for chunk in chunks if chunk.stop > chunk.start]

    def expect(self, request: int) -> None:
        """Record that a token has been drawn. Its position can be scheduled before its value is known."""
        sequence = self.sequences[request]
        sequence.tokens.append(_UNKNOWN)
        sequence.sampling = False

    def complete(self, chunk: Chunk, token: int | None) -> None:
        """Record that a chunk was computed, and the value of the token that was expected of it."""
        sequence, size = self.sequences[chunk.request], self.limits.page_size
        if token is not None:
            sequence.tokens[chunk.stop] = token
        if self.limits.prefix_caching and chunk.pages is sequence.pages:  # else it was preempted meanwhile
            for page in range(chunk.start // size, chunk.stop // size):
                self.pool.publish(sequence.pages[page], sequence.page_key(page, size))

    def _missing_pages(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.limits.page_size) - len(sequence.pages)

    def _grow(self) -> None:
        """Give every running sequence room for its known tokens."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if (pages := self.pool.claim(self._missing_pages(sequence))) is None:
                self._preempt(self.running.pop())
            else:
                sequence.pages += pages
                index += 1

    def _preempt(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self, sequence: Sequence) -> bool:
        """Claim pages for the whole prompt at once, so that half-read prompts never starve each other."""
        if len(self.running) >= self.limits.sequences or sequence.sampling:
            return False
        size = self.limits.page_size
        # The last token is always computed: its logits are needed, and the cache does not hold them.
        reusable = len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable
        shared = self.pool.find(sequence.page_key(page, size) for page in range(reusable // size))
        if (pages := self.pool.claim(self._missing_pages(sequence) - len(shared), shared)) is None:
            return False
        sequence.pages, sequence.computed = pages, len(shared) * size
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _cut(self, sequence: Sequence, budget: _Budget) -> Chunk:
        """As much of the sequence as the budget allows, which may be nothing."""
        start = sequence.computed
        stop = min(len(sequence.tokens), start + budget.tokens)
        for span in sequence.media_in(start, stop):
            if span.cost and span.start >= start:
                if budget.encoding and span.cost > budget.encoder_cost:
                    stop = span.start
                    break
                budget.encoder_cost -= span.cost
                budget.encoding = True
        budget.tokens -= stop - start
        sequence.computed, sequence.sampling = stop, stop == len(sequence.tokens)
        return Chunk(sequence.id, start, stop, sequence.pages, sequence.sampling)
