from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from moonlet.scheduler.offloading import OffloadingScheduler
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import MediaSpan, Sequence
from tests.support.tiers import SlowTiers


def scheduler(**limits):
    return Scheduler(
        Limits(**{"pages": 20, "page_size": 4, "sequences": 8, "tokens": 100, "encoder_cost": 10} | limits)
    )


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.samples:
            chunk.sequence.append(9)
        scheduler.complete(chunk)
    return [(chunk.sequence.id, chunk.start, chunk.stop) for chunk in chunks]


def cached_tokens(scheduler, sequence):
    scheduler.add(sequence)
    step(scheduler)
    scheduler.remove(sequence)
    return sequence.cached


def test_decoding_goes_first_and_a_long_prompt_takes_the_rest_of_the_budget():
    s = scheduler(tokens=8)
    s.add(Sequence(0, [1, 2, 3]))
    s.add(Sequence(1, list(range(15))))
    assert [step(s) for _ in range(3)] == [[(0, 0, 3), (1, 0, 5)], [(0, 3, 4), (1, 5, 12)], [(0, 4, 5), (1, 12, 15)]]


def test_whole_pages_are_reused_but_never_the_last_token():
    s = scheduler()
    assert cached_tokens(s, Sequence(0, list(range(12)))) == 0
    assert cached_tokens(s, Sequence(1, list(range(12)))) == 8
    assert cached_tokens(s, Sequence(2, list(range(13)))) == 12
    assert cached_tokens(s, Sequence(3, [*range(6), 99, 99, 8, 9])) == 4
    assert cached_tokens(s, Sequence(4, list(range(13)), salt="other")) == 0
    assert cached_tokens(s, Sequence(5, list(range(13)), reusable=0)) == 0


def test_the_same_tokens_around_another_picture_share_only_what_comes_before_it():
    s = scheduler()
    hits = [cached_tokens(s, Sequence(0, [7] * 17, [MediaSpan(5, 10, digest, 1)])) for digest in (b"a", b"b", b"a")]
    assert hits == [0, 4, 16]


def test_eviction_takes_the_end_of_the_oldest_prefix():
    s = scheduler(pages=4)
    cached_tokens(s, Sequence(0, list(range(12))))
    cached_tokens(s, Sequence(1, [50] * 8))
    assert cached_tokens(s, Sequence(2, list(range(13)))) == 8


def test_the_newest_sequence_is_preempted_and_later_resumes():
    s = scheduler(pages=2, prefix_caching=False)
    s.add(first := Sequence(0, [1] * 4))
    s.add(Sequence(1, [2] * 4))
    assert [step(s), step(s)] == [[(0, 0, 4), (1, 0, 4)], [(0, 4, 5)]]
    s.remove(first)
    assert step(s) == [(1, 0, 5)] and s.preemptions == 1


def test_a_chunk_stops_before_an_item_that_the_encoder_budget_cannot_cover():
    s = scheduler()
    s.add(Sequence(0, [7] * 20, [MediaSpan(at, at + 4, b"%d" % at, cost) for at, cost in [(1, 50), (6, 6), (11, 4)]]))
    assert [step(s), step(s)] == [[(0, 0, 6)], [(0, 6, 20)]]


def test_a_pipeline_decodes_its_sequences_in_as_many_groups_as_it_has_stages():
    s = scheduler(pp_size=2)
    for id in range(4):
        s.add(Sequence(id, [1, 2]))
    step(s)
    assert [[chunk.sequence.id for chunk in s.schedule()] for _ in range(3)] == [[0, 1], [2, 3], []]


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=20),
        "picture": st.none() | st.sampled_from([b"a", b"b"]),
        "reply": st.integers(1, 12),
        "arrives": st.integers(0, 15),
        "held": st.sets(st.integers(0, 30)),
        "cancelled": st.none() | st.integers(0, 30),
    }
)
LIMITS = st.builds(
    Limits,
    pages=st.integers(8, 16),  # the longest request needs 8
    page_size=st.just(4),
    sequences=st.integers(1, 6),
    tokens=st.integers(1, 24),
    encoder_cost=st.integers(0, 8),
    prefix_caching=st.booleans(),
    pp_size=st.integers(1, 3),
)


