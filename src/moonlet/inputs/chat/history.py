"""Pairs the results of tools with their calls."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import count, groupby

from moonlet.inputs.chat.conversation import Message


def answered_calls(messages: Sequence[Message]) -> dict[int, int]:
    """By the place of each result, the number of its call among all of the conversation's.

    Clients reuse ids, so a result goes with the first unanswered call of the latest turn that has its id. One without
    an id may give the function's name.
    """
    numbers, answered = count(), {}
    waiting: dict[tuple[str, str | None], deque[int]] = {}
    for place, message in enumerate(messages):
        turn = defaultdict[tuple[str, str | None], deque[int]](deque)
        for call, number in zip(message.tool_calls, numbers, strict=False):
            turn["id", call.id].append(number)
            turn["name", call.name].append(number)
        waiting |= turn
        key = (
            ("name", message.name) if message.name and not message.tool_call_id else ("id", message.tool_call_id or "")
        )
        if message.role == "tool" and (calls := waiting.get(key)):
            answered[place] = calls.popleft() if len(calls) > 1 else calls[0]
    return answered


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates print no ids, so only their order tells the model which result is which.

    The results between two of the assistant's turns trade places, and all other messages stay where they are.
    """
    answered, ordered = answered_calls(messages), list(messages)
    for _, stretch in groupby(range(len(messages)), lambda place: messages[place].role == "assistant"):
        places = [place for place in stretch if place in answered]
        for place, source in zip(places, sorted(places, key=answered.__getitem__), strict=True):
            ordered[place] = messages[source]
    return ordered
