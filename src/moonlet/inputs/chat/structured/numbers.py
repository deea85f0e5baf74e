"""The numbers that a schema allows. llguidance's own bounds are floats and lose large integers, so these are exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction

from moonlet.inputs.chat.structured.lark import all_of, any_of
from moonlet.inputs.chat.structured.schemas import Keywords

_EXACT = Context(prec=4000)  # more digits than the product of any two bounds has
_ANY_FRACTION = r"(\.[0-9]+)?"


@dataclass(frozen=True)
class NumberRange:
    """The multiples of `step` from `low` to `high`, both included. None means no such limit."""

    low: Fraction | None
    high: Fraction | None
    step: Fraction | None

    @classmethod
    def of(cls, schemas: Sequence[Keywords], is_integer: bool) -> "NumberRange":
        """The numbers that all of the schemas allow."""

        def values(keyword: str) -> list[Fraction]:
            return [exact(schema[keyword]) for schema in schemas if keyword in schema]

        steps = values("multipleOf") + ([Fraction(1)] if is_integer else [])
        lows, open_lows = values("minimum"), values("exclusiveMinimum")
        highs, open_highs = values("maximum"), values("exclusiveMaximum")
        step = None
        if steps:
            step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
            lows = [math.ceil(low / step) * step for low in lows] + [(low // step + 1) * step for low in open_lows]
            highs = [high // step * step for high in highs] + [
                (math.ceil(high / step) - 1) * step for high in open_highs
            ]
        else:
            bounds = lows + open_lows + highs + open_highs
            lows += [low + _margin(low, bounds) for low in open_lows]
            highs += [high - _margin(high, bounds) for high in open_highs]
        return cls(max(lows, default=None), min(highs, default=None), step)

    @property
    def is_empty(self) -> bool:
        return self.low is not None and self.high is not None and self.low > self.high

    def listed(self, limit: int) -> list[int | float] | None:
        """All the numbers, if there are at most `limit`."""
        if self.low is None or self.high is None or self.step is None or self.high - self.low >= limit * self.step:
            return None
        count = (self.high - self.low) // self.step + 1
        return [plain(self.low + index * self.step) for index in range(count)]

    def terminal(self) -> str | None:
        """A terminal for the numbers, without exponents. None if the step is more than a count of decimal places."""
        if self.step is None:
            fraction = _ANY_FRACTION
        elif self.step == 1:
            fraction = ""
        elif _digits(self.step)[0] == "0" and _digits(self.step)[1].lstrip("0") == "1":
            fraction = rf"(\.[0-9]{{1,{len(_digits(self.step)[1])}}})?"
        else:
            return None
        magnitude = f"/(0|[1-9][0-9]*){fraction}/"

        choices = []
        if self.high is None or self.high >= 0:
            choices.append(all_of([magnitude, *_between(self.low, self.high)]))
        if self.low is None or self.low < 0:
            smallest = None if self.high is None else -self.high
            largest = None if self.low is None else -self.low
            choices.append('"-" ' + all_of([magnitude, "~/[0.]*/", *_between(smallest, largest)]))
        return any_of(choices)


def exact(number: int | float) -> Fraction:
    """A float as the decimal that its author wrote."""
    return Fraction(number) if number == int(number) else Fraction(repr(number))


def plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _margin(bound: Fraction, all_bounds: Sequence[Fraction]) -> Fraction:
    """How far a number keeps from an exclusive bound. Any closer, and a client would read it as the bound itself."""
    scale = abs(bound) or min([Fraction(1), *(abs(other) for other in all_bounds if other)])
    return Fraction(10) ** (_decimal(scale).adjusted() - 14)


def _between(low: Fraction | None, high: Fraction | None) -> list[str]:
    """The conditions on a number without its sign."""
    conditions = []
    if low is not None and low > 0:
        conditions.append(f"~/{'|'.join(_below(low))}/")
    if high is not None:
        whole, fraction = _digits(high)
        equal = rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"
        conditions.append(f"/{'|'.join([*_below(high), equal])}/")
    return conditions


def _below(bound: Fraction) -> list[str]:
    """Regexes for the numbers less than `bound`. Each is shorter, or first differs from it by a smaller digit."""
    whole, fraction = _digits(bound)
    choices = [f"[0-9]{{1,{len(whole) - 1}}}{_ANY_FRACTION}"] if len(whole) > 1 else []
    for index, digit in enumerate(map(int, whole)):
        if digit:
            choices.append(f"{whole[:index]}[0-{digit - 1}][0-9]{{{len(whole) - index - 1}}}{_ANY_FRACTION}")
    for index, digit in enumerate(map(int, fraction)):
        choices.append(rf"{whole}\.{fraction[:index]}" if index else whole)
        if digit:
            choices.append(rf"{whole}\.{fraction[:index]}[0-{digit - 1}][0-9]*")
    return choices


def _digits(number: Fraction) -> tuple[str, str]:
    """The digits before the point and after it."""
    whole, _, fraction = format(_decimal(number), "f").partition(".")
    return whole, fraction.rstrip("0")


def _decimal(number: Fraction) -> Decimal:
    return _EXACT.divide(number.numerator, number.denominator)
