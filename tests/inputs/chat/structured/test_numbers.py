import random
from fractions import Fraction

import pytest

from moonlet.inputs.chat.structured.lark import TextMatcher
from moonlet.inputs.chat.structured.numbers import NumberRange


def number(generator):
    whole = generator.choice(["0", "1", "9", "10", "19", "100", "101"])
    fraction = generator.choice(["", "", ".0", ".05", ".1", ".10", ".105", ".9"])
    return generator.choice(["", "-"]) + whole + fraction


@pytest.mark.parametrize("seed", range(40))
def test_the_terminal_allows_exactly_the_numbers_in_range(seed):
    generator = random.Random(seed)
    low, high = sorted((number(generator), number(generator)), key=Fraction)
    excludes_low, excludes_high, is_integer = (generator.random() < 0.4 for _ in range(3))
    schema = {"exclusiveMinimum" if excludes_low else "minimum": float(low)}
    schema["exclusiveMaximum" if excludes_high else "maximum"] = float(high)
    numbers = NumberRange.of([schema], is_integer)
    matcher = None if numbers.is_empty else TextMatcher.of_terminal(numbers.terminal())

    for text in {number(generator) for _ in range(300)}:
        value = Fraction(text)
        valid = Fraction(low) <= value <= Fraction(high) and not (is_integer and "." in text)
        valid = (
            valid and not (excludes_low and value == Fraction(low)) and not (excludes_high and value == Fraction(high))
        )
        is_minus_zero = value == 0 and text.startswith("-")
        assert bool(matcher and matcher.matches(text)) == (valid and not is_minus_zero), (schema, text)


def test_a_number_that_a_client_would_round_to_an_exclusive_bound_is_not_allowed():
    matcher = TextMatcher.of_terminal(
        NumberRange.of([{"exclusiveMinimum": 0, "exclusiveMaximum": 1}], False).terminal()
    )
    assert matcher.matches("0.999999999")
    assert not matcher.matches("0." + "9" * 17) and not matcher.matches("0." + "0" * 400 + "1")


def test_cents():
    matcher = TextMatcher.of_terminal(NumberRange.of([{"multipleOf": 0.01, "minimum": 0}], False).terminal())
    assert [matcher.matches(text) for text in ("19.99", "5", "0.3", "0.125")] == [True, True, True, False]
