"""Drops the oldest turns of a conversation that does not fit the context, for `truncation: "auto"`."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from moonlet.common.errors import PromptTooLarge
from moonlet.inputs.chat.conversation import Conversation


def truncated(
    conversation: Conversation, count_tokens: Callable[[Conversation], int], context_length: int, max_tokens: int | None
) -> Conversation:
    """System messages, the last user message and the last step after it always stay, even if they do not fit.

    Once turns must go, enough of them go to leave room for a reply: `max_tokens`, up to a quarter of the context.
    """
    messages = conversation.messages

    def fits(candidate: Conversation, room: int) -> bool:
        try:
            return count_tokens(candidate) + room <= context_length
        except PromptTooLarge:
            return False

    if fits(conversation, room=1):
        return conversation

    # A cut never separates a tool result from its call, and what is left opens with a user message.
    user_turns = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user = user_turns[-1] if user_turns else -1
    later_steps = [index for index in range(last_user + 1, len(messages)) if messages[index].role == "assistant"]
    cuts = user_turns + later_steps
    if not cuts:
        return conversation

    def cut_at(cut: int) -> Conversation:
        kept = [
            message
            for index, message in enumerate(messages)
            if index >= cut or index == last_user or message.role == "system"
        ]
        return replace(conversation, messages=kept)

    room = min(max_tokens or context_length, context_length // 4)
    first_that_fits = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut_at(cut), room))
    return cut_at(cuts[first_that_fits])
