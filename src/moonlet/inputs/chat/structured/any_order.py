"""Lark rules for members that may come in any order, each at most once.

They are llguidance's parametric rules, whose 64-bit parameter records which members have been written.
"""

from collections.abc import Sequence
from itertools import count

from moonlet.inputs.chat.structured.lark import RuleSet, repeated

_PARAMETER_BITS = 64


def any_order(
    rules: RuleSet,
    members: Sequence[tuple[str, str]],
    num_required: int,
    *,
    closer: str,
    separator: str = "",
    other: str | None = None,
    required_in_order: bool = False,
    at_least: int = 0,
    at_most: int | None = None,
) -> str:
    """Returns the name of a rule for the members and then the closer. A member is a key and what follows it.

    The first `num_required` members are required, and any number of `other` may stand between them. `at_least` and
    `at_most` limit the total. They hold if there are only `other` members, or only up to 64 listed ones.
    """
    if at_most == 0 or not (members or other):
        return rules.rule(closer)
    if not members:
        more = repeated(f"{separator} {other}", at_least - 1, None if at_most is None else at_most - 1)
        return rules.rule(f"{other} {more} {closer}" + ("" if at_least else f" | {closer}"))

    name = rules.new_name()
    written = _WrittenKeys(len(members))
    can_count = other is None and len(members) <= _PARAMETER_BITS
    may_continue = [f"not({written.has_all(len(members))})"]
    may_close = [written.has_all(num_required)]
    may_add_optional = []
    if can_count and at_least > num_required:
        may_close.append(f"bit_count_ge([0:{len(members)}], {at_least})")
    if can_count and at_most is not None and at_most < len(members):
        may_continue.append(f"bit_count_lt([0:{len(members)}], {at_most})")
        may_add_optional.append(f"bit_count_lt([{num_required}:{len(members)}], {at_most - num_required})")

    choices = []
    for index, (key, rest) in enumerate(members):
        conditions = [f"not({written.has_reached(index)})"]
        if required_in_order and index < num_required:
            predecessors = range(index)
        else:
            # A key may not pass over a required one of its lane, which could then never be written.
            predecessors = range(index % written.num_lanes, min(index, num_required), written.num_lanes)
        if predecessors:
            conditions.append(written.has_reached(predecessors[-1]))
        if index >= num_required:
            conditions += may_add_optional
        clear_lane, set_rank = written.operations(index)
        if written.num_lanes == _PARAMETER_BITS:  # a lane of one bit is already clear
            choices.append(f"{key} {rest} {name}_next::{set_rank} %if {_conjunction(conditions)}")
        else:
            choices.append(f"{key} {name}_rest{index}::{clear_lane} %if {_conjunction(conditions)}")
            rules.lines.append(f"{name}_rest{index}::_: {rest} {name}_next::{set_rank}")

    starts = [f"{name}_member::0"]
    if other:
        starts.append(f"{other} {name}_next::0")
    if not num_required and not at_least:
        starts.append(closer)
    others = f"({separator} {other})*" if other else ""
    rules.lines += [
        f"{name}: {' | '.join(starts)}",
        f"{name}_member::_: {' | '.join(choices)}",
        f"{name}_next::_: {others} {separator} {name}_member::_ %if {_conjunction(may_continue)}"
        f" | {others} {closer} %if {_conjunction(may_close)}",
    ]
    return name


class _WrittenKeys:
    """The layout of a rule's parameter.

    Up to 64 keys have a bit each. More are dealt out to lanes of several bits, and a lane holds the rank of its latest
    key. So no key can repeat, and only the keys of one lane must keep their order.
    """

    def __init__(self, num_keys: int) -> None:
        self._width = next(width for width in count(1) if _PARAMETER_BITS // width * (2**width - 1) >= num_keys)
        self.num_lanes = _PARAMETER_BITS // self._width

    def has_reached(self, key: int) -> str:
        """The condition that this key, or a later one of its lane, has been written."""
        lowest_bit, rank = self._position(key)
        return f"ge([{lowest_bit}:{lowest_bit + self._width}], {rank})"

    def has_all(self, num_keys: int) -> str:
        """The condition that the first `num_keys` have all been reached."""
        return _conjunction([self.has_reached(key) for key in range(num_keys)[-self.num_lanes :]])

    def operations(self, key: int) -> tuple[str, str]:
        """The two operations that record a key. A rule can apply only one to its parameter."""
        lowest_bit, rank = self._position(key)
        lane = (2**self._width - 1) << lowest_bit
        other_lanes = (2**_PARAMETER_BITS - 1) ^ lane
        return f"bit_and({other_lanes:#x})", f"bit_or({rank << lowest_bit:#x})"

    def _position(self, key: int) -> tuple[int, int]:
        return key % self.num_lanes * self._width, key // self.num_lanes + 1


def _conjunction(conditions: Sequence[str]) -> str:
    """llguidance's `and` takes two conditions, so more make a balanced tree."""
    if len(conditions) < 2:
        return conditions[0] if conditions else "true"
    half = len(conditions) // 2
    return f"and({_conjunction(conditions[:half])}, {_conjunction(conditions[half:])})"
