"""Tidies a conversation's past turns before they are rendered."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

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
