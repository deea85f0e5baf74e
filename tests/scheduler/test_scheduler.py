import random
from collections import Counter

import pytest

from fixtures.pretend_engine import PretendEngine, PretendWorkers
from fixtures.scheduling import PAGE_SIZE, run_step, scheduler_of, sequence_of
from fixtures.tiers import SlowTiers
from moonlet.cache.hashing import MediaSpan, TokenPageKeys
from moonlet.cache.layout import CacheLayout
from moonlet.scheduler.output import ModelOutput
from moonlet.scheduler.sequence import Sequence
from moonlet.scheduler.speculation import DraftPlanner


def cached_tokens(scheduler, sequence):
    scheduler.add(sequence)
    run_step(scheduler)
    scheduler.remove(sequence.id)
    return sequence.num_cached_tokens


def test_decoding_goes_first_and_a_long_prompt_takes_the_rest_of_the_budget():
    scheduler = scheduler_of(tokens=8)
    scheduler.add(sequence_of(0, [1, 2, 3]))
    scheduler.add(sequence_of(1, range(15)))
    steps = [run_step(scheduler) for _ in range(3)]
    assert steps == [[(0, 0, 3), (1, 0, 5)], [(0, 3, 4), (1, 5, 12)], [(0, 4, 5), (1, 12, 15)]]


def test_whole_pages_are_reused_but_never_the_last_token():
    scheduler = scheduler_of()
    assert cached_tokens(scheduler, sequence_of(0, range(12))) == 0
    assert cached_tokens(scheduler, sequence_of(1, range(12))) == 8
    assert cached_tokens(scheduler, sequence_of(2, range(13))) == 12
    assert cached_tokens(scheduler, sequence_of(3, [*range(6), 99, 99, 8, 9])) == 4
    assert cached_tokens(scheduler, sequence_of(4, range(13), salt="other")) == 0
    assert cached_tokens(scheduler, sequence_of(5, range(13), tenant="other")) == 0
    assert cached_tokens(scheduler, sequence_of(6, range(13), reuses_prefix=False)) == 0


def test_the_same_tokens_around_another_picture_share_only_what_comes_before_it():
    scheduler = scheduler_of()
    sequences = [sequence_of(0, [7] * 17, [MediaSpan(5, 10, digest, 1)]) for digest in (b"a", b"b", b"a")]
    assert [cached_tokens(scheduler, sequence) for sequence in sequences] == [0, 4, 16]


def test_eviction_takes_the_end_of_the_oldest_prefix():
    scheduler = scheduler_of(pages=4)
    cached_tokens(scheduler, sequence_of(0, range(12)))
    cached_tokens(scheduler, sequence_of(1, [50] * 8))
    assert cached_tokens(scheduler, sequence_of(2, range(13))) == 8


def test_the_newest_sequence_is_preempted_and_later_resumes():
    scheduler = scheduler_of(pages=2, prefix_caching=False)
    scheduler.add(sequence_of(0, [1] * 4))
    scheduler.add(sequence_of(1, [2] * 4))
    assert [run_step(scheduler), run_step(scheduler)] == [[(0, 0, 4), (1, 0, 4)], [(0, 4, 5)]]
    scheduler.remove(0)
    assert run_step(scheduler) == [(1, 0, 5)] and scheduler.preemptions == 1


def test_a_chunk_stops_before_an_item_that_the_encoder_budget_cannot_cover():
    scheduler = scheduler_of()
    media = [MediaSpan(start, start + 4, b"%d" % start, cost) for start, cost in [(1, 50), (6, 6), (11, 4)]]
    scheduler.add(sequence_of(0, [7] * 20, media))
    assert [run_step(scheduler), run_step(scheduler)] == [[(0, 0, 6)], [(0, 6, 20)]]


def test_a_pipeline_decodes_its_sequences_in_as_many_groups_as_it_has_stages():
    scheduler = scheduler_of(pp_size=2)
    for id in range(4):
        scheduler.add(sequence_of(id, [1, 2]))
    run_step(scheduler)
    assert [[chunk.sequence_id for chunk in scheduler.schedule().chunks] for _ in range(3)] == [[0, 1], [2, 3], []]


