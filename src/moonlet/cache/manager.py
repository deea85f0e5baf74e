"""The one owner of cache pages. It works on integers, and the worker holds the tensors that they index."""

from moonlet.cache.connector import OffloadingConnector, PageTransfers
from moonlet.cache.hashing import PageKeys
from moonlet.cache.pool import Allocation, PagePool


class CacheManager:
    """A sequence's pages go through `allocate`, any number of `extend` and `commit` calls, and then `free`."""

    def __init__(
        self, num_pages: int, page_size: int, prefix_caching: bool = True, transfers: PageTransfers | None = None
    ) -> None:
        """With `transfers`, the prefix cache also reaches into slower tiers, such as a disk."""
        self.page_size = page_size
        self.pool = PagePool(num_pages)
        self.connector = OffloadingConnector(self.pool, transfers) if transfers else None
        self._prefix_caching = prefix_caching

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.count

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def match(self, keys: PageKeys, max_tokens: int) -> list[int]:
        """Returns the pages of the longest prefix that is in memory, up to `max_tokens`. It changes nothing."""
        pages = []
        for index in range(self._shareable_pages(keys, max_tokens)):
            page = self.pool.find(keys.key(index))
            if page is None:
                break
            pages.append(page)
        return pages

    def pages_to_claim(self, keys: PageKeys, num_tokens: int, max_reused_tokens: int) -> int:
        """Returns how many of the pool's available pages `allocate` would take. Hits that are in use take none."""
        hits_in_use = sum(self.pool.ref_counts[page] > 0 for page in self.match(keys, max_reused_tokens))
        return self.pages_for(num_tokens) - hits_in_use

    def allocate(self, keys: PageKeys, num_tokens: int, max_reused_tokens: int) -> Allocation | None:
        """Claims pages for `num_tokens`, starting with any cached prefix. Returns None if there are too few."""
        hits = self.match(keys, max_reused_tokens)
        pages = self.pool.claim(self.pages_for(num_tokens) - len(hits), hits)
        if pages is None:
            return None
        allocation = Allocation(keys, pages, num_hit_pages=len(hits), num_committed_pages=len(hits))
        if self.connector:
            self.connector.on_allocate(allocation, self._shareable_pages(keys, max_reused_tokens))
        return allocation

    def extend(self, allocation: Allocation, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all. If there are too few pages, it changes nothing and returns False."""
        missing = self.pages_for(num_tokens) - len(allocation.pages)
        if missing <= 0:
            return True
        pages = self.pool.claim(missing)
        if pages is None:
            return False
        allocation.pages += pages
        return True

    def commit(self, allocation: Allocation, num_tokens: int, flush: bool = False) -> None:
        """Offers the full pages among the first `num_tokens`, which must be computed and final, to other sequences.

        Slower tiers get them at once if `flush` is set, and otherwise when enough pages have gathered.
        """
        if num_tokens // self.page_size <= allocation.num_committed_pages:
            return
        for index in range(allocation.num_committed_pages, self._shareable_pages(allocation.keys, num_tokens)):
            self.pool.publish(allocation.pages[index], allocation.keys.key(index))
            allocation.num_committed_pages = index + 1
            if self.connector:
                self.connector.on_commit(allocation, index, flush)

    def free(self, allocation: Allocation) -> None:
        """Gives the pages back. Those that were committed stay in the prefix cache until they are evicted."""
        self.pool.release(allocation.pages)
        if self.connector:
            self.connector.on_free(allocation)

    def reset(self, external: bool = False) -> None:
        """Empties the prefix cache, and its slower tiers too if `external` is set."""
        self.pool.reset()
        if external and self.connector:
            self.connector.clear()

    def _shareable_pages(self, keys: PageKeys, num_tokens: int) -> int:
        return min(num_tokens // self.page_size, keys.max_pages) if self._prefix_caching else 0
