import random
from itertools import product

import pytest

from moonlet.inputs.chat.structured.any_order import any_order
from moonlet.inputs.chat.structured.lark import RuleSet, TextMatcher


def matcher(keys, required, **options):
    members = [(f'"k{key}"', '"="') for key in range(keys)]
    rules = RuleSet()
    return TextMatcher(rules.grammar(any_order(rules, members, required, closer='"."', separator='","', **options)))


def spelled(keys):
    return ",".join(f"k{key}=" for key in keys) + "."


@pytest.mark.parametrize(("keys", "required"), [(0, 0), (1, 0), (1, 1), (3, 0), (4, 2), (3, 3)])
@pytest.mark.parametrize("in_order", [False, True])
def test_exactly_the_lists_without_repeats_that_have_the_required_keys(keys, required, in_order):
    rules = matcher(keys, required, required_in_order=in_order)
    for given in (each for length in range(5) for each in product(range(keys), repeat=length)):
        needed = [key for key in given if key < required]
        valid = len(set(given)) == len(given) and (needed if in_order else sorted(needed)) == [*range(required)]
        assert rules.matches(spelled(given)) == valid, given


@pytest.mark.parametrize(
    ("required", "at_least", "at_most"), [(0, 2, None), (0, 0, 1), (1, 2, 3), (2, 0, 2), (0, 0, 0)]
)
def test_the_number_of_keys_keeps_to_its_limits(required, at_least, at_most):
    rules = matcher(4, required, at_least=at_least, at_most=at_most)
    for given in (each for length in range(5) for each in product(range(4), repeat=length)):
        valid = len(set(given)) == len(given) and set(given) >= set(range(required))
        valid = valid and at_least <= len(given) <= (4 if at_most is None else at_most)
        assert rules.matches(spelled(given)) == valid, given


def test_up_to_64_keys_are_free():
    rules = matcher(64, 10)
    assert all(rules.matches(spelled(random.Random(seed).sample(range(64), 64))) for seed in range(5))


@pytest.mark.parametrize("keys", [65, 97, 520])
def test_more_keys_are_still_never_repeated_or_missing(keys):
    rules = matcher(keys, 40)
    assert rules.matches(spelled(range(keys))) and rules.matches(spelled([1, 0, *range(2, 40), 64, 63]))
    assert not any(rules.matches(spelled([*range(40), 60, key])) for key in [*range(40), 60])
    assert not any(rules.matches(spelled(sorted({*range(40)} - {key}))) for key in range(40))
