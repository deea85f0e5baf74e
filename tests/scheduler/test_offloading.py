"""The scheduler's random test covers this one too: `test_every_request_ends...`."""

from moonlet.scheduler import offloading
from moonlet.scheduler.offloading import OffloadingScheduler
from moonlet.scheduler.scheduler import Limits
from moonlet.scheduler.sequence import Sequence
from tests.scheduler import test_scheduler
from tests.support.tiers import SlowTiers

HISTORY = list(range(41))


def started(tiers=None, **limits):
    limits = {"pages": 60, "page_size": 4, "sequences": 8, "tokens": 100, "encoder_cost": 10} | limits
    return OffloadingScheduler(Limits(**limits), tiers := tiers or SlowTiers()), tiers


def step(s):
    chunks = test_scheduler.step(s)
    s.transfer()
    return chunks


def settle(s, tiers):
    s.transfer()
    while s.awaited:
        tiers.work()
        s.transfer()


def served(s, tiers, tokens, **fields):
    s.add(sequence := Sequence(0, list(tokens), **fields))
    while len(sequence.tokens) == len(tokens):
        step(s)
        tiers.work()
    s.remove(sequence)
    settle(s, tiers)
    return sequence


def filled():
    served(*(both := started()), HISTORY)
    return both[1]


def test_what_memory_lacks_comes_from_the_tiers_up_to_the_first_gap():
    s, tiers = started(filled())
    assert served(s, tiers, HISTORY[:9]).fetched == {"disk": 8}
    del tiers.held[Sequence(0, HISTORY).page_key(7, 4).hex()]
    sequence = served(s, tiers, HISTORY)
    assert (sequence.cached, sequence.fetched, len(tiers.held)) == (28, {"disk": 20}, 10)
    assert served(s, tiers, HISTORY, salt="other").cached == served(s, tiers, HISTORY, reusable=0).cached == 0


def test_others_decode_while_a_sequence_waits_for_its_pages():
    s, tiers = started(filled())
    s.add(Sequence(0, [7, 7]))
    s.add(Sequence(1, HISTORY.copy()))
    assert [step(s) for _ in range(3)] == [[(0, 0, 2)], [(0, 2, 3)], [(0, 3, 4)]]
    settle(s, tiers)
    assert step(s) == [(0, 4, 5), (1, 40, 41)]


def test_a_crowd_with_one_new_prompt_computes_it_once():
    s, tiers = started(tokens=41)
    for id in range(4):
        s.add(Sequence(id, HISTORY.copy()))
    assert step(s) == []
    settle(s, tiers)
    assert [step(s), step(s)] == [[(0, 0, 41)], [(0, 41, 42), (1, 40, 41), (2, 40, 41), (3, 40, 41)]]


def test_a_preempted_sequence_gets_its_pages_back_and_keeps_its_count():
    s, tiers = started(pages=4)
    s.add(first := Sequence(0, [1] * 3))
    s.add(second := Sequence(1, [2] * 9))
    while len(first.tokens) < 15:  # by then it has taken every page
        step(s)
        settle(s, tiers)
    s.remove(first)
    assert s.preemptions == 1 and step(s) == []
    settle(s, tiers)
    assert step(s) == [(1, 8, 10)] and (second.cached, second.fetched) == (0, {})


def test_a_hit_in_memory_renews_the_stamps_and_restores_what_was_deleted():
    s, tiers = started()
    served(s, tiers, HISTORY)
    before, keys = max(tiers.stamps.values()), [*tiers.held]
    tiers.held.clear()
    assert served(s, tiers, HISTORY).fetched == {} and [*tiers.held] == keys
    stamps = [tiers.stamps[key] for key in keys]
    assert stamps[0] > before and stamps == sorted({*stamps}, reverse=True)


def test_tiers_that_hang_hold_bounded_memory_and_nobody_for_long(monkeypatch, caplog):
    s, tiers = started(pages=200, tokens=1000)
    s.add(Sequence(0, list(range(400))))
    assert step(s) == step(s) == []
    monkeypatch.setattr(offloading, "PATIENCE_SECONDS", -1)
    assert [step(s), step(s)] == [[], [(0, 0, 400)]]
    s.add(Sequence(1, [5] * 9))
    assert step(s) == [(0, 400, 401), (1, 0, 9)] and len(caplog.messages) == 1
    assert (len(tiers.reads), len(tiers.writes)) == (1, 8)
    settle(s, tiers)
    assert len(tiers.held) == 102


def test_only_an_external_reset_reaches_the_tiers():
    s, tiers = started(filled())
    for external, cached in (False, 40), (True, 0):
        s.forget(external)
        assert served(s, tiers, HISTORY).cached == cached
