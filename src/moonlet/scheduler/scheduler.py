"""Decides what each step computes. It works on integers alone."""

from bisect import insort_left, insort_right
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from moonlet.scheduler.pages import PagePool
from moonlet.scheduler.sequence import Sequence

S = TypeVar("S", bound=Sequence)

_PRIORITY = attrgetter("priority")


@dataclass(frozen=True)
class Limits:
    pages: int
    page_size: int
    sequences: int  # running at once
    tokens: int  # in a step
    encoder_cost: int  # in a step, though one item always gets through
    prefix_caching: bool = True
    pp_size: int = 1  # a pipeline is kept full by decoding the sequences in this many groups


class Chunk(NamedTuple, Generic[S]):
    """Compute tokens [start, stop) of a sequence. It can be made before the last of them has been read back."""

    sequence: S
    start: int
    stop: int
    samples: int  # rows with logits: one if it reaches the last known token, and one for each draft after that
    pages: list[int]
    listed: int  # of those, so many came with earlier chunks, and stand in the sequence's row of the page table


@dataclass
class Budget:
    tokens: int
    encoder_cost: int
    encoding: bool = False


class Scheduler(Generic[S]):
    """By priority, and then first come, first served. When pages run out, the last in that order gives up its own.

    A sequence must fit in the pool by itself. The first then always advances, so every request ends.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # in that order, as are those that wait
        self.preemptions = 0
        self._free_rows = list(reversed(range(limits.sequences)))

    def add(self, sequence: S) -> None:
        insort_right(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: S) -> None:
        """Forget a sequence that has finished, failed or been cancelled. Harmless if it is not here."""
        sequence.ended = True
        if sequence.pages:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """The next step. Earlier ones need not be complete, as long as steps run in order."""
        self._grow()
        budget = Budget(self.limits.tokens, self.limits.encoder_cost)
        # Decoding goes first, so that a long prompt delays a stream by one step at most.
        decoding, prefilling = [], []
        for sequence in self.running:
            if (left := len(sequence.tokens) - sequence.computed) > 1:
                prefilling.append(sequence)
            elif left == 1 and not sequence.held:
                decoding.append(sequence)
        group = -(-len(self.running) // self.limits.pp_size)
        chunks = [self._cut(sequence, budget) for sequence in decoding[:group] + prefilling]
        while budget.tokens and self.waiting and self._admit(self.waiting[0]):
            insort_right(self.running, admitted := self.waiting.popleft(), key=_PRIORITY)
            chunks.append(self._cut(admitted, budget))
        return [chunk for chunk in chunks if chunk]

    def complete(self, chunk: Chunk[S]) -> None:
        """Record that a chunk was computed. The values of its tokens must be known by now."""
        sequence, size = chunk.sequence, self.limits.page_size
        first = (chunk.start - sequence.lookahead) // size
        if first < chunk.stop // size and self.limits.prefix_caching and chunk.pages is sequence.pages:
            for page in range(max(first, 0), (min(chunk.stop, sequence.computed) - sequence.lookahead) // size):
                self._publish(sequence, page)

    def forget(self, external: bool = False) -> None:
        """Empty the prefix cache, and if `external`, any tiers beyond it too."""
        self.pool.forget()

    def _publish(self, sequence: S, page: int) -> None:
        self.pool.publish(sequence.pages[page], sequence.page_key(page, self.limits.page_size))

    def _reusable_pages(self, sequence: S) -> int:
        """The last token is always computed: its logits are needed, and the cache does not hold them."""
        return (len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable) // self.limits.page_size

    def _missing_pages(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self.limits.page_size) - len(sequence.pages)

    def _grow(self) -> None:
        """Give every running sequence room for its known tokens."""
        size = self.limits.page_size
        for sequence in [each for each in self.running if len(each.tokens) > len(each.pages) * size]:
            while sequence.pages and (pages := self.pool.claim(self._missing_pages(sequence))) is None:
                self._preempt(self.running[-1])
            if sequence.pages:
                sequence.pages += pages or ()

    def _release(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.pages, sequence.listed, sequence.computed, sequence.drafts = [], 0, 0, []

    def _preempt(self, sequence: S) -> None:
        self._release(sequence)
        insort_left(self.waiting, sequence, key=_PRIORITY)
        self.preemptions += 1

    def _admit(self, sequence: S) -> bool:
        """Claim pages for the whole prompt at once, so that half-read prompts never starve each other."""
        if not self._free_rows or sequence.sampling:
            return False
        size = self.limits.page_size
        shared = self.pool.find(sequence.page_key(page, size) for page in range(self._reusable_pages(sequence)))
        if (pages := self.pool.claim(self._missing_pages(sequence) - len(shared), shared)) is None:
            return False
        sequence.pages, sequence.row, sequence.computed = pages, self._free_rows.pop(), len(shared) * size
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _cut(self, sequence: S, budget: Budget) -> Chunk[S] | None:
        """As much of the sequence as the budget allows, which may be nothing."""
        start, known = sequence.computed, len(sequence.tokens)
        stop = min(known, start + budget.tokens)
        if sequence.media and start < sequence.media[-1].stop:
            stop = _within_encoder_budget(sequence, start, stop, budget)
        if stop == start:
            return None
        if sequence.drafts:
            stop += self._room_for_drafts(sequence, budget.tokens - 1)
        budget.tokens -= stop - start
        listed, sequence.listed = sequence.listed, len(sequence.pages)
        sequence.computed, sequence.sampling = stop, stop >= known
        return Chunk(sequence, start, stop, max(0, stop - known + 1), sequence.pages, listed)

    def _room_for_drafts(self, sequence: S, most: int) -> int:
        """Nobody is preempted for a guess."""
        size, known = self.limits.page_size, len(sequence.tokens)
        del sequence.drafts[most:]
        sequence.pages += (
            self.pool.claim(max(0, -(-(known + len(sequence.drafts)) // size) - len(sequence.pages))) or ()
        )
        del sequence.drafts[len(sequence.pages) * size - known :]
        return len(sequence.drafts)


def _within_encoder_budget(sequence: Sequence, start: int, stop: int, budget: Budget) -> int:
    for span in sequence.media_in(start, stop):
        if span.cost and span.start >= start:
            if budget.encoding and span.cost > budget.encoder_cost:
                return span.start
            budget.encoder_cost -= span.cost
            budget.encoding = True
    return stop
