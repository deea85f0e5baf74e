"""Tidies a conversation's past turns before they are rendered."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise

from moonlet.inputs.chat.conversation import Message
from moonlet.inputs.chat.messages import compact

_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


def answered_calls(messages: Sequence[Message]) -> dict[int, int]:
    """Maps the index of each tool result to the number of its call, counted through the whole conversation.

    Clients reuse ids, so a result goes with the first unanswered call of the latest turn that has its id. A result
    without an id may give the function's name.
    """
    answered = {}
    waiting: dict[tuple[str, str], deque[int]] = {}
    num_calls = 0
    for index, message in enumerate(messages):
        this_turn: dict[tuple[str, str], deque[int]] = {}
        for call in message.tool_calls:
            this_turn.setdefault(("id", call.id), deque()).append(num_calls)
            this_turn.setdefault(("name", call.name), deque()).append(num_calls)
            num_calls += 1
        waiting |= this_turn

        if message.role != "tool":
            continue
        if message.name and not message.tool_call_id:
            calls = waiting.get(("name", message.name))
        else:
            calls = waiting.get(("id", message.tool_call_id or ""))
        if calls:
            answered[index] = calls.popleft() if len(calls) > 1 else calls[0]
    return answered


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts tool results by their calls. Most templates print no ids, so only the order tells the model which is which.

    The results between two of the assistant's turns trade places, and all other messages stay where they are.
    """
    answered = answered_calls(messages)
    ordered = list(messages)
    for _, stretch in groupby(range(len(messages)), lambda index: messages[index].role == "assistant"):
        results = [index for index in stretch if index in answered]
        for target, source in zip(results, sorted(results, key=answered.__getitem__), strict=True):
            ordered[target] = messages[source]
    return ordered


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Gives each of a turn's calls a turn of its own, followed by its result, for models that make one at a time."""
    result: list[Message] = []
    starts = [index for index, message in enumerate(messages) if message.role == "assistant" or not index]
    for start, stop in pairwise([*starts, len(messages)]):
        turn = messages[start:stop]
        calls = turn[0].tool_calls
        if len(calls) < 2:
            result += turn
            continue
        answered = answered_calls(turn)
        pieces = [[Message("assistant", tool_calls=[call])] for call in calls]
        pieces[0] = [replace(turn[0], tool_calls=calls[:1])]
        for index, message in enumerate(turn[1:], 1):
            pieces[answered.get(index, -1)].append(message)
        result += chain.from_iterable(pieces)
    return result


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Some templates print either the text of a turn or its calls, so each gets a turn of its own."""
    result = []
    for message in messages:
        if message.tool_calls and any(message.parts):
            result.append(replace(message, tool_calls=()))
            result.append(Message(message.role, tool_calls=message.tool_calls))
        else:
            result.append(message)
    return result


def without_billing_line(messages: Sequence[Message]) -> list[Message]:
    """Claude Code opens its system prompt with a line that changes every time, and would defeat the prefix cache."""
    result = []
    for message in messages:
        first, *others = message.parts or [""]
        if message.role != "system" or not isinstance(first, str) or not _BILLING_LINE.match(first):
            result.append(message)
            continue
        rest = [part for part in (_BILLING_LINE.sub("", first), *others) if part]
        if rest:
            result.append(replace(message, content=compact(rest)))
    return result
