"""Makes sure that a chat template renders the whole conversation.

Templates drop or refuse what their authors did not expect, such as a second system message. So the conversation is
first rendered with a numbered probe in place of each text, call, tool and document. If every probe shows, it goes to
the template unchanged. Otherwise it is rearranged, a step at a time, into turns that the template does render.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Conversation, Media, Message, Tool, ToolCall
from moonlet.inputs.chat.history import text_before_calls
from moonlet.inputs.chat.messages import compact

Render = Callable[[Conversation], str]
Repair = Callable[[Sequence[Message]], list[Message]]

_PROBE = re.compile(r"probe(\d+)x", re.IGNORECASE)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # the levels that clients send, in order


def fit_to_template(conversation: Conversation, render: Render) -> Conversation:
    """The conversation in a form of which `render` leaves nothing out. If there is none, the request is refused."""
    conversation = _with_accepted_effort(conversation, render)
    first_error: RequestError | None = None
    tried: set[Repair] = set()
    while True:
        try:
            missing = _first_missing(conversation, render)
            if missing is None:
                return conversation
            error = _no_place_for(missing)
            repairs = _REPAIRS[missing]
        except RequestError as refusal:
            error = refusal
            repairs = _REPAIRS_AFTER_REFUSAL
        first_error = first_error or error

        for repair in repairs:
            messages = repair(conversation.messages)
            if repair not in tried and messages != list(conversation.messages):
                if repair is not _merge_same_role:  # other repairs can make it necessary again
                    tried.add(repair)
                conversation = replace(conversation, messages=messages)
                break
        else:
            raise error if error.field != "messages" else first_error


def _with_accepted_effort(conversation: Conversation, render: Render) -> Conversation:
    """A template may raise for all but its own levels of reasoning effort. It then gets the nearest of those."""
    variables = dict(conversation.template_variables)
    asked = variables.pop("reasoning_effort", None)

    def renders(**effort: object) -> bool:
        try:
            render(Conversation([Message("user", "Hello")], template_variables=variables | effort))
        except RequestError:
            return False
        return True

    if asked is None or renders(reasoning_effort=asked) or not renders():
        return conversation
    accepted = [level for level in _EFFORTS if renders(reasoning_effort=level)]
    if asked not in _EFFORTS or not accepted:
        known = f"; it has {', '.join(accepted)}" if accepted else ""
        raise RequestError(f"this model's chat template has no such level{known}", "reasoning_effort")
    # Of two that are equally near, the higher is taken, so that "high" still asks for more than "medium".
    nearest = min(reversed(accepted), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(asked)))
    return replace(conversation, template_variables=variables | {"reasoning_effort": nearest})


def _first_missing(conversation: Conversation, render: Render) -> str | None:
    """The kind of the first item that the template leaves out: a role, or call, tools or documents."""
    kinds: list[str] = []

    def probe(kind: str) -> str:
        kinds.append(kind)
        return f"probe{len(kinds) - 1}x"

    def probed_call(call: ToolCall) -> ToolCall:
        mark = probe("call")
        return replace(call, name=mark, arguments=json.dumps({mark: mark}))

    def probed_message(message: Message) -> Message:
        parts = [probe(message.role) if part and isinstance(part, str) else part for part in message.parts]
        calls = [probed_call(call) for call in message.tool_calls]
        return replace(message, content=compact(parts) if isinstance(message.content, str) else parts, tool_calls=calls)

    def probed_tool(tool: Tool) -> Tool:
        return {**tool, "function": {**tool["function"], "name": probe("tools")}}

    probed = replace(
        conversation,
        messages=[probed_message(message) for message in conversation.messages],
        tools=[probed_tool(tool) for tool in conversation.tools],
        # Templates differ in the keys that they read, so any one value of a document counts.
        documents=[dict.fromkeys(document, probe("documents")) for document in conversation.documents],
        tool_choice="auto",
        allowed_tools=(),
    )
    shown = set(_PROBE.findall(render(probed)))
    return next((kind for number, kind in enumerate(kinds) if str(number) not in shown), None)


def _no_place_for(kind: str) -> RequestError:
    if kind in ("tools", "documents"):
        return RequestError(f"this model's chat template has no place for these {kind}", kind)
    what = "past tool calls" if kind == "call" else f"the text of a {kind} message"
    return RequestError(f"this model's chat template leaves out {what}", "messages")


def _join_text_parts(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, content=_joined(message.parts, "\n")) for message in messages]


def _merge_leading_system(messages: Sequence[Message]) -> list[Message]:
    leading = list(takewhile(lambda message: message.role == "system", messages))
    return [_merged(leading), *messages[len(leading) :]] if leading else list(messages)


def _later_system_as_user(messages: Sequence[Message]) -> list[Message]:
    """A later system message stays where it is, so that the prompt before it stays in the prefix cache."""
    return [*messages[:1], *_system_as_user(messages[1:])]


def _system_with_media_as_user(messages: Sequence[Message]) -> list[Message]:
    def has_media(message: Message) -> bool:
        return any(isinstance(part, Media) for part in message.parts)

    return [replace(each, role="user") if each.role == "system" and has_media(each) else each for each in messages]


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, role="user") if message.role == "system" else message for message in messages]


def _results_as_user(messages: Sequence[Message]) -> list[Message]:
    return [
        Message("user", _joined(["Tool result:", *message.parts], "\n")) if message.role == "tool" else message
        for message in messages
    ]


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    result = []
    for message in messages:
        calls = [f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in message.tool_calls]
        result.append(
            replace(message, content=_joined([*message.parts, *calls], "\n"), tool_calls=()) if calls else message
        )
    return result


def _merge_same_role(messages: Sequence[Message]) -> list[Message]:
    """For templates that want the user and the assistant to alternate."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        result += run if role == "tool" else [_merged(run)]
    return result


def _add_system(messages: Sequence[Message]) -> list[Message]:
    """Some templates print tools and documents only as part of a system message."""
    return list(messages) if messages and messages[0].role == "system" else [Message("system"), *messages]


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    parts = [part for message in messages for part in message.parts]
    calls = [call for message in messages for call in message.tool_calls]
    return replace(messages[0], content=_joined(parts, "\n\n"), tool_calls=calls)


def _joined(parts: Sequence[str | Media], separator: str) -> str | Sequence[str | Media]:
    """The parts with each run of texts made into one."""
    result: list[str | Media] = []
    for is_text, group in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        run = list(group)
        result += [separator.join(map(str, run))] if is_text else run
    return compact(result)


# By the kind of item that is missing. The repairs that change least come first.
_REPAIRS: dict[str, tuple[Repair, ...]] = {
    "system": (_merge_leading_system, _later_system_as_user, _join_text_parts, _system_as_user),
    "user": (_join_text_parts, _merge_same_role),
    "assistant": (_join_text_parts, text_before_calls, _calls_as_text, _merge_same_role),
    "tool": (_join_text_parts, _results_as_user),
    "call": (_calls_as_text,),
    "tools": (_add_system,),
    "documents": (_add_system,),
}
# A template that raises does not say what it minds.
_REPAIRS_AFTER_REFUSAL: tuple[Repair, ...] = (
    _merge_leading_system,
    _later_system_as_user,
    _system_with_media_as_user,
    _join_text_parts,
    _merge_same_role,
    _results_as_user,
    _calls_as_text,
    _system_as_user,
)
