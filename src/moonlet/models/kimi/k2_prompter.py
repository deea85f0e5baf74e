"""The prompts of Kimi-K2.5 and later."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from moonlet.chat.conversation import Conversation, Message
from moonlet.chat.markers import CALLS, THINKING, Markers
from moonlet.models.kimi.prompter import PAD, KimiPrompter
from moonlet.models.kimi.typescript import declare


class K2Prompter(KimiPrompter):
    slots = {"image": PAD, "video": "<|kimi_k25_video_placeholder|>"}
    raw_arguments = True
    markers = Markers(THINKING["kimi_k2"], CALLS["kimi_k2"])

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        tools = _sorted(conversation.tools)
        variables = super().variables(
            replace(conversation, messages=[*_renumbered(conversation.messages)], tools=tools)
        )
        # Without this variable the template falls back to JSON, which the model was not trained on.
        return variables | {"tools_ts_str": declare(tools) if tools else None}

    def video_markup(self, seconds: float) -> str:
        minutes, whole = divmod(int(seconds), 60)
        time = f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}.{int(seconds % 1 * 1000):03}"
        return f"{time}<|media_begin|>video<|media_content|>{PAD}<|media_end|>"


def _renumbered(messages: Sequence[Message]) -> Iterator[Message]:
    """The prompt names a function only inside its call's id, and the model imitates the ids that it sees.

    Clients reuse ids, so a result is paired with the first unanswered call of the latest turn that has its id.
    """
    number = 0
    new_ids: dict[str, list[str]] = {}
    for message in messages:
        if message.tool_calls:
            numbered = enumerate(message.tool_calls, number)
            calls = [replace(call, id=f"functions.{call.name}:{n}") for n, call in numbered]
            number += len(calls)
            new_ids |= {call.id: [] for call in message.tool_calls}
            for old, new in zip(message.tool_calls, calls, strict=True):
                new_ids[old.id].append(new.id)
            yield replace(message, tool_calls=calls)
        elif message.role == "tool" and (waiting := new_ids.get(message.tool_call_id or "")):
            yield replace(message, tool_call_id=waiting.pop(0) if len(waiting) > 1 else waiting[0])
        else:
            yield message


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
