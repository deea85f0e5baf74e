"""Writes a conversation in Kimi-K3's format, which `inputs/chat/xtml.py` describes. The model has no chat template.

The texts of the system messages are those that the model was trained on.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import EFFORT_NAMES, Conversation, Media, Message, ToolCall
from moonlet.inputs.chat.history import answered_calls, without_billing_line
from moonlet.inputs.chat.markers import XtmlCalls
from moonlet.inputs.chat.markup import TOKEN_BORDER, Escaper
from moonlet.inputs.chat.structured.schemas import type_of
from moonlet.inputs.chat.xtml import CLOSE, END_OF_MESSAGE, OPEN, SEP

IMAGE_SLOT = "<|kimi_image_placeholder|>"

# The model knows three levels. Each of those that clients send stands for the nearest.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


class K3Markup:
    """Moonshot tokenizes each part of a tag and each text by itself, so token borders stand between them."""

    def __init__(self, conversation: Conversation, escape: Escaper) -> None:
        self._conversation = conversation
        self._escape = escape
        self._thinks = conversation.thinking is not False

    def render(self) -> str:
        conversation = self._conversation
        if conversation.documents:
            raise RequestError("this model's chat format has no place for them", "documents")
        messages = without_billing_line(conversation.messages)
        openings = list(self._openings(messages))
        pieces = [opening + self._body(message) for opening, message in zip(openings, messages, strict=True)]
        ending = ""
        if conversation.continue_final_message and messages:
            pieces.pop()
            ending = openings[-1] + self._up_to_end_of_text(messages[-1])
        elif conversation.add_generation_prompt:
            ending = self._tag("message", role="assistant") + self._tag("think" if self._thinks else "response")
        return "".join([*self._leading_settings(), *pieces, *self._trailing_settings(), ending])

    def _leading_settings(self) -> Iterator[str]:
        conversation = self._conversation
        if conversation.tools:
            yield self._setting("tool-declare", _TOOLS.format(_sorted_json(conversation.shown_tools, "tools")))
        if self._thinks:
            given = (conversation.template_variables.get(name) for name in EFFORT_NAMES)
            effort = str(next(filter(None, given), "max"))
            if effort not in _EFFORTS:
                raise RequestError("this model has the levels low, high and max", "reasoning_effort")
            yield self._setting("thinking-effort", _EFFORT.format(_EFFORTS[effort]))

    def _trailing_settings(self) -> Iterator[str]:
        conversation = self._conversation
        if conversation.tool_choice in _TOOL_CHOICES:
            yield self._setting("tool-choice", _TOOL_CHOICES[conversation.tool_choice])
        answer = conversation.answer_format
        if answer and answer.json is not None:
            schema = _sorted_json(answer.json, answer.param)
            yield self._setting("response-format", _FORMAT.format("json_schema") + _SCHEMA.format(schema))
        elif answer and answer.json_object:
            yield self._setting("response-format", _FORMAT.format("json_object"))

    def _setting(self, type: str, text: str) -> str:
        return self._element("message", self._escape(text), role="system", type=type) + END_OF_MESSAGE

    def _openings(self, messages: Sequence[Message]) -> Iterator[str]:
        """Calls have no ids. A result names its function, and the results of a turn are numbered from 1."""
        answered = answered_calls(messages)
        all_calls = [call for message in messages for call in message.tool_calls]
        latest_calls: Sequence[ToolCall] = ()
        num_results = 0
        for index, message in enumerate(messages):
            if message.role == "assistant":
                latest_calls = message.tool_calls
                num_results = 0
            if message.role != "tool":
                name = {"name": message.name} if message.name else {}
                yield self._tag("message", role=message.role, **name)
                continue
            function = all_calls[answered[index]].name if index in answered else message.name
            if not function and num_results < len(latest_calls):
                function = latest_calls[num_results].name
            if not function:
                raise RequestError("a tool's result answers none of the calls before it, and has no name", "messages")
            num_results += 1
            yield self._tag("message", role="tool", tool=function, index=str(num_results))

    def _body(self, message: Message) -> str:
        """Returns all of a message after its opening tag."""
        body = self._up_to_end_of_text(message)
        if message.role == "assistant":
            body += _closing("response") + self._calls(message.tool_calls)
        return body + _closing("message") + END_OF_MESSAGE

    def _up_to_end_of_text(self, message: Message) -> str:
        parts = (IMAGE_SLOT if isinstance(part, Media) else self._escape(part) for part in message.parts)
        text = TOKEN_BORDER.join(parts)
        if message.role != "assistant":
            return text
        reasoning = message.reasoning if message.reasoning and message.reasoning.strip() else ""
        thoughts = self._element("think", self._escape(reasoning)) if self._thinks else ""
        return thoughts + self._tag("response") + text

    def _calls(self, calls: Sequence[ToolCall]) -> str:
        elements = [
            self._element("call", self._arguments(call.arguments), tool=call.name, index=str(number))
            for number, call in enumerate(calls, 1)
        ]
        return self._element("tools", "".join(elements)) if calls else ""

    def _arguments(self, text: str) -> str:
        """A call that was cut off is still part of the history, so what is not an object is given as it came."""
        with suppress(ValueError, RecursionError):  # A value that can just be read may be too deep to write.
            arguments = json.loads(text.strip() or "{}")
            if isinstance(arguments, dict):
                return "".join(self._argument(key, value) for key, value in arguments.items())
        return self._element("json", self._escape(text), type="object")

    def _argument(self, key: str, value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self._element("argument", self._escape(text), key=key, type=type_of(value))

    def _element(self, element: str, body: str, /, **attributes: str) -> str:
        return self._tag(element, **attributes) + body + _closing(element)

    def _tag(self, element: str, /, **attributes: str) -> str:
        pieces = [element]
        for key, value in attributes.items():
            pieces += [f" {key}", '="', self._escape(XtmlCalls.attribute(value)), '"']
        return OPEN + TOKEN_BORDER.join(pieces) + SEP


def _closing(element: str) -> str:
    return CLOSE + element + SEP


def _sorted_json(value: Any, param: str) -> str:
    """Takes a value or its JSON text. Going through text makes a Python caller's keys strings, which can be sorted."""
    try:
        plain = json.loads(value if isinstance(value, str) else json.dumps(value))
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("is not JSON, or is nested too deeply", param, detail=str(error)[:300]) from None
