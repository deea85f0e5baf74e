from fixtures.scheduling import run_step, scheduler_of, sequence_of
from moonlet.cache.hashing import MediaSpan


def running_tenants(scheduler):
    return "".join(sorted(sequence.tenant for sequence in scheduler.running))


def test_tenants_alternate_whatever_their_priorities():
    scheduler = scheduler_of(sequences=1)
    for id in range(6):
        tenant, priority = ("a", -100) if id < 4 else ("b", 100)
        scheduler.add(sequence_of(id, [id], tenant=tenant, priority=priority, max_length=2))
    assert [run_step(scheduler)[0][0] for _ in range(6)] == [0, 4, 1, 5, 2, 3]


def test_a_tenant_that_fills_every_row_gives_up_its_share_at_once_and_only_once():
    scheduler = scheduler_of(pages=200, sequences=4)
    for id in range(20):
        scheduler.add(sequence_of(id, [id], tenant="a"))
    run_step(scheduler)
    for id in range(20, 30):
        scheduler.add(sequence_of(id, [id], tenant="b"))
    assert (20, 0, 1) in run_step(scheduler)
    for _ in range(20):
        run_step(scheduler)
    assert (running_tenants(scheduler), scheduler.preemptions) == ("aabb", 2)


def test_a_tenant_that_fills_the_cache_makes_room_for_another():
    scheduler = scheduler_of(pages=12)
    for id in range(4):
        scheduler.add(sequence_of(id, [id] * 9, tenant="a"))
    run_step(scheduler)
    scheduler.add(sequence_of(4, [7] * 13, tenant="b"))
    assert (4, 0, 13) in run_step(scheduler)
    assert running_tenants(scheduler) == "aab"


def test_when_pages_run_out_the_tenant_with_the_most_is_preempted_though_it_is_older_and_more_urgent():
    scheduler = scheduler_of(pages=5)
    scheduler.add(sequence_of(0, [1] * 6, tenant="a", priority=-1))
    scheduler.add(sequence_of(1, [2] * 6, tenant="a", priority=-1))
    scheduler.add(sequence_of(2, [3] * 4, tenant="b"))
    run_step(scheduler)
    assert run_step(scheduler) == [(0, 6, 7), (2, 4, 5)]


def test_a_tenants_only_sequence_outlasts_the_many_small_ones_of_another():
    scheduler = scheduler_of(pages=8)
    scheduler.add(long := sequence_of(0, [1] * 17, tenant="a"))
    for id in 1, 2, 3:
        scheduler.add(sequence_of(id, [id + 1] * 4, tenant="b"))
    for _ in range(3):
        run_step(scheduler)
    assert scheduler.preemptions and not long.preempted


def test_nothing_is_preempted_for_a_newcomer_that_would_still_not_fit():
    scheduler = scheduler_of(pages=14, tokens=100)
    scheduler.add(sequence_of(0, [1] * 33, tenant="a"))  # 9 pages
    scheduler.add(sequence_of(1, [2] * 1, tenant="a"))
    run_step(scheduler)
    scheduler.add(sequence_of(2, [3] * 25, tenant="b"))  # 7 pages, where 4 are free and the victim would free 1
    assert [id for id, _, _ in run_step(scheduler)] == [0, 1]
    assert scheduler.preemptions == 0


def test_tenants_share_a_steps_tokens_and_what_one_leaves_goes_to_the_others():
    scheduler = scheduler_of(pages=200, tokens=30)
    scheduler.add(sequence_of(0, [1] * 200, tenant="a"))
    scheduler.add(sequence_of(1, [2] * 200, tenant="a"))
    scheduler.add(sequence_of(2, [3] * 20, tenant="b", max_length=21))
    assert run_step(scheduler) == [(0, 0, 15), (2, 0, 15)]
    assert run_step(scheduler) == [(0, 15, 40), (2, 15, 20)]


def test_each_tenant_gets_a_media_item_through_in_every_step():
    scheduler = scheduler_of(encoder_cost=10)
    for id, tenant in enumerate("ab"):
        media = [MediaSpan(start, start + 4, b"%d" % start, 50) for start in (0, 4, 8)]
        scheduler.add(sequence_of(id, [7] * 13, media, tenant))
    assert [run_step(scheduler), run_step(scheduler)] == [[(0, 0, 4), (1, 0, 4)], [(0, 4, 8), (1, 4, 8)]]


def test_a_prompt_that_needs_most_of_the_cache_is_not_starved_by_another_tenants_stream():
    scheduler = scheduler_of(pages=10, prefix_caching=False)
    for id in range(1, 100):
        scheduler.add(sequence_of(id, [id] * 5, tenant="a", max_length=7 + id % 2))
    run_step(scheduler)
    scheduler.add(large := sequence_of(0, [0] * 38, tenant="b", max_length=39))
    for _ in range(5):
        run_step(scheduler)
    assert large.finished


def test_short_prompts_pass_one_that_waits_for_pages_but_do_not_starve_it():
    scheduler = scheduler_of(pages=12)
    scheduler.add(sequence_of(0, [1] * 25, tenant="a", max_length=28))
    run_step(scheduler)
    scheduler.add(large := sequence_of(1, [2] * 47, tenant="a", max_length=48))  # It needs every page.
    passed = []
    for id in range(2, 12):
        scheduler.add(sequence_of(id, [id + 1], tenant="ab"[id % 2], max_length=4))
        passed.append((id, 0, 1) in run_step(scheduler))
    assert passed[:3] == [True, True, False]  # The first sequence ends in the second of these steps.
    assert large.finished


def test_the_shortest_prompt_goes_first_even_if_the_next_is_longer_than_a_step():
    scheduler = scheduler_of(pages=200, tokens=20)
    scheduler.add(sequence_of(0, [1] * 400))
    scheduler.add(sequence_of(1, [2] * 30))
    scheduler.add(sequence_of(2, [3] * 2))
    assert sorted(run_step(scheduler)) == [(0, 0, 10), (1, 0, 8), (2, 0, 2)]
