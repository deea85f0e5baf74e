"""Keeps the states of recurrent layers in the prefix cache.

A running sequence has its states in a slot, where the kernels change them. A snapshot is a copy in ordinary pages. Each
of those has a key of its own, so they are evicted with the other pages and go to the slower tiers like them.
"""

from collections.abc import Iterable
from typing import Protocol

from cachetools import LRUCache

from moonlet.cache.allocation import Allocation, StateSnapshot
from moonlet.cache.hashing import PageKeys
from moonlet.cache.layout import CacheLayout
from moonlet.cache.pool import PagePool
from moonlet.cache.prefix import CachedPage, Prefixes


class StateCopies(Protocol):
    """The workers' side. A copy comes after the steps that have been executed, and before the next. No call waits."""

    def load_state(self, slot: int, pages: list[int]) -> None:
        """Fills a slot from a snapshot's pages, or with zeros if there are none."""

    def save_state(self, slot: int, num_replayed: int, pages: list[int]) -> None:
        """Applies that many of the slot's tentative rows, and then copies it into the pages."""

    def copy_pages(self, sources: list[int], targets: list[int]) -> None: ...


class Snapshots:
    def __init__(self, pool: PagePool, layout: CacheLayout, page_size: int, copies: StateCopies) -> None:
        self._pool = pool
        self._layout = layout
        self._page_size = page_size
        self._copies = copies
        # These are the positions that have had a snapshot, by the key of the whole pages before them. Without them, a
        # search would have to hash every token of a prompt on its own.
        self._positions: LRUCache[bytes, set[int]] = LRUCache(pool.count)

    def positions_in(self, keys: PageKeys, column: int) -> Iterable[int]:
        """Returns the positions that may have a snapshot with this last column, in falling order."""
        return sorted(self._positions.get(keys.key_of_tokens(column * self._page_size), ()), reverse=True)

    def note(self, keys: PageKeys, position: int) -> None:
        whole_tokens = (position - 1) // self._page_size * self._page_size
        self._positions.setdefault(keys.key_of_tokens(whole_tokens), set()).add(position)

    def restore(self, allocation: Allocation, pages: list[int]) -> None:
        """The snapshot's pages may just have been evicted for the allocation's own, which nothing has written yet."""
        num_tables = len(allocation.rows)
        self._copies.load_state(allocation.slot, pages[num_tables:])
        if pages:
            self._copies.copy_pages(pages[:num_tables], self._last_pages(allocation, allocation.num_hit_tokens))

    def save(self, allocation: Allocation, position: int, num_replayed: int) -> None:
        """Does nothing if this snapshot is cached already, or if the running sequences leave no room for it."""
        if all(self._pool.find(part.key) is not None for part in self._parts(allocation, position)):
            return
        pages = self._pool.claim(self._layout.snapshot_pages)
        if pages is not None:
            self._copies.save_state(allocation.slot, num_replayed, pages[len(allocation.rows) :])
            allocation.uncommitted_snapshots.append(StateSnapshot(position, pages))

    def commit(self, allocation: Allocation, num_tokens: int) -> list[CachedPage]:
        """Offers the snapshots up to `num_tokens` to other sequences, and returns their parts."""
        committed = []
        while allocation.uncommitted_snapshots and allocation.uncommitted_snapshots[0].position <= num_tokens:
            position, pages = allocation.uncommitted_snapshots.pop(0)
            # The last pages are copied only now, because a draft model fills its part of them after the step.
            self._copies.copy_pages(self._last_pages(allocation, position), pages[: len(allocation.rows)])
            parts = self._parts(allocation, position)
            for page, part in zip(pages, parts, strict=True):
                self._pool.forget(part.key)  # An earlier copy may have lost only some of its parts.
                self._pool.publish(page, part.key)
            self._pool.release(pages)
            self.note(allocation.keys, position)
            allocation.snapshot_positions.append(position)
            committed += parts
        return committed

    def free(self, allocation: Allocation, full_pages: list[int]) -> None:
        """Call it once the sequence's `full_pages` are released. Its snapshots take their places among those.

        So a history is evicted from its end, and the snapshot of a system text outlasts the conversation after it.
        """
        while allocation.uncommitted_snapshots:
            self._pool.release(allocation.uncommitted_snapshots.pop().pages)
        in_order = []
        start = 0
        for position in allocation.num_hit_tokens, *allocation.snapshot_positions:
            stop = position // self._page_size
            parts = [self._pool.find(part.key) for part in self._parts(allocation, position)]
            in_order += full_pages[start:stop]
            in_order += [page for page in parts if page is not None]
            start = stop
        self._pool.touch(in_order)

    def _parts(self, allocation: Allocation, position: int) -> list[CachedPage]:
        return Prefixes(allocation.keys, self._layout, self._page_size).snapshot(position)

    def _last_pages(self, allocation: Allocation, position: int) -> list[int]:
        return [row.page((position - 1) // self._page_size) for row in allocation.rows]
