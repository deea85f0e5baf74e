import numpy as np
import pytest

from moonlet.worker.tiers.disk import DiskTier
from moonlet.worker.tiers.tier import HostTier, Label

PAGE = 1000


@pytest.fixture(params=["host", "disk"])
def tier(request, tmp_path):
    """It has room for ten pages, and keeps eight beside a new one when it is full."""
    return HostTier(10_100) if request.param == "host" else DiskTier(tmp_path, 10_100)


def write(tier, name, count, time):
    return tier.write((Label(time - n, f"{name}{n}"), np.full(PAGE, n, np.uint8)) for n in range(count))


def held(tier, name):
    out = np.empty(PAGE, np.uint8)
    return [n for n in range(30) if tier.read(Label(1, f"{name}{n}"), out) and (out == n).all()]


def test_a_page_is_written_once_and_cleared_by_the_start_of_its_name(tier):
    assert [write(tier, "a", 2, 100), write(tier, "a", 3, 200), write(tier, "b", 1, 300)] == [2 * PAGE, PAGE, PAGE]
    assert held(tier, "a") == [0, 1, 2]
    tier.clear("a")
    assert (held(tier, "a"), held(tier, "b")) == ([], [0])


def test_the_end_of_the_history_that_was_used_longest_ago_goes_first(tier):
    write(tier, "a", 5, 100), write(tier, "b", 5, 200)
    assert all(tier.touch(Label(300 - n, f"a{n}")) for n in range(5)) and not tier.touch(Label(300, "a5"))
    write(tier, "c", 1, 400)
    assert [held(tier, name) for name in "abc"] == [[0, 1, 2, 3, 4], [0, 1, 2], [0]]


def test_of_a_history_that_is_too_large_the_start_stays(tier):
    write(tier, "a", 3, 100), write(tier, "b", 25, 200)
    assert (held(tier, "a"), held(tier, "b")) == ([], [*range(10)])
