"""Which pages it takes to resume a sequence at some token, and the search for the last token that has them all.

Full attention needs every page before that token. A window needs only the pages that it covers there. Recurrent layers
need a snapshot of their states at exactly that token, since a state cannot be wound back.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from moonlet.cache.hashing import PageKeys
from moonlet.cache.layout import CacheLayout

_KEYS_AT_ONCE = 512  # A question to the slower tiers takes a step, however many keys it has.


class CachedPage(NamedTuple):
    key: bytes
    column: int  # Its place in the sequence, counted in pages.


class PrefixMatch(NamedTuple):
    position: int  # The sequence can be resumed here.
    num_matched_tokens: int  # The layers with full attention have their pages up to here.


# A search yields pages and is sent whether each is cached, so it can wait for a disk as well as ask memory.
Search = Generator[list[CachedPage], list[bool], PrefixMatch]


class Prefixes:
    """The cached pages that one sequence could use."""

    def __init__(self, keys: PageKeys, layout: CacheLayout, page_size: int) -> None:
        self._keys = keys
        self._layout = layout
        self._page_size = page_size

    def page(self, table: int, column: int) -> CachedPage:
        key = self._keys.key(column)
        return CachedPage(key + bytes([table]) if table else key, column)

    def columns(self, window: int | None, position: int) -> range:
        """Returns the columns that are shared with a sequence resumed here. A snapshot brings the last page itself."""
        stop = self.last_column(position) if self._layout.state_pages else position // self._page_size
        if window is None:
            return range(stop)
        return range(min(stop, max(0, position - window + 1) // self._page_size), stop)

    def last_column(self, position: int) -> int:
        return max(0, position - 1) // self._page_size

    def shared(self, position: int) -> list[list[CachedPage]]:
        """Returns the pages of each table that a sequence resumed here shares with others."""
        return [
            [self.page(table, column) for column in self.columns(window, position)]
            for table, window in enumerate(self._layout.windows)
        ]

    def snapshot(self, position: int, count: int | None = None) -> list[CachedPage]:
        """Returns the parts of the snapshot at this position, or the first `count` of them."""
        if not position or not self._layout.state_pages:
            return []
        key = self._keys.key_of_tokens(position)
        column = self.last_column(position)
        return [CachedPage(key + part.to_bytes(4), column) for part in range(count or self._layout.snapshot_pages)]

    def needed(self, position: int) -> list[CachedPage]:
        return [*(page for pages in self.shared(position) for page in pages), *self.snapshot(position)]

    def search(self, max_tokens: int, known: PrefixMatch, snapshots_in: Callable[[int], Iterable[int]]) -> Search:
        """Finds the best match up to `max_tokens`, which is at least the `known` one.

        `snapshots_in(column)` gives the positions that may have a snapshot with that last column, in falling order.
        """
        num_columns = max_tokens // self._page_size
        has_full_table = self._layout.windows[0] is None
        if has_full_table:
            num_columns = yield from self._count_leading(known.num_matched_tokens // self._page_size, num_columns)
        num_matched_tokens = num_columns * self._page_size if has_full_table else 0

        candidates = self._candidates(num_columns, max_tokens, known.position, snapshots_in)
        while positions := list(islice(candidates, _KEYS_AT_ONCE)):
            likely = yield [self._sample_page(position) for position in positions]
            for position, is_likely in zip(positions, likely, strict=True):
                if is_likely and all((yield self._beyond_full_attention(position))):
                    return PrefixMatch(position, max(position, num_matched_tokens))
        return PrefixMatch(known.position, max(known.position, num_matched_tokens))

    def _count_leading(self, start: int, stop: int) -> Generator[list[CachedPage], list[bool], int]:
        for first in range(start, stop, _KEYS_AT_ONCE):
            found = yield [self.page(0, column) for column in range(first, min(stop, first + _KEYS_AT_ONCE))]
            if not all(found):
                return first + found.index(False)
        return stop

    def _candidates(
        self, num_columns: int, max_tokens: int, floor: int, snapshots_in: Callable[[int], Iterable[int]]
    ) -> Iterator[int]:
        """Yields the positions above `floor` in falling order."""
        if not self._layout.state_pages:
            yield from range(num_columns * self._page_size, floor, -self._page_size)
            return
        for column in range(num_columns, floor // self._page_size - 1, -1):
            yield from (position for position in snapshots_in(column) if floor < position <= max_tokens)

    def _sample_page(self, position: int) -> CachedPage:
        """Returns one of the pages that are needed here, so that a single key rules out most positions."""
        if self._layout.state_pages:
            return self.snapshot(position, count=1)[0]
        return self.page(len(self._layout.windows) - 1, self.last_column(position))

    def _beyond_full_attention(self, position: int) -> list[CachedPage]:
        pages = self.snapshot(position)
        for table, window in enumerate(self._layout.windows):
            if window is not None:
                pages += (self.page(table, column) for column in self.columns(window, position))
        return pages
