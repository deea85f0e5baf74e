"""The queues of the scheduler, one for each API key, and the rules by which the keys take turns."""

from bisect import insort
from collections.abc import Collection
from dataclasses import dataclass, field

from moonlet.scheduler.sequence import Sequence, queue_order


@dataclass(eq=False)
class TenantQueue:
    """The sequences of one tenant. Both lists are in `queue_order`, so priorities never compete across tenants."""

    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    last_admission: int = 0  # A count that grows with every admission of any tenant.

    @property
    def num_pages(self) -> int:
        return sum(map(_num_pages, self.running))

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=queue_order)

    def start(self, sequence: Sequence, admission: int) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=queue_order)
        self.last_admission = admission


def in_turn(queues: Collection[TenantQueue]) -> list[TenantQueue]:
    """The tenant with the fewest running sequences goes first. Among equals, the one that has waited longest does."""
    return sorted(queues, key=lambda queue: (len(queue.running), queue.last_admission))


def victim_when_out_of_pages(queues: Collection[TenantQueue]) -> Sequence:
    """Returns the last running sequence of the tenant that holds the most pages."""
    return max(queues, key=lambda queue: queue.num_pages).running[-1]


def victim_for_a_row(queues: Collection[TenantQueue], newcomer: TenantQueue) -> Sequence | None:
    """Returns a sequence whose tenant would still run as many as the newcomer's, if it gave up its place."""
    busiest = max(queues, key=lambda queue: len(queue.running))
    return busiest.running[-1] if len(busiest.running) >= len(newcomer.running) + 2 else None


def victim_for_pages(queues: Collection[TenantQueue], newcomer: TenantQueue, needed: int) -> Sequence | None:
    """Returns a sequence whose tenant holds more pages than the newcomer's would, and would still have one running."""
    largest = max(queues, key=lambda queue: queue.num_pages)
    if len(largest.running) > 1 and largest.num_pages > newcomer.num_pages + needed:
        return largest.running[-1]
    return None


def _num_pages(sequence: Sequence) -> int:
    return len(sequence.allocation.pages) if sequence.allocation else 0
