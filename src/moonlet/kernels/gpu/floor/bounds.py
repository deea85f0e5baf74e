"""What the host knows of a step's size, which decides the shapes of the floor's attention.

A graph fixes those shapes. A step whose attention runs on the floor therefore has a graph for each power of two of its
sequences and of its longest length, recorded when that size first comes. A graph also fixes which adapters the
floor applies, so it is recorded again when those change.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from moonlet.kernels.gpu.card import power_of_two
from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.low_rank import LowRankTable

FEWEST_RECORDED_KEYS = 1024


class StepBounds(NamedTuple):
    sequences: int
    keys: int


class BoundsSource(NamedTuple):
    """A paging's way to ask for the bounds, and the most that its page table allows."""

    ask: Callable[[], tuple[int, int]]
    most: StepBounds

    def exact(self) -> StepBounds:
        sequences, keys = self.ask()
        return StepBounds(min(sequences, self.most.sequences), min(max(keys, 1), self.most.keys))

    def rounded(self) -> StepBounds:
        sequences, keys = self.ask()
        keys = max(power_of_two(keys), FEWEST_RECORDED_KEYS)
        return StepBounds(min(power_of_two(sequences), self.most.sequences), min(keys, self.most.keys))


class GraphDependencies(NamedTuple):
    sources: set[BoundsSource]
    tables: set[LowRankTable]

    def size(self) -> tuple[StepBounds, ...]:
        return tuple(source.rounded() for source in self.sources)

    def adapters_version(self) -> int:
        return sum(table.version for table in self.tables)


class BoundsReader:
    def __init__(self) -> None:
        self._recorded: GraphDependencies | None = None

    def read(self, paging: Paging) -> StepBounds:
        sequences, pages = paging.page_table.shape
        most = StepBounds(sequences, pages * PAGE_SIZE)
        if paging.bounds is None:
            return most
        source = BoundsSource(paging.bounds, most)
        if self._recorded is None:
            return source.exact()
        self._recorded.sources.add(source)
        return source.rounded()

    def depend_on(self, table: LowRankTable) -> None:
        if self._recorded is not None:
            self._recorded.tables.add(table)

    @contextmanager
    def recording(self) -> Iterator[GraphDependencies]:
        """Collects what the graph comes to depend on."""
        self._recorded = GraphDependencies(set(), set())
        try:
            yield self._recorded
        finally:
            self._recorded = None
