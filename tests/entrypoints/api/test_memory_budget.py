import contextvars
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from fixtures.budgets import MIB
from fixtures.waiting import eventually
from moonlet import RequestError
from moonlet.entrypoints.api.memory import MemoryBudget, give_back, scratch, take
from moonlet.inputs.account import Abandoned


class Client:
    """A request that takes memory on a thread, as the server's do."""

    def __init__(self, budget, pool, tenant=""):
        self._context = contextvars.Context()
        self._pool = pool
        self._request = budget.request(tenant)
        self.account = self._context.run(self._request.__enter__)

    def run(self, work, *arguments):
        return self._pool.submit(self._context.copy().run, work, *arguments)

    def take(self, mib):
        return self.run(take, mib * MIB)

    def end(self):
        if not self.account.closed:
            self._context.run(self._request.__exit__, None, None, None)


@pytest.fixture
def budget():
    return MemoryBudget(300 * MIB)  # 100 shared, and 200 in reserve


@pytest.fixture
def clients(budget):
    with ThreadPoolExecutor(4) as pool:
        made = [Client(budget, pool) for _ in range(4)]
        yield made
        for client in made:
            client.end()


def test_outside_a_request_nothing_is_limited():
    with scratch(2**60) as keep:
        take(2**60)
        keep(1)


def test_a_request_may_take_two_thirds_and_no_more(budget):
    with budget.request() as account:
        take(200 * MIB)
        with pytest.raises(RequestError, match="--request-memory-bytes"):
            take(1)
        assert account.held == 200 * MIB


def test_scratch_is_given_back_but_for_what_is_kept(budget):
    with budget.request() as account:
        take(1)
        with scratch(20) as keep:
            take(300)
            keep(4000)
            assert account.held == 321
        assert account.held == 4001


def test_large_requests_go_by_age_and_a_smaller_one_passes_them(budget, clients):
    first, older, younger, small = clients
    first.take(150).result(5)
    late = younger.take(150)
    eventually(lambda: budget.waiting == 1)
    early = older.take(150)
    eventually(lambda: budget.waiting == 2)
    small.take(40).result(5)
    first.run(give_back, 140 * MIB).result(5)  # what is left fits in the shared part
    early.result(5)
    assert not late.done()
    older.end()
    late.result(5)


def test_tenants_take_turns(budget):
    with ThreadPoolExecutor(5) as pool:
        clients = [Client(budget, pool, tenant) for tenant in "aaabb"]
        clients[0].take(150).result(5)
        taking = [None, *(client.take(150) for client in clients[1:])]
        eventually(lambda: budget.waiting == 4)
        try:
            for holder, successor in pairwise([0, 3, 1, 4, 2]):
                clients[holder].end()
                taking[successor].result(5)
        finally:
            for client in clients:
                client.end()


def test_a_request_that_ends_stops_waiting(budget, clients):
    clients[0].take(200).result(5)
    waiting = clients[1].take(200)
    eventually(lambda: budget.waiting)
    clients[1].end()
    assert isinstance(waiting.exception(5), Abandoned) and not budget.waiting


def test_memory_counts_until_an_abandoned_thread_has_let_go(budget, clients):
    go_on = threading.Event()

    def decode():
        with scratch(200 * MIB):
            go_on.wait(5)

    clients[0].run(decode)
    eventually(lambda: clients[0].account.held)
    clients[0].end()
    waiting = clients[1].take(200)
    eventually(lambda: budget.waiting)
    go_on.set()
    waiting.result(5)


def test_requests_that_grow_at_random_all_finish_and_never_exceed_the_budget(budget):
    held, totals = {}, []

    def request(seed):
        chance = random.Random(seed)
        with budget.request():
            for _ in range(10):
                take(size := chance.randrange(15 * MIB))
                held[seed] = held.get(seed, -MIB) + size  # the first MiB is not counted
                with scratch(extra := chance.randrange(50 * MIB)):
                    totals.append(sum(held.copy().values()) + extra)
                    time.sleep(0)
            del held[seed]

    threads = [threading.Thread(target=request, args=(seed,), daemon=True) for seed in range(64)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(totals) == 640)
    assert 200 * MIB < max(totals) <= 300 * MIB
