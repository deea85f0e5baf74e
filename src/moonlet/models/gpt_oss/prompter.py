"""gpt-oss's prompts, in the harmony format that `inputs/chat/harmony.py` describes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.inputs.chat import harmony
from moonlet.inputs.chat.conversation import Conversation, Message, Tool
from moonlet.models.template_prompter import TemplatePrompter

# The model knows three levels. Each of those that clients send stands for the nearest.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class HarmonyPrompter(TemplatePrompter):
    end_tokens = harmony.ENDS_OF_REPLY

    def render(self, conversation: Conversation) -> str:
        messages = [_with_text_as_reasoning(each) if each.tool_calls else each for each in conversation.messages]
        return super().render(replace(conversation, messages=messages))

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        variables = super().variables(conversation)
        effort = "none" if conversation.thinking is False else variables.pop("reasoning_effort", None)
        if effort is not None:
            if str(effort) not in _EFFORTS:
                raise RequestError("this model has the levels low, medium and high", "reasoning_effort")
            variables["reasoning_effort"] = _EFFORTS[effort]
        if conversation.tools:
            variables["tools"] = [_printable(tool) for tool in conversation.tools]
        return variables

    def message(self, message: Message) -> dict[str, Any]:
        return super().message(message) | ({"thinking": message.reasoning} if message.reasoning else {})


def _with_text_as_reasoning(message: Message) -> Message:
    """The template prints either the text or the reasoning before a call, as analysis, until the model has answered."""
    texts = [text for text in (message.reasoning, *message.parts) if text and isinstance(text, str)]
    return replace(message, content="", reasoning="\n\n".join(texts))


def _printable(tool: Tool) -> Tool:
    """The template fails without a description, and on a default that is no string beside `enum` or `oneOf`."""
    function = {**tool["function"], "description": tool["function"].get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, Mapping) and isinstance(parameters.get("properties"), Mapping):
        properties = {key: _with_default_as_text(schema) for key, schema in parameters["properties"].items()}
        function["parameters"] = {**parameters, "properties": properties}
    return {**tool, "function": function}


def _with_default_as_text(schema: Any) -> Any:
    if not isinstance(schema, Mapping) or not (schema.get("enum") or schema.get("oneOf")):
        return schema
    default = schema.get("default", "")
    return schema if isinstance(default, str) else {**schema, "default": json.dumps(default)}
