from contextlib import ExitStack, suppress

import pytest

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.tenants import FairLimit, Tenants, acting_for


def test_a_tenants_name_depends_on_its_key_alone_and_does_not_hold_it():
    name = Tenants(["sesame"]).authenticate([b"sesame"])
    assert name == Tenants(["other", "sesame"]).authenticate([b"wrong", b"sesame"])
    assert name and "sesame" not in name and b"sesame".hex() not in name
    assert Tenants(["sesame"]).authenticate([b"wrong", name.encode()]) is None


def fill(limit, tenant, slots):
    """Takes slots until one is refused, and returns how many it got."""
    count = 0
    with acting_for(tenant), suppress(ApiError):
        while True:
            slots.enter_context(limit.slot())
            count += 1
    return count


@pytest.mark.parametrize(
    ("capacity", "keys", "shares"),
    [(8, "", [8]), (8, "aa", [8]), (8, "ab", [6, 2]), (2, "ab", [1, 1]), (4, "abc", [2, 1, 1]), (1, "ab", [1, 0])],
)
def test_a_key_that_takes_all_it_can_leaves_the_others_their_share(capacity, keys, shares):
    tenants = Tenants(list(keys))
    limit = FairLimit(capacity, tenants, "Full.")
    for order in tenants.names, tenants.names[::-1]:
        with ExitStack() as slots:
            assert [fill(limit, tenant, slots) for tenant in order] == shares
