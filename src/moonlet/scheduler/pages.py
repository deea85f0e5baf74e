"""Which cache pages are free, who shares them, and which prefixes they hold."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Each page is in exactly one state: owned by sequences, idle with a prefix in it, or free.

    A key stands for a full page's tokens together with everything before them.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.owners = [0] * count
        # A stack, so that the pages last used come back first and untouched memory stays untouched.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix. They stay valid only until the next `claim`."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def claim(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Own the `shared` pages and `count` new ones, or change nothing if there are too few."""
        if count > self.available - sum(page in self._idle for page in shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._free.pop() if self._free else self._evict() for _ in range(count))]
        for page in pages:
            self.owners[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later sequences. Of two pages with one key, the first is kept."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a prefix is useless without its start, so the start is evicted last.
        for page in reversed(pages):
            self.owners[page] -= 1
            if self.owners[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        """Withdraw every prefix. Pages that are owned stay with their owners."""
        self._free += self._idle
        self._idle, self._page_of, self._key_of = OrderedDict(), {}, {}

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
