"""The KV connector: it extends the prefix cache into slower tiers, such as host memory or a disk.

A page is stored soon after it is committed. A new sequence gets all its pages at once, and then sits out the steps
while the tiers fill as many of them as they can. With windows or states, only some pages are of use, so the tiers are
first searched for those. This file decides what moves, and the workers move the bytes.
"""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from moonlet.cache.allocation import Allocation
from moonlet.cache.pool import PagePool
from moonlet.cache.prefix import CachedPage, PrefixMatch, Search

log = logging.getLogger(__name__)

READ_TIMEOUT_SECONDS = 10
_MAX_BATCHES = 8  # This many may be under way in each direction, which bounds the memory of transfers.
_MAX_WRITE_JOBS = 256  # With more jobs waiting, a hit does not renew the timestamps of its pages.
_COPY_SHARE = 0.25  # Copying loaded pages into the cache may take this share of a step's time.


class PageRef(NamedTuple):
    """How the tiers know a page."""

    key: str  # The page's key in hex.
    last_used: int  # In nanoseconds since 1970. The tiers evict the lowest first.


class PageTransfers(Protocol):
    """The workers' side of the connector. No call waits. Finds and fetches end in order, as do the other jobs."""

    @property
    def batch_size(self) -> int:
        """The most pages in a `fetch` or a `store`."""

    def find(self, refs: list[PageRef]) -> Future[list[bool]]:
        """The result says of each page whether some tier has it."""

    def fetch(self, refs: list[PageRef]) -> Future[list[str]]:
        """Reads pages up to the first that is missing. The result names the tier of each."""

    def place(self, pages: list[int]) -> None:
        """Copies the start of the oldest fetch, which has ended, into these pages, and drops the rest of it."""

    def store(self, refs: list[PageRef], pages: list[int]) -> Future[list[PageRef]]:
        """Copies pages out. They may change as soon as this returns."""

    def touch(self, refs: list[PageRef]) -> Future[list[PageRef]]:
        """Renews the timestamps of a sequence's first pages. The result lists those that a tier lacks."""

    def clear(self) -> Future[list[PageRef]]: ...


@dataclass(eq=False)
class _Load:
    """The progress of filling some of an allocation's pages from the tiers."""

    allocation: Allocation
    wanted: Sequence[CachedPage]
    pages: Sequence[int]  # Where each of those goes.
    found_any: bool  # Most prompts are new, so only one page is requested until one has been found.
    num_requested: int = 0


class _Read(NamedTuple):
    result: Future[Any]
    finish: Callable[[Any], None]  # It takes the result.
    num_pages: int  # The pages whose bytes the job holds.
    started_at: float


class _Write(NamedTuple):
    missing: Future[list[PageRef]]
    num_pages: int  # The pages whose bytes the job holds.


