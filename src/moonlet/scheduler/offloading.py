"""A scheduler whose prefix cache reaches into slower tiers, such as a disk.

A page is copied out soon after it is computed. A sequence is admitted as ever, with all its pages, and then sits out
the steps while the tiers fill as many of them as they can.
"""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from moonlet.scheduler.scheduler import Budget, Chunk, Limits, S, Scheduler

log = logging.getLogger(__name__)

Stamped = tuple[str, int]  # a page's key in hex, and when it was last of use, in nanoseconds since 1970

_BATCHES = 8  # under way in each direction, which bounds the memory of transfers
_MOST_WRITES = 256  # with more jobs waiting, pages go without a new stamp
_SHARE = 0.25  # of a step's time, after which no more batches are copied in before the next
PATIENCE_SECONDS = 10  # for one read


class PageTiers(Protocol):
    """No call waits. Fetches end in order, and so do the others, which give the keys that should be stored."""

    @property
    def batch(self) -> int:
        """The most pages in a `fetch` or a `store`."""

    def fetch(self, keys: Items[Stamped]) -> Future[list[str]]:
        """Read pages, up to the first that is missing. It gives the tier of each."""

    def place(self, pages: Items[int]) -> None:
        """Copy the start of the oldest fetch, which has ended, into these pages of the cache. Drop the rest."""

    def store(self, keys: Items[Stamped], pages: Items[int]) -> Future[list[Stamped]]:
        """The pages may change as soon as this returns."""

    def touch(self, keys: Items[Stamped]) -> Future[list[Stamped]]:
        """Give new stamps to a sequence's first pages."""

    def clear(self) -> Future[list[Stamped]]: ...


@dataclass(eq=False)
class _Fetch(Generic[S]):
    sequence: S
    asked: int  # the pages before this one are in the cache, or on their way
    stop: int
    first: bool  # the sequence has not been preempted, so what is found counts as cached
    found: bool = False  # until then only one page is asked for


class _Read(NamedTuple, Generic[S]):
    sources: Future[list[str]]
    fetch: _Fetch[S]
    pages: range  # of its sequence
    started: float