def test_the_urgent_start_first_and_equals_keep_their_order():
    scheduler = scheduler_of(sequences=3)
    for id, priority in enumerate([5, 0, -1, 0]):
        scheduler.add(sequence_of(id, [id, 1], priority=priority))
    assert [id for id, _, _ in run_step(scheduler)] == [2, 1, 3]


def test_the_least_urgent_is_preempted_though_it_came_first():
    scheduler = scheduler_of(pages=2)
    scheduler.add(sequence_of(0, [1, 2], priority=1))
    run_step(scheduler)
    scheduler.add(sequence_of(1, [3, 4, 5, 6]))
    run_step(scheduler)
    assert run_step(scheduler) == [(1, 4, 5)] and scheduler.sequences[0].preempted


def test_tokens_after_a_stop_token_are_dropped():
    scheduler = scheduler_of()
    scheduler.add(sequence_of(0, [1, 2], stop_tokens={5}))
    result = ModelOutput({0: [4, 5, 6]}, errors={0: ValueError()})
    assert scheduler.update(scheduler.schedule(), result) == {0: [4, 5]}
    assert not scheduler.sequences and not result.errors and scheduler.cache.usage == 0


@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_a_short_prompt_starts_at_once_behind_several_long_ones(priority):
    scheduler = scheduler_of(pages=400, tokens=20)
    for id in range(3):
        scheduler.add(sequence_of(id, [id] * 300))
    run_step(scheduler)
    scheduler.add(sequence_of(3, [7] * 3, priority=priority))
    assert sorted(run_step(scheduler)) == [(0, 20, 37), (3, 0, 3)]


def test_a_long_history_with_a_short_new_turn_counts_as_short():
    scheduler = scheduler_of(pages=400)
    cached_tokens(scheduler, sequence_of(0, [1] * 100))
    scheduler.add(sequence_of(1, [2] * 1000))
    scheduler.add(sequence_of(2, [1] * 103))
    assert run_step(scheduler) == [(2, 100, 103), (1, 0, 97)]


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    scheduler = scheduler_of(pages=400, tokens=20)
    scheduler.add(long := sequence_of(0, [1] * 300, priority=0))
    for id in range(1, 200):
        scheduler.add(sequence_of(id, [id] * 5, max_length=6))
    for _ in range(10):
        run_step(scheduler)
    assert long.num_computed_tokens == 100


def test_a_crowd_with_one_long_prompt_computes_it_once():
    scheduler = scheduler_of(tokens=20)
    for id in range(4):
        scheduler.add(sequence_of(id, range(101), max_length=102))
    computed = sum(stop - start for _ in range(10) for _, start, stop in run_step(scheduler))
    assert computed == 101 + 3 and not scheduler.sequences


class NoisyProposer:
    def probabilities(self, sequence):
        return [1] * 3

    def propose(self, sequence, count):
        return [random.randint(0, 1) for _ in range(count)]

    def observe(self, outcomes):
        pass

    def forget(self, sequence_id):
        pass


LAYOUTS = [
    CacheLayout(),
    CacheLayout(state_pages=2),
    CacheLayout(windows=(None, 6, 6)),
    CacheLayout(windows=(5,)),
    CacheLayout(windows=(None, 3, 9), state_pages=1),
]


