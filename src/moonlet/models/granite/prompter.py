"""Granite's prompts."""

import json
from dataclasses import replace
from typing import Any

from moonlet.inputs.chat.conversation import Message
from moonlet.inputs.chat.markers import CALLS, Markers
from moonlet.models.prompter import Prompter

_OPENER = "<|tool_call|>"


class GranitePrompter(Prompter):
    typeable = (_OPENER,)  # a system prompt has to name this token to ask for calls
    markers = Markers(calls=CALLS["granite"])

    def message(self, message: Message) -> dict[str, Any]:
        """The template does not render past calls, so they go into the content as the model writes them."""
        if not message.tool_calls:
            return super().message(message)
        calls = (f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in message.tool_calls)
        return super().message(replace(message, content=f"{self.content(message)}{_OPENER}[{', '.join(calls)}]"))