class OffloadingScheduler(Scheduler[S]):
    def __init__(self, limits: Limits, tiers: PageTiers) -> None:
        super().__init__(limits)
        self._tiers = tiers
        self._admitted_at: dict[S, int] = {}
        self._fetches: dict[S, _Fetch[S]] = {}
        self._reads: deque[_Read[S]] = deque()
        self._writes: deque[tuple[Future[list[Stamped]], int]] = deque()  # with the pages that each holds
        self._unstored: OrderedDict[str, int] = OrderedDict()
        self._due = False  # else the few pages of decoding wait to fill a batch
        self._stuck, self._transferred_at = False, time.monotonic()

    @property
    def awaited(self) -> list[Future[Any]]:
        """After `transfer`, there is no more for it to do until one of these is done or a sequence has moved."""
        return [jobs[0][0] for jobs in (self._reads, self._writes) if jobs]

    def transfer(self) -> bool:
        """Move pages in and out, and tell whether any sequence may have got on.

        No step that is under way may still have to write to pages that its sequence has lost.
        """
        fetching, now = bool(self._fetches), time.monotonic()
        deadline = now + _SHARE * (now - self._transferred_at)
        while self._reads and self._reads[0].sources.done():
            self._place(self._reads.popleft())
            if time.monotonic() > deadline:
                break
        late = bool(self._reads) and now - self._reads[0].started > PATIENCE_SECONDS
        stuck = late and not self._reads[0].sources.done()
        if stuck and not self._stuck:
            log.warning(f"Reading the prefix cache has taken {PATIENCE_SECONDS} s; prompts are computed until it ends.")
            self._fetches.clear()
        self._stuck = stuck
        self._ask()
        self._store()
        self._transferred_at = time.monotonic()
        return fetching

    def store_all(self) -> None:
        self._due = True

    def complete(self, chunk: Chunk[S]) -> None:
        super().complete(chunk)
        self._due |= chunk.stop - chunk.start > 1

    def forget(self, external: bool = False) -> None:
        super().forget()
        if external:
            self._fetches.clear()
            self._writes.append((self._tiers.clear(), 0))

    def _admit(self, sequence: S) -> bool:
        # Fetching takes the place of computing here too. Or else a crowd with one prompt would all miss it together.
        if sum(len(each.tokens) - each.computed for each in self._fetches) >= self.limits.tokens:
            return False
        first = sequence.cached is None
        if not super()._admit(sequence):
            return False
        self._admitted_at[sequence], shared = time.time_ns(), sequence.computed // self.limits.page_size
        if shared and len(self._writes) < _MOST_WRITES:
            self._writes.append((self._tiers.touch([self._stamped(sequence, page) for page in range(shared)]), 0))
        if shared < (stop := self._reusable_pages(sequence)) and not self._stuck:
            self._fetches[sequence] = _Fetch(sequence, shared, stop, first)
            self._ask()
        return True

    def _cut(self, sequence: S, budget: Budget) -> Chunk[S] | None:
        return None if sequence in self._fetches else super()._cut(sequence, budget)

    def _publish(self, sequence: S, page: int) -> None:
        super()._publish(sequence, page)
        self._unstored.update([self._stamped(sequence, page)])
        self._due |= len(self._unstored) >= self._tiers.batch
        if len(self._unstored) > self.limits.pages:  # the tiers are far behind, and the cache has moved on
            self._unstored.popitem(last=False)

    def _release(self, sequence: S) -> None:
        super()._release(sequence)
        self._fetches.pop(sequence, None)
        del self._admitted_at[sequence]
        self._due = True

    def _stamped(self, sequence: S, page: int) -> Stamped:
        """A prefix is useless without its start, so each page counts as a little older than the one before it."""
        return sequence.page_key(page, self.limits.page_size).hex(), self._admitted_at[sequence] - 1000 * page

    def _ask(self) -> None:
        batch = self._tiers.batch
        room = _BATCHES * batch - sum(len(read.pages) for read in self._reads)
        for sequence, fetch in self._fetches.items():
            while fetch.found or fetch.asked * self.limits.page_size == sequence.computed:
                pages = range(fetch.asked, fetch.stop)[: batch if fetch.found else 1]
                if not 0 < len(pages) <= room:
                    break
                sources = self._tiers.fetch([self._stamped(sequence, page) for page in pages])
                self._reads.append(_Read(sources, fetch, pages, time.monotonic()))
                fetch.asked, room = pages.stop, room - len(pages)

    def _place(self, read: _Read[S]) -> None:
        fetch, sequence, size = read.fetch, read.fetch.sequence, self.limits.page_size
        wanted = self._fetches.get(sequence) is fetch
        sources = read.sources.result() if wanted else []
        self._tiers.place([sequence.pages[page] for page in read.pages[: len(sources)]])
        for page, source in zip(read.pages, sources, strict=False):
            super()._publish(sequence, page)
            sequence.computed, fetch.found = (page + 1) * size, True
            if fetch.first:
                sequence.cached = sequence.computed
                sequence.fetched[source] = sequence.fetched.get(source, 0) + size
        if wanted and (len(sources) < len(read.pages) or read.pages.stop == fetch.stop):
            del self._fetches[sequence]

    def _store(self) -> None:
        while self._writes and self._writes[0][0].done():
            if lacking := self._writes.popleft()[0].result():
                self._unstored.update(lacking)
                self._due = True
        batch = self._tiers.batch
        while self._due and self._unstored and sum(held for _, held in self._writes) <= (_BATCHES - 1) * batch:
            oldest = [self._unstored.popitem(last=False) for _ in range(min(batch, len(self._unstored)))]
            # Those that were evicted while they waited are lost.
            if pages := {each: found[0] for each in oldest if (found := self.pool.find([bytes.fromhex(each[0])]))}:
                self._writes.append((self._tiers.store([*pages], [*pages.values()]), len(pages)))
        self._due &= bool(self._unstored)
