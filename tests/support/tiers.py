"""Tiers for a scheduler, whose jobs end when the test says so."""

from collections import deque
from concurrent.futures import Future
from itertools import takewhile


class SlowTiers:
    """`cache` has the contents of each page by its number, and `held` by its key."""

    batch_size = 2

    def __init__(self, cache=None):
        self.cache, self.held, self.stamps = {} if cache is None else cache, {}, {}
        self.reads, self.writes, self._fetched = deque(), deque(), deque()

    def work(self, reads=1000, writes=1000):
        for jobs, count in (self.writes, writes), (self.reads, reads):
            for _ in range(min(count, len(jobs))):
                future, job = jobs.popleft()
                future.set_result(job())

    def fetch(self, keys):
        self._fetched.append(found := [])

        def job():
            found.extend(self.held[key] for key in takewhile(self.held.__contains__, dict(keys)))
            return ["disk"] * len(found)

        return self._queued(self.reads, job)

    def place(self, pages):
        self.cache.update(zip(pages, self._fetched.popleft()[: len(pages)], strict=True))

    def store(self, keys, pages):
        copies = dict(zip(dict(keys), [dict(self.cache.get(page, {})) for page in pages], strict=True))
        self.stamps.update(keys)
        return self._queued(self.writes, lambda: self.held.update(copies) or [])

    def touch(self, keys):
        self.stamps.update(keys)
        return self._queued(self.writes, lambda: [each for each in keys if each[0] not in self.held])

    def clear(self):
        return self._queued(self.writes, lambda: self.held.clear() or [])

    def _queued(self, jobs, job):
        jobs.append((future := Future(), job))
        return future
