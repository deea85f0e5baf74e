"""What one running sequence holds of the cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

from moonlet.cache.hashing import PageKeys


@dataclass(slots=True)
class PageRow:
    """A sequence's row in one page table. The columns before `start` have left the window, and have no pages."""

    window: int | None
    start: int
    pages: list[int]
    num_sent: int = 0  # The workers know the columns before this one.

    @property
    def stop(self) -> int:
        return self.start + len(self.pages)

    def page(self, column: int) -> int:
        return self.pages[column - self.start]

    def take_unsent(self) -> tuple[int, list[int]]:
        """Returns the first column that the workers do not know yet, and the pages from there on."""
        first = max(self.start, self.num_sent)
        self.num_sent = self.stop
        return first, self.pages[first - self.start :]


class StateSnapshot(NamedTuple):
    """The states after the first `position` tokens. `CacheLayout.snapshot_pages` says what the pages hold."""

    position: int
    pages: list[int]


@dataclass(eq=False)
class Allocation:
    """Only the cache manager and its connector change it."""

    keys: PageKeys
    num_tokens: int  # The sequence had this many when it was admitted.
    max_reused_tokens: int
    slot: int  # Where its states are.
    given_branch_points: list[int]

    rows: list[PageRow] = field(default_factory=list)  # There is one for each page table.
    capacity: int = 0  # Every row has pages up to this token.
    has_unsent: bool = False  # The rows have pages that the workers do not know yet.
    num_hit_tokens: int = 0  # The prefix cache supplied this many, from memory or from a slower tier.
    num_matched_tokens: int = 0  # Their pages were cached. Those past the hit lacked a state, or a window's pages.
    num_committed_pages: int = 0  # This many columns have been offered to other sequences.

    # Where later prompts may part from this sequence, in order. The first is where it was itself resumed.
    branch_points: list[int] = field(default_factory=list)
    uncommitted_snapshots: list[StateSnapshot] = field(default_factory=list)
    snapshot_positions: list[int] = field(default_factory=list)  # Those that it has committed.

    loading: bool = False  # The connector is still at work, so the sequence cannot run yet.
    staged_pages: list[int] = field(default_factory=list)  # It holds these in place of its rows while they are filled.
    loaded_pages: dict[str, int] = field(default_factory=dict)  # How many came from each slower tier.
    loaded_tokens: dict[str, int] = field(default_factory=dict)  # The share of the hit that each of those tiers has.

    def take_unsent(self) -> tuple[int, list[int], list[tuple[int, int, int]]]:
        """Returns the `first_new_page`, the `new_pages` and the `new_window_pages` of the sequence's next chunk."""
        self.has_unsent = False
        first_row, *window_rows = self.rows
        window_pages = []
        for table, row in enumerate(window_rows, 1):
            first_column, pages = row.take_unsent()
            window_pages += [(table, column, page) for column, page in enumerate(pages, first_column)]
        return *first_row.take_unsent(), window_pages

    @property
    def pages(self) -> list[int]:
        """All the pages that it holds."""
        return [*self.staged_pages, *(page for holder in self._holders for page in holder.pages)]

    @property
    def num_pages(self) -> int:
        return len(self.staged_pages) + sum(len(holder.pages) for holder in self._holders)

    @property
    def _holders(self) -> list[PageRow | StateSnapshot]:
        return [*self.rows, *self.uncommitted_snapshots]
