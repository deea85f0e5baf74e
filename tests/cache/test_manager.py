from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fixtures.tiers import SlowTiers
from moonlet.cache.hashing import GivenPageKeys, TokenPageKeys
from moonlet.cache.manager import CacheManager

PAGES = 10
PAGE_SIZE = 2
BITS = st.lists(st.integers(0, 1), min_size=1, max_size=9)


def keys_of(tokens):
    return TokenPageKeys(tokens, PAGE_SIZE)


def test_only_committed_pages_are_found():
    cache = CacheManager(PAGES, PAGE_SIZE)
    allocation = cache.allocate(keys_of([1] * 7), 7, 6)
    assert cache.match(keys_of([1] * 7), 6).position == 0
    cache.commit(allocation, 5)
    assert cache.match(keys_of([1] * 7), 6).position == 4
    assert cache.match(keys_of([1] * 7), 3).position == 2


def test_a_request_that_does_not_fit_changes_nothing():
    cache = CacheManager(3, PAGE_SIZE)
    allocation = cache.allocate(keys_of([1] * 4), 4, 3)
    assert cache.allocate(keys_of([2] * 4), 4, 3) is None
    assert not cache.extend(allocation, 7)
    assert (len(allocation.pages), cache.pool.available) == (2, 1)


def test_pages_past_the_given_keys_are_not_shared():
    cache = CacheManager(PAGES, PAGE_SIZE)
    cache.commit(cache.allocate(GivenPageKeys([b"a"]), 6, 5), 6)
    assert cache.allocate(GivenPageKeys([b"a"]), 6, 5).num_hit_tokens == PAGE_SIZE


class CacheUsers(RuleBasedStateMachine):
    """Sequences come, grow, draft, are preempted and leave, while slow tiers store and load their pages.

    `memory` stands for the workers' tensors. A full page holds all the tokens up to its end.
    """

    @initialize(offloads=st.booleans())
    def start(self, offloads):
        self.memory = {}
        self.tiers = SlowTiers(self.memory)
        self.cache = CacheManager(PAGES, PAGE_SIZE, transfers=self.tiers if offloads else None)
        self.running = {}  # The tokens of each allocation.
        self.preempted = []
        self.loading = []

    def pick(self, index):
        return list(self.running)[index % len(self.running)]

    @rule(tokens=BITS)
    def admit(self, tokens):
        available = self.cache.pool.available
        allocation = self.cache.allocate(keys_of(tokens), len(tokens), len(tokens) - 1)
        if allocation:
            self.running[allocation] = tokens
            if allocation.loading:
                self.loading.append(allocation)
        else:
            assert self.cache.pool.available == available < len(tokens) / PAGE_SIZE

    @precondition(lambda self: self.preempted)
    @rule()
    def resume(self):
        self.admit(self.preempted.pop())

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 9), draft=BITS, num_accepted=st.integers(0, 9))
    def compute_with_a_draft(self, index, draft, num_accepted):
        allocation = self.pick(index)
        tokens = self.running[allocation]
        if allocation in self.loading or not self.cache.extend(allocation, len(tokens) + len(draft)):
            return
        for page_index in range(allocation.num_committed_pages, len(allocation.pages)):
            page = allocation.pages[page_index]
            assert self.cache.pool.ref_counts[page] == 1
            self.memory[page] = {"tokens": [*tokens, *draft][: (page_index + 1) * PAGE_SIZE]}
        tokens += draft[:num_accepted]
        self.cache.commit(allocation, len(tokens), flush=index % 2)

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 9), comes_back=st.booleans())
    def preempt_or_abort(self, index, comes_back):
        allocation = self.pick(index)
        self.cache.free(allocation)
        tokens = self.running.pop(allocation)
        if comes_back:
            self.preempted.append(tokens)

    @precondition(lambda self: self.cache.connector)
    @rule(reads=st.integers(0, 3), writes=st.integers(0, 3))
    def offload(self, reads, writes):
        self.cache.connector.transfer()
        self.tiers.work(reads, writes)
        self.cache.connector.transfer()
        for allocation in self.loading.copy():
            if not allocation.loading:
                self.loading.remove(allocation)
                assert allocation not in self.running or self.cache.finish_loading(allocation)

    @rule(external=st.sampled_from([False, False, False, True]))
    def reset(self, external):
        self.cache.reset(external)

    @invariant()
    def pages_are_conserved(self):
        owners = Counter(page for allocation in self.running for page in allocation.pages)
        assert self.cache.pool.ref_counts == [owners[page] for page in range(PAGES)]
        assert len(owners) + self.cache.pool.available == PAGES

    @invariant()
    def hits_hold_their_sequences_own_tokens(self):
        for allocation, tokens in self.running.items():
            for index, page in enumerate(allocation.pages[: allocation.num_committed_pages]):
                assert self.memory[page] == {"tokens": tokens[: (index + 1) * PAGE_SIZE]}

    def teardown(self):
        if hasattr(self, "cache"):
            for allocation in self.running:
                self.cache.free(allocation)
            assert sorted(self.cache.pool.claim(PAGES)) == list(range(PAGES))


TestCacheUsers = CacheUsers.TestCase
TestCacheUsers.settings = settings(max_examples=60, stateful_step_count=60)
