"""Chooses the inputs of an encoder's next batch. An input is never split, and holds nothing between batches."""

from collections import deque
from collections.abc import Iterable


class PackingScheduler:
    """Tenants take turns, and so do a tenant's requests of the best priority, one input at a time.

    So a search query joins the next batch, however many documents are waiting to be indexed.
    """

    def __init__(self, max_tokens: int, max_inputs: int) -> None:
        self._max_tokens = max_tokens
        self._max_inputs = max_inputs
        self._lengths: dict[int, int] = {}  # of the inputs that wait, by id
        # By tenant and then by priority, these are the requests with their ids. Whose turn it is comes first.
        self._queues: dict[str, dict[int, deque[deque[int]]]] = {}

    @property
    def num_waiting(self) -> int:
        return len(self._lengths)

    def add(self, ids: range, lengths: Iterable[int], tenant: str, priority: int) -> None:
        self._lengths.update(zip(ids, lengths, strict=True))
        self._queues.setdefault(tenant, {}).setdefault(priority, deque()).append(deque(ids))

    def remove(self, id: int) -> None:
        """Its place in the queue is passed over when its turn comes."""
        self._lengths.pop(id, None)

    def schedule(self) -> list[int]:
        """An input that is longer than the budget gets a batch of its own."""
        batch: list[int] = []
        tokens = 0
        while self._queues and len(batch) < self._max_inputs:
            tenant, by_priority = next(iter(self._queues.items()))
            priority = min(by_priority)
            id = by_priority[priority][0][0]
            if id in self._lengths:
                tokens += self._lengths[id]
                if batch and tokens > self._max_tokens:
                    break
                del self._lengths[id]
                batch.append(id)
            self._end_turn(tenant, priority)
        return batch

    def _end_turn(self, tenant: str, priority: int) -> None:
        by_priority = self._queues.pop(tenant)
        requests = by_priority[priority]
        ids = requests.popleft()
        ids.popleft()
        if ids:
            requests.append(ids)
        if not requests:
            del by_priority[priority]
        if by_priority:
            self._queues[tenant] = by_priority
