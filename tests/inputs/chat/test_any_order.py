import random
from itertools import product

import pytest

from moonlet.inputs.chat.any_order import any_order
from tests.support.grammars import accepts, answer_matcher


def matcher(keys, required, **options):
    members = [(f'"k{key}"', '"="') for key in range(keys)]
    rules = any_order("keys", members, required, closer='"."', separator='","', **options)
    return answer_matcher({"grammar": f"start: keys\n{rules}"})


def spelled(keys):
    return ",".join(f"k{key}=" for key in keys) + "."


@pytest.mark.parametrize(("keys", "required"), [(0, 0), (1, 0), (1, 1), (3, 0), (4, 2), (3, 3)])
@pytest.mark.parametrize("in_order", [False, True])
def test_exactly_the_lists_without_repeats_that_have_the_required_keys(keys, required, in_order):
    rules = matcher(keys, required, required_in_order=in_order)
    for given in (each for length in range(5) for each in product(range(keys), repeat=length)):
        needed = [key for key in given if key < required]
        valid = len(set(given)) == len(given) and (needed if in_order else sorted(needed)) == [*range(required)]
        assert accepts(rules, spelled(given)) == valid, given


def test_up_to_64_keys_are_free():
    rules = matcher(64, 10)
    assert all(accepts(rules, spelled(random.sample(range(64), 64))) for _ in range(5))


@pytest.mark.parametrize("keys", [65, 97, 520])
def test_more_keys_are_still_never_repeated_or_missing(keys):
    rules = matcher(keys, 40)
    assert accepts(rules, spelled(range(keys))) and accepts(rules, spelled([1, 0, *range(2, 40), 64, 63]))
    assert not any(accepts(rules, spelled([*range(40), 60, key])) for key in [*range(40), 60])
    assert not any(accepts(rules, spelled(sorted({*range(40)} - {key}))) for key in range(40))
