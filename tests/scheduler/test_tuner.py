import pytest

from moonlet.scheduler.tuner import Tuner


def measured(exponent, streams):
    tuner = Tuner()
    for step in range(20):
        rows, drift = streams * (1 + 3 * (step % 2)), 1.01**step
        tuner.measure(streams, rows, drift * rows**exponent * (30 if step == 9 else 1))
    return tuner


@pytest.mark.parametrize("exponent", [0.1, 0.5, 0.85])
@pytest.mark.parametrize("chance", [0.3, 0.7, 0.95])
def test_it_learns_the_cost_through_drift_and_a_stall_and_picks_the_quickest_width(exponent, chance):
    speeds = [sum(chance**n for n in range(width + 1)) / (1 + width) ** exponent for width in range(16)]
    [width] = measured(exponent, 1).widths([[chance] * 15], 1, 100)
    assert speeds[width] > 0.95 * max(speeds) and speeds[width] >= 1


def test_the_rows_go_to_the_surest_drafts_and_none_under_load():
    assert measured(0.1, 2).widths([[0.6] * 5, [0.9] * 5], 2, 5) == [1, 4]
    assert measured(1, 16).widths([[0.8] * 5] * 16, 16, 100) == [0] * 16


def test_steps_that_always_draft_alike_are_now_and_then_compared_with_a_plain_one():
    tuner, widths = Tuner(), []
    for _ in range(100):
        widths += tuner.widths([[0.7] * 3], 1, 100)
        tuner.measure(1, 1 + widths[-1], 1 + widths[-1])
    assert widths[0] and not any(widths[50:])


def test_sure_drafts_at_most_double_the_steps_of_a_stream_that_has_none():
    alone, beside = (sum(measured(0.5, streams).widths([[1] * 15] * 16, streams, 240)) for streams in (16, 17))
    assert alone == 240 and 2 * 17 < beside <= 3 * 17