@settings(max_examples=500)
@given(LIMITS, st.booleans(), st.lists(REQUESTS, min_size=1, max_size=10), st.sampled_from([None, 1, 3]))
def test_every_request_ends_reads_only_its_own_history_and_leaves_no_page_behind(limits, overlap, requests, lag):
    memory = {}  # page -> place -> what the real cache would depend on
    tiers = SlowTiers(memory)  # they do a job of each kind every `lag` steps
    s, size = OffloadingScheduler(limits, tiers) if lag else Scheduler(limits), limits.page_size
    sequences, table, ended, started, unread = {}, {}, set(), deque(), []
    truth = [list(request["prompt"]) for request in requests]  # with the tokens that the scheduler has yet to learn

    def history(sequence, position):
        digests = [span.digest for span in sequence.media_in(0, position + 1)]
        return truth[sequence.id][: position + 1], digests

    def end(id):
        s.remove(sequences.pop(id))
        ended.add(id)

    def read():
        while unread:
            chunk, drawn = unread.pop(0)
            if (id := chunk.sequence.id) not in ended:
                s.complete(chunk)
                if drawn:
                    chunk.sequence.tokens[chunk.stop] = truth[id][chunk.stop]
                if len(truth[id]) == len(requests[id]["prompt"]) + requests[id]["reply"] == chunk.stop + drawn:
                    end(id)

    for now in range(3000):
        for id, request in enumerate(requests):
            if now == request["arrives"]:
                length = len(request["prompt"])
                media = [MediaSpan(length // 2, length, request["picture"], 5)] if request["picture"] else []
                s.add(sequences.setdefault(id, Sequence(id, list(request["prompt"]), media)))
            if id in sequences:
                sequences[id].held = now in request["held"]
            if now == request["cancelled"] and id in sequences:
                end(id)

        chunks = s.schedule()
        waits = any(each.held for each in sequences.values()) or (lag and s.awaited)
        assert chunks or started or unread or not sequences or waits
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= limits.tokens and len(s.running) <= limits.sequences
        owners = Counter(page for sequence in sequences.values() for page in sequence.pages)
        assert [owners[page] for page in range(limits.pages)] == s.pool.owners
        assert len(owners) + s.pool.available == limits.pages

        for chunk in chunks:
            sequence = chunk.sequence
            table[sequence.row] = table.get(sequence.row, [])[: chunk.listed] + chunk.pages[chunk.listed :]
            for position in range(chunk.stop):
                page = table[sequence.row][position // size]
                if position >= chunk.start:
                    assert owners[page] == 1
                    memory[page] = memory.get(page, {}) | {position % size: history(sequence, position)}
                assert memory[page][position % size] == history(sequence, position)

        started += [chunks] if chunks else []
        read()
        if started and (not chunks or len(started) == limits.pp_size):
            for chunk in started.popleft():
                if drawn := chunk.samples and not chunk.sequence.ended:
                    if chunk.sequence.held:
                        chunk.sequence.rewind()
                    drawn = not chunk.sequence.held
                unread.append((chunk, drawn))
                if drawn:
                    assert chunk.stop == len(truth[chunk.sequence.id])  # each position is sampled once
                    truth[chunk.sequence.id].append(sum(truth[chunk.sequence.id]) % 2)
                    chunk.sequence.append(-1)
        if not overlap:
            read()
        if lag:
            tiers.work(now % lag == 0, now % lag == 0)
            s.transfer()
            if now == 20:
                s.forget()
        if len(ended) == len(requests):
            break

    assert len(ended) == len(requests)
    assert sorted(s.pool.claim(limits.pages)) == list(range(limits.pages))


def test_the_urgent_start_first_and_equals_keep_their_order():
    s = scheduler(sequences=3)
    for id, priority in enumerate([5, 0, -1, 0]):
        s.add(Sequence(id, [id, 1], priority=priority))
    assert [id for id, _, _ in step(s)] == [2, 1, 3]


def test_the_least_urgent_is_preempted_though_it_came_first():
    s = scheduler(pages=2)
    s.add(idle := Sequence(0, [1, 2], priority=1))
    step(s)
    s.add(Sequence(1, [3, 4, 5, 6]))
    step(s)
    assert step(s) == [(1, 4, 5)] and [*s.waiting] == [idle]
