"""Finds the tokens of a chat prompt at which later prompts will part from it.

A model with recurrent layers or windows can be resumed only where the cache has prepared for it. The template is asked
with small conversations, so this needs to know nothing of any family's format.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Conversation, Message

_QUESTION = Message("user", "\N{SECTION SIGN}")  # Few real messages start like it.
_ANSWER = Message("assistant", "\N{PILCROW SIGN}")


def find_branch_points(
    conversation: Conversation, tokens: Sequence[int], tokenize: Callable[[Conversation], Sequence[int]]
) -> list[int]:
    """Returns the end of the system text and the tools, and the end of the last assistant header.

    `tokens` are the conversation's prompt, and `tokenize` gives the tokens of another conversation.
    """
    points = []
    with suppress(RequestError):  # A template may refuse the small conversations, which is no fault of this one.
        points.append(_end_of_system_text(conversation, tokens, tokenize))
    with suppress(RequestError):
        if conversation.add_generation_prompt and not conversation.continue_final_message:
            points.append(_end_of_last_header(conversation, tokens, tokenize))
    return points


def _end_of_system_text(
    conversation: Conversation, tokens: Sequence[int], tokenize: Callable[[Conversation], Sequence[int]]
) -> int:
    """Another user's conversation has the same start, up to the text of the first message."""
    system = list(takewhile(lambda message: message.role in ("system", "developer"), conversation.messages))
    other = replace(conversation, messages=[*system, _QUESTION], continue_final_message=False)
    return _common_length(tokens, tokenize(other))


def _end_of_last_header(
    conversation: Conversation, tokens: Sequence[int], tokenize: Callable[[Conversation], Sequence[int]]
) -> int:
    """A prompt may open the reasoning after the header, and the template leaves that out once the turn is past."""
    names_tools = conversation.tool_choice == "required" or conversation.allowed_tools
    bare = replace(conversation, tools=conversation.tools if names_tools else (), documents=())
    asked = tokenize(replace(bare, messages=[_QUESTION]))
    answered = tokenize(replace(bare, messages=[_QUESTION, _ANSWER, _QUESTION]))
    dropped = asked[_common_length(asked, answered) :]
    return len(tokens) - _common_length(tokens[::-1], dropped[::-1])


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