def random_sequence(id):
    prompt = random.choices([0, 1], [19, 1], k=random.randint(1, 20))
    media = [MediaSpan(len(prompt) // 2, len(prompt), random.choice([b"a", b"b"]), 5)] if random.random() < 0.3 else []
    return sequence_of(
        id,
        prompt,
        media,
        random.choice("aab"),
        priority=random.randint(0, 1),
        max_length=len(prompt) + random.randint(1, 12),
        branch_points=[random.randrange(len(prompt)), len(prompt) - 1],
        has_grammar=random.random() < 0.5,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_request_ends_reads_only_its_own_history_and_leaves_no_page_behind(monkeypatch, layout):
    monkeypatch.setattr("moonlet.scheduler.tuner.Tuner.widths", lambda _, drafts, *rest: [*map(len, drafts)])
    for module in "cache.layout", "cache.manager", "scheduler.scheduler":
        monkeypatch.setattr(f"moonlet.{module}.WINDOW_HEADROOM", 4)
    fewest_pages = layout.pages_for(32, PAGE_SIZE)  # The longest request needs these.
    cached_tokens = loaded_tokens = 0
    for seed in range(100):
        random.seed(seed)
        workers = PretendWorkers(layout)
        lag = random.choice([None, 1, 3])  # The tiers do a job of each kind every so many steps.
        tiers = SlowTiers(workers.memory)
        scheduler = scheduler_of(
            tiers if lag else None,
            workers,
            pages=random.randint(fewest_pages, 2 * fewest_pages + 4 * layout.snapshot_pages),
            sequences=random.randint(1, 6),
            tokens=random.randint(1, 24),
            encoder_cost=random.randint(0, 8),
            prefix_caching=random.random() < 0.8,
            pp_size=random.choice([1, 1, 2, 3]),
            layout=layout,
        )
        scheduler.draft_planner = random.choice([None, DraftPlanner(NoisyProposer(), 3, 24)])
        engine = PretendEngine(scheduler, workers, overlaps=random.random() < 0.5)
        arrivals = {sequence: random.randint(0, 15) for sequence in map(random_sequence, range(random.randint(1, 10)))}
        cancelled = set()

        for now in range(3000):
            for sequence, arrival in arrivals.items():
                if now == arrival:
                    engine.add(sequence)
                scheduler.set_allowed_tokens(sequence.id, paused=now < 30 and random.random() < 0.1)
                if arrival <= now < 30 and random.random() < 0.01:
                    scheduler.remove(sequence.id)
                    cancelled.add(sequence)
            paused = any(sequence.paused for sequence in scheduler.sequences.values())
            busy = engine.step()
            assert busy or paused or not scheduler.sequences or (lag and scheduler.cache.connector.pending), seed
            allocations = [sequence.allocation for sequence in arrivals if sequence.allocation]
            owners = Counter(page for allocation in allocations for page in allocation.pages)
            assert scheduler.cache.pool.ref_counts == [owners[page] for page in range(scheduler.limits.pages)]
            if lag:
                tiers.work(now % lag == 0, now % lag == 0)
                scheduler.cache.connector.transfer()
            if now == 20:
                scheduler.cache.reset()
            if now > 15 and not scheduler.sequences and not busy:
                break

        assert not scheduler.sequences and scheduler.cache.usage == 0, seed
        for sequence in arrivals.keys() - cancelled:
            assert sequence.tokens == engine.texts[sequence.id] and len(sequence.tokens) == sequence.max_length
            cached_tokens += sequence.num_cached_tokens
            loaded_tokens += sum(sequence.loaded_tokens.values())
    assert cached_tokens > loaded_tokens > 0


def test_no_chunk_ends_inside_an_image_whose_tokens_see_each_other():
    scheduler = scheduler_of(tokens=5)
    scheduler.add(sequence_of(0, [7] * 16, [MediaSpan(3, 12, b"a", 1, bidirectional=True)]))
    assert [run_step(scheduler) for _ in range(3)] == [[(0, 0, 3)], [(0, 3, 12)], [(0, 12, 16)]]


def test_a_preempted_sequence_hashes_no_page_whose_tokens_are_still_being_sampled():
    """A draft model's keys look one token ahead. A key that lacked that token would spoil all the keys after it."""
    scheduler = scheduler_of(pages=2)
    tokens = [1, 2, 3, 4]
    scheduler.add(sequence_of(0, [5, 6, 7, 8]))
    scheduler.add(sequence := Sequence(1, len(tokens), TokenPageKeys(tokens, PAGE_SIZE, lookahead=1), tokens))
    first = scheduler.schedule()
    scheduler.add_placeholders(first, {0, 1})
    scheduler.schedule()
    scheduler.update(first, ModelOutput({0: [9], 1: [9]}))
    assert sequence.preempted
    assert sequence.page_keys.key(0) == TokenPageKeys([1, 2, 3, 4, 9], PAGE_SIZE, lookahead=1).key(0)
