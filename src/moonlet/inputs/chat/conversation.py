"""The one form of a chat request. Every HTTP dialect and the Python API build this."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moonlet.common.errors import RequestError

THINKING_SWITCHES = ("thinking", "enable_thinking")  # Kimi's templates read the first, Qwen's the second


@dataclass(frozen=True)
class Media:
    kind: str  # image, video, audio or file
    source: object  # a URL, a path, bytes or a Pillow image
    field: str  # where it stood in the request, for errors
    low_detail: bool = False


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str | Sequence[str | Media] = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None

    @property
    def parts(self) -> Sequence[str | Media]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's shape, which is what templates expect
    tool_choice: str = "auto"  # or none, or required
    only_tool: str | None = None  # the one tool that must be called, once
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # templates write their own
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    media_options: Mapping[str, Any] = field(default_factory=dict)
    voice: str | None = None  # speak the answer; "" for the model's default voice
    allowed_tools: Collection[str] = ()  # if any, only these may be called. The prompt shows all, and so stays cached
    tenant: str = ""  # who asks, as in `Request.tenant`. Tenants share no cache of media or grammars

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        if self.tool_choice == "required" and not (self.only_tool in names if self.only_tool else names):
            raise RequestError("asks for a tool that is not among the tools", "tool_choice")
        if self.allowed_tools and not {*self.allowed_tools} <= {*names}:
            raise RequestError("allows a tool that is not among the tools", "tool_choice")

    @property
    def callable_tools(self) -> Sequence[Mapping[str, Any]]:
        names = {self.only_tool} if self.only_tool else {*self.allowed_tools}
        return [tool for tool in self.tools if not names or tool["function"]["name"] in names]

    @property
    def thinking(self) -> bool | None:
        """The one switch that drives template and parser alike. None leaves it to the model."""
        given = (self.template_variables.get(name) for name in THINKING_SWITCHES)
        return next((bool(value) for value in given if value is not None), None)

    @property
    def media(self) -> Iterator[Media]:
        return (part for message in self.messages for part in message.parts if isinstance(part, Media))
