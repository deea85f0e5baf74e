"""Moves a rank's share of pages between its cache and its tiers. Rank 0 announces each call, and all make it.

Only the engine's thread touches the cache, between steps, and it never waits for a tier or for another rank. One thread
reads the tiers and one writes them. They end each job by pooling its outcome with their like on the other ranks.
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
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from moonlet.common.errors import RankError
from moonlet.distributed.group import Group
from moonlet.distributed.messages import Message
from moonlet.kernels.transfer import Download
from moonlet.scheduler.offloading import Stamped
from moonlet.worker.tiers.cache_pages import CachePages
from moonlet.worker.tiers.tier import TRIMMED, Bytes, Label, PageTier

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_BYTES = 16 * 2**20  # a few milliseconds of the engine's thread
_LOADED, _STORED = range(2)


class Ranks(NamedTuple):
    announce: Callable[[Message], object] = lambda message: None
    readers: Group | None = None
    writers: Group | None = None


class Mover:
    """`scheduler.offloading.PageTiers` says what each method is for."""

    def __init__(self, pages: CachePages, tiers: Sequence[PageTier], identity: str, ranks: Ranks | None = None) -> None:
        """The quickest tier comes first. `identity` stands for all that decides a page, but for its key and layout."""
        self.pages, self._tiers, self._identity, self._ranks = pages, tiers, identity, ranks or Ranks()
        self._reader, self._writer = _Worker(), _Worker()
        if pages.device.type == "cuda":  # a new thread has the first GPU, and waiting for a copy could start it
            self._writer.submit(torch.cuda.set_device, pages.device)
        self._fetched: deque[Bytes] = deque()
        self._moved = np.zeros((len(tiers), 2), np.int64)

    def beside(self, pages: CachePages) -> "Mover":
        """For another cache, which only this rank has."""
        mover = Mover(pages, self._tiers, self._identity)
        mover._moved = self._moved
        return mover

    @property
    def batch(self) -> int:
        return max(1, _BATCH_BYTES // self.pages.page_bytes)

    @property
    def traffic(self) -> dict[str, list[int]]:
        """The bytes that all ranks have loaded from each tier, and stored there."""
        return {tier.name: moved for tier, moved in zip(self._tiers, self._moved.tolist(), strict=True)}

    def fetch(self, keys: Sequence[Stamped]) -> Future[list[str]]:
        self._announce("fetch", keys)
        self._fetched.append(data := np.empty((len(keys), self.pages.page_bytes), np.uint8))
        return self._reader.submit(self._fetch, self._labels(keys), data)

    def place(self, pages: Sequence[int]) -> None:
        """Rank 0's fetch ends only once all ranks have read, so no rank has to wait here."""
        self._announce("place", pages)
        data = self._fetched.popleft()
        if pages:
            self.pages.write_pages(pages, data[: len(pages)])

    def store(self, keys: Sequence[Stamped], pages: Sequence[int]) -> Future[list[Stamped]]:
        self._announce("store", keys, pages)
        return self._writer.submit(self._store, self._labels(keys), self.pages.read_pages(pages))

    def touch(self, keys: Sequence[Stamped]) -> Future[list[Stamped]]:
        self._announce("touch", keys)
        return self._writer.submit(self._touch, keys)

    def clear(self) -> Future[list[Stamped]]:
        self._announce("clear")
        cleared = self._writer.submit(self._clear)
        self._reader.submit(cleared.result)
        return cleared

    def obey(self, message: Message) -> None:
        method, *arguments = message.values
        calls: dict[str, Callable[..., object]] = {
            call.__name__: call for call in (self.fetch, self.place, self.store, self.touch, self.clear)
        }
        calls[method](*arguments)

    def _announce(self, *call: object) -> None:
        self._ranks.announce(Message("pages", call))

    @property
    def _prefix(self) -> str:
        return hashlib.sha256(f"{self._identity} {self.pages.layout}".encode()).hexdigest()[:32] + "-"

    def _labels(self, keys: Sequence[Stamped]) -> list[Label]:
        prefix = self._prefix
        return [Label(stamp, prefix + key) for key, stamp in keys]

    def _fetch(self, labels: Sequence[Label], data: Bytes) -> list[str]:
        tiers, moved = self._tiers, np.zeros_like(self._moved)
        sources = [nowhere := len(tiers)] * len(labels)
        for index, (label, row) in enumerate(zip(labels, data, strict=True)):
            source = sources[index] = next((n for n, tier in enumerate(tiers) if tier.read(label, row)), nowhere)
            if source == nowhere:
                break
            moved[source, _LOADED] += len(row)
            for quicker in range(source):
                moved[quicker, _STORED] += tiers[quicker].write([(label, row)])
        sources = [*self._pooled(self._ranks.readers, moved, sources), nowhere]
        return [tiers[source].name for source in sources[: sources.index(nowhere)]]

    def _store(self, labels: Sequence[Label], download: Download) -> list[Stamped]:
        data, moved = download.tensors()[0].numpy(), np.zeros_like(self._moved)
        moved[:, _STORED] = [tier.write(zip(labels, data, strict=True)) for tier in self._tiers]
        self._pooled(self._ranks.writers, moved)
        return []

    def _touch(self, keys: Sequence[Stamped]) -> list[Stamped]:
        labels, lacking = self._labels(keys), [False] * len(keys)
        for tier in self._tiers:
            for index, label in enumerate(labels[: int(TRIMMED * tier.size / self.pages.page_bytes)]):
                lacking[index] |= not tier.touch(label) and tier.writable
        anywhere = self._pooled(self._ranks.writers, np.zeros_like(self._moved), lacking)
        return [key for key, lacks in zip(keys, anywhere, strict=True) if lacks]

    def _clear(self) -> list[Stamped]:
        for tier in self._tiers:
            tier.clear(self._prefix)
        return []

    def _pooled(self, group: Group | None, moved: Any, values: Sequence[int] = ()) -> list[int]:
        """The largest of each value over the ranks. The bytes that they have moved are added up on the way."""
        rows = np.concatenate([moved.ravel(), np.array(values, np.int64)])[None]
        if group:
            try:
                rows = group.gather(torch.from_numpy(rows[0])).numpy()
            except RuntimeError as error:
                raise RankError(f"The ranks lost step over the prefix cache ({error}).") from error
        self._moved += rows[:, : moved.size].sum(0).reshape(moved.shape)
        return rows[:, moved.size :].max(0).tolist()


class _Worker:
    """Does its jobs in order. Unlike a thread of an executor, one that hangs on a disk lets the process end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_work, args=(self._jobs,), name="moonlet-pages", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[..., T], *arguments: object) -> Future[T]:
        self._jobs.put(partial(_settle, future := Future[T](), partial(job, *arguments)))
        return future


def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    for job in iter(jobs.get, None):
        job()
        del job  # with its pages


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        if not isinstance(error, RankError):  # only rank 0 looks at the future
            log.exception("A transfer of pages failed.")
        future.set_exception(error)
