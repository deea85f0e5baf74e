"""Which cache pages are free, who shares them, and which prefixes they hold."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Each page is in exactly one state: owned by sequences, idle with a cached prefix in it, or free."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.ref_counts = [0] * count
        # This is a stack, so that the pages used last come back first and untouched memory stays untouched.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next page to be evicted comes first.
        self._page_of_key: dict[bytes, int] = {}
        self._key_of_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        """Returns the page that holds this prefix. Unless it is claimed, the next `claim` may evict it."""
        return self._page_of_key.get(key)

    def can_claim(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count <= self.available - sum(page in self._idle for page in shared)

    def claim(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Returns the `shared` pages and `count` new ones. If there are too few, it changes nothing."""
        if not self.can_claim(count, shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = list(shared)
        for _ in range(count):
            pages.append(self._free.pop() if self._free else self._evict())
        for page in pages:
            self.ref_counts[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to later sequences. Of two pages with one key, the first is kept."""
        if key not in self._page_of_key:
            self._page_of_key[key] = page
            self._key_of_page[page] = key

    def forget(self, key: bytes) -> None:
        page = self._page_of_key.pop(key, None)
        if page is None:
            return
        del self._key_of_page[page]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def touch(self, pages: Sequence[int]) -> None:
        """Puts those of the pages that are idle last in the order of eviction."""
        for page in reversed(pages):
            if page in self._idle:
                self._idle.move_to_end(page)

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        # A prefix is useless without its start, so the last page is released first and evicted first.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self._key_of_page:
                self._idle[page] = None
                if evict_first:
                    self._idle.move_to_end(page, last=False)
            else:
                self._free.append(page)

    def reset(self) -> None:
        """Forgets every cached prefix. Pages that are owned stay with their owners."""
        self._free += self._idle
        self._idle.clear()
        self._page_of_key.clear()
        self._key_of_page.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of_key[self._key_of_page.pop(page)]
        return page
