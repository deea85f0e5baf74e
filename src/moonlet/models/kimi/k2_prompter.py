"""The prompts of Kimi-K2 and Moonlight, and of K2.5 and later, which also see."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.history import answered_calls
from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.inputs.media.reader import MediaReader
from moonlet.models.kimi.prompter import KimiPrompter
from moonlet.models.kimi.typescript import declare
from moonlet.models.kimi.vision_prompter import PAD, KimiVlPrompter, VisionPrompter
from moonlet.weights.checkpoint import Checkpoint


class K2Prompter(KimiPrompter):
    """Only the vocabulary tells Moonlight, K2 and K2 Thinking apart: it has the markers that the model writes."""

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        self.markers = Markers(THINKING["kimi_k2"], CALLS["kimi_k2"]).among(self.tokenizer.control)
        if "<|media_start|>" in self.tokenizer.control and not self.markers.calls:
            # This is Kimi-VL's language model, saved without the vision encoder.
            self.markers = KimiVlPrompter.markers

    def makers_sampling(self, thinking: bool) -> Mapping[str, Any]:
        if not self.markers.calls:
            return {}
        temperature = 1.0 if thinking and self.markers.thinking else 0.6
        since_k25 = "<|media_begin|>" in self.tokenizer.control
        return {"temperature": temperature, "top_p": 0.95 if since_k25 else 1.0}

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        tools = _with_sorted_keys(conversation.tools)
        messages = _with_kimi_call_ids(conversation.messages)
        variables = super().variables(replace(conversation, messages=messages, tools=tools))
        # Without this variable the template falls back to JSON, which the model was not trained on.
        return variables | {"tools_ts_str": declare(tools) if tools else None}


class K25Prompter(K2Prompter, VisionPrompter):
    slots = {"image": PAD, "video": "<|kimi_k25_video_placeholder|>"}

    def video_markup(self, seconds: float) -> str:
        minutes, whole = divmod(int(seconds), 60)
        time = f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}.{int(seconds % 1 * 1000):03}"
        return f"{time}<|media_begin|>video<|media_content|>{PAD}<|media_end|>"


def _with_kimi_call_ids(messages: Sequence[Message]) -> list[Message]:
    """The prompt names a function only inside its call's id, and the model imitates the ids that it sees."""
    answered = answered_calls(messages)
    ids: list[str] = []
    result = []
    for index, message in enumerate(messages):
        calls = []
        for call in message.tool_calls:
            ids.append(f"functions.{call.name}:{len(ids)}")
            calls.append(replace(call, id=ids[-1]))
        answered_id = ids[answered[index]] if index in answered else message.tool_call_id
        result.append(replace(message, tool_calls=calls, tool_call_id=answered_id))
    return result


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [_with_sorted_keys(item) for item in value]
    return value
