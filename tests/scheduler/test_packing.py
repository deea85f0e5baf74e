from moonlet.scheduler.packing import PackingScheduler


def test_a_batch_stays_within_its_limits_unless_one_input_is_longer():
    scheduler = PackingScheduler(max_tokens=10, max_inputs=3)
    scheduler.add(range(8), [4, 6, 1, 30, 1, 1, 1, 1], "", 0)
    assert [scheduler.schedule() for _ in range(6)] == [[0, 1], [2], [3], [4, 5, 6], [7], []]
    assert scheduler.num_waiting == 0


def test_tenants_and_requests_take_turns_and_priorities_count_within_a_tenant():
    scheduler = PackingScheduler(max_tokens=100, max_inputs=8)
    scheduler.add(range(9), [1] * 9, "a", 0)
    scheduler.add(range(10, 11), [1], "a", 0)
    scheduler.add(range(20, 22), [1] * 2, "a", -1)
    scheduler.add(range(30, 33), [1] * 3, "b", 5)
    assert scheduler.schedule() == [20, 30, 21, 31, 0, 32, 10, 1]


def test_removed_inputs_are_passed_over():
    scheduler = PackingScheduler(max_tokens=10, max_inputs=8)
    scheduler.add(range(3), [5, 5, 5], "", 0)
    scheduler.remove(1)
    assert scheduler.num_waiting == 2
    assert scheduler.schedule() == [0, 2]
