import pytest

from moonlet.inputs.media.timing import Timing


def spans(starts, length=0):
    return [(start, start + length) for start in starts]


@pytest.mark.parametrize("start", [0, 0.08])
@pytest.mark.parametrize("rate", [0.1, 30000 / 1001, 240])
def test_rounded_timestamps_and_a_codecs_delay_leave_a_video_steady(rate, start):
    starts = [round(start + n / rate, 3) for n in range(500)]
    assert Timing.of(spans(starts[::-1], 1 / rate), rate, sound_end=10**4) == Timing(500, rate)


@pytest.mark.parametrize("given", [[None] * 3, [(0, 1), None, (9, 10)], spans([0, 0, 0])])
def test_without_timestamps_the_stated_rate_holds(given):
    assert Timing.of(given, 25) == Timing(3, 25)


def test_a_short_slide_among_long_ones_has_its_share_of_ticks():
    timing = Timing.of(spans([0, 10, 11, 21, 31]), 30)
    shown = [timing.frame_at(tick) for tick in range(timing.ticks)]
    assert [shown.count(frame) / timing.rate for frame in range(5)] == [10, 1, 10, 10, 10]


def test_a_last_frame_that_is_held():
    timing = Timing.of([*spans([0, 1, 2], 1), (3, 20)], 1)
    assert (timing.ticks / timing.rate, timing.frame_at(timing.ticks // 2)) == (20, 3)