class OffloadingConnector:
    def __init__(self, pool: PagePool, transfers: PageTransfers) -> None:
        self._pool = pool
        self._transfers = transfers
        self._allocated_at: dict[Allocation, int] = {}
        self._loads: dict[Allocation, _Load] = {}
        self._reads: deque[_Read] = deque()
        self._writes: deque[_Write] = deque()
        self._unstored: OrderedDict[str, int] = OrderedDict()  # The `last_used` of each page, by its key.
        self._flushing = False  # Otherwise the few pages that decoding makes wait to fill a batch.
        self._stuck = False
        self._last_transfer_at = time.monotonic()

    @property
    def pending(self) -> list[Future[Any]]:
        """After `transfer`, it has nothing more to do until one of these is done or a sequence has moved on."""
        futures: list[Future[Any]] = []
        if self._reads:
            futures.append(self._reads[0].result)
        if self._writes:
            futures.append(self._writes[0].missing)
        return futures

    def on_allocate(self, allocation: Allocation, hits: Sequence[CachedPage]) -> None:
        self._allocated_at[allocation] = time.time_ns()
        if hits and len(self._writes) < _MAX_WRITE_JOBS:
            self._writes.append(_Write(self._transfers.touch(self._refs(allocation, hits)), 0))

    def search(self, allocation: Allocation, search: Search, on_match: Callable[[PrefixMatch], None]) -> None:
        """Answers a search from memory and the tiers, while the allocation waits."""
        if not self._stuck:
            allocation.loading = True
            self._go_on_searching(allocation, search, on_match, None)

    def load(
        self, allocation: Allocation, wanted: Sequence[CachedPage], pages: Sequence[int], known_to_exist: bool
    ) -> None:
        """Fills the allocation's `pages` up to the first that no tier has, and publishes them, while it waits."""
        if wanted and not self._stuck:
            allocation.loading = True
            self._loads[allocation] = _Load(allocation, wanted, pages, found_any=known_to_exist)
            self._start_reads()

    def on_commit(self, allocation: Allocation, pages: Sequence[CachedPage], flush: bool) -> None:
        self._unstored.update(self._refs(allocation, pages))
        if flush or len(self._unstored) >= self._transfers.batch_size:
            self._flushing = True
        while len(self._unstored) > self._pool.count:  # The tiers are far behind, and the cache has moved on.
            self._unstored.popitem(last=False)

    def on_free(self, allocation: Allocation) -> None:
        self._end_load(allocation)
        del self._allocated_at[allocation]
        self._flushing = True

    def clear(self) -> None:
        self._end_all_loads()
        self._writes.append(_Write(self._transfers.clear(), 0))

    def flush(self) -> None:
        """Makes the next `transfer` store every committed page, however few there are."""
        self._flushing = True

    def transfer(self) -> bool:
        """Moves pages in and out, and returns whether a sequence may now be able to run.

        Call it between steps, when no step under way still has to write to pages that its sequence has lost.
        """
        was_loading = bool(self._loads or self._reads)
        now = time.monotonic()
        deadline = now + _COPY_SHARE * (now - self._last_transfer_at)
        while self._reads and self._reads[0].result.done():
            read = self._reads.popleft()
            read.finish(read.result.result())
            if time.monotonic() > deadline:
                break
        self._check_for_stuck_read(now)
        self._start_reads()
        self._finish_writes()
        self._start_writes()
        self._last_transfer_at = time.monotonic()
        return was_loading

    def _refs(self, allocation: Allocation, pages: Sequence[CachedPage]) -> list[PageRef]:
        """A prefix is useless without its start, so each page counts as a little older than the one before it."""
        return [PageRef(page.key.hex(), self._allocated_at[allocation] - 1000 * page.column) for page in pages]

    def _end_load(self, allocation: Allocation) -> None:
        allocation.loading = False
        self._loads.pop(allocation, None)

    def _end_all_loads(self) -> None:
        for allocation in self._allocated_at:
            self._end_load(allocation)

    def _check_for_stuck_read(self, now: float) -> None:
        was_stuck = self._stuck
        oldest = self._reads[0] if self._reads else None
        self._stuck = oldest is not None and now - oldest.started_at > READ_TIMEOUT_SECONDS and not oldest.result.done()
        if self._stuck and not was_stuck:
            log.warning(
                f"Reading the prefix cache has taken {READ_TIMEOUT_SECONDS} s; prompts are computed until it ends."
            )
            self._end_all_loads()

    def _go_on_searching(
        self, allocation: Allocation, search: Search, on_match: Callable[[PrefixMatch], None], answer: list[bool] | None
    ) -> None:
        """Takes the search to its end, or to its next question that memory cannot answer."""
        while True:
            try:
                pages = next(search) if answer is None else search.send(answer)
            except StopIteration as end:
                allocation.loading = False
                on_match(end.value)
                return
            answer = [self._pool.find(page.key) is not None for page in pages]
            if not all(answer):
                break
        in_memory = answer

        def finish(in_tiers: list[bool]) -> None:
            if allocation.loading:
                found = iter(in_tiers)
                self._go_on_searching(allocation, search, on_match, [known or next(found) for known in in_memory])

        unknown = [page for page, known in zip(pages, in_memory, strict=True) if not known]
        self._reads.append(_Read(self._transfers.find(self._refs(allocation, unknown)), finish, 0, time.monotonic()))

    def _start_reads(self) -> None:
        batch_size = self._transfers.batch_size
        room = _MAX_BATCHES * batch_size - sum(read.num_pages for read in self._reads)
        for allocation, load in self._loads.items():
            while load.found_any or not load.num_requested:
                count = batch_size if load.found_any else 1
                indices = range(load.num_requested, min(load.num_requested + count, len(load.wanted)))
                if not 0 < len(indices) <= room:
                    break
                tiers = self._transfers.fetch(self._refs(allocation, [load.wanted[index] for index in indices]))
                finish = partial(self._finish_fetch, load, indices)
                self._reads.append(_Read(tiers, finish, len(indices), time.monotonic()))
                load.num_requested = indices.stop
                room -= len(indices)

    def _finish_fetch(self, load: _Load, indices: range, tiers: list[str]) -> None:
        allocation = load.allocation
        if not allocation.loading:
            self._transfers.place([])
            return
        found = indices[: len(tiers)]
        self._transfers.place([load.pages[index] for index in found])
        for index, tier in zip(found, tiers, strict=True):
            self._pool.publish(load.pages[index], load.wanted[index].key)
            allocation.loaded_pages[tier] = allocation.loaded_pages.get(tier, 0) + 1
            load.found_any = True
        if len(found) < len(indices) or indices.stop == len(load.wanted):
            self._end_load(allocation)

    def _finish_writes(self) -> None:
        while self._writes and self._writes[0].missing.done():
            for ref in self._writes.popleft().missing.result():
                self._unstored[ref.key] = ref.last_used
                self._flushing = True

    def _start_writes(self) -> None:
        batch_size = self._transfers.batch_size
        while self._flushing and self._unstored:
            if sum(write.num_pages for write in self._writes) > (_MAX_BATCHES - 1) * batch_size:
                return
            refs = []
            pages = []
            for _ in range(min(batch_size, len(self._unstored))):
                ref = PageRef(*self._unstored.popitem(last=False))
                page = self._pool.find(bytes.fromhex(ref.key))
                if page is not None:  # Otherwise it was evicted while it waited, and is lost.
                    refs.append(ref)
                    pages.append(page)
            if pages:
                self._writes.append(_Write(self._transfers.store(refs, pages), len(pages)))
        self._flushing = False
