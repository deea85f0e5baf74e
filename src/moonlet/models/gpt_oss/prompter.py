"""gpt-oss's prompts, in the harmony format that `inputs/chat/harmony.py` describes."""

import json
from collections.abc import Mapping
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
        """The template prints the reasoning that led to a call. It refuses a text beside that, so we join them."""
        fields = super().message(message)
        if message.reasoning and message.tool_calls:
            fields["thinking"] = "\n\n".join(filter(None, (message.reasoning, fields["content"])))
            fields["content"] = ""
        elif message.reasoning:
            fields["thinking"] = message.reasoning
        return fields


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
