"""The queues of the scheduler, one for each API key, and the rules by which the keys take turns."""

from bisect import insort
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from moonlet.cache.pool import PagePool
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

    def start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=queue_order)
        self.last_admission = sequence.admission


def in_turn(queues: Collection[TenantQueue]) -> list[TenantQueue]:
    """The tenant with the fewest running sequences goes first. Among equals, the one that has waited longest does."""
    return sorted(queues, key=lambda queue: (len(queue.running), queue.last_admission))


def victim_when_out_of_pages(queues: Collection[TenantQueue]) -> Sequence:
    """Returns the last running sequence of the tenant that holds the most pages, among those that run several.

    A tenant's only sequence goes last. Otherwise one long prompt could lose its pages again and again, and never end.
    """
    running_several = [queue for queue in queues if len(queue.running) > 1]
    if running_several:
        return max(running_several, key=lambda queue: queue.num_pages).running[-1]
    return max((sequence for queue in queues for sequence in queue.running), key=lambda sequence: sequence.arrival)


def victims_to_admit(
    queues: Collection[TenantQueue], newcomer: TenantQueue, needed_pages: int, has_row: bool, pool: PagePool
) -> list[Sequence]:
    """Returns the sequences that must give way to the newcomer's next one, from tenants with more than their share.

    If they could not make enough room between them, it returns none, so that nothing is preempted in vain.
    """
    remaining = [TenantQueue(running=queue.running.copy()) for queue in queues]
    victims: list[Sequence] = []
    released = Counter[int]()
    available_pages = pool.available
    while not has_row or available_pages < needed_pages:
        queue = _over_in_pages(remaining, newcomer, needed_pages) if has_row else _over_in_rows(remaining, newcomer)
        if queue is None:
            return []
        victim = queue.running.pop()
        assert victim.allocation
        victims.append(victim)
        has_row = True
        # A page that other sequences share is freed only with the last of them.
        released.update(victim.allocation.pages)
        available_pages += sum(released[page] == pool.ref_counts[page] for page in victim.allocation.pages)
    return victims


def _over_in_rows(queues: Collection[TenantQueue], newcomer: TenantQueue) -> TenantQueue | None:
    """Returns a tenant that would still run as many sequences as the newcomer, if it gave up one place."""
    busiest = max(queues, key=lambda queue: len(queue.running))
    return busiest if len(busiest.running) >= len(newcomer.running) + 2 else None


def _over_in_pages(queues: Collection[TenantQueue], newcomer: TenantQueue, needed: int) -> TenantQueue | None:
    """Returns a tenant that holds more pages than the newcomer would, and would still have a sequence running."""
    largest = max(queues, key=lambda queue: queue.num_pages)
    return largest if len(largest.running) > 1 and largest.num_pages > newcomer.num_pages + needed else None


def _num_pages(sequence: Sequence) -> int:
    return sequence.allocation.num_pages if sequence.allocation else 0
