"""Lark rules for keys that may come in any order, each at most once. Their parameter says which are written."""

from collections.abc import Sequence
from itertools import count


def any_order(
    name: str,
    members: Sequence[tuple[str, str]],
    required: int,
    *,
    closer: str,
    separator: str = "",
    other: str | None = None,
    required_in_order: bool = False,
) -> str:
    """The rule `name`, for members and then the closer. A member is a key and what follows it.

    The first ones are `required`. Any number of the `other` member may stand between them.
    """
    written, lines, choices = _Written(len(members)), [], []
    for index, (key, rest) in enumerate(members):
        # A key may not pass over a required one of its lane, which could then never be written.
        earlier = range(index % written.lanes, min(index, required), written.lanes)
        earlier = range(index) if required_in_order and index < required else earlier
        allowed = _all([f"not({written.reached(index)})", *map(written.reached, earlier[-1:])])
        clear, mark = written.update(index)
        choices.append(f"{key} {name}_rest{index}::{clear} %if {allowed}")
        lines.append(f"{name}_rest{index}::_: {rest} {name}_next::{mark}")
    others = f"({separator} {other})*" if other else ""
    if not members:
        return f"{name}: {closer}" + (f" | {other} {others} {closer}" if other else "")
    starts = [f"{name}_member::0", *[f"{other} {name}_next::0"] * bool(other), *[closer] * (not required)]
    more = f"{others} {separator} {name}_member::_ %if not({written.finished(len(members))})"
    return "\n".join(
        [
            f"{name}: " + " | ".join(starts),
            f"{name}_member::_: " + " | ".join(choices),
            f"{name}_next::_: {more} | {others} {closer} %if {written.finished(required)}",
            *lines,
        ]
    )


class _Written:
    """Which keys have been written, in the 64 bits of a rule's parameter.

    Up to 64 keys have a bit each. More are dealt out to lanes of several bits, and a lane holds the rank of its latest
    key. So no key can repeat, and only those of one lane must keep their order.
    """

    def __init__(self, keys: int) -> None:
        self._width = next(width for width in count(1) if 64 // width * (2**width - 1) >= keys)
        self.lanes = 64 // self._width

    def reached(self, key: int) -> str:
        """The condition that this key, or a later one of its lane, has been written."""
        low, rank = self._place(key)
        return f"ge([{low}:{low + self._width}], {rank})"

    def finished(self, keys: int) -> str:
        """The condition that so many of the first keys have all been reached."""
        return _all([self.reached(key) for key in range(keys)[-self.lanes :]])

    def update(self, key: int) -> tuple[str, str]:
        """A rule applies only one operation to its parameter, and this takes two."""
        low, rank = self._place(key)
        return f"bit_and({(2**64 - 1) ^ (2**self._width - 1) << low:#x})", f"bit_or({rank << low:#x})"

    def _place(self, key: int) -> tuple[int, int]:
        return key % self.lanes * self._width, key // self.lanes + 1


def _all(conditions: Sequence[str]) -> str:
    if (half := len(conditions) // 2) == 0:
        return conditions[0] if conditions else "true"
    return f"and({_all(conditions[:half])}, {_all(conditions[half:])})"
