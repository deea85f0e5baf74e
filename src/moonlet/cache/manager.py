"""The one owner of cache pages. It works on integers, and the worker holds the tensors that they index."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

from moonlet.cache.allocation import Allocation, PageRow
from moonlet.cache.connector import OffloadingConnector, PageTransfers
from moonlet.cache.hashing import PageKeys
from moonlet.cache.layout import PLAIN, WINDOW_HEADROOM, CacheLayout
from moonlet.cache.pool import PagePool
from moonlet.cache.prefix import CachedPage, Prefixes, PrefixMatch
from moonlet.cache.snapshots import Snapshots, StateCopies


class CacheManager:
    """A sequence's pages go through `allocate`, any number of `extend` and `commit` calls, and then `free`."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        prefix_caching: bool = True,
        transfers: PageTransfers | None = None,
        layout: CacheLayout = PLAIN,
        copies: StateCopies | None = None,
    ) -> None:
        """With `transfers`, the prefix cache also reaches into slower tiers. A layout with states needs `copies`."""
        self.page_size = page_size
        self.layout = layout
        self.pool = PagePool(num_pages)
        self.connector = OffloadingConnector(self.pool, transfers) if transfers else None
        self._prefix_caching = prefix_caching
        self._snapshots = None
        if layout.state_pages:
            assert copies
            self._snapshots = Snapshots(self.pool, layout, page_size, copies)

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.count

    def match(self, keys: PageKeys, max_tokens: int) -> PrefixMatch:
        """Returns the longest prefix that is in memory, up to `max_tokens`. It changes nothing."""
        max_tokens = self._shareable_tokens(keys, max_tokens)
        if self.layout.is_plain:
            position = 0
            while position + self.page_size <= max_tokens and self._has(keys.key(position // self.page_size)):
                position += self.page_size
            return PrefixMatch(position, position)
        if not max_tokens:
            return PrefixMatch(0, 0)
        snapshots_in = partial(self._snapshots.positions_in, keys) if self._snapshots else self._positions_in
        search = self._prefixes(keys).search(max_tokens, PrefixMatch(0, 0), snapshots_in)
        try:
            pages = next(search)
            while True:
                pages = search.send([self._has(page.key) for page in pages])
        except StopIteration as end:
            match: PrefixMatch = end.value
            return match

    def pages_to_claim(self, keys: PageKeys, num_tokens: int, max_reused_tokens: int) -> int:
        """Returns how many of the pool's available pages `allocate` would take. Hits that are in use take none."""
        rows, missing = self._plan_rows(keys, self.match(keys, max_reused_tokens).position, num_tokens)
        return sum(missing) + sum(not self.pool.ref_counts[page] for row in rows for page in row.pages)

    def allocate(
        self, keys: PageKeys, num_tokens: int, max_reused_tokens: int, slot: int = 0, branch_points: Sequence[int] = ()
    ) -> Allocation | None:
        """Claims pages for `num_tokens`, starting with any cached prefix. Returns None if there are too few.

        Layers with a window get only the pages to start with. `slot` gets the states, and the cache sees to it that
        later sequences can be resumed at the `branch_points`.
        """
        max_reused_tokens = self._shareable_tokens(keys, max_reused_tokens)
        allocation = Allocation(keys, num_tokens, max_reused_tokens, slot, list(branch_points))
        if not self._claim(allocation):
            return None
        if self.connector:
            self._ask_tiers(allocation)
            if not allocation.loading and not self.finish_loading(allocation):
                self.free(allocation)
                return None
        return allocation

    def finish_loading(self, allocation: Allocation) -> bool:
        """Starts the sequence after all that the tiers have brought. If that fails, the allocation has to be freed."""
        if allocation.rows and not allocation.loaded_pages:
            return True
        num_hits_before = allocation.num_hit_tokens
        self._release_pages(allocation)
        if not self._claim(allocation):
            return False
        gain = max(0, allocation.num_hit_tokens - num_hits_before)
        total = sum(allocation.loaded_pages.values())
        allocation.loaded_tokens = {tier: gain * count // total for tier, count in allocation.loaded_pages.items()}
        return True

    def extend(self, allocation: Allocation, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all. If there are too few pages, it changes nothing and returns False."""
        if num_tokens <= allocation.capacity:
            return True
        stop = self._columns_for(num_tokens)
        missing = [max(0, stop - row.stop) for row in allocation.rows]
        pages = self.pool.claim(sum(missing))
        if pages is None:
            return False
        self._add_pages(allocation, missing, pages)
        return True

    def extend_toward(self, allocation: Allocation, num_tokens: int, spare_columns: int) -> None:
        """Makes room for as many of `num_tokens` as it can, while `spare_columns` pages remain for each table."""
        columns = self.pool.available // len(allocation.rows) - spare_columns
        self.extend(allocation, min(num_tokens, allocation.capacity + columns * self.page_size))

    def save_state(self, allocation: Allocation, position: int, num_replayed: int = 0) -> None:
        """Takes a snapshot of the slot, which stands at `position` once that many tentative rows are applied."""
        assert self._snapshots
        if position <= self._shareable_tokens(allocation.keys, position):
            self._snapshots.save(allocation, position, num_replayed)

    def commit(self, allocation: Allocation, num_tokens: int, flush: bool = False) -> None:
        """Offers the full pages and the snapshots of the first `num_tokens` to other sequences, and moves the windows.

        Those tokens must be computed and final. Slower tiers get their pages at once if `flush` is set, and otherwise
        when enough pages have gathered.
        """
        if allocation.uncommitted_snapshots:
            self.commit_states(allocation, num_tokens)
        stop = num_tokens // self.page_size
        if stop <= allocation.num_committed_pages:
            return
        prefixes = self._prefixes(allocation.keys)
        num_shareable = self._shareable_tokens(allocation.keys, num_tokens) // self.page_size
        committed = []
        for column in range(allocation.num_committed_pages, num_shareable):
            for table, row in enumerate(allocation.rows):
                committed.append(prefixes.page(table, column))
                self.pool.publish(row.page(column), committed[-1].key)
        allocation.num_committed_pages = stop
        self._store(allocation, committed, flush)
        for row in allocation.rows:
            if row.window is not None:
                self._slide(allocation, row, row.window)

    def commit_states(self, allocation: Allocation, num_tokens: int) -> None:
        """Does the same for the snapshots alone."""
        assert self._snapshots
        self._store(allocation, self._snapshots.commit(allocation, num_tokens), flush=True)

    def free(self, allocation: Allocation) -> None:
        """Gives the pages back. Those that were committed stay in the prefix cache until they are evicted."""
        full_pages = next((row.pages for row in allocation.rows if row.window is None), [])
        self._release_pages(allocation)
        if self._snapshots:
            self._snapshots.free(allocation, full_pages)
        if self.connector:
            self.connector.on_free(allocation)

    def reset(self, external: bool = False) -> None:
        """Empties the prefix cache, and its slower tiers too if `external` is set."""
        self.pool.reset()
        if external and self.connector:
            self.connector.clear()

    def _claim(self, allocation: Allocation) -> bool:
        """Gives an allocation that has no pages its rows, and starts it after the longest prefix in memory."""
        position, num_matched_tokens = self.match(allocation.keys, allocation.max_reused_tokens)
        rows, missing = self._plan_rows(allocation.keys, position, allocation.num_tokens)
        hits = [page for row in rows for page in row.pages]
        if not self.pool.can_claim(sum(missing), hits):
            return False
        snapshot = self._find_all(self._prefixes(allocation.keys).snapshot(position))
        self.pool.touch(snapshot)
        pages = self.pool.claim(sum(missing), hits)
        assert pages is not None

        allocation.rows = rows
        allocation.num_hit_tokens = position
        allocation.num_committed_pages = rows[0].stop
        self._add_pages(allocation, missing, pages[len(hits) :])
        self._set_branch_points(allocation, num_matched_tokens)
        if self._snapshots:
            self._snapshots.restore(allocation, snapshot)
        return True

    def _plan_rows(self, keys: PageKeys, position: int, num_tokens: int) -> tuple[list[PageRow], list[int]]:
        """Returns rows with the hits of a sequence that is resumed at `position`, and the new pages that each needs."""
        prefixes = self._prefixes(keys)
        rows = []
        missing = []
        for window, hits in zip(self.layout.windows, prefixes.shared(position), strict=True):
            row = PageRow(window, prefixes.columns(window, position).start, self._find_all(hits))
            stop = num_tokens if window is None else min(num_tokens, max(position, window) + WINDOW_HEADROOM)
            rows.append(row)
            missing.append(self._columns_for(stop) - row.stop)
        return rows, missing

    def _add_pages(self, allocation: Allocation, counts: Sequence[int], pages: Iterable[int]) -> None:
        remaining = iter(pages)
        for row, count in zip(allocation.rows, counts, strict=True):
            row.pages += islice(remaining, count)
        allocation.has_unsent = True
        allocation.capacity = min(row.stop for row in allocation.rows) * self.page_size

    def _release_pages(self, allocation: Allocation) -> None:
        """The pages of full attention go last, since the others are of no use without them."""
        self.pool.release(allocation.staged_pages)
        for row in reversed(allocation.rows):
            self.pool.release(row.pages)
        allocation.staged_pages = []
        allocation.rows = []

    def _set_branch_points(self, allocation: Allocation, num_matched_tokens: int) -> None:
        """Where cached pages end without a way to resume there, prompts have been seen to branch: it is a junction."""
        junction = allocation.num_matched_tokens = max(allocation.num_matched_tokens, num_matched_tokens)
        start = max(allocation.num_hit_tokens, self.page_size)
        stop = self._shareable_tokens(allocation.keys, allocation.num_tokens - 1) + 1
        points = {allocation.num_hit_tokens, *(each for each in allocation.given_branch_points if start <= each < stop)}
        if not any(junction - self.page_size < point <= junction for point in points):  # Or it would save too little.
            points.add(junction)
        allocation.branch_points = sorted(points)

    def _slide(self, allocation: Allocation, row: PageRow, window: int) -> None:
        """Frees the pages that have left a window. They stay cached, but only those of a branch point stay for long."""
        num_columns = self._columns_for(window)
        start = max(0, allocation.num_committed_pages - num_columns)
        stops = [point // self.page_size for point in allocation.branch_points]
        wanted = [range(stop - num_columns, stop) for stop in stops]
        for column in range(row.start, start):
            self.pool.release([row.page(column)], evict_first=not any(column in columns for columns in wanted))
        if start > row.start:
            del row.pages[: start - row.start]
            row.start = start

    def _ask_tiers(self, allocation: Allocation) -> None:
        assert self.connector
        prefixes = self._prefixes(allocation.keys)
        position = allocation.num_hit_tokens
        self.connector.on_allocate(allocation, prefixes.needed(position))
        if self.layout.is_plain:  # Every page that is found is of use, so they are read up to the first gap.
            columns = range(position // self.page_size, allocation.max_reused_tokens // self.page_size)
            wanted = [prefixes.page(0, column) for column in columns]
            self.connector.load(allocation, wanted, allocation.rows[0].pages[columns.start :], known_to_exist=False)
        elif position + self.page_size <= allocation.max_reused_tokens:
            known = PrefixMatch(position, allocation.num_matched_tokens)
            search = prefixes.search(allocation.max_reused_tokens, known, self._positions_in)
            self.connector.search(allocation, search, partial(self._load_match, allocation))

    def _load_match(self, allocation: Allocation, match: PrefixMatch) -> None:
        """The allocation trades its rows for the pages of the match, so that it needs no room for both."""
        assert self.connector
        self._set_branch_points(allocation, match.num_matched_tokens)
        if match.position <= allocation.num_hit_tokens:
            return
        if self._snapshots:
            self._snapshots.note(allocation.keys, match.position)
        needed = self._prefixes(allocation.keys).needed(match.position)
        wanted = [page for page in needed if not self._has(page.key)]
        present = self._find_all(page for page in needed if self._has(page.key))
        num_held = allocation.num_pages
        self._release_pages(allocation)
        # It takes as many pages as it had, or later sequences could take those that the rest of its prompt needs.
        staged = self.pool.claim(max(len(wanted), num_held - len(present)), present)
        if staged is not None:
            allocation.staged_pages = staged
            self.connector.load(allocation, wanted, staged[len(present) :], known_to_exist=True)

    def _store(self, allocation: Allocation, pages: Sequence[CachedPage], flush: bool) -> None:
        if self.connector and pages:
            self.connector.on_commit(allocation, pages, flush)

    def _positions_in(self, column: int) -> range:
        return range((column + 1) * self.page_size, column * self.page_size, -1)

    def _prefixes(self, keys: PageKeys) -> Prefixes:
        return Prefixes(keys, self.layout, self.page_size)

    def _has(self, key: bytes) -> bool:
        return self.pool.find(key) is not None

    def _find_all(self, pages: Iterable[CachedPage]) -> list[int]:
        return [number for page in pages if (number := self.pool.find(page.key)) is not None]

    def _columns_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def _shareable_tokens(self, keys: PageKeys, num_tokens: int) -> int:
        return min(num_tokens, keys.max_pages * self.page_size) if self._prefix_caching else 0
