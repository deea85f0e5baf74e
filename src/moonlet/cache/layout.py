"""How layers of several kinds share one pool of pages.

All pages have one size, so any of them can hold any of these:

- The keys and values of 16 tokens in all layers with full attention.
- The same for one group of layers with a sliding window. A group is as large as the first, and lies in the same
  tensors. A sequence has a page table for each group.
- One part of a snapshot of the recurrent layers' states.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

from moonlet.cache.spec import CacheSpec, PagedSpec, StateSpec, bytes_per_token

# Beyond its window, a running sequence is sure to have pages for this many tokens. It takes more if they are free.
WINDOW_HEADROOM = 512
# A prompt's chunk may run this many tokens past a snapshot. That covers what templates write after the last header.
PROMPT_TAIL = 8
_MAX_GROUPS = 8  # The most for one window. Each has a page table, which every step has to update.


@dataclass(frozen=True)
class CacheNeeds:
    """What one rank keeps. It is plain data, so that the ranks can agree on a layout."""

    layers: tuple[PagedSpec, ...] = ()  # The decoder's attention layers.
    element_bytes: int = 2
    scaled: bool = False
    other_token_bytes: int = 0  # What a draft model and the talker keep for each token.
    state_bytes: int = 0  # The states of one sequence, over all recurrent layers.
    input_bytes: int = 0  # The inputs of those layers for one token.
    draft_tokens: int = 0  # The most in a draft.

    @classmethod
    def of(
        cls,
        decoder_specs: Sequence[CacheSpec],
        all_specs: Sequence[CacheSpec],
        element_bytes: int,
        scaled: bool,
        draft_tokens: int,
    ) -> "CacheNeeds":
        layers = tuple(spec for spec in decoder_specs if isinstance(spec, PagedSpec))
        states = [spec for spec in decoder_specs if isinstance(spec, StateSpec)]
        return cls(
            layers,
            element_bytes,
            scaled,
            bytes_per_token(all_specs, element_bytes, scaled) - bytes_per_token(layers, element_bytes, scaled),
            sum(spec.state_bytes for spec in states),
            sum(spec.input_bytes for spec in states),
            draft_tokens,
        )

    @property
    def token_bytes(self) -> int:
        """What a token takes while it is inside every window."""
        return bytes_per_token(self.layers, self.element_bytes, self.scaled) + self.other_token_bytes


class LayerPlace(NamedTuple):
    table: int
    tensor: tuple[PagedSpec, int]  # The layers that agree in this use the same tensors.


@dataclass(frozen=True)
class CacheLayout:
    """All ranks of an engine have the same one."""

    windows: tuple[int | None, ...] = (None,)  # The window of each page table. Only the first can be without one.
    state_pages: int = 0  # The pages that the states of one sequence fill.
    draft_tokens: int = 0

    @classmethod
    def of(cls, ranks: Sequence[CacheNeeds], page_size: int) -> "CacheLayout":
        layout = cls(_windows(ranks), draft_tokens=max(needs.draft_tokens for needs in ranks))
        state_bytes = max(needs.state_bytes for needs in ranks)
        if not state_bytes:
            return layout
        # A rank with fewer attention layers pads its pages, so they are never larger than the fullest rank's.
        page_bytes = page_size * max(layout._decoder_token_bytes(needs, scaled=False) for needs in ranks)
        return replace(layout, state_pages=-(-state_bytes // page_bytes) if page_bytes else 1)

    @property
    def is_plain(self) -> bool:
        """Whether a sequence can be resumed after any page that is cached."""
        return self.windows == (None,) and not self.state_pages

    @property
    def snapshot_pages(self) -> int:
        """Besides the states, a snapshot has a copy of the last page in each table, which need not be full."""
        return self.state_pages + len(self.windows) if self.state_pages else 0

    @property
    def max_tentative(self) -> int:
        """The most rows of a sequence that a step computes without keeping them in its state."""
        return max(PROMPT_TAIL, 1 + self.draft_tokens)

    def place(self, layers: Sequence[PagedSpec]) -> list[LayerPlace]:
        """Deals the layers out to the tables of their window. One whose window has no table keeps all its pages."""
        turns = {
            window: cycle([table for table, own in enumerate(self.windows) if own == window]) for window in self.windows
        }
        taken = Counter[tuple[int, PagedSpec]]()
        places = []
        for spec in layers:
            table = next(turns[spec.window if spec.window in turns else None])
            shape = replace(spec, window=None)
            places.append(LayerPlace(table, (shape, taken[table, shape])))
            taken[table, shape] += 1
        return places

    def page_bytes(self, needs: CacheNeeds, page_size: int) -> int:
        own_bytes = page_size * (self._decoder_token_bytes(needs, needs.scaled) + needs.other_token_bytes)
        if not self.state_pages:
            return own_bytes
        room = page_size * self._decoder_token_bytes(needs, scaled=False)
        return own_bytes + max(0, -(-needs.state_bytes // self.state_pages) - room)

    def slot_bytes(self, needs: CacheNeeds) -> int:
        """Returns what a running sequence takes outside the pages: its states, and the inputs of tentative rows."""
        return needs.state_bytes + self.max_tentative * needs.input_bytes

    def pages_for(self, num_tokens: int, page_size: int) -> int:
        """Returns the pages with which a sequence can reach this length."""
        whole = -(-num_tokens // page_size)
        # Neither end of a window need lie between two pages, and pages leave it only when another one is full.
        return sum(
            whole if window is None else min(whole, (window + WINDOW_HEADROOM) // page_size + 3)
            for window in self.windows
        )

    def max_length(self, num_pages: int, page_size: int, limit: int) -> int:
        """Returns the greatest length up to `limit` that a sequence can reach with these pages."""
        return bisect_right(range(1, limit + 1), num_pages, key=lambda length: self.pages_for(length, page_size))

    def _decoder_token_bytes(self, needs: CacheNeeds, scaled: bool) -> int:
        tensors = {place.tensor for place in self.place(needs.layers)}
        return sum(shape.bytes_per_token(needs.element_bytes, scaled) for shape, _ in tensors)


PLAIN = CacheLayout()


def _windows(ranks: Sequence[CacheNeeds]) -> tuple[int | None, ...]:
    counts = Counter(spec.window for needs in ranks for spec in needs.layers)
    num_full = counts.pop(None, 0)
    has_full_table = num_full or not counts or any(needs.other_token_bytes for needs in ranks)
    group_size = num_full or (1 if has_full_table else min(counts.values()))
    windows: list[int | None] = [None] if has_full_table else []
    for window, count in counts.items():
        windows += [window] * min(_MAX_GROUPS, -(-count // group_size))
    return tuple(windows)
