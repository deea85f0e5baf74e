"""Moves one rank's share of pages between its cache and its tiers. Every rank gets the same calls.

Only the engine's thread touches the cache, between steps, and it never waits for a tier or for another rank. One thread
reads the tiers and one writes them. Each ends a job by combining its result with the same thread's on the other ranks.
"""

import hashlib
import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from moonlet.cache.connector import PageRef
from moonlet.common.errors import RankError
from moonlet.distributed.group import Group
from moonlet.kernels.transfer import Download
from moonlet.worker.cache import StateCache
from moonlet.worker.tiers.tier import TRIMMED, Bytes, Label, PageTier

log = logging.getLogger(__name__)

T = TypeVar("T")

ANY_NAME_PREFIX = "[0-9a-f]{32}-"  # It matches what `attach` puts before the names of any model's pages.
_BATCH_BYTES = 16 * 2**20  # Copying this much takes the engine's thread a few milliseconds.
_LOADED, _STORED = range(2)  # The columns of the traffic counts.


class OffloadWorker:
    """It implements `cache.connector.PageTransfers`, which says what each method is for."""

    def __init__(
        self,
        cache: StateCache,
        tiers: Sequence[PageTier],
        identity: str,
        readers: Group | None = None,
        writers: Group | None = None,
    ) -> None:
        """The quickest tier comes first. `identity` stands for all that decides a page, except its key and layout."""
        self.batch_size = max(1, _BATCH_BYTES // cache.page_bytes)
        self._tiers = tiers
        self._identity = identity
        self.attach(cache)
        self._readers = readers
        self._writers = writers
        self._read_thread = _JobThread()
        self._write_thread = _JobThread()
        self._write_thread.submit(cache.platform.make_current)  # It waits for copies from the device.
        self._fetched: deque[Bytes] = deque()
        self._traffic = np.zeros((len(tiers), 2), np.int64)

    def attach(self, cache: StateCache, weights: str = "") -> None:
        """`weights` tells updated weights from all others, so that they find none of the older pages."""
        self._cache = cache
        self._name_prefix = hashlib.sha256(f"{self._identity}{weights} {cache.layout}".encode()).hexdigest()[:32] + "-"

    def detach(self) -> None:
        """Lets go of the cache's memory. No page may be moved until `attach`."""
        vars(self).pop("_cache", None)

    def for_cache(self, cache: StateCache) -> "OffloadWorker":
        """Returns a worker on the same tiers for another cache, which only this rank has."""
        other = OffloadWorker(cache, self._tiers, self._identity)
        other._traffic = self._traffic
        return other

    @property
    def traffic(self) -> dict[str, list[int]]:
        """The bytes that all ranks have loaded from each tier, and stored there."""
        return {tier.name: counts for tier, counts in zip(self._tiers, self._traffic.tolist(), strict=True)}

    def find(self, refs: list[PageRef]) -> Future[list[bool]]:
        return self._read_thread.submit(self._find, self._labels(refs))

    def fetch(self, refs: list[PageRef]) -> Future[list[str]]:
        data = np.empty((len(refs), self._cache.page_bytes), np.uint8)
        self._fetched.append(data)
        return self._read_thread.submit(self._fetch, self._labels(refs), data)

    def place(self, pages: list[int]) -> None:
        """Rank 0's fetch ends only once all ranks have read, so no rank has to wait here."""
        data = self._fetched.popleft()
        if pages:
            self._cache.write_pages(pages, data[: len(pages)])

    def store(self, refs: list[PageRef], pages: list[int]) -> Future[list[PageRef]]:
        return self._write_thread.submit(self._store, self._labels(refs), self._cache.read_pages(pages))

    def touch(self, refs: list[PageRef]) -> Future[list[PageRef]]:
        return self._write_thread.submit(self._touch, refs)

    def clear(self) -> Future[list[PageRef]]:
        cleared = self._write_thread.submit(self._clear)
        self._read_thread.submit(cleared.result)  # Later reads must not find the old pages.
        return cleared

    def _labels(self, refs: Sequence[PageRef]) -> list[Label]:
        return [Label(ref.last_used, self._name_prefix + ref.key) for ref in refs]

    def _find(self, labels: Sequence[Label]) -> list[bool]:
        missing = [not any(tier.touch(label) for tier in self._tiers) for label in labels]
        return [not is_missing for is_missing in self._combine(self._readers, np.zeros_like(self._traffic), missing)]

    def _fetch(self, labels: Sequence[Label], data: Bytes) -> list[str]:
        traffic = np.zeros_like(self._traffic)
        nowhere = len(self._tiers)
        sources = [nowhere] * len(labels)
        for index, (label, page) in enumerate(zip(labels, data, strict=True)):
            source = next((number for number, tier in enumerate(self._tiers) if tier.read(label, page)), nowhere)
            if source == nowhere:
                break
            sources[index] = source
            traffic[source, _LOADED] += len(page)
            for quicker in range(source):
                traffic[quicker, _STORED] += self._tiers[quicker].write([(label, page)])
        # A page counts only if every rank has it, and as coming from the slowest tier that any of them needed.
        sources = [*self._combine(self._readers, traffic, sources), nowhere]
        return [self._tiers[source].name for source in sources[: sources.index(nowhere)]]

    def _store(self, labels: Sequence[Label], download: Download) -> list[PageRef]:
        data = download.tensors()[0].numpy()
        traffic = np.zeros_like(self._traffic)
        traffic[:, _STORED] = [tier.write(zip(labels, data, strict=True)) for tier in self._tiers]
        self._combine(self._writers, traffic)
        return []

    def _touch(self, refs: Sequence[PageRef]) -> list[PageRef]:
        labels = self._labels(refs)
        missing = [False] * len(refs)
        for tier in self._tiers:
            num_fitting = int(TRIMMED * tier.size / self._cache.page_bytes)
            for index, label in enumerate(labels[:num_fitting]):
                if not tier.touch(label) and tier.writable:
                    missing[index] = True
        missing_anywhere = self._combine(self._writers, np.zeros_like(self._traffic), missing)
        return [ref for ref, is_missing in zip(refs, missing_anywhere, strict=True) if is_missing]

    def _clear(self) -> list[PageRef]:
        for tier in self._tiers:
            tier.clear(self._name_prefix)
        return []

    def _combine(self, group: Group | None, traffic: NDArray[np.int64], values: Sequence[int] = ()) -> list[int]:
        """Returns the largest of each value over the ranks. The same collective adds up their traffic."""
        by_rank = np.concatenate([traffic.ravel(), np.array(values, np.int64)])[None]
        if group:
            try:
                by_rank = group.gather(torch.from_numpy(by_rank[0])).numpy()
            except RuntimeError as error:
                raise RankError(f"The ranks lost step over the prefix cache ({error}).") from error
        self._traffic += by_rank[:, : traffic.size].sum(0).reshape(traffic.shape)
        largest: list[int] = by_rank[:, traffic.size :].max(0).tolist()
        return largest


class _JobThread:
    """Does its jobs in order. Unlike a `ThreadPoolExecutor`, it lets the process end even if a disk hangs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), name="moonlet-pages", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[..., T], *arguments: object) -> Future[T]:
        future = Future[T]()
        self._jobs.put(partial(_run_job, future, partial(job, *arguments)))
        return future


def _run_jobs(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # It would hold its pages until the next job came.


def _run_job(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        if not isinstance(error, RankError):  # Only rank 0 looks at the future.
            log.exception("A transfer of pages failed.")
        future.set_exception(error)
