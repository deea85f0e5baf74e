"""The prompter of the families whose checkpoints differ in their formats of reasoning and of tool calls."""

import base64
import hashlib
import re
from dataclasses import replace
from typing import Any

from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.formats import markers_of
from moonlet.inputs.chat.history import one_call_per_turn
from moonlet.inputs.chat.markers import CALLS, HarmonyCalls, LlamaCalls, Markers, MistralCalls, TaggedCalls
from moonlet.inputs.chat.markup import well_formed
from moonlet.inputs.chat.tool_prompt import (
    can_describe,
    with_calls_as_text,
    with_tagged_calls_as_text,
    with_tools_described,
)
from moonlet.models.prompter import Prompter


class TemplatePrompter(Prompter):
    """It takes the formats from the chat template, and gives each the past turns that it expects."""

    def use_template(self, source: str) -> None:
        super().use_template(source)
        found = markers_of(source, self.tokenizer.control)
        usual = self.usual_markers()
        self.markers = Markers(found.thinking or usual.thinking, found.calls or usual.calls)

    def usual_markers(self) -> Markers:
        """The formats of a checkpoint whose template does not show them."""
        return type(self).markers

    @property
    def takes_tools(self) -> bool:
        return super().takes_tools or self._describes_tools

    @property
    def _describes_tools(self) -> bool:
        return self._template is not None and not super().takes_tools and can_describe(self.markers.calls)

    def render(self, conversation: Conversation) -> str:
        messages = conversation.messages
        if isinstance(self.markers.calls, LlamaCalls | HarmonyCalls):
            messages = one_call_per_turn(messages)
        if isinstance(self.markers.calls, MistralCalls):
            messages = [_with_mistral_ids(message) for message in messages]
        return super().render(replace(conversation, messages=messages))

    def amended(self, variables: dict[str, Any]) -> dict[str, Any]:
        assert self._template
        messages = variables["messages"]
        call_format = self.markers.calls
        if call_format and self._describes_tools:
            if call_format == CALLS["hermes"] and "tool_calls" not in (self.template_source or ""):
                messages = with_calls_as_text(messages)
            # The first templates of DeepSeek-V3 and R1 open a section only for a conversation's first call.
            sample = self._template.two_rounds_of_calls
            if isinstance(call_format, TaggedCalls) and sample.count(call_format.section) < 2:
                messages = with_tagged_calls_as_text(messages, call_format)
            if variables["tools"]:
                messages = with_tools_described(messages, variables["tools"], call_format)
        return variables | {"messages": messages}


def _with_mistral_ids(message: Message) -> Message:
    calls = [replace(call, id=_mistral_id(call.id)) for call in message.tool_calls]
    result_id = _mistral_id(message.tool_call_id or "") if message.role == "tool" else None
    return replace(message, tool_calls=calls, tool_call_id=result_id)


def _mistral_id(call_id: str) -> str:
    """Mistral's templates refuse an id that is not nine letters and digits. A hash keeps a call with its result."""
    if re.fullmatch("[0-9A-Za-z]{9}", call_id):
        return call_id
    return base64.b32encode(hashlib.sha256(well_formed(call_id).encode()).digest()).decode()[:9]
