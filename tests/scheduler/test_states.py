"""Where a model with recurrent layers can be resumed. The random test of the scheduler checks what it reads there."""

import pytest

from fixtures.pretend_engine import PretendEngine, PretendWorkers
from fixtures.scheduling import scheduler_of, sequence_of
from fixtures.tiers import SlowTiers
from moonlet.cache.layout import CacheLayout
from moonlet.scheduler.output import ModelOutput

LAYOUT = CacheLayout(state_pages=3)
TEXT = list(range(100, 150))


def engine_of(overlaps=False, **limits):
    workers = PretendWorkers(LAYOUT)
    return PretendEngine(scheduler_of(None, workers, layout=LAYOUT, **limits), workers, overlaps)


def answered(engine, tokens, num_new=1, **fields):
    return engine.run(sequence_of(len(engine.sequences), tokens, max_length=len(tokens) + num_new, **fields))


def test_a_chunk_ends_at_a_branch_point_unless_only_a_few_tokens_follow():
    engine = engine_of()
    answered(engine, TEXT, num_new=2, branch_points=[13, 47])
    chunks = [(chunk.start, chunk.stop, chunk.num_replayed, chunk.num_tentative) for chunk in engine.chunks]
    assert chunks == [(0, 13, 0, 0), (13, 50, 0, 3), (50, 51, 3, 0)]


@pytest.mark.parametrize(("num_shared", "num_cached"), [(12, 0), (13, 13), (46, 13), (47, 47)])
def test_a_prompt_is_resumed_at_the_last_branch_point_that_it_shares(num_shared, num_cached):
    engine = engine_of()
    answered(engine, TEXT, branch_points=[13, 47])
    assert answered(engine, [*TEXT[:num_shared], 7, 7]).num_cached_tokens == num_cached


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_next_turn_goes_on_from_the_end_of_the_reply(overlaps):
    engine = engine_of(overlaps)
    first = answered(engine, TEXT, num_new=9)
    assert answered(engine, [*first.tokens, 7, 7]).num_cached_tokens == 58  # The last token was never computed.


def test_a_reply_that_stops_while_its_next_step_runs_leaves_a_state_too():
    engine = engine_of(overlaps=True)
    first = answered(engine, [*TEXT, 1], num_new=20, stop_tokens={0})  # The parity is even at once.
    assert len(first.tokens) == 52 == answered(engine, [*first.tokens, 7, 7]).num_cached_tokens


def test_a_junction_is_counted_the_first_time_and_kept_for_the_next():
    engine = engine_of()
    cached = [answered(engine, [*TEXT[:30], *[ending] * 9]).num_cached_tokens for ending in (1, 2, 3)]
    assert cached == [0, 0, 28] and engine.scheduler.recomputed_tokens == 28


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("branch_points", "num_missing"), [([50], 1), ([], 2)])
def test_prompts_that_come_together_wait_for_the_snapshot_of_their_start(overlaps, branch_points, num_missing):
    """Without a branch point, it takes a second prompt to show the junction."""
    engine = engine_of(overlaps, pages=200, tokens=16)
    prompts = [[*TEXT, *[id] * 10] for id in range(5)]
    for id, prompt in enumerate(prompts):
        engine.add(sequence_of(id, prompt, max_length=62, branch_points=branch_points))
    while engine.step():
        pass
    assert [sequence.num_cached_tokens for sequence in engine.sequences.values()].count(0) == num_missing


def test_a_prompt_that_nothing_will_continue_leaves_no_state():
    engine = engine_of()
    answered(engine, TEXT, may_be_continued=False)
    assert answered(engine, [*TEXT, 7, 7]).num_cached_tokens == 0


def test_a_state_is_evicted_in_its_turn_with_the_pages():
    engine = engine_of(pages=20)  # A prompt of 16 tokens leaves 4 pages and a snapshot of 4.
    first, second, third = ([token] * 16 for token in (1, 2, 3))
    for prompt in first, second, first, third:
        answered(engine, prompt, branch_points=[15])
    matches = [engine.scheduler.cache.match(sequence_of(0, prompt).page_keys, 15) for prompt in (first, second)]
    assert [match.position for match in matches] == [15, 0]


def test_the_state_of_a_system_text_outlasts_the_conversation_after_it():
    engine = engine_of(pages=22)
    answered(engine, TEXT, branch_points=[13, 47])
    answered(engine, [7] * 44)  # With its own snapshot, it leaves 7 pages.
    assert answered(engine, TEXT).num_cached_tokens == 13


def test_the_state_of_a_step_that_failed_is_not_kept():
    engine = engine_of()
    scheduler = engine.scheduler
    scheduler.add(sequence_of(9, TEXT, branch_points=[49]))
    scheduler.update(scheduler.schedule(), ModelOutput(errors={9: RuntimeError()}))
    assert scheduler.cache.usage == 0 and answered(engine, TEXT).num_cached_tokens == 0


def test_a_snapshot_that_has_lost_a_part_on_disk_is_passed_over_for_an_earlier_one():
    def restarted(tokens, **fields):
        workers = PretendWorkers(LAYOUT)
        tiers.cache = workers.memory
        engine = PretendEngine(scheduler_of(tiers, workers, layout=LAYOUT), workers, overlaps=False)
        engine.add(sequence := sequence_of(0, tokens, max_length=len(tokens) + 1, **fields))
        for _ in range(20):
            engine.step()
            engine.scheduler.cache.connector.transfer()
            tiers.work()
        return sequence.loaded_tokens, engine.scheduler.recomputed_tokens

    tiers = SlowTiers()
    restarted(TEXT, branch_points=[13, 47])
    assert restarted(TEXT) == ({"disk": 47}, 1)
    last_key = sequence_of(0, TEXT).page_keys.key_of_tokens(47).hex()
    del tiers.held[[key for key in tiers.held if key.startswith(last_key)][-1]]
    assert restarted(TEXT) == ({"disk": 13}, 48 - 13)
