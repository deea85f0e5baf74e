"""The random tests of the cache manager and of the scheduler cover the connector too."""

from fixtures.scheduling import run_step, scheduler_of, sequence_of
from fixtures.tiers import SlowTiers
from moonlet.cache import connector

HISTORY = list(range(41))


def started(tiers=None, **limits):
    tiers = tiers or SlowTiers()
    return scheduler_of(tiers, **limits), tiers


def settle(scheduler, tiers):
    scheduler.cache.connector.transfer()
    while scheduler.cache.connector.pending:
        tiers.work()
        scheduler.cache.connector.transfer()


def served(scheduler, tiers, tokens, **fields):
    sequence = sequence_of(0, tokens, max_length=len(tokens) + 1, **fields)
    scheduler.add(sequence)
    while not sequence.finished:
        run_step(scheduler)
        tiers.work()
    settle(scheduler, tiers)
    return sequence


def tiers_with_history():
    scheduler, tiers = started()
    served(scheduler, tiers, HISTORY)
    return tiers


def test_what_memory_lacks_comes_from_the_tiers_up_to_the_first_gap():
    scheduler, tiers = started(tiers_with_history())
    assert served(scheduler, tiers, HISTORY[:9]).loaded_tokens == {"disk": 8}
    del tiers.held[sequence_of(0, HISTORY).page_keys.key(7).hex()]
    sequence = served(scheduler, tiers, HISTORY)
    assert (sequence.num_cached_tokens, sequence.loaded_tokens, len(tiers.held)) == (28, {"disk": 20}, 10)
    for fields in {"salt": "other"}, {"tenant": "other"}, {"reuses_prefix": False}:
        assert served(scheduler, tiers, HISTORY, **fields).num_cached_tokens == 0


def test_others_decode_while_a_sequence_waits_for_its_pages():
    scheduler, tiers = started(tiers_with_history())
    scheduler.add(sequence_of(0, [7, 7]))
    scheduler.add(sequence_of(1, HISTORY))
    assert [run_step(scheduler) for _ in range(3)] == [[(0, 0, 2)], [(0, 2, 3)], [(0, 3, 4)]]
    settle(scheduler, tiers)
    assert run_step(scheduler) == [(0, 4, 5), (1, 40, 41)]


def test_a_short_prompt_passes_a_long_one_that_waits_for_its_pages():
    scheduler, _ = started(tiers_with_history(), tokens=20)
    scheduler.add(sequence_of(0, HISTORY))
    scheduler.add(sequence_of(1, [7, 7]))
    assert run_step(scheduler) == [(1, 0, 2)]


def test_a_crowd_with_one_new_prompt_computes_it_once():
    scheduler, tiers = started(tokens=41)
    for id in range(4):
        scheduler.add(sequence_of(id, HISTORY))
    assert run_step(scheduler) == []
    settle(scheduler, tiers)
    assert run_step(scheduler) == [(0, 0, 41)]
    assert run_step(scheduler) == [(0, 41, 42), (1, 40, 41), (2, 40, 41), (3, 40, 41)]


def test_a_preempted_sequence_gets_its_pages_back_and_keeps_its_count():
    scheduler, tiers = started(pages=4)
    first = sequence_of(0, [1] * 3, max_length=15)  # By its end it has taken every page.
    second = sequence_of(1, [2] * 9)
    scheduler.add(first)
    scheduler.add(second)
    while not first.finished:
        run_step(scheduler)
        settle(scheduler, tiers)
    assert scheduler.preemptions == 1 and run_step(scheduler) == []
    settle(scheduler, tiers)
    assert run_step(scheduler) == [(1, 8, 10)]
    assert (second.num_cached_tokens, second.loaded_tokens) == (0, {})


def test_a_hit_in_memory_renews_the_timestamps_and_restores_what_was_deleted():
    scheduler, tiers = started()
    served(scheduler, tiers, HISTORY)
    before = max(tiers.stamps.values())
    keys = list(tiers.held)
    tiers.held.clear()
    assert served(scheduler, tiers, HISTORY).loaded_tokens == {} and list(tiers.held) == keys
    stamps = [tiers.stamps[key] for key in keys]
    assert stamps[0] > before and stamps == sorted(set(stamps), reverse=True)


def test_tiers_that_hang_hold_bounded_memory_and_nobody_for_long(monkeypatch, caplog):
    scheduler, tiers = started(pages=200, tokens=1000)
    scheduler.add(sequence_of(0, range(400)))
    assert run_step(scheduler) == run_step(scheduler) == []
    monkeypatch.setattr(connector, "READ_TIMEOUT_SECONDS", -1)
    assert [run_step(scheduler), run_step(scheduler)] == [[], [(0, 0, 400)]]
    scheduler.add(sequence_of(1, [5] * 9))
    assert run_step(scheduler) == [(0, 400, 401), (1, 0, 9)] and len(caplog.messages) == 1
    assert (len(tiers.reads), len(tiers.writes)) == (1, 8)
    settle(scheduler, tiers)
    assert len(tiers.held) == 102


def test_only_an_external_reset_reaches_the_tiers():
    scheduler, tiers = started(tiers_with_history())
    for external, cached in (False, 40), (True, 0):
        scheduler.cache.reset(external)
        assert served(scheduler, tiers, HISTORY).num_cached_tokens == cached
